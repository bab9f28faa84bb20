"""Stock RDMA programs, and a service whose guests run them as nobody, on either link layer."""
import json
import re
import shutil
import tempfile
from pathlib import Path

from . import stored
from .churn import ESTABLISHED
from .daemon import Daemon
from .host import Host
from .process import TIMEOUT_SECONDS
from .users import copy_guest_files

NOBODY = 65534

# The server command, the client command, and the client's expected final output.
TOOLS = {
    "ucmatose": ("ucmatose -b {server} -p {port} -c 4", "ucmatose -s {server} -p {port} -c 4",
                 "return status 0"),
    "udaddy": ("udaddy -b {server}", "udaddy -s {server}", "return status 0"),
    "rdma_client": ("rdma_server -s {server} -p {port}", "rdma_client -s {server} -p {port}",
                    "rdma_client: end 0"),
    "rstream": ("rstream -b {server} -p {port} -S 4096 -C 2 -I 2 -T b",
                "rstream -s {server} -p {port} -S 4096 -C 2 -I 2 -T b", "custom"),
}

# After its last ping, rping closes the event channel without joining its CM thread. If that thread
# is between two reads, it prints this and exits with 255, on the kernel's CM too.
RPING_EXIT_RACE = re.compile(
    r"\w+ DISCONNECT EVENT\.\.\.\nrdma_get_cm_event: Bad file descriptor\n")


def expect_success(*processes):
    for process in processes:
        exit_status = process.wait(TIMEOUT_SECONDS)
        assert exit_status == 0 or RPING_EXIT_RACE.fullmatch(process.stderr_text), \
            process.stdout_text + process.stderr_text


def wait_for_text(process, text):
    process.wait_for(lambda: text in process.stdout_text + process.stderr_text,
                     f"the output {text!r}")


class RdmaService(Daemon):
    """Keeps its files and a copy of the guest files in a directory readable by user nobody."""

    def __init__(self, env):
        directory = Path(tempfile.mkdtemp(prefix="rdma-"))
        copy_guest_files(directory)
        super().__init__(directory, {**env, "PATH": f"{directory / 'bin'}:{env['PATH']}"})
        self.callback(shutil.rmtree, directory)  # The VM's /tmp is a RAM file system.

    def get_guest_host(self, name, cleanup):
        vf = self.get_vf_host(name)
        return Host(vf.directory, vf.env, cleanup, (
            *vf.prefix, "setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"))

    def get_last_drop_reason(self, vf):
        lines = self.run_cli("trace", "--drops", "--last", 1, "--json", "--vf", vf).stdout
        return json.loads(lines)["reason"]

    def has_stored_connection(self, port):
        """Returns whether state.db has an established connection of `port`, such as rxe0/1."""
        return any(record.bytes[1] == ESTABLISHED
                   for record in stored.read_records(self, "connection", port))

    def get_bound_ports(self):
        return json.loads(self.run_cli("connections", "--listening", "--json").stdout)["claims"]

    def wait_until_listening(self, server, port):
        """Waits until `server` has bound `port` and sleeps, since bind() precedes listen()."""
        server.wait_for(lambda: any(row["local_port"] == port for row in self.get_bound_ports()),
                        f"port {port} to be bound")
        server.wait_for(server.is_sleeping, "the server to block")
