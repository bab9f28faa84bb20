"""SA requests and service memory caused by tenants on a fabric of 300 hosts.

Requests are counted inside OpenSM. The tests share a fabric, but each uses a separate host, to
isolate their aliases, subscriptions and caches.
"""
import itertools
import json
import re
import time
from contextlib import ExitStack

import pytest

from support import mads, sa
from support.daemon import Daemon
from support.echo import CLIENT, get_resident_kib
from support.lab import NODES, Lab, get_host_guid
from support.process import wait_until
from support.sa_tap import SaTap, Traffic
from support.sanitizers import TSAN_BUILD, find_asan_runtime
from support.tenant import ACTIVE

HOST_COUNT = 300
REMOTE_HOST = HOST_COUNT  # The number of a host that runs no service.
JOB_PKEY = 0x8100  # Every host but `sm` and `outside` is a full member.
DEFAULT_VF, TENANT_VF = {}, {"pkeys": [JOB_PKEY, 0x7fff]}
LONG_CACHE = {"ib": {"path_cache": 3600}}
BUDGET_MIB = 64
IN_SERVICE, OUT_OF_SERVICE, CAPABILITY_CHANGE = 64, 65, 144


class Fabric:
    def __init__(self, lab, default):
        self.lab, self.is_full, self.tap = lab, default == "full", SaTap(lab)
        lab.start(lab.generate_fat_tree(HOST_COUNT, default))
        observer = lab.get_node("sm").open_peer()
        self.ports = {port.guid: port for port in sa.query_end_ports(observer)}
        observer.close()
        self.hosts = [port for port in self.ports.values() if not port.is_switch]
        self.switches = [port for port in self.ports.values() if port.is_switch]
        assert len(self.hosts) == HOST_COUNT
        self.remote = self.ports[get_host_guid(REMOTE_HOST)]
        self.unused_hosts = itertools.count(10)
        # The minimal VF settings with which the other hosts are visible.
        self.member_vf = DEFAULT_VF if self.is_full else TENANT_VF


class Hypervisor:
    """A fabric host that runs a service, with access to its traffic as logged at the SA."""

    def __init__(self, fabric, directory, cleanup):
        number = next(fabric.unused_hosts)
        self.fabric, self.port = fabric, fabric.ports[get_host_guid(number)]
        self.node = fabric.lab.get_node(f"h{number}", cleanup)
        self.daemon = cleanup.enter_context(Daemon(directory, self.node.env))
        self.guids = {}

    def start_and_wait_active(self, vfs, ports=None):
        self.daemon.start_and_wait_active(vfs, ports).wait_until_idle()
        self.guids = {name: int(self.daemon.get_vf_status(name)["guid"], 16) for name in vfs}
        return self.daemon

    def release_aliases(self):
        """Aliases make a path table more expensive, and so would delay later tests' prefetches."""
        self.daemon.reload({})
        observer, query = self.node.open_peer(), mads.make_guid_query(self.port.lid)
        wait_until(lambda: not mads.parse_aliases(observer.query_sa(query)),
                   "the release of all aliases")

    def get_gid(self, vf):
        return mads.make_gid(self.guids[vf])

    def start_capture(self):
        return Traffic(self.fabric.tap, self.port.lid, [self.port.guid, *self.guids.values()])

    def wait_for_quiescence(self, traffic):
        """Waits until the service sends no more requests, so that delayed ones are counted too."""
        def is_quiet():
            before = len(traffic.get_foreground_entries())
            self.daemon.wait_until_idle()
            self.daemon.wait_until_idle()
            return len(traffic.get_foreground_entries()) == before
        wait_until(is_quiet, "the service to stop sending requests")
        return traffic

    def count_sa_requests(self, workload):
        """Returns the result of workload(), and the number of SA requests that it caused."""
        traffic = self.start_capture()
        result = workload()
        return result, len(self.wait_for_quiescence(traffic).get_requests())


@pytest.fixture(scope="module", params=["full", "limited"])
def fabric(request, tmp_path_factory):
    """The parameter is every host's membership of the default partition."""
    with Lab(tmp_path_factory.mktemp("fabric")) as lab:
        yield Fabric(lab, request.param)


@pytest.fixture
def host(fabric, tmp_path):
    with ExitStack() as cleanup:
        hypervisor = Hypervisor(fabric, tmp_path, cleanup)
        yield hypervisor
        hypervisor.release_aliases()


def test_saquery_causes_under_ten_sa_requests(fabric, host):
    guest = host.start_and_wait_active({"stock": {"rate": 10}}).get_vf_host("stock")
    result, request_count = host.count_sa_requests(lambda: guest.run("saquery", "-t", 10_000))
    visible = fabric.ports.values() if fabric.is_full \
        else [*fabric.switches, NODES["sm"], host.port]
    listed_lids = re.findall(r"^\s*lid\.+(\d+)$", result.stdout, re.MULTILINE)
    assert sorted(map(int, listed_lids)) == sorted(port.lid for port in visible)
    assert 0 < request_count < 10


@pytest.mark.parametrize("fabric", ["full"], indirect=True)
@pytest.mark.parametrize("has_key", [False, True], ids=["keyless", "with_key"])
def test_repeated_saquery_adds_no_errors_to_sm_log(fabric, host, has_key):
    """The tenant's partition has 4% of the hosts, and all hosts share the default partition."""
    def count_errors():
        return (fabric.lab.directory / "opensm.log").read_text().count("ERR 1F")
    (host.daemon.directory / "key").write_text("0x1\n")  # OpenSM's default.
    pkey = max(key for key in host.node.open_peer().get_port()["pkeys"] if key != 0xffff)
    guest = host.start_and_wait_active(
        {"tenant": {"pkeys": [pkey]}},
        {"ib": {"sa_key_file": "key"} if has_key else {}}).get_vf_host("tenant")
    initial_count = count_errors()
    nodes = guest.run("saquery", "-t", 10_000).stdout
    assert nodes.count("NodeRecord dump") in (12, 13)
    assert (count_errors() == initial_count) == has_key
    if not has_key:
        initial_count, peer = count_errors(), guest.open_peer()

        def has_verified_members():
            time.sleep(0.25)  # The polling interval.
            return host.count_sa_requests(lambda: peer.query_sa(mads.make_node_query()))[1] > 1
        wait_until(has_verified_members, "the list of members to become outdated")
        assert guest.run("saquery", "-t", 10_000).stdout == nodes
        assert count_errors() == initial_count


@pytest.mark.parametrize("vf", [DEFAULT_VF, TENANT_VF], ids=["stock", "tenant"])
def test_node_record_query_causes_two_requests_and_no_table(fabric, host, vf):
    guest = host.start_and_wait_active({"blue": vf}).get_vf_host("blue").open_peer()
    traffic = host.start_capture()
    response = guest.query_sa(sa.make_lid_query(mads.NODE_RECORD, fabric.remote.lid))
    if fabric.is_full or vf is TENANT_VF:
        assert mads.parse_node_lids(response) == [fabric.remote.lid]
    else:
        assert response.status == sa.NO_RECORDS
    request_count = len(host.wait_for_quiescence(traffic).get_requests())
    max_length = max(entry.length for entry in traffic.get_foreground_entries())
    assert request_count <= 2 and max_length <= 256, \
        f"{request_count} requests; longest MAD: {max_length} bytes"


def expect_launch_within_limit(fabric, host, vf, address_type, in_flight):
    """Two consecutive processes each query the path to every other host of their partition."""
    daemon = host.start_and_wait_active({"job": vf}, LONG_CACHE)
    partition = 0x7fff if vf is DEFAULT_VF else JOB_PKEY & 0x7fff
    non_members = [] if vf is DEFAULT_VF else [NODES["sm"].guid, NODES["outside"].guid]
    destinations = [port
                    for port in fabric.hosts if port.guid not in (host.port.guid, *non_members)]

    def make_query(port, method=mads.GET, pkey=0):
        destination = {"dgid": mads.make_gid(port.guid)} if address_type == "gid" else {
            "dlid": port.lid}
        return sa.make_path_query(method, sgid=host.get_gid("job"), pkey=pkey, **destination)

    def query_all_paths():
        return daemon.get_vf_host("job").open_peer().query_sa_batch(
            [make_query(destination) for destination in destinations], in_flight)
    first, first_cost = host.count_sa_requests(query_all_paths)
    second, second_cost = host.count_sa_requests(query_all_paths)

    assert {response.status for response in first} == {0}
    (pkey,) = {path.pkey for response in first for path in mads.parse_paths(response)}
    assert pkey & 0x7fff == partition
    # For a Get by LID, OpenSM may return an alias of that port, which is hidden from tenants.
    method = mads.GET if address_type == "gid" else mads.GET_TABLE
    direct = host.node.open_peer().query_sa_batch([make_query(destination, method, pkey)
                                                   for destination in destinations], 16)
    for destination, first_response, second_response, direct_response in zip(
            destinations, first, second, direct, strict=True):
        expected = [record for record, path
                    in zip(direct_response.records, mads.parse_paths(direct_response))
                    if path.dgid == mads.make_gid(destination.guid)]
        assert first_response.records == second_response.records == expected
    assert second_cost == 0
    # A limited member also sends a probe for each path, until those have cost a table too.
    table_cost = len(fabric.ports) // 10
    assert 0 < first_cost < (3 if vf is DEFAULT_VF else 2) * table_cost


parametrize_launch = pytest.mark.parametrize("address_type, in_flight",
                                             [("gid", 1), ("gid", 64), ("lid", 1)])


@parametrize_launch
def test_tenant_launch_causes_far_fewer_requests_than_hosts(fabric, host, address_type, in_flight):
    expect_launch_within_limit(fabric, host, TENANT_VF, address_type, in_flight)


@parametrize_launch
@pytest.mark.parametrize("fabric", ["full"], indirect=True)
def test_default_vf_launch_causes_far_fewer_requests_than_hosts(fabric, host, address_type,
                                                                in_flight):
    """Runs only with full membership, because limited members have no paths to each other."""
    expect_launch_within_limit(fabric, host, DEFAULT_VF, address_type, in_flight)


def test_search_of_25_partitions_causes_under_two_requests_for_each_path(unstarted_lab, daemon):
    """The VF lacks JOB_PKEY, which is the first that its port shares with any host."""
    tap = SaTap(unstarted_lab)
    unstarted_lab.start(unstarted_lab.generate_fat_tree(200))
    daemon.start_and_wait_active({"many": {"pkeys": [*range(0x8200, 0x8218), 0x7fff]}})
    guest, hosts = daemon.get_vf_host("many").open_peer(), range(6, 201)
    traffic = Traffic(tap, NODES["hyp1"].lid, [NODES["hyp1"].guid, guest.get_port()["guid"]])
    responses = guest.query_sa_batch(
        [sa.make_path_query(mads.GET, dgid=mads.make_gid(get_host_guid(host))) for host in hosts])
    for host, response in zip(hosts, responses):
        shared = sorted(0x8200 + tenant for tenant in range(24) if (tenant - host) % 100 < 4)
        assert [path.pkey for path in mads.parse_paths(response)] == shared[:1], host
    assert len(traffic.get_requests()) < 2 * len(hosts)


def test_remote_reboot_causes_under_ten_mads_for_subscriber(fabric, host):
    guest = host.start_and_wait_active({"idle": fabric.member_vf}).get_vf_host("idle").open_peer() \
        .listen(mads.SA, [sa.REPORT])
    observer, subscribe_traffic = host.node.open_peer(), host.start_capture()
    for trap in (IN_SERVICE, OUT_OF_SERVICE):
        assert guest.query_sa(sa.make_subscription(trap)).status == 0
    wait_until(lambda: sa.query_subscribed_traps(observer, mads.make_gid(host.port.guid)),
               "the subscription")
    host.wait_for_quiescence(subscribe_traffic)

    traffic, notices = host.start_capture(), []
    try:
        fabric.lab.run_console_command(f'Unlink "h{REMOTE_HOST}"')
        notices.append(sa.parse_notice(guest.recv_report()))
    finally:
        fabric.lab.run_console_command(f'ReLink "h{REMOTE_HOST}"')
    notices.append(sa.parse_notice(guest.recv_report()))
    mad_count = len(host.wait_for_quiescence(traffic).get_foreground_entries())
    # Later tests need the remote host, whose trap is sent before its link is active.
    remote = fabric.lab.get_node(f"h{REMOTE_HOST}", host.daemon).open_peer()
    wait_until(lambda: remote.get_port()["state"] == ACTIVE, "the remote host to be active")
    assert notices == [(trap, mads.make_gid(fabric.remote.guid))
                       for trap in (OUT_OF_SERVICE, IN_SERVICE)]
    assert 4 <= mad_count < 10


def test_service_subscribes_only_to_required_traps(fabric, host):
    guest = host.start_and_wait_active({"blue": TENANT_VF}, LONG_CACHE).get_vf_host("blue") \
        .open_peer()
    observer = host.node.open_peer()

    def expect_traps(expected):
        def do_traps_match():
            traps = sa.query_subscribed_traps(observer, mads.make_gid(host.port.guid))
            assert traps <= {IN_SERVICE, OUT_OF_SERVICE, CAPABILITY_CHANGE}
            return traps == expected
        wait_until(do_traps_match, f"subscriptions to exactly {expected}")

    assert guest.query_sa(sa.make_path_query(dgid=mads.make_gid(fabric.remote.guid))).records
    expect_traps({IN_SERVICE, OUT_OF_SERVICE})
    assert guest.query_sa(sa.make_subscription(CAPABILITY_CHANGE)).status == 0
    expect_traps({IN_SERVICE, OUT_OF_SERVICE, CAPABILITY_CHANGE})
    assert guest.query_sa(sa.make_subscription(CAPABILITY_CHANGE, subscribe=False)).status == 0
    expect_traps({IN_SERVICE, OUT_OF_SERVICE})


def expect_sa_response(fabric, guest):
    """Checks a response that cannot be cached, and must pass the tenant filter."""
    response = guest.query_sa(sa.make_lid_query(mads.NODE_RECORD, fabric.remote.lid))
    assert mads.parse_node_lids(response) == [fabric.remote.lid], \
        f"unexpected status {response.status:#x}"


def test_node_table_flood_does_not_starve_other_vf(fabric, host):
    flooding_vf = {**fabric.member_vf, "rate": "unlimited", "window": 1024}
    daemon = host.start_and_wait_active({"loud": flooding_vf, "quiet": fabric.member_vf})
    daemon.process.wait_for(lambda: "vf quiet: active" in daemon.log, "the log message")
    quiet_guest, log_offset = daemon.get_vf_host("quiet").open_peer(), len(daemon.log)
    flood_traffic = host.start_capture()
    flood = daemon.get_vf_host("loud").spawn(CLIENT, "nodes", 2000, 1 << 40, 30_000)
    flood.wait_for(flood_traffic.get_requests, "the flood to start")

    # A VF's state depends on the periodic alias check, so the flood must span two checks.
    traffic = host.start_capture()

    def has_spanned_two_checks():
        expect_sa_response(fabric, quiet_guest)
        assert daemon.get_vf_status("quiet")["state"] == "active"
        return len(traffic.get_alias_checks()) >= 2
    flood.wait_for(has_spanned_two_checks, "two alias checks")
    assert flood.poll() is None, flood.stderr_text
    assert all("attached" in line for line in daemon.log[log_offset:].splitlines()
               if "quiet" in line)


def expect_floods_within_budget(fabric, host, vfs, *arguments):
    """Runs the client with `arguments` on each of `vfs`. Requests may be refused, or time out."""
    host.daemon.settings |= {"max_memory_mib": BUDGET_MIB, "history_mib": 4}
    daemon = host.start_and_wait_active({**vfs, "quiet": fabric.member_vf})
    quiet_guest = daemon.get_vf_host("quiet").open_peer()
    before = get_resident_kib(daemon.process.pid)
    floods = [daemon.get_vf_host(name).spawn(CLIENT, *arguments) for name in vfs]

    def have_floods_exited():
        expect_sa_response(fabric, quiet_guest)
        return all(flood.poll() is not None for flood in floods)
    wait_until(have_floods_exited, "the floods to finish")
    assert [flood.returncode for flood in floods] == [0] * len(vfs), floods[0].stderr_text
    outcomes = [json.loads(flood.stdout_text) for flood in floods]
    assert not any(outcome["wrong"] for outcome in outcomes)
    if find_asan_runtime() or TSAN_BUILD:
        pytest.skip("sanitizer overhead invalidates the resident memory measurement")
    growth_mib = (get_resident_kib(daemon.process.pid, peak=True) - before) / 1024
    assert growth_mib <= BUDGET_MIB


def test_path_table_burst_stays_within_memory_budget(fabric, host):
    expect_floods_within_budget(fabric, host, {"loud": fabric.member_vf}, "paths", 2000, 2000, 5000)
    flooder = host.daemon.get_vf_host("loud").open_peer()
    wait_until(lambda: len(flooder.query_sa(sa.make_path_query()).records) > HOST_COUNT - 10,
               "a complete path table")


def test_queued_long_requests_stay_within_memory_budget(fabric, host):
    """At one MAD per second, each request stays queued until it is refused or times out."""
    vfs = {f"loud{n}": {**TENANT_VF, "classes": ["0x32"], "rate": 1} for n in range(4)}
    expect_floods_within_budget(fabric, host, vfs, "long", 2048, 2048, 2000)


def test_stalled_sa_delays_responses_without_errors(fabric, host):
    """The SA stalls after its first response to one VF, and before the other VF's request."""
    daemon = host.start_and_wait_active({"early": fabric.member_vf, "late": fabric.member_vf})
    early, late = daemon.get_vf_host("early").open_peer(), daemon.get_vf_host("late").open_peer()
    sm, sm_lid = fabric.lab.sm, NODES["sm"].lid
    trace, traffic = daemon.start_trace("--vf", "early"), host.start_capture()
    with ExitStack() as service_paused:
        with sm.pause():
            early.send_request(sa.make_lid_query(mads.NODE_RECORD, fabric.remote.lid), sm_lid,
                               timeout_ms=10_000)
            trace.wait_for(direction="out")
            daemon.get_status()  # This round trip ensures that the traced request has been sent.
            service_paused.enter_context(daemon.process.pause())
        wait_until(lambda: any(record.is_from_sa for record in traffic.get_foreground_entries()),
                   "the SA's response")
        with sm.pause():
            service_paused.close()
            late.send_request(sa.make_path_query(mads.GET, dlid=fabric.remote.lid), sm_lid,
                              timeout_ms=10_000)
            time.sleep(3)  # The duration of the injected stall.
    node, path = early.recv(), late.recv()
    outcomes = [(received.error, received.mad.status) for received in (node, path)]
    assert outcomes == [(0, 0), (0, 0)]
    assert mads.parse_node_lids(node.mad) == [fabric.remote.lid]
    assert [record.dlid for record in mads.parse_paths(path.mad)] == [fabric.remote.lid]


class CacheProbe:
    """Two default VFs, which are limited members and therefore hidden from each other."""

    def __init__(self, fabric, host):
        self.host = host
        daemon = host.start_and_wait_active({"victim": DEFAULT_VF, "spy": DEFAULT_VF}, LONG_CACHE)
        self.victim, self.prober = daemon.get_vf_host("victim").open_peer(), \
            daemon.get_vf_host("spy").open_peer()
        # A switch is visible to both, regardless of the hosts' membership.
        self.cached, self.uncached = (mads.make_gid(port.guid) for port in fabric.switches[:2])
        for dgid in (self.cached, self.uncached):
            assert self.prober.query_sa(sa.make_path_query(mads.GET, dgid=dgid)).records
        assert self.query_victim_path(self.victim, self.cached)[0] == 0
        assert self.query_victim_path(self.victim, self.cached) == (0, 0), \
            "the victim's path must be cached"

    def query_victim_path(self, guest, dgid):
        """Returns the status of a query for the victim's path, and its SA request count."""
        query = sa.make_path_query(mads.GET, sgid=self.host.get_gid("victim"), dgid=dgid)
        response, request_count = self.host.count_sa_requests(lambda: guest.query_sa(query))
        return response.status, request_count


def test_vf_cannot_evict_cached_path_of_other_vf(fabric, host):
    probe = CacheProbe(fabric, host)
    assert probe.query_victim_path(probe.prober, probe.cached)[0] == sa.NO_RECORDS
    assert probe.query_victim_path(probe.victim, probe.cached) == (0, 0)


def test_request_count_does_not_reveal_cache_of_other_vf(fabric, host):
    """A cache hit is faster, so both queries must cause the same number of SA requests."""
    probe = CacheProbe(fabric, host)
    cached, uncached = (probe.query_victim_path(probe.prober, dgid)
                        for dgid in (probe.cached, probe.uncached))
    assert cached[0] == sa.NO_RECORDS
    assert cached == uncached


def test_vf_reusing_guid_inherits_no_group_membership(fabric, host):
    vf = {**TENANT_VF, "guid": hex(0x0002c903aa000000 + host.port.lid)}
    daemon, observer = host.start_and_wait_active({"old": vf}), host.node.open_peer()
    membership = (sa.make_broadcast_mgid(JOB_PKEY), host.get_gid("old"))
    assert daemon.get_vf_host("old").open_peer().query_sa(sa.make_join(*membership)).status == 0
    assert membership in sa.query_members(observer)

    daemon.reload({"new": vf})
    daemon.wait_for("new", state="active")
    groups = json.loads(daemon.run_cli("groups", "--json").stdout)["groups"]
    assert [group for group in groups if group["vf"] == "new"] == []
    wait_until(lambda: membership not in sa.query_members(observer),
               "removal of the membership from the SA", timeout=10)
    assert daemon.get_vf_host("new").open_peer().query_sa(sa.make_join(*membership)).status == 0
    host.wait_for_quiescence(host.start_capture())
    assert membership in sa.query_members(observer), \
        "a delayed leave removed the new VF's membership"
