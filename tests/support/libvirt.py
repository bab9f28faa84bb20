"""Real libvirtd instances, each with a madtund in lab/libvirt/host's namespaces, and a guest."""
import os
import re
import signal
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

from . import mads
from .daemon import Daemon
from .host import Host
from .lab import NODES, Lab
from .process import BUILD, ROOT, get_base_environment, wait_until

GUEST_TIMEOUT_SECONDS = 180  # The guest is emulated, and therefore slow.
HOOK = "/etc/libvirt/hooks/qemu.d/madtun"
# Non-default paths, so that the tests fail unless the hook's settings are applied.
RUNTIME_DIR, HOOK_DIR = "/run/vfs", "/var/lib/notes"
NAME, UUID = "guest", "7d1c6a40-0000-4000-8000-000000000001"
GUID = "0x02d159d5620482ab"  # Derived from UUID.

DOMAIN = f"""<domain type="qemu">
  <name>{NAME}</name>
  <uuid>{UUID}</uuid>
  <metadata>{{metadata}}</metadata>
  <memory unit="MiB">192</memory>
  <os>
    <type arch="x86_64" machine="pc">hvm</type>
    <kernel>/run/shared/vmlinux</kernel>
    <initrd>/run/shared/initrd</initrd>
    <cmdline>console=ttyS0 loglevel=3 mitigations=off cryptomgr.notests</cmdline>
  </os>
  <features><acpi/></features>
  <devices>
    <controller type="usb" model="none"/>
    <memballoon model="none"/>
    <serial type="file">
      <source path="/run/shared/console" append="on"><seclabel model="dac" relabel="no"/></source>
    </serial>
    <serial type="unix"><source mode="bind" path="/run/shell"/></serial>
    <channel type="unix">
      <source mode="connect" path="{RUNTIME_DIR}/vf/blue/madtun.sock">
        <reconnect enabled="yes" timeout="1"/>
      </source>
      <target type="virtio" name="madtun.0"/>
    </channel>
  </devices>
</domain>"""
BLUE = '<madtun:vf xmlns:madtun="urn:madtun:libvirt:1" name="blue" pkeys="0x8010,0x7fff"/>'


class Hypervisor(Daemon):
    def __init__(self, shared_directory, lab, name):
        super().__init__(shared_directory / name, lab.get_node(name).env)
        self.name, self.lid = name, NODES[name].lid
        self._outer_host = Host(self.directory, get_base_environment(), self)

    def boot(self):
        namespace_process = self._outer_host.spawn(ROOT / "lab/libvirt/host", self.directory.parent,
                                                   self.name)
        namespace_process.wait_for(lambda: "ready" in namespace_process.stdout_text,
                                   "the namespaces to be ready")
        nsenter_prefix = ("nsenter", "--target", namespace_process.pid, "--mount", "--uts", "--ipc")
        # The service remains in the lab's network namespace, because ibsim uses abstract sockets.
        self.host = Host(self.directory, self.host.env, self,
                         (*nsenter_prefix, f"--wd={self.directory}"))
        self._operator = Host(self.directory, {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin",
                                               "MADTUN_RUNTIME_DIR": RUNTIME_DIR},
                              self, (*nsenter_prefix, "--net"))
        self.run("sed", "-i", "-e", f"s|^#\\(export MADTUN_RUNTIME_DIR=\\).*|\\1{RUNTIME_DIR}|",
                 "-e", f"s|^#\\(export MADTUN_HOOK_DIR=\\).*|\\1{HOOK_DIR}|", HOOK)
        self.settings = {"runtime_dir": RUNTIME_DIR}
        self.start({})
        self.callback(self._kill_qemu)
        self.start_libvirtd()
        return self

    def start_libvirtd(self):
        # libvirtd waits until a terminated QEMU is reaped, which can take a container's init
        # several seconds. tini reaps it immediately, like systemd.
        self.libvirtd = self._operator.with_env(PATH="/usr/sbin:/usr/bin").spawn(
            "tini", "-s", "--", "setpriv", "--pdeathsig", "KILL", "libvirtd")
        self.libvirtd.wait_for(lambda: self.run_virsh("uri", check=False).returncode == 0,
                               "a response from libvirtd")

    def _kill_qemu(self):
        """Kills QEMU, which outlives libvirtd. The PID file exists only while QEMU runs."""
        for file in self.directory.glob(f"run/libvirt/qemu/{NAME}.pid"):
            with suppress(ProcessLookupError):
                os.kill(int(file.read_text()), signal.SIGKILL)

    def run(self, *command, check=True):
        return self._operator.run(*command, check=check)

    def spawn_virsh(self, *args):
        return self._operator.spawn("virsh", "--quiet", "--connect", "qemu:///system", *args)

    def run_virsh(self, *args, check=True):
        virsh = self.spawn_virsh(*args)
        virsh.wait(GUEST_TIMEOUT_SECONDS)
        assert not check or virsh.returncode == 0, virsh.stderr_text
        return virsh

    def get_vf_names(self):
        return [vf["name"] for vf in self.get_status()["vfs"]]


def make_migrate_args(destination):
    uri = f"qemu+unix:///system?socket=/run/shared/{destination.name}/run/libvirt/libvirt-sock"
    return "migrate", NAME, uri, "--migrateuri", "unix:///run/shared/migration/socket"


class Guest:
    """The only domain. `host` is the Hypervisor on which it currently runs."""

    def __init__(self, shared_directory, host):
        self._shared_directory, self.host = shared_directory, host

    def start(self, metadata=BLUE):
        console = self._shared_directory / "console"
        console.write_text("")
        console.chmod(0o666)
        (self._shared_directory / "domain.xml").write_text(DOMAIN.format(metadata=metadata))
        self.host.run_virsh("define", "/run/shared/domain.xml")
        self.host.run_virsh("start", NAME)
        wait_until(lambda: "the guest is ready" in console.read_text(), console.read_text,
                   GUEST_TIMEOUT_SECONDS)
        self.wait_until_active()

    def start_postcopy_migration(self, destination):
        """Returns virsh after the switch. The migration takes minutes at this bandwidth."""
        def request_switch():
            self.host.run_virsh("migrate-postcopy", NAME, check=False)  # Fails until QEMU migrates.
            return self.is_in_postcopy()
        virsh = self.host.spawn_virsh(*make_migrate_args(destination), "--live", "--postcopy",
                                      "--bandwidth", 1, "--postcopy-bandwidth", 1)
        virsh.wait_for(request_switch, "the switch to post-copy")
        return virsh

    def is_in_postcopy(self):
        return "(post-copy)" in self.host.run_virsh("domstate", "--reason", NAME).stdout_text

    def migrate(self, destination, check=True):
        """Migrates while paused: under QEMU 7.2's emulation, live migration can panic the guest."""
        virsh = self.host.run_virsh(*make_migrate_args(destination), check=check)
        if virsh.returncode == 0:
            self.host = destination
        return virsh

    def run(self, command):
        with socket.socket(socket.AF_UNIX) as shell:
            shell.settimeout(GUEST_TIMEOUT_SECONDS)
            # The absolute path may exceed the size of sun_path.
            directory = os.open(self.host.directory / "run", os.O_PATH)
            shell.connect(f"/proc/self/fd/{directory}/shell")
            os.close(directory)
            shell.sendall(f'{command}; echo "status $?."\n'.encode())
            output = ""
            while not (status_match := re.search(r"status (\d+)\.\n", output)):
                received = shell.recv(4096)
                assert received, f"the guest closed the shell connection: {output}"
                output += received.decode()
        assert status_match[1] == "0", output
        return output[:status_match.start()]

    def wait_until_active(self):
        """Waits until the guest's port is active and has the LID of the current host."""
        self.run("p=/sys/class/infiniband/madtun0/ports/1; "
                 f"until grep -qsx {self.host.lid:#x} $p/lid"
                 " && grep -qs ACTIVE $p/state; do sleep 0.1; done")

    def query_sa(self, request):
        return mads.Mad.parse(bytes.fromhex(self.run(f"query_sa {to_hex(request)}")))


def to_hex(request):
    return bytes(request).rstrip(b"\0").hex()


class Cluster(ExitStack):
    """hyp1 and hyp2 on the lab's fabric, and an unstarted guest on hyp1."""

    def __init__(self, directory):
        super().__init__()
        self.shared_directory = Path(directory)

    def start(self):
        assert os.geteuid() == 0, "libvirtd and its namespaces require root"
        self.shared_directory.chmod(0o755)
        (self.shared_directory / "migration").mkdir()
        (self.shared_directory / "migration").chmod(0o777)
        builder = Host(self.shared_directory, get_base_environment(), self).spawn(
            ROOT / "lab/libvirt/make-guest", ".", "ibstat", BUILD / "tests/query_sa")
        assert builder.wait(GUEST_TIMEOUT_SECONDS) == 0, builder.stderr_text
        self.lab = self.enter_context(Lab(self.shared_directory / "lab")).start()
        self.hosts = [self.enter_context(Hypervisor(self.shared_directory, self.lab, name)).boot()
                      for name in ("hyp1", "hyp2")]
        self.guest = Guest(self.shared_directory, self.hosts[0])
        return self

    def get_other_host(self):
        return next(host for host in self.hosts if host is not self.guest.host)
