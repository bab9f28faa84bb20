"""Forbidden operations: the guest gets an error status, and the trace has the reason."""
from dataclasses import replace

import pytest

from support import mads, sa
from support.lab import NODES

SM, HYP1, PEER = (NODES[name].lid for name in ("sm", "hyp1", "peer"))
VFS = {"blue": {"guid": "auto", "pkeys": [0x8010, 0x7fff], "classes": ["0x32"]},
       "plain": {"guid": "shared", "pkeys": [0x8010], "classes": ["0x32"]}}
PEER_GID = mads.make_gid(NODES["peer"].guid)


@pytest.mark.parametrize("reason, vf, mad, address", [
    ("sa_write", "blue", mads.make_guid_request(mads.SET, HYP1, 5, 0xbb01), {"lid": SM}),
    ("sa_write", "blue", mads.make_guid_request(mads.DELETE, HYP1, 1), {"lid": SM}),
    ("not_the_sm", "blue", mads.make_node_query(), {"lid": PEER}),
    ("class_not_allowed", "blue", mads.make_vendor_mad(mgmt_class=0x33), {"lid": PEER}),
    ("needs_alias", "plain", mads.make_vendor_mad(method=mads.SET), {"lid": PEER}),
    ("bad_pkey_index", "blue", mads.make_vendor_mad(), {"lid": PEER, "pkey_index": 2}),
    ("bad_gid_index", "blue", mads.make_vendor_mad(),
     {"lid": PEER, "gid": PEER_GID, "gid_index": 1}),
    ("wrong_qp", "blue", mads.make_vendor_mad(), {"lid": PEER, "qp": 77}),
    ("bad_destination", "blue", mads.make_vendor_mad(), {"lid": 0xc000}),
    ("malformed", "blue", replace(mads.make_vendor_mad(), base_version=9), {"lid": PEER}),
], ids=lambda value: value if isinstance(value, str) else "")
def test_forbidden_request_gets_error_status_and_trace_reason(lab, daemon, reason, vf, mad,
                                                              address):
    trace = daemon.start_and_wait_active(VFS).start_trace()
    response = daemon.get_vf_host(vf).open_peer().send_and_receive(mad, **address)
    assert response.error == 0 and response.mad.status != 0
    assert response.mad.method & mads.RESPONSE and response.mad.low_tid == mad.tid
    record = trace.wait_for(vf=vf, direction="out")
    assert (record["verdict"], record["reason"], record["wire_tid"]) == ("refuse", reason, None)


@pytest.mark.parametrize("mad, reason", [
    (mads.Mad(mads.CM, mads.SEND, 0x14), "class_not_allowed"),
    (mads.make_vendor_mad(method=mads.GET | mads.RESPONSE), "unsolicited_response"),
], ids=["cm", "response"])
def test_forbidden_message_is_dropped_and_traced(lab, daemon, mad, reason):
    trace = daemon.start_and_wait_active(VFS).start_trace()
    daemon.get_vf_host("blue").open_peer().send(mad, PEER)
    record = trace.wait_for(vf="blue")
    assert (record["verdict"], record["reason"], record["wire_tid"]) == ("drop", reason, None)


def test_listener_requires_allowed_class_alias_and_free_method(lab, daemon):
    blue = daemon.start_and_wait_active(VFS).get_vf_host("blue").open_peer()
    assert not blue.register(0x33, [mads.GET])
    assert not blue.register(mads.PMA, [mads.GET])
    assert not daemon.get_vf_host("plain").open_peer().register(mads.VENDOR, [mads.GET])
    assert blue.register(mads.VENDOR, [mads.GET])
    assert not daemon.get_vf_host("blue").open_peer().register(mads.VENDOR, [mads.GET])


def test_sm_key_in_guest_request_is_cleared(lab, daemon):
    """OpenSM drops a request with a wrong key, so a response proves that the key was cleared."""
    query = mads.make_sa_request(mads.GET_TABLE, mads.NODE_RECORD, sm_key=0xbad)
    assert lab.get_node("hyp1").open_peer().send_and_receive(query, SM, timeout_ms=300).error
    assert PEER in mads.parse_node_lids(
        daemon.start_and_wait_active(VFS).get_vf_host("blue").open_peer().query_sa(query))


def test_correct_sm_key_gives_tenant_no_extra_access(lab, daemon):
    """A tenant may read this record, but the SA returns its ServiceKey only with the SM_Key."""
    secret = b"sixteen bytes..."
    record = sa.SERVICE.pack(7, sa.pack_gid(PEER_GID), 0x8010) + bytes(6) + secret
    registration = mads.make_sa_request(mads.SET, sa.SERVICE_RECORD, [0, 1, 2, 5], record)
    assert lab.get_node("peer").open_peer().query_sa(registration).status == 0
    daemon.start_and_wait_active({**VFS, "open": {"sa": "open"}})
    for name, is_visible in (("open", True), ("blue", False)):
        returned_record, = daemon.get_vf_host(name).open_peer().query_sa(
            sa.make_table_query(sa.SERVICE_RECORD, sm_key=1)).records
        assert (secret in returned_record) == is_visible, name
