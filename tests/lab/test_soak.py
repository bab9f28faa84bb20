"""Churn of guests, VFs and the service under load, on a wire that echoes each MAD's address.

$MADTUN_SOAK is the number of exchanges; ./run soak sets it to ten million.
"""
import json
import os
import random
import signal
from collections import Counter
from itertools import count, pairwise
from statistics import median

from support.echo import CLIENT, EchoDaemon, make_numbered_vfs
from support.process import wait_until

EXCHANGE_COUNT = int(os.environ.get("MADTUN_SOAK", 200_000))
SERVICE_KILL_COUNT = 20 if EXCHANGE_COUNT >= 10_000_000 else 2
VF_COUNT = 128
PORTS = {"echo": {"own_cm": True}}
# The workload and exchange count of each client in a round. One additional client is killed.
ROUND_WORKLOADS = [("echo", 2000)] * 3 + [("path", 2000), ("group", 200), ("cm", 500)]
ATTACHMENTS_PER_ROUND = len(ROUND_WORKLOADS) + 1
WARMUP_ROUNDS = 12  # The history evicts its surplus of deleted VFs, which would hide a leak.
LEAK_PER_ATTACHMENT, MAX_PEAK_GROWTH = 256, 256 << 10  # In bytes.


class Soak:
    def __init__(self, daemon):
        self.daemon, self.rng, self.totals = daemon, random.Random(1), Counter()
        self.vfs, self.vf_indices = make_numbered_vfs(VF_COUNT), count(VF_COUNT)
        # The index of deleted VFs in the history grows until that is full, like a leak.
        daemon.settings["history_mib"] = 1
        daemon.start(self.vfs, PORTS)
        # May include a transient descriptor of a new state file.
        self.idle_descriptor_count = self.count_descriptors()
        self.wait_for_all_vfs(lambda vf: vf["state"] == "active", "all VFs to be active")

    def count_descriptors(self):
        """Counts descriptors, excluding state.db and its WAL, which open on the first change."""
        files = self.daemon.process.get_open_files()
        return len(files) - len({name for name in files if name.endswith((".db", ".db-wal"))})

    def wait_for_all_vfs(self, condition, description):
        wait_until(lambda: all(map(condition, self.daemon.get_status()["vfs"])), description)

    def run_round(self, names, victim_kind, kill_service=False):
        """Runs one round. A client fails if a request neither gets a response nor times out."""
        def start_client(name, kind, exchange_count):
            return self.daemon.get_vf_host(name).spawn(CLIENT, kind, 64 if kind == "echo" else 16,
                                                       exchange_count,
                                                       500 if kill_service else 10_000)
        clients = [start_client(name, *workload)
                   for name, workload in zip(names[1:], ROUND_WORKLOADS, strict=True)]
        victim = start_client(names[0], victim_kind, 1 << 40)
        for process in [victim, *clients]:
            process.wait_for(lambda: "open" in process.stderr_text, "the client to open its port")
        if kill_service:
            self.daemon.kill()
            self.daemon.start()
        victim.stop(signal.SIGKILL)
        for process, (kind, exchange_count) in zip(clients, ROUND_WORKLOADS):
            assert process.wait(60) == 0, process.stderr_text
            outcomes = json.loads(process.stdout_text)
            assert outcomes["wrong"] == 0, kind
            assert kill_service or outcomes["verified"] == exchange_count, (kind, outcomes)
            self.totals.update({key: outcomes[key] for key in ("verified", "timed_out", "refused")})
        self.totals.update(rounds=1, kills=kill_service)
        self.wait_for_all_vfs(lambda vf: vf["state"] == "active" and not vf["attachments"],
                              "all clients to detach")
        wait_until(lambda: self.count_descriptors() <= self.idle_descriptor_count,
                   "the descriptor count to return to its baseline")

    def fill_history_of_deleted_vfs(self):
        extra_vfs = make_numbered_vfs(VF_COUNT, first=next(self.vf_indices))
        self.vf_indices = count(next(self.vf_indices) + VF_COUNT)
        for vfs in (self.vfs | extra_vfs, self.vfs):
            self.daemon.reload(vfs, PORTS)

    def replace_vf(self, name):
        """Replaces VF `name` with a new VF, and returns the new VF's name."""
        del self.vfs[name]
        new_vfs = make_numbered_vfs(1, first=next(self.vf_indices))
        self.vfs.update(new_vfs)
        self.daemon.reload(self.vfs, PORTS)
        self.wait_for_all_vfs(lambda vf: vf["state"] == "active", "all VFs to be active")
        return next(iter(new_vfs))


def test_churn_under_load_leaks_no_memory_or_descriptors(tmp_path, monkeypatch):
    # glibc's per-thread cache of freed blocks counts as live heap, and takes many rounds to fill.
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0")
    with EchoDaemon(tmp_path) as daemon:
        soak = Soak(daemon)
        totals = soak.totals
        # The first half uses all VFs, and includes the service kills.
        while totals["verified"] < EXCHANGE_COUNT // 2 or totals["kills"] < SERVICE_KILL_COUNT:
            names = soak.rng.sample(sorted(soak.vfs), ATTACHMENTS_PER_ROUND)
            kills_due = 1 + totals["verified"] * 2 * SERVICE_KILL_COUNT // EXCHANGE_COUNT
            soak.run_round(names, soak.rng.choice(["echo", "path", "cm"]),
                           totals["kills"] < min(kills_due, SERVICE_KILL_COUNT))
            if totals["rounds"] % 4 == 0:
                soak.replace_vf(soak.rng.choice(names))

        # The second half repeats one round in one process, so the heap must not grow. Only one VF
        # is replaced, because removing a VF would free any memory that had accumulated in it.
        soak.fill_history_of_deleted_vfs()
        names, heap_sizes = sorted(soak.vfs)[:ATTACHMENTS_PER_ROUND], []
        while totals["verified"] < EXCHANGE_COUNT or len(heap_sizes) < WARMUP_ROUNDS + 16:
            # Killed CM clients make the heap grow in steps, so few rounds may have one.
            soak.run_round(names, (["cm"] + ["echo", "path"] * 4)[len(heap_sizes) % 9])
            names[0] = soak.replace_vf(names[0])
            heap_sizes.append(daemon.get_live_heap_bytes())

    del heap_sizes[:WARMUP_ROUNDS]
    print(dict(totals), "live heap:", heap_sizes[::max(1, len(heap_sizes) // 16)])
    # A leak grows the heap in every round, but a new peak table size does so in only a few.
    typical_growth = median(after - before for before, after in pairwise(heap_sizes))
    assert typical_growth <= ATTACHMENTS_PER_ROUND * LEAK_PER_ATTACHMENT
    # An unbounded list also grows in rare steps, so check the total growth too.
    assert min(heap_sizes[-4:]) - min(heap_sizes[4:8]) <= MAX_PEAK_GROWTH
