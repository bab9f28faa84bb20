"""A port whose adapter is absent is down, affects no other port, and starts when it appears."""
import pytest

from support import stored
from support.doctor import find_issue
from support.metrics import Metrics
from support.process import wait_until
from support.tenant import DOWN, VFS, Tenant

PORTS = {"ib": {"device": "ibsim0"}}
TYPO_PORTS = {"ib": {"device": "ibsin0"}}
needs_empty_host = pytest.mark.not_on_kernel("it removes the adapter before the service starts")


def get_guids(daemon):
    return {vf["name"]: vf["guid"] for vf in daemon.get_status()["vfs"]}


def read_all_records(daemon):
    return [stored.read_records(daemon, kind) for kind in ("alias", "request", "port")]


def create_tenant_and_stop(lab, daemon, ports):
    tenant = Tenant(lab, daemon.start_and_wait_active(VFS, ports)).create_sa_state()
    guids = get_guids(daemon)
    daemon.stop()
    return tenant, guids


@pytest.mark.parametrize("is_reload", [False, True])
@pytest.mark.parametrize("port", [{"device": "nosuch0"}, {"device": "ibsim0", "number": 2}])
def test_absent_port_is_down_and_other_port_works(lab, daemon, port, is_reload):
    vfs = {"blue": {"port": "ib", "pkeys": [0x8010]}, "red": {"port": "gone", "pkeys": [0x8020]}}
    if is_reload:
        daemon.start_and_wait_active({"blue": vfs["blue"]}, PORTS)
        daemon.configure(vfs, {**PORTS, "gone": port})
        assert "no such port" in daemon.run_cli("reload").stderr
    else:
        daemon.start(vfs, {**PORTS, "gone": port})
    daemon.wait_for("blue", state="active")
    daemon.wait_for("red", state="down", reason="link_down")
    assert daemon.get_vf_host("red").open_peer().get_port()["state"] == DOWN
    wait_until(lambda: "port gone is down" in daemon.log, "the warning")
    for text in (daemon.log, daemon.run_cli("status").stdout,
                 find_issue(daemon, "port gone", "device")["detail"]):
        assert "no such port: " + port["device"] in text and "this host has ibsim0/1" in text
    assert Metrics(daemon)("port_active", port="gone") == 0


@needs_empty_host
@pytest.mark.parametrize("ports", [PORTS, {}], ids=["device", "no device"])
def test_adapter_that_appears_gets_its_vfs_with_their_records(lab, daemon, ports):
    tenant, guids = create_tenant_and_stop(lab, daemon, ports)
    records = read_all_records(daemon)
    lab.remove_adapters()
    daemon.start().wait_for("red", reason="link_down")
    assert "no RDMA device" in daemon.get_status()["ports"][0]["detail"]
    assert get_guids(daemon) == guids
    daemon.reload()
    daemon.stop()
    assert read_all_records(daemon) == records

    daemon.start().wait_for("blue", reason="link_down", attachments=3)
    lab.start()
    daemon.wait_for("red", state="active")
    tenant.expect_consistent_state()
    assert get_guids(daemon) == guids and daemon.get_status()["ports"][0]["detail"] is None
    assert "using ibsim0/1" in daemon.log


def test_typo_in_device_at_start_loses_nothing(lab, daemon):
    tenant, guids = create_tenant_and_stop(lab, daemon, PORTS)
    daemon.start(VFS, TYPO_PORTS).wait_for("red", reason="link_down")
    daemon.reload(VFS, PORTS)
    tenant.expect_consistent_state()
    assert get_guids(daemon) == guids


def test_reload_with_typo_in_device_of_a_working_port_is_refused(lab, daemon):
    daemon.start_and_wait_active(VFS, PORTS).configure(VFS, TYPO_PORTS)
    result = daemon.run_cli("reload", check=False)
    assert result.returncode == 1 and "no such port: ibsin0/1" in result.stderr
    assert "its VFs stay on ibsim0/1" in result.stderr
    assert daemon.get_vf_status("red")["state"] == "active"


def test_vf_deleted_while_adapter_is_absent_leaves_nothing_to_its_successor(lab, daemon):
    add_arguments = ("vf", "add", "green", "--pkeys", "0x8010")
    daemon.start({}, PORTS).run_cli(*add_arguments)
    old_guid = daemon.wait_for("green", state="active")["guid"]
    daemon.stop()
    daemon.start({}, TYPO_PORTS).run_cli("vf", "del", "green")
    daemon.run_cli(*add_arguments)
    wait_until(lambda: stored.read_aliases(daemon) == {old_guid: ""}, "the alias to have no VF")
    daemon.reload({}, PORTS)
    new_guid = daemon.wait_for("green", state="active")["guid"]
    assert new_guid != old_guid
    wait_until(lambda: stored.read_aliases(daemon) == {new_guid: "green"}, "the alias's release")


def test_sm_guid_of_vf_deleted_while_port_is_absent_is_not_reused(lab, daemon):
    options = ("--guid", "sm", "--pkeys", "0x8010")
    daemon.start({}, PORTS).run_cli("vf", "add", "first", *options)
    guid = daemon.wait_for("first", state="active")["guid"]
    daemon.stop()
    daemon.start({}, TYPO_PORTS).run_cli("vf", "del", "first")
    daemon.reload({}, PORTS)
    wait_until(lambda: daemon.get_status()["ports"][0]["guid_slots_used"] == 1, "the release")
    daemon.run_cli("vf", "add", "second", *options)
    assert daemon.wait_for("second", state="active")["guid"] != guid
