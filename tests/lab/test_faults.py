"""The service recovers from fabric faults automatically and without loss; `status` reports them."""

import pytest

from support import mads, sa
from support.lab import NODES, format_partitions
from support.process import wait_until
from support.tenant import BLUE_PKEY, DOWN, VFS, Tenant


@pytest.fixture
def tenant(lab, daemon):
    return Tenant(lab, daemon.start_and_wait_active(VFS)).create_sa_state()


def get_port_status(daemon):
    return daemon.get_status()["ports"][0]


def test_service_started_before_link_and_sm_recovers(unstarted_lab, daemon):
    lab = unstarted_lab.start(sm=False)
    lab.run_console_command('Unlink "hyp1"')
    daemon.start(VFS).wait_for("blue", state="down", reason="link_down")
    tenant = Tenant(lab, daemon)
    lab.run_console_command('ReLink "hyp1"')
    daemon.wait_for("blue", state="pending", reason="no_sm")
    lab.start_sm()
    tenant.create_sa_state().expect_consistent_state()


def test_tenant_state_survives_link_flap(lab, daemon, tenant):
    observer = lab.get_node("peer").open_peer()
    lab.run_console_command('Unlink "hyp1"')
    daemon.wait_for("blue", state="down", reason="link_down")
    wait_until(lambda: not observer.query_sa(mads.make_node_query(NODES["hyp1"].lid)).records,
               "the SM to remove the port")
    lab.run_console_command('ReLink "hyp1"')
    tenant.expect_consistent_state()


def test_tenant_state_survives_sm_restart(lab, tenant):
    lab.restart_sm()
    tenant.expect_consistent_state()


def test_vf_state_is_logged_only_on_change(lab, daemon):
    guest = daemon.start_and_wait_active({"blue": VFS["blue"]}).get_vf_host("blue").open_peer()
    daemon.reload({"blue": {**VFS["blue"], "pkeys": [BLUE_PKEY]}})
    wait_until(lambda: guest.get_port()["pkeys"] == [BLUE_PKEY],
               "the guest's P_Key table to change")
    assert daemon.log.count("vf blue: active") == 1
    lab.run_console_command('Unlink "hyp1"')
    daemon.wait_for("blue", reason="link_down")
    lab.run_console_command('ReLink "hyp1"')
    wait_until(lambda: daemon.log.count("vf blue: active") == 2, lambda: daemon.log)


def test_tenant_state_survives_sm_failover(lab, tenant):
    lab.start_standby_sm("outside")
    lab.stop_sm()
    # The new master updates the ports during its first sweep, in which it ignores SA requests.
    wait_until(lambda: lab.is_sa_responding("peer"), "a response from the standby SM's SA")
    tenant.expect_consistent_state(sm_lid=NODES["outside"].lid)


def test_retries_during_sa_stall_send_only_one_request(unstarted_lab, daemon):
    lab = unstarted_lab.start(sm=False)
    lab.start_sm("-D", "0x13")  # Log every function entry.
    vfs = {**VFS, "red": {**VFS["red"], "sa": "open"}}
    tenant = Tenant(lab, daemon.start_and_wait_active(vfs)).create_sa_state()
    retrying_guest = daemon.get_vf_host("red").open_peer()
    with lab.sm.pause():
        retrying_guest.send_request(sa.make_table_query(sa.LINK_RECORD), NODES["sm"].lid, retries=3)
        # This state implies that the service's requests timed out twice.
        daemon.wait_for("red", reason="no_sm")
    assert retrying_guest.recv().mad.records
    tenant.expect_consistent_state()
    assert (lab.directory / "opensm.log").read_bytes().count(b"osm_lr_rcv_process: [") == 1


def test_tenant_state_survives_lid_change(lab, tenant):
    lab.stop_sm()
    lab.reassign_lid("hyp1", 20)
    lab.start_sm()
    tenant.expect_consistent_state(lid=20)


def test_tenant_state_survives_subnet_prefix_change(lab, tenant):
    prefix = 0xfec0_0000_0000_0007
    lab.stop_sm()
    lab.start_sm("--subnet_prefix", f"{prefix:#x}")
    tenant.expect_consistent_state(prefix=prefix)


def test_pkey_index_change_under_traffic_never_uses_wrong_pkey(lab, daemon, tenant):
    listener = lab.get_node("peer").open_peer().listen()
    received_pkey_indices = []

    def send_and_drain():
        tenant.guest.send(mads.make_vendor_mad(b"blue", mads.SEND), NODES["peer"].lid)
        received_pkey_indices.extend(received.pkey_index for received in iter(listener.poll, None))
        return True

    def set_port_partitions(*names):
        """The listener stays in both partitions, so it would receive a MAD with the wrong P_Key."""
        lab.set_partitions(format_partitions(**{
            name: {"peer": "full"} | ({"hyp1": "full"} if name in names else {})
            for name in ("p0010", "p0020")}))
        expected = {"0x7fff", *(f"0x8{name[2:]}" for name in names)}
        wait_until(lambda: send_and_drain() and set(get_port_status(daemon)["pkeys"]) == expected,
                   expected)

    set_port_partitions("p0010", "p0020")
    before = get_port_status(daemon)["pkeys"]
    wait_until(lambda: send_and_drain() and received_pkey_indices, "traffic to arrive")
    set_port_partitions()
    assert "0x8010" in daemon.wait_for("blue", state="pending", reason="pkey_missing")["detail"]
    lab.restart_sm()  # A running SM would reuse each P_Key's previous index.
    set_port_partitions("p0020" if before[1] == "0x8010" else "p0010")
    set_port_partitions("p0010", "p0020")
    assert get_port_status(daemon)["pkeys"] == [before[0], before[2], before[1]]
    count = len(received_pkey_indices)
    wait_until(lambda: send_and_drain() and len(received_pkey_indices) > count, "traffic to resume")
    assert set(received_pkey_indices) == {listener.get_port()["pkeys"].index(BLUE_PKEY)}
    tenant.expect_consistent_state()


def test_tenant_state_survives_adapter_removal(lab, daemon, tenant):
    tenant.expect_consistent_state()
    before = len(daemon.process.get_open_files())
    lab.remove_adapters()
    daemon.wait_for("blue", state="down", reason="link_down")
    wait_until(lambda: "ibsim0/1 has failed (umad_" in daemon.run_cli("status").stdout,
               "the error detail")
    assert get_port_status(daemon)["state"] == "down"
    assert "has failed" in daemon.run_cli("doctor", check=False).stdout
    wait_until(lambda: tenant.guest.get_port()["state"] == DOWN, "the guest's port to be down")

    lab.start()
    tenant.expect_consistent_state()
    wait_until(lambda: len(daemon.process.get_open_files()) <= before,
               "the descriptor count to return to its baseline")


def test_agent_conflict_after_adapter_removal_is_retried(lab, daemon, tenant):
    lab.remove_adapters()
    wait_until(lambda: get_port_status(daemon)["detail"], "detection of the adapter failure")
    with daemon.process.pause():
        conflicting_listener = lab.start().get_node("hyp1").open_peer().listen()
    wait_until(lambda: "the host serves" in get_port_status(daemon)["detail"], "the error detail")
    daemon.wait_for("blue", state="active")
    conflicting_listener.close()
    tenant.expect_consistent_state()
