"""A VF without pkeys, on a fabric with OpenSM's default partition (ALL=full)."""
import pytest

from support import mads, sa
from support.lab import NODES
from support.process import wait_until

GUID, SIBLING_GUID = 0x0002c903aa000001, 0x0002c903aa000002
GID = mads.make_gid(GUID)
SM, HYP1, PEER = NODES["sm"], NODES["hyp1"], NODES["peer"]
VF = {"guid": hex(GUID), "pkeys": None, "classes": ["0x32"]}


@pytest.fixture
def lab(unstarted_lab):
    unstarted_lab.set_partitions("Default=0x7fff, ipoib : ALL=full ;\n")
    return unstarted_lab.start()


def query_node_lids(peer):
    return mads.parse_node_lids(peer.query_sa(mads.make_node_query()))


def test_vf_sees_only_itself_and_sm_until_pkeys_is_set(lab, daemon):
    daemon.start({}).run_cli("vf", "add", "blue", "--guid", f"{GUID:#018x}")
    status = daemon.wait_for("blue", state="active", reason="no_partition", pkeys=[])
    assert "set pkeys" in status["detail"]
    host = daemon.get_vf_host("blue")
    assert "State: Active" in host.run("ibstat").stdout
    assert host.run("saquery").stdout.count("NodeRecord dump") == 2
    assert lab.get_node("peer").open_peer().query_sa(
        sa.make_service_request(1, mads.make_gid(PEER.guid), 0)).status == 0
    guest = host.open_peer()
    assert query_node_lids(guest) == [SM.lid, HYP1.lid]
    for attribute in (mads.MCMEMBER_RECORD, sa.SERVICE_RECORD):
        assert not guest.query_sa(sa.make_table_query(attribute)).records
    assert not guest.query_sa(sa.make_path_query(sgid=GID)).records

    daemon.run_cli("vf", "set", "blue", "--pkeys", "0x7fff")
    daemon.wait_for("blue", state="active", reason=None)
    assert PEER.lid in query_node_lids(guest)
    daemon.run_cli("vf", "set", "blue", "--unset", "pkeys")
    assert query_node_lids(guest) == [SM.lid, HYP1.lid]


def test_vf_cannot_send_receive_or_register(lab, daemon):
    daemon.start_and_wait_active(
        {"blue": VF, "sibling": {"guid": hex(SIBLING_GUID), "pkeys": [0xffff]}})
    trace = daemon.start_trace("--drops")
    guest = daemon.get_vf_host("blue").open_peer().listen()
    for guid in (PEER.guid, SIBLING_GUID):
        assert not guest.query_sa(mads.make_path_query(GID, mads.make_gid(guid))).records
    for request in (sa.make_join(sa.make_broadcast_mgid(0x7fff), GID),
                    sa.make_service_request(1, GID, 0), sa.make_service_request(1, GID, 0x7fff)):
        assert guest.query_sa(request).status == sa.DENIED
    guest.send_request(mads.make_vendor_mad(), PEER.lid)
    assert guest.recv().mad.status != 0
    trace.wait_for(vf="blue", reason="no_partition")
    lab.get_node("peer").open_peer().send_request(mads.make_vendor_mad(), HYP1.lid)
    trace.wait_for(direction="in", class_="0x32")
    assert not guest.poll()


def test_open_sa_and_diagnostics_need_no_partition(lab, daemon):
    daemon.start_and_wait_active({"blue": {**VF, "pkeys": [], "sa": "open",
                                           "diagnostics": "read"}})
    host, peer = daemon.get_vf_host("blue"), lab.get_node("peer").open_peer()
    guest = host.open_peer().listen(mads.SA, [sa.REPORT])
    assert query_node_lids(guest) == query_node_lids(peer)
    assert f"{PEER.guid:#018x}" in host.run("smpquery", "nodeinfo", PEER.lid).stdout
    assert "PortXmitData" in host.run("perfquery", PEER.lid, 1).stdout

    assert guest.query_sa(sa.make_subscription(66)).status == 0
    observer = lab.get_node("hyp1").open_peer()
    wait_until(lambda: sa.query_subscribed_traps(observer, mads.make_gid(HYP1.guid)) == {66},
               "the subscription")
    group = "ff15:1234::1"
    assert peer.query_sa(
        sa.make_join(group, mads.make_gid(PEER.guid), create_pkey=0xffff)).status == 0
    assert sa.parse_notice(guest.recv_report()) == (66, group)
