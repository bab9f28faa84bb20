"""Helpers for `madtun doctor`, and a check that its suggested fixes cause no regression."""
import json
from contextlib import ExitStack

from . import mads, sa
from .lab import NODES
from .process import wait_until

PARTITIONS = (0x7fff, 0x10, 0x20, 0x30)


def run_doctor(daemon, *options):
    completed = daemon.run_cli("doctor", "--json", *options, check=False)
    findings = json.loads(completed.stdout)["findings"]
    assert completed.returncode == any(finding["result"] == "problem" for finding in findings)
    return findings


def get_findings_by_check(daemon, *options, result="problem"):
    """Returns the findings whose result is `result`, keyed by check name."""
    return {finding["check"]: finding
            for finding in run_doctor(daemon, *options) if finding["result"] == result}


def wait_for_problems(daemon, *checks):
    def find_expected_problems():
        problems = get_findings_by_check(daemon)
        return set(problems) == set(checks) and [problems]
    return wait_until(find_expected_problems,
                      lambda: f"{checks}: {get_findings_by_check(daemon)}")[0]


def find_issue(daemon, subject, check):
    """Returns the warning or problem for `subject` and `check`, or None."""
    return next((finding for finding in run_doctor(daemon) if finding["remedy"]
                 and (finding["subject"], finding["check"]) == (subject, check)), None)


def wait_for_suggested_fix(daemon, subject, check):
    return wait_until(lambda: find_issue(daemon, subject, check),
                      lambda: f"{subject}, {check}: {run_doctor(daemon)}")["remedy"]


def expect_resolved(daemon, subject, check):
    wait_until(lambda: not find_issue(daemon, subject, check),
               lambda: find_issue(daemon, subject, check))
    if subject.startswith("vf "):
        daemon.wait_for(subject.removeprefix("vf "), state="active")


def probe_allowed_operations(guest):
    """Returns the broadcast joins and path queries to physical hosts that succeed for `guest`."""
    local_gid = mads.make_gid(guest.get_port()["guid"])
    joins = {("join", pkey): sa.make_join(sa.make_broadcast_mgid(pkey), local_gid)
             for pkey in PARTITIONS}
    paths = {(node, pkey): sa.make_path_query(mads.GET, local_gid, mads.make_gid(NODES[node].guid),
                                              pkey=pkey | 0x8000)
             for node in ("peer", "outside", "blue1") for pkey in PARTITIONS}
    requests = {**joins, **paths}
    responses = guest.query_sa_batch(list(requests.values()))
    return {name for name, response in zip(requests, responses) if response.status == 0}


class ConnectivityBaseline:
    """The allowed operations of hyp1, two other hosts and `vfs`. Create it before a fix."""

    def __init__(self, lab, daemon, *vfs):
        self._lab, self._daemon, self._vfs = lab, daemon, vfs
        self._initial_operations = self._probe_all_hosts()
        assert {host_name for host_name, _ in self._initial_operations} == {"peer", "outside",
                                                                            "hyp1", *vfs}

    def _probe_all_hosts(self):
        for name in self._vfs:
            self._daemon.wait_for(name, state="active")
        operations = set()
        with ExitStack() as cleanup:
            hosts = {name: self._lab.get_node(name, cleanup)
                     for name in ("peer", "outside", "hyp1")}
            hosts |= {name: self._daemon.get_vf_host(name) for name in self._vfs}
            for host_name, host in hosts.items():
                guest = host.open_peer()
                operations |= {(host_name, operation)
                               for operation in probe_allowed_operations(guest)}
                guest.close()
        return operations

    def expect_no_regression(self):
        """Asserts that no operation was lost. Call it after the fix has taken effect."""
        assert self._initial_operations - self._probe_all_hosts() == set()
