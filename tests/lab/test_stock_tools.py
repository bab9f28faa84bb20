"""Unmodified tools, run as VFs."""
import re

import pytest

from support import mads
from support.lab import NODES, format_partitions
from support.process import wait_until

BLUE, NAVY = "0x0002c903aa000001", "0x0002c903aa000002"
VFS = {"blue": {"guid": BLUE, "pkeys": [0x8010, 0x7fff], "classes": ["0x32"]}}


def test_ibstat_prints_alias_guid(lab, daemon):
    output = daemon.start_and_wait_active(VFS).get_vf_host("blue").run("ibstat").stdout
    for line in (f"Port GUID: {BLUE}", f"Node GUID: {BLUE}", "State: Active", "Base lid: 2",
                 "SM lid: 1"):
        assert line in output
    assert f"{NODES['hyp1'].guid:x}" not in output


def test_saquery_lists_multi_mad_node_table(lab, daemon):
    output = daemon.start_and_wait_active(VFS).get_vf_host("blue").run("saquery").stdout
    assert {"hyp2", "peer"} <= set(re.findall(r"NodeDescription\.+(\w+)", output))
    assert "red1" in lab.get_node("hyp1").run("saquery").stdout and "red1" not in output


@pytest.mark.parametrize("node", ["hyp1", "hyp2"])
def test_saquery_finds_path_between_two_aliases(lab, daemon, make_daemon, node):
    navy = {"navy": {"guid": NAVY, "pkeys": [0x8010, 0x7fff]}}
    if node == "hyp1":
        daemon.start_and_wait_active(VFS | navy)
    else:
        daemon.start_and_wait_active(VFS)
        make_daemon(node).start_and_wait_active(navy)
    gid_pair = f"{mads.make_gid(BLUE)}-{mads.make_gid(NAVY)}"
    output = daemon.get_vf_host("blue").run("saquery", "--sgid-to-dgid", gid_pair).stdout
    fields = dict(re.findall(r"(\w+)\.{2,}(\S+)", output))
    assert (fields["sgid"], fields["dgid"]) == (mads.make_gid(BLUE), mads.make_gid(NAVY))
    assert (int(fields["dlid"]), fields["pkey"]) == (NODES[node].lid, "0x8010")


@pytest.fixture
def ibping_lab(unstarted_lab, daemon):
    """ibping uses P_Key index 0, which on a physical host is the default partition."""
    unstarted_lab.set_partitions(format_partitions(p7fff={"peer": "full"}, p0010={"hyp1": "full"}))
    unstarted_lab.start()
    daemon.start_and_wait_active(
        {"blue": {"guid": BLUE, "pkeys": [0x7fff, 0x8010], "classes": ["0x32"]}})
    return unstarted_lab


def run_ibping(host, node, count):
    output = host.run("ibping", "-f", "-c", count, NODES[node].lid, check=False).stdout
    return f"{count} packets transmitted, {count} received" in output


def test_ibping_from_vf_to_remote_host_succeeds(ibping_lab, daemon):
    ibping_lab.get_node("peer").spawn("ibping", "-S")
    wait_until(lambda: run_ibping(ibping_lab.get_node("sm"), "peer", 1), "the server to listen")
    assert run_ibping(daemon.get_vf_host("blue"), "peer", 20)


def test_ibping_from_remote_host_to_vf_succeeds(ibping_lab, daemon):
    daemon.get_vf_host("blue").spawn("ibping", "-S")
    daemon.wait_for("blue", listeners=1)
    assert run_ibping(ibping_lab.get_node("peer"), "hyp1", 20)


@pytest.mark.parametrize("command, mgmt_class", [("smpquery nodeinfo 4", "SMP"),
                                                 ("perfquery 4 1", "PMA")])
def test_diagnostics_are_refused_by_default(lab, daemon, command, mgmt_class):
    trace = daemon.start_and_wait_active(VFS).start_trace()
    assert daemon.get_vf_host("blue").run(*command.split(), check=False).returncode != 0
    record = trace.wait_for(class_=mgmt_class)
    assert (record["verdict"], record["wire_tid"]) == ("refuse", None)
    assert record["reason"] == "diagnostics_off"
