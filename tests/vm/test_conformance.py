"""All three transports, between two VFs of a Soft-RoCE port."""
from contextlib import contextmanager

import pytest

from support import vm
from support.conformance import Conformance
from support.daemon import Daemon

VFS = {name: {"gids": [address], "classes": ["0x32"], "verbs": True}
       for name, address in {"left": "fd00::1:61", "right": "fd00::1:62"}.items()}


@pytest.fixture(scope="module")
def service(module_host):
    vm.add_addresses(module_host, {"wire0": [vf["gids"][0] + "/64" for vf in VFS.values()]})
    with Daemon(module_host.directory, module_host.env) as daemon:
        yield daemon.start_and_wait_active(VFS)


@pytest.fixture(scope="module", params=["shm", "stream", "verbs"])
def transport(request):
    return request.param


@pytest.fixture
def route():
    return {"lid": 0, "gid": VFS["right"]["gids"][0]}


@pytest.fixture
def change_port(service):
    @contextmanager
    def change():
        service.reload(VFS | {"left": VFS["left"] | {"pkeys": [0x7fff]}})
        yield "pkeys"
        service.reload(VFS)
    return change


class TestRoce(Conformance):
    pass
