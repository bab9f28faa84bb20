"""state.db: its migration from state.json, and the handling of file and disk errors."""
import json
import os
import shutil
import sqlite3
import stat
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from support import mads, stored
from support.churn import Churn, get_bytes_written
from support.doctor import find_issue
from support.echo import EchoDaemon
from support.host import Host
from support.lab import NODES
from support.metrics import Metrics
from support.process import ROOT, get_base_environment, wait_until
from support.stored import get_state_path
from support.tenant import VFS, Tenant

RELEASED_JSON = ROOT / "tests/golden/7a8230f/state.json"
RELEASED_DATABASE = ROOT / "tests/golden/489b7a1/state.db"
OLD_GUID = "0x0014050000000777"


def get_json_path(daemon):
    return get_state_path(daemon).with_name("state.json")


def write_json(daemon, **guids):
    get_json_path(daemon).parent.mkdir(exist_ok=True)
    aliases = [{"vf": vf, "guid": guid, "assigned": True} for vf, guid in guids.items()]
    get_json_path(daemon).write_text(
        json.dumps({"version": 1, "ports": {"ibsim0/1": {"aliases": aliases}}}))


def wait_for_migration(daemon):
    daemon.process.wait_for(lambda: "renamed state.json to" in daemon.log, "state.json is renamed")


def get_vfs_by_guid(daemon):
    return {vf["guid"]: vf["name"] for vf in daemon.get_status()["vfs"]}


def query_sa_aliases(observer):
    return {f"{guid:#018x}" for guid in mads.parse_aliases(
        observer.query_sa(mads.make_guid_query(NODES["hyp1"].lid)))}


def read_directory(directory):
    return {path.name: path.is_file() and path.read_bytes() for path in directory.iterdir()}


def get_startup_error(daemon):
    """Asserts that startup fails and changes no file, and returns the one-line error."""
    before = read_directory(get_state_path(daemon).parent)
    result = daemon.host.run("madtund", "--config", daemon.config, check=False)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and read_directory(get_state_path(daemon).parent) == before
    return line


def test_released_state_json_is_fully_migrated_and_renamed(tmp_path):
    """The file's port is not opened, so no router filters its records."""
    with EchoDaemon(tmp_path) as daemon:
        get_json_path(daemon).parent.mkdir()
        shutil.copy(RELEASED_JSON, get_json_path(daemon))
        wait_for_migration(daemon.start({}))
        assert stat.S_IMODE(get_state_path(daemon).stat().st_mode) == 0o600
        assert not any(path.stat().st_mode & 0o077 for path in tmp_path.glob("state/state.db*"))
        daemon.kill()
        port = json.loads(RELEASED_JSON.read_text())["ports"]["ibsim0/1"]
        # state.json lacks a connection's process, QP number, port and addresses, so those are zero.
        for kind, padding in ("request", b""), ("connection", bytes(8 + 4 + 2 + 2 * 16)):
            assert stored.read_records(daemon, kind) == [
                (row["vf"], bytes.fromhex(row["bytes"]) + padding)
                for row in port[kind + "s"]] != []
        assert stored.read_records(daemon, "alias") == [
            (row["vf"], bytes.fromhex(row["guid"][2:]) + bytes([row["assigned"], 0]))
            for row in port["aliases"]]
        assert not get_json_path(daemon).exists()
        backup_path = get_json_path(daemon).with_suffix(".json.migrated")
        assert backup_path.read_text() == RELEASED_JSON.read_text()


def test_auto_vf_keeps_its_sm_assigned_guid_after_migration(lab, daemon):
    write_json(daemon, red=OLD_GUID)
    observer = lab.get_node("peer").open_peer()
    for _ in range(2):
        assert daemon.start_and_wait_active(VFS).get_vf_status("red")["guid"] == OLD_GUID
        assert query_sa_aliases(observer) == set(get_vfs_by_guid(daemon))
        wait_until(lambda: not get_json_path(daemon).exists(), "state.json is renamed")
        daemon.kill()


@pytest.mark.parametrize("leftover", ["temporary_file", "database"])
def test_interrupted_migration_completes_at_next_start(lab, daemon, leftover):
    write_json(daemon, red=OLD_GUID)
    wait_for_migration(daemon.start_and_wait_active(VFS))
    daemon.stop()
    get_json_path(daemon).with_suffix(".json.migrated").rename(get_json_path(daemon))
    if leftover == "temporary_file":
        os.truncate(get_state_path(daemon).rename(get_state_path(daemon).with_suffix(".db.new")),
                    700)
    wait_for_migration(daemon.start_and_wait_active(VFS))
    assert stored.read_aliases(daemon) == get_vfs_by_guid(daemon)
    assert get_vfs_by_guid(daemon)[OLD_GUID] == "red"


@pytest.mark.parametrize("is_corrupt", [False, True])
def test_state_json_beside_state_db_is_ignored_and_renamed(lab, daemon, is_corrupt):
    daemon.start_and_wait_active(VFS)
    expected = get_vfs_by_guid(daemon)
    daemon.kill()
    write_json(daemon, red=OLD_GUID)
    if is_corrupt:
        os.truncate(get_json_path(daemon), 10)
    wait_for_migration(daemon.start_and_wait_active(VFS))
    assert "state.json is ignored" in daemon.log and not get_json_path(daemon).exists()
    assert stored.read_aliases(daemon) == get_vfs_by_guid(daemon) == expected


def test_invalid_state_json_fails_startup_and_is_unchanged(daemon):
    daemon.configure(VFS)
    get_json_path(daemon).parent.mkdir()
    valid = RELEASED_JSON.read_text()
    for text, error_text in (
            (valid[:len(valid) // 2], "truncated or corrupt"), ("", "truncated or corrupt"),
            (valid.replace("0x0002", "0xnope"), "0xnope"),
            (valid.replace("0x0002", r"\u001b[2J\n"), r"\x1b[2J\x0a"),
            ("[" * 1_000_000, "nesting depth exceeds the limit"),
            (json.dumps({**json.loads(valid), "version": 99}), "version 99")):
        get_json_path(daemon).write_text(text)
        line = get_startup_error(daemon)
        assert "state.json" in line and error_text in line


def test_invalid_database_fails_startup_and_is_unchanged(lab, daemon):
    daemon.start_and_wait_active(VFS).stop()
    path = get_state_path(daemon)
    valid = path.read_bytes()
    with closing(sqlite3.connect(path)) as database:
        row_error = "row %d is corrupt" % database.execute(
            "SELECT min(rowid) FROM records").fetchone()

    def modify_database(script):
        path.write_bytes(valid)
        with closing(sqlite3.connect(path)) as database:
            database.executescript("PRAGMA synchronous = OFF;" + script)
        return path.read_bytes()
    torn = "truncated or corrupt"
    for content, error_text in [
            (b"", torn), (valid[:50], torn), (valid[:len(valid) // 2], torn),
            (valid[:-1], torn), (b"{}" * 4096, torn),
            (valid[:1024] + b"\xff" * (len(valid) - 1024), torn),
            (modify_database("DROP TABLE records"), torn),
            (modify_database("PRAGMA user_version = 99"), "version 99"),
            (modify_database("PRAGMA application_id = 0"), "application_id is not madtun's"),
            (modify_database("UPDATE records SET bytes = x'00'"), row_error),
            (modify_database("UPDATE records SET vf = 'blue' WHERE vf = 'red'"), "is corrupt"),
            (modify_database("UPDATE records SET port = 'ibsim0/2'"), row_error),
            (modify_database("DELETE FROM records WHERE vf = 'red'"), "do not match their digest"),
            (modify_database("UPDATE records SET port = char(27)"), row_error)]:
        path.write_bytes(content)
        line = get_startup_error(daemon)
        assert str(path) in line and error_text in line


def flip_bit(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def write_version_1_with_wal(daemon):
    """Writes the files of a killed release, whose last GUID is only in the WAL."""
    path, original = get_state_path(daemon), daemon.directory / "original.db"
    path.parent.mkdir()
    shutil.copy(RELEASED_DATABASE, original)
    with closing(sqlite3.connect(original)) as database:
        database.executescript("INSERT INTO records VALUES"
                               f" (99, 'ibsim0/1', 'alias', 'last', x'{OLD_GUID[2:]}0200')")
        shutil.copy(original, path)
        shutil.copy(original.with_suffix(".db-wal"), path.with_suffix(".db-wal"))


def test_version_1_is_migrated_with_all_rows_and_its_wal(tmp_path):
    """The file's port is not opened, so no router filters its records."""
    def read_all_records():
        return [stored.read_records(daemon, kind)
                for kind in ("alias", "request", "connection", "port")]
    with EchoDaemon(tmp_path) as daemon:
        write_version_1_with_wal(daemon)
        expected = read_all_records()
        assert all(expected) and stored.read_aliases(daemon)[OLD_GUID] == "last"
        daemon.start({}).process.wait_for(lambda: "migrated to version 2" in daemon.log,
                                          "the migration")
        assert "overwritten" not in daemon.log
        daemon.kill()
        daemon.start().stop()
        assert "was migrated" not in daemon.log and read_all_records() == expected
        path = get_state_path(daemon)
        flip_bit(path, path.read_bytes().index(bytes.fromhex(OLD_GUID[2:])) + 7)
        assert "row 99 is corrupt" in daemon.host.run(daemon.program, "--config", daemon.config,
                                                      check=False).stderr


def test_damaged_wal_of_version_1_fails_startup(daemon):
    daemon.configure(VFS)
    write_version_1_with_wal(daemon)
    path = get_state_path(daemon).with_suffix(".db-wal")
    flip_bit(path, -1)
    assert f"cannot use {path}: the file is truncated or corrupt" in get_startup_error(daemon)


def test_damaged_wal_is_logged_and_changes_no_guid(lab, daemon):
    daemon.start_and_wait_active({"blue": VFS["blue"]}).reload(VFS)
    daemon.wait_for("red", state="active")
    Tenant(lab, daemon).create_sa_state()
    wait_until(lambda: len(stored.read_records(daemon, "request")) == 4, "4 requests are stored")
    expected = get_vfs_by_guid(daemon)
    daemon.kill()
    flip_bit(get_state_path(daemon).with_suffix(".db-wal"), 100)
    assert stored.read_aliases(daemon) == expected
    assert get_vfs_by_guid(daemon.start_and_wait_active(VFS)) == expected
    assert "state.db-wal is damaged" in daemon.log


@pytest.mark.parametrize("name", ["state.db", "state.db-wal", "state.db-journal", "state.json"])
def test_non_regular_state_file_fails_startup(daemon, name):
    daemon.configure(VFS)
    path = get_state_path(daemon).with_name(name)
    path.parent.mkdir()
    os.mkfifo(path)
    assert f"{path}: the path is a FIFO" in get_startup_error(daemon)
    path.unlink()
    path.mkdir()
    assert f"{path}: the path is a directory" in get_startup_error(daemon)


def test_wal_of_a_moved_database_is_not_replayed(lab, daemon):
    before = Tenant(lab, daemon.start_and_wait_active(VFS)).create_sa_state().guids["red"]
    wait_until(lambda: len(stored.read_records(daemon, "request")) == 4, "4 requests are stored")
    daemon.kill()
    get_state_path(daemon).rename(daemon.directory / "moved")
    lab.restart_sm()  # Otherwise the service would recover blue's records from the SA.
    assert int(daemon.start_and_wait_active(VFS).get_vf_status("red")["guid"], 16) == before
    assert stored.read_aliases(daemon) == get_vfs_by_guid(daemon)
    assert stored.read_records(daemon, "request") == []


DAMAGE = {"deleted": Path.unlink,
          "overwritten": lambda path: path.write_text("invalid data"),
          "log deleted": lambda path: path.with_suffix(".db-wal").unlink(),
          "log emptied": lambda path: path.with_suffix(".db-wal").write_text(""),
          "directory deleted": lambda path: shutil.rmtree(path.parent)}


@pytest.mark.parametrize("damage", DAMAGE)
def test_deleted_or_overwritten_state_is_recreated(lab, daemon, damage):
    tenant = Tenant(lab, daemon.start_and_wait_active(VFS)).create_sa_state()
    daemon.run_cli("vf", "add", "green", "--guid", "shared")
    wait_until(lambda: len(stored.read_records(daemon, "request")) == 4, "4 requests are stored")
    expected = [stored.read_records(daemon, kind) for kind in ("alias", "request")]
    with daemon.process.pause():
        DAMAGE[damage](get_state_path(daemon))
    daemon.process.wait_for(lambda: "state.db was deleted or overwritten" in daemon.log,
                            "the damage is logged")
    wait_until(get_state_path(daemon).with_name("vfs.json").exists, "vfs.json exists")
    daemon.kill()
    assert [stored.read_records(daemon, kind) for kind in ("alias", "request")] == expected

    daemon.start().run_cli("vf", "del", "green")
    wait_until(get_state_path(daemon).with_suffix(".db-wal").exists, "state.db-wal exists")
    with daemon.process.pause():
        DAMAGE[damage](get_state_path(daemon))
    daemon.stop()
    lab.restart_sm()
    daemon.start()
    tenant.expect_consistent_state()


def assert_only_new_guid_waits(lab, daemon, error_text):
    """Adds VFs to a service whose writes fail. `error_text` is expected in the log."""
    daemon.reload({**VFS, "new": {"guid": "auto"}, "own": {"guid": "0x0002c903aa000009"}})
    daemon.process.wait_for(lambda: "will retry" in daemon.log, "the write error is logged")
    assert error_text in daemon.log and "stays pending" in daemon.log
    assert error_text in find_issue(daemon, "host", "storage")["detail"]
    assert Metrics(daemon)("state_files_failing") >= 1
    daemon.wait_for("own", state="active")
    tenant = Tenant(lab, daemon).create_sa_state()
    new = daemon.get_vf_status("new")
    assert new["state"] == "pending"
    assert new["guid"] not in query_sa_aliases(lab.get_node("peer").open_peer())
    return tenant


def assert_all_records_stored(daemon, state_owner):
    daemon.wait_for("new", state="active")
    assert stored.read_aliases(state_owner) == get_vfs_by_guid(daemon)
    wait_until(lambda: len(stored.read_records(state_owner, "request")) == 4,
               "4 requests are stored")
    assert daemon.log.count("will retry") == 1
    wait_until(lambda: not find_issue(daemon, "host", "storage"), "doctor to find no write error")
    assert Metrics(daemon)("state_files_failing") == 0


@pytest.mark.parametrize("create_path, error_text",
                         [(os.mkfifo, "a FIFO"), (os.mkdir, "a directory")])
def test_non_regular_file_at_state_db_path_is_kept(lab, daemon, create_path, error_text):
    with daemon.start_and_wait_active(VFS).process.pause():
        get_state_path(daemon).unlink()
        create_path(get_state_path(daemon))
    assert_only_new_guid_waits(lab, daemon, "state.db: the path is " + error_text)
    get_state_path(daemon).rename(daemon.directory / "moved")
    assert_all_records_stored(daemon, daemon)


@pytest.fixture
def small_disk(daemon):
    """Gives the service a state directory of 256 KiB, in a mount namespace of its own."""
    state = get_state_path(daemon).parent
    state.mkdir()
    host = Host(daemon.directory, get_base_environment(), daemon)
    mount = ("unshare", "--map-root-user", "--mount", "sh", "-c",
             'mount -t tmpfs -o size=256k none "$0" && echo mounted && exec "$@"', state)
    if (result := host.run(*mount, "true", check=False)).returncode != 0:
        pytest.skip("cannot mount a file system: " + result.stderr)
    sleeper = host.spawn(*mount, "sleep", "infinity")
    sleeper.wait_for(lambda: "mounted" in sleeper.stdout_text, "the tmpfs is mounted")
    host.prefix = daemon.host.prefix = ("nsenter", "--target", str(sleeper.pid), "--user",
                                        "--mount", "--preserve-credentials")
    return SimpleNamespace(
        directory=Path(f"/proc/{sleeper.pid}/root{daemon.directory}"),
        remount=lambda mode: host.run("mount", "-o", f"remount,bind,{mode}", state))


def fill_disk(disk):
    filler = disk.directory / "state/filler"
    with suppress(OSError):
        filler.write_bytes(bytes(1 << 20))
    assert shutil.disk_usage(filler).free == 0
    return filler


def test_full_disk_loses_no_record(lab, daemon, small_disk):
    # A clean stop deletes the WAL, with its allocated space.
    daemon.start_and_wait_active(VFS).stop()
    filler = fill_disk(small_disk)
    daemon.start_and_wait_active(VFS)
    assert_only_new_guid_waits(lab, daemon, "disk is full")
    filler.unlink()
    assert_all_records_stored(daemon, small_disk)


def test_a_full_disk_only_delays_the_migration(lab, daemon, small_disk):
    write_json(small_disk, red=OLD_GUID)
    filler = fill_disk(small_disk)
    assert daemon.start_and_wait_active(VFS).get_vf_status("red")["guid"] == OLD_GUID
    assert_only_new_guid_waits(lab, daemon, "No space left on device")
    assert get_json_path(small_disk).exists()
    filler.unlink()
    assert_all_records_stored(daemon, small_disk)
    assert not get_json_path(small_disk).exists()


@pytest.mark.parametrize("stop_method", ["stop", "kill"])
def test_a_read_only_directory_is_still_read(lab, daemon, small_disk, stop_method):
    daemon.start_and_wait_active({"blue": VFS["blue"]})
    wait_until(lambda: stored.read_aliases(small_disk), "state.db exists, before red is added")
    daemon.reload(VFS)
    red = daemon.wait_for("red", state="active")["guid"]
    getattr(daemon, stop_method)()
    small_disk.remount("ro")
    assert daemon.start_and_wait_active(VFS).get_vf_status("red")["guid"] == red
    assert_only_new_guid_waits(lab, daemon, "cannot write " + str(get_state_path(daemon)))
    small_disk.remount("rw")
    assert_all_records_stored(daemon, small_disk)


def test_bytes_written_per_change_stay_bounded_with_8000_connections(tmp_path):
    """Each change is its own transaction. 2 MB/s at 50 changes per second allows 40 kB each."""
    with EchoDaemon(tmp_path) as daemon:
        churn = Churn(daemon, connection_count=8000)
        costs = []
        for number in range(21):
            before = get_bytes_written(daemon)
            churn.connect(number)
            wait_until(lambda: number in churn.get_stored_indices(), "the connection is stored")
            churn.disconnect(number)
            wait_until(lambda: not churn.get_stored_indices(), "the connection is erased")
            costs.append(get_bytes_written(daemon) - before)
        # A checkpoint copies each WAL page to state.db at most once, hence the factor of 2. One
        # iteration may include the checkpoint of the 8,000, so the highest cost is excluded.
        assert 0 < 2 * sum(sorted(costs)[:-1]) / 20 < 40_000
        daemon.kill()
        assert daemon.start().get_vf_status("holder")["connections"] == 8000
