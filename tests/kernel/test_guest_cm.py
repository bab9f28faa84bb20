"""The guest's CM on InfiniBand: its results beside the kernel's, and one guest on two ports.

One service has the adapters of hyp1 and hyp2. The kernel's CM on the node peer is always the peer.
"""
import re
from difflib import unified_diff
from ipaddress import IPv6Address

import pytest

from support import mads
from support.cm_probe import (PORT, Probe, accept_from_peer, connect, connect_to_peer, copy_probe,
                              exchange_sidr, execute, reject_request, resolve, resolve_route)
from support.host import Host
from support.infiniband import (BLUE_PKEY, RED_PKEY, InfinibandService, Subnet, make_addresses,
                                make_vf, port_numbers)
from support.kernel import make_lab
from support.lab import NODES
from support.rdma import expect_success

PEER4, PEER6 = make_addresses(4)
RED_ADDRESS, RED_PEER = "203.0.113.12", "203.0.113.4"
VFS = {"subject": {**make_vf(10), "port": "hyp1"},
       "rail0": {**make_vf(12, "shared", RED_PKEY), "addresses": [RED_ADDRESS], "port": "hyp1"},
       "rail1": {**make_vf(13), "port": "hyp2"}}


@pytest.fixture(scope="module")
def subnet(tmp_path_factory):
    with make_lab(tmp_path_factory.mktemp("lab")) as lab, \
            Subnet(lab.start(), ["hyp1", "hyp2", "peer"]) as subnet:
        yield subnet


@pytest.fixture(scope="module")
def peers(subnet):
    """The peer's Endpoints in the blue and the red partition."""
    return subnet.add_ipoib_interfaces("peer", {BLUE_PKEY: [PEER4, PEER6], RED_PKEY: [RED_PEER]})


@pytest.fixture(scope="module")
def service(subnet, peers):
    with InfinibandService(subnet, "hyp1", {}) as service:
        yield service.start_and_wait_active(
            VFS, {node: {"device": subnet.devices[node]} for node in ("hyp1", "hyp2")})


@pytest.fixture(scope="module")
def program(subnet):
    return copy_probe(subnet)


def join_group(source, group, space="udp", command="join"):
    def run_scenario(subject, peer):
        subject.execute(f"create id {space}", f"bind id {source} 0", "create_qp id")
        subject.execute_and_get_event(f"{command} id {group}")
        subject.execute("query_qp id", f"leave id {group}")
    return run_scenario


def make_scenarios(ipv4, ipv6, gid):
    """Each value is a scenario, and text that its transcript must contain."""
    ib, peer_ib = f"{gid}@8010", f"{mads.make_gid(NODES['peer'].guid)}@8010"
    return {
        "connect_ipv4": (connect_to_peer("-", PEER4, "tos 8"), "DISCONNECTED"),
        "connect_ipv6": (connect_to_peer(ipv6, PEER6, "ack_timeout 12"), "timeout=12"),
        "connect_af_ib": (connect_to_peer(ib, peer_ib), "DISCONNECTED"),
        "accept_ipv4": (accept_from_peer(PEER4, ipv4), "DISCONNECTED"),
        "accept_ipv6": (accept_from_peer(PEER6, ipv6), "DISCONNECTED"),
        "accept_af_ib": (accept_from_peer(peer_ib, ib), "DISCONNECTED"),
        "own_address": (resolve(ipv4, ipv4), "num_paths=1"),
        "unknown_gid": (resolve(ib, "fe80::99@8010"), "ROUTE_ERROR status=-22"),
        "rejected": (lambda subject, peer: reject_request(subject, peer, ipv4, PEER4), "REJECTED"),
        "sidr_client": (lambda subject, peer: exchange_sidr(subject, peer, ipv4, PEER4),
                        "ESTABLISHED"),
        "sidr_server": (lambda subject, peer: exchange_sidr(peer, subject, PEER6, ipv6, "ipoib"),
                        "qkey=b1b"),
        "sidr_af_ib": (lambda subject, peer: exchange_sidr(subject, peer, ib, peer_ib),
                       "ESTABLISHED"),
        "join_ipv4": (join_group(ipv4, "239.1.2.3"), "dgid=ff12400180100000:f010203"),
        "join_ipv6": (join_group(ipv6, "ff05:1:2:3::4"), "dgid=ff12600180100003:4"),
        "join_ipoib": (join_group(ipv4, "239.1.2.3", "ipoib"), "dgid=ff12401b80100000:f010203"),
        "join_send_only": (join_group(ipv4, "239.1.2.4", command="join_send_only"),
                           "MULTICAST_JOIN"),
        "bind_errors": (execute("create id tcp", "bind id fe80::99@8010 0",
                                "bind id 198.51.100.99 0", "create ipoib ipoib",
                                f"bind ipoib {ib} 0"), "EPROTONOSUPPORT")}


def run_scenarios(get_probes, ipv4, ipv6, gid):
    """Returns the transcript, without the subject's identity and the SA's choice of MLID."""
    identity = {ipv4: "IPV4", ipv6: "IPV6", gid: "GID",
                f"{int(IPv6Address(gid)) % 2**64:x}": "GUID"}
    lines = []
    for name, (scenario, expected) in make_scenarios(ipv4, ipv6, gid).items():
        subject, peer = get_probes(name)
        subject.transcript = peer.transcript = []
        scenario(subject, peer)
        text = "\n".join(subject.transcript)
        assert expected in text and "-> timeout" not in text, f"{name}: {text}"
        for value, placeholder in identity.items():
            text = text.replace(value, placeholder)
        text = re.sub(r"sgid_index=\d+(.*)dlid=49\d{3}", r"\1", text)
        lines += (f"{name}: {line}" for line in text.splitlines())
        for probe in (subject, peer):
            probe.execute_unrecorded("destroy_all")
    return lines


def test_vf_results_equal_kernel_results(subnet, service, peers, program):
    """The kernel finds the listener of an AF_IB request only in the initial namespace."""
    with subnet.programs:
        initial_host = Host(subnet.machine.directory, subnet.machine.env, subnet.programs)
        ip_kernel, ib_kernel, vf = (Probe(host, program) for host in (
            subnet.add_ipoib("hyp1", 11).host, initial_host, service.get_endpoint("subject").host))
        ip_peer, ib_peer = (Probe(host, program, "peer") for host in (peers[0].host, initial_host))
        expected = run_scenarios(
            lambda name: (ib_kernel, ib_peer) if "af_ib" in name else (ip_kernel, ip_peer),
            *make_addresses(11), mads.make_gid(NODES["hyp1"].guid))
        actual = run_scenarios(
            lambda name: (vf, ib_peer if "af_ib" in name else ip_peer),
            *make_addresses(10), mads.make_gid(service.get_vf_status("subject")["guid"]))
    assert actual == expected, "\n".join(unified_diff(expected, actual, "kernel", "VF", n=0))


def test_af_ib_datagram_request_reaches_vf_beside_kernel_cm(subnet, service, program):
    """Only its GRH distinguishes the request from one for the host."""
    with subnet.programs:
        names = ("rail1", "subject")
        client, server = (Probe(service.get_endpoint(name).host, program) for name in names)
        exchange_sidr(client, server, *(
            f"{mads.make_gid(service.get_vf_status(name)['guid'])}@8010" for name in names))
        assert "ESTABLISHED" in client.transcript[-2]


def test_one_guest_uses_two_vfs_on_two_ports(subnet, service, peers, program):
    rails = [("ibsim0", RED_ADDRESS, peers[1]), ("ibsim1", VFS["rail1"]["addresses"][0], peers[0])]
    with subnet.programs:
        guest = service.get_guest_host("rail0,rail1", subnet.programs)
        subject, peer = Probe(guest, program), Probe(peers[0].host, program, "peer")
        for device, address, peer_endpoint in rails:
            connect(subject, peer, "-", peer_endpoint.address)
            assert f"device={device} local={address}/" in subject.execute("describe client")
            assert "DISCONNECTED" in subject.transcript[-2]
            peer.execute("destroy_all")

        subject.execute("create listener tcp", f"bind listener 0.0.0.0 {PORT}", "listen listener")
        for device, address, _ in rails:
            assert resolve_route(peer, "-", address)
            peer.execute("create_qp client", "connect client")
            assert "CONNECT_REQUEST" in subject.execute("get_event request")
            assert f"device={device} local={address}/" in subject.execute("describe request")

        # A client runs under nice, since the server listens again only after it has replied.
        commands = [(f"ib_write_bw -R -F -s 4096 -n 20 -p {port}", port)
                    for port in (next(port_numbers), next(port_numbers))]
        servers = [endpoint.start_server(f"{command} -d {endpoint.device}", port)
                   for (_, _, endpoint), (command, port) in zip(rails, commands)]
        clients = [guest.spawn("nice", *command.split(), "-d", device, endpoint.address)
                   for (device, _, endpoint), (command, _) in zip(rails, commands)]
        expect_success(*clients, *servers)
        assert all("BW average" in client.stdout_text for client in clients)
