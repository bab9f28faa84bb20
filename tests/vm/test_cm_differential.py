"""The same librdmacm calls on the kernel's CM and as a VF, whose results must be equal.

Each scenario runs twice with its subject on rxe0. Its peer is always the kernel's CM on rxe1.
"""
import os
import platform
import re
import socket
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import pytest

from support import vm
from support.cm_probe import (PORT, Probe, accept_from_peer, connect, connect_to_peer, copy_probe,
                              exchange_sidr, execute, reject_request, resolve, resolve_route)
from support.host import Host
from support.process import TIMEOUT_SECONDS, wait_until
from support.roce import RoceService

DEFAULT_TOS, DEFAULT_TTL, IPV6_HOP_LIMIT = 106, 61, 33
# 96 bytes of each packet are headers, so 2144 is the smallest MTU for a path MTU of 2048.
VLAN_MTUS = {201: 1500, 202: 2144, 203: 2143, 204: 600, 205: 351}
ADDRESSES = {
    "wire0": ["192.0.2.41/24", "fd00::1:41/64", "fe80::41/64"],
    **{f"wire0.{vlan}": [f"10.{vlan}.0.41/24"] for vlan in VLAN_MTUS},
    **{f"wire1.{vlan}": [f"10.{vlan}.0.2/24"] for vlan in VLAN_MTUS},
    "wire0.202": ["10.202.0.41/24", "10.202.0.42/24"],
    "wire1.201": ["10.201.0.2/24", "10.206.0.2/24"],
    "wire1.202": ["10.202.0.2/24", "10.201.1.2/32"],
    "macvlan0": ["10.206.0.41/24"],
    "management0": ["203.0.113.5/24", "fd00:113::5/64"],
    "removable0": ["10.207.0.41/24"]}
# The peer's addresses are local to the subject too, so these routes precede the local table.
ROUTES = {"192.0.2.2": "dev wire0 src 192.0.2.41",
          "10.201.0.2": "dev wire0.201",
          "10.201.1.2": "via 10.202.0.2 dev wire0.202 src 10.202.0.42 hoplimit 7",
          "10.208.0.2": "via 203.0.113.1 dev management0",
          "fd00::2": "dev wire0 src fd00::1:41"}
VFS = {"subject": {"port": "rxe0", "vlans": ["untagged", *VLAN_MTUS], "max_groups": 2,
                   "gids": [address.split("/")[0] for name, addresses in ADDRESSES.items()
                            if name.startswith(("wire0", "macvlan")) for address in addresses]},
       "removable": {"port": "removable", "gids": ["10.207.0.41"]}}


@contextmanager
def set_sysctl(name, value):
    path = Path("/proc/sys/net", name)
    previous_value = path.read_text()
    path.write_text(str(value))
    try:
        yield
    finally:
        path.write_text(previous_value)


def set_default_tos(tos):
    directory = Path("/sys/kernel/config/rdma_cm/rxe0")
    directory.mkdir(exist_ok=True)
    (directory / "ports/1/default_roce_tos").write_text(str(tos))
    directory.rmdir()


def add_removable_device(host):
    host.run("rdma", "link", "add", "removable", "type", "rxe", "netdev", "removable0")
    for node in Path("/dev/infiniband").glob("uverbs*"):
        node.chmod(0o666)
    vm.wait_for_gid_index("removable", "::ffff:10.207.0.41", "removable0")


def has_igmp_membership(group):
    return socket.inet_aton(group)[::-1].hex().upper() in Path("/proc/net/igmp").read_text()


@pytest.fixture(scope="module")
def program(module_host):
    """Configures the network, and returns a copy of cm_probe that any user can run."""
    host, cleanup = module_host, module_host.cleanup
    host.run("modprobe", "-a", "dummy", "macvlan", "configfs", "rdma_ucm")
    if not os.path.ismount("/sys/kernel/config"):
        host.run("mount", "-t", "configfs", "none", "/sys/kernel/config")
    cleanup.enter_context(set_sysctl("ipv4/ip_default_ttl", DEFAULT_TTL))
    cleanup.enter_context(set_sysctl("ipv6/conf/wire0/hop_limit", IPV6_HOP_LIMIT))
    vm.run_ip_commands(
        host, "link set wire0 mtu 9000", "link set wire1 mtu 9000",
        *(f"link add link wire{end} name wire{end}.{vlan} mtu {mtu} up type vlan id {vlan} "
          "egress-qos-map 0:1 2:3 4:5 6:6" for vlan, mtu in VLAN_MTUS.items() for end in (0, 1)),
        "link add macvlan0 link wire0.201 mtu 1000 up type macvlan",
        "link add management0 up type dummy", "link add removable0 up type dummy")
    cleanup.callback(
        vm.run_ip_commands, host, "link del management0", "link del removable0",
        *(f"link del wire{end}.{vlan}" for vlan in VLAN_MTUS for end in (0, 1)),
        "link set wire0 mtu 1500", "link set wire1 mtu 1500")
    vm.add_addresses(host, ADDRESSES)

    def list_route_commands(add, delete):
        yield f"route {add} unreachable 10.209.0.0/24"
        for destination, route in ROUTES.items():
            yield f"route {add} {destination} {route} table 50"
            yield f"rule {add} pref 20 iif lo to {destination} lookup 50"
        yield f"rule {add} pref 100 lookup local"
        yield f"rule {delete} pref 0 lookup local"

    def run_route_commands(commands):
        vm.run_ip_commands(host, *(command for command in commands if "::" not in command))
        for command in (command for command in commands if "::" in command):
            host.run("ip", "-6", *command.split())
    run_route_commands(list(list_route_commands("add", "del")))
    cleanup.callback(run_route_commands, list(list_route_commands("del", "add"))[::-1])
    add_removable_device(host)
    cleanup.callback(host.run, "rdma", "link", "delete", "removable")
    cleanup.callback(set_default_tos, 0)
    return copy_probe(cleanup)


def join_and_leave(subject, peer):
    subject.execute("create id udp", "bind id 10.201.0.41 0", "create_qp id")
    subject.execute_and_get_event("join id 239.1.2.3")
    subject.record("IGMP", has_igmp_membership("239.1.2.3"))
    subject.execute("leave id 239.1.2.3", "leave id 239.1.2.3")
    subject.record("IGMP", has_igmp_membership("239.1.2.3"))
    subject.execute("create resolved udp")
    subject.execute_and_get_event("resolve_addr resolved 192.0.2.41 239.1.2.4 0 1000")
    subject.execute_and_get_event("join resolved 239.1.2.4")
    subject.execute("destroy resolved")
    subject.record("IGMP", has_igmp_membership("239.1.2.4"))


def count_edge_triggered_wakeups(subject, peer):
    subject.execute_unrecorded("count_edges 0")
    for name in ("first", "second", "third"):
        subject.execute(f"create {name} tcp", f"resolve_addr {name} - 192.0.2.2 {PORT} 5000",
                        "count_edges 5000", "count_edges 0")
    subject.execute("get_event", "get_event", "get_event", "count_edges 0")


# Each value is a function of the subject and the peer, and text that its transcript must contain.
SCENARIOS = {
    "jumbo_port": (connect_to_peer("192.0.2.41", "192.0.2.2"), "query_qp client -> access=",
                   "path_mtu=4096", "timeout=17",
                   f"hop_limit={DEFAULT_TTL} traffic_class={DEFAULT_TOS} sl=0", "DISCONNECTED"),
    "ipv6": (connect_to_peer("fd00::1:41", "fd00::2"), f"hop_limit={IPV6_HOP_LIMIT}",
             "DISCONNECTED"),
    **{f"vlan_mtu_{VLAN_MTUS[vlan]}": (connect_to_peer(f"10.{vlan}.0.41", f"10.{vlan}.0.2"),
                                       f"path_mtu={path_mtu} ", "DISCONNECTED")
       for vlan, path_mtu in ((201, 1024), (202, 2048), (203, 1024), (204, 256))},
    "vlan_mtu_351": (resolve("10.205.0.41", "10.205.0.2"), "resolve_route client 1000 -> EINVAL"),
    "macvlan_on_vlan": (resolve("10.206.0.41", "10.206.0.2"), "sl=3 mtu=512"),
    **{f"tos_{tos}": (connect_to_peer("10.201.0.41", "10.201.0.2", f"tos {tos}"),
                      f"traffic_class={tos} sl={service_level}", "DISCONNECTED")
       for tos, service_level in ((0, 1), (8, 3), (16, 6), (184, 5))},
    "ack_timeout_12": (connect_to_peer("192.0.2.41", "192.0.2.2", "ack_timeout 12"),
                       "packet_life_time=11", "timeout=12"),
    "ack_timeout_0": (connect_to_peer("192.0.2.41", "192.0.2.2", "ack_timeout 0"),
                      "packet_life_time=16", "timeout=0"),
    "accept_ipv4": (accept_from_peer("192.0.2.2", "192.0.2.41"), "path_mtu=4096", "DISCONNECTED"),
    "accept_ipv6": (accept_from_peer("fd00::2", "fd00::1:41"), "DISCONNECTED"),
    "accept_on_vlan": (accept_from_peer("10.203.0.2", "10.203.0.41", "tos 16"),
                       "traffic_class=16 sl=6", "DISCONNECTED"),
    "source_on_link": (resolve("-", "10.201.0.2"), "local=10.201.0.41/"),
    "source_ipv6": (resolve("-", "fd00::2"), "local=fd00::1:41/", "num_paths=1"),
    "source_by_gateway": (resolve("-", "10.201.1.2"), "local=10.202.0.42/", "hop_limit=7 "),
    "own_address": (resolve("-", "10.203.0.41"), "local=10.203.0.41/", "num_paths=1"),
    "link_local": (resolve("fe80::41%wire0", "fe80::ff:fe00:2%wire0"), "num_paths=1"),
    **{name: (resolve("-", destination), "ADDR_ERROR status=-19") for name, destination in {
        "local_without_device": "203.0.113.5", "neighbor_without_device": "203.0.113.9",
        "gateway_without_device": "10.208.0.2", "ipv6_without_device": "fd00:113::9"}.items()},
    "no_route": (resolve("-", "100.64.0.1"), "ENETUNREACH"),
    "no_ipv6_route": (resolve("fd00::1:41", "fd00:64::1"), "ENETUNREACH"),
    "unreachable_route": (resolve("-", "10.209.0.1"), "EHOSTUNREACH"),
    "absent_neighbor": (
        execute("create id tcp", f"resolve_addr id - 10.201.0.99 {PORT} 900",
                "get_event", f"resolve_addr id - 10.201.0.2 {PORT} 5000", "get_event"),
        "ADDR_ERROR status=-110", "ADDR_RESOLVED"),
    **{f"bind_{name}": (execute(f"create id {space}", f"bind id {address} 0"), f"0 -> {error}")
       for name, space, address, error in (
           ("without_device", "tcp", "203.0.113.5", "ENODEV"),
           ("ipv6_without_device", "tcp", "fd00:113::5", "ENODEV"),
           ("remote_address", "tcp", "192.0.2.99", "EADDRNOTAVAIL"),
           ("without_scope", "tcp", "fe80::41", "EINVAL"),
           ("ipoib_space", "ipoib", "192.0.2.41", "EINVAL"))},
    "bind_twice": (
        execute("create id tcp", f"bind id 192.0.2.41 {PORT}", "describe id",
                "bind id 192.0.2.41 0", "create second tcp", f"bind second 192.0.2.41 {PORT}"),
        "device=rxe0", "EINVAL", "EADDRINUSE"),
    "reuseaddr": (
        execute(*(command for name in ("first", "second") for command in (
            f"create {name} tcp", f"set_option {name} reuseaddr 1",
            f"bind {name} 192.0.2.41 {PORT}")), "listen first", "destroy second", "listen first"),
        "listen first -> EADDRINUSE", "listen first -> ok"),
    "wrong_stage": (
        execute("create id tcp", "init_qp_attr id 1",
                "set_option id ack_timeout 32", f"resolve_addr id - 192.0.2.2 {PORT} 5000",
                "get_event", "resolve_route id 0", "listen id", "set_option id afonly 1",
                "disconnect id", "init_qp_attr id 1"), "resolve_route id 0 -> EINVAL"),
    "sidr_client": (lambda subject, peer: exchange_sidr(subject, peer, "10.201.0.41", "10.201.0.2"),
                    "ESTABLISHED", f"traffic_class={DEFAULT_TOS} sl=3"),
    "sidr_server": (lambda subject, peer: exchange_sidr(peer, subject, "10.203.0.2", "10.203.0.41"),
                    "ESTABLISHED"),
    "rejected": (lambda subject, peer: reject_request(subject, peer, "192.0.2.41", "192.0.2.2"),
                 "REJECTED status=28"),
    "multicast": (join_and_leave, "MULTICAST_JOIN", "IGMP -> True", "IGMP -> False"),
    "multicast_errors": (
        execute("create stream tcp", "bind stream 192.0.2.41 0", "join stream 239.1.2.3",
                "create id udp", "join id 239.1.2.3", "bind id fd00::1:41 0", "join id ff0e::1",
                "join id 0.0.0.0", "create wildcard udp", "bind wildcard 0.0.0.0 0",
                "join wildcard 239.1.2.3"), "ff0e::1 -> errno 524"),
    "edge_triggered_epoll": (count_edge_triggered_wakeups, "count_edges 5000 -> 1"),
}


def bind_with_sysctls(probe):
    """`probe` must be new, since the library caches these settings."""
    with set_sysctl("ipv4/ip_local_port_range", "20000 20009"), set_sysctl("ipv6/bindv6only", 1):
        probe.execute("create ipv6 tcp", f"bind ipv6 :: {PORT}", "create ipv4 tcp",
                      f"bind ipv4 0.0.0.0 {PORT}", "create id tcp", "bind id 10.207.0.41 0")
        probe.record("is in range", 20000 <= int(probe.execute_unrecorded("get_port id")) <= 20009)
    probe.execute("destroy_all")


def remove_device(host, probe):
    probe.execute("create wildcard tcp", f"bind wildcard 0.0.0.0 {PORT + 1}", "listen wildcard",
                  "create id tcp", f"bind id 10.207.0.41 {PORT}", "listen id")
    removal = host.spawn("rdma", "link", "delete", "removable")
    probe.execute("get_event", "count_edges 0")
    wait_until(lambda: probe.execute_unrecorded("set_option id tos 0") == "ENXIO", "ENXIO")
    probe.execute("destroy id")
    # The removal blocks until the process has closed each of its verbs contexts.
    wait_until(lambda: probe.execute_unrecorded("list_devices") and removal.poll() is not None,
               "the removal to complete")
    probe.execute("create id tcp", f"bind id 10.207.0.41 {PORT}")
    add_removable_device(host)
    wait_until(lambda: probe.execute_unrecorded(f"bind id 10.207.0.41 {PORT}") == "ok", "the bind")
    probe.execute("describe id", "set_option wildcard tos 0", "destroy_all")


REMOVABLE_SCENARIOS = {"sysctls": ("is in range -> True", f"0.0.0.0 {PORT} -> ok"),
                       "device_removal": ("DEVICE_REMOVAL", "ENODEV", "device=removable")}


def run_scenarios(host, program, get_subject_host):
    """Returns each scenario's transcript."""
    transcripts = {}
    with ExitStack() as cleanup:
        host = Host(host.directory, host.env, cleanup)
        subject = Probe(get_subject_host("subject", cleanup), program)
        set_default_tos(DEFAULT_TOS)

        def has_default_tos():
            resolve_route(subject, "192.0.2.41", "192.0.2.2")
            subject.execute_unrecorded("destroy_all")
            return f"traffic_class={DEFAULT_TOS}" in subject.transcript[-1]
        wait_until(has_default_tos, lambda: subject.transcript[-1])
        peer = Probe(host, program, "peer")
        for name, (scenario, *_) in SCENARIOS.items():
            subject.transcript = peer.transcript = transcripts[name] = []
            scenario(subject, peer)
            subject.execute_unrecorded("destroy_all")
            peer.execute_unrecorded("destroy_all")
    with ExitStack() as cleanup:
        host = Host(host.directory, host.env, cleanup)
        subject = Probe(get_subject_host("removable", cleanup), program)
        for name, scenario in {"sysctls": bind_with_sysctls,
                               "device_removal": partial(remove_device, host)}.items():
            subject.transcript = transcripts[name] = []
            scenario(subject)
    return transcripts


@pytest.fixture(scope="module")
def kernel_transcripts(module_host, program):
    transcripts = run_scenarios(module_host, program, lambda vf, cleanup: Host(
        module_host.directory, module_host.env, cleanup))
    if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (6, 2):
        # A VF has the packet lifetime of later kernels, which is a quarter as long.
        for lines in transcripts.values():
            lines[:] = (line if line.startswith("peer: describe client") else
                        line.replace("packet_life_time=18", "packet_life_time=16")
                        .replace("timeout=19", "timeout=17") for line in lines)
    return transcripts


@pytest.fixture(scope="module")
def service(module_host, kernel_transcripts):
    """Depends on `kernel_transcripts`, because it takes the CM of rxe0 from the kernel."""
    with RoceService(module_host.env) as daemon:
        yield daemon.start_with_cm_ownership(VFS, ["rxe0", "removable"])


@pytest.fixture(scope="module")
def vf_transcripts(module_host, program, service):
    def get_subject_host(vf, cleanup):
        """librdmacm closes a removed device only if it still lists another, as the host does."""
        guest = service.get_guest_host(vf, cleanup)
        if vf == "removable":
            guest.prefix = ("madtun", "exec", "--no-namespace", *guest.prefix[2:])
        return guest
    return run_scenarios(module_host, program, get_subject_host)


@pytest.mark.parametrize("name", [*SCENARIOS, *REMOVABLE_SCENARIOS])
def test_vf_results_equal_kernel_results(kernel_transcripts, vf_transcripts, name):
    kernel_text = "\n".join(kernel_transcripts[name])
    assert "-> timeout" not in kernel_text
    for expected in REMOVABLE_SCENARIOS.get(name) or SCENARIOS[name][1:]:
        assert expected in kernel_text
    assert vf_transcripts[name] == kernel_transcripts[name]


def test_groups_of_all_processes_count_against_max_groups(service, host, program):
    first, second = (Probe(service.get_guest_host("subject", host.cleanup), program)
                     for _ in range(2))
    for probe in (first, second):
        probe.execute("create id udp", "bind id 192.0.2.41 0")
    for probe, group in ((first, "239.1.0.1"), (first, "239.1.0.2"), (second, "239.1.0.1")):
        assert "MULTICAST_JOIN" in probe.execute_and_get_event(f"join id {group}")
    assert "MULTICAST_ERROR status=-12" in second.execute_and_get_event("join id 239.1.0.3")
    assert not has_igmp_membership("239.1.0.3")
    assert second.execute("leave id 239.1.0.3") == "ok"

    first.process.kill()
    first.process.wait(TIMEOUT_SECONDS)
    assert "MULTICAST_JOIN" in second.execute_and_get_event("join id 239.1.0.3")
    assert "MULTICAST_ERROR" in second.execute_and_get_event("join id 239.1.0.2")

    # The process repeats its joins to the new service, ahead of the one that it deferred.
    service.kill()
    assert second.execute("join id 239.1.0.4") == "ok"
    service.start()
    assert "MULTICAST_ERROR" in second.execute("get_event")
    assert has_igmp_membership("239.1.0.1") and has_igmp_membership("239.1.0.3")


def test_vf_connects_from_namespace_without_its_address(service, host, program):
    guest = service.get_guest_host("subject", host.cleanup)
    guest.prefix = ("unshare", "--net", *guest.prefix)
    subject, peer = Probe(guest, program), Probe(host, program, "peer")
    connect(subject, peer, "-", "10.202.0.2")
    text = "\n".join(subject.transcript)
    assert "local=10.202.0.41/" in text and "path_mtu=2048" in text and "DISCONNECTED" in text
    subject.execute("destroy_all", "create id udp")
    assert "ADDR_ERROR status=-110" in subject.execute_and_get_event(
        f"resolve_addr id - 10.202.0.99 {PORT} 900")
    assert subject.execute("create member udp", "bind member 192.0.2.41 0",
                           "join member 239.1.0.1") == "ENODEV"
