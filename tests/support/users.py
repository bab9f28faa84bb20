"""Helpers for running madtun as non-root users."""
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from .host import Host
from .process import BUILD

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="switching users requires root")


def copy_guest_files(directory):
    """Copies madtun and its libraries for all users, who may lack access to the build tree."""
    shutil.copytree(BUILD / "lib", directory / "lib")
    (directory / "bin").mkdir()
    shutil.copy(BUILD / "bin/madtun", directory / "bin")
    for path in (directory, *directory.rglob("*")):
        path.chmod(0o755)


class Users:
    """Moves the runtime directory of an unstarted daemon to a path accessible to all users."""

    def __init__(self, daemon):
        self._daemon = daemon
        self.directory = Path(daemon.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        copy_guest_files(self.directory)
        daemon.runtime_dir = self.directory / "run"
        daemon.settings["runtime_dir"] = str(daemon.runtime_dir)
        daemon.operator.env["MADTUN_RUNTIME_DIR"] = str(daemon.runtime_dir)

    def get_cli_host(self, uid, *groups):
        """Returns a Host that runs madtun as `uid`, with the supplementary `groups`."""
        groups_option = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
        return Host(self.directory, self._daemon.operator.env, self._daemon,
                    ("setpriv", f"--reuid={uid}", f"--regid={uid}", groups_option,
                     self.directory / "bin/madtun"))
