"""Generated and SM-assigned GUIDs: none leaks, and a conflicting one is replaced."""
import random
import signal
import time

import pytest

from support import mads, stored
from support.lab import NODES
from support.process import wait_until


def query_aliases(observer, node="hyp1"):
    return {f"{guid:#018x}" for guid in mads.parse_aliases(
        observer.query_sa(mads.make_guid_query(NODES[node].lid)))}


def list_aliases_in_use(daemon):
    """Omits the records with slot 255, which only prevent the reuse of an SM-assigned GUID."""
    return [record for record in stored.read_records(daemon, "alias") if record.bytes[9] != 255]


def test_auto_guid_is_random_local_stored_and_not_reused(lab, daemon):
    observer, guids = lab.get_node("peer").open_peer(), []
    daemon.start({})
    for _ in range(4):
        daemon.run_cli("vf", "add", "tenant", "--guid", "auto")
        guid = daemon.wait_for("tenant", state="active")["guid"]
        assert stored.read_aliases(daemon)[guid] == "tenant" and query_aliases(observer) == {guid}
        assert int(guid, 16) >> 56 & 3 == 2, \
            "the GUID must have the U/L bit set and the I/G bit clear"
        guids.append(int(guid, 16))
        daemon.run_cli("vf", "del", "tenant")
        wait_until(lambda: not query_aliases(observer), "the release of the alias")
    assert all(abs(guid - earlier_guid) > 1 << 16 for index, guid in enumerate(guids)
               for earlier_guid in guids[:index])


@pytest.mark.parametrize("mode", ["auto", "sm"])
def test_kill_during_registration_leaks_no_guid_slot(lab, daemon, mode):
    """Each kill interrupts registrations and releases, at a seeded count of active VFs."""
    rng, observer = random.Random(1), lab.get_node("peer").open_peer()
    for iteration in range(20):
        vfs = {f"vf{number}": {"guid": mode} for number in range(4 * iteration, 4 * iteration + 6)}
        daemon.configure(vfs)
        process = daemon.host.spawn("madtund", "--config", daemon.config)
        active_count = rng.randrange(6)
        process.wait_for(lambda: "ready in" in process.stderr_text, "the ready message")
        deadline = time.monotonic() + 1
        while process.stderr_text.count(": active") < active_count and time.monotonic() < deadline:
            time.sleep(0.0002)  # wait_until() polls too slowly to interrupt the registrations.
        assert process.stop(signal.SIGKILL) == -signal.SIGKILL, process.stderr_text
        if mode == "auto":
            assert query_aliases(observer) <= set(stored.read_aliases(daemon)), \
                "a GUID was registered before it was stored"
    guids = {vf["guid"] for vf in daemon.start_and_wait_active(vfs).get_status()["vfs"]}
    wait_until(lambda: query_aliases(observer) == guids, lambda: (query_aliases(observer), guids))
    daemon.reload({})
    wait_until(lambda: not query_aliases(observer), lambda: query_aliases(observer))
    wait_until(lambda: not list_aliases_in_use(daemon), "all alias records to be deleted")


def test_guid_reassigned_by_new_sm_is_replaced(lab, daemon, make_daemon):
    vfs = {"tenant": {"guid": "sm"}}
    first_guid = daemon.start_and_wait_active(vfs).get_vf_status("tenant")["guid"]
    daemon.stop()
    lab.restart_sm()
    assert make_daemon("hyp2").start_and_wait_active(vfs).get_vf_status("tenant")["guid"] \
        == first_guid
    second_guid = daemon.start_and_wait_active(vfs).get_vf_status("tenant")["guid"]
    observer = lab.get_node("peer").open_peer()
    assert second_guid != first_guid
    assert (query_aliases(observer), query_aliases(observer, "hyp2")) == ({second_guid},
                                                                          {first_guid})
    wait_until(lambda: stored.read_aliases(daemon) == {second_guid: "tenant", first_guid: ""},
               "the new GUID to be stored")
