"""What the service reads from the host's network stack, on an adapter that only these tests use."""
from pathlib import Path

import pytest

from support import steering, vm
from support.port_data import PortDataReader
from support.process import TIMEOUT_SECONDS

PORTS = {"roce": {"device": "rxe2"}}
ADD_ADAPTER = "rdma link add rxe2 type rxe netdev lan"
NAMESPACE_IFINDEX = 900

# Each stack has a VF, the VF's VLAN, and the commands that create an interface named after the VF.
STACKS = {
    "macvlan": (7, ["link add macvlan link lan.7 type macvlan"]),
    "ipvlan": (8, ["link add lan.8 link lan up type vlan id 8",
                   "link add ipvlan link lan.8 type ipvlan"]),
    "bridge": (9, ["link add bridge type bridge",
                   "link add lan.9 link lan up master bridge type vlan id 9"]),
    "plain": (None, ["link add plain link lan type macvlan"]),
    "upper": (10, ["link add lower link lan up type macvlan",
                   "link add upper link lower type vlan id 10"]),
    "qinq": (11, ["link add qinq link lan.7 type vlan id 11"]),
    "dot1ad": (12, ["link add dot1ad link lan type vlan proto 802.1ad id 12"]),
    "deep": (9, ["link add deep link bridge type macvlan"]),
}
AMBIGUOUS_STACKS = {"qinq": "is above another", "dot1ad": "802.1ad", "deep": "lower interface"}


def make_vf(address, vlan=None, **keys):
    return {"gids": [address], **({"vlan": vlan} if vlan else {}), **keys}


@pytest.fixture(scope="module", autouse=True)
def adapter(module_host):
    module_host.run("sh", "-ec", f"modprobe -a macvlan ipvlan bridge; {vm.LOAD_CM}")
    vm.run_ip_commands(module_host, "link add lan up mtu 9000 type veth peer lan-peer",
                       "link set lan-peer up", "link add lan.7 link lan up type vlan id 7",
                       "address add 10.7.0.1/24 dev lan.7", "address add 10.7.0.2/24 dev lan.7",
                       "address add fd07::1/64 dev lan.7", "address add fd07::2/64 dev lan.7")
    module_host.cleanup.callback(vm.run_ip_commands, module_host, "link del lan")
    module_host.run(*ADD_ADAPTER.split())
    module_host.cleanup.callback(module_host.run, "rdma", "link", "delete", "rxe2")


def load_module(host):
    steering.load_module(host)
    host.cleanup.callback(steering.unload_module, host)


def test_address_attributes_follow_the_host(daemon, host):
    vf = {"gids": ["10.7.0.2", "fd07::2"], "vlan": 7, "rdma_cm": True}
    port = PortDataReader(daemon.start_and_wait_active({"web": vf}, PORTS), "web", host.cleanup)
    assert port.wait_for(bool).addresses == [(9000, 120, 64, 0, [0] * 4),
                                             (9000, 64, 64, 0, [0] * 4)]

    vm.run_ip_commands(host, "link set lan.7 mtu 1500",
                       "link set lan.7 type vlan egress-qos-map 0:1 2:3 4:5 6:7")
    port.wait_for_address(mtu=1500, service_levels=[1, 3, 7, 5])
    vm.set_default_roce_tos(host, "rxe2", 106)
    port.wait_for_address(default_tos=106)

    default_ttl = Path("/proc/sys/net/ipv4/ip_default_ttl")
    host.cleanup.callback(default_ttl.write_text, default_ttl.read_text())
    default_ttl.write_text("33")
    Path("/proc/sys/net/ipv6/conf/lan.7/hop_limit").write_text("44")
    port.wait_for(lambda data: [address.hop_limit for address in data.addresses] == [33, 44])

    daemon.reload({"web": {**vf, "tos": 0}}, PORTS)
    port.wait_for_address(default_tos=0)


def test_vlan_of_interface_stack_is_found_or_address_is_refused(host, daemon):
    addresses = {name: f"10.8.0.{number}" for number, name in enumerate(STACKS, 1)}
    vm.run_ip_commands(host, *(command for name, (_, commands) in STACKS.items() for command in (
        *commands, f"link set dev {name} up", f"address add {addresses[name]}/32 dev {name}")),
        "address add 10.8.0.99/32 dev macvlan")
    host.cleanup.callback(vm.run_ip_commands, host, "link del dev bridge")
    vm.wait_for_gid_index("rxe2", "::ffff:10.8.0.99", "macvlan")
    daemon.start({"untagged": make_vf("10.8.0.99"),
                  **{name: make_vf(addresses[name], vlan) for name, (vlan, _) in STACKS.items()}},
                 PORTS)

    vfs = {vf["name"]: vf for vf in daemon.get_status()["vfs"]}
    assert {name for name, vf in vfs.items() if vf["state"] != "active"} == {
        "untagged", *AMBIGUOUS_STACKS}
    for name, cause in AMBIGUOUS_STACKS.items():
        assert vfs[name]["reason"] == "address_missing" and cause in vfs[name]["detail"]

    daemon.stop()
    load_module(host)
    assert {vf["name"] for vf in daemon.start().get_status()["vfs"] if vf["state"] != "active"} == {
        "untagged", *AMBIGUOUS_STACKS}


def test_address_in_other_namespace_is_used_only_with_module(host, daemon):
    """An untagged interface of the host has the same name and ifindex as the tenant's."""
    host.run("sh", "-ec", f"""
        ip netns add tenant
        ip link add net1 index {NAMESPACE_IFINDEX} link lan.7 mtu 1400 type macvlan
        ip link set lan.7 type vlan egress-qos-map 0:1 2:3 4:5 6:7
        ip link set net1 netns tenant
        ip link add net1 index {NAMESPACE_IFINDEX} link lan up type macvlan
        ip -n tenant link set net1 up
        ip -n tenant address add 10.9.0.1/24 dev net1
        ip -n tenant address add 10.9.0.2/24 dev net1""")
    host.cleanup.callback(host.run, "ip", "netns", "del", "tenant")
    vm.wait_for_gid_index("rxe2", "::ffff:10.9.0.2", "net1")
    daemon.start({"tagged": make_vf("10.9.0.1", 7, rdma_cm=True), "untagged": make_vf("10.9.0.2")},
                 PORTS)
    for vf in daemon.get_status()["vfs"]:
        assert vf["state"] == "pending" and "another network namespace" in vf["detail"]

    load_module(host)
    daemon.wait_for("tagged", state="active")
    assert daemon.get_vf_status("untagged")["reason"] == "address_missing"
    PortDataReader(daemon, "tagged", host.cleanup).wait_for_address(mtu=1400,
                                                                    service_levels=[1, 3, 7, 5])


def test_adapter_removal_finishes_and_differs_from_link_down(daemon, host):
    daemon.start_and_wait_active({"web": make_vf("10.7.0.2", 7, rdma_cm=True, verbs=True)}, PORTS)
    port = PortDataReader(daemon, "web", host.cleanup)
    old_index = port.wait_for(bool).device_index
    ping = ("ping", "web", "--count", 1, "--timeout", TIMEOUT_SECONDS, "--transport", "verbs")
    host.run("sh", "-c", "chmod 666 /dev/infiniband/uverbs*")
    daemon.run_cli(*ping)  # The service's tunnel QP is a second verbs context.

    vm.run_ip_commands(host, "link set lan-peer down")
    assert "link is down" in daemon.wait_for("web", state="down")["detail"]
    vm.run_ip_commands(host, "link set lan-peer up")
    daemon.wait_for("web", state="active")

    host.run("rdma", "link", "delete", "rxe2")
    assert port.wait_for(lambda data: data.is_removed).device_index is None
    assert "removed" in daemon.wait_for("web", state="down")["detail"]

    host.run(*ADD_ADAPTER.split())
    assert port.wait_for(lambda data: not data.is_removed).device_index not in (None, old_index)
    daemon.wait_for("web", state="active")
    daemon.run_cli(*ping)
