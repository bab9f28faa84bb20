"""SMPs and performance queries as a VF, and OpenSM's own test suite."""
import re

import pytest

from support import mads
from support.lab import NODES

GUID = "0x0002c903aa000001"
VFS = {"plain": {"guid": "0x0002c903aa000002", "pkeys": [0x8010, 0x7fff]},
       "reader": {"guid": GUID, "pkeys": [0x8010, 0x7fff], "diagnostics": "read"}}


def test_default_vf_reads_only_its_own_port(lab, daemon):
    trace = daemon.start_and_wait_active(VFS).start_trace("--drops")
    default_vf = daemon.get_vf_host("plain")
    assert "fe80::2:c903:aa00:2" in default_vf.run("ibaddr").stdout
    for target in (["2"], ["-D", "0"]):
        node = default_vf.run("smpquery", "nodeinfo", *target).stdout
        assert node.count("0x0002c903aa000002") == 3 and "0x0002c903000002" not in node
        assert re.search(r"GuidCap:\.+1\n", default_vf.run("smpquery", "portinfo", *target).stdout)
        pkeys = default_vf.run("smpquery", "pkeys", *target).stdout
        assert re.findall(r"0x(?!0000)\w{4}", pkeys) == ["0x8010", "0x7fff"]
    assert default_vf.run("smpdump", "2", "0x14").stdout.split()[:8] == \
        ["0002", "c903", "aa00", "0002"] + ["0000"] * 4
    for command in (["smpquery", "nodeinfo", "4"], ["smpquery", "-D", "nodeinfo", "0,1"],
                    ["perfquery"]):
        assert default_vf.run(*command, check=False).returncode != 0
    assert len(trace.process.wait_for(lambda: trace.get_records(class_="PMA"),
                                      "the trace record")) == 1
    assert {record["reason"] for record in trace.get_records()} == {"diagnostics_off"}


def normalize_output(text):
    """Removes values that vary between runs, and replaces the local GUIDs with one name."""
    text = re.sub(r"generated on .*|activity count \d+|(Data|Pkts|Wait):\.+\d+", "", text)
    return re.sub(r"2c903(0000020[01]|aa000001)", "local", text)


@pytest.mark.parametrize("command", ["ibnetdiscover", "iblinkinfo", "ibtracert 2 5", "ibroute 6",
                                     "sminfo", "perfquery 6 2"])
def test_read_only_vf_output_equals_host_output(lab, daemon, command):
    tunnelled = daemon.start_and_wait_active(VFS).get_vf_host("reader").run(*command.split()).stdout
    direct = lab.get_node("hyp1").run(*command.split()).stdout
    assert direct and normalize_output(tunnelled) == normalize_output(direct)


def test_read_only_vf_cannot_modify_fabric(lab, daemon):
    trace = daemon.start_and_wait_active(VFS).start_trace("--drops")
    reader, host = daemon.get_vf_host("reader"), lab.get_node("hyp1")

    def get_packet_count():
        return int(re.search(r"PortXmitPkts:\.+(\d+)", host.run("perfquery", 6, 1).stdout)[1])

    def get_switch_state():
        return [host.run("smpquery", attribute, 7, 3).stdout for attribute in ("pkeys", "portinfo")]
    before = get_packet_count(), get_switch_state()
    assert reader.run("perfquery", "-R", 6, 1, check=False).returncode != 0
    assert reader.run("ibportstate", 7, 3, "disable", check=False).returncode != 0
    pkey_table = mads.Mad(mads.SMP, mads.SET, 0x16, body=bytes(40) + b"\x80\x10", modifier=3 << 16)
    assert reader.open_peer().send_and_receive(pkey_table, 7).mad.status != 0
    for attribute in ("PortCounters", "PortInfo", "P_KeyTable"):
        trace.wait_for(method="Set", attribute=attribute, verdict="refuse", reason="fabric_write")
    assert get_packet_count() >= before[0] and get_switch_state() == before[1]

    host.run("perfquery", "-R", 6, 1)  # The same writes succeed from the host.
    assert get_packet_count() < before[0]
    assert host.open_peer().send_and_receive(pkey_table, 7).mad.status == 0 \
        and get_switch_state() != before[1]


def test_vf_cannot_register_as_sm_or_read_sm_key(lab, daemon):
    reader = daemon.start_and_wait_active(VFS).get_vf_host("reader").open_peer()
    assert not reader.register(mads.SMP, [mads.GET])
    sm_info = mads.Mad(mads.SMP, mads.GET, 0x20, body=bytes(48) + (1).to_bytes(8, "big"))
    lid = NODES["sm"].lid
    assert any(lab.get_node("hyp1").open_peer().send_and_receive(sm_info, lid).mad.body[48:56])
    assert not any(reader.send_and_receive(sm_info, lid).mad.body[48:56])


@pytest.mark.parametrize("flow, guid", [("m", "auto"), ("s", "auto"), ("e", "auto"),
                                        ("v", "shared")])
def test_osmtest_passes_on_open_vf(lab, daemon, flow, guid):
    """Flow v identifies a path by its two LIDs, so it fails on any host while an alias exists.

    Flow a combines v and m, and m requires an alias, so no VF can pass flow a.
    """
    vf = daemon.start_and_wait_active({"open": {"sa": "open", "guid": guid}}).get_vf_host("open")
    for flow_name in ("c", flow):
        assert "PASS" in vf.run("osmtest", "-f", flow_name).stdout
