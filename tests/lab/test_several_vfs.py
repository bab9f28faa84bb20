"""One guest with several VFs, on a host that has two adapters."""
import shlex
import sys
from xml.etree import ElementTree

import pytest

from support.containers import Podman, assemble_root, write_spec
from support.daemon import Daemon
from support.lab import NODES
from support.process import BUILD

pytestmark = pytest.mark.not_on_kernel("the second adapter is simulated in user space")

PORTS = {"first": {"device": "ibsim0"}, "second": {"device": "ibsim1"}}
VFS = {"blue": {"port": "first", "guid": "0x0002c903aa000001", "pkeys": [0x8010, 0x7fff]},
       "red": {"port": "second", "guid": "0x0002c903aa000002", "pkeys": [0x0020, 0x7fff]},
       **{name: {"port": "first", "device_name": device_name} for name, device_name in (
           ("named", "mlx5_0"), ("same_name", "mlx5_0"), ("second_default", "madtun1"))}}
BLUE_GUID, RED_GUID = VFS["blue"]["guid"], VFS["red"]["guid"]
LIDS = [str(NODES[node].lid) for node in ("hyp1", "hyp2")]
CONFLICT = "two devices of one guest have the name mlx5_0"

# Prints each device's name, GUID and LID: from libibumad, from an SMP, and from sysfs.
LIST_DEVICES = """for device in $(ibstat -l); do
    echo $device $(ibstat -p $device) $(smpquery -C $device -D portinfo 0 | sed -n 's/^Lid:\\.*//p')
done; cd /sys/class/infiniband; for device in *; do echo $device $(cat $device/node_guid); done"""
EXPECTED_DEVICES = [f"madtun0 {BLUE_GUID} {LIDS[0]}", f"madtun1 {RED_GUID} {LIDS[1]}",
                    "madtun0 0002:c903:aa00:0001", "madtun1 0002:c903:aa00:0002"]
TOOLS = ("ibstat", "smpquery", "sed", "cat")


@pytest.fixture(scope="module")
def service(module_lab, tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("host"), module_lab.get_node("hyp1,hyp2").env) as daemon:
        yield daemon.start_and_wait_active(VFS, PORTS)


def test_process_has_one_device_for_each_vf(service):
    output = service.get_vf_host("blue,red").run("sh", "-c", LIST_DEVICES).stdout
    assert output.splitlines() == EXPECTED_DEVICES
    assert service.get_vf_host("red,blue").run("ibstat", "-p", "madtun0").stdout.split() == [
        RED_GUID]


def test_each_device_has_its_own_partition(service):
    guest = service.get_vf_host("blue,red")
    for device, visible, hidden in (("madtun0", "blue1", "red1"), ("madtun1", "red1", "blue1")):
        nodes = guest.run("saquery", "-C", device).stdout
        assert visible in nodes and hidden not in nodes


# Opens both devices, and prints the LID that each returns for the SMP in argv[1]. A forked child
# does so first.
TWO_PORTS_PROGRAM = """
import ctypes, os, sys
umad = ctypes.CDLL("libibumad.so.3")
ports = [umad.umad_open_port(name, 1) for name in (b"madtun0", b"madtun1")]
agents = [umad.umad_register(port, 0x81, 1, 0, None) for port in ports]
if child := os.fork():
    os.waitpid(child, 0)
buffer = ctypes.create_string_buffer(bytes(umad.umad_size()) + bytes.fromhex(sys.argv[1]))
umad.umad_set_addr(buffer, 0xffff, 0, 0, 0)
for port, agent in zip(ports, agents):
    assert umad.umad_send(port, agent, buffer, 256, 20000, 0) == 0
for port in ports:
    assert umad.umad_recv(port, buffer, ctypes.byref(ctypes.c_int(256)), 20000) >= 0
    print(int.from_bytes(buffer.raw[umad.umad_size() + 80:][:2], "big"), flush=True)
"""


def test_two_open_ports_work_at_once_and_after_fork(service):
    header = bytes.fromhex("01810101 00000000 0000000000000001 00150000")  # Get(PortInfo).
    request = (header.ljust(32, b"\0") + b"\xff" * 4).ljust(256, b"\0")
    output = service.get_vf_host("blue,red").run(sys.executable, "-c", TWO_PORTS_PROGRAM,
                                                 request.hex()).stdout
    assert output.split() == LIDS * 2


@pytest.mark.parametrize("names, expected_devices", [
    ("named,blue", ["madtun1", "mlx5_0"]), ("second_default,blue", ["madtun1", "madtun2"])])
def test_default_name_does_not_collide(service, names, expected_devices):
    output = service.get_vf_host(names).run("sh", "-c", "ibstat -l; ls /sys/class/infiniband")
    assert output.stdout.split() == expected_devices * 2


@pytest.mark.parametrize("names, exit_status, message", [
    ("named,same_name", 1, CONFLICT), ("blue,blue", 2, "vf blue is given twice"),
    ("blue,", 2, "names separated by commas"), ("blue,none", 1, 'no VF is named "none"')])
def test_invalid_list_is_refused(service, names, exit_status, message):
    for args in (("exec", names, "--", "echo", "ran"), ("vf", "show", names, "--libvirt")):
        result = service.run_cli(*args, check=False)
        assert (result.returncode, result.stdout) == (exit_status, "") and message in result.stderr


def test_guest_has_thirty_two_vfs(service):
    names = [f"rail{index}" for index in range(32)]
    service.reload(VFS | {name: {"port": "first", "guid": "shared"} for name in names}, PORTS)
    output = service.get_vf_host(",".join(names)).run("sh", "-c",
                                                      "ibstat -l; ls /sys/class/infiniband").stdout
    assert sorted(output.split()) == sorted([f"madtun{index}" for index in range(32)] * 2)
    service.reload(VFS, PORTS)


def test_down_or_deleted_vf_does_not_hide_others(service):
    service.run_cli("vf", "add", "spare", "--port", "first", "--pkeys", "0x7fff")
    service.run_cli("vf", "suspend", "spare")
    guest = service.get_vf_host("spare,red")
    assert "State: Down" in guest.run("ibstat", "madtun0").stdout
    assert "red1" in guest.run("saquery").stdout  # The default device is the first active one.
    output = guest.run("sh", "-c", "LD_PRELOAD= madtun vf del spare >/dev/null; ibstat -l; saquery")
    assert output.stdout.startswith("madtun1\n") and "red1" in output.stdout


def test_container_has_one_device_for_each_vf(service, tmp_path):
    podman, spec = Podman(tmp_path, service), write_spec(service)
    root = assemble_root(tmp_path / "root", *TOOLS)
    container = podman.start_shell(spec, "blue,red", root)
    assert container.run(LIST_DEVICES).splitlines() == EXPECTED_DEVICES
    assert container.run_exec("sh", "-c", LIST_DEVICES).splitlines() == EXPECTED_DEVICES

    result = podman.run(spec, "named,same_name", root, "sh", check=False)
    assert result.returncode != 0 and CONFLICT in result.stderr


def test_vf_show_prints_one_channel_for_each_vf(service):
    sockets = [service.get_vf_status(name)["socket"] for name in ("blue", "red")]
    arguments = service.run_cli("vf", "show", "blue,red", "--qemu", "--qemu-version", "7.2").stdout
    assert shlex.split(arguments) == [
        "-chardev", f"socket,id=madtun,path={sockets[0]},reconnect=1",
        "-device", "virtio-serial-pci", "-device", "virtserialport,chardev=madtun,name=madtun.0",
        "-chardev", f"socket,id=madtun1,path={sockets[1]},reconnect=1",
        "-device", "virtserialport,chardev=madtun1,name=madtun.1"]
    xml = service.run_cli("vf", "show", "blue,red", "--libvirt").stdout
    assert [(channel.find("source").get("path"), channel.find("target").get("name"))
            for channel in ElementTree.fromstring(f"<devices>{xml}</devices>")] == [
        (sockets[0], "madtun.0"), (sockets[1], "madtun.1")]


def test_agent_serves_second_channel_while_first_is_absent(service, tmp_path):
    agent = service.operator.spawn(
        "madtun-agent", "--no-device", "--socket", tmp_path / "a.sock", "--channel",
        tmp_path / "none", "--channel", service.get_vf_status("red")["socket"])
    agent.wait_for(lambda: "connected to" in agent.stderr_text, "the agent to connect")
    guest = service.operator.with_env(MADTUN_SOCKET=f"{tmp_path}/a.sock:{tmp_path}/a.1.sock",
                                      LD_PRELOAD=str(BUILD / "lib/libmadtun-umad.so"))
    assert guest.run("ibstat", "-l").stdout.split() == ["madtun0", "madtun1"]
    assert "red1" in guest.run("saquery").stdout
    assert agent.stop() == 0
