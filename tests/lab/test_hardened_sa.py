"""Under a hardened SA, a tenant has exactly the access of a physical port, with any SA key.

Tests with the same key share a fabric and a service, because the service needs several seconds to
detect which requests the SA drops.
"""
from contextlib import ExitStack
from dataclasses import replace

import pytest

from support import hardened_sa, mads, sa
from support.daemon import Daemon
from support.lab import NODES, Lab
from support.process import wait_until

HYP1, HYP2, PEER, BLUE1 = (NODES[name] for name in ("hyp1", "hyp2", "peer", "blue1"))
GUIDS = {"blue": 0x0002c903aa000001, "red": 0x0002c903aa000002, "meek": 0x0002c903aa000003}
BLUE, RED, LIMITED = map(mads.make_gid, GUIDS.values())
PKEYS = {"blue": [0x8010, 0x7fff], "red": [0x8020, 0x7fff], "meek": [0x0020]}
VFS = {name: {"guid": f"{guid:#018x}", "pkeys": PKEYS[name]} for name, guid in GUIDS.items()}
TOO_MANY_RECORDS, CLASS_PORT_INFO = 0x400, 0x01
IN_SERVICE, OUT_OF_SERVICE, GROUP_CREATED, GROUP_DELETED = 64, 65, 66, 67


class Fabric:
    def __init__(self, lab, daemon, key):
        # With the correct key, the service can register aliases without the allow-aliases rule.
        self.rules = ["untrusted"] + ["allow-aliases"] * (key != "right")
        self.lab, self.daemon, self.key = hardened_sa.start_sm(lab, *self.rules), daemon, key
        self.ports = hardened_sa.make_ports_with_key(daemon, key)
        daemon.start_and_wait_active(VFS, self.ports)
        wait_until(lambda: daemon.get_status()["ports"][0]["sa_hardened"],
                   "detection of the hardened SA")
        self.observer = lab.get_node("peer").open_peer()
        self.blue, self.red, self.limited = (daemon.get_vf_host(name).open_peer() for name in VFS)

    def query_with_key(self, query):
        return self.observer.query_sa(hardened_sa.add_sa_key(query))

    def query_registrations(self, gid):
        """Returns the MGIDs and service IDs registered for `gid` in the observer's partitions."""
        groups = sa.parse_groups(self.query_with_key(sa.make_table_query(mads.MCMEMBER_RECORD)))
        services = map(sa.SERVICE.unpack_from,
                       self.query_with_key(sa.make_table_query(sa.SERVICE_RECORD)).records)
        return ({group.mgid for group in groups if group.port_gid == gid}
                | {service_id for service_id,
                   service_gid, _ in services if sa.format_gid(service_gid) == gid})


@pytest.fixture(scope="module", params=hardened_sa.KEYS)
def fabric(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("hardened")
    with Lab(directory / "lab") as lab, Daemon(directory, lab.get_node("hyp1").env) as daemon:
        yield Fabric(lab.start(sm=False), daemon, request.param)


def expect_success(guest, *requests):
    assert [guest.query_sa(request).status for request in requests] == [0] * len(requests)


def make_group_query(mgid=None, member=None):
    return mads.make_sa_request(mads.GET, mads.MCMEMBER_RECORD,
                                [0] * bool(mgid) + [1] * bool(member),
                                sa.pack_gid(mgid) + sa.pack_gid(member))


def make_service_query(service_id, pkey=0):
    return mads.make_sa_request(mads.GET, sa.SERVICE_RECORD, [0] + [2] * bool(pkey),
                                sa.SERVICE.pack(service_id, bytes(16), pkey))


def test_status_reports_whether_sa_accepts_key(fabric):
    port, = fabric.daemon.get_status()["ports"]
    assert port["sa_key"] == {"right": "accepted", "wrong": "rejected", "none": "none"}[fabric.key]
    assert port["guid_slots"] == 32 and "no SM" not in fabric.daemon.log


def test_query_dropped_by_hardened_sa_is_refused_immediately(fabric):
    queries = [mads.make_node_query(), sa.make_lid_query(mads.NODE_RECORD, PEER.lid),
               sa.make_path_query(sgid=BLUE),
               sa.make_table_query(mads.MCMEMBER_RECORD), sa.make_table_query(sa.SERVICE_RECORD),
               sa.make_table_query(sa.SERVICE_RECORD, sm_key=hardened_sa.KEY)]
    assert [fabric.blue.query_sa(query).status for query in queries] == [sa.DENIED] * len(queries)
    drops = fabric.daemon.run_cli("trace", "--vf", "blue", "--drops", "--last", len(queries)).stdout
    assert drops.count("refuse sa_hardened") == len(queries)

    for tid, query in enumerate(queries[:-1], 2):
        fabric.observer.send_request(replace(query, tid=tid), NODES["sm"].lid, timeout_ms=200)
    assert all(fabric.observer.recv().error for _ in queries[:-1])
    expect_success(fabric.blue, mads.make_sa_request(mads.GET, CLASS_PORT_INFO))


def test_tenant_joins_and_leaves_only_visible_groups(fabric):
    blue, blue_mgid, red_mgid = fabric.blue, "ff15:1::1", "ff15:1::2"
    expect_success(fabric.red, sa.make_join(red_mgid, RED, create_pkey=0x8020))
    expect_success(blue, sa.make_join(sa.make_broadcast_mgid(0x10), BLUE),
                   sa.make_join(blue_mgid, BLUE, create_pkey=0x8010))
    assert blue.query_sa(sa.make_join(red_mgid, BLUE)).status == sa.DENIED
    assert fabric.query_registrations(BLUE) == {sa.make_broadcast_mgid(0x10), blue_mgid}

    assert sa.parse_groups(blue.query_sa(make_group_query(blue_mgid))) == [
        (blue_mgid, "::", 0x8010, 0)]
    assert blue.query_sa(make_group_query(red_mgid)).status == sa.NO_RECORDS
    assert blue.query_sa(make_group_query(member=BLUE)).status == TOO_MANY_RECORDS
    expect_success(blue, sa.make_path_query(mads.GET, dgid=blue_mgid),
                   sa.make_leave(blue_mgid, BLUE))
    assert blue.query_sa(sa.make_path_query(mads.GET, dgid=red_mgid)).status == sa.NO_RECORDS
    assert [group.mgid for group in sa.parse_groups(blue.query_sa(make_group_query(member=BLUE)))] \
        == [sa.make_broadcast_mgid(0x10)]
    expect_success(blue, sa.make_leave(sa.make_broadcast_mgid(0x10), BLUE))
    expect_success(fabric.red, sa.make_leave(red_mgid, RED))
    assert fabric.query_registrations(BLUE) == set()


def test_service_lookup_ignores_records_of_other_tenants(fabric):
    blue, peer = fabric.blue, mads.make_gid(PEER.guid)
    with ExitStack() as cleanup:
        def register_service(guest, gid, pkey):
            request = sa.make_service_request(7, gid, pkey)
            keyed_request = replace(request, body=request.body + bytes(6) + b"secret")
            expect_success(guest, keyed_request)
            cleanup.callback(expect_success, guest,
                             sa.make_service_request(7, gid, pkey, mads.DELETE))

        register_service(fabric.red, RED, 0x8020)
        register_service(fabric.observer, peer, 0x8020)
        for pkey in (0, 0x8020):
            assert blue.query_sa(make_service_query(7, pkey)).status == sa.NO_RECORDS
        register_service(blue, BLUE, 0x8010)
        record, = blue.query_sa(make_service_query(7)).records
        assert sa.SERVICE.unpack_from(record) == (7, sa.pack_gid(BLUE), 0x8010)
        assert b"secret" not in record
        register_service(fabric.observer, peer, 0x0010)
        assert blue.query_sa(make_service_query(7)).status == TOO_MANY_RECORDS
    assert blue.query_sa(make_service_query(7)).status == sa.NO_RECORDS


@pytest.mark.parametrize("method", [mads.GET, mads.GET_TABLE], ids=["get", "table"])
def test_paths_are_limited_to_vf_pkeys(fabric, method):
    def find_reachable_nodes(guest, source):
        reachable = set()
        for name in ("peer", "hyp2", "blue1", "red1", "outside"):
            node = NODES[name]
            by_gid, by_lid = (
                mads.parse_paths(guest.query_sa(sa.make_path_query(method, source, **destination)))
                for destination in ({"dgid": mads.make_gid(node.guid)}, {"dlid": node.lid}))
            assert by_gid == by_lid
            reachable |= {name for path in by_gid if path.dlid == node.lid}
        return reachable
    assert find_reachable_nodes(fabric.blue, BLUE) == {"peer", "hyp2", "blue1"}
    assert find_reachable_nodes(fabric.red, RED) == {"peer", "hyp2", "red1"}
    assert find_reachable_nodes(fabric.limited, LIMITED) == {"red1"}


def test_path_by_lid_hides_aliases_of_remote_host(fabric):
    assert fabric.query_with_key(mads.make_guid_request(mads.SET, HYP2.lid, 1,
                                                        0x0001000000000001)).status == 0
    # A new VF has an empty cache.
    fabric.daemon.reload({**VFS, "new": {"pkeys": [0x8010]}}, fabric.ports)
    fabric.daemon.wait_for("new", state="active")
    guest = fabric.daemon.get_vf_host("new").open_peer()
    visible_gids = {path.dgid
                    for path in mads.parse_paths(guest.query_sa(sa.make_path_query(dlid=HYP2.lid)))}
    # Only a NodeRecord distinguishes the port GUID from its aliases.
    assert visible_gids == ({mads.make_gid(HYP2.guid)} if fabric.key == "right" else set())
    expect_success(guest, sa.make_path_query(mads.GET, dgid=mads.make_gid(HYP2.guid)))
    fabric.query_with_key(mads.make_guid_request(mads.DELETE, HYP2.lid, 1))


def test_burst_of_path_queries_never_waits_for_table(fabric):
    """This many cache misses would normally trigger a query for the full path table."""
    dgids = [mads.make_gid(0x0002c903bb000000 + number) for number in range(40)] + [
        mads.make_gid(BLUE1.guid)]
    responses = fabric.blue.query_sa_batch(
        [sa.make_path_query(mads.GET, BLUE, destination, pkey=0x8010) for destination in dgids])
    assert [response.status for response in responses] == [sa.NO_RECORDS] * 40 + [0]
    fabric.daemon.wait_until_idle()
    assert "no_response" not in fabric.daemon.run_cli("trace", "--drops", "--last", 1000).stdout


def test_reports_cover_only_visible_subjects(fabric):
    guest, blue_mgid, red_mgid = fabric.daemon.get_vf_host("blue").open_peer(), "ff15:2::1", \
        "ff15:2::2"
    guest.listen(mads.SA, [sa.REPORT])
    traps = (IN_SERVICE, OUT_OF_SERVICE, GROUP_CREATED, GROUP_DELETED)
    expect_success(fabric.blue, *map(sa.make_subscription, traps))
    subscriptions = sa.make_table_query(sa.INFORM_RECORD)
    wait_until(lambda: len(fabric.query_with_key(subscriptions).records) == len(traps),
               "the subscription")

    def expect_report(trap, subject):
        assert sa.parse_notice(guest.recv_report()) == (trap, subject)
    peer = mads.make_gid(PEER.guid)
    expect_success(fabric.red, sa.make_join(red_mgid, RED, create_pkey=0x8020))
    expect_success(fabric.observer, sa.make_join(blue_mgid, peer, create_pkey=0x8010))
    expect_report(GROUP_CREATED, blue_mgid)
    expect_success(fabric.red, sa.make_leave(red_mgid, RED))
    expect_success(fabric.observer, sa.make_leave(blue_mgid, peer))
    expect_report(GROUP_DELETED, blue_mgid)

    def wait_for_sm(node, is_present):
        query = sa.make_lid_query(mads.NODE_RECORD, NODES[node].lid)
        wait_until(lambda: bool(sm.query_sa(hardened_sa.add_sa_key(query)).records) == is_present,
                   node)
    sm = fabric.lab.get_node("sm").open_peer()
    for name in ("red1", "blue1"):
        fabric.lab.run_console_command(f'Unlink "{name}"')
        wait_for_sm(name, False)
        fabric.lab.run_console_command(f'ReLink "{name}"')
        wait_for_sm(name, True)
    sm.close()
    # Without the key, a port is unknown until its in-service trap is received.
    if fabric.key == "right":
        expect_report(OUT_OF_SERVICE, mads.make_gid(BLUE1.guid))
    expect_report(IN_SERVICE, mads.make_gid(BLUE1.guid))
    fabric.lab.run_console_command('Unlink "blue1"')
    expect_report(OUT_OF_SERVICE, mads.make_gid(BLUE1.guid))
    fabric.lab.run_console_command('ReLink "blue1"')
    expect_report(IN_SERVICE, mads.make_gid(BLUE1.guid))
    expect_success(fabric.blue, *(sa.make_subscription(trap, subscribe=False) for trap in traps))
    guest.close()


def test_registrations_are_restored_and_removed_with_pkey_or_vf(fabric):
    guid = 0x0002c903aa000009
    gid, vf = mads.make_gid(guid), {"guid": f"{guid:#018x}", "pkeys": [0x8010, 0x8020]}
    blue_registrations, red_registrations = {"ff15:3::1", "ff15:3::2", 1,
                                             2}, {"ff15:3::3", "ff15:3::4", 3, 4}
    fabric.daemon.reload({**VFS, "holder": vf}, fabric.ports)
    fabric.daemon.wait_for("holder", state="active")
    expect_success(fabric.daemon.get_vf_host("holder").open_peer(),
                   *(sa.make_join(mgid_or_id, gid, create_pkey=pkey) if isinstance(mgid_or_id, str)
                     else sa.make_service_request(mgid_or_id, gid, pkey)
                     for pkey, registrations in ((0x8010, blue_registrations), (
                         0x8020, red_registrations)) for mgid_or_id in registrations))

    def expect_registrations(expected):
        wait_until(lambda: fabric.query_registrations(gid) == expected,
                   lambda: fabric.query_registrations(gid))
    hardened_sa.start_sm(fabric.lab, *fabric.rules)
    expect_registrations(blue_registrations | red_registrations)
    fabric.daemon.reload({**VFS, "holder": {**vf, "pkeys": [0x8010]}}, fabric.ports)
    expect_registrations(blue_registrations)
    fabric.daemon.stop()
    fabric.daemon.start(VFS, fabric.ports)
    expect_registrations(set())
    wait_until(lambda: mads.parse_aliases(fabric.query_with_key(mads.make_guid_query(HYP1.lid)))
               == set(GUIDS.values()), "the release of the alias")
