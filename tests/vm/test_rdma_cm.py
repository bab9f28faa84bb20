"""Stock RDMA programs as VFs on rxe0, against the kernel's CM on rxe1 and against each other."""
import itertools
import json
import re
import signal
from collections import namedtuple
from pathlib import Path

import pytest

from support import vm
from support.process import wait_until
from support.rdma import TOOLS, expect_success, wait_for_text
from support.roce import RoceService

VFS = {"blue": {"gids": ["192.0.2.10", "fd00::1:10"]},
       "red": {"gids": ["192.0.2.11", "fd00::1:11"]},
       "vst": {"gids": ["198.51.100.10"], "vlan": 100},
       "vgt": {"gids": ["192.0.2.12", "198.51.100.12"], "vlans": ["untagged", 100]},
       "small": {"gids": ["192.0.2.13"], "max_connections": 1},
       "routed": {"gids": ["192.0.2.15"]},
       "plain": {"gids": ["192.0.2.14"], "rdma_cm": False}}
ADDRESSES = {"wire0": [*(f"192.0.2.{n}/24" for n in range(10, 16)),
                       "fd00::1:10/64", "fd00::1:11/64"],
             "wire0.100": ["198.51.100.10/24", "198.51.100.12/24"]}
# Both ends of the wire are in one namespace. These rules route a kernel client over the wire even
# if it has no option for the source address.
CROSS_WIRE_ROUTES = ["route {add} 192.0.2.15 dev wire1 src 192.0.2.2 table 12",
                     "rule {add} pref 20 iif lo to 192.0.2.15 lookup 12",
                     "rule {add} pref 100 lookup local", "rule {delete} pref 0 lookup local"]

Endpoint = namedtuple("Endpoint", "vf address")  # `vf` is None for the kernel's CM.
KERNEL4, KERNEL6, KERNEL100 = (Endpoint(None, ip)
                               for ip in ("192.0.2.2", "fd00::2", "198.51.100.2"))
BLUE4, BLUE6 = (Endpoint("blue", ip) for ip in VFS["blue"]["gids"])
RED4, RED6 = (Endpoint("red", ip) for ip in VFS["red"]["gids"])
VST, VGT = Endpoint("vst", "198.51.100.10"), Endpoint("vgt", "198.51.100.12")
ROUTED = Endpoint("routed", "192.0.2.15")
port_numbers = itertools.count(7400)


@pytest.fixture(scope="module")
def service(module_host):
    vm.add_addresses(module_host, ADDRESSES)
    vm.run_ip_commands(module_host,
                       *(line.format(add="add", delete="del") for line in CROSS_WIRE_ROUTES))
    module_host.cleanup.callback(vm.run_ip_commands, module_host, *(
        line.format(add="del", delete="add") for line in reversed(CROSS_WIRE_ROUTES)))
    with RoceService(module_host.env) as daemon:
        yield daemon.start_with_cm_ownership(VFS, ["rxe0"])


class ProgramRunner:
    def __init__(self, service, host):
        self.service, self.host = service, host

    def get_host(self, endpoint):
        return self.service.get_guest_host(endpoint.vf, self.host.cleanup) \
            if endpoint.vf else self.host

    def start(self, endpoint, command):
        return self.get_host(endpoint).spawn("stdbuf", "-oL", *command.split())

    def start_server(self, endpoint, command, port):
        server = self.start(endpoint, command)
        if endpoint.vf:
            self.service.wait_until_listening(server, port)
        else:
            server.wait_for(lambda: any("LISTEN" in line and f":{port} " in line for line in
                                        self.list_kernel_cm_ids()), "the server to listen")
        return server

    def list_kernel_cm_ids(self):
        return self.host.run("rdma", "resource", "show", "cm_id").stdout.splitlines()

    def start_rping(self, client, server, options="-V -C 3"):
        """Returns the running client and server processes."""
        port = next(port_numbers)
        server_process = self.start_server(
            server, f"rping -s -a {server.address} -p {port} {options}", port)
        source = "" if client.vf else f"-I {client.address}"
        return self.start(client, f"rping -c {source} -a {server.address} -p {port} {options}"), \
            server_process


@pytest.fixture
def runner(service, host):
    return ProgramRunner(service, host)


def parametrize_endpoints(**endpoint_pairs):
    return pytest.mark.parametrize("client, server", endpoint_pairs.values(), ids=endpoint_pairs)


def test_guest_can_open_only_uverbs_device_of_its_adapter(runner):
    nodes = sorted(Path("/dev/infiniband").iterdir())
    script = 'for node; do if test -r "$node" -o -w "$node"; then basename "$node"; fi; done'
    accessible_nodes = runner.get_host(BLUE4).run("sh", "-c", script, "sh", *nodes).stdout.split()
    assert {"rdma_cm", "umad0"} <= {node.name for node in nodes}
    assert accessible_nodes == ["uverbs0"]


@parametrize_endpoints(ipv4_out=(BLUE4, KERNEL4), ipv4_in=(KERNEL4, BLUE4), ipv4_on_port=(
    BLUE4, RED4), ipv6_out=(BLUE6, KERNEL6), ipv6_in=(KERNEL6, BLUE6), ipv6_on_port=(BLUE6, RED6),
                       vst_out=(VST, KERNEL100), vst_in=(KERNEL100, VST), vst_to_vgt=(VST, VGT),
                       vgt_out=(VGT, KERNEL100), vgt_in=(KERNEL100, VGT), vgt_to_vst=(VGT, VST))
def test_rping_transfers_data(runner, client, server):
    processes = runner.start_rping(client, server, "-v -V -C 3")
    expect_success(*processes)
    assert processes[0].stdout_text.count("ping data: rdma-ping-") == 3


@parametrize_endpoints(out=(BLUE4, KERNEL4), to_vf=(KERNEL4, ROUTED), on_port=(BLUE4, RED4))
@pytest.mark.parametrize("tool", TOOLS)
def test_librdmacm_examples_succeed(runner, tool, client, server):
    port = 7174 if tool == "udaddy" else next(port_numbers)  # udaddy's port is fixed.
    server_command, client_command, expected_output = (text.format(server=server.address, port=port)
                                                       for text in TOOLS[tool])
    server_process = runner.start_server(server, server_command, port)
    client_process = runner.start(client, client_command)
    expect_success(client_process, server_process)
    assert expected_output in client_process.stdout_text


def get_device(endpoint):
    return "rxe0" if endpoint.vf else "rxe1"


@parametrize_endpoints(out=(BLUE4, KERNEL4), to_vf=(KERNEL4, ROUTED), on_port=(BLUE4, RED4))
def test_ib_write_bw_succeeds(runner, client, server):
    """The server listens for the second connection only after it signals the client to proceed.

    The VM has one CPU, so the client runs under nice; otherwise it could connect too early.
    """
    port = next(port_numbers)
    command = f"ib_write_bw -R -F -s 4096 -n 20 -p {port}"
    server_process = runner.start_server(server, f"{command} -d {get_device(server)}", port)
    client_process = runner.start(client,
                                  f"nice {command} -d {get_device(client)} {server.address}")
    expect_success(client_process, server_process)
    assert "BW average" in client_process.stdout_text


@parametrize_endpoints(out=(BLUE4, KERNEL4), to_vf=(KERNEL4, ROUTED), on_port=(BLUE4, RED4))
def test_fi_pingpong_succeeds(runner, client, server):
    """The client and the server exchange their addresses over TCP."""
    port = next(port_numbers)

    def make_command(endpoint):
        interface = get_device(endpoint).replace("rxe", "wire")
        return f"env FI_VERBS_IFACE={interface} fi_pingpong -p verbs -e msg -c -S 64 -I 3"
    server_process = runner.start(server, f"{make_command(server)} -B {port}")
    server_process.wait_for(
        lambda: f":{port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text(),
        "the server to listen")
    client_process = runner.start(client, f"{make_command(client)} -P {port} 127.0.0.1")
    expect_success(client_process, server_process)
    assert "usec/xfer" in client_process.stdout_text


def test_libfabric_finds_vf_address_for_verbs_only_in_namespace_without_it(runner):
    guest = runner.get_host(BLUE4)
    guest.prefix = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh",
                    *guest.prefix)
    sources = {}
    for entry in guest.run("fi_info", "-v", "-t", "FI_EP_MSG").stdout.split("fi_info:")[1:]:
        provider, source = (re.search(f"{key}: (.*)", entry)[1]
                            for key in ("prov_name", "src_addr"))
        sources.setdefault(provider, set()).add(source)
    assert {f"fi_sockaddr_in://{BLUE4.address}:0",
            f"fi_sockaddr_in6://[{BLUE6.address}]:0"} <= sources.pop("verbs")
    assert "fi_sockaddr_in://127.0.0.1:0" in sources["tcp"]
    assert BLUE4.address not in str(sources)
    assert guest.run("hostname", "-I").stdout.split() == []  # It does not load librdmacm.


# The CM would retry for over a minute, so these messages prove an explicit rejection.
def test_foreign_source_address_is_refused(service, runner):
    client = runner.start(BLUE4, f"rping -c -I {RED4.address} -a {KERNEL4.address}")
    wait_for_text(client, "rdma_resolve_addr: Cannot assign requested address")
    assert service.get_last_drop_reason("blue") == "foreign_address"


def test_connection_on_wrong_vlan_is_refused(service, runner):
    client = runner.start_rping(BLUE4, VST, f"-I {BLUE4.address}")[0]
    wait_for_text(client, "RDMA_CM_EVENT_REJECTED, error 8")
    assert service.get_last_drop_reason("vst") == "wrong_vlan"


def test_unassigned_address_is_not_resolved(runner):
    client = runner.start(BLUE4, "rping -c -a 192.0.2.99")
    wait_for_text(client, "RDMA_CM_EVENT_ADDR_ERROR, error -110")


def test_connection_over_quota_is_refused(service, runner):
    limited_endpoint = Endpoint("small", "192.0.2.13")
    wait_for_text(runner.start_rping(limited_endpoint, KERNEL4, "-v")[0], "rdma-ping-0")
    wait_for_text(runner.start_rping(limited_endpoint, KERNEL4)[0],
                  "RDMA_CM_EVENT_REJECTED, error 3")
    assert service.get_last_drop_reason("small") == "too_many_connections"


def test_second_bind_to_same_port_fails(service, runner):
    port = next(port_numbers)
    runner.start_server(BLUE4, f"rping -s -p {port} -a 0.0.0.0", port)
    wait_for_text(runner.start(BLUE4, f"rping -s -p {port} -a {BLUE4.address}"),
                  "Address already in use")
    lines = service.run_cli("connections", "--listening").stdout.splitlines()
    assert [line.split() for line in lines[1:]] == [["blue", "tcp", f"0.0.0.0:{port}"]]


def test_vf_without_rdma_cm_gets_no_library_or_device(service, runner):
    assert "rdmacm" not in runner.get_host(Endpoint("plain", "")) \
        .run("printenv", "LD_PRELOAD").stdout
    devices = {device["name"]: device["containerEdits"]
               for device in json.loads(service.run_cli("cdi").stdout)["devices"]}
    assert devices["blue"]["deviceNodes"] == [{"path": "/dev/infiniband/uverbs0",
                                               "permissions": "rw"}]
    assert "deviceNodes" not in devices["plain"] and "rdmacm" not in json.dumps(devices["plain"])


@parametrize_endpoints(out=(BLUE4, KERNEL4), to_vf=(KERNEL4, BLUE4), on_port=(BLUE4, RED4))
def test_server_is_disconnected_when_client_is_killed(runner, client, server):
    client_process, server_process = runner.start_rping(client, server, "-v")
    wait_for_text(client_process, "rdma-ping-0")
    client_process.stop(signal.SIGKILL)
    wait_for_text(server_process, "DISCONNECT EVENT")


def test_connections_and_listeners_survive_service_kill(service, runner):
    port = next(port_numbers)
    idle_server = runner.start_server(RED4, f"rping -s -a {RED4.address} -p {port} -V -C 1", port)
    client, server = runner.start_rping(BLUE4, KERNEL4, "-v -V -C 1000")
    wait_for_text(client, "rdma-ping-0")
    with client.pause():
        row, = (row for row in service.get_connections() if row["state"] == "established")
        line, = (line for line in service.run_cli("connections").stdout.splitlines()
                 if "established" in line)
        assert line.split()[:6] == ["blue", "active", "established", "tcp",
                                    f"{BLUE4.address}:{row['local_port']}",
                                    f"{KERNEL4.address}:{port + 1}"]
        wait_until(lambda: service.has_stored_connection("rxe0/1"), "the record in state.db")
        service.kill()
    ping_count = client.stdout_text.count("ping data")
    client.wait_for(lambda: client.stdout_text.count("ping data") > ping_count + 1, "further pings")
    with client.pause():
        service.start()

    expect_success(client, server)
    assert "DISCONNECT EVENT" in server.stderr_text
    assert client.stdout_text.count("ping data") == 1000
    service.wait_until_listening(idle_server, port)
    expect_success(runner.start(KERNEL4, f"rping -c -I {KERNEL4.address} -a {RED4.address} "
                                f"-p {port} -V -C 1"), idle_server)
