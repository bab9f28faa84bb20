"""The cost of the history and of traces, on the echo wire."""
import json
import signal
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from support.echo import EchoDaemon, make_numbered_vfs
from support.measuring import run_client
from support.process import wait_until

ITERATION_COUNT = 15
ROWS = {
    "recording": ("Echo wire: routing thread's time per MAD, recording / not", "<=", 1.1),
    "full_trace": ("Echo wire: the same, with a trace that matches everything / not recording",
                   "<=", 1.25),
    "captured": ("Echo wire, 200,000 MADs a second: fraction that `trace --write` captures",
                 ">=", 1),
    "read_speed": ("`trace --read` of that capture: rate / tshark's", ">=", 2),
}


def start_daemon(cleanup, vfs, **settings):
    """The runtime directory is in a tmpfs, as /run is."""
    directory = cleanup.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
    daemon = cleanup.enter_context(EchoDaemon(directory))
    daemon.settings |= settings
    return daemon.start_and_wait_active(vfs)


def start_capture(daemon, path):
    trace = daemon.operator.spawn("madtun", "trace", "--write", path)
    trace.wait_for(lambda: "madtun: tracing" in trace.stderr_text, "the subscription")
    return trace


def measure_routing_time(daemon, count):
    """The other threads, and the trace's process, would have cores of their own on a real host."""
    def read_cpu_time():
        pid = daemon.process.pid
        return int(Path(f"/proc/{pid}/task/{pid}/schedstat").read_text().split()[0])
    start_time = read_cpu_time()
    run_client(daemon.get_vf_host("vf0"), "echo", 64, count)
    return read_cpu_time() - start_time


def measure_recording(scale):
    with ExitStack() as cleanup:
        vfs, count = make_numbered_vfs(1), 300_000 // scale
        baseline = start_daemon(cleanup, vfs, history_mib=0)
        recording = start_daemon(cleanup, vfs)
        measure_routing_time(recording, 2 * count)  # The history then has its full size.

        def measure_with_trace():
            trace = start_capture(recording, "/dev/null")
            cpu_time = measure_routing_time(recording, count)
            trace.stop()
            return cpu_time
        samples = [(measure_routing_time(baseline, count), measure_routing_time(recording, count),
                    measure_with_trace()) for _ in range(max(ITERATION_COUNT // scale, 1))]
        yield "recording", statistics.median(sample[1] / sample[0] for sample in samples)
        yield "full_trace", statistics.median(sample[2] / sample[0] for sample in samples)


def time_command(*command, env=None):
    start_time = time.perf_counter()
    subprocess.run(command, env=env, check=True, stdout=subprocess.DEVNULL,
                   stderr=subprocess.DEVNULL)
    return time.perf_counter() - start_time


def measure_capture(directory, scale):
    """Each request and its response are two MADs. One that `rate` delays has a third record."""
    with ExitStack() as cleanup:
        daemon = start_daemon(cleanup, {"vf0": make_numbered_vfs(1)["vf0"] | {"rate": 100_000}})
        capture, count = directory / "echo.pcapng", 200_000 // scale**2
        trace = start_capture(daemon, capture)
        run_client(daemon.get_vf_host("vf0"), "echo", 64, count)
        last = json.loads(daemon.run_cli("trace", "--last", 1, "--json").stdout.splitlines()[-1])

        def has_last_record():
            with open(capture, "rb") as file:
                file.seek(max(capture.stat().st_size - 1000, 0))
                metadata = file.read().rpartition(b"madtun {")[2]
            return last["wire_tid"].encode() in metadata and b"GetResp" in metadata
        wait_until(has_last_record, "the last record in the capture")
        trace.stop(signal.SIGINT)
        yield "captured", capture.read_bytes().count(b"vf vf0: forward") / (2 * count)
        yield "read_speed", time_command("tshark", "-n", "-r", capture) / time_command(
            "madtun", "trace", "--read", capture, env=daemon.operator.env)


def measure_tracing(directory, scale):
    yield from measure_recording(scale)
    yield from measure_capture(directory, scale)
