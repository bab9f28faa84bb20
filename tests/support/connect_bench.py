"""Runs tests/bench/connect_bench inside lab/vm, for the benchmarks of both link layers.

With VM_ICOUNT=1, a microsecond is 1,000 instructions of any process or of the kernel, so the load
on the real machine has no effect.
"""
import itertools
import shutil
import statistics

from .process import BUILD

PROGRAM = "/tmp/connect_bench"
BASELINE = "Host to host, without the module"
port_numbers = itertools.count(7000)


def install_program():
    """Copies it to a path that the user nobody can read."""
    shutil.copy(BUILD / "tests/connect_bench", PROGRAM)


def measure_median_us(client, source, server, address, connection_count=100, pause_ms=0):
    port = next(port_numbers)
    listener = server.spawn(PROGRAM, "serve", address, port)
    listener.wait_for(lambda: "listening" in listener.stdout_text, "the server to listen")
    result = float(client.run(PROGRAM, address, port, source, connection_count, pause_ms).stdout)
    listener.stop()
    return result


def print_setup_times(samples, heading="Connection set-up"):
    """`samples` has the results of measure_median_us for each row, including BASELINE."""
    baseline_us = statistics.median(samples[BASELINE])
    print(f"| {heading} | Median (µs) | Spread | Ratio |\n|---|---|---|---|")
    for row, values in samples.items():
        median_us = statistics.median(values)
        print(f"| {row} | {median_us:.0f} | {min(values):.0f} to {max(values):.0f} | "
              f"{median_us / baseline_us:.2f} |")
