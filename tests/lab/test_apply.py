"""madtun vf export and apply, and failure codes."""
import json
import shutil
import tomllib

import pytest

from support import mads
from support.daemon import Daemon, format_toml
from support.doctor import find_issue
from support.echo import EchoDaemon
from support.lab import NODES
from support.process import TIMEOUT_SECONDS, wait_until

BLUE_GUID, GREEN_GUID = "0x0002c903aa000001", "0x0002c903aa000003"


@pytest.fixture
def running_daemon(module_lab, tmp_path):
    with Daemon(tmp_path, module_lab.get_node("hyp1").env) as daemon:
        daemon.start_and_wait_active({"blue": {"guid": BLUE_GUID}})
        daemon.run_cli("vf", "add", "green", "--guid", GREEN_GUID, "--rate", "100")
        daemon.run_cli("vf", "add", "old", "--guid", "shared")
        yield daemon


def apply_toml(daemon, text, *options, check=True):
    (daemon.directory / "vfs.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return daemon.run_cli("vf", "apply", "vfs.toml", *options, check=check)


def export_vfs(daemon):
    return tomllib.loads(daemon.run_cli("vf", "export").stdout)["vf"]


def read_store_and_mtime(daemon):
    path = daemon.directory / "state/vfs.json"
    return path.read_text(), path.stat().st_mtime_ns


def test_apply_prints_diff_and_is_idempotent(running_daemon):
    desired_vfs = {"green": {"guid": GREEN_GUID, "pkeys": ["0x8010", "0x7fff"]},
                   "web.1": {"guid": "shared", "classes": []}}
    text, initial_store = format_toml({"vf": desired_vfs}), read_store_and_mtime(running_daemon)
    expected_diff = ["vf green: changed pkeys,rate",
                     '  pkeys [] -> ["0x8010","0x7fff"]', "  rate 100 -> 5000",
                     "vf web.1: added", "  classes unset -> []", '  guid unset -> "shared"',
                     '  origin unset -> "stored"', '  port unset -> "default"']
    assert apply_toml(running_daemon, text, "--dry-run").stdout.splitlines() == [
        *expected_diff, "this was a dry run, so nothing changed"]
    assert "vf old: removed" in apply_toml(running_daemon, text, "--dry-run", "--prune").stdout
    assert read_store_and_mtime(running_daemon) == initial_store \
        and "web.1" not in running_daemon.log

    assert apply_toml(running_daemon, text).stdout.splitlines() == expected_diff
    assert set(export_vfs(running_daemon)) == {"old", *desired_vfs}
    [removed] = json.loads(apply_toml(running_daemon, text, "--prune", "--json").stdout)["changes"]
    assert (removed["name"], removed["change"]) == ("old", "removed")
    assert {"key": "guid", "old": "shared", "new": None} in removed["values"]
    initial_store = read_store_and_mtime(running_daemon)
    bom_crlf_text = b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()
    for equivalent_text in (text, bom_crlf_text):
        assert apply_toml(running_daemon, equivalent_text, "--prune").stdout == "nothing changed\n"
    assert read_store_and_mtime(running_daemon) == initial_store \
        and export_vfs(running_daemon) == desired_vfs

    with open(running_daemon.directory / "none.toml", "w+") as empty_file:
        print("[vf]", file=empty_file, flush=True)
        empty_file.seek(0)
        assert running_daemon.operator.spawn("madtun", "vf", "apply", "-", "--prune",
                                             stdin=empty_file).wait(TIMEOUT_SECONDS) == 0
    assert running_daemon.run_cli("vf", "export").stdout == "[vf]\n"
    assert [vf["name"] for vf in running_daemon.get_status()["vfs"]] == ["blue"]


def test_one_invalid_entry_rejects_whole_file(running_daemon):
    running_daemon.run_cli("vf", "add", "auto")
    used_guid = running_daemon.wait_for("auto", state="active")["guid"]
    valid_text = '[vf.new]\n[vf.old]\nguid = "shared"\nrate = 1\n'
    initial_store = read_store_and_mtime(running_daemon)
    for text, expected_error in [
            (valid_text + "[vf.x]\nwindow = 0", "vfs.toml:6: vf x: window: 0 is not valid"),
            (valid_text + "[vf.x]\nguid = 1234", "vfs.toml:6: vf x: guid: 1234 is decimal"),
            (valid_text + "[vf.x]\npkey = 1", 'did you mean "pkeys"?'),
            (valid_text + '[vf.x]\nport = "ib9"', 'vfs.toml:5: vf x: port: "ib9" is not a [port]'),
            (valid_text + f'[vf.x]\nguid = "{GREEN_GUID}"', "duplicate of vf green's"),
            (valid_text + f'[vf.x]\nguid = "{used_guid}"', "duplicate of vf auto's"),
            (valid_text + "[vf.blue]",
             f"vfs.toml:5: vf blue is defined in {running_daemon.config}"),
            (valid_text + '[vf."../up"]', 'vf name "../up" is not valid'),
            (valid_text + "[port.ib0]", '"port" is not allowed at the top level'),
            (valid_text + "[vf.new]", "vfs.toml:5: "),
            ("", "the file has no table"), (valid_text.encode("utf-16"), "save it as UTF-8"),
            (valid_text + "#" * (16 << 20), "larger than the limit of 16 MiB")]:
        for options in (["--dry-run"], []):
            result = apply_toml(running_daemon, text, "--json", *options, check=False)
            assert (result.returncode, json.loads(result.stdout)["code"]) == (1, "invalid")
            assert expected_error in result.stderr
    assert read_store_and_mtime(running_daemon) == initial_store

    # This error is detected only when the change is applied.
    (running_daemon.runtime_dir / "vf/x").touch()
    assert "vf/x" in apply_toml(running_daemon, valid_text + "[vf.x]", "--prune",
                                check=False).stderr
    assert read_store_and_mtime(running_daemon)[0] == initial_store[0]
    assert [vf["name"] for vf in running_daemon.get_status()["vfs"]] == ["blue", "green", "old",
                                                                         "auto"]


def test_apply_swaps_guids_and_keeps_disabled_vf(running_daemon):
    other_guid = "0x0002c903aa000004"
    for guids in ((GREEN_GUID, other_guid), (other_guid, GREEN_GUID)):
        desired_vfs = dict(zip(("green", "old"), guids))
        apply_toml(running_daemon, format_toml(
            {"vf": {name: {"guid": guid} for name, guid in desired_vfs.items()}}))
        for name, guid in desired_vfs.items():
            running_daemon.wait_for(name, state="active", guid=guid)
    running_daemon.reload({"blue": {"guid": other_guid}})
    export = running_daemon.run_cli("vf", "export")
    assert "vf green is set aside" in export.stderr
    assert apply_toml(running_daemon, export.stdout, "--prune").stdout == "nothing changed\n"


def test_applying_export_restores_guids_after_state_loss(lab, daemon):
    def wait_for_guids():
        return {vf["name"]: vf["guid"] for vf in json.loads(
            daemon.run_cli("vf", "wait", "auto", "sm", "--json").stdout)["vfs"]}

    def get_unowned_aliases():
        return (find_issue(daemon, "port default", "aliases") or {}).get("detail", "")
    observer = lab.get_node("peer").open_peer()
    daemon.start({}).run_cli("vf", "add", "auto", "--pkeys", "0x8010, 0x7FFF", "--rate", 9)
    daemon.run_cli("vf", "add", "sm", "--guid", "sm")
    daemon.run_cli("vf", "add", "gone", "--guid", GREEN_GUID)
    daemon.run_cli("vf", "wait", "gone")
    guids, backup = wait_for_guids(), daemon.run_cli("vf", "export").stdout
    backup = backup.replace(f'[vf.gone]\nguid = "{GREEN_GUID}"\n', "")
    assert tomllib.loads(backup)["vf"] == {
        "auto": {"guid": guids["auto"], "pkeys": ["0x8010", "0x7fff"], "rate": 9},
        "sm": {"guid": guids["sm"]}}
    assert apply_toml(daemon, backup).stdout == "nothing changed\n" and not get_unowned_aliases()

    daemon.stop()
    shutil.rmtree(daemon.directory / "state")
    daemon.start()
    wait_until(lambda: all(guid in get_unowned_aliases() for guid in (*guids.values(), GREEN_GUID)),
               get_unowned_aliases)
    apply_toml(daemon, backup)
    assert wait_for_guids() == guids
    assert apply_toml(daemon, backup).stdout == "nothing changed\n"
    assert get_unowned_aliases().count("0x") == 1 and GREEN_GUID in get_unowned_aliases()

    # Apply doctor's suggested fix.
    daemon.run_cli("vf", "add", "any", "--guid", GREEN_GUID)
    daemon.run_cli("vf", "del", "any")
    assert not get_unowned_aliases()
    wait_until(
        lambda: mads.parse_aliases(observer.query_sa(mads.make_guid_query(NODES["hyp1"].lid)))
        == {int(guid, 16) for guid in guids.values()}, "the release of the alias")


def test_apply_of_2500_vfs_logs_every_change(tmp_path):
    """The entry count exceeds the log queue, and the size exceeds the limit of a request line."""
    desired_vfs = {f"vf{n}": {"guid": "shared", "rate": n + 1} for n in range(2500)}
    with EchoDaemon(tmp_path) as daemon:
        apply_toml(daemon.start({}), format_toml({"vf": desired_vfs}))
        assert daemon.log.count(": added by ") == len(desired_vfs)
        for keys in list(desired_vfs.values())[::2]:
            keys["window"] = 1
        del desired_vfs["vf1"]
        changes = json.loads(
            apply_toml(daemon, format_toml({"vf": desired_vfs}), "--prune", "--json").stdout)
        assert len(changes["changes"]) == 1251 and export_vfs(daemon) == desired_vfs


def test_failure_has_json_error_code_and_exit_status(running_daemon):
    def get_error_code(line, status=1):
        result = running_daemon.run_cli("--json", *line.split(), check=False)
        failure = json.loads(result.stdout)
        assert result.returncode == status and failure["error"].splitlines()[0] in result.stderr
        return failure["code"]
    running_daemon.run_cli("vf", "suspend", "old")
    running_daemon.reload({"blue": {"guid": GREEN_GUID}})
    for line, code in {
            "vf add old": "exists", "vf add blue": "exists", "vf del blue": "defined_in_file",
            "vf add x --window 0": "invalid", "ping green": "set_aside",
            "vf wait old --timeout 0": "not_active", "vf apply missing.toml": "failed",
            **dict.fromkeys(["vf del x", "vf show x", "vf set x --rate 1", "vf suspend x",
                             "vf resume x", "stats --vf x", "ping x"], "not_found")}.items():
        assert get_error_code(line) == code, line
    for line in ("vf add", "vf add x --no-such-flag", "no-such-command"):
        assert get_error_code(line, status=2) == "usage"
    assert running_daemon.run_cli("exec", "x", "--", "true", "--json", check=False).stdout == ""
    running_daemon.stop()
    assert get_error_code("status") == get_error_code("doctor") == "not_running"
