"""The VF to which a MAD is routed, and the address fields at each endpoint."""
import errno

import pytest

from support import mads
from support.lab import NODES, format_partitions
from support.process import wait_until

HYP1, PEER = NODES["hyp1"], NODES["peer"]
PKEYS = {"blue": [0x8010, 0x7fff], "navy": [0x7fff, 0x8010], "red": [0x7fff, 0x8020],
         "pale": [0x0010], "faint": [0x0010]}
GUIDS = {name: 0x0002c903aa000001 + number for number, name in enumerate(PKEYS)}
GIDS = {name: mads.make_gid(guid) for name, guid in GUIDS.items()}
VFS = {name: {"guid": f"{GUIDS[name]:#018x}", "pkeys": pkeys, "classes": ["0x32"]}
       for name, pkeys in PKEYS.items()}


@pytest.fixture
def trace(lab, daemon):
    return daemon.start_and_wait_active(VFS).start_trace()


@pytest.fixture
def open_guest(daemon, trace):
    return lambda name: daemon.get_vf_host(name).open_peer()


@pytest.fixture
def remote(lab):
    return lab.get_node("peer").open_peer().listen()


def get_pkey_index(peer, pkey):
    return peer.get_port()["pkeys"].index(pkey)


def test_same_tid_from_two_vfs_is_demultiplexed(open_guest, remote):
    guests = {name: open_guest(name) for name in ("blue", "navy")}
    for name, peer in guests.items():
        peer.send_request(mads.make_vendor_mad(name.encode(), tid=7), PEER.lid,
                          pkey_index=get_pkey_index(peer, 0x8010))
    requests = [remote.recv(), remote.recv()]
    assert requests[0].mad.tid != requests[1].mad.tid
    for request in reversed(requests):
        remote.send_response(request)
    for name, peer in guests.items():
        response = peer.recv().mad
        assert (response.low_tid, response.payload) == (7, name.encode())


def test_same_tids_to_sa_are_demultiplexed(open_guest):
    guests = {name: open_guest(name) for name in ("blue", "navy")}
    for tid in range(1, 41):
        for name, peer in guests.items():
            peer.send_request(mads.make_path_query(GIDS[name], mads.make_gid(PEER.guid), tid=tid),
                              NODES["sm"].lid)
    for name, peer in guests.items():
        responses = [peer.recv().mad for _ in range(40)]
        assert sorted(response.low_tid for response in responses) == list(range(1, 41))
        assert {mads.parse_paths(response)[0].sgid for response in responses} == {GIDS[name]}


def test_outbound_request_has_vf_pkey_and_gid(open_guest, remote):
    red = open_guest("red")
    red.send_request(mads.make_vendor_mad(b"hello"), PEER.lid, pkey_index=1,
                     gid=mads.make_gid(PEER.guid), sl=3)
    request = remote.recv()
    assert (request.lid, request.gid, request.sl) == (HYP1.lid, GIDS["red"], 3)
    assert request.pkey_index == get_pkey_index(remote, 0x0020)
    remote.send_response(request)
    response = red.recv()
    assert (response.mad.payload, response.pkey_index, response.gid_index) == (b"hello", 1, 0)


def test_grh_selects_vf_within_partition(open_guest, remote):
    guests = {name: open_guest(name).listen() for name in ("blue", "navy")}
    for name, peer in guests.items():
        remote.send_request(mads.make_vendor_mad(name.encode()), HYP1.lid, gid=GIDS[name],
                            pkey_index=get_pkey_index(remote, 0x8010))
        request = peer.recv()
        assert (request.mad.payload, request.gid) == (name.encode(), mads.make_gid(PEER.guid))
        assert request.pkey_index == PKEYS[name].index(0x8010)
        peer.send_response(request)
        response = remote.recv()
        assert (response.mad.low_tid, response.gid) == (1, GIDS[name])


def test_pkey_selects_vf_without_grh(open_guest, remote):
    guests = {0x8010: open_guest("blue").listen(), 0x0020: open_guest("red").listen()}
    for pkey, peer in guests.items():
        remote.send_request(mads.make_vendor_mad(hex(pkey).encode()), HYP1.lid,
                            pkey_index=get_pkey_index(remote, pkey))
        request = peer.recv()
        assert (request.mad.payload, request.gid) == (hex(pkey).encode(), None)
        peer.send_response(request)
        assert remote.recv().mad.payload == hex(pkey).encode()


def test_ambiguous_request_is_dropped(daemon, open_guest, remote, trace):
    blue, navy = open_guest("blue").listen(), open_guest("navy").listen()
    remote.send(mads.make_vendor_mad(b"whose?"), HYP1.lid,
                pkey_index=get_pkey_index(remote, 0x8010))
    trace.wait_for(verdict="drop", reason="ambiguous")
    navy.unregister(mads.VENDOR)
    daemon.wait_for("navy", listeners=0)
    remote.send(mads.make_vendor_mad(b"yours", tid=2), HYP1.lid,
                pkey_index=get_pkey_index(remote, 0x8010))
    assert blue.recv().mad.payload == b"yours"


@pytest.mark.parametrize("gid, reason", [(GIDS["red"], "foreign_partition"),
                                         (GIDS["navy"], "no_listener"),
                                         (mads.make_gid(HYP1.guid), "no_such_gid")])
def test_request_without_eligible_listener_is_dropped(open_guest, remote, trace, gid, reason):
    red = open_guest("red").listen()
    remote.send(mads.make_vendor_mad(b"stray"), HYP1.lid, gid=gid,
                pkey_index=get_pkey_index(remote, 0x8010))
    trace.wait_for(direction="in", reason=reason)
    remote.send(mads.make_vendor_mad(b"red", tid=2), HYP1.lid,
                pkey_index=get_pkey_index(remote, 0x0020))
    assert red.recv().mad.payload == b"red"


@pytest.mark.parametrize("source, target", [("blue", "navy"), ("blue", "pale"), ("pale", "blue")])
@pytest.mark.parametrize("has_grh", [True, False], ids=["by_gid", "by_pkey"])
def test_request_between_vfs_is_switched_locally(open_guest, source, target, has_grh):
    client, server = open_guest(source), open_guest(target).listen()
    client.send_request(mads.make_vendor_mad(b"next door", tid=9), HYP1.lid,
                        gid=GIDS[target] if has_grh else None)
    request = server.recv()
    assert (request.lid, request.gid) == (HYP1.lid, GIDS[source] if has_grh else None)
    assert PKEYS[target][request.pkey_index] & 0x7fff == 0x0010
    server.send_response(request)
    response = client.recv().mad
    assert (response.low_tid, response.payload) == (9, b"next door")


@pytest.mark.parametrize("source, pkey_index, reason", [("faint", 0, "limited_membership"),
                                                        ("red", 1, "foreign_partition")])
def test_request_between_vfs_requires_partition_membership(open_guest, trace, source, pkey_index,
                                                           reason):
    server = open_guest("pale").listen()
    open_guest(source).send(mads.make_vendor_mad(b"barred"), HYP1.lid, gid=GIDS["pale"],
                            pkey_index=pkey_index)
    trace.wait_for(verdict="drop", reason=reason)
    open_guest("blue").send(mads.make_vendor_mad(b"welcome"), HYP1.lid, gid=GIDS["pale"])
    assert server.recv().mad.payload == b"welcome"


def test_retry_is_sent_on_the_wire(open_guest, remote):
    blue = open_guest("blue")
    blue.send_request(mads.make_vendor_mad(b"again", tid=5), PEER.lid, timeout_ms=100, retries=150)
    remote.recv()
    while not (response := blue.poll(10)):
        if retry := remote.poll():
            remote.send_response(retry)
    assert (response.error, response.mad.low_tid, response.mad.payload) == (0, 5, b"again")


def test_late_response_does_not_match_reused_tid(open_guest, remote):
    blue = open_guest("blue")
    blue.send_request(mads.make_vendor_mad(b"old"), PEER.lid, timeout_ms=100)
    old_request = remote.recv()
    assert blue.recv().error == errno.ETIMEDOUT
    blue.send_request(mads.make_vendor_mad(b"new"), PEER.lid)
    new_request = remote.recv()
    remote.send_response(old_request)
    remote.send_response(new_request)
    assert blue.recv().mad.payload == b"new"


def test_pkey_translation_tracks_sm_index_change(lab, daemon, open_guest, remote, trace):
    red, blue, host = open_guest("red"), open_guest("blue"), lab.get_node("hyp1").open_peer()
    old_index = get_pkey_index(host, 0x8020)
    members = {"hyp1": "full", "peer": "full"}

    lab.set_partitions(format_partitions(p0010=members))
    daemon.wait_for("red", state="pending", reason="pkey_missing")
    wait_until(lambda: red.get_port()["pkeys"][:2] == [0x7fff, 0], "removal of the guest's P_Key")

    # Another partition reuses the index in the port's table. The VF must not get that P_Key.
    lab.stop_sm()  # A running OpenSM would not reuse the index.
    lab.set_partitions(format_partitions(p0010=members, p0015=members))
    lab.start_sm()
    wait_until(lambda: "0x8015" in daemon.get_status()["ports"][0]["pkeys"], "the port's new P_Key")
    assert get_pkey_index(host, 0x8015) == old_index
    wait_until(lambda: len(mads.parse_aliases(host.query_sa(mads.make_guid_query(HYP1.lid))))
               == len(VFS), "the aliases to be registered with the new SM")
    daemon.wait_for("red", sa_confirmed=True)
    assert red.send_and_receive(mads.make_vendor_mad(b"lost"), PEER.lid, pkey_index=1).mad.status \
        != 0
    trace.wait_for(vf="red", verdict="refuse", reason="pkey_missing")

    lab.set_partitions(format_partitions(p0010=members, p0015=members, p0020=members))
    wait_until(lambda: red.get_port()["pkeys"][:2] == PKEYS["red"],
               "the guest's P_Key to be restored")
    wait_until(lambda: 0x8020 in remote.get_port()["pkeys"], "the remote P_Key to be restored")
    for peer, pkey in ((red, 0x8020), (blue, 0x8010)):
        peer.send(mads.make_vendor_mad(b"found"), PEER.lid, pkey_index=get_pkey_index(peer, pkey))
        request = remote.recv()
        assert (request.mad.payload, request.pkey_index) == (b"found", get_pkey_index(remote, pkey))


def test_pkey_reorder_is_applied_to_attached_guest(daemon, open_guest, remote):
    blue = open_guest("blue")
    daemon.reload(VFS | {"blue": VFS["blue"] | {"pkeys": [0x8020, 0x8010]}})
    wait_until(lambda: blue.get_port()["pkeys"][:2] == [0x8020, 0x8010],
               "the guest's P_Key order to change")
    blue.send(mads.make_vendor_mad(), PEER.lid, pkey_index=0)
    assert remote.recv().pkey_index == get_pkey_index(remote, 0x0020)
