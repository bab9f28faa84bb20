"""Containers with the glibc of RHEL 8 or RHEL 7, and a VF as their CDI device."""
import platform
import shutil
import subprocess

import pytest

from support.containers import Podman, write_spec
from support.daemon import Daemon
from support.lab import NODES
from support.process import BUILD, ROOT

GUID = "0x0002c903aa000001"
TOOLS = ("rdma-core", "libnl", "bash", "readline", "ncurses", "coreutils")
# Preloads the library as for a VF with rdma_cm, which would require a RoCE port.
WITH_RDMA_CM = ("--volume", f"{BUILD}/lib/libmadtun-rdmacm.so:/rdmacm.so:ro",
                "--env", "LD_PRELOAD=/rdmacm.so")

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("micromamba"),
    reason="requires x86-64, and micromamba to download old glibc versions from conda-forge")


def build_root(version, *packages):
    root = BUILD / f"root-glibc-{version}"
    subprocess.run([ROOT / "lab/old-root", version, root, *packages], check=True)
    return root


@pytest.fixture(scope="module")
def service(module_lab, tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("hyp1"), module_lab.get_node("hyp1").env) as daemon:
        yield daemon.start_and_wait_active({"blue": {"guid": GUID, "pkeys": [0x8010, 0x7fff]}})


@pytest.fixture(scope="module")
def podman(service, tmp_path_factory):
    return Podman(tmp_path_factory.mktemp("pod"), service)


@pytest.fixture(scope="module")
def rhel8(service, podman):
    container = podman.start_shell(write_spec(service), "blue", build_root("2.28", *TOOLS),
                                   *WITH_RDMA_CM)
    assert container.run("getconf GNU_LIBC_VERSION") == "glibc 2.28\n"
    return container


def test_stock_tools_use_vf_on_glibc_2_28(rhel8):
    assert f"Port GUID: {GUID}" in rhel8.run("ibstat")
    assert "4: ACTIVE" in rhel8.run("ibstatus")
    for transport in ("shm", "stream"):
        nodes = rhel8.run(f"MADTUN_TRANSPORT={transport} saquery -t 20000")
        assert "blue1" in nodes and "red1" not in nodes
    assert "(diagnostics_off)" in rhel8.run(f"MADTUN_DEBUG=1 perfquery {NODES['blue1'].lid}")


def test_library_exceptions_are_caught_on_glibc_2_28(rhel8):
    assert rhel8.run("MADTUN_DEBUG=1 MADTUN_SOCKET=/none ibstat -l") == (
        "madtun: cannot reach the VF at /none: No such file or directory\n")
    # This message requires a round trip to the service.
    assert "does not have rdma_cm" in rhel8.run("MADTUN_DEBUG=1 cat /dev/infiniband/rdma_cm")


def test_unrelated_programs_work_with_interposed_functions(rhel8):
    script = "cd /dev/shm; echo text >file; cp file copy; exec 7<copy; cat <&7; stat -c %s - <copy"
    assert rhel8.run(f"({script})") == "text\n5\n"


def test_program_on_glibc_2_17_runs_with_libraries_preloaded(service, podman):
    result = podman.run(write_spec(service), "blue", build_root("2.17"), "getconf",
                        "GNU_LIBC_VERSION", options=WITH_RDMA_CM)
    assert (result.stdout, result.stderr) == ("glibc 2.17\n", "")
