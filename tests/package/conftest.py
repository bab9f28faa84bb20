"""These tests install the package on a host with an InfiniBand port: `./run test --package`."""
from pathlib import Path

import pytest

from support.package import InstalledService
from support.process import IN_VM


@pytest.fixture(scope="session", autouse=True)
def in_vm():
    if not IN_VM or not Path("/run/systemd/system").exists():
        pytest.exit("tests/package installs packages, so use: ./run test --package", 2)


@pytest.fixture
def service(lab, tmp_path):
    """An InstalledService whose package has not been installed yet."""
    with InstalledService(tmp_path) as service:
        yield service
