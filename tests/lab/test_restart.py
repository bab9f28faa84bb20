"""Guests lose no state when the service is killed."""
import errno

import pytest

from support import cm, mads, sa, stored
from support.echo import EchoDaemon, make_numbered_vfs
from support.lab import NODES
from support.process import wait_until
from support.tenant import ACTIVE, BLUE_PKEY, DOWN, VFS, Tenant

HYP1, PEER = NODES["hyp1"], NODES["peer"]
ESTABLISHED = 4


def kill_when_stored(daemon, aliases, requests):
    def count_stored_records():
        return len(stored.read_aliases(daemon)), len(stored.read_records(daemon, "request"))
    wait_until(lambda: count_stored_records() == (aliases, requests), count_stored_records)
    daemon.kill()


@pytest.mark.parametrize("sm_restarts_too", [False, True])
def test_tenant_state_survives_service_kill(lab, daemon, sm_restarts_too):
    tenant = Tenant(lab, daemon.start_and_wait_active(VFS)).create_sa_state()
    kill_when_stored(daemon, aliases=2, requests=4)
    wait_until(lambda: tenant.guest.get_port()["state"] == DOWN, "the guest's port to be down")
    if sm_restarts_too:
        lab.restart_sm()
    daemon.start()
    tenant.expect_consistent_state()


def test_requests_in_flight_during_kill_complete_or_time_out(lab, daemon):
    guest = daemon.start_and_wait_active(VFS).get_vf_host("blue").open_peer()
    remote = lab.get_node("peer").open_peer().listen()
    guest.send_request(mads.make_vendor_mad(b"retried", tid=1), PEER.lid, timeout_ms=200,
                       retries=100)
    guest.send_request(mads.make_vendor_mad(b"once", tid=2), PEER.lid, timeout_ms=1000)
    wait_until(lambda: remote.recv().mad.payload == b"once", "both requests to arrive")
    daemon.kill()
    daemon.start()
    outcomes = {}

    def have_both_completed():
        for request in iter(remote.poll, None):
            remote.send_response(request)
        outcomes.update({received.mad.tid % 2**32: (received.error, received.mad.status)
                         for received in iter(guest.poll, None)})
        return len(outcomes) == 2
    wait_until(have_both_completed, lambda: outcomes)
    assert outcomes == {1: (0, 0), 2: (errno.ETIMEDOUT, 0)}


@pytest.mark.parametrize("initiator", ["guest", "remote"])
def test_connection_can_be_closed_after_service_kill(lab, daemon, initiator):
    daemon.start_and_wait_active({"blue": {**VFS["blue"], "classes": ["cm"]}},
                                 {"ib": {"device": "ibsim0", "own_cm": True}})
    guest, remote = cm.listen(daemon.get_vf_host("blue").open_peer()), \
        cm.listen(lab.get_node("peer").open_peer())
    guest.send(cm.make_req(1, mads.make_gid(VFS["blue"]["guid"]), mads.make_gid(PEER.guid),
                           (HYP1.lid, PEER.lid), BLUE_PKEY), PEER.lid)
    req = cm.expect_message(remote, cm.REQ)
    wire_id = cm.parse_ids(req.mad)[0]
    cm.send_response(remote, req, cm.make_rep(2, wire_id))
    rep = cm.expect_message(guest, cm.REP)
    cm.send_response(guest, rep, cm.make_message(cm.RTU, 1, 2))
    cm.expect_message(remote, cm.RTU)

    def read_stored_phases():
        return [record.bytes[1] for record in stored.read_records(daemon, "connection")]
    wait_until(lambda: read_stored_phases() == [ESTABLISHED], read_stored_phases)
    daemon.kill()
    daemon.start().wait_for("blue", state="active", listeners=1)
    wait_until(lambda: guest.get_port()["state"] == ACTIVE, "the guest's port to be active")
    endpoints = [(guest, rep, (1, 2)), (remote, req, (2, wire_id))]
    if initiator == "remote":
        endpoints.reverse()
    for build, attribute in ((cm.make_dreq, cm.DREQ),
                             (lambda *ids: cm.make_message(cm.DREP, *ids), cm.DREP)):
        (sender, received, ids), (receiver, _, receiver_ids) = endpoints
        cm.send_response(sender, received, build(*ids))
        assert cm.parse_ids(cm.expect_message(receiver, attribute).mad) == receiver_ids[::-1]
        endpoints.reverse()
    assert [row["state"] for row in daemon.get_connections()] == ["closed"]


def test_vf_removed_during_downtime_releases_only_its_alias(lab, daemon):
    tenant = Tenant(lab, daemon.start_and_wait_active(VFS)).create_sa_state()
    kill_when_stored(daemon, aliases=2, requests=4)
    host, foreign_guid = lab.get_node("hyp1").open_peer(), 0x0002c903bb000001
    membership = (sa.make_broadcast_mgid(0x7fff), mads.make_gid(foreign_guid))
    for request in (mads.make_guid_request(mads.SET, HYP1.lid, 9, foreign_guid),
                    sa.make_join(*membership)):
        assert host.query_sa(request).status == 0
    daemon.start({"red": VFS["red"]})
    wait_until(lambda: mads.parse_aliases(host.query_sa(mads.make_guid_query(HYP1.lid)))
               == {foreign_guid, tenant.guids["red"]}, "the release of only blue's alias")
    assert (sa.query_members(host), sa.query_services(host)) == ({membership}, set())


@pytest.mark.parametrize("while_stopped", [False, True])
def test_port_removed_from_config_releases_its_aliases(tmp_path, while_stopped):
    """Uses the echo wire, because a simulated host has only one port."""
    def read_aliases(device):
        return stored.read_aliases(daemon, f"{device}/1")

    ports = {name: {"device": name} for name in ("left", "right")}
    vfs = {name: {**vf, "port": port}
           for (name, vf), port in zip(make_numbered_vfs(2).items(), ports)}
    with EchoDaemon(tmp_path) as daemon:
        daemon.start_and_wait_active(vfs, ports)
        wait_until(lambda: read_aliases("left"), "the record in state.db")
        if while_stopped:
            daemon.stop()
        (daemon.start if while_stopped else daemon.reload)(
            {name: {**vf, "port": "right"} for name, vf in vfs.items()}, {"right": ports["right"]})
        daemon.wait_for("vf0", state="active", port="right")
        wait_until(lambda: (len(read_aliases("left")), len(read_aliases("right"))) == (0, 2),
                   "the alias to move to the other port")
