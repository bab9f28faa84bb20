"""Random operations on two hosts, compared with a model of the identities that must result."""
import random
import shutil
from dataclasses import dataclass

import pytest

from support import mads, sa
from support.daemon import format_toml
from support.lab import NODES
from support.process import wait_until

PKEY = 0x8010
ROUND_COUNT = 2


@dataclass
class ModelVf:
    mode: str  # The value of the key `guid`.
    guid: str = None  # None until it is first observed.
    is_suspended: bool = False


class ModelHost:
    """Each operation changes both the service and the expected state."""

    def __init__(self, daemon, node, rng):
        self.daemon, self.node, self.rng = daemon.start({}), node, rng
        self.stored, self.in_file, self.absent = {}, {}, {}
        self.name_count = 0
        # A restarted SM assigns its GUIDs again from the start, so only one host uses "sm".
        self.new_vf_modes = ["auto", "sm"] if node == "hyp1" else ["auto"]

    def get_vfs(self):
        return self.stored | self.in_file

    def make_vf(self):
        return ModelVf(self.rng.choice(self.new_vf_modes))

    def make_name(self):
        self.name_count += 1
        return f"vf{self.name_count}"

    def apply_text(self, text, *options):
        (self.daemon.directory / "vfs.toml").write_text(text)
        self.daemon.run_cli("vf", "apply", "vfs.toml", *options)

    @staticmethod
    def make_tables(vfs):
        return {name: {"guid": vf.mode, "pkeys": [PKEY]} for name, vf in vfs.items()}

    def add_vf(self, name=None):
        name = name or self.make_name()
        vf = self.stored[name] = self.make_vf()
        self.daemon.run_cli("vf", "add", name, "--guid", vf.mode, "--pkeys", hex(PKEY))

    def set_vf(self):
        name = self.rng.choice(list(self.stored))
        vf = self.stored[name]
        vf.mode = self.rng.choice(["auto", "sm", vf.guid])
        self.daemon.run_cli("vf", "set", name, "--guid", vf.mode, "--rate", self.rng.randint(9, 99))

    def delete_and_add_vf(self):
        name = self.rng.choice(list(self.stored))
        self.daemon.run_cli("vf", "del", name)
        self.add_vf(name)

    def apply_with_prune(self):
        del self.stored[self.rng.choice(list(self.stored))]
        self.stored[self.make_name()] = self.make_vf()
        self.apply_text(format_toml({"vf": self.make_tables(self.stored)}), "--prune")

    def toggle_suspension(self):
        name, vf = self.rng.choice(list(self.get_vfs().items()))
        vf.is_suspended = not vf.is_suspended
        self.daemon.run_cli("vf", "suspend" if vf.is_suspended else "resume", name)

    def add_file_vf(self):
        self.in_file[self.make_name()] = self.make_vf()
        self.daemon.reload(self.make_tables(self.in_file))

    def reload_subset(self):
        vfs, self.in_file, self.absent = self.in_file | self.absent, {}, {}
        for name, vf in vfs.items():
            self.rng.choice([self.in_file, self.absent])[name] = vf
        self.daemon.reload(self.make_tables(self.in_file))

    def kill_service(self):
        if self.rng.random() < 0.5:
            (self.daemon.directory / "state/vfs.json").unlink()
        self.daemon.kill()
        self.daemon.start()

    def export_and_restore(self):
        """The export is applied before the file's VFs start, so that they allocate no GUID."""
        backup = self.daemon.run_cli("vf", "export").stdout
        self.daemon.stop()
        shutil.rmtree(self.daemon.directory / "state")
        self.new_vf_modes = ["auto"]  # An export lacks the "sm" GUIDs of deleted VFs.
        self.daemon.start({})
        self.apply_text(backup)
        self.daemon.reload(self.make_tables(self.in_file))
        self.apply_text(format_toml({"vf": self.make_tables(self.stored)}), "--prune")

    def are_guids_registered(self):
        return all(vf["sa_confirmed"] and vf["reason"] in (None, "suspended")
                   for vf in self.daemon.get_status()["vfs"])


def check_host(host, observer, guid_owners):
    """`guid_owners` maps each GUID that was ever observed to its ModelVf."""
    def query_aliases():
        return {f"{guid:#018x}" for guid in mads.parse_aliases(
            observer.query_sa(mads.make_guid_query(NODES[host.node].lid)))}
    wait_until(host.are_guids_registered, host.daemon.get_status)
    actual, expected = host.daemon.get_status()["vfs"], host.get_vfs()
    assert {status["name"] for status in actual} == set(expected)
    for status in actual:
        vf = expected[status["name"]]
        vf.guid = vf.guid or status["guid"]
        assert (status["guid"], status["reason"] == "suspended") == (vf.guid, vf.is_suspended)
        assert guid_owners.setdefault(vf.guid, vf) is vf, f"{vf.guid} passed to another VF"
    wait_until(lambda: query_aliases() == {vf.guid for vf in expected.values()}, query_aliases)


def register_service(host, service_id):
    """Gives an active VF a record in the SA, which must not outlive the VF."""
    names = [name for name, vf in host.get_vfs().items() if not vf.is_suspended]
    if names:
        name = host.rng.choice(names)
        gid = mads.make_gid(int(host.get_vfs()[name].guid, 16))
        guest = host.daemon.get_vf_host(name).open_peer()
        assert guest.query_sa(sa.make_service_request(service_id, gid, PKEY)).status == 0


@pytest.mark.parametrize("seed", [1, 2])
def test_random_operations_change_no_identity_and_leave_nothing_in_sa(lab, make_daemon, seed):
    rng, observer, guid_owners = random.Random(seed), lab.get_node("peer").open_peer(), {}
    hosts = [ModelHost(make_daemon(node), node, rng) for node in ("hyp1", "hyp2")]

    def interrupt_link(host):
        lab.run_console_command(f'Unlink "{host.node}"')
        query = mads.make_node_query(NODES[host.node].lid)
        wait_until(lambda: not observer.query_sa(query).records, "the SM to remove the node")
        lab.run_console_command(f'ReLink "{host.node}"')

    def restart_sm(_):
        lab.restart_sm()

    def register_services(host):
        register_service(host, rng.getrandbits(32))
    setup = [ModelHost.add_vf, ModelHost.add_file_vf] * 2 + [register_services]
    operations = [interrupt_link, restart_sm] + ROUND_COUNT * [
        ModelHost.set_vf, ModelHost.delete_and_add_vf, ModelHost.apply_with_prune,
        ModelHost.toggle_suspension, ModelHost.reload_subset, ModelHost.kill_service,
        ModelHost.export_and_restore, ModelHost.add_vf, register_services]
    rng.shuffle(operations)
    steps = [(operation, host) for host in hosts for operation in setup] \
        + [(operation, rng.choice(hosts)) for operation in operations]
    for operation, host in steps:
        print(operation.__name__, host.node)
        operation(host)
        for checked_host in hosts:
            check_host(checked_host, observer, guid_owners)

    for host in hosts:
        host.stored, host.in_file = {}, {}
        host.apply_text("[vf]", "--prune")
        host.daemon.reload({})
        check_host(host, observer, guid_owners)
    wait_until(lambda: not sa.query_services(observer), lambda: sa.query_services(observer))
