"""A VF's owner can examine that VF, learns nothing of the others, and has bounded costs."""
import json
import socket
import sys
import time
from contextlib import suppress
from dataclasses import replace

import pytest

from support import cm, mads
from support.daemon import Daemon
from support.host import Host
from support.lab import NODES
from support.process import wait_until
from support.users import Users, needs_root

pytestmark = needs_root
ALICE, BOB, UNLISTED, TEAM, MONITORS = 61021, 61022, 61023, 61024, 61025
HYP1, PEER = NODES["hyp1"], NODES["peer"]
GUIDS = {name: 0x0002c903aa000001 + index
         for index, name in enumerate(("blue", "navy", "teal", "red"))}
GIDS = {name: mads.make_gid(guid) for name, guid in GUIDS.items()}
VFS = {name: {"guid": f"{GUIDS[name]:#018x}", "pkeys": [pkey], "owner": owner,
              "classes": ["cm", "0x32"]}
       for name, pkey, owner in (("blue", 0x8010, ALICE), ("navy", 0x8010, f":{TEAM}"),
                                 ("teal", 0x8010, BOB), ("red", 0x8020, BOB))}
PORTS = {"ib": {"own_cm": True}}
# Sends argv[2] on each of argv[3] connections, prints the first line of each reply, and waits.
RAW_CLIENT = """
import signal, socket, sys
clients = []
for _ in range(int(sys.argv[3])):
    clients.append(socket.socket(socket.AF_UNIX))
    clients[-1].connect(sys.argv[1])
    if sys.argv[2]:
        try:
            clients[-1].sendall(sys.argv[2].encode() + b"\\n")
        except BrokenPipeError:
            pass
        print(clients[-1].makefile().readline(), end="")
print("null", flush=True)
signal.pause()
"""


@pytest.fixture
def service(module_lab, tmp_path):
    with Daemon(tmp_path, module_lab.get_node("hyp1").env) as daemon:
        daemon.users = Users(daemon)
        daemon.settings["monitor_group"] = MONITORS
        daemon.remote = module_lab.get_node("peer", daemon)
        yield daemon.start_and_wait_active(VFS, PORTS)


@pytest.fixture
def alice(service):
    return service.users.get_cli_host(ALICE)


def run_json(user, *args):
    return json.loads(user.run("--json", *args, check=False).stdout)


def start_trace(user, *options):
    process = user.spawn("trace", "--json", *options)
    process.wait_for(lambda: "madtun: tracing" in process.stderr_text, "the subscription")
    return process


def parse_records(text):
    return [json.loads(line) for line in text.split("\n")[:-1]]


def send_raw_requests(service, uid, request, count=1):
    """Returns the replies. The connections stay open until the test ends."""
    host = Host(service.users.directory, service.operator.env, service,
                ("setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"))
    client = host.spawn(sys.executable, "-IS", "-c", RAW_CLIENT,
                        service.runtime_dir / "owner.sock", request and json.dumps(request), count)
    client.wait_for(lambda: client.stdout_text.endswith("null\n"), "the replies")
    return parse_records(client.stdout_text)[:-1]


def test_status_lists_only_owned_vfs_and_no_port(service, alice):
    status = run_json(alice, "status")
    assert status == {"ports": [], "vfs": [service.get_vf_status("blue")]}
    assert [line.split()[0] for line in alice.run("status").stdout.splitlines()] == ["VF", "blue"]
    member = service.users.get_cli_host(ALICE, TEAM)
    assert [vf["name"] for vf in run_json(member, "status")["vfs"]] == ["blue", "navy"]
    assert run_json(service.users.get_cli_host(UNLISTED), "status")["code"] == "permission_denied"


def test_error_is_the_same_for_foreign_and_nonexistent_vf(service, alice):
    for command in ("stats --vf {}", "connections --vf {}", "connections --listening --vf {}",
                    "reach {} 4", "trace --vf {}", "trace --drops --last 1 --vf {}"):
        for name in ("red", "absent"):
            assert run_json(alice, *command.format(name).split()) == {
                "error": f'this user owns no VF named "{name}"', "code": "not_found"}, command


def test_service_refuses_other_requests_of_an_owner(service):
    for command in ("vf add", "vf lease", "vf set", "vf del", "vf resume", "vf show", "vf list",
                    "vf wait", "vf export", "reload", "usage", "groups", "explain", "doctor"):
        [reply] = send_raw_requests(service, ALICE, {"command": command, "vf": "blue"})
        assert reply["code"] == "permission_denied", command


def test_monitor_can_trace_only_the_vf_that_it_owns(service):
    monitor = service.users.get_cli_host(ALICE, MONITORS)
    assert len(run_json(monitor, "status")["vfs"]) == len(VFS)
    start_trace(monitor, "--vf", "blue")
    assert run_json(monitor, "trace", "--vf", "red")["code"] == "not_found"


def test_stats_and_trace_omit_other_tenants_and_the_service(service, alice):
    trace, operator_trace = start_trace(alice, "--own"), service.start_trace()
    blue, red = (service.get_vf_host(name).open_peer() for name in ("blue", "red"))
    red.listen().query_sa(mads.make_node_query())
    red.send(mads.make_vendor_mad(b"secret"), HYP1.lid, gid=GIDS["blue"])
    operator_trace.wait_for(vf="blue", reason="foreign_partition")
    hidden_gid = mads.make_gid(NODES["red1"].guid)
    path_query = replace(mads.make_path_query(GIDS["blue"], hidden_gid), method=mads.GET)
    assert blue.query_sa(path_query).status != 0
    visible_lids = mads.parse_node_lids(blue.query_sa(mads.make_node_query(tid=77)))
    assert operator_trace.wait_for(vf="blue", attribute="NodeRecord", direction="in",
                                   verdict="forward")["hidden_records"] > 0
    trace.wait_for(lambda: parse_records(trace.stdout_text)[-1:]
                   and parse_records(trace.stdout_text)[-1]["size"] > 256, "the table's record")

    records = parse_records(trace.stdout_text)
    assert [(record["direction"], record["attribute"], record["reason"]) for record in records] == [
        ("out", "PathRecord", None), ("in", "PathRecord", "no_path"),
        ("out", "NodeRecord", None), ("in", "NodeRecord", None)]
    assert all((record["vf"], record["hidden_records"], record["wire_tid"]) == ("blue", 0, None)
               for record in records)
    assert records[-1]["size"] == mads.SA_DATA + 112 * len(visible_lids)
    drops = parse_records(alice.run("trace", "--json", "--drops", "--last", 99).stdout)
    assert [record["reason"] for record in drops] == ["no_path"]

    stats = run_json(alice, "stats")
    assert {(row["vf"], row["reason"]) for row in stats["counters"]} == {("blue", None),
                                                                         ("blue", "no_path")}
    assert {row["vf"] for row in stats["sa_response_times"]} == {"blue"}
    [usage] = stats["usage"]["vfs"]
    assert stats["usage"]["ports"] == []
    assert usage["refusals"] == [{"reason": "no_path", "count": 1}]
    assert "memory" not in [quota["name"] for quota in usage["quotas"]]


def test_undelivered_mad_has_no_sender_and_no_payload(service, alice):
    teal = service.get_vf_host("teal").open_peer().listen()
    teal.send(mads.make_vendor_mad(b"secret"), HYP1.lid, gid=GIDS["blue"])

    def list_drops(*options):
        return parse_records(alice.run("trace", "--json", "--drops", "--last", 9, *options).stdout)
    [record] = wait_until(list_drops, "the drop")
    assert (record["reason"], record["peer_gid"], record["peer_lid"]) == ("no_listener", None, 0)
    assert b"secret".hex() not in record["mad"]
    assert list_drops("--peer", GIDS["teal"]) == []
    assert b"secret".hex() in service.run_cli("trace", "--json", "--drops", "--last", 9).stdout


def test_other_vfs_do_not_affect_the_drop_history(service, alice):
    def cause_drops(name, count):
        guest = service.get_vf_host(name).open_peer()
        for tid in range(count):
            guest.send(mads.make_vendor_mad(tid=tid, mgmt_class=0x33), PEER.lid)
        guest.query_sa(mads.make_node_query(HYP1.lid))

    def list_drops():
        lines = parse_records(alice.run("trace", "--json", "--drops", "--last", 99).stdout)
        return [line.get("lost") or int(line["guest_tid"], 16) & 0xff for line in lines]
    cause_drops("blue", 40)
    assert list_drops() == list(range(40))
    cause_drops("red", 1100)
    assert list_drops() == list(range(40))


def test_connections_lists_only_owned_vfs(service, alice):
    cm.listen(service.remote.open_peer())
    for name in ("blue", "teal"):
        cm.listen(service.get_vf_host(name).open_peer()).send(
            cm.make_req(1, GIDS[name], mads.make_gid(PEER.guid), (HYP1.lid, PEER.lid), 0x8010),
            PEER.lid)
    wait_until(lambda: len(service.get_connections()) == 2, "both connections")
    assert [row["vf"] for row in run_json(alice, "connections")["connections"]] == ["blue"]


def test_reach_does_not_distinguish_hidden_peers(service, alice):
    def run_reach(peer):
        return {**run_json(alice, "reach", "blue", peer), "peer": None}
    assert run_reach(PEER.lid)["result"] == run_reach(f"{PEER.guid:#x}")["result"] == "yes"
    assert run_reach(PEER.lid)["path"] == run_json(service.users.get_cli_host(0), "reach", "blue",
                                                   PEER.lid)["path"]
    assert run_reach(PEER.lid)["peer_pkeys"] == []

    unused = run_reach("0x0002c903aa0000ff")
    assert [reason["reason"] for reason in unused["reasons"]] == ["no_path"]
    for peer in (GIDS["red"], NODES["red1"].lid, f"{NODES['outside'].guid:#x}", 999):
        assert run_reach(peer) == unused, peer

    # Another owner's VF in the same partition has a path, but no name and no settings.
    service.reload(VFS | {"teal": VFS["teal"] | {"classes": []}}, PORTS)
    sibling = run_reach(GIDS["teal"])
    assert sibling["result"] == "unknown" and sibling["path"] and "teal" not in json.dumps(sibling)
    service.run_cli("vf", "suspend", "teal")
    assert run_reach(GIDS["teal"]) == unused


def test_reach_is_charged_to_the_vf_and_runs_once_at_a_time(service, alice, module_lab):
    def get_sa_cost():
        return run_json(alice, "stats")["usage"]["vfs"][0]["sa_cost"]
    service.run_cli("reach", "blue", PEER.lid)
    assert get_sa_cost() == 0
    alice.run("reach", "blue", PEER.lid)
    assert get_sa_cost() > 0

    with module_lab.sm.pause():
        checks = [alice.spawn("--json", "reach", "blue", PEER.lid) for _ in range(2)]
        wait_until(lambda: any('"busy"' in check.stdout_text for check in checks), "the refusal")
    assert sum('"busy"' in check.stdout_text for check in checks) == 1


def test_new_owner_inherits_no_history_and_old_trace_ends(service, alice):
    trace = start_trace(alice)
    service.get_vf_host("blue").run("perfquery", PEER.lid, check=False)
    assert run_json(alice, "stats")["counters"]
    assert alice.run("trace", "--drops", "--last", 9).stdout

    service.reload(VFS | {"blue": VFS["blue"] | {"owner": UNLISTED}}, PORTS)
    assert trace.wait() == 1 and "have another owner" in trace.stderr_text
    assert run_json(alice, "status")["code"] == "permission_denied"
    new_owner = service.users.get_cli_host(UNLISTED)
    assert run_json(new_owner, "stats")["counters"] == []
    assert new_owner.run("trace", "--drops", "--last", 9).stdout == ""


def test_owner_at_its_limits_blocks_no_other_client(service, alice):
    replies = send_raw_requests(service, ALICE, {"command": "trace"}, count=6)
    assert [reply.get("code") for reply in replies] == [None] * 4 + ["busy"] * 2
    send_raw_requests(service, ALICE, "", count=400)
    send_raw_requests(service, UNLISTED, "", count=400)
    assert "connections of this owner" in run_json(alice, "status")["error"]
    start_trace(service.users.get_cli_host(BOB))
    service.start_trace()
    alice.run("exec", "blue", "--", "true")
    service.run_cli("vf", "suspend", "blue")


def test_owner_requests_and_trace_records_are_rate_limited(service, alice):
    """Each rate has a burst of one second. The counts exceed the bounds on a fast machine."""
    trace, mad_count, start_time = start_trace(alice), 4000, time.monotonic()
    service.get_vf_host("blue").open_peer().query_sa_batch(
        [mads.make_path_query(GIDS["blue"], GIDS["blue"])] * mad_count, in_flight=50)
    wait_until(lambda: sum(line.get("lost", 1) for line in parse_records(trace.stdout_text))
               >= mad_count, "a record or a loss for each MAD")
    records = [line for line in parse_records(trace.stdout_text) if "lost" not in line]
    assert len(records) <= 1000 * (1 + time.monotonic() - start_time)

    start_time = time.monotonic()
    replies = send_raw_requests(service, BOB, {"command": "claims"}, count=500)
    errors = [reply["error"] for reply in replies if "error" in reply]
    assert len(replies) - len(errors) <= 100 * (1 + time.monotonic() - start_time)
    assert all("limit of 100 requests per second" in error for error in errors)


def test_client_that_sends_a_descriptor_is_disconnected(service):
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(service.runtime_dir / "monitor.sock"))
        socket.send_fds(client, [b'{"command": "status"}\n'], [sys.__stderr__.fileno()])
        with suppress(ConnectionResetError):
            assert client.recv(1) == b""
    assert service.get_status()["vfs"]
