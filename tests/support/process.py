"""Helpers for running processes and waiting for conditions."""
import os
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("MADTUN_BUILD", ROOT / "build")).resolve()
IN_VM = Path("/run/vm/command").exists()  # True inside lab/vm, where everything is slower.
TIMEOUT_SECONDS = 90 if IN_VM else 30  # Only a failing test reaches this timeout.


def wait_until(condition, description="", timeout=TIMEOUT_SECONDS):
    """Polls condition(), and returns its first true value.

    `description` is a string for the timeout message, or a function that returns one.
    """
    deadline = time.monotonic() + timeout
    poll_interval = 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            detail = description() if callable(description) else description
            raise AssertionError(f"timed out after {timeout} s waiting for: {detail}")
        time.sleep(poll_interval)
        poll_interval = min(poll_interval * 1.5, 0.1)
    return value


def read_existing(paths, read):
    """Returns read(path) for each of `paths`, skipping those that no longer exist, as in /proc."""
    values = []
    for path in paths:
        with suppress(FileNotFoundError, ProcessLookupError):
            values.append(read(path))
    return values


def get_base_environment():
    """Returns os.environ with the build on PATH, without fabric and daemon variables."""
    excluded_prefixes = ("IBSIM_", "SIM_", "MADTUN_", "LD_PRELOAD")
    env = {key: value for key, value in os.environ.items() if not key.startswith(excluded_prefixes)}
    env["PATH"] = f"{BUILD / 'bin'}:{env['PATH']}:/usr/sbin"
    return env


class Process(subprocess.Popen):
    """A background process. Its output goes to files in `cwd`, so it never blocks on a pipe."""

    def __init__(self, command, cwd, env, **pipes):
        command = [str(arg) for arg in command]
        stdout_fd, self._stdout_path = tempfile.mkstemp(".out", Path(command[0]).name + "-", cwd)
        self._stderr_path = self._stdout_path.removesuffix(".out") + ".err"
        with open(stdout_fd, "w") as stdout, open(self._stderr_path, "w") as stderr:
            streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr, **pipes}
            super().__init__(command, cwd=cwd, env=env, text=True, **streams)

    @property
    def stdout_text(self):
        return Path(self._stdout_path).read_text(errors="replace")

    @property
    def stderr_text(self):
        return Path(self._stderr_path).read_text(errors="replace")

    def wait_for(self, condition, description):
        """Like wait_until, but fails immediately if the process exits."""
        def check_condition():
            has_exited = self.poll() is not None
            value = condition()
            assert value or not has_exited, \
                f"{self.args} exited during the wait for {description}: {self.stderr_text}"
            return value
        return wait_until(check_condition, lambda: f"{description}: {self.stderr_text}")

    def is_sleeping(self):
        return Path(f"/proc/{self.pid}/stat").read_text().rpartition(") ")[2].startswith("S")

    def get_open_files(self):
        return read_existing(Path(f"/proc/{self.pid}/fd").iterdir(), os.readlink)

    def get_thread_names(self):
        """Returns the comm name of each thread."""
        return read_existing(Path(f"/proc/{self.pid}/task").iterdir(),
                             lambda task: (task / "comm").read_text().strip())

    @contextmanager
    def pause(self):
        self.send_signal(signal.SIGSTOP)
        try:
            os.waitid(os.P_PID, self.pid, os.WSTOPPED)
            yield
        finally:
            self.send_signal(signal.SIGCONT)

    def stop(self, signal_number=signal.SIGTERM):
        self.send_signal(signal_number)
        try:
            return self.wait(TIMEOUT_SECONDS)
        finally:
            self.kill()
