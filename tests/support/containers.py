"""Podman containers that receive their VFs through a CDI spec."""
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from .host import Host
from .process import get_base_environment

# podman reads specs only from fixed directories, so it runs with a private /run.
PRIVATE_RUN = 'mount -t tmpfs run /run && mkdir /run/cdi && ln -s "$0" /run/cdi/ && exec "$@"'


def assemble_root(root, *names):
    """Copies sh, the host programs in `names` and their shared libraries into `root`."""
    programs = [shutil.which(name, path=get_base_environment()["PATH"]) for name in ("sh", *names)]
    ldd_output = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    destinations = {**{path: f"bin/{Path(path).name}" for path in programs},
                    **{path: path[1:] for path in re.findall(r"\s(/\S+) \(", ldd_output)}}
    for path, destination in destinations.items():
        (root / destination).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / destination)
    (root / "etc").mkdir()
    return root


class Container:
    """A shell in a container, which runs until its stdin is closed."""

    def __init__(self, host, command):
        self._host, self._podman = host, command[command.index("podman"):command.index("run")]
        self.shell = host.spawn(*command, stdin=subprocess.PIPE)
        host.cleanup.callback(self.shell.communicate)

    def run(self, script):
        start = len(self.shell.stdout_text)
        print(f"{{ {script}; }} 2>&1; echo END", file=self.shell.stdin, flush=True)
        self.shell.wait_for(lambda: self.shell.stdout_text[start:].endswith("END\n"), script)
        return self.shell.stdout_text[start:].removesuffix("END\n")

    def run_exec(self, *command):
        """Returns the output of `podman exec`, which gets none of the CDI spec's variables."""
        self.run(":")  # The container has started.
        return self._host.run("nsenter", "--target", self.shell.pid, "--mount", *self._podman,
                              "exec", "--latest", *command).stdout


class Podman:
    """Runs containers, which `cleanup` stops. Skips the test if podman cannot run a container."""

    def __init__(self, directory, cleanup):
        self.host = Host(directory, get_base_environment(), cleanup)
        self.container_count = 0
        root = assemble_root(directory / "trial")
        probe = self.host.run(*self._make_command(directory / "none", root, (), ["sh"]),
                              check=False)
        if probe.returncode != 0:
            pytest.skip(f"podman cannot run a container here: {probe.stderr.strip()}")

    def _make_command(self, spec, root, options, command):
        self.container_count += 1
        return ["unshare", "--mount", "sh", "-c", PRIVATE_RUN, spec,
                "podman", "--root", self.host.directory / f"store{self.container_count}",
                "--runroot", "/run/store", "--runtime", "runc", "--storage-driver", "vfs",
                "--cgroup-manager", "cgroupfs", "--events-backend", "none",
                "run", "--rm", "--interactive", "--network", "none",
                "--ulimit", "nofile=1024:1024", "--ulimit", "nproc=1024:1024", *options,
                "--rootfs", root, *command]

    def start_shell(self, spec, vfs, root, *options):
        options = (*make_device_options(vfs), *options)
        return Container(self.host, self._make_command(spec, root, options, ["sh"]))

    def run(self, spec, vfs, root, *command, options=(), check=True):
        options = (*make_device_options(vfs), *options)
        return self.host.run(*self._make_command(spec, root, options, command), check=check)


def make_device_options(vfs):
    """`vfs` has the names, separated by commas."""
    return [f"--device=madtun/vf={name}" for name in vfs.split(",")]


def write_spec(daemon):
    spec = daemon.directory / "madtun.json"
    spec.write_text(daemon.run_cli("cdi").stdout)
    return spec
