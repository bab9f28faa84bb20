"""A VF's socket, sysfs files and history are inaccessible to its previous tenant and to others."""
import json
import os
import shlex
import shutil
import socket
import sys
from contextlib import chdir
from pathlib import Path

import pytest

from support import cm, mads
from support.daemon import Daemon
from support.echo import EchoDaemon, make_numbered_vfs
from support.host import Host
from support.lab import NODES
from support.process import ROOT, TIMEOUT_SECONDS, wait_until
from support.tenant import ACTIVE, DOWN
from support.users import Users, needs_root

ALICE, BOB, CAROL, OLD_GROUP, NEW_GROUP = 61021, 61022, 61023, 61031, 61032
GUID = "0x0002c903aa000001"
HYP1, PEER = NODES["hyp1"], NODES["peer"]
# Relays one connection at a time from the agent to the VF's socket, as QEMU does.
RELAY = """
import select, socket, sys
from contextlib import suppress
with socket.socket(socket.AF_UNIX) as server:
    server.bind(sys.argv[1])
    server.listen()
    while True:
        with server.accept()[0] as guest, socket.socket(socket.AF_UNIX) as host, suppress(OSError):
            host.connect(sys.argv[2])
            while data := (source := select.select([guest, host], [], [])[0][0]).recv(65536):
                (host if source is guest else guest).sendall(data)
"""


@pytest.fixture
def service(module_lab, tmp_path):
    with Daemon(tmp_path, module_lab.get_node("hyp1").env) as daemon:
        if os.geteuid() == 0:
            daemon.users = Users(daemon)
        yield daemon


def add_blue(service, *options, pkeys="0x8010"):
    service.run_cli("vf", "add", "blue", "--pkeys", pkeys, "--classes", "cm,0x32", *options)
    service.wait_for("blue", state="active")


def make_user_prefix(uid, groups):
    groups_option = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
    return "setpriv", f"--reuid={uid}", f"--regid={uid}", groups_option


def get_user_host(service, uid, *groups):
    return Host(service.users.directory, service.operator.env, service,
                make_user_prefix(uid, groups))


def open_user_peer(service, uid, *groups):
    """Returns a Peer of VF blue. It runs a copy of its script, which `uid` can read."""
    directory = service.users.directory
    script = Path(shutil.copy(ROOT / "tests/support/umad_agent.py", directory))
    script.chmod(0o644)
    host = get_user_host(service, uid, *groups)
    spawn = host.spawn
    host.spawn = lambda *_, **pipes: spawn(directory / "bin/madtun", "exec", "blue", "--",
                                           sys.executable, "-IS", script, **pipes)
    return host.open_peer()


def wait_for_port_state(peer, state):
    wait_until(lambda: peer.get_port()["state"] == state, f"the port state {state}")


def get_tree(service):
    return service.runtime_dir / "vf/blue/sysfs"


def create_tree(service):
    service.run_cli("ping", "blue", "-c", 1)
    wait_until((service.runtime_dir / "vf/blue/device_name").exists, "the VF's sysfs files")


def read_port_state(service):
    return (get_tree(service) / "ports/1/state").read_text()


@needs_root
def test_owner_change_detaches_only_excluded_processes(service):
    add_blue(service.start({}), "--guid", GUID, "--owner", f"{ALICE}:{OLD_GROUP}")
    alice = open_user_peer(service, ALICE).listen()
    retained = [open_user_peer(service, BOB, OLD_GROUP),
                open_user_peer(service, CAROL, OLD_GROUP, NEW_GROUP),
                service.get_vf_host("blue").open_peer()]
    service.wait_for("blue", attachments=4, listeners=1)

    service.run_cli("vf", "set", "blue", "--owner", f"{BOB}:{NEW_GROUP}", "--pkeys", "0x8020")
    details = json.loads(service.run_cli("vf", "show", "blue", "--json").stdout)
    assert [process["pid"] for process in details["attached"]] == [
        peer.process.pid for peer in retained]
    assert details["listeners"] == 0
    wait_for_port_state(alice, DOWN)
    assert 0x8020 not in alice.get_port()["pkeys"]

    # The retained processes received the new instance, so they still survive a restart.
    service.stop()
    service.start().wait_for("blue", state="active", attachments=3)
    for peer in retained:
        wait_for_port_state(peer, ACTIVE)


@needs_root
def test_owner_change_replaces_listening_socket(service):
    """The old socket's backlog may hold connections of the previous owner."""
    add_blue(service.start({}), "--guid", GUID, "--owner", ALICE)
    path = service.runtime_dir / "vf/blue/madtun.sock"
    old_socket = os.open(path, os.O_PATH)
    service.callback(os.close, old_socket)
    service.run_cli("vf", "set", "blue", "--owner", BOB)
    assert os.fstat(old_socket).st_nlink == 0 and path.stat().st_uid == BOB


@needs_root
def test_owner_change_ends_connections_of_previous_tenant(module_lab, service):
    service.start({}, {"ib": {"device": "ibsim0", "own_cm": True}})
    add_blue(service, "--guid", GUID, "--owner", ALICE)
    guest = cm.listen(open_user_peer(service, ALICE))
    remote = cm.listen(module_lab.get_node("peer").open_peer())
    guest.send(cm.make_req(1, mads.make_gid(GUID), mads.make_gid(PEER.guid),
                           (HYP1.lid, PEER.lid), 0x8010), PEER.lid)
    request = cm.expect_message(remote, cm.REQ)
    cm.send_response(remote, request, cm.make_rep(2, cm.parse_ids(request.mad)[0]))
    cm.send_response(guest, cm.expect_message(guest, cm.REP), cm.make_message(cm.RTU, 1, 2))
    cm.expect_message(remote, cm.RTU)
    service.run_cli("vf", "set", "blue", "--owner", BOB)
    cm.expect_message(remote, cm.DREQ)
    remote.close()


@pytest.mark.parametrize("should_restart", [False, True])
def test_process_does_not_attach_to_new_vf_of_same_name(service, should_restart):
    add_blue(service.start({}), "--guid", GUID)
    old_guest = service.get_vf_host("blue").with_env(MADTUN_DEBUG="1").open_peer().listen()
    with old_guest.process.pause():
        service.run_cli("vf", "del", "blue")
        add_blue(service, "--guid", GUID, pkeys="0x8020")
        if should_restart:
            service.kill()
            service.start().wait_for("blue", state="active")
    wait_until(lambda: old_guest.get_port() and "was deleted" in old_guest.process.stderr_text,
               "the guest to reject the new VF")
    assert old_guest.get_port()["state"] == DOWN and 0x8020 not in old_guest.get_port()["pkeys"]
    service.wait_for("blue", attachments=0, listeners=0)
    assert service.get_vf_host("blue").open_peer().get_port()["pkeys"][0] == 0x8020


def test_agent_follows_new_qemu_but_not_new_vf_of_same_name(service):
    def start_qemu():
        (service.directory / "channel").unlink(missing_ok=True)
        return service.operator.spawn(sys.executable, "-c", RELAY, "channel",
                                      os.path.relpath(socket_path, service.directory))

    def wait_for_log(text, count):
        agent.wait_for(lambda: agent.stderr_text.count(text) == count, f"{count} of {text!r}")

    def replace_vf(guid, pkeys):
        service.run_cli("vf", "del", "blue")
        add_blue(service, "--guid", guid, pkeys=pkeys)

    socket_path = service.runtime_dir / "vf/blue/madtun.sock"
    add_blue(service.start({}), "--guid", "shared")
    qemu = start_qemu()
    agent = service.operator.spawn("madtun-agent", "--no-device", "--channel", "channel",
                                   "--socket", "agent/agent.sock")
    wait_for_log("connected to", 1)
    qemu.stop()  # A save and a restore.
    replace_vf(GUID, "0x8020")
    start_qemu()
    wait_for_log("connected to", 2)
    replace_vf(GUID, "0x8010")  # The operator gives the new VF the VM's identity.
    wait_for_log("connected to", 3)
    service.kill()
    service.start()
    wait_for_log("connected to", 4)
    replace_vf("0x0002c903aa000002", "0x8020")
    wait_for_log("was deleted", 1)
    assert agent.stderr_text.count("connected to") == 4


def test_new_vf_has_no_drops_or_counters_of_deleted_vf(service):
    def get_drop_tids():
        output = service.run_cli("trace", "--drops", "--last", 5000, "--vf", "blue", "--json")
        return [int(json.loads(line)["guest_tid"], 16) % 2**32
                for line in output.stdout.splitlines()]

    def send_refused_mads(tids):
        guest = service.get_vf_host("blue").open_peer()
        for tid in tids:
            guest.send_and_receive(mads.make_vendor_mad(mgmt_class=0x33, tid=tid), PEER.lid)
        guest.close()

    add_blue(service.start({}), "--guid", "shared")
    send_refused_mads([1, 2])
    assert "class_not_allowed" in service.run_cli("stats").stdout
    service.run_cli("vf", "del", "blue")
    assert get_drop_tids() == [1, 2]
    add_blue(service, "--guid", "shared")
    assert get_drop_tids() == []
    assert "class_not_allowed" not in service.run_cli("stats").stdout
    send_refused_mads([3, 4])
    service.kill()
    assert get_drop_tids() == [3, 4]


@needs_root
def test_sysfs_tree_is_as_private_as_socket(service):
    users = {"alice": (ALICE,), "bob": (BOB,), "member": (CAROL, OLD_GROUP), "other": (CAROL,)}

    def list_readers():
        return [name for name, ids in users.items() if get_user_host(service, *ids).run(
            "cat", get_tree(service) / "ports/1/pkeys/0", check=False).stdout == "0x8010\n"]

    # The capabilities of the systemd unit.
    service.host.prefix = ("setpriv", "--bounding-set=-all,+chown")
    add_blue(service.start({}), "--guid", GUID)
    create_tree(service)
    assert list_readers() == []
    for owner, expected in [(ALICE, ["alice"]), (f"{BOB}:{OLD_GROUP}", ["bob", "member"]),
                            (f":{OLD_GROUP}", ["member"]), (BOB, ["bob"])]:
        old_directory = os.open(get_tree(service) / "ports/1", os.O_RDONLY)
        service.callback(os.close, old_directory)
        service.run_cli("vf", "set", "blue", "--owner", owner)
        service.wait_for("blue", state="active")
        wait_until(lambda: list_readers() == expected, list_readers)
        assert os.fstat(old_directory).st_nlink == 0

    service.stop()
    for directory in (get_tree(service), service.runtime_dir / "vf"):
        directory.chmod(0o755)  # As an earlier release left them.
    service.start()
    wait_until(lambda: list_readers() == ["bob"], list_readers)
    assert get_user_host(service, BOB).run("ls", service.runtime_dir / "vf",
                                           check=False).returncode != 0


@needs_root
def test_vf_names_are_listed_only_for_users_with_role(service):
    service.settings["monitor_group"] = OLD_GROUP
    add_blue(service.start({}), "--guid", GUID, "--owner", ALICE)
    result = get_user_host(service, ALICE).run("ls", service.runtime_dir / "vf", check=False)
    assert "Permission denied" in result.stderr
    assert str(service.runtime_dir) not in Path("/proc/net/unix").read_text(errors="replace")
    for ids, expected in [((BOB,), ["list"]), ((BOB, OLD_GROUP), ["list", "blue"])]:
        output = service.users.get_cli_host(*ids).run("--complete", "vf", "show", "").stdout
        assert output.split() == expected


def test_sysfs_state_is_down_after_kill(service):
    add_blue(service.start({}), "--guid", GUID)
    create_tree(service)
    for _ in range(2):
        wait_until(lambda: read_port_state(service) == "4: ACTIVE\n", "the state ACTIVE")
        service.kill()
        wait_until(lambda: read_port_state(service) == "1: DOWN\n", "the state DOWN")
        service.start()


def test_stop_command_of_unit_sets_sysfs_state_to_down(service):
    add_blue(service.start({}), "--guid", GUID)
    create_tree(service)
    assert read_port_state(service) == "4: ACTIVE\n"
    unit = (ROOT / "systemd/madtund.service.in").read_text()
    command = unit.split("\nExecStopPost=-")[1].splitlines()[0]
    service.operator.run(*shlex.split(command.replace("/run/madtun", str(service.runtime_dir))))
    assert read_port_state(service) == "1: DOWN\n"


def connect_control_clients(daemon, count, request):
    clients = [daemon.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(count)]
    for client in clients:
        client.settimeout(TIMEOUT_SECONDS)
        with chdir(daemon.runtime_dir):
            client.connect("control.sock")
        client.sendall(request)
    return clients


def test_silent_control_clients_do_not_block_suspend(service):
    add_blue(service.start({}), "--guid", GUID)
    connect_control_clients(service, 70, b"")
    service.run_cli("vf", "suspend", "blue")


def test_traces_do_not_block_suspend(service):
    add_blue(service.start({}), "--guid", GUID)
    clients = connect_control_clients(service, 64, b'{"command": "trace"}\n')
    service.run_cli("vf", "suspend", "blue")
    codes = [json.loads(client.recv(4096).partition(b"\n")[0]).get("code") for client in clients]
    assert (codes.count(None), codes.count("busy")) == (48, 16)


def test_unread_responses_are_bounded_and_do_not_block_suspend(tmp_path):
    with EchoDaemon(tmp_path) as daemon:
        daemon.start(make_numbered_vfs(640))
        assert len(json.dumps(daemon.get_status(), separators=",:")) > 256 << 10
        initial_bytes = daemon.get_live_heap_bytes()
        for client in connect_control_clients(daemon, 64, b'{"command": "status"}\n'):
            client.recv(1, socket.MSG_PEEK)
        assert daemon.get_live_heap_bytes() - initial_bytes < 12 << 20
        daemon.run_cli("vf", "suspend", "vf0")
