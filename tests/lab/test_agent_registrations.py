"""The agent restores its programs' SA registrations on each new host. A symlink simulates QEMU."""
import struct

import pytest

from support import mads, sa
from support.host import Host
from support.lab import NODES
from support.process import BUILD, get_base_environment, wait_until

GUID = "0x0002c903aa000001"
GID = mads.make_gid(GUID)
BLUE = {"guid": GUID, "pkeys": [0x8010, 0x7fff]}
BROADCAST, PRIVATE_MGID = sa.make_broadcast_mgid(0x10), "ff12:401b:8010::77"


class SimulatedVm:
    """The agent, and one client program."""

    def __init__(self, directory, lab, daemons):
        directory.mkdir()
        self.daemons, self.daemon, self.channel = daemons, None, directory / "channel"
        self.observer = lab.get_node("peer").open_peer()
        self._host = Host(directory, get_base_environment(), lab)

    def start_agent(self):
        self.agent = self._host.spawn("madtun-agent", "--no-device", "--channel", self.channel,
                                      "--socket", "agent.sock")
        self.agent.wait_for(lambda: "the host" in self.agent.stderr_text, "the agent to start")

    def start(self, **keys):
        self.migrate_to("hyp1", **keys)
        self.start_agent()
        (self._host.directory / "umad.so").symlink_to(BUILD / "lib/libmadtun-umad.so")
        guest_host = self._host.with_env(MADTUN_SOCKET="agent.sock", LD_PRELOAD="./umad.so")
        self.program = guest_host.open_peer()
        self.wait_until_active_on("hyp1")
        return self

    def migrate_to(self, node, **keys):
        old_daemon, self.daemon = self.daemon, self.daemons[node]
        self.daemon.reload({"blue": BLUE | keys})
        self.channel.unlink(missing_ok=True)
        self.channel.symlink_to(self.daemon.get_vf_status("blue")["socket"])
        if old_daemon:
            old_daemon.reload({})
            self.wait_until_active_on(node)

    def wait_until_active_on(self, node):
        def is_active_on_node():
            port = self.program.get_port()
            return port and (port["lid"], port["state"]) == (NODES[node].lid, 4)
        wait_until(is_active_on_node, f"the port to be active on {node}")

    def send_sa_requests(self, *requests):
        assert [response.status for response in self.program.query_sa_batch(requests)] == [0] * len(
            requests)

    def query_groups(self, gid=GID):
        """Returns a dict from MGID to join state."""
        table = self.observer.query_sa(sa.make_table_query(mads.MCMEMBER_RECORD, sm_key=1))
        return {group.mgid: group.join_state
                for group in sa.parse_groups(table) if group.port_gid == gid}

    def expect_sa_state(self, groups, services=(), gid=GID):
        def query_state():
            return self.query_groups(gid), {(service.id, service.gid)
                                            for service in sa.query_services(self.observer)}
        wait_until(lambda: query_state()
                   == (groups, {(service_id, gid) for service_id in services}), query_state)


@pytest.fixture
def vm(lab, make_daemon, tmp_path):
    daemons = {node: make_daemon(node).start({}) for node in ("hyp1", "hyp2")}
    return SimulatedVm(tmp_path / "machine", lab, daemons)


def make_leased_service(service_id, seconds):
    record = sa.SERVICE.pack(service_id, sa.pack_gid(GID), 0x8010) + struct.pack(">2xI", seconds)
    return mads.make_sa_request(mads.SET, sa.SERVICE_RECORD, [0, 1, 2, 4], record)


def test_migration_restores_only_current_registrations(vm):
    left_mgid = "ff12:401b:8010::1"  # Sorts first, so it would be restored before the others.
    vm.start().send_sa_requests(
        sa.make_join(BROADCAST, GID, state=1), sa.make_join(BROADCAST, GID, state=2),
        sa.make_join(PRIVATE_MGID, GID, create_pkey=0x8010, state=5),
        sa.make_leave(PRIVATE_MGID, GID, state=4),
        sa.make_join(left_mgid, GID, create_pkey=0x8010), sa.make_leave(left_mgid, GID),
        sa.make_service_request(1, GID, 0x8010),
        sa.make_service_request(1, GID, 0x8010, mads.DELETE),
        sa.make_service_request(2, GID, 0x8010), make_leased_service(3, 1000),
        sa.make_subscription(64), sa.make_subscription(64, subscribe=False),
        sa.make_subscription(66))
    assert vm.program.query_sa(sa.make_join(sa.make_broadcast_mgid(0x20), GID)).status == sa.DENIED
    for node in ("hyp2", "hyp1"):
        vm.migrate_to(node)
        vm.expect_sa_state({BROADCAST: 3, PRIVATE_MGID: 1}, {2, 3})
        assert vm.daemon.get_vf_status("blue")["subscriptions"] == 1
    assert "refused" not in vm.agent.stderr_text
    record, = vm.program.query_sa(sa.make_service_request(3, GID, 0x8010, mads.GET)).records
    assert 0 < struct.unpack_from(">28xI", record)[0] <= 1000


def test_migration_applies_quotas_of_destination(vm):
    vm.start().send_sa_requests(sa.make_join(BROADCAST, GID),
                                sa.make_join(PRIVATE_MGID, GID, create_pkey=0x8010),
                                sa.make_service_request(2, GID, 0x8010))
    vm.migrate_to("hyp2", max_groups=1, max_services=0)
    vm.agent.wait_for(lambda: vm.agent.stderr_text.count("refused") >= 2, "two refusals")
    vm.expect_sa_state({PRIVATE_MGID: 1})
    assert f"membership of {BROADCAST} was refused" in vm.agent.stderr_text
    vm.migrate_to("hyp1")
    vm.expect_sa_state({BROADCAST: 1, PRIVATE_MGID: 1}, {2})


def test_migration_restores_subscriptions_beyond_one_batch(vm):
    vm.start(max_subscriptions=110)
    for trap in range(1000, 1110):
        wait_until(lambda: vm.program.query_sa(sa.make_subscription(trap)).status == 0, trap)
    vm.migrate_to("hyp2", max_subscriptions=110)
    vm.daemon.wait_for("blue", subscriptions=110)


def test_registrations_move_to_new_guid_after_agent_restart(vm):
    groups = {f"ff12:401b:8010::{number:x}": 1 for number in range(1, 129)}
    vm.start().send_sa_requests(*(sa.make_join(mgid, GID, create_pkey=0x8010) for mgid in groups),
                                sa.make_service_request(2, GID, 0x8010))
    assert vm.agent.stop() == 0
    vm.start_agent()
    vm.migrate_to("hyp2", guid="0x0002c903aa000002")
    vm.expect_sa_state(groups, {2}, mads.make_gid("0x0002c903aa000002"))
