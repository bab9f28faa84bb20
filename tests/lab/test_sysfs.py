"""VF discovery by programs other than the stock tools: dlopen, and /sys/class/infiniband."""
import fnmatch
import os
import re
import select
import shutil
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress

import pytest

from support.daemon import Daemon
from support.lab import format_partitions
from support.process import wait_until

BLUE = {"guid": "0x0002c903aa000001", "pkeys": [0x8010, 0x7fff]}
VFS = {"blue": BLUE, "named": {"device_name": "mlx5_0"}, "idle": {}}
DEVICES = "/sys/class/infiniband"

needs_namespaces = pytest.mark.skipif(
    subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode != 0,
    reason="cannot create a mount namespace as this user")


@pytest.fixture(scope="module")
def service(module_lab, tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("hyp1"), module_lab.get_node("hyp1").env) as daemon:
        yield daemon.start_and_wait_active(VFS)


def test_dlopen_of_libibumad_finds_vf(service):
    program = ("import ctypes; names = ctypes.create_string_buffer(80); "
               "print(ctypes.CDLL('libibumad.so.3').umad_get_cas_names(names, 4), names.value)")
    assert service.get_vf_host("named").run(sys.executable, "-c", program).stdout == "1 b'mlx5_0'\n"


def test_stock_tools_accept_configured_device_name(service):
    result = service.get_vf_host("named").run("ibstat", "mlx5_0")
    assert "State: Active" in result.stdout and result.stderr == ""
    assert service.get_vf_host("named").run("saquery", "-C", "madtun0", check=False).returncode != 0


@pytest.mark.parametrize("name", ["", "a/b", "..", "-x", "two words", "x" * 20])
def test_invalid_device_name_is_refused(service, name):
    result = service.run_cli("vf", "add", "odd", f"--device-name={name}", check=False)
    assert result.returncode != 0 and "device" in result.stderr


@needs_namespaces
def test_vf_is_visible_in_guest_sysfs_only(service):
    host_classes = os.listdir("/sys/class")
    output = service.get_vf_host("blue").run("ibstatus", "madtun0").stdout
    for expected_text in ("fe80:0000:0000:0000:0002:c903:aa00:0001", "0x2", "4: ACTIVE",
                          "5: LinkUp"):
        assert expected_text in output
    blue = service.get_vf_host("blue")
    assert blue.run("cat", f"{DEVICES}/madtun0/node_desc").stdout.strip() == (
        blue.run("smpquery", "-D", "nodedesc", "0").stdout.rpartition("..")[2].strip())
    assert set(blue.run("ls", "/sys/class").stdout.split()) == {*host_classes, "infiniband",
                                                                "infiniband_mad"}
    assert blue.run("cat", "/sys/class/net/lo/ifindex").stdout == "1\n"
    assert os.listdir("/sys/class") == host_classes and not os.path.lexists(f"{DEVICES}/madtun0")
    assert os.listdir(service.runtime_dir / "vf/idle") == ["madtun.sock"]


@needs_namespaces
def test_sysfs_overlay_hides_real_devices_and_outer_vf(service):
    """Mount propagation is shared, so the last line would list any mount leaked by `exec`."""
    script = f"""
        mount --make-rshared /sys && mount -t tmpfs classes /sys/class && mkdir {DEVICES}
        cd {DEVICES} && ln -s ../../devices/system mlx5_0 && ln -s ../../devices/system mlx5_1
        madtun exec blue -- sh -c 'echo {DEVICES}/* {DEVICES}/*/ports'
        madtun exec blue -- madtun exec named -- sh -c 'echo {DEVICES}/* {DEVICES}/*/ports'
        echo {DEVICES}/*"""
    operator = service.host.with_env(LD_PRELOAD="", MADTUN_RUNTIME_DIR=str(service.runtime_dir))
    output = operator.run("unshare", "--mount", "sh", "-ec", script).stdout
    assert output.replace(DEVICES + "/", "").splitlines() == [
        "madtun0 madtun0/ports", "mlx5_0 mlx5_0/ports", "mlx5_0 mlx5_1"]


@needs_namespaces
def test_exec_works_without_mount_namespace(service):
    operator = service.host.with_env(LD_PRELOAD="", MADTUN_RUNTIME_DIR=str(service.runtime_dir))
    result = operator.run("setpriv", "--bounding-set", "-sys_admin", "madtun", "exec", "blue", "--",
                          "sh", "-c", f"ibstat -l; test ! -e {DEVICES}/madtun0")
    assert result.stdout == "madtun0\n"
    # The warning is for a host whose devices the command could open.
    assert bool(result.stderr) == os.path.exists("/dev/infiniband/umad0")


# The formats of the kernel's drivers/infiniband/core/sysfs.c, by path pattern.
GUID_FORMAT = r"[0-9a-f]{4}(:[0-9a-f]{4}){3}"
KERNEL_FORMATS = {
    "node_type": "1: CA", "*_guid": GUID_FORMAT, "node_desc": ".{1,64}", "fw_ver": ".+",
    "ports/1/state": "4: ACTIVE", "ports/1/phys_state": "5: LinkUp", "ports/1/*lid": "0x[0-9a-f]+",
    "ports/1/lid_mask_count": r"\d+", "ports/1/sm_sl": r"\d+", "ports/1/cap_mask": "0x[0-9a-f]{8}",
    "ports/1/rate": r"\d+(\.5)? Gb/sec \(\d+X [A-Z]DR\)", "ports/1/link_layer": "InfiniBand",
    "ports/1/gids/*": f"{GUID_FORMAT}:{GUID_FORMAT}", "ports/1/gid_attrs/types/*": "IB/RoCE v1",
    "ports/1/pkeys/*": "0x[0-9a-f]{4}", "ports/1/counters/*": r"\d+",
    "hca_type": ".+", "hw_rev": ".+", "board_id": ".+"}  # Each driver formats these three.


@needs_namespaces
def test_every_file_has_kernel_format(service):
    output = service.get_vf_host("blue").run("sh", "-c", f"cd {DEVICES}/madtun0; grep -r ''").stdout
    files = dict(line.split(":", 1) for line in output.splitlines())
    for pattern, text_format in KERNEL_FORMATS.items():
        names = fnmatch.filter(files, pattern)
        assert names, pattern
        for name in names:
            assert re.fullmatch(text_format, files.pop(name)), name
    assert files == {}


@needs_namespaces
@pytest.mark.not_on_kernel("the VM's adapter has no board_id, which makes the collector fail")
def test_node_exporter_reports_vf(service):
    with socket.create_server(("127.0.0.1", 0)) as port_reservation:
        address = "127.0.0.1:%d" % port_reservation.getsockname()[1]
    exporter = service.get_vf_host("named").spawn(
        shutil.which("prometheus-node-exporter"), "--web.listen-address", address,
        "--collector.disable-defaults", "--collector.infiniband")

    def scrape():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), opener.open(f"http://{address}/metrics") as reply:
            return reply.read().decode().splitlines()
    metrics = exporter.wait_for(scrape, "a response from the exporter")
    assert 'node_scrape_collector_success{collector="infiniband"} 1' in metrics
    assert 'node_infiniband_state_id{device="mlx5_0",port="1"} 4' in metrics
    assert 'node_infiniband_link_downed_total{device="mlx5_0",port="1"} 0' in metrics
    exporter.stop()


@needs_namespaces
def test_sysfs_files_track_vf_until_deletion(lab, daemon):
    daemon.start_and_wait_active({"blue": BLUE})
    guest = daemon.get_vf_host("blue").spawn("sh", "-c", "echo ready; exec cat",
                                             stdin=subprocess.PIPE)
    guest.wait_for(lambda: guest.stdout_text, "the guest to start")

    def expect_file_content(file, expected_lines):
        def read_lines():  # A file may be deleted between glob expansion and cat.
            result = daemon.host.run("nsenter", "--target", guest.pid, "--mount", "sh", "-c",
                                     f"cd {DEVICES}/madtun0/ports/1; cat {file}", check=False)
            return (result.stdout + result.stderr).split("\n")
        wait_until(lambda: read_lines()[:-1] == expected_lines,
                   lambda: f"{file} to be {expected_lines}; actual: {read_lines()}")

    expect_file_content("pkeys/*", ["0x8010", "0x7fff"])
    lab.set_partitions(format_partitions(p0020={"hyp1": "full"}))
    expect_file_content("pkeys/*", ["0x0000", "0x7fff"])
    daemon.reload({"blue": {**BLUE, "pkeys": [0x8020], "device_name": "other"}})
    expect_file_content("pkeys/*", ["0x8020"])
    assert "other" in daemon.get_vf_host("blue").run("ls", DEVICES).stdout.split()
    daemon.stop()
    expect_file_content("state", ["1: DOWN"])
    daemon.start()
    expect_file_content("state", ["4: ACTIVE"])
    lab.run_console_command('Unlink "hyp1"')
    expect_file_content("state", ["1: DOWN"])
    daemon.reload({})
    assert not (daemon.runtime_dir / "vf/blue").exists()
    guest.stdin.close()


def test_files_of_vf_removed_during_downtime_are_deleted(lab, daemon):
    daemon.start_and_wait_active({"blue": BLUE}).get_vf_host("blue").run("ibstat")
    directory = daemon.runtime_dir / "vf/blue"
    wait_until(lambda: len(os.listdir(directory)) > 1, "the VF's sysfs files")
    daemon.kill()
    daemon.start({})
    wait_until(lambda: not directory.exists(), "deletion of the VF's directory")


def test_connect_does_not_open_device_symlinked_as_socket(service):
    """The service's user owns the socket's directory. The CDI hook connects in the same way."""
    master_fd, slave_fd = os.openpty()
    path = service.runtime_dir / "vf/idle/madtun.sock"
    path.unlink()
    path.symlink_to(os.ttyname(slave_fd))
    result = service.run_cli("ping", "idle", "--transport", "stream", "-c", 1, check=False)
    assert result.returncode == 1 and select.select([master_fd], [], [], 0)[0] == []
    for descriptor in (master_fd, slave_fd):
        os.close(descriptor)
