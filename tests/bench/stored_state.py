"""The state.db benchmarks of ./run bench."""
import time
from collections.abc import Iterator
from pathlib import Path

from support.churn import Churn, get_bytes_written
from support.echo import EchoDaemon

CONNECTIONS_PER_SECOND = 50
LIFETIME = 25  # A new connection is closed after this many further connections.

ROWS = {
    "state_written": ("Echo wire, 8,000 connections and 50 new a second: MB/s written", "<=", 2),
    "state_lost": ("Echo wire, 8,000 connections: ms of changes that a kill loses", "<=", 200),
    "state_lost_many": ("Echo wire, 100,000 connections: ms of changes that a kill loses",
                        "<=", 200),
    "state_start": ("Echo wire, 100,000 stored connections: seconds to start", "<=", 2),
}


def churn_and_kill(daemon: EchoDaemon, long_lived_count: int, count: int) -> tuple[float, float]:
    """Returns the MB/s written, and the age in ms of the newest stored connection at the kill."""
    churn = Churn(daemon, long_lived_count)
    initial_bytes, start_time, connect_times = get_bytes_written(daemon), time.monotonic(), []
    for index in range(count):
        time.sleep(max(0, start_time + index / CONNECTIONS_PER_SECOND - time.monotonic()))
        if index >= LIFETIME:
            churn.disconnect(index - LIFETIME)
        churn.connect(index)
        connect_times.append(time.monotonic())
    written, end_time = get_bytes_written(daemon) - initial_bytes, time.monotonic()
    daemon.kill()
    newest_stored_time = connect_times[max(churn.get_stored_indices(), default=0)]
    return written / (end_time - start_time) / 1e6, (end_time - newest_stored_time) * 1000


def measure_stored_state(directory: Path, scale: int) -> Iterator[tuple[str, float]]:
    with EchoDaemon(directory / "few") as daemon:
        # Run long enough for at least one WAL checkpoint.
        written, lost_ms = churn_and_kill(daemon, 8000 // scale, 500 // scale)
        yield "state_written", written
        yield "state_lost", lost_ms
    with EchoDaemon(directory / "many") as daemon:
        long_lived_count = 100_000 // scale
        yield "state_lost_many", churn_and_kill(daemon, long_lived_count, 200 // scale)[1]
        start_time = time.monotonic()
        daemon.start()
        yield "state_start", time.monotonic() - start_time
        assert daemon.get_vf_status("holder")["connections"] == long_lived_count
