"""Fixtures shared by all suites. The logs of a failed test remain in its tmp_path."""
import signal
from contextlib import ExitStack

import pytest

from support.daemon import Daemon
from support.kernel import make_lab
from support.process import IN_VM

# Background shell jobs and nohup ignore these signals, and child processes would inherit that.
for signal_number in (signal.SIGINT, signal.SIGHUP):
    if signal.getsignal(signal_number) == signal.SIG_IGN:
        signal.signal(signal_number, lambda *_: None)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    """In the VM, whose files are temporary, appends the tail of each log to a failure report."""
    report = (yield).get_result()
    if IN_VM and report.failed and "tmp_path" in item.funcargs:
        for log in sorted(item.funcargs["tmp_path"].glob("*/*.err")):
            if lines := log.read_text(errors="replace").splitlines():
                report.sections.append((log.name, "\n".join(lines[-30:])))


@pytest.fixture
def unstarted_lab(tmp_path):
    """An unstarted lab, for a test that needs other partitions, another topology or no SM."""
    with make_lab(tmp_path / "lab") as lab:
        yield lab


@pytest.fixture(scope="module")
def module_lab(tmp_path_factory):
    """A running lab, shared by the tests of a module."""
    with make_lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab.start()


@pytest.fixture
def lab(unstarted_lab):
    return unstarted_lab.start()


@pytest.fixture
def make_daemon(request, tmp_path):
    """A factory that creates an unstarted Daemon on a node of the lab."""
    # Requested dynamically, so that only tests that start the lab have it in `fixturenames`.
    lab = request.getfixturevalue("unstarted_lab")
    with ExitStack() as daemons:
        yield lambda node: daemons.enter_context(Daemon(tmp_path / node, lab.get_node(node).env))


@pytest.fixture
def daemon(make_daemon):
    """An unstarted Daemon on hyp1. The test must also use `lab` or start `unstarted_lab`."""
    return make_daemon("hyp1")
