"""The CDI spec, and podman containers that receive their VFs through it."""
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from support.containers import Podman, assemble_root, write_spec
from support.lab import NODES
from support.process import BUILD, wait_until
from support.sanitizers import find_asan_runtime

VFS = {"blue": {"guid": "0x0002c903aa000001", "pkeys": [0x8010, 0x7fff]},
       "red": {"guid": "0x0002c903aa000002", "pkeys": [0x8020, 0x7fff]}}


def configure(daemon, vfs, cdi_file="run/cdi/madtun.json"):
    daemon.configure(vfs)
    daemon.config.write_text(f'cdi_file = "{cdi_file}"\n' + daemon.config.read_text())
    return daemon.directory / cdi_file


def read_device_names(spec):
    return [device["name"] for device in json.loads(spec.read_text())["devices"]]


def test_cdi_file_tracks_vf_changes(lab, daemon):
    spec = configure(daemon, VFS)
    daemon.start()
    wait_until(spec.exists, "the CDI spec file")
    assert read_device_names(spec) == ["blue", "red"]
    daemon.run_cli("vf", "add", "green")
    assert read_device_names(spec) == ["blue", "red", "green"]
    assert spec.read_text() == daemon.run_cli("cdi").stdout
    assert "odd- is omitted from the CDI spec" in daemon.run_cli("vf", "add", "odd-").stderr

    moved_spec = configure(daemon, {}, "moved.json")
    daemon.run_cli("reload")
    assert read_device_names(moved_spec) == ["green"] and not spec.exists()
    daemon.run_cli("vf", "del", "green")
    assert not moved_spec.exists()
    assert "no VF is available" in daemon.run_cli("cdi", check=False).stderr


def test_unwritable_cdi_file_does_not_block_vf(lab, daemon):
    configure(daemon, {}, "madtun.toml/spec.json")
    assert "warning: cdi_file: cannot" in daemon.start().run_cli("vf", "add", "green").stderr
    daemon.wait_for("green", state="active")


@pytest.fixture
def podman(daemon, tmp_path_factory):
    return Podman(tmp_path_factory.mktemp("pod"), daemon)


def test_two_containers_each_see_only_their_vf(lab, daemon, podman, tmp_path):
    spec = configure(daemon, VFS)
    daemon.start()
    wait_until(spec.exists, "the CDI spec file")
    tools = ("find", "rm", "ibstat", "saquery", "ibstatus", "cat", "sed")
    containers = {name: podman.start_shell(spec, name, assemble_root(tmp_path / name, *tools))
                  for name in VFS}

    def expect_isolated_view(name, other_name):
        container = containers[name]
        daemon.wait_for(name, state="active")
        assert f"Port GUID: {VFS[name]['guid']}" in container.run("ibstat")
        nodes = container.run("saquery")
        lids = set(map(int, re.findall(r"^\s*lid\.+(\d+)", nodes, re.MULTILINE)))
        assert NODES[name + "1"].lid in lids and NODES[other_name + "1"].lid not in lids, nodes
        assert VFS[other_name]["guid"] not in nodes

        socket_path = f"/run/madtun/vf/{name}/madtun.sock"
        assert container.run("find / -path /proc -prune -o -path /sys -prune "
                             "-o '(' -type s -o -name 'umad*' ')' -print").split() == [socket_path]
        assert "Read-only" in container.run(f"rm {socket_path}")
        assert "Read-only" in container.run("(: >>$MADTUN_LIBRARY)")

        wait_until(lambda: "4: ACTIVE" in container.run("ibstatus madtun0"),
                   "sysfs to show the port as active")
        assert f"c903:aa00:{VFS[name]['guid'][-4:]}" in container.run("ibstatus madtun0")
        assert "Read-only" in container.run("(: >/sys/class/infiniband/madtun0/node_desc)")
        assert "Read-only" in container.run("(: >/sys/class/infiniband/other)")
        assert container.run("echo /sys/class/net/*").split() == ["/sys/class/net/lo"]

    for stop_service in (None, daemon.stop, daemon.kill):
        if stop_service:
            stop_service()
            daemon.start()
        expect_isolated_view("blue", "red")
        expect_isolated_view("red", "blue")


def test_container_keeps_ld_preload_and_starts_without_service(lab, daemon, podman, tmp_path):
    daemon.start_and_wait_active({"blue": {**VFS["blue"], "device_name": "mlx5_0"}}) \
        .get_vf_host("blue").run("ibstat")
    spec, root = write_spec(daemon), assemble_root(tmp_path / "root", "cat", "ibstat")
    shutil.copy(next(Path("/usr/lib").glob("*/libBrokenLocale.so.1")), root / "own.so")
    daemon.stop()
    container = podman.start_shell(spec, "blue", root, "--env", "LD_PRELOAD=/own.so", "--read-only")
    assert "/own.so" in container.run("cat /proc/self/maps")
    assert container.run("cat /sys/class/infiniband/mlx5_0/ports/1/state") == "1: DOWN\n"
    daemon.start().wait_for("blue", state="active")
    assert "State: Active" in container.run("ibstat mlx5_0")


# Prints "hello", followed by the VF's device name if libibumad's symbols are available.
MUSL_PROGRAM = r"""
#include <dlfcn.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

int main(void) {
  struct stat file;
  char name[20] = "";
  int (*names)(char*, int) = dlsym(RTLD_DEFAULT, "umad_get_cas_names");
  if (names) names(name, 1);
  if (fork() == 0) _exit(0);
  if (fstat(dup(1), &file) != 0) return 1;
  return printf("hello%s%s\n", *name ? " " : "", name) < 0;
}
"""


def test_musl_program_runs_with_cdi_device(lab, daemon, podman, tmp_path):
    root = tmp_path / "root"
    for directory in ("etc", "lib"):
        (root / directory).mkdir(parents=True)
    shutil.copy(next(Path("/lib").glob("ld-musl-*.so.1")), root / "lib")
    subprocess.run(["musl-gcc", "-x", "c", "-o", root / "hello", "-"], input=MUSL_PROGRAM,
                   text=True, check=True)
    spec = write_spec(daemon.start_and_wait_active(VFS))
    result = podman.run(spec, "blue", root, "/hello")
    assert (result.stdout, result.stderr) == ("hello\n", "")

    if find_asan_runtime():
        pytest.skip("the sanitizer's libraries need glibc")
    preload = ("--env", "LD_PRELOAD=/run/madtun/libmadtun-umad.so:/rdmacm.so")
    shutil.copy(BUILD / "lib/libmadtun-rdmacm.so", root / "rdmacm.so")
    result = podman.run(spec, "blue", root, "/hello", options=preload)
    assert (result.stdout, result.stderr) == ("hello madtun0\n", "")
