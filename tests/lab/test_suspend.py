"""madtun vf suspend and resume."""
import json
import resource

from support import mads, sa
from support.doctor import find_issue
from support.lab import NODES
from support.process import wait_until
from support.stored import read_records
from support.tenant import BLUE_PKEY, DOWN, GROUPS, VFS, Tenant


def test_suspend_blocks_traffic_and_resume_restores_state(lab, daemon):
    tenant = Tenant(lab, daemon.start_and_wait_active(VFS)).create_sa_state()
    observer, gid = lab.get_node("peer").open_peer().listen(), mads.make_gid(tenant.guids["blue"])
    blue_route = {"pkey_index": observer.get_port()["pkeys"].index(BLUE_PKEY)}
    tenant.guest.send_request(mads.make_vendor_mad(b"in flight"), NODES["peer"].lid)
    in_flight, trace = observer.recv(), daemon.start_trace("--vf", "blue")

    assert daemon.run_cli("vf", "suspend", "blue").stdout == "vf blue: suspended\n"
    assert daemon.run_cli("vf", "suspend", "blue").stdout == "nothing changed\n"
    observer.send_response(in_flight)
    trace.wait_for(direction="in", method="GetResp", reason="vf_not_active")
    observer.send(mads.make_vendor_mad(b"there?"), NODES["hyp1"].lid, **blue_route)
    trace.wait_for(direction="in", method="Get", reason="vf_not_active")
    assert tenant.guest.send_and_receive(mads.make_node_query(), NODES["sm"].lid).mad.status != 0
    trace.wait_for(direction="out", reason="vf_not_active")
    observer_gid = mads.make_gid(NODES["peer"].guid)
    assert observer.query_sa(sa.make_join("ff15:1234::9", observer_gid,
                                          create_pkey=BLUE_PKEY)).status == 0
    trace.wait_for(method="Report", reason="vf_not_active")
    assert observer.query_sa(sa.make_leave("ff15:1234::9", observer_gid)).status == 0
    assert not trace.get_records(verdict="forward") and tenant.guest.get_port()["state"] == DOWN
    assert "vf resume" in find_issue(daemon, "vf blue", "identity")["remedy"]

    def expect_suspended():
        daemon.wait_for("blue", state="down", reason="suspended", sa_confirmed=True,
                        guid=VFS["blue"]["guid"], subscriptions=1)
        wait_until(lambda: not sa.query_members(observer) and not sa.query_services(observer),
                   f"removal of all SA records of {gid}")
        groups = json.loads(daemon.run_cli("groups", "--json").stdout)["groups"]
        assert {(group["mgid"], group["state"]) for group in groups} == {
            (mgid, "suspended") for mgid in GROUPS}
        daemon.wait_for("red", state="active")
    expect_suspended()
    assert daemon.run_cli("reload").stdout == "nothing changed\n"
    wait_until(lambda: len(read_records(daemon, "request")) == 4, "the SA requests to be stored")
    daemon.kill()
    daemon.start()
    expect_suspended()
    assert "vf blue: active" not in daemon.log
    observer.close()

    assert daemon.run_cli("vf", "resume", "blue").stdout == "vf blue: resumed\n"
    tenant.expect_consistent_state()
    daemon.kill()
    daemon.start_and_wait_active(VFS)


def test_suspension_survives_guid_conflict_and_missing_store(lab, daemon):
    daemon.start({}).run_cli("vf", "add", "green")
    guid = daemon.wait_for("green", state="active")["guid"]
    daemon.run_cli("vf", "suspend", "green")
    assert "is suspended" in daemon.run_cli("ping", "green", "-c", 1).stderr
    result = daemon.run_cli("vf", "add", "thief", "--guid", guid, check=False)
    assert "duplicate of vf green's" in result.stderr and result.returncode == 1

    daemon.stop()
    store_path = daemon.directory / "state/vfs.json"
    backup_path = store_path.rename(daemon.directory / "saved")
    daemon.start().stop()
    backup_path.rename(store_path)
    daemon.start().wait_for("green", reason="suspended")


def test_suspension_works_without_disk_and_ends_on_vf_delete(lab, daemon):
    state_directory = daemon.start({}).directory / "state"
    daemon.run_cli("vf", "add", "green")
    guid = daemon.wait_for("green", state="active")["guid"]
    limits = resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (10, limits[1]))
    result = daemon.run_cli("vf", "suspend", "green", check=False)
    assert result.returncode == 1 and "is suspended, but cannot write" in result.stderr
    assert daemon.get_vf_status("green")["reason"] == "suspended"
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, limits)
    daemon.run_cli("vf", "set", "green", "--rate", "9")
    daemon.kill()
    daemon.start().wait_for("green", reason="suspended", guid=guid)

    daemon.stop()
    stored_text = (state_directory / "vfs.json").read_text()
    (state_directory / "vfs.json").write_text(stored_text.replace(',"suspended":true', ""))
    result = daemon.host.run("madtund", "--config", daemon.config, check=False)
    assert result.returncode == 1 and "the record of vf green is corrupt" in result.stderr
    (state_directory / "vfs.json").write_text(stored_text)

    assert daemon.start().run_cli("vf", "del", "green").stdout == "vf green: removed\n"
    daemon.run_cli("vf", "add", "green")
    daemon.kill()
    daemon.start().wait_for("green", state="active")
