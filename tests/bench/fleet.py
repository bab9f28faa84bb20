"""The group `fleet`: thousands of real routers against the model SA of tests/fleet.

The last rows run each scenario on eight real services and OpenSM too, and give the model's error.
"""
import json
import subprocess
import time
from contextlib import ExitStack

from support import mads, sa
from support.daemon import Daemon
from support.echo import CLIENT
from support.lab import Lab, get_host_guid
from support.measuring import get_cpu_seconds, parse_verified_result
from support.process import BUILD, wait_until
from support.sa_tap import ENTRY, SaTap, is_lab_library_query

FLEET_SIZE, FABRIC_SIZE = 10_000, 2000
SERVICE_COUNT = 8  # ibsim allows ten clients.
VF_COUNT, GROUP_COUNT, JOB_PKEY = 7, 4, 0x8100
STALL_SECONDS, WINDOW_SECONDS, TIMEOUT_MS = 4, 14, 20_000
# The SA's cost factor and the stall's duration. A factor of 2 is an SA that is half busy.
STALLS = [(1, 4), (1, 20), (2, 20)]
LAUNCHES = [(hosts, peers, default) for hosts in (500, 2000) for peers in (100, 1990)
            for default in ("full", "limited")]

ROWS = {
    "fleet_idle": ("Idle, with SM events: a host's requests a minute", "<=", 10),
    "fleet_waiting": ("Idle, with a VF that waits for a slot: SA's CPU / idle", "<=", 1.01),
    **{f"fleet_stall_{factor}_{seconds}": (
        f"10,000 hosts, a stall of {seconds} s{', SA half busy' * (factor > 1)}: s until idle load",
        "<=", 30) for factor, seconds in STALLS},
    "fleet_deactivations": ("10,000 hosts, those stalls: VFs that become inactive", "<=", 0),
    **{f"fleet_restart_{events}": (
        f"10,000 hosts, an SM restart {'with' if events else 'without'} events: a host's requests",
        "<=", 50) for events in (1, 0)},
    **{f"fleet_launch_{hosts}_{peers}_{default}": (
        f"{hosts:,} hosts launch with {peers:,} peers, ALL={default}: time / direct",
        "<=", 0.5 if peers > 100 else 1.3) for hosts, peers, default in LAUNCHES},
    **{f"model_{name}": (f"The model's error, {subject}: %", "<=", 25) for name, subject in (
        ("stall", "requests in a stall"), ("restart", "requests after a restart"),
        ("launch", "requests of a launch"), ("launch_cpu", "a launch's SA CPU / direct"))},
}


def simulate(scenario, **options):
    arguments = [f"{key}={value}" for key, value in options.items()]
    return json.loads(subprocess.run([BUILD / "tests/simulate_fleet", scenario, *arguments],
                                     check=True, stdout=subprocess.PIPE).stdout)


def measure_model(scale):
    yield "fleet_idle", simulate("idle", events=1, seconds=3600)["requests"] / 60
    idle, waiting = (simulate("idle", vfs=count, seconds=600) for count in (VF_COUNT, VF_COUNT + 1))
    yield "fleet_waiting", waiting["cpu_seconds"] / idle["cpu_seconds"]
    stalls = {(factor, seconds): simulate("stall", hosts=FLEET_SIZE // scale, cost_factor=factor,
                                          seconds=seconds) for factor, seconds in STALLS}
    for (factor, seconds), result in stalls.items():
        yield f"fleet_stall_{factor}_{seconds}", result["recovery_seconds"]
    yield "fleet_deactivations", sum(result["deactivations"] for result in stalls.values())
    for events in (1, 0):
        yield f"fleet_restart_{events}", simulate("restart", hosts=FLEET_SIZE // scale,
                                                  events=events)["requests"]
    for hosts, peers, default in LAUNCHES:
        result = simulate("launch", hosts=FABRIC_SIZE // scale, services=hosts // scale, vfs=1,
                          groups=0, events=1, peers=peers // scale, limited=int(default != "full"))
        yield (f"fleet_launch_{hosts}_{peers}_{default}",
               result["seconds"] / result["direct_seconds"])


class RealFleet:
    def __init__(self, cleanup, directory, host_count):
        self.cleanup = cleanup
        self.lab = cleanup.enter_context(Lab(directory))
        self.tap = SaTap(self.lab)
        self.lab.start(self.lab.generate_fat_tree(host_count, "full"), sm=False)
        self.lab.start_sm("--sweep", 0)
        self.nodes = {number: self.lab.get_node(f"h{number}")
                      for number in range(10, 10 + SERVICE_COUNT)}
        self.daemons = [self.start_service(number) for number in self.nodes]

    def start_service(self, number):
        guids = {f"vf{slot}": (get_host_guid(number) | 1 << 57) + slot for slot in range(VF_COUNT)}
        daemon = Daemon(self.lab.directory / str(number), self.nodes[number].env)
        self.cleanup.enter_context(daemon)
        daemon.start_and_wait_active({name: {"guid": f"{guid:#018x}", "pkeys": [JOB_PKEY]}
                                      for name, guid in guids.items()})
        for name, guid in guids.items():
            guest = daemon.get_vf_host(name).open_peer()
            for index in range(GROUP_COUNT):
                join = sa.make_join(f"ff15::{index + 1}", mads.make_gid(guid), JOB_PKEY)
                assert guest.query_sa(join).status == 0
            guest.close()
        return daemon

    def get_log_size(self):
        return self.tap.log.stat().st_size // ENTRY.size

    def list_requests(self, start_index):
        """Returns the requests that OpenSM has received, except the lab's own."""
        data = self.tap.log.read_bytes()[start_index * ENTRY.size:self.get_log_size() * ENTRY.size]
        entries = ENTRY.iter_unpack(data[:len(data) - len(data) % ENTRY.size])
        requests = [mads.Mad.parse(raw) for is_from_sa, _, _, raw in entries if not is_from_sa]
        return [mad for mad in requests
                if not mad.method & mads.RESPONSE and not is_lab_library_query(mad)]

    def count_stall_requests(self):
        start_index = self.get_log_size()
        with self.lab.sm.pause():
            time.sleep(STALL_SECONDS)
        time.sleep(WINDOW_SECONDS - STALL_SECONDS)
        return len(self.list_requests(start_index)) / SERVICE_COUNT

    def count_restart_requests(self):
        """Returns the count from the new SM's start, and its downtime in seconds."""
        def count_joins():
            return sum((mad.attribute, mad.method) == (mads.MCMEMBER_RECORD, mads.SET)
                       for mad in self.list_requests(start_index))
        self.lab.stop_sm()
        start_time = time.monotonic()
        self.lab.start_sm("--sweep", 0)
        downtime, start_index = time.monotonic() - start_time, self.get_log_size()
        wait_until(lambda: count_joins() >= SERVICE_COUNT * VF_COUNT * GROUP_COUNT, "all joins")
        return len(self.list_requests(start_index)) / SERVICE_COUNT, downtime

    def measure_launch(self, hosts, peer_count):
        """Returns each host's request count, and OpenSM's CPU seconds."""
        start_index, initial_usage = self.get_log_size(), get_cpu_seconds(self.lab.sm.pid)
        for client in [host.spawn(CLIENT, "job", 1, peer_count, TIMEOUT_MS) for host in hosts]:
            assert client.wait() == 0 and parse_verified_result(client.stdout_text)
        return (len(self.list_requests(start_index)) / SERVICE_COUNT,
                get_cpu_seconds(self.lab.sm.pid) - initial_usage)


def measure_model_error(directory, scale):
    def get_error_percent(modelled, real):
        return 100 * abs(modelled / real - 1)

    host_count = FABRIC_SIZE // scale
    size, peer_count = {"hosts": host_count, "services": SERVICE_COUNT}, host_count - 10
    with ExitStack() as cleanup:
        fleet = RealFleet(cleanup, directory, host_count)
        modelled = simulate("stall", **size, seconds=STALL_SECONDS, window=WINDOW_SECONDS)
        yield "model_stall", get_error_percent(modelled["requests"], fleet.count_stall_requests())
        request_count, downtime = fleet.count_restart_requests()
        modelled = simulate("restart", **size, seconds=downtime)
        yield "model_restart", get_error_percent(modelled["requests"], request_count)
        request_count, cpu_seconds = fleet.measure_launch(
            [daemon.get_vf_host("vf0") for daemon in fleet.daemons], peer_count)
        for daemon in fleet.daemons:
            daemon.stop()
        _, direct_cpu_seconds = fleet.measure_launch(fleet.nodes.values(), peer_count)
    modelled = simulate("launch", **size, peers=peer_count)
    yield "model_launch", get_error_percent(modelled["requests"], request_count)
    yield "model_launch_cpu", get_error_percent(
        modelled["cpu_seconds"] / modelled["direct_cpu_seconds"], cpu_seconds / direct_cpu_seconds)


def measure_fleet(directory, scale):
    yield from measure_model(scale)
    yield from measure_model_error(directory, scale)
