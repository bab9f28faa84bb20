"""CM on InfiniBand: between a VF and another host, and between two VFs."""
import os
from collections import namedtuple

import pytest

from support import cm, mads
from support.lab import NODES

HYP1, PEER = NODES["hyp1"], NODES["peer"]
BLUE_PKEY = 0x8010
GUIDS = {"blue": 0x0002c903aa000001, "navy": 0x0002c903aa000002}
VFS = {name: {"guid": f"{guid:#018x}", "pkeys": [BLUE_PKEY]} for name, guid in GUIDS.items()}
Endpoint = namedtuple("Endpoint", "peer lid gid")
# All endpoints use the same communication ID, so only the service's translation separates them.
COMM_ID = 0x1234


@pytest.fixture
def open_guest(lab, daemon):
    daemon.start_and_wait_active(VFS, {
        "ib": {"device": lab.get_node("hyp1").open_peer().get_port()["device"], "own_cm": True}})
    return lambda name: Endpoint(cm.listen(daemon.get_vf_host(name).open_peer()), HYP1.lid,
                                 mads.make_gid(GUIDS[name]))


@pytest.fixture
def remote(lab):
    return Endpoint(cm.listen(lab.get_node("peer").open_peer()), PEER.lid, mads.make_gid(PEER.guid))


def send_req(active, passive):
    active.peer.send(cm.make_req(COMM_ID, active.gid, passive.gid, (active.lid, passive.lid),
                                 BLUE_PKEY),
                     passive.lid, pkey_index=active.peer.get_port()["pkeys"].index(BLUE_PKEY))


def connect(active, passive):
    """Completes a handshake, and returns the REQ and the REP as received."""
    send_req(active, passive)
    req = cm.expect_message(passive.peer, cm.REQ)
    cm.send_response(passive.peer, req, cm.make_rep(COMM_ID, cm.parse_ids(req.mad)[0]))
    rep = cm.expect_message(active.peer, cm.REP)
    passive_id, active_id = cm.parse_ids(rep.mad)
    assert active_id == COMM_ID
    cm.send_response(active.peer, rep, cm.make_message(cm.RTU, COMM_ID, passive_id))
    assert cm.parse_ids(cm.expect_message(passive.peer, cm.RTU).mad) == (cm.parse_ids(req.mad)[0],
                                                                         COMM_ID)
    return req, rep


def disconnect(active, passive, req, rep):
    active_id, passive_id = cm.parse_ids(req.mad)[0], cm.parse_ids(rep.mad)[0]
    cm.send_response(active.peer, rep, cm.make_dreq(COMM_ID, passive_id))
    assert cm.parse_ids(cm.expect_message(passive.peer, cm.DREQ).mad) == (active_id, COMM_ID)
    cm.send_response(passive.peer, req, cm.make_message(cm.DREP, COMM_ID, active_id))
    assert cm.parse_ids(cm.expect_message(active.peer, cm.DREP).mad) == (passive_id, COMM_ID)


def list_connections(daemon):
    return sorted((row["vf"], row["role"], row["state"]) for row in daemon.get_connections())


def test_two_vfs_with_same_comm_id_connect_to_remote_host(daemon, open_guest, remote):
    endpoints = {name: open_guest(name) for name in VFS}
    handshakes = {name: connect(endpoint, remote) for name, endpoint in endpoints.items()}
    assert len({cm.parse_ids(req.mad)[0] for req, _ in handshakes.values()}) == 2
    assert {name: cm.parse_ca_guid(req.mad) for name, (req, _) in handshakes.items()} == GUIDS
    disconnect(endpoints["blue"], remote, *handshakes["blue"])
    assert list_connections(daemon) == [("blue", "active", "closed"),
                                        ("navy", "active", "established")]
    assert endpoints["navy"].peer.poll() is None


def test_inbound_req_is_routed_to_vf_by_gid(daemon, open_guest, remote):
    blue, navy = open_guest("blue"), open_guest("navy")
    handshake = connect(remote, navy)
    assert list_connections(daemon) == [("navy", "passive", "established")]
    disconnect(remote, navy, *handshake)
    assert list_connections(daemon) == [("navy", "passive", "closed")]
    assert blue.peer.poll() is None


def test_two_vfs_on_one_port_connect_and_disconnect(daemon, open_guest):
    blue, navy = open_guest("blue"), open_guest("navy")
    handshake = connect(blue, navy)
    assert list_connections(daemon) == [("blue", "active", "established"),
                                        ("navy", "passive", "established")]
    disconnect(blue, navy, *handshake)
    assert list_connections(daemon) == [("blue", "active", "closed"), ("navy", "passive", "closed")]


def test_req_to_vf_without_guest_is_rejected(open_guest, remote):
    send_req(remote, Endpoint(None, HYP1.lid, mads.make_gid(GUIDS["blue"])))
    rej = cm.expect_message(remote.peer, cm.REJ).mad
    assert (cm.parse_ids(rej)[1], cm.parse_reject_reason(rej)) == (COMM_ID, cm.NO_SUCH_SERVICE)


def test_connections_command_lists_all_fields(daemon, open_guest, remote):
    req, _ = connect(open_guest("blue"), remote)
    wire_id = f"{cm.parse_ids(req.mad)[0]:#010x}"
    local_gid = mads.make_gid(GUIDS["blue"])
    row, = daemon.get_connections()
    assert row.pop("age_seconds") >= 0
    assert row.pop("pid") > 0 and row.pop("uid") == os.getuid()
    assert row.pop("command").startswith("python")
    assert row == {"vf": "blue", "role": "active", "state": "established", "guest_id": "0x00001234",
                   "wire_id": wire_id, "peer_id": "0x00001234", "peer_lid": PEER.lid,
                   "peer_gid": remote.gid, "pkey": "0x8010", "vlan": None,
                   "service_id": "0x0000000000000001", "local_gid": local_gid, "port_space": None,
                   "local_port": None, "peer_port": None, "local_address": None,
                   "peer_address": None}
    heading, line = daemon.run_cli("connections", "--verbose").stdout.splitlines()
    assert heading.split()[:3] == ["VF", "ROLE", "STATE"]
    assert line.split()[:8] == ["blue", "active", "established", "-", f"[{local_gid}]:*",
                                f"[{remote.gid}]:0x0000000000000001", str(PEER.lid), "0x8010"]
    assert line.split()[-3:] == ["0x00001234", wire_id, "0x00001234"]
    assert daemon.get_connections("--vf", "navy") == []


def test_killed_guest_causes_dreq_to_peer(daemon, open_guest, remote):
    blue = open_guest("blue")
    req, _ = connect(blue, remote)
    blue.peer.kill()
    dreq = cm.expect_message(remote.peer, cm.DREQ).mad
    assert (cm.parse_ids(dreq), cm.parse_qpn(dreq)) == ((cm.parse_ids(req.mad)[0], COMM_ID), cm.QP)
    assert daemon.get_connections() == []


def test_dreq_is_retransmitted_after_port_is_removed_from_config(daemon, open_guest, remote):
    connect(open_guest("blue"), remote)
    daemon.reload({}, {"other": {"device": "absent0"}})
    first, second = (cm.expect_message(remote.peer, cm.DREQ).mad for _ in range(2))
    assert cm.parse_ids(first) == cm.parse_ids(second)
