"""A QEMU guest on Debian's kernel, connected by virtio-serial to madtund in the lab."""
import re

import pytest

from support import mads
from support.daemon import Daemon
from support.host import Host
from support.lab import NODES, Lab, format_partitions
from support.process import BUILD, ROOT, get_base_environment, wait_until
from support.sanitizers import TSAN_BUILD

GUID = "0x0002c903aa000001"
PORTS = {"first": {"device": "ibsim0"}, "second": {"device": "ibsim1"}}
# The guest has blue and rail.
VFS = {"blue": {"port": "first", "guid": GUID, "pkeys": [0x8010, 0x7fff], "classes": ["0x32"]},
       "red": {"port": "first", "guid": "0x0002c903aa000002", "pkeys": [0x8020, 0x7fff]},
       "rail": {"port": "second", "guid": "0x0002c903aa000003", "pkeys": [0x8030, 0x7fff]}}
BLUE_LIDS = [1, 2, 3, 4, 6, 7, NODES["blue1"].lid]
QUERY_BLUE_NODES = "saquery -C madtun0 -t 60000"
EXTRA_HOSTS = range(1, 45)
GUEST_TIMEOUT_SECONDS = 180  # The guest is emulated, and therefore slow.

# The guest has no stdin, so it reads its commands from the shared directory.
SHELL = """for ((n = 1; ; n++)); do
    until [[ -e $n.sh ]]; do sleep 0.1; done
    bash $n.sh >$n.log 2>&1; echo $? >$n.draft; mv $n.draft $n.status
done"""


class Guest:
    def __init__(self, directory, sockets, cleanup):
        directory.mkdir()
        self.directory, self.command_count = directory, 0
        host = Host(directory, {**get_base_environment(), "VM_CHANNEL": "\n".join(sockets),
                                "VM_TIMEOUT": "900", "VM_SYSTEMD": "1"}, cleanup)
        self.vm = host.spawn(ROOT / "lab/vm", "bash", "-c", SHELL)

    def run(self, script, check=True):
        self.command_count += 1
        name = self.directory / str(self.command_count)
        name.with_suffix(".next").write_text(script)
        name.with_suffix(".next").rename(name.with_suffix(".sh"))
        wait_until(lambda: name.with_suffix(".status").exists() or self.vm.poll() is not None,
                   f"the guest to run {script}", GUEST_TIMEOUT_SECONDS)
        assert self.vm.poll() is None, self.vm.stderr_text
        output = name.with_suffix(".log").read_text()
        assert not check or name.with_suffix(".status").read_text() == "0\n", output
        return output

    def install_agent(self):
        """Installs the shipped unit, configured for the program in the build tree."""
        unit = (ROOT / "systemd/madtun-agent.service.in").read_text()
        unit = unit.replace("@bindir@", f"{TSAN_BUILD or BUILD}/bin")
        (self.directory / "unit").write_text(
            unit + "[Service]\nEnvironment=TSAN_OPTIONS=halt_on_error=1\n" * bool(TSAN_BUILD))
        self.run("cp unit /etc/systemd/system/madtun-agent.service")

    def start_agent(self):
        self.run("systemctl start madtun-agent || { journalctl -u madtun-agent; exit 1; }")
        self.wait_until_active()

    def wait_until_active(self):
        self.run("until saquery -C madtun0 -c >/dev/null 2>&1; do sleep 0.1; done")


def write_large_fabric(path):
    """Writes the lab's topology, plus extra hosts on a switch connected to port 7 of sw2."""
    path.write_text(
        (ROOT / "lab/fabric.net").read_text() + '[7]\t"big"[64]\n\n'
        + 'switchguid=0x0002c90200000300\nSwitch\t64 "big"\n[64]\t"sw2"[7]\n'
        + "".join(f'[{n}]\t"extra{n}"[1]\n' for n in EXTRA_HOSTS)
        + "".join(f'\ncaguid={0x0002c90400000000 + n * 256:#x}\nHca\t1 "extra{n}"\n'
                  f'[1]\t"big"[{n}]\n' for n in EXTRA_HOSTS))
    return path


def parse_lids(output):
    return sorted(map(int, re.findall(r"^\s*lid\.+(\d+)", output, re.MULTILINE)))


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("guest")
    with Lab(directory / "lab") as lab:
        lab.start(write_large_fabric(directory / "large.net"), sm=False)
        # The test that needs a long table restores this link.
        lab.run_console_command('Unlink "sw2"[7]')
        lab.start_sm()
        with Daemon(directory / "hyp1", lab.get_node("hyp1,outside").env) as daemon:
            daemon.start_and_wait_active(VFS, PORTS)
            sockets = [daemon.get_vf_status(name)["socket"] for name in ("blue", "rail")]
            guest = Guest(directory / "guest", sockets, daemon)
            guest.install_agent()
            guest.start_agent()
            yield lab, daemon, guest


def test_stock_tools_see_only_attached_vf(environment):
    _, _, guest = environment
    output = guest.run("ibstat madtun0")
    assert f"Port GUID: {GUID}" in output and "State: Active" in output
    nodes = guest.run(QUERY_BLUE_NODES)
    assert parse_lids(nodes) == BLUE_LIDS and GUID in nodes and "aa000002" not in nodes
    assert guest.run("smpquery -C madtun0 nodeinfo 4; echo $?").splitlines()[-1] != "0"


def test_each_channel_is_a_device_and_one_may_be_down(environment):
    _, daemon, guest = environment
    assert f"Port GUID: {VFS['rail']['guid']}" in guest.run("ibstat madtun1")
    assert guest.run("cd /sys/class/infiniband_mad/umad62; cat ibdev dev").split() == [
        "madtun1", guest.run("stat -c %Hr:%Lr /dev/infiniband/umad62").strip()]
    rail_lids = parse_lids(guest.run("saquery -t 60000 -C madtun1"))
    assert NODES["outside"].lid in rail_lids and NODES["blue1"].lid not in rail_lids

    daemon.run_cli("vf", "suspend", "blue")
    guest.run("until ibstat madtun0 | grep -q 'State: Down'; do sleep 0.1; done")
    assert parse_lids(guest.run("saquery -t 60000")) == rail_lids
    daemon.run_cli("vf", "resume", "blue")
    guest.wait_until_active()


def test_concurrent_tools_work_through_device_and_socket(environment):
    _, _, guest = environment
    output = guest.run("""
        library=$(dirname "$(command -v madtun)")/../lib/libmadtun-umad.so
        for n in 1 2 3; do
            saquery -C madtun0 -t 60000 >/tmp/device$n &
            MADTUN_SOCKET=/run/madtun-agent/madtun.sock LD_PRELOAD=$library \\
                saquery -t 60000 >/tmp/socket$n &
        done
        wait; cat /tmp/device? /tmp/socket?""")
    assert parse_lids(output) == sorted(BLUE_LIDS * 6)


def test_real_devices_remain_visible_and_support_hotplug(environment):
    _, _, guest = environment
    assert guest.run("ibstat -l").split() == ["madtun0", "madtun1", "rxe0", "rxe1"]
    assert "Link layer: Ethernet" in guest.run("ibstat rxe0 && ibv_devinfo -d rxe0")
    guest.run("rdma link delete rxe1; while ibstat -l | grep -q rxe1; do sleep 0.1; done")
    guest.run("rdma link add rxe1 type rxe netdev wire1; until ibstat rxe1; do sleep 0.1; done")


def test_guest_server_survives_service_restart(environment):
    lab, daemon, guest = environment
    guest.run("ibping -C madtun0 -S >/dev/null 2>&1 & echo $! >/tmp/ibping.pid")
    daemon.wait_for("blue", listeners=1)
    daemon.kill()
    guest.run("until ibstat madtun0 | grep -q 'State: Down'; do sleep 0.1; done")
    daemon.start().wait_for("blue", state="active", listeners=1)
    assert " 0% packet loss" in lab.get_node("sm").run("ibping", "-t", 20000, "-c", 1, 2).stdout
    assert parse_lids(guest.run(QUERY_BLUE_NODES)) == BLUE_LIDS
    guest.run("kill $(</tmp/ibping.pid)")
    daemon.wait_for("blue", listeners=0)


def test_agent_restarts_after_kill_and_cleans_up_on_stop(environment):
    _, _, guest = environment
    guest.run("systemctl kill --signal KILL madtun-agent\n"
              "until [[ $(systemctl show -P NRestarts madtun-agent) == 1 ]]; do sleep 0.1; done")
    guest.wait_until_active()
    assert parse_lids(guest.run(QUERY_BLUE_NODES)) == BLUE_LIDS
    guest.run("systemctl stop madtun-agent\n"
              "! grep ^madtun /proc/mounts && [[ ! -e /dev/infiniband/umad63 ]]")
    assert guest.run("ibstat -l").split() == ["rxe0", "rxe1"]
    guest.start_agent()


def test_device_uses_configured_name_unless_real_device_has_it(environment):
    _, daemon, guest = environment
    for name, expected_name in (("mlx5_0", "mlx5_0"), ("rxe0", "madtun0")):
        daemon.reload(VFS | {"blue": VFS["blue"] | {"device_name": name}}, PORTS)
        guest.run("cd /sys/class/infiniband_mad/umad63\n"
                  f"until grep -qx {expected_name} ibdev; do sleep 0.1; done")
        assert guest.run("ibstat -l").split() == sorted([expected_name, "madtun1", "rxe0", "rxe1"])
        assert parse_lids(guest.run(f"saquery -t 60000 -C {expected_name}")) == BLUE_LIDS
    assert guest.run("cat /sys/class/infiniband/madtun0/board_id").strip() == "madtun"
    daemon.reload(VFS, PORTS)


def test_non_root_user_reads_response_longer_than_one_cuse_read(environment):
    lab, daemon, guest = environment
    daemon.reload(VFS | {"blue": VFS["blue"] | {"sa": "open"}}, PORTS)
    lab.run_console_command('ReLink "sw2"[7]')
    lab.set_partitions("Default=0x7fff : ALL=full ;\nblue=0x0010 : ALL=full ;\n")
    peer = daemon.get_vf_host("blue").open_peer()
    gid_count = len(NODES) + len(EXTRA_HOSTS) + len(VFS) + 3  # Including the three switches.
    all_paths_query = mads.make_sa_request(mads.GET_TABLE, mads.PATH_RECORD)
    wait_until(lambda: len(peer.query_sa(all_paths_query).records) == gid_count ** 2,
               "paths between all GIDs")
    assert gid_count ** 2 * 64 > 128 << 10

    output = guest.run("""chmod 666 /dev/infiniband/umad63
        setpriv --reuid nobody saquery -C madtun0 -t 60000 -p | grep -E '^\\s*[ds]gid'""")
    gid_pairs = re.findall(r"dgid\.+(\S+)\s+sgid\.+(\S+)", output)
    assert len(set(gid_pairs)) == len(gid_pairs) == gid_count ** 2
    daemon.reload(VFS, PORTS)


def test_guest_pkey_table_tracks_partition_change(environment):
    lab, _, guest = environment
    lab.set_partitions(format_partitions(p0020={"hyp1": "full"}))
    guest.run("cd /sys/class/infiniband/madtun0/ports/1/pkeys\n"
              "until grep -q 0x0000 0; do sleep 0.1; done")
    assert "0x8010" not in guest.run("smpquery -C madtun0 pkeys 2")
