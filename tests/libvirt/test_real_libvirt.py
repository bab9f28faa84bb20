"""One guest and two real libvirtd instances: `./run test --libvirt`. Tests depend on order."""
import json

import pytest

from support import mads, sa
from support.doctor import find_issue, run_doctor
from support.lab import NODES, format_partitions
from support.libvirt import GUEST_TIMEOUT_SECONDS, GUID, HOOK, HOOK_DIR, NAME, Cluster
from support.process import wait_until

GID = mads.make_gid(GUID)
# One group created by the SM, and one that is deleted when its last member leaves.
GROUPS = {sa.make_broadcast_mgid(0x10), "ff12:401b:8010::77"}
SERVICE = sa.Service(0x42, GID, 0x8010)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("libvirt")) as cluster:
        cluster.start()
        cluster.observer = cluster.lab.get_node("peer").open_peer()
        yield cluster


def query_sa_state(cluster):
    """Returns the LIDs of the guest's GID, its groups and its service records."""
    query = mads.make_path_query(mads.make_gid(NODES["peer"].guid), GID, pkey=0x8010)
    return ([path.dlid for path in mads.parse_paths(cluster.observer.query_sa(query))],
            {mgid for mgid, member in sa.query_members(cluster.observer) if member == GID},
            sa.query_services(cluster.observer))


def expect_sa_state(cluster, *expected):
    wait_until(lambda: query_sa_state(cluster) == expected, lambda: query_sa_state(cluster),
               GUEST_TIMEOUT_SECONDS)


def expect_consistent_state(cluster):
    """Checks the SA first, while no program runs in the guest."""
    guest, host = cluster.guest, cluster.guest.host
    expect_sa_state(cluster, [host.lid], GROUPS, {SERVICE})

    host.wait_for("blue", state="active", guid=GUID, attachments=1)
    groups = json.loads(host.run_cli("groups", "--json").stdout)["groups"]
    assert {group["mgid"] for group in groups} == GROUPS
    assert cluster.get_other_host().get_vf_names() == []

    guest.wait_until_active()
    output = guest.run("ibstat madtun0")
    assert f"Port GUID: {GUID}" in output and f"Base lid: {host.lid}\n" in output
    for mgid in GROUPS:
        assert guest.query_sa(sa.make_join(mgid, GID, method=mads.GET)).status == 0
    assert guest.query_sa(sa.make_service_request(*SERVICE, method=mads.GET)).status == 0


def test_guest_starts_with_guid_derived_from_uuid(cluster):
    guest = cluster.guest
    guest.start()
    for request in (sa.make_join(sa.make_broadcast_mgid(0x10), GID),
                    sa.make_service_request(*SERVICE),
                    sa.make_join("ff12:401b:8010::77", GID, create_pkey=0x8010)):
        assert guest.query_sa(request).status == 0
    expect_consistent_state(cluster)
    assert guest.host.run("ls", HOOK_DIR).stdout == "watcher.lock\n"
    assert guest.host.get_vf_status("blue")["managed_by"].startswith("libvirt:")
    assert "owner" not in {finding["check"] for finding in run_doctor(guest.host)}


def test_guest_keeps_sa_state_across_save_and_restore(cluster):
    host = cluster.guest.host
    host.run_virsh("managedsave", NAME)
    assert host.get_vf_names() == []
    expect_sa_state(cluster, [], set(), set())
    host.run_virsh("start", NAME)
    expect_consistent_state(cluster)


def test_migration_to_host_without_partition_is_refused(cluster):
    def set_members(*nodes):
        cluster.lab.set_partitions(format_partitions(p0010=dict.fromkeys(nodes, "full")))
        wait_until(lambda: ("0x8010" in other_host.get_status()["ports"][0]["pkeys"])
                   == ("hyp2" in nodes), "the new P_Key table of hyp2")
    other_host = cluster.get_other_host()
    set_members("hyp1", "peer")
    migration = cluster.guest.migrate(other_host, check=False)
    assert migration.returncode != 0
    assert "cannot migrate to hyp2: port default lacks P_Key 0x8010" in migration.stderr_text
    set_members("hyp1", "hyp2", "peer")
    expect_consistent_state(cluster)


@pytest.mark.parametrize("destination", ["hyp2", "hyp1"])
def test_guest_keeps_sa_state_across_migration(cluster, destination):
    cluster.guest.migrate(cluster.get_other_host())
    assert cluster.guest.host.name == destination
    expect_consistent_state(cluster)


def test_doctor_reports_socket_chowned_only_by_libvirt(cluster):
    host = cluster.guest.host
    host.run_cli("vf", "set", "blue", "--unset", "owner")
    # As libvirt does when a domain starts.
    host.run("chown", "libvirt-qemu", host.get_vf_status("blue")["socket"])
    assert find_issue(host, "vf blue", "owner")["result"] == "warning"
    host.stop()
    host.start().wait_for("blue", state="active", attachments=0)
    finding = find_issue(host, "vf blue", "owner")
    assert finding["result"] == "problem"
    assert finding["remedy"] == "madtun vf set blue --owner libvirt-qemu"
    host.run(*finding["remedy"].split())
    expect_consistent_state(cluster)
    assert not find_issue(host, "vf blue", "owner")


def test_suspension_survives_migration(cluster):
    source, destination = cluster.guest.host, cluster.get_other_host()
    source.run("madtun", "vf", "suspend", "blue")
    cluster.guest.migrate(destination)
    assert destination.get_vf_status("blue")["reason"] == "suspended"
    source.run("madtun", "vf", "del", "blue")
    destination.run("madtun", "vf", "resume", "blue")
    assert "suspended" not in destination.run_virsh("dumpxml", NAME).stdout_text
    destination.wait_for("blue", state="active")


def test_source_releases_guid_at_switch_to_postcopy(cluster):
    guest, source, destination = cluster.guest, cluster.guest.host, cluster.get_other_host()
    # QEMU 7.2 can use userfaultfd only as root, unless the machine's sysctl allows it.
    destination.run("sed", "-i", "-e", "s/libvirt-qemu/root/", "-e", "$a dynamic_ownership = 0",
                    "/etc/libvirt/qemu.conf")
    for host in cluster.hosts:  # The source's hook must watch the new daemon too.
        host.libvirtd.stop()
        host.start_libvirtd()
    migration = guest.start_postcopy_migration(destination)
    wait_until(lambda: source.lid not in query_sa_state(cluster)[0], "the release of the GUID")
    assert guest.is_in_postcopy() and source.get_vf_names() == []

    source.run_virsh("migrate-setspeed", NAME, "--postcopy", 10000)
    assert migration.wait(GUEST_TIMEOUT_SECONDS) == 0, migration.stderr_text
    guest.host = destination
    expect_consistent_state(cluster)


def test_vf_of_domain_stopped_during_service_downtime_is_removed(cluster):
    host = cluster.guest.host
    host.stop()
    host.run_virsh("destroy", NAME)
    assert host.start().get_vf_names() == ["blue"]
    host.run(HOOK, "--clear-orphans")  # As madtun-libvirt.service does.
    assert host.get_vf_names() == []
    expect_sa_state(cluster, [], set(), set())
