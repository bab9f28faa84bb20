"""`madtun doctor --probe` reports the result of each check, and leaks no state."""
import json
import os
import signal

import pytest

from support import hardened_sa, mads
from support.lab import NODES
from support.process import IN_VM, wait_until

GUID = 0x0002c903aa000001
VFS = {"blue": {"guid": f"{GUID:#018x}", "pkeys": [0x8010]}}
# The lab library has no verbs device, so the adapter's GID table cannot be read.
HEALTHY = {"sa": "ok", "guid_capacity": "ok", "identity": "ok", "grh": "ok",
           "adapter": "ok" if IN_VM else "unknown"}


def run_probe(daemon, *options):
    result = daemon.run_cli("doctor", "--probe", "--json", *options, check=False)
    report = json.loads(result.stdout)
    assert result.returncode == bool(report["problems"])
    return report


def get_results(report):
    port, = report["ports"]
    return {finding["check"]: finding["result"] for finding in port["findings"]}


def query_aliases(observer, transform=lambda query: query):
    return mads.parse_aliases(observer.query_sa(transform(mads.make_guid_query(NODES["hyp1"].lid))))


def test_probe_of_healthy_port_passes_and_releases_alias(lab, daemon):
    trace = daemon.start_and_wait_active(VFS).start_trace("--own")
    report = run_probe(daemon)
    assert get_results(report) == HEALTHY
    port, = report["ports"]
    assert (port["device"], port["guid_slots"], port["sa_hardened"]) == ("ibsim0", 32, False)
    assert os.uname().release in report["kernel"] and report["libibumad"].startswith("lib")
    assert daemon.run_cli("--version").stdout.split()[1] == report["madtun"] == report["madtund"]

    received = trace.wait_for(direction="in", attribute="ClassPortInfo", peer_gid=mads.make_gid(
        NODES["sm"].guid))
    assert received["local_gid"] not in (None, mads.make_gid(GUID),
                                         mads.make_gid(NODES["hyp1"].guid))
    assert query_aliases(lab.get_node("peer").open_peer()) == {GUID}
    assert daemon.get_vf_status("blue")["state"] == "active"
    assert daemon.log.count("vf blue: active") == 1 and "warning: vf blue" not in daemon.log


def test_report_has_adapter_details_and_no_private_data(unstarted_lab, daemon, tmp_path):
    hardened_sa.start_sm(unstarted_lab.start(sm=False), "untrusted")
    daemon.start_and_wait_active(VFS, hardened_sa.make_ports_with_key(daemon, "right"))
    device = tmp_path / "sys/class/infiniband/ibsim0"
    device.mkdir(parents=True)
    (device / "fw_ver").write_text("20.39.1002\n")
    (device / "hca_type").write_bytes(b"MT4123\x1b[2J\xff\n")
    text = daemon.run_cli("doctor", "--probe", "--root", tmp_path).stdout
    report = run_probe(daemon, "--root", tmp_path)
    assert get_results(report) == HEALTHY and report["ports"][0]["sa_hardened"]
    assert (report["ports"][0]["firmware"], report["ports"][0]["board"]) == ("20.39.1002", None)
    for line in ("firmware:   20.39.1002", "adapter:    MT4123\\x1b[2J", "30 of 32 GUID slots",
                 "is hardened, and accepts the key", "\n0 problems\n"):
        assert line in text
    for private_value in (f"{hardened_sa.KEY:x}", str(hardened_sa.KEY), "c903", "fe80", "blue"):
        assert private_value not in text + json.dumps(report)


@pytest.mark.parametrize("rule, check, detail", [
    ("untrusted", "identity", "only with its key"),
    ("refuse-aliases", "identity", "refuses to register"),
    ("ignore-grh", "grh", "went unanswered")])
def test_probe_reports_failing_check(unstarted_lab, daemon, rule, check, detail):
    lab = hardened_sa.start_sm(unstarted_lab.start(sm=False), rule)
    vfs = {"blue": {"guid": "shared", "pkeys": [0x8010]}}
    report = run_probe(daemon.start_and_wait_active(vfs))
    problem, = (finding
                for finding in report["ports"][0]["findings"] if finding["result"] == "problem")
    assert problem["check"] == check and detail in problem["detail"] and problem["remedy"]
    assert "cleanup" not in get_results(report)
    assert query_aliases(lab.get_node("peer").open_peer(), hardened_sa.add_sa_key) == set()


def test_probe_with_full_guid_table_uses_existing_alias(lab, daemon):
    daemon.start_and_wait_active({f"vf{number}": {"pkeys": [0x8010]} for number in range(31)})
    observer = lab.get_node("peer").open_peer()
    initial_aliases = query_aliases(observer)
    assert get_results(run_probe(daemon)) == {**HEALTHY, "guid_capacity": "warning",
                                              "identity": "unknown"}
    assert query_aliases(observer) == initial_aliases


def test_probe_reports_missing_service_or_sm(unstarted_lab, daemon):
    unstarted_lab.start(sm=False)
    result = daemon.run_cli("doctor", "--probe", check=False)
    assert result.returncode == 1 and "not running" in result.stderr
    assert get_results(run_probe(daemon.start(VFS))) == {"sm": "problem"}


@pytest.mark.parametrize("interruption", ["client killed", "service stopped", "service killed"])
def test_interrupted_probe_leaks_no_alias(unstarted_lab, daemon, interruption):
    """The SA drops the MAD with a GRH, so the alias stays registered for several seconds."""
    lab = hardened_sa.start_sm(unstarted_lab.start(sm=False), "ignore-grh")
    observer = lab.get_node("peer").open_peer()
    trace = daemon.start_and_wait_active(VFS).start_trace("--own")
    client = daemon.host.with_env(LD_PRELOAD="").spawn(
        "madtun", "doctor", "--probe", "--runtime-dir", daemon.runtime_dir)
    trace.wait_for(direction="out", peer_gid=mads.make_gid(NODES["sm"].guid))
    if interruption == "client killed":
        client.stop(signal.SIGKILL)
    elif interruption == "service stopped":
        daemon.stop()
    else:
        daemon.kill()
        assert len(query_aliases(observer)) == 2
        daemon.start()
    wait_until(lambda: query_aliases(observer) == {GUID}, "the release of the alias")
