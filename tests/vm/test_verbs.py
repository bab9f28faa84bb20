"""Tunnel and proxy QPs, on a dedicated device whose link the tests can disable."""
import json
import signal
import sys
from contextlib import ExitStack

import pytest

from support.daemon import Daemon
from support.host import Host
from support.process import BUILD, TIMEOUT_SECONDS

PORTS = {"spare": {"device": "rxe2", "number": 1}}
VFS = {"web": {"gids": ["203.0.113.1"], "verbs": True},
       "six": {"gids": ["fd00:2::1"], "verbs": True}}
DROPS = ("wrong_qp", "wrong_gid", "wrong_secret", "wrong_length")
PING = ("ping", "--transport", "verbs", "--timeout", TIMEOUT_SECONDS)

# The service refuses SA queries on RoCE locally, so a response proves both tunnel directions.
FORKING_GUEST = """
import ctypes, os
umad = ctypes.CDLL(None)
port = umad.umad_open_port(None, 0)
agent = umad.umad_register(port, 3, 2, 0, None)
def query_sa():
    query = ctypes.create_string_buffer(bytes(64) + bytes([1, 3, 2, 1]), 320)
    umad.umad_set_addr(query, 1, 1, 0, 0)
    assert umad.umad_send(port, agent, query, 256, 60000, 0) == 0
    assert umad.umad_recv(port, query, ctypes.byref(ctypes.c_int(256)), -1) == agent
    assert (umad.umad_status(query), query.raw[67]) == (0, 0x81)
    assert "libibverbs" in open("/proc/self/maps").read()
query_sa()
if os.fork() == 0:
    query_sa()
else:
    assert os.wait()[1] == 0
    query_sa()
"""


@pytest.fixture(scope="module")
def service(machine, tmp_path_factory):
    with ExitStack() as cleanup:
        host = Host(tmp_path_factory.mktemp("verbs"), machine.env, cleanup)
        cleanup.callback(host.run, "sh", "-ec", "rdma link delete rxe2; ip link delete spare0")
        host.run("sh", "-ec", """
            ip link add spare0 up type veth peer spare1
            ip link set spare1 up
            echo 1 >/proc/sys/net/ipv6/conf/spare0/keep_addr_on_down
            for address in 203.0.113.1/24 203.0.113.2/24 fd00:2::1/64; do
                ip address add $address dev spare0
            done
            rdma link add rxe2 type rxe netdev spare0""")
        yield cleanup.enter_context(Daemon(host.directory, machine.env)).start_and_wait_active(
            VFS, PORTS)


def get_counters(service):
    return service.get_vf_status("web")["tunnel_qp"]


def wait_for_increase(service, counter, before):
    def get_increased_counters():
        current = get_counters(service)
        return current[counter] > before[counter] and current
    return service.process.wait_for(get_increased_counters, f"{counter} to increase")


def start_burst(service, host, vf="web", count=20, size=256):
    return host.spawn("madtun", "--runtime-dir", service.runtime_dir, *PING, vf, "--json",
                      "--interval", 0, "--count", count, "--size", size)


def expect_no_loss(ping, count=20):
    assert ping.wait(TIMEOUT_SECONDS) == 0, ping.stdout_text + ping.stderr_text
    summary = json.loads(ping.stdout_text)
    assert (summary["received"], summary["corrupt"]) == (count, 0)


def start_continuous_ping(service, host):
    ping = host.spawn("madtun", "--runtime-dir", service.runtime_dir, *PING, "web",
                      "--interval", 0.1, "--count", 100000)
    ping.wait_for(lambda: "seq=1 " in ping.stdout_text, "the first response")
    return ping


def expect_ping_continues(ping):
    """Waits for more responses than the tunnel can buffer, and checks that none is missing."""
    target_count = ping.stdout_text.count("seq=") + 20
    ping.wait_for(lambda: ping.stdout_text.count("seq=") > target_count, "further responses")
    assert ping.stop(signal.SIGINT) == 0, ping.stdout_text + ping.stderr_text
    sequence_numbers = [int(line.split("seq=")[1].split()[0])
                        for line in ping.stdout_text.splitlines() if "seq=" in line]
    assert sequence_numbers == list(range(1, len(sequence_numbers) + 1))


def send_stray_datagram(service, host, defect):
    sender = host.spawn(BUILD / "tests/stray_datagram", service.get_vf_status("web")["socket"],
                        defect)
    sender.wait_for(lambda: "sent" in sender.stdout_text, "the datagram to be sent")


@pytest.mark.parametrize("vf", VFS)
def test_64_kib_messages_arrive_intact(service, host, vf):
    expect_no_loss(start_burst(service, host, vf, count=2, size=65536), 2)


def test_burst_larger_than_receive_queues_loses_no_mad(service, host):
    expect_no_loss(start_burst(service, host, count=2500), 2500)


def test_attachments_of_one_vf_share_one_qp(service, host):
    continuous_ping = start_continuous_ping(service, host)
    for ping in [start_burst(service, host, count=50, size=size) for size in (8, 257, 1000)]:
        expect_no_loss(ping, 50)
    qps = json.loads(host.run("rdma", "-j", "resource", "show", "qp", "link", "rxe2/1").stdout)
    assert 1 <= sum(qp.get("pid") == service.process.pid for qp in qps) <= len(VFS)
    expect_ping_continues(continuous_ping)


def test_guest_library_works_after_fork(service):
    service.get_vf_host("web").with_env(MADTUN_TRANSPORT="verbs").run(sys.executable, "-S", "-c",
                                                                      FORKING_GUEST)


@pytest.mark.parametrize("defect", ["qp", "gid", "secret", "length"])
def test_stray_datagram_is_dropped_and_counted(service, host, defect):
    before = service.wait_for("web", attachments=0)["tunnel_qp"]
    send_stray_datagram(service, host, defect)
    after = wait_for_increase(service, f"wrong_{defect}", before)
    assert {drop: after[drop] - before[drop] for drop in DROPS} == {
        drop: drop == f"wrong_{defect}" for drop in DROPS}
    assert after["resends"] == before["resends"]  # An echo would be unacknowledged, and resent.


def test_tunnel_recovers_from_oversized_datagram(service, host):
    ping, before = start_continuous_ping(service, host), get_counters(service)
    send_stray_datagram(service, host, "oversized")
    wait_for_increase(service, "recoveries", before)
    expect_ping_continues(ping)


def test_tunnel_recovers_from_link_down(service, host):
    ping = start_continuous_ping(service, host)
    # The service retransmits the echo, which fails once the link is down.
    send_stray_datagram(service, host, "none")
    before = wait_for_increase(service, "resends", get_counters(service))
    host.run("ip", "link", "set", "spare0", "down")
    try:
        wait_for_increase(service, "recoveries", before)
    finally:
        host.run("ip", "link", "set", "spare0", "up")
    expect_ping_continues(ping)


def test_disabling_verbs_closes_verbs_tunnels(service, host):
    ping = start_continuous_ping(service, host)
    service.reload({**VFS, "web": {**VFS["web"], "verbs": False}}, PORTS)
    try:
        assert ping.wait(TIMEOUT_SECONDS) == 1
        assert "verbs = true" in ping.stderr_text
        service.run_cli("ping", "web", "--count", 1)
    finally:
        service.reload(VFS, PORTS)
    expect_no_loss(start_burst(service, host))
