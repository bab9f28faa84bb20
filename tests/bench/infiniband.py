"""./run bench --infiniband, inside lab/vm: connection set-up time, and the move of a VF.

It needs VM_IB, VM_STEERING and VM_ICOUNT.
"""
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from support import steering  # noqa: E402
from support.connect_bench import (  # noqa: E402
    BASELINE, install_program, measure_median_us, print_setup_times)
from support.infiniband import Subnet, expect_rping, make_vf  # noqa: E402
from support.kernel import KernelLab  # noqa: E402

ITERATION_COUNT, MOVE_COUNT = 3, 4
LOCAL_VFS = {"shared": make_vf(11, "shared"), "alias": make_vf(12)}
REMOTE_VFS = {"remote": make_vf(20, "shared")}  # Its port has no path cache.
MOVABLE_VFS = {"With an alias": make_vf(30, "0x0002c903aa000001"), "Shared": make_vf(31, "shared")}
# The client and the server of each row.
ROWS = {"VF to host": ("shared", "peer"), "VF with an alias to host": ("alias", "peer"),
        "Host to VF": ("peer", "shared"), "VF to remote VF": ("shared", "remote")}
# The options of measure_median_us, and the rows. The pause is longer than a guest's cache lasts.
TABLES = {"Connections 300 ms apart": (
              {"connection_count": 11, "pause_ms": 300},
              {"VF to host, path not cached": ("remote", "peer"),
               "VF to remote VF, path not cached": ("remote", "shared"), **ROWS}),
          "Connections back to back": ({"connection_count": 51}, ROWS)}


def run_iteration(subnet, endpoints):
    """Yields the table, the row and its median."""
    def measure_row_us(client_name, server_name, options):
        client, server = endpoints[client_name], endpoints[server_name]
        return measure_median_us(client.host, client.address, server.host, server.address,
                                 **options)
    for service in subnet.services.values():
        service.stop()
    steering.unload_module(subnet.machine)
    for table, (options, _) in TABLES.items():
        yield table, BASELINE, measure_row_us("host", "peer", options)
    subnet.load_steering_module()
    for service in subnet.services.values():
        service.start().wait_until_active()
    for table, (options, rows) in TABLES.items():
        for row, names in rows.items():
            yield table, row, measure_row_us(*names, options)


def measure_moves_ms(subnet, keys, clients):
    """Yields the time from the VF's removal until each of `clients` has completed an rping."""
    source, destination = subnet.services.values()
    source.add_vf("movable", keys)
    source.wait_until_active()
    for client in clients:
        expect_rping(client, source.get_endpoint("movable"))
    for _ in range(MOVE_COUNT):
        start_time = time.monotonic()
        destination.add_vf("movable", source.remove_vf("movable"))
        destination.wait_until_active()
        for client in clients:
            expect_rping(client, destination.get_endpoint("movable"))
        yield (time.monotonic() - start_time) * 1000
        source, destination = destination, source
    source.remove_vf("movable")


def main():
    install_program()
    with KernelLab(tempfile.mkdtemp()) as lab, \
            Subnet(lab.start(), ["hyp1", "hyp2", "peer"]) as subnet:
        endpoints = {"host": subnet.add_ipoib("hyp1", 2), "peer": subnet.add_ipoib("peer", 4)}
        for node, vfs, port_keys in (("hyp1", LOCAL_VFS, {}),
                                     ("hyp2", REMOTE_VFS, {"path_cache": "off"})):
            service = subnet.start_service(node, vfs, **port_keys)
            endpoints.update({name: service.get_endpoint(name) for name in vfs})
        samples = {table: {} for table in TABLES}
        for _ in range(ITERATION_COUNT):
            for table, row, median_us in run_iteration(subnet, endpoints):
                samples[table].setdefault(row, []).append(median_us)
        for table in TABLES:
            print_setup_times(samples[table], table)
            print(flush=True)

        print("| Move of a VF | Median (ms) | Spread |\n|---|---|---|")
        for row, keys in MOVABLE_VFS.items():
            times = list(measure_moves_ms(subnet, keys, [endpoints["peer"], endpoints["shared"]]))
            print(f"| {row} | {statistics.median(times):.0f} | "
                  f"{min(times):.0f} to {max(times):.0f} |")


if __name__ == "__main__":
    main()
