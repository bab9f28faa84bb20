"""A VF's SMPs to its local port, to which the service responds from cached port attributes."""
import re

from support.process import wait_until

VFS = {"plain": {"guid": "0x0002c903aa000002"}, "reader": {"diagnostics": "read"}}
VF_SPECIFIC_FIELDS = {"SystemGuid", "Guid", "PortGuid", "PartCap", "GuidCap"}


def run_smpquery(host, attribute, *target):
    text = host.run("smpquery", attribute, *target).stdout
    return {name: value for name, value in re.findall(r"^(\w[\w ]*):\.*(.*)", text, re.MULTILINE)
            if name not in VF_SPECIFIC_FIELDS}


def test_local_smp_responses_match_port_and_send_no_mad(lab, daemon):
    trace = daemon.start_and_wait_active(VFS).start_trace()
    default_vf, host = daemon.get_vf_host("plain"), lab.get_node("hyp1")
    wait_until(lambda: "hyp1" in default_vf.run("smpquery", "nodedesc", 2).stdout,
               "the port attributes to be cached")
    for attribute in ("nodedesc", "nodeinfo", "portinfo"):
        for target in (["2"], ["-D", "0"]):
            assert run_smpquery(default_vf, attribute, *target) \
                == run_smpquery(host, attribute, *target) != {}

    # Port 2 of the adapter does not belong to the VF.
    assert default_vf.run("smpquery", "portinfo", 2, 2, check=False).returncode != 0
    trace.wait_for(reason="diagnostics_off")
    assert {record["verdict"] for record in trace.get_records(vf="plain")} == {"answer", "refuse"}


def test_local_smp_responses_track_port_changes(lab, daemon):
    default_vf = daemon.start_and_wait_active(VFS).get_vf_host("plain")
    lab.stop_sm()
    lab.reassign_lid("hyp1", 20)
    lab.start_sm()
    wait_until(lambda: run_smpquery(default_vf, "portinfo", "-D", "0")["Lid"] == "20",
               "the new LID")
    lab.run_console_command('Unlink "hyp1"')
    wait_until(lambda: run_smpquery(default_vf, "portinfo", "-D", "0")["LinkState"] == "Down",
               "the link to be down")


def test_uncached_local_smp_is_sent_by_worker_thread(lab, daemon):
    reader = daemon.start_and_wait_active(VFS).get_vf_host("reader")
    reader.run("smpquery", "-D", "nodeinfo", "0,1")
    assert "send-worker" not in daemon.process.get_thread_names()
    tunnelled = reader.run("smpquery", "-D", "vlarb", "0").stdout
    assert "send-worker" in daemon.process.get_thread_names()
    assert tunnelled == lab.get_node("hyp1").run("smpquery", "-D", "vlarb", "0").stdout
