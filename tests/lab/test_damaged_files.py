"""A running service whose files and directories are corrupted or deleted."""
import json
import os
import resource
import shutil
import stat

import pytest

from support import mads
from support.daemon import Daemon
from support.lab import NODES
from support.process import wait_until

VFS = {"blue": {"pkeys": [0x8010, 0x7fff]}}


@pytest.fixture
def running_daemon(lab, daemon):
    daemon.start_and_wait_active(VFS).run_cli("vf", "add", "green", "--rate", "7")
    return daemon


def get_store_path(daemon):
    return daemon.directory / "state/vfs.json"


def read_stored_vfs(daemon):
    return {vf["name"]: vf["settings"]
            for vf in json.loads(get_store_path(daemon).read_text())["vfs"] if "settings" in vf}


def list_running_vfs(daemon):
    return [vf["name"] for vf in daemon.get_status()["vfs"]]


def expect_failure(daemon, *args):
    result = daemon.run_cli(*args, check=False)
    assert result.returncode == 1, result.stderr
    return result.stderr


def run_second_service(daemon, runtime_dir, state_dir):
    config = daemon.directory / "second.toml"
    config.write_text(f'runtime_dir = "{runtime_dir}"\nstate_dir = "{state_dir}"\n')
    return daemon.host.run("madtund", "--config", config, check=False)


@pytest.mark.parametrize("delete", [lambda store: store.unlink(),
                                    lambda store: shutil.rmtree(store.parent)],
                         ids=["file", "directory"])
def test_deleted_store_is_recreated_with_all_vfs(running_daemon, delete):
    green = {"green": {"rate": "7"}}
    for args, expected in [(["reload"], green), (["vf", "add", "red"], {**green, "red": {}}),
                           (["vf", "set", "red", "--rate", "1"], {**green, "red": {"rate": "1"}}),
                           (["vf", "del", "red"], green)]:
        running_daemon.wait_for("green", state="active")
        with running_daemon.process.pause():
            delete(get_store_path(running_daemon))
        running_daemon.run_cli(*args)
        assert read_stored_vfs(running_daemon) == expected
        assert list_running_vfs(running_daemon) == ["blue", *expected]
    assert stat.S_IMODE(get_store_path(running_daemon).parent.stat().st_mode) == 0o700
    assert "another madtund is already running" \
        in run_second_service(running_daemon, "other", "state").stderr
    with running_daemon.process.pause():
        delete(get_store_path(running_daemon))
    running_daemon.stop()
    assert list_running_vfs(running_daemon.start()) == ["blue", "green"]


def test_unwritable_store_keeps_running_vfs_and_logs_them(running_daemon):
    state_directory = get_store_path(running_daemon).parent
    with running_daemon.process.pause():
        state_directory.rename(running_daemon.directory / "moved")
        state_directory.touch()
    assert f"cannot create the directory {state_directory}" in expect_failure(running_daemon,
                                                                              "reload")
    assert list_running_vfs(running_daemon) == ["blue", "green"]
    running_daemon.stop()
    logged_store = running_daemon.log.split("the stored VFs were: ")[1].splitlines()[0]
    state_directory.unlink()
    state_directory.mkdir()
    get_store_path(running_daemon).write_text(logged_store)
    assert list_running_vfs(running_daemon.start()) == ["blue", "green"]


def test_deleted_sockets_are_recreated_and_guests_stay_attached(running_daemon):
    running_daemon.run_cli("vf", "set", "green", "--owner", f":{os.getegid()}")
    cdi = running_daemon.runtime_dir / "cdi/madtun.json"
    running_daemon.config.write_text(f'cdi_file = "{cdi}"\n' + running_daemon.config.read_text())
    running_daemon.reload()
    spec, guest = cdi.read_text(), running_daemon.get_vf_host("blue").open_peer()
    guest.query_sa(mads.make_node_query())
    wait_until((running_daemon.runtime_dir / "vf/blue/device_name").exists, "the VF's sysfs files")

    shutil.rmtree(running_daemon.runtime_dir)
    assert "send it SIGHUP" in expect_failure(running_daemon, "status")
    running_daemon.reload()
    assert running_daemon.get_vf_status("blue")["attachments"] == 1
    assert NODES["peer"].lid in mads.parse_node_lids(guest.query_sa(mads.make_node_query()))
    assert stat.S_IMODE((running_daemon.runtime_dir / "vf/green/madtun.sock").stat().st_mode) \
        == 0o660
    assert cdi.read_text() == spec
    assert "another madtund is already running" \
        in run_second_service(running_daemon, "run", "other").stderr
    running_daemon.get_vf_host("blue").run("saquery")

    (running_daemon.runtime_dir / "vf/blue/madtun.sock").unlink()
    assert running_daemon.run_cli("reload").stdout == "nothing changed\n"
    running_daemon.get_vf_host("blue").run("saquery")


def test_directories_locked_by_another_service_are_not_modified(running_daemon):
    with Daemon(running_daemon.directory, running_daemon.host.env) as successor:
        with running_daemon.process.pause():
            running_daemon.runtime_dir.rename(running_daemon.directory / "old-run")
            get_store_path(running_daemon).parent.rename(running_daemon.directory / "old-state")
            successor.start({})
        running_daemon.reload()
        assert "not reloaded: another madtund is already running" in running_daemon.log
        running_daemon.stop()
        assert list_running_vfs(successor) == []
        assert not get_store_path(running_daemon).exists()


@pytest.mark.parametrize("damage, expected_error", [
    (lambda path: path.write_text('{"version":1,"vfs":' + "[" * 200_000 + "]" * 200_000 + "}"),
     "nesting depth exceeds the limit"),
    (os.mkfifo, "the path is a FIFO"), (os.mkdir, "the path is a directory")],
                         ids=["deep", "fifo", "directory"])
def test_corrupt_store_fails_commands_until_moved(running_daemon, damage, expected_error):
    get_store_path(running_daemon).unlink()
    damage(get_store_path(running_daemon))
    assert expected_error in expect_failure(running_daemon, "reload") \
        and expected_error in expect_failure(running_daemon, "vf", "del", "green")
    get_store_path(running_daemon).rename(running_daemon.directory / "damaged")
    assert running_daemon.run_cli("reload").stdout == "nothing changed\n"
    assert list(read_stored_vfs(running_daemon)) == ["green"]


def test_fifo_at_cdi_path_causes_only_a_warning(running_daemon):
    cdi = running_daemon.directory / "cdi.json"
    os.mkfifo(cdi)
    running_daemon.config.write_text(f'cdi_file = "{cdi}"\n' + running_daemon.config.read_text())
    assert "the path is a FIFO" in running_daemon.run_cli("reload").stderr
    assert cdi.is_fifo()


def test_control_characters_are_escaped_in_output_and_log(running_daemon):
    control_characters = "\x1b[2J\x9b\x7f\rforged\n"
    get_store_path(running_daemon).write_text(json.dumps({"version": 1, "vfs": [
        {"name": "a" + control_characters, "settings": {}},
        {"name": "b", "settings": {control_characters: "", "guid": control_characters}}]}))
    outputs = [running_daemon.run_cli(*args, check=False) for args in [
        ["reload"], ["status"], ["status", "--json"], ["vf", "list"], ["vf", "show", "b"],
        ["vf", "wait", "b", "--timeout", "0"], ["metrics"], ["doctor"],
        ["vf", "add", control_characters], ["vf", "add", "c", "--owner", control_characters],
        ["vf", "set", "b", "--unset", control_characters], ["vf", "del", control_characters]]]
    name = r"a\x1b[2J\xc2\x9b\x7f\x0dforged\x0a"
    assert name in running_daemon.run_cli("vf", "list").stdout
    assert running_daemon.run_cli("vf", "del", name).stdout == f"stored vf {name}: removed\n"
    running_daemon.stop()
    for text in [running_daemon.log, *(result.stdout + result.stderr for result in outputs)]:
        assert not set(text) & set("\x1b\x9b\x7f\r") and "\nforged" not in text, text


def test_reload_over_descriptor_limit_removes_no_vf(running_daemon):
    running_daemon.configure({f"new{index}": {} for index in range(100)})
    limits = resource.prlimit(running_daemon.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(running_daemon.process.pid, resource.RLIMIT_NOFILE, (100, limits[1]))
    assert "cannot create 100 more sockets" in expect_failure(running_daemon, "reload")
    assert running_daemon.get_vf_status("blue")["state"] == "active"
