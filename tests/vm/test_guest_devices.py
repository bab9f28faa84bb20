"""The devices that a guest finds on a host with real adapters, compared with the kernel's."""
import ipaddress
import re
from pathlib import Path

import pytest

from support import vm
from support.roce import RoceService

DEVICES = "/sys/class/infiniband"
VFS = {"left": {"port": "rxe0", "gids": ["192.0.2.20", "fd00::1:20"]},
       "right": {"port": "rxe1", "gids": ["192.0.2.21"]},
       "neighbor": {"port": "rxe0", "gids": ["192.0.2.22"]},
       "plain": {"port": "rxe0", "gids": ["192.0.2.23"], "rdma_cm": False}}


@pytest.fixture(scope="module")
def service(module_host):
    vm.add_addresses(module_host, {
        "wire0": ["192.0.2.20/24", "fd00::1:20/64", "192.0.2.22/24", "192.0.2.23/24"],
        "wire1": ["192.0.2.21/24"]})
    with RoceService(module_host.env) as daemon:
        yield daemon.start_with_cm_ownership(VFS, ["rxe0", "rxe1"])


def read_files(host, pattern):
    """Returns the text of each file, by name."""
    output = host.run("sh", "-c", f"grep -sH . {pattern}", check=False).stdout
    return {Path(path).name: text for path, text in (line.split(":", 1)
                                                     for line in output.splitlines())}


def test_guest_without_uverbs_has_no_host_device(service):
    result = service.get_vf_host("plain").run(
        "env", "-i", "PATH=/usr/bin:/usr/sbin", "sh", "-c",
        f"ibstat -l; ls {DEVICES}; ls /dev/infiniband; ibv_devinfo -l; "
        "rping -s -a 192.0.2.1", check=False)
    assert result.stdout.split() == ["madtun0", "madtun0", "0", "HCAs", "found:"]
    assert result.returncode != 0 and "No RDMA devices" in result.stderr


def test_exec_without_namespace_warns_of_host_devices(service):
    result = service.operator.run("setpriv", "--bounding-set", "-sys_admin", "madtun", "exec",
                                  "plain", "--", "true")
    assert "cannot create a mount namespace" in result.stderr


def test_port_files_equal_those_of_kernel(service, host):
    actual = read_files(service.get_vf_host("plain"), f"{DEVICES}/madtun0/ports/1/*")
    assert actual == read_files(host, f"{DEVICES}/rxe0/ports/1/*") and "rate" in actual


def test_names_and_gid_indexes_are_those_of_libibverbs(service):
    guest = service.get_vf_host("left,right")
    assert guest.run("sh", "-c", f"ibstat -l; ls {DEVICES}").stdout.split() == ["rxe0", "rxe1"] * 2
    for device, name in (("rxe0", "left"), ("rxe1", "right")):
        gids = {int(index): ipaddress.ip_address(text) for index, text
                in read_files(guest, f"{DEVICES}/{device}/ports/1/gids/*").items()}
        verbs_gids = dict(re.findall(r"GID\[ *(\d+)\]:\s+(\S+),",
                                     guest.run("ibv_devinfo", "-v", "-d", device).stdout))
        own_gids = {index: gid for index, gid in gids.items() if int(gid) != 0}
        assert sorted(str(gid.ipv4_mapped or gid) for gid in own_gids.values()) == VFS[name]["gids"]
        for index, gid in own_gids.items():
            assert ipaddress.ip_address(verbs_gids[str(index)]) == gid


def test_guest_has_only_its_own_adapter_and_keeps_default_name_as_alias(service):
    guest = service.get_vf_host("right")
    assert guest.run("sh", "-c", f"ls {DEVICES}; ibv_devinfo -l").stdout.split() == [
        "rxe1", "1", "HCA", "found:", "rxe1"]
    assert guest.open_peer("madtun0", 1).get_port()["device"] == "rxe1"


def test_second_vf_of_one_port_gets_default_name(service):
    output = service.get_vf_host("left,neighbor").run("sh", "-c", f"ibstat -l; ls {DEVICES}").stdout
    assert output.split() == ["madtun1", "rxe0"] * 2
