"""Ordinary users' jobs on a real Slurm, with the installed prolog, task prolog and epilog."""
import subprocess

import pytest

from support.containers import assemble_root
from support.host import Host
from support.process import ROOT, wait_until

SCRIPTS = "/usr/local/share/madtun/slurm"
# The test bed's PATH starts with the build tree, which its users may be unable to read.
PATH = "/usr/local/bin:/usr/bin:/usr/sbin"


def get_user_host(node, user):
    return Host(node.directory, node.env, node.cleanup, (
        *node.prefix, "setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups",
        "env", f"--chdir=/run/home/{user}", f"HOME=/run/home/{user}", f"PATH={PATH}"))


def list_vfs(service):
    return [(vf["name"], vf["managed_by"], vf["pkeys"]) for vf in service.get_status()["vfs"]]


def get_node_state(node):
    return node.run("sinfo", "--noheader", "--format", "%T").stdout.strip()


def start_batch_job(user, account, script):
    return user.run("sbatch", "--parsable", "--account", account, "--wrap", script).stdout.strip()


def wait_for_output(user, job, text):
    def read_output():
        return user.run("cat", f"slurm-{job}.out", check=False).stdout
    wait_until(lambda: text in read_output(), lambda: f"{text} in: {read_output()}")
    return read_output()


@pytest.fixture
def alice(node):
    return get_user_host(node, "alice")


@pytest.fixture
def bob(node):
    return get_user_host(node, "bob")


@pytest.fixture(autouse=True)
def expect_idle_node(node, service):
    """No test may drain the node, or leave a VF, a file or a process of the prolog."""
    yield
    wait_until(lambda: get_node_state(node) == "idle", lambda: get_node_state(node))
    wait_until(lambda: not list_vfs(service), lambda: list_vfs(service))
    assert node.run("find", "/run/madtun-slurm", "-mindepth", 1).stdout == ""
    wait_until(lambda: "madtun-lease" not in node.run("ps", "-eo", "comm").stdout,
               "the exit of the prolog's processes")


def test_jobs_get_the_partitions_of_their_accounts(service, alice, bob):
    job = start_batch_job(alice, "physics", "srun saquery && madtun status && exec sleep 1000")
    output = wait_for_output(alice, job, f"slurm-{job}-ib0")
    assert "blue1" in output and "red1" not in output
    assert list_vfs(service) == [(f"slurm-{job}-ib0", f"slurm:{job}", ["0x8010"])]

    output = bob.run("srun", "--account=biology", "--ntasks=2", "sh", "-c",
                     "saquery && madtun status").stdout
    assert output.count("red1") == 2 and "blue1" not in output and f"slurm-{job}-" not in output
    assert "Permission denied" in bob.run("madtun", "env", f"slurm-{job}-ib0", check=False).stderr
    alice.run("scancel", job)


def test_apptainer_container_of_a_job_gets_its_vf(service, alice):
    programs = subprocess.check_output([ROOT / "lab/fetch-apptainer"], text=True).strip()
    image = assemble_root(service.users.directory / "image", "saquery")
    for directory in ("proc", "sys", "dev", "tmp"):
        (image / directory).mkdir()
    subprocess.run(["chmod", "-R", "a+rX", image], check=True)
    for options in ((), ("--contain", "--cleanenv")):
        output = alice.run("env", f"PATH={programs}:{PATH}", "srun", "--account=physics",
                           "apptainer", "exec", "--no-home", *options, image, "saquery").stdout
        assert "blue1" in output and "red1" not in output


def test_crashed_job_leaves_no_vf(alice):
    result = alice.run("srun", "--account=physics", "sh", "-c", "ibstat; kill -KILL $$",
                       check=False)
    assert result.returncode != 0 and "State: Active" in result.stdout


@pytest.mark.parametrize("account", ["unlisted", "physics"])
def test_job_with_no_partition_runs_without_vf(bob, account):
    """bob is not in the group that the account physics requires."""
    output = bob.run("srun", f"--account={account}", "--ntasks=2", "sh", "-c",
                     'echo "socket=$MADTUN_SOCKET"').stdout
    assert output.count(f"gives no partition to user bob with account {account}\n") == 1
    assert output.count("socket=\n") == 2


@pytest.mark.parametrize("account, message", [
    ("absent", "P_Key 0x8030 is missing from the port"), ("typo", 'pkeys: "blue"'),
    ("short", "no group or * follows short")])
def test_misconfigured_account_fails_only_its_job(alice, account, message):
    result = alice.run("srun", f"--account={account}", "echo", "task started", check=False)
    assert result.returncode != 0 and message in result.stdout
    assert "task started" not in result.stdout


def test_job_keeps_vf_through_restart_and_ends_while_service_is_stopped(service, node, alice):
    job = start_batch_job(alice, "physics", "echo started; exec sleep 1000")
    wait_for_output(alice, job, "started")
    service.kill()
    service.start().wait_for(f"slurm-{job}-ib0", state="active")
    service.stop()
    alice.run("scancel", job)
    wait_until(lambda: get_node_state(node) == "idle", lambda: get_node_state(node))
    assert list_vfs(service.start()) == []


def test_scripts_can_be_repeated(service, node):
    def run_script(name, account="biology"):
        return node.run("env", "-i", "SLURM_JOB_ID=901", "SLURM_HET_JOB_ID=900",
                        "SLURM_JOB_UID=51102", f"SLURM_JOB_ACCOUNT={account}", f"{SCRIPTS}/{name}",
                        check=False)
    assert run_script("epilog").returncode == run_script("prolog").returncode == 0
    guid = service.get_vf_status("slurm-901-ib0")["guid"]
    assert run_script("prolog").returncode == 0
    assert service.get_vf_status("slurm-901-ib0")["guid"] == guid
    assert "export MADTUN_VF_NAMES=slurm-901-ib0" in node.run(
        "env", "-i", "SLURM_JOB_ID=900", f"{SCRIPTS}/task-prolog").stdout
    assert run_script("prolog", "unlisted").returncode == 0 and list_vfs(service) == []
    assert run_script("prolog").returncode == 0 and list_vfs(service)
    for _ in range(2):
        assert run_script("epilog").returncode == 0 and list_vfs(service) == []

    service.stop()
    result = run_script("prolog")
    assert result.returncode == 1 and "madtund is not running" in result.stderr
    assert run_script("epilog").returncode == 0
    service.start()


def test_reboot_leaves_no_vf(service, start_node):
    """The end of the node's namespaces, like a reboot, kills every process and runs no epilog."""
    with start_node() as node:
        alice = get_user_host(node, "alice")
        job = start_batch_job(alice, "physics", "echo started; exec sleep 1000")
        wait_for_output(alice, job, "started")
        assert list_vfs(service)
        service.kill()
    assert list_vfs(service.start()) == []
