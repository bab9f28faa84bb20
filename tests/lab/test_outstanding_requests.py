"""Kernels since mid-2025 limit the outstanding SA and SMP requests of one agent.

The VM's kernels are older, so these tests rely on the same limit in the lab library.
"""
from dataclasses import replace

from support import mads
from support.lab import NODES
from support.process import wait_until

SA_LIMIT, SMP_LIMIT = 16, 128
UNUSED_LID = 99
CLASS_PORT_INFO = mads.make_sa_request(mads.GET, 0x01, sm_key=0xbad)  # OpenSM ignores a wrong key.
NODE_INFO = mads.Mad(mads.SMP, mads.GET, 0x11)


def send_requests(daemon, guest, mad, lid, count):
    """Sends `count` requests, and waits until the service has a transaction for each."""
    for tid in range(count):
        guest.send_request(replace(mad, tid=tid), lid)
    wait_until(lambda: daemon.get_status()["ports"][0]["transactions"] >= count,
               f"{count} transactions")


def test_lab_library_queues_requests_over_outstanding_limit(lab):
    requester, server = lab.get_node("hyp2").open_peer(), lab.get_node("peer").open_peer()
    server.listen(mads.SA, [mads.GET]).listen()
    route = {"lid": NODES["peer"].lid, "pkey_index": requester.get_port()["pkeys"].index(0x8010)}
    for tid in range(SA_LIMIT + 1):
        requester.send_request(replace(CLASS_PORT_INFO, tid=tid), **route)
    requester.send_request(mads.make_vendor_mad(b"sent last"), **route)

    first_requests = [server.recv() for _ in range(SA_LIMIT)]
    assert server.recv().mad.payload == b"sent last"
    server.send_response(first_requests[0])
    assert server.recv().mad.low_tid == SA_LIMIT


def test_unanswered_sa_queries_do_not_block_other_vf(lab, daemon):
    daemon.start_and_wait_active({"unlucky": {"sa": "open"}, "neighbour": {"sa": "open"}})
    blocked_guest, neighbour = daemon.get_vf_host("unlucky").open_peer(), \
        daemon.get_vf_host("neighbour").open_peer()
    send_requests(daemon, blocked_guest, CLASS_PORT_INFO, NODES["sm"].lid, 2 * SA_LIMIT)

    assert mads.parse_node_lids(neighbour.query_sa(mads.make_node_query(4))) == [4]
    assert blocked_guest.poll() is None


def test_unanswered_smps_do_not_block_other_vf(lab, daemon):
    reader = {"diagnostics": "read", "window": 1024}
    daemon.start_and_wait_active({"unlucky": reader, "neighbour": reader})
    blocked_guest, neighbour = daemon.get_vf_host("unlucky").open_peer(), \
        daemon.get_vf_host("neighbour").open_peer()
    send_requests(daemon, blocked_guest, NODE_INFO, UNUSED_LID, 2 * SMP_LIMIT)

    assert not neighbour.send_and_receive(NODE_INFO, NODES["peer"].lid).error
    assert blocked_guest.poll() is None
