"""The group `fabric`: SA load and interference between tenants on 2,000 hosts.

The fabric has OpenSM's default partition, and the VFs have default settings. All runs share one
fabric, because its startup is slow. The group `peers` in peers.py uses it too.
"""
import atexit
import json
import shutil
import statistics
import tempfile
import time
from contextlib import ExitStack
from functools import cache, partial

from support.daemon import Daemon
from support.echo import CLIENT, get_resident_kib
from support.lab import Lab
from support.measuring import (get_cpu_seconds, parse_verified_result, run_client,
                               stop_ping_and_get_max_rtt)
from support.process import wait_until

HOST_COUNT, BURST_SIZE, ITERATION_COUNT = 2000, 2000, 5
SKIPPED_HOST_COUNT = 5  # A launch skips the first hosts, which include the SM's and the local host.
PROCESS_COUNT = 64
DIRECT_CONCURRENCY = 8  # ibsim allows ten clients; far fewer saturate the SA.
TIMEOUT_MS = 20_000
BATCH_SIZE, NEIGHBOUR_TIMEOUT_MS = 11, 2000
MAX_STALL_SECONDS = 300  # Timeout for the router to recover from a burst.
VFS = {"stock": {}, "flood": {}}
# The row name, a description of the flood's queries, and the client's workload argument.
FLOODS = [("beside_node_tables", "node tables", "nodes"),
          ("beside_node_records", "single NodeRecords", "node"),
          ("beside_path_tables", "cached path tables", "paths"),
          ("beside_empty_tables", "path tables that find nothing", "nopath")]

ROWS = {
    "launch_cpu": ("2,000 hosts, a launch of 1 process: SA's CPU / direct", "<=", 0.4),
    "launch_time": ("2,000 hosts, a launch of 1 process: time / direct", "<=", 0.75),
    "launch_64_cpu": ("2,000 hosts, a launch of 64 processes: SA's CPU / direct", "<=", 0.05),
    "launch_64_time": ("2,000 hosts, a launch of 64 processes: time / direct", "<=", 0.25),
    "launch_64_memory": ("2,000 hosts, a launch of 64 processes: the service's peak MiB", "<=", 64),
    "relaunch_cpu": ("2,000 hosts, a second launch: SA's CPU / direct", "<=", 0.01),
    "node_latency": ("2,000 hosts, one uncached query: median / direct", "<=", 1.15),
    "node_cpu": ("2,000 hosts, one NodeRecord, cold: SA's CPU / direct", "<=", 2),
    "saquery_cpu": ("2,000 hosts, one saquery, cold: SA's CPU / direct", "<=", 2),
    **{row: (f"2,000 hosts, beside a flood of {description}: median / alone", "<=", 3)
       for row, description, _ in FLOODS},
    "burst_wait": ("2,000 hosts, 2,000 path tables at once: a neighbour's longest ping, ms",
                   "<=", 50),
    "burst_memory": ("2,000 hosts, 2,000 path tables at once: resident MiB added", "<=", 256),
}


class Fabric:
    def __init__(self, host_count, default_membership):
        cleanup = ExitStack()
        atexit.register(cleanup.close)
        # A TemporaryDirectory could be deleted at exit before the lab stops.
        directory = tempfile.mkdtemp()
        cleanup.callback(shutil.rmtree, directory)
        self.lab = cleanup.enter_context(Lab(directory))
        self.lab.start(self.lab.generate_fat_tree(host_count, default_membership), sm=False)
        # Disable sweeps: one costs OpenSM more CPU time than most of the measured workloads.
        self.lab.start_sm("--sweep", 0)
        self.host_count, self.direct = host_count, self.lab.get_node("hyp1")
        self.daemon = cleanup.enter_context(Daemon(self.lab.directory / "hyp1", self.direct.env))
        # OpenSM is still busy after its first response, so use the minimum as its idle utilization.
        self.idle_utilization = min(self.measure_sm_utilization(0.25) for _ in range(4))

    def measure_sm_utilization(self, seconds):
        initial_usage = get_cpu_seconds(self.lab.sm.pid)
        time.sleep(seconds)
        return (get_cpu_seconds(self.lab.sm.pid) - initial_usage) / seconds

    def restart_and_get_vf(self, vfs=VFS):
        """Restarts the service, and returns the VF `stock` of `vfs`, whose caches are cold."""
        self.stop_and_drain()
        self.daemon.start_and_wait_active(vfs).wait_until_idle()
        return self.daemon.get_vf_host("stock")

    def stop_and_drain(self):
        """Stops the service, and waits until the SA has processed all queued requests."""
        if self.daemon.process and self.daemon.process.poll() is None:
            self.daemon.stop()
        wait_until(lambda: self.measure_sm_utilization(0.02) < self.idle_utilization + 0.01,
                   "the SA to be idle")

    def measure_sa_cpu(self, workload):
        """Returns the CPU seconds that workload() costs OpenSM, and its return value."""
        start_time, initial_usage = time.monotonic(), get_cpu_seconds(self.lab.sm.pid)
        result = workload()
        if self.daemon.process and self.daemon.process.poll() is None:
            self.daemon.wait_until_idle()
        cpu_seconds = get_cpu_seconds(self.lab.sm.pid) - initial_usage
        return max(0, cpu_seconds - self.idle_utilization * (time.monotonic() - start_time)), result


get_shared_fabric = cache(Fabric)


def measure_cold_costs(fabric):
    """Returns one sample of each row that compares a cold VF with direct access."""
    def run_saquery(host):
        assert host.run("saquery", "-t",
                        TIMEOUT_MS).stdout.count("NodeRecord dump") > fabric.host_count

    def query_node(host):
        return run_client(host, "node", 1, 1, TIMEOUT_MS)

    def run_launch(host):
        return run_client(host, "launch", 1, fabric.host_count - SKIPPED_HOST_COUNT, TIMEOUT_MS)

    rows = {}
    for row, workload in [("saquery_cpu", run_saquery), ("node_cpu", query_node),
                          ("launch_cpu", run_launch)]:
        fabric.stop_and_drain()
        direct_cpu, direct = fabric.measure_sa_cpu(partial(workload, fabric.direct))
        vf = fabric.restart_and_get_vf()
        cpu, tunnelled = fabric.measure_sa_cpu(partial(workload, vf))
        rows[row] = cpu / direct_cpu
        if workload is run_launch:
            rows["launch_time"] = direct["rate"] / tunnelled["rate"]
            rows["relaunch_cpu"] = fabric.measure_sa_cpu(partial(run_launch, vf))[0] / direct_cpu
    return rows


def measure_parallel_launch(fabric):
    def run_launch(host, concurrency):
        start_time = time.monotonic()
        for _ in range(PROCESS_COUNT // concurrency):
            for client in [host.spawn(CLIENT, "launch", 1, fabric.host_count - SKIPPED_HOST_COUNT,
                                      TIMEOUT_MS) for _ in range(concurrency)]:
                assert client.wait() == 0 and parse_verified_result(client.stdout_text), \
                    client.stderr_text
        return time.monotonic() - start_time

    fabric.stop_and_drain()
    direct_cpu, direct_time = fabric.measure_sa_cpu(
        partial(run_launch, fabric.direct, DIRECT_CONCURRENCY))
    cpu, seconds = fabric.measure_sa_cpu(partial(run_launch, fabric.restart_and_get_vf(),
                                                 PROCESS_COUNT))
    yield "launch_64_cpu", cpu / direct_cpu
    yield "launch_64_time", seconds / direct_time
    yield "launch_64_memory", get_resident_kib(fabric.daemon.process.pid, peak=True) / 1024


def measure_uncached_query(fabric, count):
    def measure_median_us(host):
        return run_client(host, "node", 1, count, TIMEOUT_MS)["median_us"]
    vf = fabric.restart_and_get_vf()
    return statistics.median(measure_median_us(vf) / measure_median_us(fabric.direct)
                             for _ in range(2 * ITERATION_COUNT - 1))


def measure_median_latency(vf, seconds):
    """Measures for `seconds`, not for a query count, because a flood can make each query slow.

    A batch in which a query timed out or was refused counts as NEIGHBOUR_TIMEOUT_MS.
    """
    deadline, medians = time.monotonic() + seconds, []
    while not medians or time.monotonic() < deadline:
        batch = json.loads(vf.run(CLIENT, "node", 1, BATCH_SIZE, NEIGHBOUR_TIMEOUT_MS).stdout)
        assert batch["wrong"] == 0, batch
        is_complete = batch["verified"] == BATCH_SIZE
        medians.append(batch["median_us"] if is_complete else NEIGHBOUR_TIMEOUT_MS * 1000)
    return statistics.median(medians)


def measure_flood_slowdown(fabric, kind, seconds):
    vf, flooder = fabric.restart_and_get_vf(), fabric.daemon.get_vf_host("flood")
    run_client(flooder, kind, 1, 1, TIMEOUT_MS)  # Verify the response, and warm the cache.
    baseline_latency = measure_median_latency(vf, seconds)
    flood = flooder.spawn(CLIENT, kind, 200, 1 << 40, TIMEOUT_MS)
    flood.wait_for(lambda: "open" in flood.stderr_text, "the flood to start")
    flooded_latency = measure_median_latency(vf, seconds)
    assert flood.poll() is None, flood.stderr_text
    flood.stop()
    return flooded_latency / baseline_latency


def measure_path_table_burst(fabric, count):
    """The routing thread responds to pings, so their latency measures how long it is blocked."""
    fabric.restart_and_get_vf()
    daemon = fabric.daemon
    ping = daemon.host.with_env(LD_PRELOAD="").spawn(
        "madtun", "--runtime-dir", daemon.runtime_dir, "ping", "stock",
        "--interval", 0.005, "--timeout", MAX_STALL_SECONDS, "--count", 1_000_000)
    ping.wait_for(lambda: "seq=1 " in ping.stdout_text, "the first response")
    initial_usage = get_resident_kib(daemon.process.pid)
    burst = daemon.get_vf_host("flood").spawn(CLIENT, "paths", count, count)
    assert burst.wait() == 0, burst.stderr_text
    # Requests over the VF's limit may be refused, or time out.
    outcome = json.loads(burst.stdout_text)
    assert outcome["wrong"] == 0, outcome

    def has_recovered():  # Commands also fail while the routing thread is blocked.
        status = daemon.run_cli("status", "--json", check=False)
        return status.returncode == 0 and not json.loads(status.stdout)["ports"][0]["transactions"]
    wait_until(has_recovered, "all transactions to complete", MAX_STALL_SECONDS)
    yield "burst_wait", stop_ping_and_get_max_rtt(ping)
    yield "burst_memory", (get_resident_kib(daemon.process.pid, peak=True) - initial_usage) / 1024


def measure_fabric(_directory, scale):
    fabric = get_shared_fabric(HOST_COUNT // scale, "full")
    samples = [measure_cold_costs(fabric) for _ in range(max(1, ITERATION_COUNT // scale))]
    for row in samples[0]:
        yield row, statistics.median(sample[row] for sample in samples)
    yield from measure_parallel_launch(fabric)
    yield "node_latency", measure_uncached_query(fabric, 400 // scale)
    for row, _, kind in FLOODS:
        yield row, measure_flood_slowdown(fabric, kind, 2 / scale)
    yield from measure_path_table_burst(fabric, BURST_SIZE // scale)
    fabric.stop_and_drain()
