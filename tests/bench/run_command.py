"""The time that `madtun run` adds to a command, on eight ports of the simulated fabric."""
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from support.daemon import Daemon
from support.lab import Lab
from support.process import wait_until

PORT_COUNT = 8
ROWS = {"run_time": ("OpenSM, 8 ports: time that `madtun run` adds to a command, ms", "<=", 100)}


def measure_run_command(directory: Path, scale: int) -> Iterator[tuple[str, float]]:
    """Each port is a node of its own to ibsim, which allows ten clients."""
    nodes = ",".join(f"h{6 + index}" for index in range(PORT_COUNT))
    ports = {f"ib{index}": {"device": f"ibsim{index}"} for index in range(PORT_COUNT)}
    with Lab(directory / "lab") as lab, \
            Daemon(directory / "host", lab.get_node(nodes).env) as daemon:
        lab.start(lab.generate_fat_tree(20))
        daemon.start({}, ports)

        def measure_time(*command: str) -> float:
            wait_until(lambda: all(port["guid_slots_used"] == 1
                                   for port in daemon.get_status()["ports"]), "free GUID slots")
            start_time = time.perf_counter()
            daemon.operator.run(*command)
            return (time.perf_counter() - start_time) * 1000
        run = ("madtun", "run", "--port", "all", "--pkeys", "0x7fff", "--")
        assert daemon.operator.run(*run, "ibstat").stdout.count("State: Active") == PORT_COUNT
        yield "run_time", statistics.median(measure_time(*run, "true") - measure_time("true")
                                            for _ in range(20 // scale))
