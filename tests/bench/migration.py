"""./run bench --libvirt: a guest's downtime during migration between two libvirtd instances."""
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from support import mads, sa  # noqa: E402
from support.libvirt import GUID, Cluster, Hypervisor, to_hex  # noqa: E402
from support.peer import Peer  # noqa: E402
from support.process import wait_until  # noqa: E402

ITERATION_COUNT = 5
GID = mads.make_gid(GUID)
# In the order in which the agent rejoins them.
GROUPS = [f"ff12:401b:8010::{number}" for number in range(1, 9)]


def measure_busy_downtime(cluster: Cluster) -> float:
    """Returns milliseconds by the guest's clock, which stops while QEMU pauses the guest."""
    guest = cluster.guest
    query = sa.make_join(GROUPS[-1], GID, method=mads.GET)
    guest.run(f"query_sa {to_hex(query)} --until-moved >/run/gap & sleep 1")
    guest.migrate(cluster.get_other_host())
    return float(guest.run("wait $! && cat /run/gap"))


def measure_idle_downtime(cluster: Cluster, observer: Peer) -> float:
    host = cluster.get_other_host()
    cluster.guest.migrate(host)
    start_time = time.perf_counter()
    while int(GUID, 16) not in mads.parse_aliases(
            observer.query_sa(mads.make_guid_query(host.lid))):
        time.sleep(0.01)
    wait_until(lambda: (GROUPS[-1], GID) in sa.query_members(observer),
               "the last group to be rejoined")
    return (time.perf_counter() - start_time) * 1000


def measure_guid_handover(cluster: Cluster) -> float:
    """Returns the handover time of the last migration in milliseconds, from the services' logs."""
    def get_last_log_time(host: Hypervisor, event: str) -> datetime:
        line = [line for line in host.log.splitlines() if f"vf blue: {event}" in line][-1]
        return datetime.fromisoformat(" ".join(line.split()[:2]))
    activation_time = get_last_log_time(cluster.guest.host, "active")
    return (activation_time - get_last_log_time(cluster.get_other_host(), "removed")) \
        .total_seconds() * 1000


def collect_samples(cluster: Cluster) -> Iterator[tuple[str, float]]:
    observer = cluster.lab.get_node("peer").open_peer()
    cluster.guest.start()
    for mgid in GROUPS:
        assert cluster.guest.query_sa(sa.make_join(mgid, GID, create_pkey=0x8010)).status == 0
    for _ in range(ITERATION_COUNT):
        yield "Busy guest: SA or multicast downtime (ms)", measure_busy_downtime(cluster)
        yield "GUID handover time (ms)", measure_guid_handover(cluster)
        yield "Idle guest: rejoin time after `virsh` returns (ms)", \
            measure_idle_downtime(cluster, observer)


def main() -> None:
    samples: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as directory, Cluster(directory) as cluster:
        for row, value in collect_samples(cluster.start()):
            samples.setdefault(row, []).append(value)
    print("| Migration | Median | Spread |\n|---|---|---|")
    for row, values in samples.items():
        spread = f"{min(values):.0f} to {max(values):.0f}"
        print(f"| {row} | {statistics.median(values):.0f} | {spread} |")


if __name__ == "__main__":
    main()
