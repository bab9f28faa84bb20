"""A VF keeps its GUID, port and suspension, and no other VF gets them."""
import json
import shutil
import time
import tomllib

import pytest

from support import release, stored
from support.daemon import format_toml
from support.echo import EchoDaemon
from support.process import ROOT, wait_until

BLUE, RED = {"pkeys": [0x8010]}, {"pkeys": [0x8020]}
FIRST_PORT = {"device": "ibsim0", "number": 1}


def get_store_path(daemon):
    return daemon.directory / "state/vfs.json"


def read_records(daemon):
    return {vf["name"]: vf for vf in json.loads(get_store_path(daemon).read_text())["vfs"]}


def add_vf(daemon, name, *options):
    """Returns the GUID."""
    daemon.run_cli("vf", "add", name, "--pkeys", "0x8010", *options)
    return daemon.wait_for(name, state="active")["guid"]


def get_identities(daemon):
    return {vf["name"]: (vf["guid"], vf["reason"] == "suspended")
            for vf in daemon.get_status()["vfs"]}


def apply_toml(daemon, text, *options, check=True):
    (daemon.directory / "vfs.toml").write_text(text)
    return daemon.run_cli("vf", "apply", "vfs.toml", *options, check=check)


def expect_failure(daemon, *args):
    result = daemon.run_cli(*args, check=False)
    assert result.returncode == 1, result.stdout
    return result.stderr


@pytest.mark.parametrize("name", ["489b7a1", "7a8230f"])
def test_migration_stores_guids_suspensions_and_default_pkeys(lab, daemon, name):
    record = ROOT / "tests/golden" / name
    release.restore_state(daemon, record).start().kill()
    records = read_records(daemon)
    for vf in release.load_json(record / "vfs.json")["vfs"]:
        default = {} if "gids" in vf["settings"] else {"pkeys": "0x7fff"}
        assert records[vf["name"]]["settings"] == default | vf["settings"]

    # vfs.json alone now has every identity.
    for path in set(get_store_path(daemon).parent.iterdir()) - {get_store_path(daemon)}:
        path.unlink()
    daemon.start()
    for vf_name, vf in release.load_json(record / "vf-show.json").items():
        if vf["state"] == "active" or vf["reason"] == "suspended":
            daemon.wait_for(vf_name, guid=vf["guid"], reason=vf["reason"])
            assert read_records(daemon)[vf_name]["instance"] == records[vf_name]["instance"]


def test_file_without_pkeys_keeps_default_partition_only_for_migrated_vf(lab, daemon):
    get_store_path(daemon).parent.mkdir()
    get_store_path(daemon).write_text('{"version":1,"vfs":[{"name":"old","settings":{}}]}')
    guid = daemon.start({}).wait_for("old", state="active")["guid"]
    assert apply_toml(daemon, f'[vf.old]\nguid = "{guid}"\n').stdout == "nothing changed\n"
    assert read_records(daemon)["old"]["settings"] == {"pkeys": "0x7fff"}
    daemon.run_cli("vf", "set", "old", "--pkeys", "0x7fff")
    apply_toml(daemon, "[vf.old]\n")
    assert read_records(daemon)["old"]["settings"] == {}


def test_instance_changes_only_with_owner_or_deletion(lab, daemon):
    guid = add_vf(daemon.start({}), "green")
    instances = [read_records(daemon)["green"]["instance"]]
    daemon.run_cli("vf", "set", "green", "--rate", 9, "--managed-by", "slurm")
    daemon.kill()
    assert read_records(daemon.start())["green"]["instance"] == instances[0]
    daemon.run_cli("vf", "set", "green", "--owner", f":{daemon.directory.stat().st_gid}")
    instances.append(read_records(daemon)["green"]["instance"])
    daemon.run_cli("vf", "suspend", "green")
    daemon.run_cli("vf", "del", "green")
    assert add_vf(daemon, "green") != guid
    assert len({0, *instances, read_records(daemon)["green"]["instance"]}) == 4


def test_managed_vf_is_not_exported_pruned_or_overwritten(lab, daemon):
    guid = add_vf(daemon.start({}), "job", "--managed-by", "slurm")
    daemon.run_cli("vf", "suspend", "job")
    assert daemon.run_cli("vf", "export").stdout == "[vf]\n"
    assert apply_toml(daemon, "[vf]", "--prune").stdout == "nothing changed\n"
    for text in (format_toml({"vf": {"job": RED}}), "[vf]\n[identity.job]\nsuspended = false"):
        assert "is managed by slurm" in apply_toml(daemon, text, check=False).stderr
    apply_toml(daemon, format_toml({"vf": {"job": {**BLUE, "managed_by": "slurm", "rate": 9}}}))
    assert get_identities(daemon) == {"job": (guid, True)}


def test_del_of_several_vfs_is_atomic_and_can_ignore_missing_names(lab, daemon):
    add_vf(daemon.start({}), "a")
    add_vf(daemon, "b")
    assert 'no VF is named "c"' in expect_failure(daemon, "vf", "del", "a", "c")
    assert daemon.run_cli("vf", "del", "--if-exists", "a", "b", "c").stdout \
        == "vf a: removed\nvf b: removed\n"


@pytest.mark.parametrize("mode", ["auto", "sm"])
def test_assigned_guid_is_refused_to_another_vf(lab, daemon, mode):
    guid = add_vf(daemon.start({}), "green", "--guid", mode)
    add_vf(daemon, "other")
    daemon.configure({"other2": {**BLUE, "guid": guid}})
    for args in (["vf", "add", "new", "--guid", guid], ["vf", "set", "other", "--guid", guid],
                 ["reload"]):
        assert "duplicate of vf green's" in expect_failure(daemon, *args)
    daemon.wait_for("green", state="active", guid=guid)


def test_sm_guid_of_deleted_vf_is_not_reused(lab, daemon):
    guids = []
    daemon.start({})
    for _ in range(3):
        guids.append(add_vf(daemon, "tenant", "--guid", "sm"))
        daemon.run_cli("vf", "del", "tenant")
        daemon.stop()
        daemon.start()
    assert len(set(guids)) == 3 and guids[0].startswith("0x001405")


def test_restore_then_unchanged_file_changes_no_identity(lab, daemon):
    desired = format_toml({"vf": {"auto": BLUE, "sm": {**RED, "guid": "sm"}}})
    daemon.start_and_wait_active({"file": BLUE, "file-sm": {**RED, "guid": "sm"}})
    apply_toml(daemon, desired)
    daemon.run_cli("vf", "wait", "auto", "sm")
    for name in ("auto", "file"):
        daemon.run_cli("vf", "suspend", name)
    expected, backup = get_identities(daemon), daemon.run_cli("vf", "export").stdout
    assert apply_toml(daemon, backup, "--prune").stdout == "nothing changed\n"

    daemon.stop()
    shutil.rmtree(daemon.directory / "state")
    assert "identity file: changed guid" in apply_toml(daemon.start(), backup).stdout
    assert get_identities(daemon) == expected
    apply_toml(daemon, desired, "--prune")
    daemon.kill()
    daemon.start().run_cli("vf", "wait", "sm", "file-sm")
    assert get_identities(daemon) == expected


def test_export_with_set_aside_vf_restores_its_guid(lab, daemon):
    guid = add_vf(daemon.start({}, {"ib": FIRST_PORT}), "green", "--port", "ib")
    daemon.reload({}, {"renamed": FIRST_PORT})
    backup = daemon.run_cli("vf", "export").stdout
    daemon.stop()
    shutil.rmtree(daemon.directory / "state")
    assert "set aside" in apply_toml(daemon.start(), backup).stderr
    daemon.reload({}, {"ib": FIRST_PORT})
    daemon.wait_for("green", state="active", guid=guid)


def test_export_of_4096_vfs_with_128_pkeys_can_be_applied(tmp_path):
    pkeys = ",".join(f"{0x8001 + index:#x}" for index in range(128))
    vfs = {f"vf{number}": {"guid": "shared", "pkeys": pkeys} for number in range(4096)}
    with EchoDaemon(tmp_path) as daemon:
        apply_toml(daemon.start({}), format_toml({"vf": vfs}))
        backup = daemon.run_cli("vf", "export").stdout
        assert tomllib.loads(backup)["vf"] == vfs
        assert apply_toml(daemon, backup, "--dry-run", "--prune").stdout == "nothing changed\n"


def test_reload_refuses_empty_file_and_dry_run_changes_nothing(lab, daemon):
    expected = get_identities(daemon.start_and_wait_active({"blue": BLUE}))
    daemon.config.write_text("# Truncated.\n")
    assert "the file is empty" in expect_failure(daemon, "reload")
    daemon.configure({"red": RED})
    output = daemon.run_cli("reload", "--dry-run").stdout
    assert all(text in output for text in ("vf blue: removed", "vf red: added", "dry run"))
    assert get_identities(daemon) == expected and list(read_records(daemon)) == ["blue"]


@pytest.mark.parametrize("mode", ["auto", "sm"])
def test_returning_vf_regains_guid_only_with_same_owner_and_pkeys(lab, daemon, mode):
    blue = {**BLUE, "guid": mode}
    guid = daemon.start_and_wait_active({"blue": blue}).get_vf_status("blue")["guid"]
    daemon.run_cli("vf", "suspend", "blue")
    for other in (RED, {"owner": f":{daemon.directory.stat().st_gid}"}):
        daemon.reload({})
        assert "madtun vf del blue" in expect_failure(daemon, "vf", "add", "x", "--guid", guid)
        daemon.reload({"blue": blue | other})
        assert daemon.wait_for("blue", state="active")["guid"] != guid
    daemon.reload({})
    daemon.kill()
    daemon.start({"blue": blue}).wait_for("blue", guid=guid, reason="suspended")

    daemon.reload({})
    assert daemon.run_cli("vf", "del", "blue").stdout == "identity blue: removed\n"
    assert add_vf(daemon, "x", "--guid", guid) == guid


@pytest.mark.parametrize("days, is_retained", [(6, True), (8, False)])
def test_identity_of_absent_vf_expires_after_a_week(lab, daemon, days, is_retained):
    guid = daemon.start_and_wait_active({"blue": BLUE}).get_vf_status("blue")["guid"]
    daemon.reload({})
    daemon.stop()
    record = read_records(daemon)["blue"] | {"absent_since": int(time.time()) - days * 86400}
    del record["checksum"]
    get_store_path(daemon).write_text(json.dumps({"version": 2, "vfs": [record]}))
    daemon.start_and_wait_active({"blue": BLUE})
    assert (daemon.get_vf_status("blue")["guid"] == guid) == is_retained


def test_stored_vf_stays_on_its_port_and_keeps_guid_when_moved(tmp_path):
    with EchoDaemon(tmp_path) as daemon:
        guid = add_vf(daemon.start({}), "green")
        device, number = read_records(daemon)["green"]["device"].split("/")
        ports = {"second": {"device": "b"}, "first": {"device": device, "number": int(number)}}
        daemon.reload({}, ports)
        daemon.wait_for("green", state="active", port="first", guid=guid)
        daemon.stop()
        daemon.start({}, {"second": ports["second"]})
        daemon.wait_for("green", state="active", port="second", guid=guid)


def test_deleted_or_damaged_store_and_kill_lose_no_vf(lab, daemon):
    add_vf(daemon.start_and_wait_active({"blue": BLUE}), "green")
    daemon.run_cli("vf", "suspend", "green")
    expected, path = get_identities(daemon), get_store_path(daemon)
    path.unlink()
    daemon.kill()
    assert get_identities(daemon.start()) == expected
    daemon.kill()

    path.write_text(path.read_text().replace("0x8010", "0x8011"))
    result = daemon.host.run("madtund", "--config", daemon.config, check=False)
    assert result.returncode == 1 and "the record of vf green is corrupt" in result.stderr
    path.unlink()
    assert get_identities(daemon.start()) == expected


def test_sm_guid_reserved_for_absent_vf_is_replaced(lab, daemon):
    """The router has no record of the GUID, and the restarted SM assigns it again."""
    blue = {"blue": {**BLUE, "guid": "sm"}}
    guid = daemon.start_and_wait_active(blue).get_vf_status("blue")["guid"]
    daemon.reload({})
    daemon.stop()
    stored.get_state_path(daemon).unlink()
    lab.restart_sm()
    add_vf(daemon.start(), "green", "--guid", "sm")
    wait_until(lambda: daemon.get_vf_status("green")["guid"] != guid, "the GUID to be replaced")
    daemon.reload(blue)
    daemon.wait_for("blue", state="active", guid=guid)


def test_sm_guid_reaches_the_record_without_another_change(lab, daemon):
    guid = add_vf(daemon.start({}), "green", "--guid", "sm")
    wait_until(lambda: read_records(daemon)["green"].get("guid") == guid, "the GUID to be stored")
    daemon.kill()
    stored.get_state_path(daemon).unlink()
    daemon.start().wait_for("green", state="active", guid=guid)


def test_add_and_apply_warn_of_missing_partition_and_slot(lab, daemon):
    add_vf(daemon.start({}), "first")
    assert daemon.run_cli("vf", "add", "good", "--pkeys", "0x8010").stderr == ""
    assert "lacks the membership 0x8030" \
        in daemon.run_cli("vf", "add", "green", "--pkeys", "0x8010,0x8030").stderr
    vfs = {f"vf{number:02}": BLUE for number in range(32)}
    warnings = json.loads(apply_toml(daemon, format_toml({"vf": vfs}), "--json").stdout)["warnings"]
    assert warnings and all("no free GUID slot" in warning for warning in warnings)
    assert all(text in warnings[0] for text in ('"shared", with addresses', "no multicast"))
    expected = {warning.split()[1].rstrip(":") for warning in warnings}
    wait_until(lambda: expected == {vf["name"] for vf in daemon.get_status()["vfs"]
                                    if vf["reason"] == "guid_table_full"}, daemon.get_status)


def test_add_warns_of_vf_without_pkeys(lab, daemon):
    assert "has no pkeys" in daemon.start({}).run_cli("vf", "add", "none").stderr


@pytest.mark.parametrize("guid", ["auto", "sm"])
def test_duplicate_guid_is_not_kept_when_vf_changes_to_assigned(lab, daemon, make_daemon, guid):
    duplicate = add_vf(make_daemon("hyp2").start({}), "first")
    daemon.start({}).run_cli("vf", "add", "blue", "--pkeys", "0x8010", "--guid", duplicate)
    daemon.wait_for("blue", reason="duplicate_guid")
    daemon.run_cli("vf", "set", "blue", "--guid", guid)
    assert daemon.wait_for("blue", state="active")["guid"] != duplicate


def test_restored_guid_of_absent_vf_goes_only_to_same_tenant(lab, daemon):
    guid = daemon.start_and_wait_active({"blue": BLUE, "red": RED}).get_vf_status("blue")["guid"]
    daemon.reload({"red": RED})
    backup = daemon.run_cli("vf", "export").stdout
    daemon.stop()
    shutil.rmtree(daemon.directory / "state")
    apply_toml(daemon.start(), backup)
    daemon.reload({"blue": RED, "red": RED})
    assert daemon.wait_for("blue", state="active")["guid"] != guid
    daemon.reload({"red": RED})
    daemon.reload({"blue": BLUE, "red": RED})
    daemon.wait_for("blue", state="active", guid=guid)


def test_service_starts_if_renamed_vf_names_its_old_guid(lab, daemon):
    guid = daemon.start_and_wait_active({"blue": BLUE}).get_vf_status("blue")["guid"]
    daemon.stop()
    daemon.start({"green": {**BLUE, "guid": guid}}).wait_for("green", state="active", guid=guid)


def test_suspension_continues_when_file_vf_replaces_stored_vf(lab, daemon):
    add_vf(daemon.start({}), "blue")
    daemon.run_cli("vf", "suspend", "blue")
    daemon.reload({"blue": RED})
    assert [vf["reason"] for vf in daemon.get_status()["vfs"] if vf["origin"] == "file"] == [
        "suspended"]
