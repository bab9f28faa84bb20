"""Isolation of multicast groups, service records and subscriptions between tenants."""
import json
import os

import pytest

from support import mads, sa
from support.lab import NODES
from support.process import wait_until

BLUE, RED = mads.make_gid(0x0002c903aa000001), mads.make_gid(0x0002c903aa000002)
VFS = {"blue": {"guid": "0x0002c903aa000001", "pkeys": [0x8010, 0x7fff]},
       "red": {"guid": "0x0002c903aa000002", "pkeys": [0x8020, 0x7fff]}}
PRIVATE_MGID = "ff15:1234::1"  # This MGID does not encode a P_Key.


@pytest.fixture
def host(lab):
    """A physical host in both tenants' partitions."""
    return lab.get_node("peer").open_peer()


def list_groups(daemon):
    groups = json.loads(daemon.run_cli("groups", "--json").stdout)["groups"]
    return {(group["vf"], group["mgid"], *group["join_state"], group["state"]) for group in groups}


def test_tenant_joins_and_creates_groups_only_in_its_partitions(host, daemon):
    trace = daemon.start_and_wait_active({**VFS, "shared": {"guid": "shared"}}).start_trace(
        "--drops")
    blue, red = daemon.get_vf_host("blue").open_peer(), daemon.get_vf_host("red").open_peer()
    assert red.query_sa(sa.make_join(PRIVATE_MGID, RED, create_pkey=0x8020)).status == 0
    assert red.query_sa(sa.make_join(sa.make_broadcast_mgid(0x20), RED)).status == 0
    assigned_mgid = \
        sa.parse_groups(red.query_sa(sa.make_join(None, RED, create_pkey=0x8020)))[0].mgid
    for request in (sa.make_join(PRIVATE_MGID, BLUE),
                    sa.make_join(PRIVATE_MGID, BLUE, create_pkey=0x8010),
                    sa.make_join(sa.make_broadcast_mgid(0x20), BLUE),
                    sa.make_join(None, BLUE, create_pkey=0x8020),
                    sa.make_join("ff12:401b:8020::7", BLUE, create_pkey=0x8010)):
        assert blue.query_sa(request).status == sa.DENIED
    wait_until(lambda: len(trace.get_records(vf="blue", reason="foreign_partition")) == 5,
               "five trace records")
    port_gid = mads.make_gid(NODES["hyp1"].guid)
    shared = daemon.get_vf_host("shared").open_peer()
    assert shared.query_sa(sa.make_join(sa.make_broadcast_mgid(0x7fff), port_gid)).status \
        == sa.DENIED
    trace.wait_for(vf="shared", reason="needs_alias")
    assert sa.query_members(host) == {(PRIVATE_MGID, RED), (sa.make_broadcast_mgid(0x20), RED),
                                      (assigned_mgid, RED)}
    assert PRIVATE_MGID in daemon.run_cli("groups", "--vf", "red").stdout


def test_leave_cannot_remove_membership_of_other_vf_or_host(lab, host, daemon):
    trace = daemon.start_and_wait_active({**VFS, "open": {"sa": "open"}}).start_trace("--drops")
    group, port_gid = sa.make_broadcast_mgid(0x7fff), mads.make_gid(NODES["hyp1"].guid)
    blue, red = daemon.get_vf_host("blue").open_peer(), daemon.get_vf_host("red").open_peer()
    assert lab.get_node("hyp1").open_peer().query_sa(sa.make_join(group, port_gid)).status == 0
    assert red.query_sa(sa.make_join(group, RED)).status == 0
    assert blue.query_sa(sa.make_join(group, BLUE, state=3)).status == 0
    for peer in (blue, daemon.get_vf_host("open").open_peer()):
        for other_gid in (RED, port_gid):
            assert peer.query_sa(sa.make_leave(group, other_gid)).status == sa.INVALID_GID
    trace.wait_for(vf="blue", reason="foreign_gid")
    assert blue.query_sa(sa.make_leave(group, BLUE)).status == 0
    assert list_groups(daemon) == {("blue", group, "non_member", "joined"),
                                   ("red", group, "full", "joined")}
    assert blue.query_sa(sa.make_leave(group, BLUE, state=2)).status == 0
    assert sa.query_members(host) == {(group, RED), (group, port_gid)}


def test_service_records_are_isolated_between_tenants(host, daemon):
    daemon.start_and_wait_active(VFS)
    blue, red = daemon.get_vf_host("blue").open_peer(), daemon.get_vf_host("red").open_peer()
    assert red.query_sa(sa.make_service_request(1, RED, 0x8020)).status == 0
    assert blue.query_sa(sa.make_service_request(2, BLUE, 0x8020)).status == sa.DENIED
    assert blue.query_sa(sa.make_service_request(2, RED, 0x8010)).status == sa.INVALID_GID
    assert blue.query_sa(sa.make_service_request(1, RED, 0x8020, mads.DELETE)).status \
        == sa.INVALID_GID
    assert sa.query_services(red) == sa.query_services(host) == {(1, RED, 0x8020)}
    assert sa.query_services(blue) == set()


def test_service_record_without_pkey_is_in_own_partition(host, daemon):
    def send_request(method):
        return blue.query_sa(sa.make_service_request(1, BLUE, 0, method))
    daemon.start_and_wait_active({**VFS, "blue": {**VFS["blue"], "pkeys": [0x7fff, 0x8010]}})
    blue, red = daemon.get_vf_host("blue").open_peer(), daemon.get_vf_host("red").open_peer()
    for new_pkeys in ([0x7fff, 0x8010], [0x7fff, 0x8020, 0x8010]):
        assert send_request(mads.SET).status == 0
        assert sa.query_services(host) == {(1, BLUE, 0x8010)}
        assert sa.query_services(red) == set()
        assert red.query_sa(sa.make_service_request(1, BLUE, 0, mads.GET)).status == sa.NO_RECORDS
        daemon.reload({**VFS, "blue": {**VFS["blue"], "pkeys": new_pkeys}})
        assert send_request(mads.GET).status == 0
        assert send_request(mads.DELETE).status == 0
        assert sa.query_services(host) == set()


def test_quotas_are_enforced_during_burst(host, daemon):
    limits = {"max_groups": 3, "max_services": 1, "max_subscriptions": 1}
    blue = daemon.start_and_wait_active({"blue": {**VFS["blue"], **limits}}).get_vf_host("blue") \
        .open_peer()
    for tid in range(10):
        blue.send_request(sa.make_join(f"ff15:1234::{tid}", BLUE, create_pkey=0x8010, tid=tid), 1)
    assert sorted(blue.recv().mad.status for _ in range(10)) == [0] * 3 + [sa.NO_RESOURCES] * 7
    assert len(sa.query_members(host)) == 3
    for requests in ([sa.make_service_request(1, BLUE, 0x8010),
                      sa.make_service_request(2, BLUE, 0x8010)],
                     [sa.make_subscription(64), sa.make_subscription(65)]):
        assert [blue.query_sa(request).status for request in [*requests, requests[0]]] \
            == [0, sa.NO_RESOURCES, 0]


def create_registrations(daemon):
    """Registers two groups and a service from a process that then exits."""
    blue = daemon.start_and_wait_active(VFS).get_vf_host("blue").open_peer()
    for request in (sa.make_join(PRIVATE_MGID, BLUE, create_pkey=0x8010),
                    sa.make_join(sa.make_broadcast_mgid(0x7fff), BLUE),
                    sa.make_service_request(1, BLUE, 0x8010)):
        assert blue.query_sa(request).status == 0
    blue.close()
    return {(PRIVATE_MGID, BLUE), (sa.make_broadcast_mgid(0x7fff), BLUE)}, {(1, BLUE, 0x8010)}


@pytest.mark.parametrize("service_is_stopped", [False, True])
def test_registrations_are_restored_after_sm_restart(lab, host, daemon, service_is_stopped):
    registrations = create_registrations(daemon)
    if service_is_stopped:
        daemon.stop()
    lab.restart_sm()
    if service_is_stopped:
        daemon.start()
    wait_until(lambda: (sa.query_members(host), sa.query_services(host)) == registrations,
               "the registrations to be restored")


def test_registrations_are_removed_with_partition_or_vf(host, daemon):
    create_registrations(daemon)
    daemon.reload({"blue": {**VFS["blue"], "pkeys": [0x7fff]}})
    wait_until(lambda: sa.query_members(host) == {(sa.make_broadcast_mgid(0x7fff), BLUE)}
               and not sa.query_services(host), "removal of the partition's registrations")
    daemon.reload({})
    wait_until(lambda: not mads.parse_aliases(host.query_sa(mads.make_guid_query(2))),
               "the release of the alias")
    assert not sa.query_members(host)


def test_del_after_resume_leaves_no_service_record(host, daemon):
    daemon.start({}).run_cli("vf", "add", "blue", "--guid", VFS["blue"]["guid"], "--pkeys",
                             "0x8010", "--max-services", 1000)
    daemon.wait_for("blue", state="active")
    blue = daemon.get_vf_host("blue").open_peer()
    for service_id in range(1000):
        assert blue.query_sa(sa.make_service_request(service_id, BLUE, 0x8010)).status == 0
    daemon.run_cli("vf", "suspend", "blue")
    wait_until(lambda: not sa.query_services(host), "removal of the service records")
    daemon.run_cli("vf", "resume", "blue")
    daemon.run_cli("vf", "del", "blue")
    wait_until(lambda: not mads.parse_aliases(host.query_sa(mads.make_guid_query(2))),
               "the release of the alias")
    daemon.wait_until_idle()
    assert not sa.query_services(host)


@pytest.mark.parametrize("is_link_down", [False, True])
def test_new_vf_with_same_name_and_guid_inherits_nothing(lab, host, daemon, is_link_down):
    create_registrations(daemon)
    assert daemon.get_vf_host("blue").open_peer().query_sa(sa.make_subscription(66)).status == 0
    if is_link_down:
        lab.run_console_command('Unlink "hyp1"')
        wait_until(lambda: not sa.query_members(host), "the SM to drop the port")
    daemon.reload({"red": VFS["red"]})
    daemon.reload(VFS)
    if is_link_down:
        lab.run_console_command('ReLink "hyp1"')
    daemon.wait_for("blue", state="active", subscriptions=0)
    assert not sa.query_services(host) and not sa.query_members(host)
    assert not list_groups(daemon)


def test_new_owner_inherits_nothing_through_restart(lab, host, daemon):
    create_registrations(daemon)
    assert daemon.get_vf_host("blue").open_peer().query_sa(sa.make_subscription(66)).status == 0
    daemon.stop()
    daemon.start({**VFS, "blue": {**VFS["blue"], "owner": f":{os.getegid()}"}})
    daemon.wait_for("blue", state="active", subscriptions=0)
    assert not sa.query_services(host) and not sa.query_members(host)
    assert not list_groups(daemon)


def test_report_is_delivered_only_if_subject_is_visible(lab, host, daemon):
    trace = daemon.start_and_wait_active({**VFS, "deaf": {"pkeys": [0x8010]}}).start_trace(
        "--own", "--class", "sa")
    guests = {name: daemon.get_vf_host(name).open_peer().listen(mads.SA, [sa.REPORT])
              for name in ("blue", "red", "deaf")}
    for name in ("blue", "red"):
        assert guests[name].query_sa(sa.make_subscription()).status == 0
        # The response implies that the VF's view has been loaded.
        guests[name].query_sa(mads.make_node_query())
    trace.wait_for(direction="in", attribute="InformInfo")

    def expect_report(name, trap, subject):
        while (notice := sa.parse_notice(guests[name].recv_report())) != (trap, subject):
            assert notice[0] >= 128, notice  # Only switch traps may be interleaved.

    for name, pkey, node in [("red", 0x8020, "red1"), ("blue", 0x8010, "blue1")] * 2:
        host_gid = mads.make_gid(NODES["peer"].guid)
        assert host.query_sa(sa.make_join(f"ff15::{pkey:x}", host_gid, create_pkey=pkey)).status \
            == 0
        expect_report(name, 66, f"ff15::{pkey:x}")
        assert host.query_sa(sa.make_leave(f"ff15::{pkey:x}", host_gid)).status == 0
        expect_report(name, 67, f"ff15::{pkey:x}")
        lab.run_console_command(f'Unlink "{node}"')
        expect_report(name, 65, mads.make_gid(NODES[node].guid))
        lab.run_console_command(f'ReLink "{node}"')
        expect_report(name, 64, mads.make_gid(NODES[node].guid))
    trace.wait_for(vf="blue", reason="hidden")
    trace.wait_for(own=True, method="ReportResp")
    assert not guests["deaf"].poll()


def test_subscription_is_removed_on_stop_and_restored_on_start(lab, daemon):
    def query_traps():
        return sa.query_subscribed_traps(observer, mads.make_gid(NODES["hyp1"].guid))
    observer = lab.get_node("hyp1").open_peer()
    assert daemon.start_and_wait_active(VFS).get_vf_host("blue").open_peer() \
        .query_sa(sa.make_subscription(144)).status == 0
    wait_until(lambda: query_traps() == {144}, "the subscription")
    daemon.stop()
    wait_until(lambda: not query_traps(), "removal of the subscription")
    daemon.start_and_wait_active(VFS)
    wait_until(lambda: query_traps() == {144}, "the subscription to be restored")
