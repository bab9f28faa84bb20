"""Conformance of the transports that need no RDMA device. tests/vm covers all three."""
from contextlib import contextmanager

import pytest

from support import mads
from support.conformance import Conformance
from support.daemon import Daemon
from support.lab import NODES

VFS = {name: {"guid": f"0x0002c903aa00000{number}", "pkeys": [0x8010, 0x7fff], "classes": ["0x32"]}
       for number, name in enumerate(("left", "right"), 1)}


@pytest.fixture(scope="module")
def service(module_lab, tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("conformance"), module_lab.get_node("hyp1").env) as daemon:
        yield daemon.start_and_wait_active(VFS)


@pytest.fixture(scope="module", params=["shm", "stream"])
def transport(request):
    return request.param


@pytest.fixture
def route():
    return {"lid": NODES["hyp1"].lid, "gid": mads.make_gid(VFS["right"]["guid"])}


@pytest.fixture
def change_port(service):
    @contextmanager
    def change():
        service.reload(VFS | {"left": VFS["left"] | {"pkeys": [0x7fff, 0x8010]}})
        yield "pkeys"
        service.reload(VFS)
    return change


class TestInfiniBand(Conformance):
    pass
