"""Alias GUIDs: the output of `status`, compared with the SA's records."""
import signal

import pytest

from support import mads
from support.lab import NODES, format_partitions
from support.process import wait_until

BLUE, RED = "0x0002c903aa000001", "0x0002c903aa000002"
EXPLICIT_GUID_VFS = {"blue": {"guid": BLUE}}
ALL_GUID_MODE_VFS = EXPLICIT_GUID_VFS | {"red": {"guid": "auto"}, "navy": {"guid": "sm"}}
HYP1 = NODES["hyp1"]
GUID_SLOTS = 32  # The GUID table size of an ibsim port, including the port GUID.


def query_aliases(lab):
    """Returns the aliases of hyp1, queried directly from the SA."""
    peer = lab.get_node("hyp1").open_peer()
    response = peer.query_sa(mads.make_guid_query(HYP1.lid))
    peer.close()
    return {f"{guid:#018x}" for guid in mads.parse_aliases(response)}


def wait_for_aliases(lab, guids):
    wait_until(lambda: query_aliases(lab) == set(guids),
               f"the SA to have exactly the aliases {guids}")


def get_guids(daemon):
    return {vf["name"]: vf["guid"] for vf in daemon.get_status()["vfs"]}


def test_each_guid_mode_gives_vf_a_distinct_guid(lab, daemon):
    guids = get_guids(
        daemon.start_and_wait_active(ALL_GUID_MODE_VFS | {"plain": {"guid": "shared"}}))
    assert guids["blue"] == BLUE
    assert int(guids["plain"], 16) == HYP1.guid
    assert len(set(guids.values())) == 4
    assert query_aliases(lab) == {BLUE, guids["red"], guids["navy"]}
    for name, guid in guids.items():
        guest = daemon.get_vf_host(name).open_peer()
        assert guest.get_port()["guid"] == int(guid, 16)
        assert guest.query_sa(mads.make_node_query()).status == 0
        status = daemon.get_vf_status(name)
        assert (status["reason"], status["sa_confirmed"]) == (None, name != "plain")


@pytest.mark.parametrize("mode", ["auto", "sm"])
def test_guids_survive_daemon_and_sm_restart(lab, daemon, mode):
    vfs = {name: {"guid": mode} for name in ("first", "second")}
    guids = get_guids(daemon.start_and_wait_active(vfs))
    daemon.stop()
    assert get_guids(daemon.start_and_wait_active(vfs)) == guids

    # If the added VF registered first, the new SM would assign it the first GUID of its range.
    daemon.stop()
    lab.restart_sm()
    assert query_aliases(lab) == set()
    new_guids = get_guids(daemon.start_and_wait_active({name: {"guid": mode}
                                                        for name in ("added", "second", "first")}))
    assert new_guids.items() > guids.items()
    assert query_aliases(lab) == set(new_guids.values()) and len(query_aliases(lab)) == 3


def test_aliases_are_registered_again_after_sm_restart(lab, daemon):
    guids = get_guids(daemon.start_and_wait_active(ALL_GUID_MODE_VFS))
    lab.restart_sm()
    wait_for_aliases(lab, guids.values())
    for name, guid in guids.items():
        daemon.wait_for(name, state="active", guid=guid)


def test_aliases_are_restored_after_link_flap(lab, daemon):
    guids = get_guids(daemon.start_and_wait_active(ALL_GUID_MODE_VFS))
    guest, observer = daemon.get_vf_host("blue").open_peer(), lab.get_node("peer").open_peer()
    lab.run_console_command('Unlink "hyp1"')
    daemon.wait_for("blue", state="down", reason="link_down", sa_confirmed=False)
    wait_until(lambda: guest.get_port()["state"] == 1, "the guest's port to be down")
    wait_until(lambda: not observer.query_sa(mads.make_node_query(HYP1.lid)).records,
               "the SM to remove the node")

    lab.run_console_command('ReLink "hyp1"')
    for name, guid in guids.items():
        daemon.wait_for(name, state="active", guid=guid)
    assert query_aliases(lab) == set(guids.values())
    wait_until(lambda: guest.get_port()["state"] == 4, "the guest's port to be active")
    assert guest.query_sa(mads.make_node_query()).status == 0


def test_duplicate_guid_is_pending_until_owner_releases_it(lab, daemon, make_daemon):
    owner = make_daemon("hyp2").start_and_wait_active(EXPLICIT_GUID_VFS)
    daemon.start(ALL_GUID_MODE_VFS)
    daemon.wait_for("blue", state="pending", reason="duplicate_guid", sa_confirmed=False)
    daemon.wait_for("red", state="active")

    trace = daemon.start_trace("--vf", "blue")
    assert daemon.get_vf_host("blue").open_peer().query_sa(mads.make_node_query()).status != 0
    trace.wait_for(verdict="refuse", reason="vf_not_active")

    owner.reload({})
    daemon.wait_for("blue", state="active", guid=BLUE)
    assert BLUE in query_aliases(lab)


def test_guid_registered_by_another_port_after_sm_restart_is_detected(lab, daemon):
    lab.set_partitions("Default=0x7fff : ALL=full ;\n")
    daemon.start_and_wait_active(EXPLICIT_GUID_VFS)
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        lab.restart_sm()
        response = lab.get_node("hyp2").open_peer().query_sa(
            mads.make_guid_request(mads.SET, NODES["hyp2"].lid, 1, int(BLUE, 16)))
        assert mads.parse_aliases(response) == {int(BLUE, 16)}
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    daemon.wait_for("blue", state="pending", reason="duplicate_guid")


def test_slot_holders_are_active_again_after_reboot(lab, daemon):
    holders = {f"vf{number}": {"guid": "auto"} for number in range(1, GUID_SLOTS)}
    guids = get_guids(daemon.start_and_wait_active(holders))
    daemon.reload(EXPLICIT_GUID_VFS | holders)
    daemon.wait_for("blue", state="pending", reason="guid_table_full")
    daemon.stop()
    lab.restart_sm()
    daemon.start().wait_for("blue", state="pending", reason="guid_table_full")
    wait_for_aliases(lab, guids.values())


@pytest.mark.parametrize("mode", ["auto", "sm"])
def test_vf_is_pending_until_guid_slot_is_free(lab, daemon, mode):
    vfs = {f"vf{number}": {"guid": mode} for number in range(1, GUID_SLOTS)}
    daemon.start_and_wait_active(vfs)
    daemon.reload(vfs | EXPLICIT_GUID_VFS)
    daemon.wait_for("blue", state="pending", reason="guid_table_full")
    del vfs["vf9"]
    daemon.reload(vfs | EXPLICIT_GUID_VFS)
    daemon.wait_for("blue", state="active")
    assert query_aliases(lab) == set(get_guids(daemon).values())


def test_vf_is_pending_until_sm_starts(unstarted_lab, daemon):
    unstarted_lab.start(sm=False)
    daemon.start(EXPLICIT_GUID_VFS).wait_for("blue", state="pending", reason="no_sm")
    unstarted_lab.start_sm()
    daemon.wait_for("blue", state="active")
    assert query_aliases(unstarted_lab) == {BLUE}


def test_vf_stays_active_while_sm_is_down(lab, daemon):
    daemon.start_and_wait_active(EXPLICIT_GUID_VFS)
    lab.stop_sm()
    daemon.wait_for("blue", state="active", reason="no_sm")
    lab.start_sm()
    wait_for_aliases(lab, [BLUE])
    daemon.wait_for("blue", state="active", reason=None)


def test_vf_is_pending_until_sm_adds_pkey(lab, daemon):
    daemon.start({"blue": {"guid": BLUE, "pkeys": [0x8030, 0x7fff]}})
    status = daemon.wait_for("blue", state="pending", reason="pkey_missing")
    assert "0x8030" in status["detail"]
    lab.set_partitions(format_partitions(p0030={"hyp1": "full"}))
    daemon.wait_for("blue", state="active", pkeys=["0x8030", "0x7fff"])


def test_status_distinguishes_limited_membership_from_missing_pkey(lab, make_daemon):
    daemon = make_daemon("hyp2").start({"blue": {"guid": BLUE, "pkeys": [0x8020, 0x8030]}})
    detail = daemon.wait_for("blue", state="pending", reason="pkey_missing")["detail"]
    assert detail.startswith("P_Key 0x8030 is missing from the port;")
    assert "; P_Key 0x8020 requires full membership, and the port is a limited member" in detail


@pytest.mark.parametrize("is_running", [True, False], ids=["reloaded", "stopped"])
@pytest.mark.parametrize("retained_vf", ALL_GUID_MODE_VFS)
def test_removed_vf_releases_its_alias(lab, daemon, is_running, retained_vf):
    guids = get_guids(daemon.start_and_wait_active(ALL_GUID_MODE_VFS))
    if is_running:
        daemon.reload({retained_vf: ALL_GUID_MODE_VFS[retained_vf]})
    else:
        daemon.stop()
        daemon.start({retained_vf: ALL_GUID_MODE_VFS[retained_vf]})
    wait_for_aliases(lab, [guids[retained_vf]])


def test_guid_change_is_applied_to_sa_and_guest(lab, daemon):
    guest = daemon.start_and_wait_active(EXPLICIT_GUID_VFS).get_vf_host("blue").open_peer()
    daemon.reload({"blue": {"guid": RED}})
    wait_for_aliases(lab, [RED])
    wait_until(lambda: guest.get_port()["guid"] == int(RED, 16), "the guest's GUID to change")


def test_foreign_alias_is_not_deleted(lab, daemon):
    foreign_guid = "0x0002c903bb000001"
    lab.get_node("hyp1").open_peer().query_sa(
        mads.make_guid_request(mads.SET, HYP1.lid, 1, int(foreign_guid, 16)))
    daemon.start_and_wait_active(EXPLICIT_GUID_VFS)
    assert query_aliases(lab) == {foreign_guid, BLUE}
    daemon.reload({})
    wait_for_aliases(lab, [foreign_guid])
