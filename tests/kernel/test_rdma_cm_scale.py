"""More VFs than the port has GUID slots."""
from pathlib import Path

import pytest

from support.infiniband import Subnet, make_vf
from support.lab import format_partitions
from support.process import wait_until
from support.rdma import expect_success

VFS_PER_PARTITION = 5


@pytest.mark.parametrize("partition_count", [2, pytest.param(20, marks=pytest.mark.exhaustive)])
def test_five_shared_vfs_in_each_partition_serve_connection(set_adapter_parameter, unstarted_lab,
                                                            partition_count):
    """The peer has one namespace, so each partition has an IP subnet of its own."""
    pkeys = range(0x8101, 0x8101 + partition_count)
    set_adapter_parameter("eight_guids")
    unstarted_lab.set_partitions(format_partitions(
        **{f"p{pkey & 0x7fff:04x}": {"hyp1": "full", "peer": "full"} for pkey in pkeys}))
    vfs = {f"vf{pkey:x}-{number}": {**make_vf(number, "shared", pkey),
                                    "addresses": [f"198.18.{pkey & 0xff}.{10 + number}"]}
           for pkey in pkeys for number in range(VFS_PER_PARTITION)}
    with Subnet(unstarted_lab.start(), ["hyp1", "peer"]) as subnet:
        assert len(list(Path("/sys/class/infiniband/ibsim0/ports/1/gids").iterdir())) == 8
        service = subnet.start_service("hyp1", vfs)
        peer = subnet.add_ipoib_interfaces(
            "peer", {pkey: [f"198.18.{pkey & 0xff}.4"] for pkey in pkeys})[0]
        endpoints = list(map(service.get_endpoint, vfs))
        # One partition at a time, since the emulated CPU cannot start 100 programs at once.
        for index in range(0, len(endpoints), VFS_PER_PARTITION):
            servers = {vf.address: vf.start(f"rping -s -a {vf.address} -V -C 1")
                       for vf in endpoints[index:index + VFS_PER_PARTITION]}
            wait_until(lambda: all(server.is_sleeping() for server in servers.values())
                       and len(service.get_bound_ports()) == len(servers), "the servers to listen")
            for address, server in servers.items():
                expect_success(peer.start(f"rping -c -a {address} -V -C 1"), server)
