"""madtund installed from its Debian package, under the VM's systemd and udev."""
import os
from pathlib import Path

from .daemon import Daemon, has_fields
from .host import Host
from .process import TIMEOUT_SECONDS, wait_until

UDEV = ("systemd-udevd-control.socket", "systemd-udevd-kernel.socket", "systemd-udevd")
DPKG = ("dpkg", "--no-triggers")  # Indexing the host's man pages would take minutes.


def install_package(system, package, *options, timeout=4 * TIMEOUT_SECONDS):
    """Runs udev only during installation, so that it ignores other tests' links and adapters."""
    system.run("systemctl", "start", *UDEV)
    dpkg = system.spawn(*DPKG, "--force-confold", *options, "--install", package)
    assert dpkg.wait(timeout) == 0, dpkg.stdout_text + dpkg.stderr_text
    system.run("udevadm", "settle")
    system.run("systemctl", "stop", *UDEV)


class InstalledService(Daemon):
    """The packaged service, with no build tree on PATH. Purges the package on context exit."""

    def __init__(self, directory):
        env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": os.environ["HOME"]}
        super().__init__(directory, env)
        self.config, self.runtime_dir = Path("/etc/madtun/madtun.toml"), Path("/run/madtun")
        self._operator = Host(self.directory, env, self)
        self.callback(self.host.run, *DPKG, "--purge", "madtun")

    def wait_for(self, name, **fields):
        wait_until(lambda: has_fields(self.get_vf_status(name), fields),
                   lambda: self.get_vf_status(name))
        return self.get_vf_status(name)
