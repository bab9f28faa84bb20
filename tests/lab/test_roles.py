"""Permissions of an operator, a monitor, a VF owner and other users, and the audit log."""
import json
import re
import shutil
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest

from support import mads
from support.daemon import Daemon
from support.process import wait_until
from support.users import Users, needs_root

pytestmark = needs_root
OPERATORS, MONITORS = 61001, 61002
# Only the first UID has a passwd entry.
OPERATOR, MONITOR, OWNER, OTHER_USER = 65534, 61012, 61013, 61014
VFS = {"blue": {"guid": "0x0002c903aa000001", "pkeys": [0x8010, 0x7fff], "owner": OWNER},
       "red": {"guid": "shared"}}
JOURNALD = "/lib/systemd/systemd-journald"


@pytest.fixture
def unstarted_daemon(module_lab, tmp_path):
    with Daemon(tmp_path, module_lab.get_node("hyp1").env) as daemon:
        daemon.users = Users(daemon)
        daemon.settings |= {"control_group": OPERATORS, "monitor_group": MONITORS}
        yield daemon


@pytest.fixture
def running_daemon(unstarted_daemon):
    return unstarted_daemon.start_and_wait_active(VFS)


def get_error_code(user, *args):
    result = user.run("--json", *args, check=False)
    assert result.returncode == 1, (args, result.stdout, result.stderr)
    return json.loads(result.stdout)["code"]


def find_log_entries(daemon, pattern):
    return re.findall(rf"info: ({pattern})$", daemon.log, re.M)


def test_vf_owner_can_use_only_its_vf_socket(running_daemon):
    owner = running_daemon.users.get_cli_host(OWNER)
    assert VFS["blue"]["guid"] in owner.run("exec", "blue", "--", "ibstat").stdout
    assert "NodeRecord" in owner.run("exec", "blue", "--", "saquery").stdout
    assert json.loads(owner.run("ping", "blue", "-c", 1, "--json").stdout)["received"] == 1
    for args in (["ping", "red"], ["exec", "red", "--", "true"], ["doctor"], ["vf", "del", "x"]):
        assert get_error_code(owner, *args) == "permission_denied"
    result = running_daemon.users.get_cli_host(OTHER_USER).run("exec", "blue", "--", "true",
                                                               check=False)
    assert "the owner of vf blue" in result.stderr and "control_group" not in result.stderr
    assert get_error_code(owner, "ping", "green") == "not_found"

    running_daemon.run_cli("vf", "suspend", "blue")
    assert "warning: vf blue is down" in owner.run("exec", "blue", "--", "true").stderr
    running_daemon.kill()
    assert get_error_code(owner, "ping", "blue") == "not_running"


def test_monitor_can_run_only_read_only_commands(running_daemon):
    running_daemon.run_cli("vf", "add", "green", "--guid", "shared", "--pkeys", "0x7fff")
    monitor, file = running_daemon.users.get_cli_host(MONITOR, MONITORS), \
        running_daemon.users.directory / "vfs.toml"
    file.write_text("[vf]\n" + "# More than the socket holds.\n" * 20_000)
    file.chmod(0o644)
    for line in ("status", "vf list", "vf show blue", "vf wait blue --json", "vf export", "stats",
                 "metrics", "top --interval 0.01", "groups", "connections",
                 "connections --listening", "doctor"):
        assert monitor.run(*line.split()).stdout, line
    for line in ("vf add x", "vf set green --sa open", "vf del green", "vf suspend blue",
                 "vf resume blue", "vf apply vfs.toml --prune", "reload", "trace --count 1",
                 "trace --drops --last 1", "explain --vf blue sa get path", "doctor --probe",
                 "reach blue 4", "pci list", "ping blue", "exec blue -- true", "run -- true"):
        assert get_error_code(monitor, *line.split()) == "permission_denied", line
    assert [vf["state"] for vf in running_daemon.get_status()["vfs"]] == ["active"] * 3

    del running_daemon.settings["monitor_group"]
    running_daemon.reload(VFS)
    assert get_error_code(monitor, "status") == "permission_denied"


def test_monitor_connections_do_not_exhaust_operator_slots(running_daemon):
    with ExitStack() as exit_stack:
        for _ in range(70):
            client = exit_stack.enter_context(socket.socket(socket.AF_UNIX))
            client.connect(str(running_daemon.runtime_dir / "monitor.sock"))
        running_daemon.run_cli("vf", "suspend", "red")


def test_audit_log_has_user_and_old_and_new_values(running_daemon):
    assert wait_until(
        lambda: find_log_entries(running_daemon, "vf red: .*start.*"), "the startup log entry") == [
            'vf red: defined at the start: guid unset -> "shared", origin unset -> "file", '
            'pkeys unset -> ["0x7fff"], port unset -> "default"']
    operator = running_daemon.users.get_cli_host(OPERATOR, OPERATORS)
    operator.run("vf", "add", "bolt", "--guid", "shared")
    change = operator.spawn("vf", "set", "bolt", "--sa", "open", "--diagnostics", "read")
    assert change.wait() == 0
    assert find_log_entries(running_daemon, "vf bolt: changed.*") == [
        f"vf bolt: changed by nobody (uid {OPERATOR}, pid {change.pid}): "
        'diagnostics "off" -> "read", sa "tenant" -> "open"']
    for subcommand, event in {"suspend": "suspended", "resume": "resumed",
                              "del": "removed"}.items():
        running_daemon.run_cli("vf", subcommand, "bolt")
        assert find_log_entries(running_daemon, rf"vf bolt: {event} by root \(uid 0, pid \d+\).*")
    assert find_log_entries(running_daemon, 'vf bolt: removed .*sa "open" -> unset')

    (running_daemon.directory / "key").write_text("81985529216486895")
    running_daemon.reload(VFS | {"red": {"guid": "shared", "rate": 7}},
                          {"default": {"sa_key_file": "key"}})
    assert find_log_entries(running_daemon, "vf red: changed by SIGHUP: rate 5000 -> 7")
    assert find_log_entries(running_daemon,
                            r'port default: changed by SIGHUP: sa_key_file unset -> "\(secret\)"')
    assert "81985529216486895" not in running_daemon.log


def test_attachments_are_logged_and_listed(running_daemon):
    ping = running_daemon.users.get_cli_host(OWNER).spawn("ping", "blue", "--count", 1000)
    ping.wait_for(lambda: "seq=1 " in ping.stdout_text, "the first response")
    running_daemon.wait_for("blue", attachments=1)
    [process] = \
        json.loads(running_daemon.run_cli("vf", "show", "blue", "--json").stdout)["attached"]
    assert (process["pid"], process["uid"], process["gid"]) == (ping.pid, OWNER, OWNER)
    output = running_daemon.run_cli("vf", "show", "blue").stdout
    assert f'#   pid {ping.pid} "madtun", uid {OWNER}, for' in output
    running_daemon.stop()
    assert find_log_entries(running_daemon, "vf blue: process attached.*") == [
        f"vf blue: process attached (uid {OWNER}, pid {ping.pid})"]


def test_attach_log_rate_limit_suppresses_no_other_entry(running_daemon):
    owner = running_daemon.users.get_cli_host(OWNER)
    for _ in range(15):
        owner.run("ping", "blue", "-c", 1)
    running_daemon.run_cli("ping", "blue", "-c", 1)
    neighbour = running_daemon.get_vf_host("red").open_peer()
    neighbour.query_sa(mads.make_node_query())
    running_daemon.run_cli("vf", "suspend", "blue")
    assert find_log_entries(running_daemon, "vf blue: suspended by root.*")
    running_daemon.stop()
    *individual_entries, summary = find_log_entries(running_daemon, "vf blue: process attached.*")
    assert len(individual_entries) == 10
    assert summary == f"vf blue: process attached 6 more times within a minute, by uid 0, {OWNER}"
    assert find_log_entries(running_daemon,
                            rf"vf red: process attached "
                            rf"\(user root, uid 0, pid {neighbour.process.pid}\)")


@pytest.mark.not_on_kernel("the VM already runs journald")
@pytest.mark.skipif(not Path(JOURNALD).exists() or not shutil.which("journalctl"),
                    reason="systemd is not installed")
def test_journal_can_be_filtered_by_field(unstarted_daemon):
    """Runs a private journald, in a mount namespace with a private /run."""
    if unstarted_daemon.operator.run("unshare", "--mount", "true", check=False).returncode != 0:
        pytest.skip("cannot create a mount namespace")
    logs = unstarted_daemon.directory / "journal"
    logs.mkdir()
    journald = unstarted_daemon.operator.spawn("unshare", "--mount", "sh", "-ec", f"""
        mount -t tmpfs none /run && mount -t tmpfs none /var/log
        mkdir -p /run/systemd/journal.test /var/log/journal && mount --bind journal /var/log/journal
        ln -s journal.test /run/systemd/journal
        exec {JOURNALD} test""")
    journald.wait_for(Path(f"/proc/{journald.pid}/root/run/systemd/journal.test/socket").exists,
                      "the journald socket")
    unstarted_daemon.host.prefix = ("nsenter", "--mount", f"--target={journald.pid}", "sh", "-c",
                                    'JOURNAL_STREAM=$(stat -Lc %d:%i /proc/$$/fd/2) exec "$@"',
                                    "sh")
    unstarted_daemon.start_and_wait_active(VFS)
    operator = unstarted_daemon.users.get_cli_host(OPERATOR, OPERATORS)
    operator.run("vf", "add", "bolt", "--guid", "shared")
    unstarted_daemon.run_cli("vf", "set", "bolt", "--sa", "open")
    unstarted_daemon.users.get_cli_host(OWNER).run("ping", "blue", "-c", 1)

    def query_journal(*matches):
        files = [f"--file={path}" for path in logs.rglob("*.journal")]
        lines = files \
            and unstarted_daemon.operator.run("journalctl", *files, "-qo", "cat", *matches,
                                              check=False).stdout.splitlines()
        return [line.split(" by ")[0].split(" (")[0] for line in lines]
    wait_until(lambda: query_journal("MADTUN_EVENT=attach", f"MADTUN_UID={OWNER}")
               == ["vf blue: process attached"], lambda: journald.stderr_text)
    assert query_journal("MADTUN_VF=bolt", "MADTUN_EVENT=change") == ["vf bolt: added",
                                                                      "vf bolt: changed"]
    assert query_journal("MADTUN_KEY=sa") == query_journal("MADTUN_UID=0") == ["vf bolt: changed"]
    assert query_journal("MADTUN_USER=nobody") == query_journal("MADTUN_CHANGE=added") == [
        "vf bolt: added"]
