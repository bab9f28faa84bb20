"""Messages of several RMPP segments, between a VF and another host."""
import pytest

from support import mads
from support.lab import NODES
from support.long_messages import SIZES, exchange_long_messages

BLUE_PKEY = 0x8010


@pytest.fixture
def guest(lab, daemon):
    daemon.start_and_wait_active(
        {"blue": {"guid": "auto", "pkeys": [BLUE_PKEY], "classes": ["0x32"]}})
    return daemon.get_vf_host("blue").open_peer().listen(rmpp=True)


@pytest.fixture
def remote(lab):
    return lab.get_node("peer").open_peer().listen(rmpp=True)


def test_vf_as_client_exchanges_long_messages(guest, remote):
    for size in SIZES:
        exchange_long_messages(guest, remote, NODES["peer"].lid, size, size)


def test_vf_as_server_exchanges_long_messages(daemon, guest, remote):
    index = remote.get_port()["pkeys"].index(BLUE_PKEY)
    for size in SIZES:
        exchange_long_messages(remote, guest, NODES["hyp1"].lid, size, size, pkey_index=index)
    exchange_long_messages(remote, guest, NODES["hyp1"].lid, 1, SIZES[-1], pkey_index=index,
                           gid=mads.make_gid(daemon.get_vf_status("blue")["guid"]))
