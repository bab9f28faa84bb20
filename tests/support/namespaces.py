"""Starts a test bed in the namespaces of lab/cluster/confine, and enters them."""
import subprocess

import pytest

from .host import Host
from .process import BUILD, get_base_environment, wait_until

SKIP_EXIT_STATUS = 77


def start_test_bed(script, directory, cleanup, **env):
    """Returns the process of `script`, and a Host in its namespaces with the variables `env`.

    Skips the test if this machine cannot run the test bed. `cleanup` is an ExitStack.
    """
    host = Host(directory, {**get_base_environment(), "MADTUN_BUILD": str(BUILD)}, cleanup)
    process = host.spawn(script, ".", "sh", "-c", 'echo "$PATH"; cat', stdin=subprocess.PIPE)
    cleanup.callback(process.communicate)  # EOF on stdin stops the test bed.
    # The first start downloads its programs.
    wait_until(lambda: process.stdout_text.endswith("\n") or process.poll() is not None,
               lambda: process.stderr_text, timeout=900)
    if process.poll() == SKIP_EXIT_STATUS:
        pytest.skip(process.stderr_text.strip())
    assert process.poll() is None, process.stderr_text
    return process, Host(directory, {"PATH": process.stdout_text.strip(), **env}, cleanup, (
        "nsenter", f"--target={process.pid}", "--mount", "--net", "--uts", "--ipc", "--wd",
        f"--pid=/proc/{process.pid}/ns/pid_for_children"))
