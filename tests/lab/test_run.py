"""`madtun run`, whose VFs last as long as its command, and `madtun env`."""
import json
import os
import pty
import select
import shutil
import signal
import socket
from pathlib import Path

import pytest

from support.process import TIMEOUT_SECONDS, wait_until
from support.users import Users, needs_root

GUID = "0x0002c903aa000001"
RUN = ("madtun", "run", "--pkeys", "0x8010")


@pytest.fixture
def service(lab, daemon):
    return daemon.start({}, {"ib0": {}})


@pytest.fixture
def rails(lab, make_daemon):
    """A service with three ports."""
    ports = {f"ib{index}": {"device": f"ibsim{index}"} for index in range(3)}
    return make_daemon("hyp1,hyp2,peer").start({}, ports)


def list_vf_names(daemon):
    return [vf["name"] for vf in daemon.get_status()["vfs"]]


def wait_until_deleted(daemon):
    stored = daemon.directory / "state/vfs.json"
    wait_until(lambda: not list_vf_names(daemon) and not json.loads(stored.read_text())["vfs"]
               and not any(daemon.runtime_dir.glob("leases/*"))
               and daemon.get_status()["ports"][0]["guid_slots_used"] == 1,
               lambda: f"the deletion of the VFs: {daemon.get_status()}")


def start_job(daemon, *options, script="echo started; exec sleep 1000"):
    job = daemon.operator.spawn(*RUN, *options, "--", "sh", "-c", script)
    job.wait_for(lambda: "started" in job.stdout_text, "the command")
    return job


def find_lease_holder(daemon):
    """Returns the PID of the only process that has a FIFO of `daemon` as its standard input."""
    def is_holder(process):
        try:
            return (process / "fd/0").readlink().parent == daemon.runtime_dir / "leases"
        except OSError:
            return False
    [process] = filter(is_holder, Path("/proc").glob("[0-9]*"))
    return int(process.name)


def test_command_has_an_active_vf_until_it_exits(service):
    script = 'saquery && madtun vf show --json "$MADTUN_VF_NAMES" >&2; exit 7'
    result = service.operator.run(*RUN, "--name", "job", "--", "sh", "-c", script, check=False)
    assert result.returncode == 7 and "blue1" in result.stdout and "red1" not in result.stdout
    vf = json.loads(result.stderr)
    assert (vf["name"], vf["state"], vf["pkeys"]) == ("job-ib0", "active", ["0x8010"])
    assert vf["managed_by"].startswith("run:")
    wait_until_deleted(service)
    assert "vf job-ib0: removed at the exit of its process" in service.log


def test_name_and_guid_can_be_reused_at_once(service):
    for _ in range(5):
        assert GUID in service.operator.run(*RUN, "--name", "job", "--guid", GUID, "--",
                                            "ibstat").stdout


def test_last_guid_slot_can_be_reused_at_once(service):
    slot_count = wait_until(lambda: service.get_status()["ports"][0]["guid_slots"], "the table")
    vfs = {f"vf{index}": {} for index in range(slot_count - 2)}
    service.reload(vfs, {"ib0": {}})
    service.run_cli("vf", "wait", *vfs)
    for _ in range(5):
        service.operator.run(*RUN, "--", "true")
    start_job(service)
    assert "GUID table is full" in service.operator.run(*RUN, "--", "true", check=False).stderr


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signal_ends_command_and_vfs(service, signal_number):
    assert start_job(service).stop(signal_number) == -signal_number
    wait_until_deleted(service)


def test_vfs_outlast_a_handled_signal_but_not_the_command(service):
    """The command's child keeps running, with every descriptor that it has inherited."""
    job = start_job(service, script="""
        trap 'ibstat; exit 3' TERM; sleep 1000 & echo started $!; wait""")
    child = int(job.stdout_text.split()[1])
    service.callback(os.kill, child, signal.SIGKILL)
    assert job.stop() == 3 and "State: Active" in job.stdout_text
    wait_until_deleted(service)


def test_terminal_stops_resumes_and_interrupts_the_command(service):
    master, slave = pty.openpty()
    service.callback(os.close, master)
    shell = service.operator.spawn("setsid", "--ctty", "bash", "--norc", "+o", "history", "-i",
                                   stdin=slave, stdout=slave, stderr=slave)
    service.callback(shell.stop, signal.SIGHUP)
    os.close(slave)

    def type_and_expect(keys, expected):
        os.write(master, keys.encode())
        output = b""
        while expected.encode() not in output:
            assert select.select([master], [], [], TIMEOUT_SECONDS)[0], output
            output += os.read(master, 4096)
    type_and_expect(" ".join(RUN) + " -- sh -c 'echo $((6 * 7))th; exec tr a-z A-Z'\n", "42th")
    type_and_expect("\x1a", "Stopped")
    assert len(list_vf_names(service)) == 1
    type_and_expect("fg\n", "A-Z'\r\n")
    type_and_expect("input\n", "INPUT")
    os.write(master, b"\x03")
    wait_until_deleted(service)
    type_and_expect("echo status $?\n", "status 130")


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL])
def test_vfs_outlast_restarts_of_the_service(service, stop_signal):
    job = start_job(service, "--name", "job")
    guid = service.get_vf_status("job-ib0")["guid"]
    service.run_cli("vf", "set", "job-ib0", "--rate", 100)
    for _ in range(2):
        service.process.stop(stop_signal)
        service.start().wait_for("job-ib0", state="active", guid=guid)
    assert "job-ib0" not in service.run_cli("vf", "export").stdout
    job.stop(signal.SIGKILL)
    wait_until_deleted(service)


@pytest.mark.parametrize("is_reboot", [False, True], ids=["exit", "reboot"])
def test_vfs_never_return_if_command_ends_while_service_is_stopped(service, is_reboot):
    job = start_job(service, "--name", "job")
    holder = os.pidfd_open(find_lease_holder(service))
    service.callback(os.close, holder)
    service.kill()
    if is_reboot:
        signal.pidfd_send_signal(holder, signal.SIGKILL)
        shutil.rmtree(service.runtime_dir)
    job.stop(signal.SIGKILL)
    assert select.select([holder], [], [], TIMEOUT_SECONDS)[0], "the lease holder must exit"
    wait_until_deleted(service.start())
    assert "job-ib0" not in service.log


def test_vf_that_cannot_become_active_fails_without_the_timeout(service):
    """Host.run() itself times out long before --timeout."""
    def run_failing(*options):
        result = service.run_cli("run", "--json", "--timeout", 3600, *options, "--", "echo", "ran",
                                 check=False)
        assert result.returncode == 1 and json.loads(result.stdout)["code"] == "not_active"
        return result.stderr
    assert "P_Key 0x8030 is missing from the port" in run_failing("--pkeys", "0x8030")
    assert "as a duplicate" in run_failing("--guid", "0x0002c90300000401")
    wait_until_deleted(service)


def test_missing_command_leaves_no_vf(service):
    result = service.operator.run(*RUN, "--", "no-such-command", check=False)
    assert result.returncode != 0 and "cannot run no-such-command" in result.stderr
    wait_until_deleted(service)


@needs_root
def test_operator_who_is_not_root_owns_the_vfs(lab, daemon):
    users, group = Users(daemon), 61001
    daemon.settings["control_group"] = group
    daemon.start({}, {"ib0": {}})
    assert "State: Active" in users.get_cli_host(61002, group).run(*RUN[1:], "--", "ibstat").stdout
    result = users.get_cli_host(61003).run(*RUN[1:], "--", "true", check=False)
    assert "Permission denied" in result.stderr


def get_vf_keys(daemon, *options):
    """Returns the configured keys of each VF of `madtun run`, by VF name."""
    script = 'IFS=,; exec madtun vf wait --json $MADTUN_VF_NAMES'
    result = daemon.run_cli("run", "--name", "job", *options, "--", "sh", "-c", script)
    return {vf["name"]: vf["asked"] for vf in json.loads(result.stdout)["vfs"]}


def test_keys_apply_to_all_ports_or_to_the_named_ones(rails):
    assert list(get_vf_keys(rails)) == list(get_vf_keys(rails, "--port", "all")) == [
        "job-ib0", "job-ib1", "job-ib2"]
    keys = get_vf_keys(rails, "--port", "ib2,ib0", "--rate", 7, "--guid", f"ib0={GUID}",
                       "--pkeys", "ib0=0x8010,0x8020,ib2=0x7fff", "--managed-by", "a=b")
    assert [(name, vf["port"], vf["rate"], vf["guid"], vf["pkeys"], vf["managed_by"])
            for name, vf in keys.items()] == [
        ("job-ib2", "ib2", 7, "auto", ["0x7fff"], "a=b"),
        ("job-ib0", "ib0", 7, GUID, ["0x8010", "0x8020"], "a=b")]


def test_invalid_flags_add_no_vf(rails):
    start_job(rails, "--name", "other", "--port", "ib0")
    errors = {
        "--port ib9": 'port: invalid port "ib9"; expected one of ib0, ib1, ib2',
        "--port ib0,ib0": "port ib0 is given twice",
        "--port ib0 --pkeys ib1=0x8010": 'pkeys: invalid port "ib1"; expected one of ib0',
        f"--guid {GUID}": "is a duplicate of vf", "--rate ib2=fast": "-ib2: rate",
        "--name ../x": "is not valid", "--name other --port ib1": "another process has"}
    for options, message in errors.items():
        result = rails.run_cli("run", *options.split(), "--", "true", check=False)
        assert result.returncode == 1 and message in result.stderr, result.stderr
    assert list_vf_names(rails) == ["other-ib0"]


def test_many_concurrent_commands_each_get_their_vfs(rails):
    jobs = [rails.operator.spawn(*RUN, "--guid", "shared", "--", "true") for _ in range(20)]
    assert [job.wait() for job in jobs] == [0] * len(jobs), [job.stderr_text for job in jobs]
    wait_until_deleted(rails)


def test_waiting_clients_do_not_exhaust_operator_slots(service):
    service.run_cli("vf", "add", "blue", "--pkeys", "0x8010")
    service.run_cli("vf", "suspend", "blue")
    clients = [service.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(100)]
    for client in clients:
        client.connect(str(service.runtime_dir / "control.sock"))
        client.sendall(b'{"command": "vf wait", "vfs": ["blue"], "timeout_ms": 3600000}\n')
    service.run_cli("vf", "resume", "blue")
    for client in clients:
        assert json.loads(client.makefile().readline())["result"]["vfs"][0]["state"] == "active"


def test_env_gives_a_shell_the_variables_of_exec(lab, daemon):
    daemon.start_and_wait_active({"blue": {"guid": GUID}, "red": {}})
    host = daemon.operator.with_env(APPTAINER_BIND="/it's $(here)")
    variables = json.loads(host.run("madtun", "env", "--json", "blue,red").stdout)
    in_shell = host.run("sh", "-c", 'eval "$(madtun env blue,red)"; ibstat >&2; env')
    under_exec = host.run("madtun", "exec", "--no-namespace", "blue,red", "--", "env")
    assert GUID in in_shell.stderr and {"LD_PRELOAD", "MADTUN_SOCKET"} <= set(variables)
    lines = {f"{name}={value}" for name, value in variables.items()}
    assert lines <= set(in_shell.stdout.splitlines()) & set(under_exec.stdout.splitlines())
    assert set(host.run("madtun", "env", "--unquoted", "blue,red").stdout.splitlines()) == {
        "export " + line for line in lines}
    # Slurm runs the task prolog for a batch script, and again for each of its steps.
    repeated = json.loads(host.with_env(**variables).run("madtun", "env", "--json",
                                                         "blue,red").stdout)
    assert {**repeated, "LD_PRELOAD": ""} == {**variables, "LD_PRELOAD": ""}
    result = host.run("madtun", "env", "blue,absent", check=False)
    assert (result.returncode, result.stdout) == (1, "")
