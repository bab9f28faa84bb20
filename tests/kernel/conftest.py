"""These tests require the lab on a real kernel: `./run test --kernel [PYTEST_OPTION...]`."""
from pathlib import Path

import pytest

from support import steering, vm
from support.process import IN_VM


@pytest.fixture(scope="session", autouse=True)
def in_vm():
    if not IN_VM:
        pytest.exit("tests/kernel loads kernel modules, so use: ./run test --kernel", 2)


@pytest.fixture
def load_cm(lab):
    """Yields a function that loads ib_cm, which registers on every port with no CM agent."""
    host = lab.get_node("hyp1")
    yield lambda: host.run("modprobe", "ib_cm")
    steering.unload_module(host)
    host.run(*vm.UNLOAD_CM.split())


@pytest.fixture
def set_adapter_parameter():
    """Yields a function that sets a module parameter for adapters added during the test."""
    parameters = Path("/sys/module/madproxy/parameters")
    yield lambda parameter: (parameters / parameter).write_text("1")
    for parameter in parameters.iterdir():
        parameter.write_text("0")
