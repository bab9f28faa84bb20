"""`madtun doctor` checks that require a real kernel's GID table and modules."""
import json
from pathlib import Path

from support import steering
from support.doctor import get_findings_by_check
from support.lab import NODES
from support.process import wait_until


def read_adapter_guids():
    entries = Path("/sys/class/infiniband/ibsim0/ports/1/gids").iterdir()
    return {int(entry.read_text().replace(":", ""), 16) % 2**64 for entry in entries} - {0}


def test_probe_alias_is_added_to_and_removed_from_adapter(lab, daemon):
    guid = int(daemon.start_and_wait_active({"blue": {}}).get_vf_status("blue")["guid"], 16)
    report = json.loads(daemon.run_cli("doctor", "--probe", "--json").stdout)
    port, = report["ports"]
    assert {finding["check"]: finding["result"] for finding in port["findings"]} == \
        dict.fromkeys(("sa", "guid_capacity", "identity", "adapter", "grh"), "ok")
    assert report["libibumad"].startswith("libibumad.so.3.")
    wait_until(lambda: read_adapter_guids() == {NODES["hyp1"].guid, guid}, read_adapter_guids)


def test_suggested_fixes_resolve_kernel_module_problems(lab, daemon, load_cm):
    host = lab.get_node("hyp1")
    load_cm()
    host.cleanup.callback(host.run, "modprobe", "ib_umad")
    host.run("modprobe", "-r", "ib_umad")
    host.run(*get_findings_by_check(daemon)["device"]["remedy"].split())
    assert "madtun-cm-dkms" in get_findings_by_check(daemon, result="warning")["cm"]["remedy"]
    steering.load_module(host)
    assert set(get_findings_by_check(daemon)) == {"service"} \
        and get_findings_by_check(daemon, result="warning") == {}
