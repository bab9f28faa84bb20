"""`madtun reach` reports whether a VF can connect to a peer, and each reason that it cannot."""
import json

import pytest

from support import cm, hardened_sa, mads, sa
from support.daemon import Daemon
from support.lab import NODES
from support.process import wait_until

PEER = NODES["peer"]
# hyp1 is a full member of blue and red; hyp2 is a full member of blue and limited in red.
PKEYS = {"blue": [0x8010, 0x7fff], "pale": [0x0010], "mist": [0x0010], "pink": [0x0020],
         "bare": [0x7fff], "red": [0x8020]}
GUIDS = {name: f"{0x0002c903aa000001 + index:#018x}" for index, name in enumerate(PKEYS)}
VFS = {name: {"guid": GUIDS[name], "pkeys": pkeys} for name, pkeys in PKEYS.items()}
OWN_CM_PORTS = {"ib": {"own_cm": True}}
REMOTE_GUID = "0x0002c903bb000001"
HYP2_VFS = {"pink": {"guid": "auto", "pkeys": [0x0020]}}


@pytest.fixture(scope="module")
def hyp1(module_lab, tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("hyp1"), module_lab.get_node("hyp1").env) as daemon:
        yield daemon.start_and_wait_active(VFS, OWN_CM_PORTS)


def run_reach(daemon, vf, peer):
    result = daemon.run_cli("reach", "--json", vf, peer, check=False)
    reply = json.loads(result.stdout)
    assert result.returncode == (0 if reply["reachable"] else 1)
    assert reply["reachable"] == (reply["result"] == "yes") != bool(reply["reasons"])
    assert reply["path"] or reply["reasons"]
    first_reason = reply["reasons"][0] if reply["reasons"] else {}
    assert all(reply[key] == first_reason.get(key) for key in ("reason", "detail", "remedy"))
    assert all(reason["detail"] and reason["remedy"] for reason in reply["reasons"])
    return reply


def get_result(daemon, vf, peer):
    """Returns the result, followed by the name of each reason."""
    reply = run_reach(daemon, vf, peer)
    return (reply["result"], *(reason["reason"] for reason in reply["reasons"]))


def test_reach_matches_path_query_of_every_vf(hyp1):
    guids = [node.guid for node in NODES.values()] + [int(guid, 16) for guid in GUIDS.values()]
    for vf in VFS:
        guest = hyp1.get_vf_host(vf).open_peer()
        for guid in guids:
            paths = mads.parse_paths(
                guest.query_sa(mads.make_path_query(mads.make_gid(GUIDS[vf]), mads.make_gid(guid))))
            path = run_reach(hyp1, vf, f"{guid:#x}")["path"]
            actual = [(path["sgid"], path["dgid"], path["dlid"], int(path["pkey"], 16) | 0x8000)
                      for path in [path] if path]
            assert actual == [(path.sgid, path.dgid, path.dlid, path.pkey | 0x8000)
                              for path in paths], (vf, guid)


def test_lid_guid_and_gid_resolve_to_same_peer(hyp1):
    for name in (PEER.lid, hex(PEER.lid), f"{PEER.guid:#018x}", "0002:c903:0000:0401",
                 mads.make_gid(PEER.guid)):
        assert run_reach(hyp1, "blue", name)["path"] == {
            "sgid": mads.make_gid(GUIDS["blue"]), "dgid": mads.make_gid(PEER.guid), "slid": 2,
            "dlid": 4, "pkey": "0x8010", "sl": 0, "mtu": 2048, "rate_gbps": 10}
    assert hyp1.run_cli("reach", "blue", 4).stdout.splitlines() == [
        "blue can reach 4", f"from: {mads.make_gid(GUIDS['blue'])}, LID 2",
        f"to:   {mads.make_gid(PEER.guid)}, LID 4", "path: P_Key 0x8010, SL 0, MTU 2048, 10 Gb/s"]


def expect_reasons(daemon):
    for vf, node, reason, peer_pkeys in [
        ("blue", "peer", None, None),
        ("blue", "red1", "no_common_partition", {"0x7fff", "0x8020"}),
        ("blue", "outside", "no_common_partition", {"0x7fff"}),  # The SA hides this node from hyp1.
        ("pink", "peer", "both_limited", {"0x7fff", "0x8010", "0x0020"}),
        ("bare", "peer", "both_limited", {"0x7fff", "0x8010", "0x0020"}),
    ]:
        for name in (NODES[node].lid, hex(NODES[node].guid)):
            reply = run_reach(daemon, vf, name)
            assert reply["reason"] == reason, (vf, name)
            assert not reason or set(reply["peer_pkeys"]) == peer_pkeys, (vf, name)
    for name in (77, "0x0002c90300007701", "fe80::1", "fec0::2:c903:0:401"):
        assert run_reach(daemon, "blue", name)["reason"] == "unknown_peer", name


def test_unreachable_peer_reports_first_reason(hyp1):
    expect_reasons(hyp1)
    assert run_reach(hyp1, "pale", GUIDS["mist"])["reason"] == "both_limited"
    assert hyp1.run_cli("reach", "blue", NODES["red1"].lid, check=False).stdout.splitlines() == [
        "blue cannot reach 9",
        "reason: no_common_partition: the VF has 0x8010, 0x7fff, and the peer has 0x7fff, 0x8020 "
        "among the keys that the SA returns to this port",
        "remedy: if they must communicate, make the peer a full member of partition 0x0010 in the "
        "SM; or add 0x8020 to the pkeys of vf blue"]


def test_limited_port_reports_limited_peer(module_lab, tmp_path):
    with Daemon(tmp_path, module_lab.get_node("hyp2").env) as hyp2:
        reply = run_reach(hyp2.start_and_wait_active(HYP2_VFS), "pink", PEER.lid)
        assert reply["reason"] == "both_limited"
        assert f"make port {NODES['hyp2'].guid:#018x} a full member" in reply["remedy"]
        assert run_reach(hyp2, "pink", NODES["blue1"].lid)["reason"] == "no_common_partition"
        assert run_reach(hyp2, "pink", NODES["red1"].lid)["path"]["pkey"] == "0x0020"


def test_suggested_fixes_make_peer_reachable(hyp1):
    for pkeys, peer, expected_fix, fixed_pkeys in [
        ("0x0020", PEER.lid, "put 0x8020 in the pkeys of vf new", "0x8020"),
        ("0x8010", NODES["red1"].lid, "add 0x8020 to the pkeys of vf new", "0x8010,0x8020"),
    ]:
        hyp1.run_cli("vf", "add", "new", "--pkeys", pkeys)
        hyp1.wait_for("new", state="active")
        assert expected_fix in run_reach(hyp1, "new", peer)["remedy"]
        hyp1.run_cli("vf", "set", "new", "--pkeys", fixed_pkeys)
        assert run_reach(hyp1, "new", peer)["reachable"]
        hyp1.run_cli("vf", "del", "new")


def test_inactive_endpoint_is_reported(hyp1):
    guid = "0x0002c903aa0000ff"
    hyp1.run_cli("vf", "add", "green", "--guid", guid, "--pkeys", "0x8030")
    hyp1.wait_for("green", reason="pkey_missing")
    for vf, peer, reason in (("green", 5, "vf_not_active"), ("blue", guid, "peer_not_active")):
        reply = run_reach(hyp1, vf, peer)
        assert reply["reason"] == reason and "P_Key 0x8030 is missing" in reply["detail"]
    hyp1.run_cli("vf", "del", "green")


def test_reach_is_not_charged_to_vf(hyp1):
    def get_usage():
        return json.loads(hyp1.run_cli("stats", "--vf", "red", "--json").stdout)["usage"]["vfs"][0]
    before = get_usage()
    assert run_reach(hyp1, "red", PEER.lid)["reachable"]
    assert [get_usage()[key] for key in ("mads", "sa_cost")] == [before["mads"], before["sa_cost"]]


def test_explain_suggests_reach_command(hyp1):
    gid = mads.make_gid(PEER.guid)
    assert f"madtun reach blue {gid}\n" in hyp1.run_cli(
        "explain", "--vf", "blue", "sa", "get", "path", "--dgid", gid).stdout


def test_invalid_peer_or_vf_is_rejected(hyp1):
    for peer in ("0", "0xc000", "70000", "0x0000000000000000", "::", sa.make_broadcast_mgid(0x10),
                 "hyp2"):
        result = hyp1.run_cli("reach", "blue", peer, check=False)
        assert result.returncode == 2 and f'"{peer}"' in result.stderr
    result = hyp1.run_cli("reach", "nobody", 4, check=False)
    assert result.returncode == 1 and 'no VF is named "nobody"' in result.stderr


def test_unresponsive_sa_does_not_block_other_commands(module_lab, hyp1):
    with module_lab.sm.pause():
        reach_process = hyp1.host.with_env(LD_PRELOAD="").spawn(
            "madtun", "reach", "--runtime-dir", hyp1.runtime_dir, "blue", PEER.lid)
        hyp1.get_status()
        assert reach_process.wait() == 1 and "reason: sa_silent" in reach_process.stdout_text
        assert reach_process.stdout_text.startswith("it is unknown whether")
    hyp1.wait_for("blue", state="active")


@pytest.mark.parametrize("key", ["right", "none"])
def test_reach_reports_reasons_under_hardened_sa(unstarted_lab, daemon, make_daemon, key):
    hardened_sa.start_sm(unstarted_lab.start(sm=False), "untrusted", "allow-aliases")
    ports = {"ib": hardened_sa.make_ports_with_key(daemon, key)["ib"] | OWN_CM_PORTS["ib"]}
    daemon.start_and_wait_active(VFS, ports)
    daemon.process.wait_for(lambda: daemon.get_status()["ports"][0]["sa_hardened"],
                            "detection of the hardened SA")
    expect_reasons(daemon)
    detail = run_reach(daemon, "blue", NODES["red1"].lid)["detail"]
    assert ("among the keys that the SA returns" in detail) == (key == "none")

    hyp2 = make_daemon("hyp2")
    hyp2.start_and_wait_active({"far": {"guid": REMOTE_GUID, "pkeys": [0x0020]}})
    for peer in (REMOTE_GUID, NODES["hyp2"].lid):
        assert get_result(daemon, "blue", peer) == ("unknown", "remote_alias")


def test_vf_of_other_host_is_unknown(lab, daemon, make_daemon):
    """The SA has a path in the blue partition, in which hyp2's port is and its VF is not."""
    daemon.start_and_wait_active({"blue": {"pkeys": [0x8010]}}, OWN_CM_PORTS)
    hyp2 = make_daemon("hyp2").start_and_wait_active(
        {"far": {"guid": REMOTE_GUID, "pkeys": [0x0020]}}, OWN_CM_PORTS)
    for peer in (REMOTE_GUID, mads.make_gid(REMOTE_GUID), NODES["hyp2"].lid):
        assert get_result(daemon, "blue", peer) == ("unknown", "remote_alias"), peer
    assert daemon.run_cli("reach", "blue", REMOTE_GUID, check=False).stdout.startswith(
        f"it is unknown whether blue can reach {REMOTE_GUID}\n")
    assert get_result(daemon, "blue", hex(NODES["hyp2"].guid)) == ("yes",)

    blue_guid = daemon.get_vf_status("blue")["guid"]
    assert f"madtun reach for that VF and {blue_guid}" in run_reach(
        daemon, "blue", REMOTE_GUID)["remedy"]
    assert run_reach(hyp2, "far", blue_guid)["vf_pkeys"] == ["0x0020"]


def test_duplicate_guid_is_resolved_to_remote_holder(lab, daemon, make_daemon):
    keys = {"guid": REMOTE_GUID, "pkeys": [0x8010]}
    make_daemon("hyp2").start_and_wait_active({"far": keys})
    daemon.start({"blue": {"pkeys": [0x8010]}, "incoming": keys}, OWN_CM_PORTS)
    daemon.wait_for("blue", state="active")
    daemon.wait_for("incoming", reason="duplicate_guid")
    assert get_result(daemon, "blue", REMOTE_GUID) == ("unknown", "remote_alias")
    assert run_reach(daemon, "blue", REMOTE_GUID)["path"]["dlid"] == NODES["hyp2"].lid


def test_path_without_own_cm_is_not_reachable(lab, daemon):
    daemon.start_and_wait_active({"blue": VFS["blue"], "pale": VFS["pale"]})
    assert get_result(daemon, "blue", PEER.lid) == ("no", "cm_not_owned")
    assert run_reach(daemon, "blue", PEER.lid)["path"]["dlid"] == PEER.lid
    lines = daemon.run_cli("reach", "blue", PEER.lid, check=False).stdout.splitlines()
    assert lines[0] == "blue has a path to 4, but cannot connect to it" \
        and "madtun-cm-dkms" in lines[-1]
    assert get_result(daemon, "blue", NODES["red1"].lid) == ("no", "no_common_partition",
                                                             "cm_not_owned")
    assert get_result(daemon, "blue", GUIDS["pale"]) == ("yes",)


def test_cm_held_by_host_is_reported(lab, daemon):
    cm.listen(lab.get_node("hyp1").open_peer())
    daemon.start_and_wait_active({"blue": VFS["blue"]}, OWN_CM_PORTS)
    assert get_result(daemon, "blue", PEER.lid) == ("no", "cm_taken")


def test_result_equals_router_verdict_for_req(lab, daemon):
    """Sends a REQ between each pair of VFs, and compares its delivery with the result."""
    vfs = {name: {"guid": f"{0x0002c903aa000001 + index:#018x}", "pkeys": [0x8010], **keys}
           for index, (name, keys) in enumerate({
               "client": {}, "server": {}, "no_cm": {"classes": ["0x32"]},
               "no_quota": {"max_connections": 0}, "shared": {"guid": "shared"}}.items())}
    daemon.start_and_wait_active(vfs, OWN_CM_PORTS)
    hyp1_node, trace = NODES["hyp1"], daemon.start_trace("--class", "cm", "--drops")
    guids = {name: daemon.get_vf_status(name)["guid"] for name in vfs}
    guests = {name: daemon.get_vf_host(name).open_peer() for name in vfs}
    for name in ("client", "server", "no_quota"):
        cm.listen(guests[name])
    for comm_id, (source, target, expected_reasons, drop_reason) in enumerate([
        ("client", "server", [], None),
        ("no_cm", "server", ["class_not_allowed"], "class_not_allowed"),
        ("client", "no_cm", ["class_not_allowed"], "no_listener"),
        ("no_quota", "server", ["too_many_connections"], "too_many_connections"),
        ("client", "no_quota", ["too_many_connections"], "too_many_connections"),
        ("shared", "server", ["needs_alias"], "needs_alias"),
        ("client", "shared", ["peer_is_host"], "no_such_gid"),
        ("no_cm", "no_quota", ["class_not_allowed", "too_many_connections"], "class_not_allowed"),
    ], start=1):
        assert get_result(daemon, source, guids[target]) \
            == ("no" if drop_reason else "yes", *expected_reasons), (source, target)
        drop_count = len(trace.get_records())
        guests[source].send(cm.make_req(comm_id, mads.make_gid(guids[source]),
                                        mads.make_gid(guids[target]), pkey=0x8010), hyp1_node.lid)
        if drop_reason:
            drops = wait_until(lambda: trace.get_records()[drop_count:], "the drop of the REQ")
            assert drops[0]["reason"] == drop_reason, (source, target)
        else:
            cm.expect_message(guests[target], cm.REQ)
    assert get_result(daemon, "client", hyp1_node.lid) == ("no", "peer_is_host")


def test_suspended_endpoint_is_reported(hyp1):
    hyp1.run_cli("vf", "suspend", "pale")
    for vf, peer, reason in (("pale", GUIDS["blue"], "vf_not_active"),
                             ("blue", GUIDS["pale"], "peer_not_active")):
        assert get_result(hyp1, vf, peer) == ("no", reason)
        assert "suspended" in run_reach(hyp1, vf, peer)["detail"]
    hyp1.run_cli("vf", "resume", "pale")
    hyp1.wait_for("pale", state="active")


def test_vf_with_sriov_function_is_unknown(lab, daemon):
    daemon.start({"blue": {"pci": "fffe:fd:1c.7", "guid": f"{NODES['blue1'].guid:#018x}",
                           "pkeys": [0x8010]}})
    daemon.wait_for("blue", reason="function_missing")
    assert get_result(daemon, "blue", PEER.lid) == ("unknown", "sriov_function")


def test_vf_without_pkeys_is_in_no_partition(lab, daemon):
    daemon.start_and_wait_active({"new": {"pkeys": []}}, OWN_CM_PORTS)
    assert get_result(daemon, "new", PEER.lid) == ("no", "no_partition")
