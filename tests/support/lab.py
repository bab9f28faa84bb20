"""A per-test simulated fabric: ibsim and OpenSM, on lab/fabric.net or a fat tree."""
import re
import secrets
import signal
import subprocess
import sys
from collections import namedtuple
from contextlib import ExitStack
from pathlib import Path

from .host import Host
from .process import BUILD, ROOT, get_base_environment

Node = namedtuple("Node", "lid guid")


def get_host_guid(number):
    """Returns the port GUID of host `number` in either topology. Host 1 runs the SM."""
    return 0x0002c90300000001 | number << 8


NODES = {name: Node(lid, get_host_guid(lid))
         for lid, name in {1: "sm", 2: "hyp1", 3: "hyp2", 4: "peer", 5: "outside",
                           8: "blue1", 9: "red1"}.items()}


def format_partitions(**members):
    """Formats partitions.conf from e.g. p7fff={"peer": "full"}, p0010={"hyp1": "full"}.

    Every port is at least a limited member of the default partition.
    """
    def format_members(nodes):
        return [f"{NODES[node].guid:#018x}={membership}" for node, membership in nodes.items()]
    default = ["ALL=limited", "ALL_SWITCHES=full", "SELF=full",
               *format_members(members.pop("p7fff", {}))]
    lines = [f"Default=0x7fff, ipoib : {', '.join(default)} ;\n"]
    lines += [f"{name}=0x{name[1:]}, ipoib : {', '.join(format_members(nodes))} ;\n"
              for name, nodes in members.items()]
    return "".join(lines)


def get_simulator_limits(net):
    """Returns the options that size ibsim's fixed tables for `net`, including switch port 0."""
    nodes = re.findall(r"^\s*(Switch|Hca|Ca|Rt)\s+(\d+)", Path(net).read_text(), re.MULTILINE)
    return ("-N", len(nodes) + 1, "-S", sum(node_type == "Switch" for node_type, _ in nodes) + 1,
            "-P", sum(int(ports) + 1 for _, ports in nodes) + 1)


class Lab(ExitStack):
    """A context manager that stops all its processes on exit. ibsim allows ten clients."""

    def __init__(self, directory):
        super().__init__()
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.simulator = self.sm = None
        self.sm_env = {}  # Additional environment variables for the next start_sm().
        self.set_partitions((ROOT / "lab/partitions.conf").read_text())
        # Use a symlink, because a path in LD_PRELOAD cannot contain a space.
        self._library = self.directory / "libmadtun-sim.so"
        self._library.symlink_to((BUILD / "lib/libmadtun-sim.so").resolve(strict=True))
        self._env = {**get_base_environment(), "IBSIM_SOCKNAME": "madtun-" + secrets.token_hex(6)}

    def generate_fat_tree(self, hosts, default="limited"):
        """Installs the partitions of lab/fat-tree, and returns the topology file for start()."""
        subprocess.run([sys.executable, ROOT / "lab/fat-tree", str(hosts), self.directory,
                        "--default", default], check=True, stdout=subprocess.DEVNULL)
        return self.directory / "fabric.net"

    def start(self, net=ROOT / "lab/fabric.net", sm=True):
        self.simulator = Host(self.directory, self._env, self).spawn(
            "stdbuf", "-oL", "ibsim", *get_simulator_limits(net), "-s", net, stdin=subprocess.PIPE)
        last_socket = f"@{self._env['IBSIM_SOCKNAME']}:out9".encode()
        self.simulator.wait_for(lambda: last_socket in Path("/proc/net/unix").read_bytes(),
                                "ibsim to bind its sockets")
        if sm:
            self.start_sm()
        return self

    def get_node(self, name, cleanup=None):
        """Returns the node's Host. Its processes are stopped by `cleanup`, or else by the lab."""
        env = {**self._env, "SIM_HOST": name, "LD_PRELOAD": str(self._library)}
        return Host(self.directory, env, cleanup or self)

    def start_sm(self, *options):
        log = self.directory / "opensm.log"
        log.write_text("")
        self.sm = self.get_node("sm").with_env(**self.sm_env).spawn(ROOT / "lab/opensm", ".",
                                                                    *options)
        self.callback(self.sm.stop, signal.SIGKILL)  # No test needs a graceful shutdown.
        self.sm.wait_for(lambda: b"SUBNET UP" in log.read_bytes(), "SUBNET UP in the SM's log")
        self.sm.wait_for(lambda: self.is_sa_responding("sm"), "a response from the SA")

    def is_sa_responding(self, node):
        """Returns whether the SA responds to a query from `node`."""
        return self.get_node(node).run("saquery", "-c", check=False).returncode == 0

    def start_standby_sm(self, node):
        """Starts an SM that becomes master within seconds after the current master exits."""
        directory = self.directory / "standby"
        directory.mkdir()
        (directory / "partitions.conf").symlink_to("../partitions.conf")
        (directory / "quick.conf").write_text(
            "sminfo_polling_timeout 300\npolling_retry_number 2\n")
        log = directory / "opensm.log"
        log.write_text("")
        standby = self.get_node(node).spawn(ROOT / "lab/opensm", directory, "-F", "quick.conf")
        self.callback(standby.stop, signal.SIGKILL)
        standby.wait_for(lambda: b"Entering STANDBY" in log.read_bytes(),
                         "the SM to enter the standby state")

    def remove_adapters(self):
        """Kills the simulator, so that I/O on every open port fails. start() starts a new one."""
        self.stop_sm()
        self.simulator.stop(signal.SIGKILL)

    def reassign_lid(self, node, lid):
        """Assigns `lid` to `node`. Takes effect at the next start_sm()."""
        cache = self.directory / "guid2lid"
        guid = f"{NODES[node].guid:#018x}"
        cache.write_text(re.sub(guid + ".*", f"{guid} {lid:#06x} {lid:#06x}", cache.read_text()))

    def stop_sm(self, signal_number=signal.SIGKILL):
        self.sm.stop(signal_number)
        self.sm = None

    def restart_sm(self, signal_number=signal.SIGKILL):
        self.stop_sm(signal_number)
        self.start_sm()

    def set_partitions(self, text):
        """Writes partitions.conf. A running SM gets SIGHUP, and applies it asynchronously."""
        temporary_path = self.directory / "partitions.new"
        temporary_path.write_text(text)
        temporary_path.replace(self.directory / "partitions.conf")
        if self.sm:
            self.sm.send_signal(signal.SIGHUP)

    def run_console_command(self, command):
        """Runs an ibsim console command, such as 'Unlink "peer"', and waits for its completion."""
        def count_acknowledgements():
            return self.simulator.stdout_text.count("verbose level")
        initial_count = count_acknowledgements()
        print(command, "Verbose", sep="\n", file=self.simulator.stdin, flush=True)
        self.simulator.wait_for(lambda: count_acknowledgements() > initial_count,
                                f"ibsim to execute {command}")
