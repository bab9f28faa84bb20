"""Stock RDMA programs as VFs on InfiniBand, against the kernel's CM and against each other.

hyp1 shares its CM with the kernel through the steering module, and has an IPoIB interface of its
own in the VFs' partition. hyp2 has own_cm. peer has no service.
"""
import json
import signal
from pathlib import Path

import pytest

from support import mads, sa
from support.infiniband import (BLUE_PKEY, RED_PKEY, Subnet, expect_rping, make_vf, port_numbers,
                                start_rping)
from support.kernel import make_lab
from support.lab import NODES, format_partitions
from support.process import wait_until
from support.rdma import TOOLS, expect_success, wait_for_text

NODE_NAMES = ["hyp1", "hyp2", "peer"]
MOVABLE_GUID = "0x0002c903aa000001"
VFS = {"hyp1": {"alias1": make_vf(10), "shared1": make_vf(11, "shared"),
                "sibling": make_vf(12, "shared"), "limited1": make_vf(13, "shared", 0x0010),
                "limited_sibling": make_vf(15, "shared", 0x0010),
                "red1": make_vf(11, "shared", RED_PKEY), "red_alias": make_vf(14, pkey=RED_PKEY)},
       "hyp2": {"alias2": make_vf(20), "shared2": make_vf(21, "shared"),
                "limited2": make_vf(23, "shared", 0x0010),
                "red2": {**make_vf(24, "shared"), "pkeys": [BLUE_PKEY, RED_PKEY],
                         "address_pkey": RED_PKEY}}}
# The red partition's paths have SL 3, an MTU of 1024 bytes, and 5 Gb/s.
RED_PATH = {"drv_pkey": RED_PKEY, "drv_sl": 3, "drv_mtu": 1024, "drv_rate": 5}
QOS_POLICY = """\
qos-levels
    qos-level
        name: default
        sl: 0
    end-qos-level
    qos-level
        name: red
        sl: 3
        mtu-limit: 3
        rate-limit: 5
    end-qos-level
end-qos-levels
qos-match-rules
    qos-match-rule
        pkey: 0x0020
        qos-level-name: red
    end-qos-match-rule
end-qos-match-rules
"""


@pytest.fixture(scope="module")
def module_subnet(tmp_path_factory):
    members = dict.fromkeys(NODE_NAMES, "full")
    with make_lab(tmp_path_factory.mktemp("lab")) as lab:
        lab.set_partitions(format_partitions(p0010=members, p0020=members)
                           .replace("0x0020, ipoib", "0x0020, ipoib, sl=3"))
        (lab.directory / "qos.conf").write_text(QOS_POLICY)
        lab.start(sm=False).start_sm("--qos", "--qos_policy_file", "qos.conf")
        with Subnet(lab, NODE_NAMES) as subnet:
            subnet.start_service("hyp2", VFS["hyp2"], own_cm=True)
            subnet.start_service("hyp1", VFS["hyp1"])
            yield subnet


@pytest.fixture(scope="module")
def endpoints(module_subnet):
    return {"host": module_subnet.add_ipoib("hyp1", 2), "peer": module_subnet.add_ipoib("peer", 4),
            **{name: module_subnet.services[node].get_endpoint(name)
               for node in VFS for name in VFS[node]}}


@pytest.fixture(autouse=True)
def subnet(module_subnet):
    with module_subnet.programs:
        yield module_subnet
        module_subnet.print_logs()


def expect_rping_ipv6(client, server):
    expect_rping(client, server, server.ipv6_address)


def make_tool_check(tool):
    def expect_tool(client, server):
        port = 7174 if tool == "udaddy" else next(port_numbers)  # udaddy's port is fixed.
        server_command, client_command, expected_output = (
            text.format(server=server.address, port=port) for text in TOOLS[tool])
        server_process = server.start_server(server_command, port)
        client_process = client.start(client_command)
        expect_success(client_process, server_process)
        assert expected_output in client_process.stdout_text
    return expect_tool


def expect_ib_write_bw(client, server):
    """The client runs under nice, since the server listens again only after it has replied."""
    port = next(port_numbers)
    command = f"ib_write_bw -R -F -s 4096 -n 20 -p {port}"
    server_process = server.start_server(f"{command} -d {server.device}", port)
    client_process = client.start(f"nice {command} -d {client.device} {server.address}")
    expect_success(client_process, server_process)
    assert "BW average" in client_process.stdout_text


def expect_fi_pingpong(client, server):
    """libfabric finds its address with getifaddrs, and the two exchange theirs over TCP."""
    port = next(port_numbers)
    command = "fi_pingpong -p verbs -e msg -c -S 64 -I 3"
    server_process = server.start(f"{command} -d {server.device} -B {port}")
    server_process.wait_for(lambda: f":{port:04X} 00000000:0000 0A" in Path(
        f"/proc/{server_process.pid}/net/tcp").read_text(), "the server to listen")
    client_process = client.start(
        f"{command} -d {client.device} -P {port} {server.control_address}")
    expect_success(client_process, server_process)
    assert "usec/xfer" in client_process.stdout_text


PROGRAMS = {"rping": expect_rping, "rping_ipv6": expect_rping_ipv6,
            **{tool: make_tool_check(tool) for tool in TOOLS},
            "ib_write_bw": expect_ib_write_bw, "fi_pingpong": expect_fi_pingpong}
PAIRS = [*(pair for vf in ("alias1", "shared1", "alias2", "shared2")
           for pair in ((vf, "peer"), ("peer", vf))),
         ("alias1", "alias2"), ("shared2", "shared1"), ("shared1", "alias1"),
         ("shared1", "sibling"), ("host", "shared1"), ("shared1", "host"), ("host", "alias1"),
         ("alias1", "host")]


def make_matrix():
    """CI runs rping on every pair, and each other program on every fifth pair."""
    for program_index, program in enumerate(PROGRAMS):
        for pair_index, pair in enumerate(PAIRS):
            is_in_ci = program == "rping" or (program_index + pair_index) % 5 == 0
            yield pytest.param(program, *pair, marks=() if is_in_ci else pytest.mark.exhaustive)


@pytest.mark.parametrize("program, client, server", make_matrix())
def test_program_transfers_data(endpoints, program, client, server):
    PROGRAMS[program](endpoints[client], endpoints[server])


def test_host_keeps_ipoib_and_cm_in_partition_of_vfs(endpoints):
    host, peer = endpoints["host"], endpoints["peer"]
    peer.host.run("busybox", "ping", "-c", 1, host.address)
    expect_rping(host, peer)
    expect_rping(peer, host, host.ipv6_address)
    expect_rping(endpoints["shared2"], host)


@pytest.mark.parametrize("client, server", [("limited1", "peer"), ("peer", "limited2"),
                                            ("shared1", "limited1")])
def test_limited_member_connects_to_full_member(endpoints, client, server):
    expect_rping(endpoints[client], endpoints[server])


@pytest.mark.parametrize("client, server", [("red_alias", "red2"), ("red2", "red1")])
def test_connection_has_sl_mtu_and_rate_of_path(subnet, endpoints, client, server):
    client_process, _ = start_rping(endpoints[client], endpoints[server], options="-v -V -S 3000")
    wait_for_text(client_process, "rdma-ping-0")
    with client_process.pause():
        paths = [{field: qp[field] for field in RED_PATH}
                 for qp in subnet.list_resources("qp") if qp["type"] == "RC"]
    assert paths == [RED_PATH, RED_PATH]


def test_tenants_use_one_address_and_port_in_different_partitions(endpoints):
    port = next(port_numbers)
    arguments = f"-a {endpoints['shared1'].address} -p {port} -v -V"
    assert endpoints["red1"].address == endpoints["shared1"].address
    service = endpoints["red1"].service
    servers = [endpoints[name].start(f"rping -s {arguments}") for name in ("shared1", "red1")]
    wait_until(lambda: len(service.get_bound_ports()) == 2
               and all(server.is_sleeping() for server in servers), "both servers to listen")
    expect_success(endpoints["shared2"].start(f"rping -c {arguments} -C 2"),
                   endpoints["red2"].start(f"rping -c {arguments} -C 5"))
    for server in servers:
        wait_for_text(server, "DISCONNECT EVENT")
    assert [server.stdout_text.count("ping data") for server in servers] == [2, 5]


# The CM would retry for over a minute, so each message proves an explicit failure.
@pytest.mark.parametrize("client, arguments, error, vf, reason", [
    ("red1", "-a 198.51.100.4", "ADDR_ERROR", "red1", "no_neighbor"),
    ("shared1", "-I 198.51.100.12 -a 198.51.100.4", "Cannot assign requested address", "shared1",
     "foreign_address"),
    ("peer", "-a 198.51.100.12", "REJECTED, error 8", "sibling", "no_listener"),
    ("limited1", "-a 198.51.100.15", "ADDR_ERROR", "limited1", "no_neighbor"),
], ids=["wrong_partition", "foreign_address", "no_listener", "two_limited_members_of_port"])
def test_connection_fails_with_reason_in_trace(endpoints, client, arguments, error, vf, reason):
    wait_for_text(endpoints[client].start(f"rping -c {arguments}"), error)
    assert endpoints[vf].service.get_last_drop_reason(vf) == reason


def test_kernel_does_not_resolve_vf_in_other_partition(endpoints):
    wait_for_text(endpoints["peer"].start(f"rping -c -a {endpoints['red_alias'].address}"),
                  "ADDR_ERROR")


MCKEY_MGID = "ff12:4001:8010::f01:203"


def start_mckey(endpoint, options=""):
    process = endpoint.start(f"mckey -m 239.1.2.3 -b {endpoint.address} {options}")
    wait_for_text(process, "joined dgid")
    return process


def get_vf_gid(endpoint, name):
    return mads.make_gid(endpoint.service.get_vf_status(name)["guid"])


@pytest.mark.parametrize("sender, receivers", [("peer", ["alias1", "alias2"]),
                                               ("alias1", ["peer", "alias2"])],
                         ids=["from_kernel", "from_vf"])
def test_mckey_transfers_data(subnet, endpoints, sender, receivers):
    processes = [start_mckey(endpoints[name]) for name in receivers]
    assert get_vf_gid(endpoints["alias2"], "alias2") in subnet.query_members(MCKEY_MGID)
    expect_success(start_mckey(endpoints[sender], "-s"), *processes)
    wait_until(lambda: not subnet.query_members(MCKEY_MGID), "every member to leave")


def test_membership_lasts_until_last_process_ends(subnet, endpoints):
    vf = endpoints["alias1"]
    first, second = start_mckey(vf), start_mckey(vf)
    first.stop(signal.SIGKILL)
    expect_rping(vf, endpoints["peer"])
    vf.service.wait_until_idle()
    assert subnet.query_members(MCKEY_MGID) == {get_vf_gid(vf, "alias1")}
    second.stop(signal.SIGKILL)
    wait_until(lambda: not subnet.query_members(MCKEY_MGID), "the VF to leave")


def test_host_and_service_keep_each_others_memberships(subnet, endpoints):
    """Both are members under the port's GID, for which the SA has one record."""
    pkey, service = RED_PKEY, subnet.services["hyp1"]
    port_gid = mads.make_gid(NODES["hyp1"].guid)
    broadcast_mgid, solicited_node_mgid = sa.make_broadcast_mgid(pkey), "ff12:601b:8020::1:ff00:11"
    all_nodes_mgid = "ff12:601b:8020::1"

    def add_interface():
        subnet.add_ipoib_interfaces("hyp1", {pkey: ["fd00:20::11"]})
        wait_until(lambda: port_gid in subnet.query_members(all_nodes_mgid), "the host's joins")

    def remove_interface():
        subnet.remove_ipoib("hyp1", pkey)
        wait_until(lambda: port_gid not in subnet.query_members(all_nodes_mgid), "its leaves")

    add_interface()
    remove_interface()
    for mgid in (broadcast_mgid, solicited_node_mgid):
        wait_until(lambda: port_gid in subnet.query_members(mgid), f"the service to be in {mgid}")

    add_interface()
    service.reload({name: keys for name, keys in VFS["hyp1"].items() if pkey not in keys["pkeys"]})
    wait_until(lambda: not subnet.query_members("ff12:601b:8020::1:ff00:14"), "the VFs' leaves")
    service.wait_until_idle()
    assert all(port_gid in subnet.query_members(mgid)
               for mgid in (broadcast_mgid, solicited_node_mgid))
    remove_interface()
    service.reload(VFS["hyp1"])
    service.wait_until_active()


@pytest.mark.parametrize("owner", ["peer", "host", "shared2"])
def test_duplicate_address_stays_with_first_owner(subnet, endpoints, owner):
    service = subnet.services["hyp1"]
    service.add_vf("second", {**make_vf(0, "shared"), "addresses": [endpoints[owner].address]})
    try:
        status = service.wait_for("second", state="pending", reason="duplicate_address")
        assert endpoints[owner].address in status["detail"]
        expect_rping(endpoints["alias2"], endpoints[owner])
    finally:
        service.remove_vf("second")


@pytest.mark.parametrize("guid", [MOVABLE_GUID, "shared"])
def test_peers_with_warm_caches_reach_vf_after_move(subnet, endpoints, guid):
    """Each connection is the first attempt, and the kernel's neighbor entries do not expire."""
    peer = endpoints["peer"]
    peer.host.run("ip", "ntable", "change", "name", "arp_cache", "dev", "ib8010",
                  "base_reachable", 3_600_000)
    peer.host.run("ip", "ntable", "change", "name", "ndisc_cache", "dev", "ib8010",
                  "base_reachable", 3_600_000)
    keys = make_vf(30 if guid == "shared" else 31, guid)
    for node in ("hyp1", "hyp2", "hyp1"):
        service = subnet.services[node]
        service.add_vf("movable", keys)
        try:
            service.wait_until_active()
            vf = service.get_endpoint("movable")
            expect_rping(peer, vf)
            expect_rping_ipv6(peer, vf)
            expect_rping(endpoints["shared1"], vf)
            expect_rping(vf, peer)
        finally:
            service.remove_vf("movable")


def test_connections_lists_ip_addresses(endpoints):
    client, server = endpoints["shared1"], endpoints["peer"]
    wait_for_text(start_rping(client, server, options="-v")[0], "rdma-ping-0")
    row, = (row for row in client.service.get_connections() if row["state"] == "established")
    assert client.address in json.dumps(row) and server.address in json.dumps(row)
