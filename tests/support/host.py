"""An execution environment for programs: a node of the lab, or a VF."""
import subprocess

from .peer import Peer
from .process import TIMEOUT_SECONDS, Process
from .sanitizers import expect_no_report, prepare_command


class Host:
    """`cleanup` is an ExitStack, owned by the caller, that stops the spawned processes."""

    def __init__(self, directory, env, cleanup, prefix=()):
        self.directory, self.env, self.cleanup, self.prefix = directory, env, cleanup, prefix

    def with_env(self, **overrides):
        return Host(self.directory, {**self.env, **overrides}, self.cleanup, self.prefix)

    def run(self, *command, check=True):
        args, env = prepare_command((*self.prefix, *command), self.env)
        result = subprocess.run(args, cwd=self.directory, env=env, stdin=subprocess.DEVNULL,
                                capture_output=True, text=True, errors="replace",
                                timeout=TIMEOUT_SECONDS)
        expect_no_report(result.stderr)
        assert not check or result.returncode == 0, f"{command}: {result.stdout}{result.stderr}"
        return result

    def spawn(self, *command, **pipes):
        args, env = prepare_command((*self.prefix, *command), self.env)
        process = Process(args, self.directory, env, **pipes)
        self.cleanup.callback(lambda: expect_no_report(process.stderr_text))
        self.cleanup.callback(process.stop)
        return process

    def open_peer(self, device=None, number=0):
        peer = Peer(self.spawn, device, number)
        self.cleanup.callback(peer.close)
        return peer
