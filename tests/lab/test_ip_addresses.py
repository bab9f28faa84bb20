"""RDMA-CM requests on InfiniBand, for VFs with `addresses`.

The lab has no verbs device, so these VFs are pending for lack of a UD QP. They still carry MADs.
"""
import json
import re

import pytest

from support import cm, mads
from support.daemon import Daemon
from support.lab import NODES
from support.metrics import Metrics

pytestmark = pytest.mark.not_on_kernel("it has a verbs device")

HYP1, PEER = NODES["hyp1"], NODES["peer"]
PORT_GID, PEER_GID = mads.make_gid(HYP1.guid), mads.make_gid(PEER.guid)
BLUE, RED = 0x8010, 0x8020
ALIAS = "0x0002c903aa000001"
PEER_IP = "192.0.2.100"


def make_vf(address, pkeys, guid="shared", **keys):
    return {"guid": guid, "pkeys": pkeys, "rdma_cm": True, "addresses": [address], **keys}


VFS = {"web": make_vf("192.0.2.1", [BLUE]),
       "db": make_vf("192.0.2.2", [RED, 0x0010], address_pkey=0x0010),
       "pale": make_vf("192.0.2.3", [0x0010]),
       "red": make_vf("192.0.2.1", [RED]),
       "alias": make_vf("192.0.2.4", [BLUE], ALIAS),
       "raw": {"guid": "0x0002c903aa000002", "pkeys": [BLUE]}}


@pytest.fixture(scope="module")
def hyp1(module_lab, tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("hyp1"), module_lab.get_node("hyp1").env) as daemon:
        daemon.start(VFS, {"ib": {"own_cm": True}})
        for name, keys in VFS.items():
            daemon.wait_for(name, reason="ipoib_qp_failed" if "addresses" in keys else None)
        yield daemon


@pytest.fixture(scope="module")
def guests(hyp1):
    return {name: cm.listen(hyp1.get_vf_host(name).open_peer()) for name in VFS}


@pytest.fixture(scope="module")
def remote(module_lab):
    return cm.listen(module_lab.get_node("peer").open_peer())


def send_from_remote(remote, comm_id, address, pkey):
    index = [key | 0x8000 for key in remote.get_port()["pkeys"]].index(pkey)
    remote.send(cm.make_ip_req(comm_id, PEER_IP, address, 7174, (PEER_GID, PORT_GID),
                               lids=(PEER.lid, HYP1.lid), pkey=pkey), HYP1.lid, pkey_index=index)


def test_req_goes_to_vf_by_partition_and_address(hyp1, guests, remote):
    trace = hyp1.start_trace("--class", "cm", "--drops")
    for comm_id, (name, address, pkey) in enumerate(
            [("web", "192.0.2.1", BLUE), ("red", "192.0.2.1", RED), ("db", "192.0.2.2", BLUE)], 1):
        send_from_remote(remote, comm_id, address, pkey)
        assert cm.parse_ids(cm.expect_message(guests[name], cm.REQ).mad)[0] == comm_id
    send_from_remote(remote, 9, "192.0.2.2", RED)
    assert cm.parse_reject_reason(cm.expect_message(remote, cm.REJ).mad) == cm.NO_SUCH_SERVICE
    trace.wait_for(reason="no_such_address")

    row, = hyp1.get_connections("--vf", "db")
    assert (row["local_address"], row["peer_address"], row["local_gid"], row["peer_gid"]) \
        == ("192.0.2.2", PEER_IP, PORT_GID, PEER_GID)
    line = hyp1.run_cli("connections", "--vf", "db").stdout.splitlines()[1]
    assert line.split()[3:6] == ["tcp", "192.0.2.2:7174", f"{PEER_IP}:50000"]


def test_req_leaves_only_with_vfs_own_address(hyp1, guests, remote):
    def send_req(name, source, source_gid):
        guests[name].send(cm.make_ip_req(7, source, PEER_IP, 7174, (source_gid, PEER_GID),
                                         lids=(HYP1.lid, PEER.lid), pkey=BLUE), PEER.lid)
    trace = hyp1.start_trace("--class", "cm", "--drops")
    for name, source_gid in [("web", PORT_GID), ("raw", mads.make_gid(VFS["raw"]["guid"]))]:
        send_req(name, "192.0.2.2", source_gid)
        cm.expect_message(guests[name], cm.REJ)
        trace.wait_for(vf=name, reason="foreign_address")
    send_req("web", "192.0.2.1", PORT_GID)
    assert cm.parse_ca_guid(cm.expect_message(remote, cm.REQ).mad) not in (0, HYP1.guid)


def test_shared_vf_gets_paths_as_full_and_limited_member_and_they_are_cached(hyp1, guests):
    def count_cache_hits(name):
        return Metrics(hyp1)("vf_cache_hits_total", vf=name)
    for name in ("web", "pale"):
        for dgid, dlid in [(PEER_GID, PEER.lid), (PORT_GID, HYP1.lid),
                           (mads.make_gid(ALIAS), HYP1.lid)]:
            def get_path_from_cache():
                hit_count = count_cache_hits(name)
                query = mads.make_path_query(PORT_GID, dgid)
                path, = mads.parse_paths(guests[name].query_sa(query))
                assert (path.dgid, path.dlid) == (dgid, dlid)
                return count_cache_hits(name) > hit_count
            hyp1.process.wait_for(get_path_from_cache, f"a cached path from {name} to {dgid}")


@pytest.mark.parametrize("vf, peer, reasons", [
    ("web", "192.0.2.2", []), ("web", "192.0.2.4", []), ("alias", "192.0.2.1", []),
    ("web", ALIAS, []), ("web", f"{PEER.guid:#x}", []), ("pale", "192.0.2.1", []),
    ("pale", "192.0.2.2", ["both_limited"]), ("raw", "192.0.2.1", ["no_address"]),
    ("web", VFS["raw"]["guid"], ["no_address"]), ("web", PEER_IP, ["vf_not_active"])])
def test_reach_accepts_ip_addresses(hyp1, vf, peer, reasons):
    reply = json.loads(hyp1.run_cli("reach", "--json", vf, peer, check=False).stdout)
    assert [reason["reason"] for reason in reply["reasons"]] == reasons


@pytest.mark.parametrize("vf, options, reason", [
    ("db", [], None), ("web", ["--dst-ip", PEER_IP], None), ("raw", [], None),
    ("web", ["--src-ip", "192.0.2.2"], "foreign_address"),
    ("db", ["--pkey", "0x8020"], "foreign_address"),
    ("raw", ["--dst-ip", PEER_IP], "foreign_address")])
def test_explain_describes_rdma_cm_request(hyp1, vf, options, reason):
    output = hyp1.run_cli("explain", "--json", "--vf", vf, "cm", "req", "--lid", PEER.lid, *options)
    assert json.loads(output.stdout)["reason"] == reason


def test_stored_vf_has_addresses_in_show_export_and_doctor(hyp1):
    flags = ["--guid", "shared", "--pkeys", "0x8010,0x8040", "--rdma-cm", "true", "--addresses",
             "192.0.2.1,FD00::1"]
    result = hyp1.run_cli("vf", "add", "green", *flags, check=False)
    assert result.returncode != 0 and "192.0.2.1 is a duplicate of vf web's" in result.stderr
    hyp1.run_cli("vf", "add", "green", *flags, "--address-pkey", "0x8040")
    assert "in force: 192.0.2.1,fd00::1" in hyp1.run_cli("vf", "show", "green").stdout
    export = hyp1.directory / "export.toml"
    export.write_text(hyp1.run_cli("vf", "export").stdout)
    keys = json.loads(hyp1.run_cli("vf", "show", "--json", "green").stdout)["asked"]
    hyp1.run_cli("vf", "del", "green")
    hyp1.run_cli("vf", "apply", export)
    assert json.loads(hyp1.run_cli("vf", "show", "--json", "green").stdout)["asked"] == keys
    assert (keys["addresses"], keys["address_pkey"]) == (["192.0.2.1", "fd00::1"], "0x8040")
    assert "p0040=0x0040, ipoib : " in hyp1.run_cli("doctor", check=False).stdout


def test_doctors_line_gives_partition_its_broadcast_group(module_lab, hyp1):
    partitions = (module_lab.directory / "partitions.conf").read_text() \
        + f"plain=0x0050 : {HYP1.guid:#018x}=full ;\n"
    module_lab.set_partitions(partitions)
    hyp1.run_cli("vf", "add", "plain", "--guid", "shared", "--pkeys", "0x8050", "--rdma-cm", "true",
                 "--addresses", "192.0.2.1")
    hyp1.wait_for("plain", reason="ipoib_group_refused")
    line, = re.findall("p0050=.*;", hyp1.run_cli("doctor", check=False).stdout)
    module_lab.set_partitions(partitions + line + "\n")
    hyp1.wait_for("plain", reason="ipoib_qp_failed")
