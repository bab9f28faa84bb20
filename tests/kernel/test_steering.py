"""A raw CM guest and ib_cm share an InfiniBand port through the module, under the real OpenSM."""
import itertools
import json
import struct
from collections import namedtuple
from ipaddress import ip_address
from pathlib import Path

import pytest

from support import cm, mads, steering, vm
from support.lab import NODES
from support.process import wait_until

HYP1, PEER = NODES["hyp1"], NODES["peer"]
PKEY, VF_GUID = 0x8010, 0x0002c903aa000001
VFS = {"blue": {"guid": f"{VF_GUID:#018x}", "pkeys": [PKEY]}}
PORT_DIRECTORY = Path("/sys/class/infiniband/ibsim0/ports/1")
TIMEOUT_REASON = 4
Endpoint = namedtuple("Endpoint", "peer lid gid")
HOST = Endpoint(None, HYP1.lid, mads.make_gid(HYP1.guid))
comm_ids = itertools.count(1)


@pytest.fixture
def endpoints(lab, daemon):
    """The VF and a remote port."""
    host = lab.get_node("hyp1")
    with steering.use_module(host):
        daemon.start_and_wait_active(VFS).wait_for("blue", adapter_holds=True)
        yield (Endpoint(cm.listen(daemon.get_vf_host("blue").open_peer()), HYP1.lid,
                        mads.make_gid(VF_GUID)),
               Endpoint(cm.listen(lab.get_node("peer").open_peer()), PEER.lid,
                        mads.make_gid(PEER.guid)))
    host.run(*vm.UNLOAD_CM.split())


def send_message(source, target, mad):
    source.peer.send(mad, target.lid, pkey_index=source.peer.get_port()["pkeys"].index(PKEY))


def send_req(source, target, **fields):
    comm_id = next(comm_ids)
    send_message(source, target, cm.make_req(comm_id, source.gid, target.gid,
                                             (source.lid, target.lid), PKEY, **fields))
    return comm_id


def make_sidr_req(service_id, private_data=b""):
    return cm.make_message(cm.SIDR_REQ, next(comm_ids), PKEY << 16,
                           struct.pack(">Q", service_id) + private_data)


def connect_and_disconnect(active, passive):
    """Returns the IDs that the active and the passive side have on the wire."""
    comm_id = send_req(active, passive)
    active_id = cm.parse_ids(cm.expect_message(passive.peer, cm.REQ).mad)[0]
    send_message(passive, active, cm.make_rep(comm_id, active_id))
    passive_id = cm.parse_ids(cm.expect_message(active.peer, cm.REP).mad)[0]
    send_message(active, passive, cm.make_message(cm.RTU, comm_id, passive_id))
    cm.expect_message(passive.peer, cm.RTU)
    send_message(active, passive, cm.make_dreq(comm_id, passive_id))
    cm.expect_message(passive.peer, cm.DREQ)
    send_message(passive, active, cm.make_message(cm.DREP, comm_id, active_id))
    cm.expect_message(active.peer, cm.DREP)
    return active_id, passive_id


def get_ib_cm_counts():
    counts = {path.name: int(path.read_text()) for path in PORT_DIRECTORY.glob("cm_rx_msgs/*")}
    assert counts, "ib_cm does not have the port"
    return {name: count for name, count in counts.items() if count}


def expect_host_rejection(source):
    """ib_cm has no listener."""
    comm_id = send_req(source, HOST)
    rej = cm.expect_message(source.peer, cm.REJ).mad
    assert (cm.parse_ids(rej)[1], cm.parse_reject_reason(rej)) == (comm_id, cm.NO_SUCH_SERVICE)


def expect_shared_cm(vf, remote):
    first_id = connect_and_disconnect(vf, remote)[0]
    second_id = connect_and_disconnect(remote, vf)[1]
    assert get_ib_cm_counts() == {}
    # ib_cm's IDs are a little-endian counter XOR a constant, so these came from its allocator.
    assert first_id != second_id and (first_id ^ second_id) & 0xffffff == 0
    expect_host_rejection(remote)
    expect_host_rejection(vf)
    assert get_ib_cm_counts() == {"req": 2}


def test_vf_and_ib_cm_share_port_before_and_after_reset(lab, daemon, endpoints):
    expect_shared_cm(*endpoints)
    port, = json.loads(daemon.run_cli("doctor", "--probe", "--json").stdout)["ports"]
    assert {finding["check"]: finding["result"] for finding in port["findings"]}["cm"] == "ok"
    assert daemon.run_cli("reach", "blue", f"{HYP1.guid:#018x}").returncode == 0

    with daemon.process.pause():  # Ensures that ib_cm registers first.
        lab.reset_adapter()
    wait_until(lambda: "working again" in daemon.log, "the port to be reopened")
    daemon.wait_for("blue", state="active", adapter_holds=True)
    expect_shared_cm(*endpoints)

    endpoints[0].peer.close()
    daemon.reload({})
    wait_until(lambda: steering.get_rule_count() == 0, steering.get_rule_count)


def test_messages_without_gid_or_recipient_id_are_steered(daemon, endpoints):
    vf, remote = endpoints
    for requester, responder in ((remote, vf), (vf, remote)):
        send_message(requester, responder, make_sidr_req(service_id=1))
        request = cm.expect_message(responder.peer, cm.SIDR_REQ).mad
        send_message(responder, requester, cm.make_sidr_rep(request))
        cm.expect_message(requester.peer, cm.SIDR_REP)
    comm_id = send_req(remote, vf)  # Its CA GUID is zero.
    cm.expect_message(vf.peer, cm.REQ)
    send_message(remote, vf, cm.make_message(cm.REJ, comm_id, 0,
                                             struct.pack(">BBH", 2 << 6, 8 << 1, TIMEOUT_REASON)))
    cm.expect_message(vf.peer, cm.REJ)
    assert get_ib_cm_counts() == {}


def test_shared_vf_and_ib_cm_each_get_the_requests_for_their_addresses(daemon, endpoints):
    def send_requests(source, source_address, address):
        header = struct.pack(">xBH12x4s12x4s", 4 << 4, 50000, ip_address(source_address).packed,
                             ip_address(address).packed)
        send_req(source, HOST, service=0x0106 << 16 | 9, private_data=header)
        send_message(source, HOST, make_sidr_req(0x0111 << 16 | 9, header))

    _, remote = endpoints
    daemon.reload({**VFS, "shared": {"guid": "shared", "pkeys": [PKEY], "rdma_cm": True,
                                     "addresses": ["192.0.2.10"]}})
    daemon.wait_for("shared", state="active")
    shared = HOST._replace(peer=cm.listen(daemon.get_vf_host("shared").open_peer()))
    send_requests(remote, "192.0.2.1", "192.0.2.10")
    cm.expect_message(shared.peer, cm.REQ)
    cm.expect_message(shared.peer, cm.SIDR_REQ)
    assert get_ib_cm_counts() == {}
    for count, (source, source_address) in enumerate([(remote, "192.0.2.1"),
                                                      (shared, "192.0.2.10")], start=1):
        send_requests(source, source_address, "192.0.2.11")
        cm.expect_message(source.peer, cm.REJ)
        wait_until(lambda: get_ib_cm_counts() == {"req": count, "sidr_req": count},
                   get_ib_cm_counts)
