"""With 4,000 VFs: another VF's latency during operator commands, and the scaling of reloads."""
import json
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from support.daemon import format_toml
from support.echo import EchoDaemon
from support.measuring import stop_ping_and_get_max_rtt

ITERATION_COUNT = 5
ROWS = {
    "metrics_wait": ("4,000 VFs: a neighbour's longest wait during `metrics`, ms", "<=", 3),
    "top_wait": ("4,000 VFs: a neighbour's longest wait during `top`, ms", "<=", 3),
    "reach_wait": ("4,000 VFs: a neighbour's longest wait during `reach`, ms", "<=", 3),
    "drops_wait": ("4,000 VFs: a neighbour's longest wait during `trace --last`, ms", "<=", 3),
    "adding_wait": ("4,000 VFs: a neighbour's longest wait while all are added, ms", "<=", 100),
    "removing_wait": ("4,000 VFs: a neighbour's longest wait while all are removed, ms", "<=", 100),
    "changing_wait": ("4,000 VFs: a neighbour's longest wait while one is changed, ms", "<=", 3),
    **{f"{row}_wait": (f"4,000 stored VFs: a neighbour's longest wait {phase}, ms", "<=", 3)
       for row, phase
       in {"apply_adding": "while `vf apply` adds all",
           "apply_changing": "while `vf apply` changes all",
           "apply_pruning": "while `vf apply` removes all",
           "export": "during `vf export`", "suspend": "during `vf suspend`"}.items()},
    "reload_time": ("4,000 VFs: time of a reload / with 400", "<=", 12),
}
COMMANDS = {"metrics_wait": "metrics", "top_wait": "top --interval 0.01",
            "reach_wait": "reach wide 0x401", "drops_wait": "trace --drops --last 20"}
# This VF has all of the port's partitions, so `reach` sends its maximum of concurrent SA queries.
ALL_PARTITIONS_VF = {"wide": {"guid": "shared", "pkeys": list(range(0x8001, 0x8080))}}


def make_idle_vfs(count: int) -> dict[str, dict]:
    return {name: {"guid": "shared"} for name in ["neighbour", *map("idle{}".format, range(count))]}


def measure_max_latency(daemon: EchoDaemon, operation: Callable[[], object]) -> float:
    """Returns the maximum RTT in milliseconds of pings sent at 1 kHz during operation()."""
    host = daemon.host.with_env(MADTUN_RUNTIME_DIR=str(daemon.runtime_dir))
    ping = host.spawn("madtun", "ping", "neighbour", "--count", 1 << 30, "--interval", 0.001)
    ping.wait_for(lambda: "seq=1 " in ping.stdout_text, "the first response")
    operation()
    return stop_ping_and_get_max_rtt(ping)


def run_command(daemon: EchoDaemon, command: str) -> None:
    """`reach` finds a path, but exits with 1, because a VF with a shared GUID cannot connect."""
    is_reach = command.startswith("reach")
    output = daemon.run_cli(*command.split(), check=not is_reach).stdout
    assert not is_reach or "has a path" in output, output


def measure_reload_time(daemon: EchoDaemon) -> float:
    start_time = time.perf_counter()
    assert json.loads(daemon.run_cli("reload", "--json").stdout)["changes"] == []
    return time.perf_counter() - start_time


def measure_stored_vfs(daemon: EchoDaemon, count: int) -> Iterator[tuple[str, float]]:
    def measure_vf_command(*args: str) -> float:
        return measure_max_latency(daemon, lambda: daemon.run_cli("vf", *args))

    def measure_apply(vf_count: int, **keys: int) -> float:
        vfs = {f"stored{n}": {"guid": "shared", **keys} for n in range(vf_count)}
        (daemon.directory / "vfs.toml").write_text("[vf]\n" + format_toml({"vf": vfs}))
        return measure_vf_command("apply", "vfs.toml", "--prune")
    iterations = range(ITERATION_COUNT)
    yield "apply_adding_wait", measure_apply(count)
    yield "apply_changing_wait", statistics.median(measure_apply(count, rate=n + 1)
                                                   for n in iterations)
    yield "export_wait", statistics.median(measure_vf_command("export") for _ in iterations)
    yield "suspend_wait", statistics.median(measure_vf_command("suspend", f"stored{n}")
                                            for n in iterations)
    yield "apply_pruning_wait", measure_apply(0)


def measure_operations(directory: Path, scale: int) -> Iterator[tuple[str, float]]:
    vfs = make_idle_vfs(4000 // scale) | ALL_PARTITIONS_VF
    with EchoDaemon(directory / "few") as small_daemon, \
            EchoDaemon(directory / "many") as large_daemon:
        def compute_median(measure: Callable[[int], float]) -> float:
            return statistics.median(map(measure, range(ITERATION_COUNT)))

        def measure_reload(new_vfs: dict[str, dict]) -> float:
            return measure_max_latency(large_daemon, lambda: large_daemon.reload(new_vfs))
        small_daemon.start(make_idle_vfs(400 // scale))
        large_daemon.start_and_wait_active(make_idle_vfs(0))
        yield "adding_wait", measure_reload(vfs)
        for row, command in COMMANDS.items():
            yield row, compute_median(lambda _: measure_max_latency(
                large_daemon, lambda: run_command(large_daemon, command)))
        yield "changing_wait", compute_median(lambda iteration: measure_reload(
            vfs | {"idle0": {"guid": "shared", "rate": iteration + 1}}))
        yield "reload_time", compute_median(
            lambda _: measure_reload_time(large_daemon) / measure_reload_time(small_daemon))
        yield "removing_wait", measure_reload(make_idle_vfs(0))
        yield from measure_stored_vfs(large_daemon, 4000 // scale)
