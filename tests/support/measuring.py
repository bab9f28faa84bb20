"""Measurement helpers shared by the benchmark groups."""
import json
import signal
from pathlib import Path

from .echo import CLIENT
from .process import read_existing


def parse_verified_result(output):
    result = json.loads(output)
    assert result["timed_out"] == result["refused"] == result["wrong"] == 0, result
    return result


def run_client(host, *args):
    return parse_verified_result(host.run(CLIENT, *args).stdout)


def stop_ping_and_get_max_rtt(ping):
    """Stops a `madtun ping`, and returns its maximum round-trip time in milliseconds."""
    assert ping.stop(signal.SIGINT) == 0, ping.stdout_text
    return float(ping.stdout_text.rsplit("= ", 1)[1].split("/")[2])


def get_cpu_seconds(pid):
    return sum(read_existing(Path(f"/proc/{pid}/task").iterdir(),
                             lambda task: int((task / "schedstat").read_text().split()[0]))) / 1e9
