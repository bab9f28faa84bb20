"""Tests of libmadtun-sim.so, which must behave like an adapter for other tests to be valid.

In the VM, hyp1 is a real kernel port, so tests that use it verify the emulated behaviour.
"""
import errno
from pathlib import Path

import pytest

from support import mads
from support.lab import NODES, Lab
from support.process import BUILD, ROOT

HYP1, PEER = NODES["hyp1"], NODES["peer"]
CLIENT_SLOT_COUNT = 10


@pytest.fixture
def library_lab(tmp_path):
    """An unstarted lab in which every node uses the library, even in the VM."""
    with Lab(tmp_path / "lab") as lab:
        yield lab


def get_pkey_index(peer, pkey):
    return peer.get_port()["pkeys"].index(pkey)


def test_long_table_arrives_complete(library_lab, tmp_path):
    # Add 60 hosts, on a switch connected to sw2.
    hosts = range(1, 61)
    net = tmp_path / "large.net"
    net.write_text(
        (ROOT / "lab/fabric.net").read_text() + '[7]\t"big"[64]\n\n'
        + 'switchguid=0x0002c90200000300\nSwitch\t64 "big"\n[64]\t"sw2"[7]\n'
        + "".join(f'[{n}]\t"extra{n}"[1]\n' for n in hosts)
        + "".join(f'\ncaguid={0x0002c90400000000 + n * 256:#x}\nHca\t1 "extra{n}"\n'
                  f'[1]\t"big"[{n}]\n' for n in hosts))
    records = library_lab.start(net).get_node("sm").open_peer() \
        .query_sa(mads.make_node_query()).records
    assert sorted(record[44:108].rstrip(b"\0").decode() for record in records) == sorted(
        [*NODES, "sw1", "sw2", "big", *(f"extra{n}" for n in hosts)])


def test_payload_and_address_are_preserved(lab):
    sender, receiver = lab.get_node("hyp1").open_peer(), lab.get_node("peer").open_peer().listen()
    payload = bytes(range(1, 257 - mads.VENDOR_DATA))
    sender.send(mads.make_vendor_mad(payload), PEER.lid, gid=mads.make_gid(PEER.guid), sl=5,
                pkey_index=get_pkey_index(sender, 0x8020))
    received = receiver.recv()
    assert (received.mad.payload, received.lid, received.gid) == (payload, HYP1.lid,
                                                                  mads.make_gid(HYP1.guid))
    assert (received.sl, received.pkey_index) == (5, get_pkey_index(receiver, 0x0020))


@pytest.mark.parametrize("node, pkey", [("hyp2", 0x0020), ("hyp2", 0x7fff), ("outside", 0x8030)],
                         ids=["both_limited", "both_limited_default", "not_a_member"])
def test_receiver_drops_mad_with_mismatched_pkey(library_lab, node, pkey):
    lab = library_lab.start()
    sender, receiver = lab.get_node(node).open_peer(), lab.get_node("peer").open_peer().listen()
    blocked_response = sender.send_and_receive(mads.make_vendor_mad(b"barred"), PEER.lid,
                                               pkey_index=get_pkey_index(sender, pkey),
                                               timeout_ms=100)
    assert blocked_response.error == errno.ETIMEDOUT
    lab.get_node("sm").open_peer().send(mads.make_vendor_mad(b"welcome"), PEER.lid)
    assert receiver.recv().mad.payload == b"welcome"


def test_receiver_drops_mad_for_unknown_gid(lab):
    sender, receiver = lab.get_node("sm").open_peer(), lab.get_node("hyp1").open_peer().listen()
    receiver.query_sa(mads.make_guid_request(mads.SET, HYP1.lid, 9, 0xaa01))
    sender.send(mads.make_vendor_mad(b"stranger"), HYP1.lid, gid=mads.make_gid(0xaa02))
    sender.send(mads.make_vendor_mad(b"alias", tid=2), HYP1.lid, gid=mads.make_gid(0xaa01))
    received = receiver.recv()
    assert (received.mad.payload, received.gid_index) == (b"alias", 9)


@pytest.mark.parametrize("method, is_delivered", [(mads.GET, True), (mads.SET, False)])
def test_long_response_requires_agent_for_ack_method(lab, method, is_delivered):
    """A GetResp is acknowledged with the method Get, regardless of the request's method."""
    requester = lab.get_node("sm").open_peer()
    assert requester.register(mads.VENDOR, rmpp=True)
    server = lab.get_node("hyp1").open_peer().listen(methods=[method], rmpp=True)
    requester.send_request(mads.make_vendor_mad(method=method), HYP1.lid)
    request = server.recv()
    server.send_response(request, mads.make_rmpp_vendor_mad(b"long" * 100))
    # The kernel refuses a second response while it is still sending the first.
    if not is_delivered:
        requester.send_request(mads.make_vendor_mad(method=method, tid=2), HYP1.lid)
        server.send_response(server.recv(), mads.make_vendor_mad(b"short"))
    assert requester.recv().mad.payload == (b"long" * 100 if is_delivered else b"short")


def test_registering_listener_loses_no_pending_response(lab):
    late_listener, remote = lab.get_node("hyp1").open_peer(), \
        lab.get_node("peer").open_peer().listen()
    late_listener.send_request(mads.make_vendor_mad(b"early"), PEER.lid,
                               pkey_index=get_pkey_index(late_listener, 0x8010))
    request = remote.recv()
    late_listener.listen(0x33)
    remote.send_response(request)
    assert late_listener.recv().mad.payload == b"early"
    remote.send(mads.make_vendor_mad(b"late", mgmt_class=0x33), HYP1.lid,
                pkey_index=request.pkey_index)
    assert late_listener.recv().mad.payload == b"late"


def test_second_listener_is_refused_until_first_exits(library_lab):
    lab = library_lab.start()
    first, second = lab.get_node("peer").open_peer().listen(), lab.get_node("peer").open_peer()
    assert not second.register(mads.VENDOR, [mads.GET])
    first.kill()
    second.listen()
    lab.get_node("sm").open_peer().send(mads.make_vendor_mad(b"next"), PEER.lid)
    assert second.recv().mad.payload == b"next"


def test_client_slots_are_freed_after_kills(library_lab):
    lab = library_lab.start()
    survivor = lab.get_node("hyp2").open_peer()
    for _ in range(2 * CLIENT_SLOT_COUNT):
        lab.get_node("hyp1").open_peer().kill()
    for peer in (survivor, lab.get_node("hyp1").open_peer()):
        assert mads.parse_node_lids(peer.query_sa(mads.make_node_query(PEER.lid))) == [PEER.lid]


def test_library_interoperates_with_stock_umad2sim(library_lab):
    lab = library_lab.start()
    [library] = Path("/usr/lib").glob("*/umad2sim/libumad2sim.so")
    stock_host = lab.get_node("sm").with_env(LD_PRELOAD=str(library))
    assert "peer" in stock_host.run("saquery", "NR", PEER.lid).stdout
    server = lab.get_node("peer").open_peer().listen()
    ping = stock_host.spawn("ibping", "-f", "-c", 1, "-t", 10000, PEER.lid)
    server.send_response(server.recv())
    ping.wait_for(lambda: "1 received" in ping.stdout_text, "the first response")


@pytest.mark.parametrize("flow", ["c", "m", "e"], ids=["inventory", "multicast", "events"])
def test_osmtest_passes(lab, flow):
    assert "PASS" in lab.get_node("hyp1").run("osmtest", "-f", flow, "-l", "osmtest.log").stdout


def test_lab_up_runs_command_and_stops_its_processes(daemon, tmp_path):
    script = 'saquery NR 4 >&2 && echo "$IBSIM_PID $OPENSM_PID"; exit 7'
    result = daemon.host.with_env(LD_PRELOAD="", MADTUN_BUILD=str(BUILD)).run(
        ROOT / "lab/up", tmp_path / "up", "sh", "-c", script, check=False)
    assert result.returncode == 7 and "peer" in result.stderr
    assert [Path("/proc", pid).exists() for pid in result.stdout.split()] == [False, False]
