"""Several InfiniBand hosts in one lab/vm, with RDMA programs that transfer data between them.

Each node gets an adapter of lab/kernel, and a network namespace in which its programs run.

    def test_vf_connects_to_kernel(lab):
        with Subnet(lab, ["hyp1", "peer"]) as subnet:
            service = subnet.start_service("hyp1", {"blue": make_vf(10, guid="shared")})
            peer = subnet.add_ipoib("peer", 4)
            expect_rping(client=service.get_endpoint("blue"), server=peer)

An Endpoint is a VF, or a node's own IPoIB and CM. Its start() runs a program there, and a VF's
runs as nobody. Endpoint number N has the addresses 198.51.100.N and fd00:10::N.

A service shares its port's CM through the steering module, unless it has own_cm=True. Such a one
must be started before any other service or IPoIB interface, since those load ib_cm.
"""
import itertools
import json
import shutil
import signal
from contextlib import ExitStack
from functools import cached_property
from ipaddress import ip_address
from pathlib import Path

from . import sa, steering, vm
from .host import Host
from .lab import NODES
from .process import BUILD, get_base_environment, wait_until
from .rdma import RdmaService, expect_success

BLUE_PKEY, RED_PKEY = 0x8010, 0x8020
SERVICE_USER = "daemon"
port_numbers = itertools.count(7400)


def make_addresses(number):
    return [f"198.51.100.{number}", f"fd00:10::{number}"]


def make_vf(number, guid="auto", pkey=BLUE_PKEY):
    return {"guid": guid, "pkeys": [pkey], "rdma_cm": True, "owner": "nobody",
            "addresses": make_addresses(number)}


class Endpoint:
    """`control_address` is on an Ethernet among the nodes, for programs that also need TCP."""

    def __init__(self, subnet, node, host, addresses, service=None):
        self.subnet, self.host, self.service = subnet, host, service
        self.device = subnet.devices[node]
        self.control_address = f"192.0.2.{NODES[node].lid}"
        self.address, self.ipv6_address = addresses[0], addresses[-1]

    def start(self, command):
        return self.host.spawn("stdbuf", "-oL", *command.split())

    def start_server(self, command, port=7174):
        server = self.start(command)
        if self.service:
            self.service.wait_until_listening(server, port)
        else:
            server.wait_for(lambda: any(
                cm_id["state"] == "LISTEN" and cm_id.get("pid") == server.pid
                for cm_id in self.subnet.list_resources("cm_id")), "the server to listen")
        return server


def start_rping(client, server, address=None, options="-V -C 3 -S 5000"):
    """Returns the client's and the server's processes."""
    port = next(port_numbers)
    arguments = f"-a {address or server.address} -p {port} {options}"
    server_process = server.start_server(f"rping -s {arguments}", port)
    return client.start(f"rping -c {arguments}"), server_process


def expect_rping(client, server, address=None):
    processes = start_rping(client, server, address, "-v -V -C 3 -S 5000")
    expect_success(*processes)
    assert processes[0].stdout_text.count("ping data: rdma-ping-") == 3


class InfinibandService(RdmaService):
    """Runs with the privileges of its systemd unit: as an ordinary user with CAP_CHOWN."""

    def __init__(self, subnet, node, port_keys):
        super().__init__(subnet.machine.env)
        self._subnet, self.node, self.vfs = subnet, node, {}
        self._ports = {"ib": {"device": subnet.devices[node], **port_keys}}
        shutil.copy(BUILD / "bin/madtund", self.directory / "bin")
        shutil.chown(self.directory, SERVICE_USER)
        self.host = Host(self.directory, self.host.env, self, (
            *subnet.get_node(node).prefix,
            "setpriv", f"--reuid={SERVICE_USER}", f"--regid={SERVICE_USER}", "--clear-groups",
            "--inh-caps=-all,+chown", "--ambient-caps=+chown"))

    def configure(self, vfs, ports=None):
        self.vfs = vfs
        super().configure(vfs, ports or self._ports)

    def add_vf(self, name, keys):
        """Does not wait until the VF is active."""
        self.reload({**self.vfs, name: keys})

    def remove_vf(self, name):
        """Returns the VF's keys."""
        remaining_vfs = dict(self.vfs)
        keys = remaining_vfs.pop(name)
        self.reload(remaining_vfs)
        return keys

    def wait_until_active(self):
        """Retries, since a service that starts under emulation may not respond in time."""
        self.process.wait_for(lambda: not self.vfs or self.run_cli(
            "vf", "wait", "--timeout", 10, *self.vfs, check=False).returncode == 0,
            "all VFs to be active")

    def get_endpoint(self, name):
        guest = self.get_guest_host(name, self._subnet.programs)
        guest.prefix = (*self._subnet.get_node(self.node).prefix, *guest.prefix)
        return Endpoint(self._subnet, self.node, guest, self.vfs[name]["addresses"], self)


class Subnet(ExitStack):
    """A context manager for a started KernelLab. `programs` stops what the endpoints started."""

    def __init__(self, lab, nodes):
        super().__init__()
        assert nodes[0] == "hyp1", "the lab has added the adapter of hyp1 as ibsim0"
        self.lab, self.services, self.programs = lab, {}, ExitStack()
        self.devices = {node: f"ibsim{index}" for index, node in enumerate(nodes)}
        self.machine = Host(lab.directory, get_base_environment(), self)
        self._relays = {"hyp1": lab.relay}
        self._has_kernel_cm = False

    def __enter__(self):
        self.enter_context(steering.expect_no_kernel_warning())
        self.callback(self._unload_kernel_cm)
        for node in list(self.devices)[1:]:
            self.add_adapter(node)
        self._set_device_permissions()
        self._add_namespaces()
        return self

    def __exit__(self, *exception):
        self.push(self.programs)
        if exception[0]:
            self.print_logs()
        return super().__exit__(*exception)

    def get_node(self, node):
        """Returns a Host that runs programs as root in the node's network namespace."""
        return Host(self.machine.directory, self.machine.env, self.programs,
                    ("nsenter", f"--net=/run/netns/{node}"))

    def start_service(self, node, vfs, own_cm=False, **port_keys):
        """Returns the InfinibandService, once all of `vfs` are active."""
        assert not (own_cm and self._has_kernel_cm), "ib_cm already has the CM of every port"
        if not own_cm:
            self._load_kernel_cm()
        service = self.services[node] = self.enter_context(
            InfinibandService(self, node, {"own_cm": own_cm, **port_keys}))
        service.start(vfs).wait_until_active()
        return service

    def add_ipoib(self, node, number, pkey=BLUE_PKEY):
        """Gives the node an IPoIB interface in the partition `pkey`, and returns its Endpoint."""
        return self.add_ipoib_interfaces(node, {pkey: make_addresses(number)})[0]

    def add_ipoib_interfaces(self, node, addresses_by_pkey):
        """Adds the interface ibPKEY for each partition. Returns an Endpoint for each."""
        self._load_kernel_cm()
        host, parent = self.get_node(node), self._find_ipoib_parent(node)
        interfaces = {f"ib{pkey:x}": addresses for pkey, addresses in addresses_by_pkey.items()}
        vm.run_ip_commands(self.machine, *(
            f"link add link {parent} name {name} netns {node} type ipoib pkey 0x{name[2:]}"
            for name in interfaces))
        vm.run_ip_commands(host, *(
            f"address add {address}/24 dev {name}" if ip_address(address).version == 4 else
            f"address add {address}/64 dev {name} nodad"
            for name, addresses in interfaces.items() for address in addresses),
            *(f"link set {name} up" for name in interfaces))
        wait_until(lambda: set(interfaces) <= {
            link["ifname"] for link in json.loads(host.run("ip", "-j", "link").stdout)
            if link["operstate"] == "UP"}, f"a carrier on {list(interfaces)}")
        return [Endpoint(self, node, host, addresses) for addresses in interfaces.values()]

    def remove_ipoib(self, node, pkey=BLUE_PKEY):
        self.get_node(node).run("ip", "link", "del", f"ib{pkey:x}")

    def restart_sm(self):
        """Each adapter then reports ClientReregister, which a new OpenSM sends to every port."""
        self.lab.restart_sm()
        for relay in self._relays.values():
            relay.send_signal(signal.SIGUSR1)

    def remove_adapter(self, node):
        """The node's IPoIB interfaces are deleted with it."""
        assert self._relays[node].stop() == 0

    def add_adapter(self, node):
        self._relays[node] = self.lab.add_adapter(self.devices[node], node)
        self._set_device_permissions()

    def load_steering_module(self):
        steering.load_module(self.machine)
        shutil.chown(steering.DEVICE, SERVICE_USER)

    def list_resources(self, kind):
        """Returns the kernel's objects of the type `kind`, such as qp, with the driver's fields."""
        output = self.machine.run("rdma", "-j", "-dd", "resource", "show", kind).stdout
        return json.loads(output)

    def query_members(self, mgid):
        """Returns the GIDs that the SA has in the group. The data path does not depend on them."""
        pkey_index = self._observer.get_port()["pkeys"].index(0x7fff)
        members = sa.query_members(self._observer, pkey_index=pkey_index)
        return {gid for group, gid in members if group == mgid}

    def print_logs(self):
        """pytest shows them if the test has failed."""
        for node, service in self.services.items():
            lines = [line for line in service.log.splitlines() if "process attached" not in line]
            print(f"madtund on {node}:", *lines[-20:], sep="\n")

    @cached_property
    def _observer(self):
        """A client of the SA on the node peer, to which it shows the groups of its partitions."""
        return self.lab.get_node("peer", self).open_peer()

    def _add_namespaces(self):
        """Without them, the kernel would treat a peer's address as local, and send no ARP."""
        vm.run_ip_commands(self.machine, "link add control up type dummy", *(
            command for node in self.devices for command in (
                f"netns add {node}",
                f"link add link control name ctl0 netns {node} type macvlan mode bridge")))
        self.callback(vm.run_ip_commands, self.machine, "link del control",
                      *(f"netns del {node}" for node in self.devices))
        for node in self.devices:
            vm.run_ip_commands(self.get_node(node), "link set lo up", "link set ctl0 up",
                               f"address add 192.0.2.{NODES[node].lid}/24 dev ctl0")

    def _find_ipoib_parent(self, node):
        guid = NODES[node].guid.to_bytes(8, "big").hex(":")
        parent, = (path.parent.name for path in Path("/sys/class/net").glob("ib*/address")
                   if path.read_text().strip().endswith(guid))
        return parent

    def _load_kernel_cm(self):
        if not self._has_kernel_cm:
            self._has_kernel_cm = True
            self.machine.run("modprobe", "-a", "rdma_ucm", "ib_ipoib")
            self.load_steering_module()

    def _unload_kernel_cm(self):
        steering.unload_module(self.machine)
        self.machine.run("modprobe", "-r", "ib_ipoib", "rdma_ucm", "rdma_cm", "ib_cm")

    @staticmethod
    def _set_device_permissions():
        """As udev would. A guest cannot open rdma_cm, so it cannot use the kernel's CM."""
        for path in Path("/dev/infiniband").glob("umad*"):
            shutil.chown(path, SERVICE_USER)
        for path in Path("/dev/infiniband").glob("uverbs*"):
            path.chmod(0o666)
