"""Service start, stop and reload, and guest attach and detach."""
from pathlib import Path

import pytest

from support import mads
from support.lab import NODES
from support.process import wait_until

HYP1, PEER = NODES["hyp1"].lid, NODES["peer"].lid
VFS = {"blue": {"guid": "0x0002c903aa000001", "pkeys": [0x8010, 0x7fff], "classes": ["0x32"]}}


def expect_startup_failure(daemon):
    result = daemon.host.run("madtund", "--config", daemon.config, check=False)
    assert (result.returncode, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    assert line.startswith("madtund: ")
    return line


@pytest.mark.parametrize("text, expected_error", [('[vf.blue]\nguid = "0xnope"', "0xnope"),
                                                  ('[vf.blue]\npkey = [1]', "pkey"),
                                                  ('[vf.blue]\nguid = = 1', "= 1")])
def test_invalid_config_fails_startup_with_line_number(lab, daemon, text, expected_error):
    daemon.config.write_text('state_dir = "state"\nruntime_dir = "run"\n' + text)
    line = expect_startup_failure(daemon)
    assert "madtun.toml:4" in line and expected_error in line


def test_missing_config_fails_startup(daemon):
    assert str(daemon.config) in expect_startup_failure(daemon)


def test_named_port_is_used_and_reported(lab, daemon):
    [port] = daemon.start_and_wait_active(VFS, {"ib0": {"device": "ibsim0", "number": 1}}) \
        .get_status()["ports"]
    assert port.items() >= {"name": "ib0", "state": "active", "lid": HYP1, "sm_lid": 1}.items()
    assert daemon.get_vf_status("blue")["port"] == "ib0"


def test_two_names_for_one_port_fail_startup(lab, daemon):
    daemon.configure({}, {"one": {"device": "ibsim0"}, "two": {"device": "ibsim0", "number": 1}})
    assert "duplicate of port" in expect_startup_failure(daemon)


def test_second_daemon_fails_without_affecting_first(lab, daemon):
    assert "already running" in expect_startup_failure(daemon.start_and_wait_active(VFS))
    daemon.get_vf_host("blue").run("saquery")


def test_flock_on_runtime_directory_does_not_block_startup(lab, daemon):
    daemon.start({}).stop()
    lock_holder = daemon.host.spawn("flock", "--no-fork", daemon.runtime_dir,
                                    "sh", "-c", "echo locked; exec sleep infinity")
    lock_holder.wait_for(lambda: lock_holder.stdout_text, "the lock to be acquired")
    daemon.start()
    assert (daemon.runtime_dir / "lock").stat().st_mode & 0o077 == 0


def test_stale_sockets_are_replaced_after_kill(lab, daemon):
    socket = Path(daemon.start_and_wait_active(VFS).get_vf_status("blue")["socket"])
    daemon.kill()
    assert socket.is_socket()
    result = daemon.run_cli("status", check=False)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    daemon.start_and_wait_active(VFS).get_vf_host("blue").run("saquery")


def test_invalid_reload_changes_nothing(lab, daemon):
    daemon.start_and_wait_active(VFS).reload({"red": {"guid": "0xnope"}})
    assert "not reloaded" in daemon.log and "0xnope" in daemon.log
    assert [(vf["name"], vf["state"]) for vf in daemon.get_status()["vfs"]] == [("blue", "active")]


def test_removing_vf_disconnects_its_guest(lab, daemon):
    guest = daemon.start_and_wait_active(VFS).get_vf_host("blue").open_peer()
    daemon.reload({})
    wait_until(lambda: guest.get_port()["state"] == 1, "the guest's port to be down")
    assert guest.send_and_receive(mads.make_node_query(), NODES["sm"].lid, timeout_ms=50).error


def test_killed_guest_resources_are_released(lab, daemon):
    trace = daemon.start_and_wait_active(VFS).start_trace()
    before = len(daemon.process.get_open_files())
    remote, killed_guest = lab.get_node("peer").open_peer().listen(), \
        daemon.get_vf_host("blue").open_peer().listen()
    killed_guest.send_request(mads.make_vendor_mad(b"victim"), PEER)
    orphaned_request = remote.recv()
    daemon.wait_for("blue", attachments=1, listeners=1)
    killed_guest.kill()
    daemon.wait_for("blue", attachments=0, listeners=0)
    wait_until(lambda: len(daemon.process.get_open_files()) <= before,
               "the guest's descriptors to be closed")

    successor = daemon.get_vf_host("blue").open_peer().listen()
    successor.send_request(mads.make_vendor_mad(b"heir"), PEER)
    request = remote.recv()
    remote.send_response(orphaned_request)
    remote.send_response(request)
    assert successor.recv().mad.payload == b"heir"
    trace.wait_for(verdict="drop", reason="guest_gone")
    wait_until(lambda: daemon.get_status()["ports"][0]["transactions"] == 0,
               "all transactions to complete")


@pytest.mark.parametrize("stop_method", ["stop", "kill"])
def test_guest_survives_daemon_restart(lab, daemon, stop_method):
    guest = daemon.start_and_wait_active(VFS).get_vf_host("blue").open_peer().listen()
    getattr(daemon, stop_method)()
    wait_until(lambda: guest.get_port()["state"] == 1, "the guest's port to be down")
    daemon.start_and_wait_active(VFS).wait_for("blue", attachments=1, listeners=1)
    assert PEER in mads.parse_node_lids(guest.query_sa(mads.make_node_query()))

    remote = lab.get_node("peer").open_peer()
    remote.send_request(mads.make_vendor_mad(b"again"), HYP1,
                        pkey_index=remote.get_port()["pkeys"].index(0x8010))
    guest.send_response(guest.recv())
    assert remote.recv().mad.payload == b"again"


def test_exec_propagates_exit_status_and_rejects_unknown_vf(lab, daemon):
    assert daemon.start_and_wait_active(VFS).get_vf_host("blue") \
        .run("sh", "-c", "exit 7", check=False).returncode == 7
    result = daemon.get_vf_host("bleu").run("true", check=False)
    assert result.returncode == 1 and "bleu" in result.stderr and "blue" in result.stderr
