"""A guest keeps its VF, whatever it does to its environment and whatever it starts."""
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support.containers import Podman, assemble_root, write_spec
from support.daemon import Daemon
from support.process import BUILD, ROOT
from support.sanitizers import find_asan_runtime
from support.users import Users, needs_root

pytestmark = [needs_root,
              pytest.mark.skipif(bool(find_asan_runtime()),
                                 reason="a cleared environment lacks the sanitizer's runtime"),
              pytest.mark.not_on_kernel("tests/vm/test_guest_devices.py covers real devices")]

TENANT, PROJECT_GROUP = 61001, 61002
GUIDS = ["0x0002c903aa000001", "0x0002c903aa000002"]
VFS = {name: {"guid": guid, "owner": str(TENANT)} for name, guid in zip(("blue", "red"), GUIDS)}
IBSTAT = shutil.which("ibstat", path="/usr/sbin:/usr/bin")
LIST_GUIDS = "ibstat -p madtun0; ibstat -p madtun1; cd /sys/class/infiniband; echo *"
EXPECTED_OUTPUT = [*GUIDS, "madtun0", "madtun1"]


@pytest.fixture(scope="module")
def users(module_lab, tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("hyp1"), module_lab.get_node("hyp1").env) as daemon:
        users = Users(daemon)
        users.service = daemon.start_and_wait_active(VFS)
        yield users


@pytest.fixture(scope="module")
def own_library():
    return next(Path("/usr/lib").glob("*/libBrokenLocale.so.1"))


@pytest.mark.parametrize("uid", [0, TENANT])
def test_command_keeps_vfs_without_environment(users, uid):
    result = users.get_cli_host(uid).run("exec", "blue,red", "--", "env", "-i", "/bin/sh", "-c",
                                         f"PATH=/usr/sbin; {LIST_GUIDS}")
    assert (result.stdout.split(), result.stderr) == (EXPECTED_OUTPUT, "")
    assert GUIDS[0] not in users.service.operator.run(IBSTAT, check=False).stdout


def test_exec_finds_libraries_after_its_namespace_ends(users, tmp_path):
    """The prefix is a mount point, and madtun is the only process of the outer namespace."""
    script = 'mount --bind "$0" "$1" && exec "$1/bin/madtun" exec blue -- ibstat -p'
    result = users.service.operator.run("unshare", "--mount", "sh", "-c", script, users.directory,
                                        tmp_path)
    assert result.stdout.split() == GUIDS[:1]


def test_set_user_id_program_keeps_vf_and_ignores_variable(users):
    program = shutil.copy(IBSTAT, users.directory / "ibstat")
    program.chmod(0o4755)
    result = users.get_cli_host(0).run(
        "exec", "blue", "--", "setpriv", f"--reuid={TENANT}", "env",
        f"MADTUN_SOCKET={users.service.get_vf_status('red')['socket']}", program, "-p")
    assert result.stdout.split() == GUIDS[:1]


def test_user_namespace_keeps_ids_and_reports_what_it_prevents(users):
    directory = users.directory / "files"
    directory.mkdir()
    (directory / "shared").write_text("text")
    os.chown(directory, TENANT, TENANT)
    os.chown(directory / "shared", 0, PROJECT_GROUP)
    (directory / "shared").chmod(0o640)
    set_id_program = shutil.copy("/usr/bin/id", directory / "id")
    set_id_program.chmod(0o4755)
    tenant = users.get_cli_host(TENANT, PROJECT_GROUP)

    def run_in_guest(script, *options):
        return tenant.run("exec", *options, "blue", "--", "sh", "-ec", f"cd {directory}; {script}")

    result = run_in_guest("id -u; id -g; cp shared copy")
    assert (result.stdout.split(), result.stderr) == ([str(TENANT)] * 2, "")
    assert (directory / "copy").stat().st_uid == TENANT
    assert "cp cannot give a file another owner or group" in run_in_guest("cp -p shared a").stderr
    assert "id runs without its set-user-ID" in run_in_guest("./id -u").stderr

    result = run_in_guest("./id -u; cp -p shared b; ibstat -p", "--no-namespace")
    assert (result.stdout.split(), result.stderr) == (["0", GUIDS[0]], "")
    assert (directory / "b").stat().st_gid == PROJECT_GROUP


def test_container_keeps_vf_and_preload_list_without_environment(users, own_library, tmp_path):
    root = assemble_root(tmp_path / "root", "cat", "env", "ibstat")
    shutil.copy(own_library, root / "own.so")
    (root / "etc/ld.so.preload").write_text("/own.so\n")
    container = Podman(tmp_path, users.service).start_shell(write_spec(users.service), "red", root,
                                                            "--read-only")
    assert container.run("env -i /bin/ibstat -p").split() == GUIDS[1:]
    assert container.run_exec("ibstat", "-p").split() == GUIDS[1:]
    assert "/own.so" in container.run_exec("cat", "/proc/self/maps")
    assert "Read-only" in container.run("(: >>/etc/ld.so.preload)")
    assert (root / "etc/ld.so.preload").read_text() == "/own.so\n"


def test_container_loses_host_nodes_and_preloads_rdma_cm_of_any_device(users, tmp_path):
    """The options imitate a privileged container, and an earlier device that has rdma_cm."""
    options = [f"--volume={BUILD}/lib/libmadtun-rdmacm.so:/run/madtun/libmadtun-rdmacm.so:ro",
               *(f"--device=/dev/null:/dev/infiniband/{node}"
                 for node in ("umad0", "issm0", "rdma_cm", "uverbs0"))]
    result = Podman(tmp_path, users.service).run(
        write_spec(users.service), "red", assemble_root(tmp_path / "root", "cat"), "sh", "-ec",
        "cd /dev/infiniband; echo *; cat uverbs0 /etc/ld.so.preload", options=options)
    assert result.stdout.split() == ["uverbs0", "/run/madtun/libmadtun-rdmacm.so",
                                     "/run/madtun/libmadtun-umad.so"]


def test_hook_does_not_follow_symlinked_preload_list(users, own_library, tmp_path):
    root = assemble_root(tmp_path / "root", "cat", "ibstat")
    host_file = tmp_path / "host_file"
    host_file.write_text("/host.so\n")
    (root / "etc/ld.so.preload").symlink_to(host_file)
    result = Podman(tmp_path, users.service).run(write_spec(users.service), "red", root, "sh", "-c",
                                                 "cat /etc/ld.so.preload; ibstat -p")
    assert result.stdout.split() == ["/run/madtun/libmadtun-umad.so", GUIDS[1]]


def test_musl_program_gets_vf_without_preload(users, tmp_path):
    root = tmp_path / "root"
    for directory in ("etc", "lib", "usr/lib"):
        (root / directory).mkdir(parents=True)
    shutil.copy(next(Path("/lib").glob("ld-musl-*.so.1")), root / "lib")
    (root / "usr/lib/libibumad.so.3").symlink_to("libibumad.so.3.2")
    (root / f"etc/ld-musl-{os.uname().machine}.path").write_text("/lib:/usr/lib\n")

    def compile_source(source, *options):
        subprocess.run(["musl-gcc", "-x", "c", "-", "-x", "none", *options], input=source,
                       text=True, check=True)
    compile_source("int umad_get_cas_names(char* names, int max) { return 0; }", "-shared",
                   "-Wl,-soname,libibumad.so.3", "-o", root / "usr/lib/libibumad.so.3.2")
    compile_source("""int umad_get_cas_names(char*, int), puts(const char*);
        int main(void) { char name[20] = ""; umad_get_cas_names(name, 1); puts(name); }""",
                   root / "usr/lib/libibumad.so.3", "-o", root / "program")
    result = Podman(tmp_path, users.service).run(write_spec(users.service), "red", root, "/program")
    assert (result.stdout, result.stderr) == ("madtun0\n", "")


@pytest.fixture(scope="module")
def apptainer(users):
    """The command that runs a program in an image."""
    programs = subprocess.run([ROOT / "lab/fetch-apptainer"], stdout=subprocess.PIPE, text=True,
                              check=True).stdout.strip()
    image = assemble_root(users.directory / "image", "cat", "env", "ibstat")
    for directory in ("proc", "sys", "dev", "tmp", "mnt"):
        (image / directory).mkdir()
    subprocess.run(["chmod", "-R", "a+rX", image], check=True)
    return lambda *options: ("env", f"PATH={programs}:/usr/bin:/usr/sbin", "apptainer", "--quiet",
                             "exec", "--no-home", "--no-privs", *options, image)


@pytest.mark.parametrize("uid, options", [(0, ()), (0, ("--containall",)), (65534, ()),
                                          (65534, ("--containall",))])
def test_apptainer_container_gets_vfs(users, apptainer, uid, options):
    users.service.reload({name: {**keys, "owner": str(uid)} for name, keys in VFS.items()})
    script = f"{LIST_GUIDS}; env -i /bin/ibstat -l; cat /mnt/etc/passwd >/dev/null"
    result = users.get_cli_host(uid).with_env(APPTAINER_BIND="/:/mnt", HOME="/tmp").run(
        "exec", "blue,red", "--", *apptainer(*options), "sh", "-ec", script)
    users.service.reload(VFS)
    assert result.stdout.split() == [*EXPECTED_OUTPUT, "madtun0", "madtun1"]
    assert "ld.so" not in result.stderr
