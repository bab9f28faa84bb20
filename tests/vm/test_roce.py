"""RoCE routing, with madtund on rxe0 and a peer on rxe1, both on the real libibumad."""
import errno

import pytest

from support import cm, mads, vm
from support.daemon import Daemon
from support.long_messages import SIZES, exchange_long_messages
from support.process import wait_until

REMOTE = "fd00::2"
VFS = {"blue": {"gids": ["fd00::1:20"], "classes": ["0x32"]},
       "trunk": {"gids": ["203.0.113.20"], "vlans": [200, 300], "classes": ["0x32"]}}
ADDRESSES = {"wire0": ["fd00::1:20/64"],
             **{f"wire0.{vlan}": ["203.0.113.20/24"] for vlan in (100, 200, 300)},
             **{f"wire1.{vlan}": ["203.0.113.2/24"] for vlan in (100, 200, 300)}}


@pytest.fixture(scope="module")
def service(module_host):
    vm.add_vlan(module_host, 200)
    vm.add_vlan(module_host, 300)
    vm.add_addresses(module_host, ADDRESSES)
    with Daemon(module_host.directory, module_host.env) as daemon:
        yield daemon.start_and_wait_active(VFS)


@pytest.fixture(scope="module")
def trace(service):
    return service.start_trace()


@pytest.fixture(scope="module")
def blue(service, trace):
    return service.get_vf_host("blue").open_peer().listen(rmpp=True)


@pytest.fixture(scope="module")
def trunk(service, trace):
    return service.get_vf_host("trunk").open_peer().listen()


@pytest.fixture(scope="module")
def remote(service, module_host):
    return module_host.open_peer("rxe1", 1).listen(rmpp=True)


def get_remote_gid_index(address, interface):
    return vm.wait_for_gid_index("rxe1", cm.to_gid(address), interface)


def expect_round_trip(requester, server, payload, **route):
    requester.send_request(mads.make_vendor_mad(payload, tid=7), 0, **route)
    request = server.recv()
    assert request.mad.payload == payload
    server.send_response(request, mads.make_vendor_mad(payload.upper()))
    response = requester.recv()
    assert (response.error, response.mad.low_tid, response.mad.payload) == (0, 7, payload.upper())
    return request


def count_threads_and_umad_files(process):
    return len(process.get_thread_names()), sum("infiniband/umad" in name
                                                for name in process.get_open_files())


def test_first_active_port_is_selected(service):
    port, = service.get_status()["ports"]
    assert (port["device"], port["link_layer"], port["cm"]) == ("rxe0", "ethernet", "off")


def test_vf_sends_request_over_ipv6(blue, remote):
    assert expect_round_trip(blue, remote, b"out", gid=REMOTE).gid == "fd00::1:20"


def test_vf_receives_request_over_ipv6(blue, remote):
    request = expect_round_trip(remote, blue, b"in", gid="fd00::1:20",
                                gid_index=get_remote_gid_index(REMOTE, "wire1"))
    assert (request.gid, request.gid_index) == (REMOTE, 0)


def test_request_over_ipv4_is_refused_immediately(trace, trunk, remote):
    response = trunk.send_and_receive(mads.make_vendor_mad(), 0, gid=cm.to_gid("203.0.113.2"))
    assert not response.error and response.mad.status
    trace.wait_for(vf="trunk", verdict="refuse", reason="ipv4_request")
    assert remote.poll() is None


def test_kernel_discards_response_over_ipv4(module_host, remote):
    """This is the reason for the refusal. It fails on a kernel that would deliver the response."""
    requester = module_host.open_peer("rxe0", 1)
    requester.send_request(mads.make_vendor_mad(), 0, timeout_ms=1500, gid=cm.to_gid("192.0.2.2"),
                           gid_index=vm.wait_for_gid_index("rxe0", cm.to_gid("192.0.2.1"), "wire0"))
    remote.send_response(remote.recv(), mads.make_vendor_mad())
    assert requester.recv().error == errno.ETIMEDOUT


def test_long_messages_are_delivered_in_both_directions(blue, remote):
    for size in SIZES:
        exchange_long_messages(blue, remote, 0, size, size, gid=REMOTE)
        exchange_long_messages(remote, blue, 0, size, size, gid="fd00::1:20",
                               gid_index=get_remote_gid_index(REMOTE, "wire1"))


@pytest.mark.parametrize("gid_index, vlan", [(0, 200), (1, 300)])
def test_gid_index_selects_vlan(trunk, remote, gid_index, vlan):
    trunk.send(mads.make_vendor_mad(b"there", mads.SEND), 0, gid=cm.to_gid("203.0.113.2"),
               gid_index=gid_index)
    outbound = remote.recv()
    assert outbound.gid_index == get_remote_gid_index("203.0.113.2", f"wire1.{vlan}")
    remote.send(mads.make_vendor_mad(b"back", mads.SEND), 0, gid=outbound.gid,
                gid_index=outbound.gid_index)
    inbound = trunk.recv()
    assert (inbound.mad.payload, inbound.gid_index) == (b"back", gid_index)


def test_unlisted_vlan_is_blocked_in_both_directions(trace, trunk, remote):
    remote.send(mads.make_vendor_mad(method=mads.SEND), 0, gid=cm.to_gid("203.0.113.20"),
                gid_index=get_remote_gid_index("203.0.113.2", "wire1.100"))
    trace.wait_for(vf="trunk", direction="in", vlan=100, verdict="drop", reason="wrong_vlan")
    trunk.send(mads.make_vendor_mad(method=mads.SEND), 0, gid=cm.to_gid("203.0.113.2"), gid_index=2)
    trace.wait_for(vf="trunk", direction="out", reason="bad_gid_index")
    assert trunk.poll() is None and remote.poll() is None


@pytest.mark.parametrize("mad", [mads.make_node_query(), mads.Mad(mads.SMP, mads.GET, 0x11)],
                         ids=["sa", "smp"])
def test_sa_and_smp_requests_are_refused_on_roce(trace, blue, mad):
    initial_count = len(trace.get_records(reason="not_on_roce"))
    response = blue.send_and_receive(mad, 1)
    assert not response.error and response.mad.status
    wait_until(lambda:
               trace.get_records(vf="blue", verdict="refuse", reason="not_on_roce")[initial_count:],
               "the trace record")


def test_request_to_unreachable_address_is_traced_and_times_out(trace, blue):
    assert blue.send_and_receive(mads.make_vendor_mad(tid=9), 0, gid="fd00::2:dead",
                                 timeout_ms=2000).error == errno.ETIMEDOUT
    trace.wait_for(vf="blue", peer_gid="fd00::2:dead", verdict="drop", reason="send_failed")


def test_idle_send_worker_exits_and_restarts(daemon, remote):
    guest = daemon.start_and_wait_active({"solo": {"gids": ["fd00::1"], "classes": ["0x32"]}}) \
        .get_vf_host("solo").open_peer()
    idle_counts = count_threads_and_umad_files(daemon.process)
    for payload in (b"first", b"again"):
        guest.send(mads.make_vendor_mad(payload, mads.SEND), 0, gid=REMOTE)
        assert remote.recv().mad.payload == payload
        wait_until(lambda: count_threads_and_umad_files(daemon.process) == idle_counts,
                   "the send worker to exit")


def test_sends_to_unreachable_addresses_do_not_block_other_vf(trace, blue, trunk, remote):
    """Each send to an unreachable address blocks for a second. Trace records are chronological."""
    unreachable = [f"203.0.113.{number}" for number in range(100, 160)]
    for address in unreachable:
        trunk.send(mads.make_vendor_mad(method=mads.SEND), 0, gid=cm.to_gid(address))
    trace.wait_for(vf="trunk", peer_gid=unreachable[-1], verdict="forward")
    trace.wait_for(vf="trunk", peer_gid=unreachable[0], reason="send_failed")

    response_count = len(trace.get_records(vf="blue", direction="in"))
    expect_round_trip(blue, remote, b"meanwhile", gid=REMOTE)
    response = wait_until(lambda: trace.get_records(vf="blue", direction="in")[response_count:])[0]
    records = trace.get_records()
    failed_gids = [record["peer_gid"] for record in records[:records.index(response)]
                   if record["reason"] == "send_failed"]
    assert unreachable[-1] not in failed_gids
