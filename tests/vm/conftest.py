"""These tests run inside lab/vm, in one boot: `./run test --vm [PYTEST_OPTION...]`."""
from contextlib import ExitStack

import pytest

from support.daemon import Daemon
from support.host import Host
from support.process import IN_VM, get_base_environment


@pytest.fixture(scope="session", autouse=True)
def machine(tmp_path_factory):
    """A Host for the VM, where programs use the real libraries and devices."""
    if not IN_VM:
        pytest.exit("tests/vm changes the kernel configuration, so use: ./run test --vm", 2)
    with ExitStack() as cleanup:
        yield Host(tmp_path_factory.mktemp("machine"), get_base_environment(), cleanup)


@pytest.fixture
def host(machine, tmp_path):
    """Like `machine`, but its processes are stopped at the end of the test."""
    with ExitStack() as cleanup:
        yield Host(tmp_path, machine.env, cleanup)


@pytest.fixture(scope="module")
def module_host(machine, tmp_path_factory):
    """A Host for module-scoped processes, because process startup is slow under emulation."""
    with ExitStack() as cleanup:
        yield Host(tmp_path_factory.mktemp("module"), machine.env, cleanup)


@pytest.fixture
def daemon(machine, tmp_path):
    """A Daemon that has not been started."""
    with Daemon(tmp_path / "daemon", machine.env) as daemon:
        yield daemon
