"""./run bench: each result is the median of several ratios to a baseline from the same run."""
import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import fleet  # noqa: E402
import large_fabric  # noqa: E402
import operations  # noqa: E402
import peers  # noqa: E402
import run_command  # noqa: E402
import stored_state  # noqa: E402
import tracing  # noqa: E402
from support.daemon import Daemon  # noqa: E402
from support.echo import CLIENT, EchoDaemon, get_resident_kib, make_numbered_vfs  # noqa: E402
from support.lab import Lab  # noqa: E402
from support.measuring import get_cpu_seconds, parse_verified_result, run_client  # noqa: E402
from support.process import BUILD, wait_until  # noqa: E402

BASELINES_PROGRAM = BUILD / "tests/baselines"
ITERATION_COUNT = 9
TENANT = {"pkeys": [0x8010, 0x7fff]}
UNLIMITED = {**TENANT, "rate": "unlimited"}

# Each row has a label, a comparison operator and a target value.
ROWS = {
    **fleet.ROWS,
    **large_fabric.ROWS,
    **peers.ROWS,
    "echo_relay": ("Echo wire, 64 in flight: rate / socket relay's", ">=", 10),
    "echo_ring": ("Echo wire, 64 in flight: rate / bare ring's", ">=", 0.4),
    "echo_latency": ("Echo wire, 1 in flight: median / polling ring's", "<=", 4),
    "sa_latency": ("OpenSM, uncached query: median / direct", "<=", 1.35),
    "sa_rate": ("OpenSM, uncached query, 16 in flight: rate / direct", ">=", 0.85),
    "cached_rate": ("OpenSM, cached path, 64 in flight: rate / direct", ">=", 50),
    "flood": ("OpenSM, beside a flooding VF: median / alone", "<=", 2),
    "request_ns": ("Router alone: SA request, ns", "<=", 150),
    "response_ns": ("Router alone: SA response, filtered, ns", "<=", 150),
    "cm_ns": ("Router alone: CM message, ns", "<=", 150),
    "connections": ("Router alone: CM message among 100,000 / among 1,000", "<=", 2.5),
    "connections_singly": ("Router alone: the same, one message at a time", "<=", 6),
    "filter_time": ("Router alone: filtering 50,000 records / 5,000, time", "<=", 12),
    "filter_memory": ("Router alone: filtering 50,000 records / 5,000, memory", "<=", 12),
    "many_vfs": ("Echo wire, 10 busy VFs: cost per MAD among 1,000 / among 10", "<=", 1.2),
    "memory": ("Echo wire: resident KiB per idle attached VF", "<=", 256),
    "idle": ("OpenSM, idle after traffic: % of a core", "<=", 0.1),
    "trace": ("Echo wire: cost per MAD with a trace that matches nothing / without", "<=", 1.05),
    **tracing.ROWS,
    **stored_state.ROWS,
    **operations.ROWS,
    **run_command.ROWS,
}


def run_baseline(*args):
    return parse_verified_result(subprocess.check_output([BASELINES_PROGRAM, *map(str, args)]))


def measure_median_ratio(measure, measure_baseline, key="rate"):
    """Interleaves both measurements, because a virtual machine's speed varies within seconds."""
    return statistics.median(measure()[key] / measure_baseline()[key]
                             for _ in range(ITERATION_COUNT))


def measure_echo_wire(directory, scale):
    with EchoDaemon(directory / "plain") as untraced, EchoDaemon(directory / "traced") as traced:
        vf, traced_vf = (daemon.start_and_wait_active(make_numbered_vfs(2)).get_vf_host("vf0")
                         for daemon in (untraced, traced))
        traced.start_trace("--vf", "vf1")
        count = 200_000 // scale
        pipelined = partial(run_client, vf, "echo", 64, count)
        yield "echo_relay", measure_median_ratio(pipelined,
                                                 partial(run_baseline, "relay", 64, count // 10))
        yield "echo_ring", measure_median_ratio(pipelined,
                                                partial(run_baseline, "ring", 64, count * 3))
        yield "echo_latency", measure_median_ratio(partial(run_client, vf, "echo", 1, count // 10),
                                                   partial(run_baseline, "ring", 1, count // 10),
                                                   "median_us")
        yield "trace", measure_median_ratio(pipelined,
                                            partial(run_client, traced_vf, "echo", 64, count))


def measure_many_vfs(directory, scale):
    """Measures the service's CPU time, because it shares the cores with ten guests."""
    def attach_all(daemon, count):
        vfs = make_numbered_vfs(10) | {f"idle{n}": {"guid": "shared"} for n in range(count - 10)}
        daemon.start(vfs).wait_for("vf9", state="active")
        idle_clients = daemon.host.spawn(BASELINES_PROGRAM, "attach",
                                         *(vf["socket"] for vf in daemon.get_status()["vfs"]))
        idle_clients.wait_for(lambda: "attached" in idle_clients.stdout_text,
                              "all clients to attach")
        # Wait for the one-time creation of the sysfs files, which is not a per-MAD cost.
        wait_until(lambda: len(list(daemon.runtime_dir.glob("vf/*/device_name"))) == count)
        return get_resident_kib(daemon.process.pid)

    def measure_ten_busy_vfs(daemon):
        initial_cpu = get_cpu_seconds(daemon.process.pid)
        for client in [daemon.get_vf_host(f"vf{n}").spawn(CLIENT, "echo", 64, 30_000 // scale)
                       for n in range(10)]:
            assert client.wait() == 0 and parse_verified_result(client.stdout_text)
        return {"cost": get_cpu_seconds(daemon.process.pid) - initial_cpu}

    with EchoDaemon(directory / "few") as small_case, EchoDaemon(directory / "many") as large_case:
        yield "memory", (attach_all(large_case, 1000) - attach_all(small_case, 10)) / 990
        yield "many_vfs", measure_median_ratio(partial(measure_ten_busy_vfs, large_case),
                                               partial(measure_ten_busy_vfs, small_case), "cost")


def measure_opensm(directory, scale):
    with Lab(directory / "lab") as lab, Daemon(directory / "hyp1",
                                               lab.get_node("hyp1").env) as daemon:
        direct = lab.start().get_node("hyp1")
        daemon.start_and_wait_active({"fast": UNLIMITED, "flood": TENANT})
        vf, count = daemon.get_vf_host("fast"), 2000 // scale
        measure_alone = partial(run_client, vf, "node", 1, count)
        yield "sa_latency", measure_median_ratio(
            measure_alone, partial(run_client, direct, "node", 1, count), "median_us")
        yield "sa_rate", measure_median_ratio(partial(run_client, vf, "node", 16, count * 2),
                                              partial(run_client, direct, "node", 16, count * 2))
        yield "cached_rate", \
            measure_median_ratio(partial(run_client, vf, "path", 64, count * 50),
                                 partial(run_client, direct, "path", 64, count * 2))

        def measure_during_flood():
            flood = daemon.get_vf_host("flood").spawn(CLIENT, "node", 200, 1_000_000)
            daemon.wait_for("flood", attachments=1)
            result = measure_alone()
            assert flood.poll() is None, flood.stderr_text
            flood.stop()
            daemon.process.wait_for(lambda: not daemon.get_status()["ports"][0]["transactions"],
                                    "all transactions to complete")
            return result
        yield "flood", measure_median_ratio(measure_during_flood, measure_alone, "median_us")

        initial_cpu = get_cpu_seconds(daemon.process.pid)
        time.sleep(2 / scale)
        yield "idle", (get_cpu_seconds(daemon.process.pid) - initial_cpu) * scale / 2 * 100


def measure_router(_directory, scale):
    report = subprocess.check_output(
        [BUILD / "tests/router_bench", "--benchmark_format=json",
         f"--benchmark_repetitions={ITERATION_COUNT}", f"--benchmark_min_time={0.06 / scale}",
         "--benchmark_enable_random_interleaving=true"],
        stderr=subprocess.DEVNULL)
    runs = json.loads(report)["benchmarks"]
    assert not any(run.get("error_occurred") for run in runs), runs
    runs = {run["run_name"]: run for run in runs if run.get("aggregate_name") == "median"}
    yield "request_ns", runs["route_sa_exchange"]["request_ns"]
    yield "response_ns", runs["route_sa_exchange"]["response_ns"]
    small_case, large_case = (runs[f"route_cm_message/{n}/32"]["cpu_time"] for n in (1000, 100000))
    yield "cm_ns", small_case
    yield "connections", large_case / small_case
    small_case, large_case = (runs[f"route_cm_message/{n}/1"]["cpu_time"] for n in (1000, 100000))
    yield "connections_singly", large_case / small_case
    small, large = (runs[f"filter_node_table/{n}"] for n in (5000, 50000))
    yield "filter_time", large["cpu_time"] / small["cpu_time"]
    yield "filter_memory", large["peak_bytes"] / small["peak_bytes"]


GROUPS = {
    "fabric": large_fabric.measure_fabric,
    "peers": peers.measure_peers,
    "echo_wire": measure_echo_wire,
    "opensm": measure_opensm,
    "router": measure_router,
    "many_vfs": measure_many_vfs,
    "tracing": tracing.measure_tracing,
    "stored_state": stored_state.measure_stored_state,
    "operations": operations.measure_operations,
    "run_command": run_command.measure_run_command,
}


def main():
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--runs", type=int, default=5, choices=range(1, 100), metavar="N")
    parser.add_argument("--only", choices=GROUPS, help="run only this group of benchmarks")
    parser.add_argument("--fleet", action="store_true",
                        help="instead, simulate 10,000 hosts, and check that against OpenSM")
    parser.add_argument("--quick", action="store_true",
                        help="smoke test; results are not meaningful")
    parser.add_argument("--plot", type=Path, metavar="FILE",
                        help="write the group peers as an SVG of the SA's cost by job size")
    options = parser.parse_args()
    if options.plot and options.only not in (None, "peers"):
        parser.error(f"--plot needs the group peers, but --only is {options.only}")

    groups = [GROUPS[options.only]] if options.only else GROUPS.values()
    if options.fleet:
        groups, options.runs = [fleet.measure_fleet], 1
    samples = {}
    for _ in range(options.runs):
        for measure_group in groups:
            with tempfile.TemporaryDirectory() as directory:
                for row, value in measure_group(Path(directory), 20 if options.quick else 1):
                    samples.setdefault(row, []).append(value)

    if options.plot:
        options.plot.write_text(peers.plot_costs(samples))
    results = []
    for row, (label, comparison, target) in ROWS.items():
        if row in samples:
            median = statistics.median(samples[row])
            results.append({"name": row, "work": label, "median": median, "min": min(samples[row]),
                            "max": max(samples[row]), "target": f"{comparison} {target}",
                            "met": median >= target if comparison == ">=" else median <= target})
    if options.json:
        report = {"runs": options.runs, "cores": os.cpu_count(), "results": results}
        print(json.dumps(report, indent=2))
        return
    print("| Work | Median | Spread | Target | Met |\n|---|---|---|---|---|")
    for result in results:
        print("| {work} | {median:.3g} | {min:.3g} to {max:.3g} | {target} |".format(**result),
              "yes |" if result["met"] else "no |")


if __name__ == "__main__":
    main()
