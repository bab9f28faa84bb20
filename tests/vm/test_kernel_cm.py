"""CM between madtund's VFs on rxe0, and rping with the kernel's CM on rxe1."""
import itertools
import signal
from collections import namedtuple
from contextlib import ExitStack
from pathlib import Path

import pytest

from support import cm, vm
from support.daemon import Daemon
from support.host import Host
from support.process import wait_until

VFS = {"blue": {"gids": ["192.0.2.10", "fd00::1:10"]},
       "red": {"gids": ["192.0.2.11", "fd00::1:11"]},
       "blue100": {"gids": ["198.51.100.10"], "vlan": 100},
       "red100": {"gids": ["198.51.100.11"], "vlan": 100},
       "untagged": {"gids": ["198.51.100.12"]},
       "deaf": {"gids": ["192.0.2.13"]}}
ADDRESSES = {"wire0": ["192.0.2.10/24", "192.0.2.11/24", "192.0.2.13/24", "198.51.100.12/32",
                       "fd00::1:10/64", "fd00::1:11/64"],
             "wire0.100": ["198.51.100.10/24", "198.51.100.11/24", "198.51.100.12/24"]}

Network = namedtuple("Network", "vfs gid_index remote vlan")
NETWORKS = {"ipv4": Network(("blue", "red"), 0, "192.0.2.2", None),
            "ipv6": Network(("blue", "red"), 1, "fd00::2", None),
            "vlan100": Network(("blue100", "red100"), 0, "198.51.100.2", 100)}
on_each_network = pytest.mark.parametrize("network", NETWORKS.values(), ids=NETWORKS)
TRANSPORTS = ["shm", "verbs"]
unique_numbers = itertools.count(7000)  # Ports and communication IDs, unique across tests.


@pytest.fixture(scope="module")
def service(module_host):
    """Starts before ib_cm is loaded, so that the service owns CM on rxe0, and ib_cm on rxe1."""
    vm.add_addresses(module_host, ADDRESSES)
    module_host.run(*vm.UNLOAD_CM.split())
    with Daemon(module_host.directory, module_host.env) as daemon:
        daemon.start_and_wait_active({name: {**keys, "verbs": True} for name, keys in VFS.items()},
                                     {"roce": {"device": "rxe0", "own_cm": True}})
        module_host.run(*vm.LOAD_CM.split())
        yield daemon


@pytest.fixture(scope="module")
def trace(service):
    return service.start_trace()


@pytest.fixture(scope="module", params=TRANSPORTS)
def guests(request, service):
    with ExitStack() as cleanup:
        def open_guest(name):
            vf = service.get_vf_host(name).with_env(MADTUN_TRANSPORT=request.param)
            return cm.listen(Host(vf.directory, vf.env, cleanup, vf.prefix).open_peer())
        yield {name: open_guest(name) for name in ("blue", "red", "blue100", "red100")}
    for name in VFS:
        service.wait_for(name, listeners=0)


def start_rping(host, *options):
    return host.spawn("stdbuf", "-oL", "rping", "-d", *options)


def wait_for_event(process, event):
    process.wait_for(lambda: f"RDMA_CM_EVENT_{event}" in process.stdout_text,
                     f"RDMA_CM_EVENT_{event}")


def count_kernel_dreps():
    return int(Path("/sys/class/infiniband/rxe1/ports/1/cm_rx_msgs/drep").read_text())


def get_connection(service, guest_id):
    row, = [row for row in service.get_connections() if row["guest_id"] == f"{guest_id:#010x}"]
    return row


@on_each_network
def test_client_req_is_routed_to_vf_by_address(service, guests, host, network):
    for name, other_name in itertools.permutations(network.vfs):
        guest, local_id = guests[name], next(unique_numbers)
        client = start_rping(host, "-c", "-I", network.remote, "-a",
                             VFS[name]["gids"][network.gid_index])
        req = cm.expect_message(guest, cm.REQ)
        assert (req.gid, req.gid_index) == (cm.to_gid(network.remote), network.gid_index)
        client_id, _ = cm.parse_ids(req.mad)

        cm.send_response(guest, req, cm.make_rep(local_id, client_id))
        assert cm.parse_ids(cm.expect_message(guest, cm.RTU, repeats=[cm.REQ]).mad) == (
            client_id, local_id)
        wait_for_event(client, "ESTABLISHED")

        client.stop(signal.SIGKILL)
        dreq = cm.expect_message(guest, cm.DREQ)
        assert (cm.parse_ids(dreq.mad), cm.parse_qpn(dreq.mad)) == ((client_id, local_id), cm.QP)
        initial_count = count_kernel_dreps()
        cm.send_response(guest, dreq, cm.make_message(cm.DREP, local_id, client_id))
        wait_until(lambda: count_kernel_dreps() > initial_count, "the DREP")
        assert get_connection(service, local_id)["state"] == "closed"
        assert guests[other_name].poll() is None


def connect_to_server(host, guest, source, network):
    """Returns the server process, the local communication ID, and the server's REP."""
    local_id = port = next(unique_numbers)
    server = start_rping(host, "-s", "-a", network.remote, "-p", port)
    server.wait_for(lambda: "LISTEN" in host.run("rdma", "resource", "show", "cm_id").stdout,
                    "the server to listen")
    guest.send(cm.make_ip_req(local_id, source, network.remote, port), 0,
               gid=cm.to_gid(network.remote), gid_index=network.gid_index)
    rep = cm.expect_message(guest, cm.REP)
    server_id, receiver_id = cm.parse_ids(rep.mad)
    assert receiver_id == local_id
    cm.send_response(guest, rep, cm.make_message(cm.RTU, local_id, server_id))
    wait_for_event(server, "ESTABLISHED")
    return server, local_id, rep


@on_each_network
def test_vf_req_establishes_connection_with_kernel_server(service, guests, host, network):
    name = network.vfs[1]
    guest = guests[name]
    server, local_id, rep = connect_to_server(host, guest, VFS[name]["gids"][network.gid_index],
                                              network)
    server_id, _ = cm.parse_ids(rep.mad)
    row = get_connection(service, local_id)
    assert (row["vf"], row["role"], row["state"]) == (name, "active", "established")
    assert (row["peer_gid"], row["peer_id"]) == (network.remote, f"{server_id:#010x}")
    assert (row["vlan"], row["peer_lid"]) == (network.vlan, None)

    cm.send_response(guest, rep, cm.make_dreq(local_id, server_id, cm.parse_qpn(rep.mad)))
    wait_for_event(server, "DISCONNECTED")
    assert cm.parse_ids(cm.expect_message(guest, cm.DREP, repeats=[cm.REP]).mad) == (
        server_id, local_id)
    assert get_connection(service, local_id)["state"] == "closed"


def test_vf_responds_to_sidr_req(guests, host):
    client = host.spawn("stdbuf", "-oL", "udaddy", "-b", "192.0.2.2", "-s", "192.0.2.11")
    request = cm.expect_message(guests["red"], cm.SIDR_REQ)
    cm.send_response(guests["red"], request, cm.make_sidr_rep(request.mad))
    client.wait_for(lambda: "initiating data transfers" in client.stdout_text,
                    "the client to resolve the QPN")


def test_server_is_disconnected_when_guest_is_killed(service, host):
    guest = cm.listen(service.get_vf_host("deaf").open_peer())
    server, _, _ = connect_to_server(host, guest, "192.0.2.13", NETWORKS["ipv4"])
    guest.kill()
    wait_for_event(server, "DISCONNECTED")
    assert service.get_connections("--vf", "deaf") == []


def test_server_is_disconnected_although_first_dreq_is_lost(service, host):
    guest = cm.listen(service.get_vf_host("deaf").open_peer())
    server, _, _ = connect_to_server(host, guest, "192.0.2.13", NETWORKS["ipv4"])
    dreqs = service.start_trace()
    with ExitStack() as packet_loss:
        host.run("tc", "qdisc", "add", "dev", "wire0", "root", "pfifo", "limit", 0)
        packet_loss.callback(host.run, "tc", "qdisc", "del", "dev", "wire0", "root")
        guest.kill()
        dreqs.wait_for(attribute="DREQ")
        wait_until(lambda: "dropped 0" not in host.run("tc", "-s", "qdisc", "show", "dev",
                                                       "wire0").stdout, "the DREQ to be dropped")
        assert "DISCONNECTED" not in server.stdout_text
    wait_for_event(server, "DISCONNECTED")


def test_req_on_wrong_vlan_is_rejected(service, trace, host):
    client = start_rping(host, "-c", "-I", "198.51.100.2", "-a", "198.51.100.12")
    client.wait_for(lambda: "RDMA_CM_EVENT_REJECTED" in client.stderr_text, "the rejection")
    record = trace.wait_for(vf="untagged", attribute="REQ")
    assert (record["verdict"], record["reason"], record["vlan"]) == ("refuse", "wrong_vlan", 100)
    assert service.get_connections("--vf", "untagged") == []


def test_req_without_listener_is_rejected(trace, host):
    client = start_rping(host, "-c", "-I", "192.0.2.2", "-a", "192.0.2.13")
    client.wait_for(lambda: f"RDMA_CM_EVENT_REJECTED, error {cm.NO_SUCH_SERVICE}\n"
                    in client.stderr_text, "the rejection")
    trace.wait_for(vf="deaf", attribute="REQ", verdict="refuse", reason="no_listener")
