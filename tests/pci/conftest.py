"""These tests use real PCI functions, in one VM boot: `./run test --pci [PYTEST_OPTION...]`."""
from pathlib import Path

import pytest

from support.pci import Adapter
from support.process import IN_VM


@pytest.fixture(scope="session", autouse=True)
def in_vm():
    if not IN_VM or not Path("/sys/module/fakehca").exists():
        pytest.exit("tests/pci changes PCI functions, so use: ./run test --pci", 2)


@pytest.fixture(scope="module")
def host(module_lab):
    return module_lab.get_node("hyp1")


@pytest.fixture(scope="module")
def infiniband(host):
    return Adapter(host, "0000:01:00.0")


@pytest.fixture(scope="module")
def ethernet(host):
    """The Ethernet adapter, with a Soft-RoCE port on its interface."""
    adapter = Adapter(host, "0000:02:00.0")
    host.run("modprobe", "-a", "crc32_generic", "rdma_rxe")
    host.run("ip", "link", "set", adapter.interface, "up")
    host.run("rdma", "link", "add", "rxe0", "type", "rxe", "netdev", adapter.interface)
    return adapter
