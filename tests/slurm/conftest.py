"""The single-node Slurm of lab/slurm. madtund runs outside its namespaces, on the lab's hyp1."""
from contextlib import ExitStack, contextmanager

import pytest

from support.daemon import Daemon
from support.namespaces import start_test_bed
from support.process import ROOT
from support.users import Users

ACCOUNTS = """\
# account  group       flags
physics    physicists  --pkeys 0x8010  # A comment.
Biology    *           --pkeys 0x8020\r
absent     *           --pkeys 0x8030
typo       *           --pkeys blue
short      --pkeys 0x8010"""


@pytest.fixture(scope="module")
def service(module_lab, tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("hyp1"), module_lab.get_node("hyp1").env) as daemon:
        daemon.users = Users(daemon)
        yield daemon.start({}, {"ib0": {}})


@pytest.fixture(scope="module")
def start_node(service, tmp_path_factory):
    """A context manager for a Host that runs commands on a new node, as root."""
    @contextmanager
    def start_node():
        directory = tmp_path_factory.mktemp("slurm")
        (directory / "slurm-accounts").write_text(ACCOUNTS)
        with ExitStack() as cleanup:
            _, node = start_test_bed(ROOT / "lab/slurm/up", directory, cleanup)
            node.run("ln", "--symbolic", service.runtime_dir, "/run/madtun")
            node.run("install", "--mode=644", "slurm-accounts", "/etc/madtun")
            yield node
    return start_node


@pytest.fixture(scope="module")
def node(start_node):
    with start_node() as node:
        yield node
