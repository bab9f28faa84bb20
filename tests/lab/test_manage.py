"""madtun vf and madtun reload: live changes, stored VFs, and socket ownership."""
import fcntl
import grp
import json
import os
import pwd
import re
import resource
import signal
import socket
import stat
import tomllib
from pathlib import Path

import pytest

from support import mads
from support.lab import NODES
from support.process import TIMEOUT_SECONDS, wait_until

BLUE_GUID, GREEN_GUID = "0x0002c903aa000001", "0x0002c903aa000003"
VFS = {"blue": {"guid": BLUE_GUID, "pkeys": [0x8010, 0x7fff], "classes": ["0x32"]}}
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="chown to another user requires root")


@pytest.fixture
def running_daemon(lab, daemon):
    return daemon.start_and_wait_active(VFS)


def run_json(daemon, *args):
    return json.loads(daemon.run_cli(*args, "--json").stdout)


def expect_failure(daemon, *args, status=1):
    result = daemon.run_cli(*args, check=False)
    assert (result.returncode, result.stdout) == (status, ""), result.stderr
    [line] = result.stderr.splitlines()
    return line


def list_vfs(daemon):
    return [(vf["name"], vf["origin"]) for vf in run_json(daemon, "vf", "list")["vfs"]]


def get_store_path(daemon):
    return daemon.directory / "state/vfs.json"


def get_ownership(path):
    status = os.stat(path)
    return status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)


def test_vf_add_set_and_del_do_not_affect_other_vf(lab, running_daemon):
    guest, remote = running_daemon.get_vf_host("blue").open_peer(), \
        lab.get_node("peer").open_peer().listen()
    guest.listen().send_request(mads.make_vendor_mad(b"in flight"), NODES["peer"].lid,
                                timeout_ms=20000)
    request = remote.recv()

    added = running_daemon.run_cli("vf", "add", "green", "--guid", "0002:C903:AA00:0003", "--pkeys",
                                   "0x8020")
    assert added.stdout == "vf green: added\n"
    running_daemon.run_cli("vf", "wait", "green", "blue")
    assert GREEN_GUID in running_daemon.get_vf_host("green").run("ibstat").stdout
    assert list_vfs(running_daemon) == [("blue", "file"), ("green", "stored")]

    changed = running_daemon.run_cli("vf", "set", "green", "--max-groups", "7", "--unset", "pkeys")
    assert changed.stdout == "vf green: changed max_groups,pkeys\n"
    green = run_json(running_daemon, "vf", "show", "green")
    assert (green["guid"], green["pkeys"], green["asked"]["max_groups"]) == (
        GREEN_GUID, [], 7)
    assert running_daemon.run_cli("vf", "set", "green", "--max-groups", "7").stdout \
        == "nothing changed\n"

    assert running_daemon.run_cli("vf", "del", "green").stdout == "vf green: removed\n"
    assert not Path(green["socket"]).parent.exists()
    remote.send_response(request)
    assert guest.recv().mad.payload == b"in flight"


def test_stored_vfs_and_guids_survive_crash(running_daemon):
    running_daemon.run_cli("vf", "add", "green")
    [green] = run_json(running_daemon, "vf", "wait", "green")["vfs"]
    running_daemon.run_cli("vf", "add", "gone")
    running_daemon.run_cli("vf", "del", "gone")
    running_daemon.run_cli("vf", "set", "green", "--rate", "Unlimited")
    running_daemon.kill()
    [restarted] = run_json(running_daemon.start(), "vf", "wait", "green")["vfs"]
    assert (restarted["guid"], restarted["asked"]["rate"]) == (green["guid"], "unlimited")
    assert list_vfs(running_daemon) == [("blue", "file"), ("green", "stored")]


def test_invalid_flag_gives_same_error_as_invalid_config_key(running_daemon):
    for keys in [{"guid": "0x0"}, {"guid": BLUE_GUID}, {"pkeys": "0x8000"}, {"pkeys": "8010"},
                 {"vlan": "4095", "gids": "198.51.100.1"}, {"vlan": "5"}, {"port": "ib9"},
                 {"sa": "wide"}, {"rate": "1,2"}, {"owner": "no-such-user"}, {"owner": "0:"},
                 {"owner": ":no-such-group"}, {"owner": "4294967295"}]:
        line = expect_failure(running_daemon, "vf", "add", "x",
                              *(f"--{key}={value}" for key, value in keys.items()))
        running_daemon.configure({**VFS, "x": keys})
        file_error = expect_failure(running_daemon, "reload")
        assert line == re.sub(r"/\S+madtun.toml:\d+: ", "", file_error)
    assert list_vfs(running_daemon) == [("blue", "file")] \
        and "settings" not in get_store_path(running_daemon).read_text()


def test_invalid_vf_commands_fail_with_specific_error(running_daemon):
    running_daemon.run_cli("vf", "add", "green")
    for args, expected_error in [(("add", "../up"), 'vf name "../up" is not valid'),
                                 (("add", "a\nb"), 'vf name "a\\x0ab" is not valid'),
                                 (("add", "green"), "exists already"),
                                 (("add", "blue"), f"is defined in {running_daemon.config}"),
                                 (("set", "blue", "--rate", "1"),
                                  f"is defined in {running_daemon.config}"),
                                 (("del", "blue"), f"is defined in {running_daemon.config}"),
                                 (("set", "green", "--unset", "pkey"), 'did you mean "pkeys"?'),
                                 (("set", "green", "--guid", BLUE_GUID), "duplicate of vf blue's"),
                                 *(((subcommand, "gren"), "there are blue, green")
                                   for subcommand in ("del", "show", "wait"))]:
        assert expected_error in expect_failure(running_daemon, "vf", *args)
    assert "expected a key" in expect_failure(running_daemon, "vf", "set", "green", status=2)
    assert "--pkey" in expect_failure(running_daemon, "vf", "add", "x", "--pkey", "1", status=2)
    assert run_json(running_daemon, "vf", "show", "green")["asked"]["guid"] == "auto"


def test_every_config_key_has_a_flag(running_daemon):
    running_daemon.configure({"x": {"unheard_of": 1}})
    keys = expect_failure(running_daemon, "reload").split("the keys are ")[1].split(", ")
    flags = re.findall(r"^  --([\w-]+)", running_daemon.run_cli("vf", "add", "--help").stdout, re.M)
    assert set(flags) - {"json", "runtime-dir"} == {key.replace("_", "-") for key in keys}


def test_vf_show_output_is_valid_config_for_same_vf(running_daemon):
    running_daemon.run_cli("vf", "add", "web.1", "--pkeys", "[0x8010, 0x8030]", "--classes", "")
    running_daemon.wait_for("web.1", reason="pkey_missing")
    before, output = run_json(running_daemon, "vf", "show",
                              "web.1"), running_daemon.run_cli("vf", "show", "web.1").stdout
    assert re.search(r'pkeys = \[ "0x8010", "0x8030" \] +# in force: 0x8010\n', output)
    assert tomllib.loads(output) == {"vf": {"web.1": before["asked"]}}

    running_daemon.config.write_text(running_daemon.config.read_text() + output)
    result = running_daemon.run_cli("reload")
    assert result.stdout == "vf web.1: changed origin\n" and "a VF of this name" in result.stderr
    assert list_vfs(running_daemon) == [("blue", "file"), ("web.1", "file"), ("web.1", "stored")]
    assert running_daemon.run_cli("vf", "del", "web.1").stdout == "stored vf web.1: removed\n"
    after = run_json(running_daemon, "vf", "show", "web.1")
    assert (after["asked"], after["guid"]) == (before["asked"], before["guid"])


def test_vf_wait_timeout_reports_pending_reason(running_daemon):
    running_daemon.run_cli("vf", "add", "green", "--pkeys", "0x8030")
    running_daemon.wait_for("green", reason="pkey_missing")
    line = expect_failure(running_daemon, "vf", "wait", "blue", "green", "--timeout", "0")
    assert "vf green is still pending: P_Key 0x8030 is missing" in line


@pytest.mark.parametrize("vfs, ports, expected_error", [
    ({"red": {"guid": GREEN_GUID}}, {}, "duplicate of vf red's"),
    ({}, {"ib0": {"device": "ibsim0"}}, '"default" is not a [port]')])
def test_conflicting_stored_vf_is_disabled_but_retained(running_daemon, vfs, ports, expected_error):
    running_daemon.run_cli("vf", "add", "green", "--guid", GREEN_GUID, "--port", "default")
    running_daemon.configure({**VFS, **vfs}, ports)
    result = running_daemon.run_cli("reload")
    assert "vf green: set aside\n" in result.stdout and expected_error in result.stderr
    running_daemon.run_cli("vf", "add", "other")
    running_daemon.stop()
    assert expected_error in running_daemon.start().log
    assert expected_error in run_json(running_daemon, "vf", "show", "green")["detail"]
    assert expected_error in running_daemon.run_cli("vf", "list").stdout
    assert expected_error in running_daemon.run_cli("status").stdout
    assert set(running_daemon.get_vf_status("green")) >= set(running_daemon.get_vf_status("blue"))
    assert 'madtun_vf_active{vf="green"} 0' in running_daemon.run_cli("metrics").stdout
    assert expected_error in expect_failure(running_daemon, "explain", "--vf", "green", "sa", "get",
                                            "path")
    assert expected_error in expect_failure(running_daemon, "exec", "green", "--", "true")
    running_daemon.reload(VFS)
    assert run_json(running_daemon, "vf", "wait", "green")["vfs"][0]["guid"] == GREEN_GUID


def test_reload_prints_changes_and_notifies_systemd(lab, daemon, monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        monkeypatch.chdir(daemon.directory)  # The absolute path may exceed the size of sun_path.
        systemd.bind("notify")
        systemd.settimeout(TIMEOUT_SECONDS)
        daemon.host = daemon.host.with_env(NOTIFY_SOCKET="/proc/self/cwd/notify")
        daemon.start_and_wait_active({**VFS, "old": {}})
        assert systemd.recv(99) == b"READY=1"
        daemon.configure({"blue": {**VFS["blue"], "rate": 9}, "new": {}})
        assert daemon.run_cli("reload").stdout.splitlines() == [
            "vf old: removed", "vf blue: changed rate", "vf new: added"]
        assert run_json(daemon, "reload") == {"changes": [], "warnings": [], "functions": []}
        daemon.configure({"a": {"guid": "0x0"}, "b": {"window": 0}})
        result = daemon.run_cli("reload", check=False)
        assert (result.returncode, len(result.stderr.splitlines())) == (1, 2)
        assert list_vfs(daemon) == [("blue", "file"), ("new", "file")]
        daemon.reload(VFS)
        for _ in range(4):
            assert systemd.recv(99).startswith(b"RELOADING=1\nMONOTONIC_USEC=")
            assert systemd.recv(99) == b"READY=1"


def test_store_write_failure_fails_only_the_command(running_daemon):
    running_daemon.run_cli("vf", "add", "green")
    before = get_store_path(running_daemon).read_bytes()
    guest = running_daemon.get_vf_host("blue").open_peer()
    # Attach first, because RLIMIT_FSIZE also applies to new shared memory.
    guest.query_sa(mads.make_node_query())
    limits = resource.prlimit(running_daemon.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(running_daemon.process.pid, resource.RLIMIT_FSIZE, (10, limits[1]))
    for args in [("add", "red"), ("set", "green", "--rate", "1"), ("del", "green")]:
        assert f"cannot write {get_store_path(running_daemon)}" in expect_failure(
            running_daemon, "vf", *args)
    assert get_store_path(running_daemon).read_bytes() == before
    assert list_vfs(running_daemon) == [("blue", "file"), ("green", "stored")]
    assert NODES["peer"].lid in mads.parse_node_lids(guest.query_sa(mads.make_node_query()))
    resource.prlimit(running_daemon.process.pid, resource.RLIMIT_FSIZE, limits)
    running_daemon.run_cli("vf", "add", "red")


@pytest.mark.parametrize("conflicting_path", ["vf/green", "vf/green/madtun.sock"])
def test_vf_add_fails_if_socket_cannot_be_created(running_daemon, conflicting_path):
    (running_daemon.runtime_dir / conflicting_path).parent.mkdir(exist_ok=True)
    (running_daemon.runtime_dir / conflicting_path).touch()
    assert conflicting_path in expect_failure(running_daemon, "vf", "add", "green")
    assert [vf["name"] for vf in running_daemon.get_status()["vfs"]] == ["blue"]
    assert "green" not in get_store_path(running_daemon).read_text()
    running_daemon.get_vf_host("blue").run("saquery")


def test_reload_with_socket_failure_removes_no_vf(running_daemon):
    blue_socket = running_daemon.runtime_dir / "vf/blue/madtun.sock"
    creation_time = blue_socket.stat().st_ctime_ns
    (running_daemon.runtime_dir / "vf/green/madtun.sock").mkdir(parents=True)
    running_daemon.configure({"green": {}})
    assert "vf/green/madtun.sock" in expect_failure(running_daemon, "reload")
    assert running_daemon.get_vf_status("blue")["state"] == "active"
    assert blue_socket.stat().st_ctime_ns == creation_time


def test_blocked_file_io_does_not_block_routing(running_daemon):
    """A write lease blocks other processes in open(), and sends a signal to the lease holder."""
    with open(running_daemon.config) as file:
        # Unlike SIGIO, SIGURG is ignored by default.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        running_daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: fcntl.fcntl(file, fcntl.F_GETLEASE) != fcntl.F_WRLCK,
                   "the service to open the file")
        assert "may still take effect" in expect_failure(running_daemon, "vf", "add", "late")
        running_daemon.get_vf_host("blue").run("saquery")
    running_daemon.run_cli("vf", "add", "green")
    assert list_vfs(running_daemon) == [("blue", "file"), ("green", "stored")]


@pytest.mark.parametrize("text, expected_error",
                         [('{"version": 1, "vfs": [{"na', "truncated or corrupt"),
                          ('{"version": 3}', "version 3")])
def test_unreadable_store_is_never_overwritten(running_daemon, text, expected_error):
    get_store_path(running_daemon).write_text(text)
    assert expected_error in expect_failure(running_daemon, "vf", "add", "green") \
        and expected_error in expect_failure(running_daemon, "reload")
    running_daemon.stop()
    result = running_daemon.host.run("madtund", "--config", running_daemon.config, check=False)
    assert result.returncode == 1 and expected_error in result.stderr \
        and "vfs.json" in result.stderr
    assert get_store_path(running_daemon).read_text() == text


def test_reload_applies_store_restored_from_backup(running_daemon):
    running_daemon.run_cli("vf", "add", "green")
    backup = get_store_path(running_daemon).read_text()
    running_daemon.run_cli("vf", "del", "green")
    get_store_path(running_daemon).write_text(backup)
    assert "run madtun reload" in expect_failure(running_daemon, "vf", "add", "red")
    assert running_daemon.run_cli("reload").stdout == "vf green: added\n"


def run_in_parallel(daemon, commands):
    host = daemon.host.with_env(LD_PRELOAD="", MADTUN_RUNTIME_DIR=str(daemon.runtime_dir))
    processes = [host.spawn("madtun", *args) for args in commands]
    return [(process.wait(TIMEOUT_SECONDS), process.stderr_text) for process in processes]


def test_concurrent_commands_are_serialised(running_daemon):
    results = run_in_parallel(running_daemon,
                              [("vf", "add", f"{kind}{index}", "--guid", guid) for index in range(5)
                               for kind, guid in [("s", "shared"), ("g", GREEN_GUID)]])
    assert sorted(status for status, _ in results) == [0] * 6 + [1] * 4
    before = list_vfs(running_daemon)
    running_daemon.kill()
    assert list_vfs(running_daemon.start()) == before and len(before) == 7


@needs_root
def test_sockets_have_configured_owner_and_mode(lab, daemon):
    nobody = pwd.getpwnam("nobody")
    group = grp.getgrgid(nobody.pw_gid)
    daemon.configure({"blue": {"owner": 1234}})
    base_config = daemon.config.read_text()
    daemon.config.write_text(f'control_group = "{group.gr_name}"\n' + base_config)
    umask = os.umask(0o077)
    try:
        daemon.start()
    finally:
        os.umask(umask)
    control, vfs = daemon.runtime_dir / "control.sock", daemon.runtime_dir / "vf"
    assert get_ownership(control) == (0, group.gr_gid, 0o660)
    assert get_ownership(vfs / "blue/madtun.sock") == (1234, 0, 0o600)
    daemon.run_cli("vf", "add", "green", "--owner", "nobody")
    assert get_ownership(vfs / "green/madtun.sock") == (nobody.pw_uid, 0, 0o600)
    for args, expected in [(("--owner", f"12:{group.gr_name}"), (12, group.gr_gid, 0o660)),
                           (("--owner", ":34"), (0, 34, 0o660)),
                           (("--unset", "owner"), (0, 0, 0o600))]:
        daemon.run_cli("vf", "set", "green", *args)
        assert get_ownership(vfs / "green/madtun.sock") == expected
    assert get_ownership(vfs) == (0, 0, 0o711)
    for directory in (daemon.runtime_dir, vfs / "blue", vfs / "green"):
        assert get_ownership(directory) == (0, 0, 0o755)
    daemon.config.write_text(base_config)
    assert daemon.run_cli("reload").stdout == f"control_group {group.gr_name}: removed\n"
    assert get_ownership(control) == (0, 0, 0o600)


@needs_root
def test_owner_is_refused_without_cap_chown(lab, daemon):
    daemon.host.prefix = ("setpriv", "--bounding-set=-chown")
    assert "needs CAP_CHOWN" in expect_failure(daemon.start_and_wait_active(VFS), "vf", "add", "x",
                                               "--owner", "12")
    daemon.configure({"x": {"owner": 12}})
    assert "needs CAP_CHOWN" in expect_failure(daemon, "reload")
    assert list_vfs(daemon) == [("blue", "file")]


@needs_root
def test_owner_change_works_without_cap_fowner(lab, daemon):
    daemon.host.prefix = ("setpriv", "--bounding-set=-fowner")
    daemon.start({}).run_cli("vf", "add", "x", "--owner", "12")
    daemon.run_cli("vf", "set", "x", "--owner", "34:56")
    assert get_ownership(daemon.runtime_dir / "vf/x/madtun.sock") == (34, 56, 0o660)


def list_examples(daemon):
    """Yields the arguments of the example of each command that madtun --help lists."""
    names = re.findall(r"^  ([a-z]+(?: [a-z]+)?)  +[A-Z]", daemon.run_cli("--help").stdout, re.M)
    assert {"status", "vf wait", "connections", "reload"} <= set(names)
    for name in names:
        text = daemon.run_cli(*name.split(), "--help").stdout
        assert "--json" in text, name
        example = text.split("\nExample:\n")[1].splitlines()[0]
        args = re.split(r" [|>] ", example)[0].split()
        assert " ".join(args).startswith(f"madtun {name}")
        yield args[1:]


@pytest.mark.parametrize("service_state, expected_fix",
                         [("stopped", "start it"), ("stuck", "restart it")])
def test_every_example_suggests_fix_when_service_is_unavailable(running_daemon, service_state,
                                                                expected_fix):
    commands = list(list_examples(running_daemon))
    (running_daemon.directory / "tenants.toml").write_text("[vf]")
    running_daemon.stop() if service_state == "stopped" else running_daemon.process.send_signal(
        signal.SIGSTOP)
    try:
        results = run_in_parallel(running_daemon, commands)
    finally:
        running_daemon.process.send_signal(signal.SIGCONT)
    for args, (status, stderr) in zip(commands, results):
        if args[0] == "report" or "--since" in args:  # These read the history from its file.
            assert status == 0, (args, stderr)
        else:
            assert status == 1 and expected_fix in stderr, (args, stderr)
