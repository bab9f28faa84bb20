"""The packages in a minimal Debian 12, which lacks the compiler's runtime.

The build host's loader finds that runtime by itself, so no other test can detect its absence.
"""
import os
import shutil
import subprocess

import pytest

from support.host import Host
from support.process import BUILD

GUID = "0x0002c903aa000001"
# $0 is the root. The programs find their libraries through /proc/self/exe.
ENTER_ROOT = ('mount -t proc proc "$0/proc" && mount --rbind /dev "$0/dev" && '
              'exec chroot "$0" "$@"')

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="chroot needs root")


@pytest.fixture(scope="module")
def debian_root(tmp_path_factory):
    """apt installs both packages in it, with their declared dependencies and nothing else."""
    root = tmp_path_factory.mktemp("debian") / "root"
    packages = [*BUILD.glob("madtun_*.deb"), *BUILD.glob("madtun-dra_*.deb")]
    assert len(packages) == 2, "run: ./run test --images"
    subprocess.run(["mmdebstrap", "--variant=essential", "--include=infiniband-diags",
                    "--hook-dir=/usr/share/mmdebstrap/hooks/file-mirror-automount",
                    *(f"--include={package}" for package in packages), "bookworm", root],
                   check=True)
    shutil.copy(BUILD / "lib/libmadtun-sim.so", root)
    yield root
    shutil.rmtree(root)


@pytest.fixture
def debian_host(debian_root, lab, tmp_path):
    env = {**lab.get_node("hyp1").env, "PATH": "/usr/sbin:/usr/bin", "LD_PRELOAD": ""}
    return Host(tmp_path, env, lab, ("unshare", "--mount", "sh", "-c", ENTER_ROOT, debian_root))


def test_service_routes_saquery_of_vf(debian_root, debian_host):
    (debian_root / "etc/madtun/madtun.toml").write_text(
        f'[vf.blue]\nguid = "{GUID}"\npkeys = [0x8010]\n')
    service = debian_host.spawn("env", "LD_PRELOAD=/libmadtun-sim.so", "madtund")
    service.wait_for((debian_root / "run/madtun/vf/blue").exists, "the VF's directory existed")
    debian_host.run("madtun", "vf", "wait", "blue")
    assert GUID in debian_host.run("madtun", "exec", "blue", "--", "ibstat").stdout
    nodes = debian_host.run("madtun", "exec", "blue", "--", "saquery", "-t", "20000").stdout
    assert "blue1" in nodes and "red1" not in nodes


def test_exceptions_of_debian_libraries_are_caught(debian_root, debian_host):
    """With a second C++ runtime in the process, one that toml++ or Boost throws would abort it."""
    (debian_root / "invalid.toml").write_text("[vf.blue\n")
    result = debian_host.run("madtund", "--check", "--config", "/invalid.toml", check=False)
    assert result.returncode > 0 and "invalid.toml:1" in result.stderr
    result = debian_host.run("madtun", "status", "--no-such-option", check=False)
    assert result.returncode > 0 and "--no-such-option" in result.stderr


@pytest.mark.parametrize("program", ["madtun-agent", "madtun-dra"])
def test_program_starts(debian_host, program):
    assert debian_host.run(program, "--version").stdout.startswith(program)


def test_program_in_driver_image_starts(debian_root, debian_host):
    debian_host.run("sh", "-ec", """
        /usr/share/madtun-dra/build-image /image.tar
        mkdir -p /image/proc && tar -xOf /image.tar layer.tar | tar -xC /image""")
    version = debian_host.run("sh", "-ec", """
        mount -t proc proc /image/proc
        chroot /image /var/lib/madtun-dra/bin/madtun-dra --version""").stdout
    assert version.startswith("madtun-dra ")


def test_copyright_file_names_bundled_runtime(debian_root):
    text = (debian_root / "usr/share/doc/madtun/copyright").read_text()
    assert "libstdc++" in text and "Runtime Library" in text
