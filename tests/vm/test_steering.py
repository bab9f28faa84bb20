"""The host and VFs share rxe0's CM through the module. The peer is the kernel's CM on rxe1."""
import errno
import fcntl
import itertools
import json
import signal
import struct
from collections import namedtuple
from pathlib import Path

import pytest

from support import steering, vm
from support.doctor import find_issue, get_findings_by_check
from support.host import Host
from support.nvme import NvmeDisk
from support.process import TIMEOUT_SECONDS, wait_until
from support.roce import RoceService

Network = namedtuple("Network", "vf_name host vf peer")
IPV4 = Network("blue", "192.0.2.1", "192.0.2.10", "192.0.2.2")
IPV6 = Network("blue", "fd00::1", "fd00::1:10", "fd00::2")
VLAN = Network("red", "198.51.100.1", "198.51.100.10", "198.51.100.2")
# Blue is untagged, and the port has its last address both there and on VLAN 100.
TWO_VLAN_ADDRESS = "198.51.100.20"
ADDRESSES = {"wire0": [IPV4.vf + "/32", IPV6.vf + "/64", TWO_VLAN_ADDRESS + "/32"],
             "wire0.100": [VLAN.vf + "/24", TWO_VLAN_ADDRESS + "/24"]}
VFS = {"blue": {"gids": [IPV4.vf, IPV6.vf, TWO_VLAN_ADDRESS], "rdma_cm": True, "owner": "nobody"},
       "red": {"gids": [VLAN.vf], "vlan": 100, "rdma_cm": True, "owner": "nobody"}}
PORTS = {"roce": {"device": "rxe0"}}
port_numbers = itertools.count(7100)


@pytest.fixture(scope="module")
def disk(module_host):
    """The host is connected to it before the service starts."""
    vm.add_addresses(module_host, ADDRESSES)
    with steering.use_module(module_host), NvmeDisk(module_host, IPV4.peer) as disk:
        kernel_cm = Path("/dev/infiniband/rdma_cm")
        disk.callback(kernel_cm.chmod, kernel_cm.stat().st_mode)
        kernel_cm.chmod(0o600)  # A guest cannot use it.
        disk.connect(IPV4.host)
        yield disk


@pytest.fixture(scope="module")
def service(module_host, disk):
    with RoceService(module_host.env) as daemon:
        yield daemon.start_and_wait_active(VFS, PORTS)


def wait_for_cm_state(service, state):
    wait_until(lambda: service.get_status()["ports"][0]["cm"] == state, service.get_status)


def list_kernel_ids(host, state):
    rows = json.loads(host.run("rdma", "-j", "resource", "show", "cm_id").stdout)
    return [row for row in rows if row.get("state") == state]


class Rping:
    """Runs rping as the host, or as the VF that has the address. `host` stops the processes."""

    def __init__(self, service, host):
        self.service, self.host = service, host
        self.processes = []

    def _spawn_process(self, vf_name, *options):
        runner = self.service.get_guest_host(vf_name, self.host.cleanup) if vf_name else self.host
        process = runner.spawn("stdbuf", "-oL", "rping", "-V", *options)
        self.host.cleanup.callback(process.kill)  # A stopped process would not handle SIGTERM.
        self.processes.append(process)
        return process

    def start_servers(self, *endpoints):
        """Each endpoint is (VF name or None, address, port). They start concurrently."""
        servers = [self._spawn_process(vf_name, "-s", "-a", address, "-p", port)
                   for vf_name, address, port in endpoints]
        for server, (vf_name, _, port) in zip(servers, endpoints):
            if vf_name:
                self.service.wait_until_listening(server, port)
            else:
                server.wait_for(lambda: any(row["src-addr"].endswith(f":{port}") for row in
                                            list_kernel_ids(self.host, "LISTEN")), "it to listen")

    def start_client(self, vf_name, source, destination, port):
        binding = ("-I", source) if source else ()
        return self._spawn_process(vf_name, "-c", "-v", *binding, "-a", destination, "-p", port)

    def connect_all_roles(self, network):
        """Returns four clients. The host listens on the wildcard, at the VF's port number."""
        vf_name, host_address, vf_address, peer_address = network
        shared_port, host_port, vf_port = itertools.islice(port_numbers, 3)
        wildcard = "::" if ":" in host_address else "0.0.0.0"
        self.start_servers((None, wildcard, shared_port), (vf_name, vf_address, shared_port),
                           (None, peer_address, host_port), (None, peer_address, vf_port))
        clients = [self.start_client(None, peer_address, vf_address, shared_port),
                   self.start_client(vf_name, vf_address, peer_address, vf_port),
                   self.start_client(None, peer_address, host_address, shared_port),
                   self.start_client(None, host_address, peer_address, host_port)]
        expect_pings(clients)
        roles = [row["role"] for row in self.service.get_connections()
                 if row["state"] == "established"
                 and {row["local_port"], row["peer_port"]} & {shared_port, vf_port}]
        assert sorted(roles) == ["active", "passive"]
        return clients


@pytest.fixture
def rping(service, host):
    return Rping(service, host)


def expect_pings(clients):
    """Waits for new data at each client, and leaves it stopped so that it uses no CPU time."""
    initial_counts = [client.stdout_text.count("ping data") for client in clients]
    for client, initial_count in zip(clients, initial_counts):
        client.send_signal(signal.SIGCONT)
        client.wait_for(lambda: client.stdout_text.count("ping data") > initial_count + 1, "data")
        client.send_signal(signal.SIGSTOP)


@pytest.fixture(scope="module")
def module_rping(service, module_host):
    return Rping(service, Host(module_host.directory, module_host.env, cleanup=service))


@pytest.fixture(scope="module")
def lasting_clients(module_rping):
    """Connections of the host and of a VF in both roles, on each network."""
    return [client for network in (IPV4, IPV6, VLAN)
            for client in module_rping.connect_all_roles(network)]


def test_host_and_vf_connect_at_once_in_both_roles(service, host, disk, lasting_clients):
    port, = service.get_status()["ports"]
    assert (port["cm"], port["cm_detail"], port["connections"]) == ("shared", None, 6)
    assert steering.get_rule_count() == 4 + 6
    expect_pings(lasting_clients)
    disk.expect_readable()
    # NVMe has an admin and an I/O queue.
    assert [row["ifname"] for row in list_kernel_ids(host, "CONNECT")].count("rxe0") == 6 + 2
    assert get_findings_by_check(service) == {} and not find_issue(service, "vf blue", "cm")


def test_probe_confirms_steering(service):
    port, = json.loads(service.run_cli("doctor", "--probe", "--json").stdout)["ports"]
    assert [(finding["check"], finding["result"]) for finding in port["findings"]] == [("cm", "ok")]


def test_host_and_vf_connect_to_each_other(rping):
    host_port, vf_port = itertools.islice(port_numbers, 2)
    rping.start_servers((None, IPV4.host, host_port), ("blue", IPV4.vf, vf_port))
    expect_pings([rping.start_client("blue", IPV4.vf, IPV4.host, host_port),
                  rping.start_client(None, IPV4.host, IPV4.vf, vf_port)])


@pytest.mark.parametrize("address", [IPV4.vf, IPV6.vf])
def test_host_connects_to_vf_without_source_address(rping, address):
    """The kernel then selects the VF's address as the source too."""
    port = next(port_numbers)
    rping.start_servers(("blue", address, port))
    expect_pings([rping.start_client(None, None, address, port)])


def test_host_connects_from_address_of_vf(rping):
    """IPv6 source selection prefers the newest address, which is usually a VF's."""
    port = next(port_numbers)
    rping.start_servers((None, IPV6.peer, port))
    expect_pings([rping.start_client(None, IPV6.vf, IPV6.peer, port)])


def test_request_on_wrong_vlan_does_not_reach_wildcard_listener_of_host(service, rping):
    port = next(port_numbers)
    rping.start_servers((None, "0.0.0.0", port))
    client = rping.start_client(None, VLAN.peer, TWO_VLAN_ADDRESS, port)
    assert client.wait(TIMEOUT_SECONDS) != 0 and "REJECTED, error 8" in client.stderr_text
    assert "wrong_vlan" in service.run_cli("trace", "--drops", "--last", 1, "--vf", "blue").stdout


def test_primary_address_of_host_is_refused(service):
    for address in (IPV4.host, IPV6.host, VLAN.host):
        result = service.run_cli("vf", "add", "green", "--gids", address, check=False)
        assert result.returncode != 0 and f"{address} is the host's primary" in result.stderr


def test_connections_survive_kill_of_service(service, rping, disk, lasting_clients):
    port = next(port_numbers)
    rping.start_servers(("blue", IPV4.vf, port))
    rule_count = steering.get_rule_count()
    service.kill()
    # ib_cm would reject this REQ. It must be discarded, and then retransmitted.
    client = rping.start_client(None, IPV4.peer, IPV4.vf, port)
    client.wait_for(lambda: any(row.get("dst-addr") == f"{IPV4.vf}:{port}" for row in
                                list_kernel_ids(rping.host, "CONNECT")), "the REQ")
    disk.connect(IPV4.host)
    expect_pings(lasting_clients)
    assert client.poll() is None and steering.get_rule_count() == rule_count
    service.start()
    expect_pings([client, *rping.connect_all_roles(IPV6), *lasting_clients])


def test_connections_survive_reloads_of_module(service, rping, disk, lasting_clients):
    for _ in range(3):
        steering.unload_module(rping.host)
        wait_for_cm_state(service, "off")
        steering.load_module(rping.host)
        wait_for_cm_state(service, "shared")
    with service.process.pause():  # The service does not see the module absent.
        steering.unload_module(rping.host)
        steering.load_module(rping.host)
    wait_until(lambda: steering.get_rule_count() == 4 + len(service.get_connections()) >= 4 + 6,
               steering.get_rule_count)
    disk.expect_readable()
    disk.connect(IPV4.host)
    expect_pings([*rping.connect_all_roles(VLAN), *lasting_clients])


def test_without_module_status_doctor_and_reach_name_package(service, host):
    steering.unload_module(host)
    host.cleanup.callback(wait_for_cm_state, service, "shared")
    host.cleanup.callback(steering.load_module, host)
    wait_for_cm_state(service, "off")
    for command in (["status"], ["doctor"], ["reach", "blue", IPV4.peer]):
        assert "install madtun-cm-dkms" in service.run_cli(*command, check=False).stdout


def test_module_rejects_invalid_rules(service):
    add_rule, reserve_id, unknown = 0x40201bc0, 0xc0201bc2, 0x40201bcf
    local_id, gid, remote_id, ip_address = range(4)

    def get_error(command, rule_type, partition=0, comm_id=0, address=b""):
        rule = struct.pack(">QBBHI16s", 1, 1, rule_type, partition, comm_id, address)
        with open(steering.DEVICE, "wb") as device, pytest.raises(OSError) as failure:
            fcntl.ioctl(device, command, rule)
        return failure.value.errno
    assert {get_error(add_rule, 4), get_error(add_rule, gid), get_error(reserve_id, gid),
            get_error(add_rule, local_id, address=b"\1"),
            get_error(add_rule, gid, comm_id=1, address=b"\1"),
            get_error(add_rule, remote_id, address=b"\1"),
            get_error(add_rule, ip_address, partition=0x8010)} == {errno.EINVAL}
    assert (get_error(reserve_id, local_id), get_error(unknown, local_id)) \
        == (errno.ENODEV, errno.ENOTTY)


def test_host_and_vf_connect_after_adapter_reset(service, rping, disk, module_rping):
    """Deleting a Soft-RoCE device waits for the programs that use it, so they are killed first."""
    for process in module_rping.processes:
        process.stop(signal.SIGKILL)
    assert rping.host.spawn("rdma", "link", "delete", "rxe0").wait(TIMEOUT_SECONDS) == 0
    service.wait_for("blue", state="down")
    assert steering.get_rule_count() >= 4
    rping.host.run("rdma", "link", "add", "rxe0", "type", "rxe", "netdev", "wire0")
    for device_node in Path("/dev/infiniband").glob("uverbs*"):
        device_node.chmod(0o666)
    service.wait_for("blue", state="active")
    disk.connect(IPV4.host)
    for network in (IPV4, IPV6, VLAN):
        rping.connect_all_roles(network)


def test_rules_follow_changes_made_while_service_was_stopped(service, rping):
    service.stop()
    service.start({"green": {"gids": [IPV4.host, "192.0.2.11"]}}, PORTS)
    assert "primary" in service.wait_for("green", state="pending", reason="host_address")["detail"]
    wait_until(lambda: steering.get_rule_count() == 1, steering.get_rule_count)
    ports = list(itertools.islice(port_numbers, 2))
    rping.start_servers(*((None, "0.0.0.0", port) for port in ports))
    expect_pings([rping.start_client(None, IPV4.peer, address, port)
                  for address, port in zip((IPV4.host, IPV4.vf), ports)])

    service.stop()
    service.start({}, {"other": {"device": "rxe1"}})
    assert steering.get_rule_count() == 0
