"""The group `peers`: the SA's CPU time for a tenant's job, by its number of peers.

The tenant has its own partition, which spans the fabric of large_fabric.py. Each job is the first
of a service that has just started.
"""
import math
import statistics
from collections import defaultdict
from functools import partial

from large_fabric import (HOST_COUNT, ITERATION_COUNT, SKIPPED_HOST_COUNT, TIMEOUT_MS,
                          get_shared_fabric)
from support import sa
from support.lab import get_host_guid
from support.measuring import run_client

DEFAULT_MEMBERSHIPS = ("full", "limited")
PKEYS = {"full member": [0x8100, 0x7fff], "limited member": [0x0100, 0x7fff]}
MAX_PEERS, LID_PEERS = 1990, 8
# The service switches to a table just below 220.
PEER_COUNTS = (1, 8, 31, 40, 100, 220, 500, MAX_PEERS)
# The workload's name, its description, and the targets for a full and for a limited member.
WORKLOADS = [
    *((count, f"{count} peers by GID", 1.3, 2.6) for count in (31, 40, 100)),
    ("worst", "the worst of 8 to 1,990 peers by GID", 2, 4),
    (MAX_PEERS, "1,990 peers by GID", 0.2, 0.4),
    ("ports", "1,990 peers with differing service IDs", 1.3, 1.3),
    ("lids", "8 peers by LID", 3, 3)]

ROWS = {f"peers_{default}_{member}_{workload}".replace(" ", "_"):
        (f"`ALL={default}`, {member}, {description}: SA's CPU / direct", "<=", target)
        for default in DEFAULT_MEMBERSHIPS for index, member in enumerate(PKEYS)
        for workload, description, *targets in WORKLOADS for target in [targets[index]]}


def query_spread_lids(fabric):
    """Returns the LIDs of hosts all over the fabric, since the SA's search depends on the host."""
    observer = fabric.direct.open_peer()
    lids = {port.guid: port.lid for port in sa.query_end_ports(observer)}
    observer.close()
    return [lids[get_host_guid(fabric.host_count * (index + 1) // LID_PEERS)]
            for index in range(LID_PEERS)]


def measure_job(fabric, kind, count, *lids):
    """Returns the SA's CPU seconds for direct access and for each member of PKEYS."""
    def measure_cpu(host):
        return fabric.measure_sa_cpu(
            partial(run_client, host, kind, 1, count, TIMEOUT_MS, *lids))[0]
    fabric.stop_and_drain()
    return {"direct": measure_cpu(fabric.direct)} | {
        member: measure_cpu(fabric.restart_and_get_vf({"stock": {"pkeys": PKEYS[member]}}))
        for member in PKEYS}


def measure_peers(_directory, scale):
    """Also yields ("cpu", series, peer count) with its CPU seconds, for plot_costs()."""
    for default in DEFAULT_MEMBERSHIPS:
        fabric = get_shared_fabric(HOST_COUNT // scale, default)
        max_peers = min(MAX_PEERS, fabric.host_count - SKIPPED_HOST_COUNT)
        jobs = {count: ("job", min(count, max_peers)) for count in PEER_COUNTS}
        jobs |= {"ports": ("ports", max_peers),
                 "lids": ("lids", LID_PEERS, *query_spread_lids(fabric))}
        samples, results = defaultdict(list), {}
        for iteration in range(max(1, ITERATION_COUNT // scale)):
            for workload, job in jobs.items():
                if (iteration, job) not in results:  # A smaller scale makes some jobs equal.
                    results[iteration, job] = measure_job(fabric, *job)
                samples[workload].append(results[iteration, job])
        for member in PKEYS:
            ratios = {workload: statistics.median(cpu[member] / cpu["direct"] for cpu in cpus)
                      for workload, cpus in samples.items()}
            ratios["worst"] = max(ratios[count] for count in PEER_COUNTS if count >= LID_PEERS)
            for workload, *_ in WORKLOADS:
                yield f"peers_{default}_{member}_{workload}".replace(" ", "_"), ratios[workload]
        for count in PEER_COUNTS:
            for cpu in samples[count]:
                yield from ((("cpu", series, count), seconds) for series, seconds in cpu.items())
        fabric.stop_and_drain()


def plot_costs(samples):
    """Returns an SVG with logarithmic axes. `samples` maps each yielded key to its values."""
    left, right, top, bottom = 64, 620, 16, 316
    min_ms, max_ms = 0.05, 200

    def get_x(count):
        return round(left + (right - left) * math.log(count, 2500), 1)

    def get_y(milliseconds):
        fraction = math.log(max(milliseconds, min_ms) / min_ms, max_ms / min_ms)
        return round(bottom - (bottom - top) * fraction, 1)

    def make_text(x, y, text, attributes='text-anchor="middle"'):
        return f'<text x="{x}" y="{y}" {attributes}>{text}</text>'

    elements = ['<rect width="640" height="364" fill="white"/>']
    for count in (1, 10, 100, 1000):
        elements += [f'<path d="M{get_x(count)} {top}V{bottom}" stroke="#ddd"/>',
                     make_text(get_x(count), bottom + 18, f"{count:,}")]
    for milliseconds in (0.1, 1, 10, 100):
        elements += [f'<path d="M{left} {get_y(milliseconds)}H{right}" stroke="#ddd"/>',
                     make_text(left - 8, get_y(milliseconds), milliseconds,
                               'dy="4" text-anchor="end"')]
    elements += [make_text((left + right) // 2, bottom + 40, "Peers"),
                 make_text(-(top + bottom) // 2, 18, "SA's CPU time (ms)",
                           'text-anchor="middle" transform="rotate(-90)"')]
    for index, (series, label, color) in enumerate([
            ("direct", "Direct access", "#555"), ("full member", "VF, full member", "#0072b2"),
            ("limited member", "VF, limited member", "#d55e00")]):
        points = [(get_x(count), get_y(1000 * statistics.median(samples["cpu", series, count])))
                  for count in PEER_COUNTS]
        legend_y = top + 18 + 20 * index
        line = "L".join(f"{x} {y}" for x, y in points)
        elements += [f'<path d="M{line}M{left + 12} {legend_y}h24" fill="none" stroke="{color}" '
                     'stroke-width="2"/>', make_text(left + 44, legend_y, label, 'dy="4"'),
                     *(f'<circle cx="{x}" cy="{y}" r="3" fill="{color}"/>' for x, y in points)]
    return "\n".join(['<svg xmlns="http://www.w3.org/2000/svg" width="640" height="364" '
                      'font-family="sans-serif" font-size="13">', *elements, "</svg>\n"])
