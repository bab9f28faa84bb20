"""VFs with IP addresses on InfiniBand work again after each fault, with no operator action."""
import itertools
from pathlib import Path

import pytest

from support import mads, sa
from support.infiniband import BLUE_PKEY, Subnet, expect_rping, make_vf, port_numbers, start_rping
from support.lab import NODES, format_partitions
from support.process import wait_until
from support.rdma import expect_success, wait_for_text

VFS = {"alias": make_vf(10), "shared": make_vf(11, "shared")}
SERVICE_MGIDS = [sa.make_broadcast_mgid(BLUE_PKEY), "ff12:601b:8010::1:ff00:11"]
peer_numbers = itertools.count(100)


@pytest.fixture
def subnet(lab):
    with Subnet(lab, ["hyp1", "peer"]) as subnet:
        yield subnet
        subnet.print_logs()


def expect_connections(subnet, service):
    """The peer gets a new interface and address, so that neither end has a cached entry."""
    port_gid = mads.make_gid(NODES["hyp1"].guid)
    wait_until(lambda: all(port_gid in subnet.query_members(mgid) for mgid in SERVICE_MGIDS),
               "the service's memberships at the SA")
    service.wait_until_active()
    peer = subnet.add_ipoib("peer", next(peer_numbers))
    for vf in map(service.get_endpoint, service.vfs):
        expect_rping(vf, peer)
        expect_rping(peer, vf, vf.ipv6_address)
    subnet.remove_ipoib("peer")


@pytest.mark.parametrize("names", [VFS, ["shared"]], ids=["with_alias", "without_alias"])
def test_vfs_connect_after_sm_restart(subnet, names):
    service = subnet.start_service("hyp1", {name: VFS[name] for name in names})
    subnet.restart_sm()
    expect_connections(subnet, service)


def test_vfs_connect_after_adapter_reset(subnet):
    service = subnet.start_service("hyp1", VFS)
    server = service.get_endpoint("shared").start_server("rping -s -p 7000 -a 198.51.100.11", 7000)
    subnet.remove_adapter("hyp1")
    service.wait_for("shared", state="down")
    wait_for_text(server, "device removal")
    subnet.add_adapter("hyp1")
    expect_connections(subnet, service)


def test_vfs_connect_after_pkey_index_changes(lab, subnet):
    """OpenSM gives a P_Key that returns its old index, unless the partition has the flag indx0."""
    def read_first_pkey():
        return int(Path("/sys/class/infiniband/ibsim0/ports/1/pkeys/0").read_text(), 16)
    service = subnet.start_service("hyp1", VFS)
    assert read_first_pkey() != BLUE_PKEY
    lab.set_partitions(format_partitions(p0010={"peer": "full"}))
    service.wait_for("shared", reason="pkey_missing")
    lab.set_partitions(format_partitions(p0010={"hyp1": "full", "peer": "full"})
                       .replace("0x0010, ipoib", "0x0010, ipoib, indx0"))
    wait_until(lambda: read_first_pkey() == BLUE_PKEY, "the P_Key at index 0")
    expect_connections(subnet, service)


@pytest.mark.parametrize("own_cm", [False, True], ids=["steering", "own_cm"])
def test_connections_and_listeners_survive_service_kill(subnet, own_cm):
    service = subnet.start_service("hyp1", VFS, own_cm)
    peer, vf, port = subnet.add_ipoib("peer", 4), service.get_endpoint("shared"), next(port_numbers)
    arguments = f"-a {vf.address} -p {port} -V -C 1"
    idle_server = vf.start_server(f"rping -s {arguments}", port)
    client, server = start_rping(vf, peer, options="-v -V -C 500")
    wait_for_text(client, "rdma-ping-0")
    with client.pause():
        wait_until(lambda: service.has_stored_connection("ibsim0/1"), "the record in state.db")
        service.kill()
        service.start()
    expect_success(client, server)
    assert client.stdout_text.count("ping data") == 500
    assert "DISCONNECT EVENT" in server.stderr_text
    service.wait_until_active()
    service.wait_until_listening(idle_server, port)
    expect_success(peer.start(f"rping -c {arguments}"), idle_server)
    subnet.remove_ipoib("peer")
    expect_connections(subnet, service)
