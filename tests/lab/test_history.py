"""`madtun trace` as a flight recorder: the history, processes, flows and closed connections."""
import json
import os
import re
import signal
import socket
import subprocess
from datetime import datetime

import pytest

from support import cm, mads
from support.echo import CLIENT, EchoDaemon, make_numbered_vfs
from support.lab import NODES
from support.process import BUILD, wait_until
from support.users import Users, needs_root

HYP1, HYP2, PEER = NODES["hyp1"], NODES["hyp2"], NODES["peer"]
BLUE, RED = "0x0002c903aa000001", "0x0002c903aa000002"
PKEY, GUEST_ID, SERVER_ID = 0x8010, 0x1234, 0x5678
SECRET = b"tenant's secret"


def run_json_trace(daemon, *options):
    lines = daemon.run_cli("trace", "--json", *options).stdout.splitlines()
    return [json.loads(line) for line in lines]


def list_mads(daemon, *options):
    return [record for record in run_json_trace(daemon, "--since", "10m", *options)
            if record["verdict"]]


def draw_flows(daemon, *options, width=100):
    operator = daemon.operator.with_env(COLUMNS=str(width))
    text = operator.run("madtun", "trace", "--flow", *options).stdout
    assert re.fullmatch(r"[ -~\n]*", text) and max(map(len, text.split("\n"))) <= width, text
    return text


def diagnose(daemon, *options):
    """Returns the diagram of the last failed flow with its white space normalised."""
    narrow, wide = (draw_flows(daemon, "--drops", *options, width=width) for width in (40, 100))
    print(narrow, wide, sep="")
    assert narrow.count("stopped") == wide.count("stopped here") == 1
    return " ".join(wide.split())


def restart(daemon):
    daemon.kill()
    daemon.start()


@pytest.fixture
def start_host(lab, make_daemon):
    def start(node, vfs):
        daemon = make_daemon(node)
        probe = lab.get_node(node, daemon).open_peer()
        ports = {"ib": {"device": probe.get_port()["device"], "own_cm": True}}
        probe.close()
        return daemon.start_and_wait_active(vfs, ports)
    return start


def make_vf(guid, pkey=PKEY, **keys):
    return {"guid": guid, "pkeys": [pkey], **keys}


def open_cm_guest(daemon, vf):
    return cm.listen(daemon.get_vf_host(vf).open_peer())


def send_req(client, lid):
    """Sends an RDMA-CM REQ from blue to red, whose port has `lid`."""
    request = cm.make_req(GUEST_ID, mads.make_gid(BLUE), mads.make_gid(RED), (HYP1.lid, lid), PKEY,
                          private_data=SECRET)
    client.send(request, lid)


def connect(client, server, lid):
    """Returns the REQ as the server received it."""
    send_req(client, lid)
    req = cm.expect_message(server, cm.REQ)
    cm.send_response(server, req, cm.make_rep(SERVER_ID, cm.parse_ids(req.mad)[0]))
    rep = cm.expect_message(client, cm.REP)
    cm.send_response(client, rep,
                     cm.make_message(cm.RTU, GUEST_ID, cm.parse_ids(rep.mad)[0], SECRET))
    cm.expect_message(server, cm.RTU)
    return req


def test_wrong_key_on_far_host_is_found_in_merged_captures(start_host):
    near = start_host("hyp1", {"blue": make_vf(BLUE)})
    far = start_host("hyp2", {"red": make_vf(RED, 0x7fff)})
    server, client = open_cm_guest(far, "red"), open_cm_guest(near, "blue")
    for _ in range(3):
        send_req(client, HYP2.lid)
    wait_until(lambda: len(list_mads(far, "--attribute", "req")) == 3, "the three REQs")
    client.close()
    server.close()
    near.wait_for("blue", attachments=0)
    for daemon in (near, far):
        restart(daemon)
        daemon.run_cli("trace", "--since", "10m", "--own", "--write", "night.pcapng")

    captures = ("--read", "night.pcapng", far.directory / "night.pcapng")
    diagram = diagnose(near, *captures)
    assert re.search(r"FAILED: the far service on \S+, for vf red, dropped the REQ with P_Key "
                     r"0x8010: foreign_partition", diagram)
    assert "2 retries" in diagram and f"pid {client.process.pid}" in diagram
    assert [(record["vf"], record["verdict"]) for record in
            run_json_trace(near, *captures, "--attribute", "req", "--count", 1)] == [
                ("blue", "forward")]


def test_stopped_peer_is_found_after_restart(start_host):
    near = start_host("hyp1", {"blue": make_vf(BLUE)})
    far = start_host("hyp2", {"red": make_vf(RED)})
    server, client = open_cm_guest(far, "red"), open_cm_guest(near, "blue")
    with server.process.pause():
        for _ in range(3):
            send_req(client, HYP2.lid)
        client.close()
        wait_until(lambda: list_mads(far, "--attribute", "rej"), "the service's REJ")
    server.close()
    for daemon in (near, far):
        restart(daemon)

    assert f"FAILED: the peer at lid {HYP2.lid} did not answer the REQ" in diagnose(
        near, "--since", "10m")
    assert re.search(rf"FAILED: pid {server.process.pid} \(python[\d.]*\) in vf red did not answer "
                     "the REQ", diagnose(far, "--since", "10m"))


def test_flood_by_other_process_of_same_vf_is_found_after_restart(start_host):
    daemon = start_host("hyp1", {"blue": make_vf(BLUE, rate=100)})
    victim = daemon.get_vf_host("blue").open_peer()
    flood = daemon.get_vf_host("blue").spawn(CLIENT, "node", 500, 1_000_000, 20_000)
    wait_until(lambda: len(list_mads(daemon, "--pid", flood.pid)) > 500, "the flood's backlog")
    assert victim.send_and_receive(mads.make_node_query(), NODES["sm"].lid, timeout_ms=100).error
    wait_until(lambda: list_mads(daemon, "--pid", victim.process.pid, "--drops"), "the drop")
    flood.stop()
    victim.close()
    stats = json.loads(daemon.run_cli("stats", "--json", "--vf", "blue").stdout)
    restart(daemon)

    assert [(record["direction"], record["verdict"], record["reason"], record["wire_tid"])
            for record in list_mads(daemon, "--pid", victim.process.pid)] == [
                ("out", "queue", None, None), ("out", "drop", "throttled", None)]
    assert "queue" not in [row["verdict"] for row in stats["counters"]]
    diagram = diagnose(daemon, "--since", "10m", "--pid", victim.process.pid)
    assert "dropped the GetTable: throttled" in diagram
    assert re.search(rf"In the same VF, pid {flood.pid} \(mad_client\) sent \d+ MADs", diagram)


def test_hung_sm_is_found_after_restart(lab, start_host):
    daemon = start_host("hyp1", {"blue": make_vf(BLUE)})
    guest = daemon.get_vf_host("blue").open_peer()
    with lab.sm.pause():
        assert guest.send_and_receive(mads.make_node_query(), NODES["sm"].lid, timeout_ms=100).error
        guest.close()
        wait_until(lambda: "sm_silent" in [record["cause"] for record in
                                           run_json_trace(daemon, "--since", "10m")], "the event")
    restart(daemon)

    diagram = diagnose(daemon, "--since", "10m")
    assert "FAILED: the SA at lid 1 did not answer the GetTable" in diagram
    assert "port ib: the SM at lid 1 does not respond" in diagram


def test_connection_is_followed_from_request_to_exit(start_host):
    daemon = start_host("hyp1", {"blue": make_vf(BLUE), "red": make_vf(RED)})
    plain_trace, payload_trace = daemon.start_trace(), daemon.start_trace("--payload")
    flow_trace = daemon.start_trace("--flow", "--class", "cm")
    client, server = open_cm_guest(daemon, "blue"), open_cm_guest(daemon, "red")
    req = connect(client, server, HYP1.lid)
    assert {(row["vf"], row["pid"], row["uid"]) for row in daemon.get_connections()} == {
        ("blue", client.process.pid, os.getuid()), ("red", server.process.pid, os.getuid())}
    assert re.match("established in", flow_trace.wait_for(failed=False)["summary"])
    client.close()
    cm.expect_message(server, cm.DREQ)
    wire_id = cm.parse_ids(req.mad)[0]
    cm.send_response(server, req, cm.make_message(cm.DREP, SERVER_ID, wire_id))
    for trace in (plain_trace, payload_trace):
        trace.wait_for(vf="red", event="connection", cause="disconnected")
    daemon.kill()

    assert list_mads(daemon, "--drops") == []
    assert [(row["vf"], row["pid"], row["state"], row["ended_by"], row["cause"])
            for row in daemon.get_connections("--closed")] == [
        ("blue", client.process.pid, "established", "service", "process_exited"),
        ("red", server.process.pid, "closing", "peer", "disconnected")]
    assert "its process exited" in daemon.run_cli("connections", "--closed", "--vf", "blue").stdout

    def list_messages(*options):
        return [f"{record['direction']} {record['attribute']}"
                for record in list_mads(daemon, *options)]
    server_messages = ["in REQ", "out REP", "in RTU", "in DREQ", "out DREP"]
    assert list_messages("--connection", SERVER_ID) == server_messages
    assert list_messages("--connection", GUEST_ID) == [
        "out REQ", "in REP", "out RTU", "out DREQ", "in DREP"]
    assert len(list_messages("--connection", wire_id)) == 10
    assert list_messages("--peer", mads.make_gid(BLUE), "--vf", "red") == server_messages
    diagram = draw_flows(daemon, "--since", "10m", "--connection", SERVER_ID)
    print(diagram, draw_flows(daemon, "--since", "10m", width=40))
    assert list(dict.fromkeys(re.findall(r"- ([A-Z]+) -", diagram))) == [
        "REQ", "REP", "RTU", "DREQ", "DREP"]
    assert re.search(r"OK: established in .*; its process exited\n", diagram)

    assert payload_trace.process.stdout_text.count(SECRET.hex()) == 4
    assert SECRET.hex() not in plain_trace.process.stdout_text
    assert SECRET not in (daemon.runtime_dir / "history").read_bytes()


def test_ip_address_in_request_is_kept_and_matched(start_host):
    daemon = start_host("hyp1", {"blue": make_vf(BLUE)})
    request = cm.make_ip_req(GUEST_ID, "198.51.100.1", "198.51.100.2", 7471)
    open_cm_guest(daemon, "blue").send(request, PEER.lid)
    wait_until(lambda: list_mads(daemon, "--peer", "198.51.100.2"), "the REQ")
    assert list_mads(daemon, "--peer", "198.51.100.3") == []
    assert "CM connection to 198.51.100.2 port 7471" in draw_flows(daemon, "--last", 1)


@pytest.fixture
def echo_daemon(tmp_path):
    with EchoDaemon(tmp_path) as daemon:
        yield daemon


def test_history_is_readable_while_service_is_stuck_or_down(echo_daemon):
    echo_daemon.start_and_wait_active(make_numbered_vfs(2))
    command = echo_daemon.directory / "\x1b]0;é\x07client"
    command.symlink_to(CLIENT)
    client = echo_daemon.get_vf_host("vf0").spawn(command, "echo", 1, 3)
    assert client.wait() == 0
    echo_daemon.run_cli("vf", "suspend", "vf0")
    with echo_daemon.process.pause():
        timeline = run_json_trace(echo_daemon, "--since", "10m", "--vf", "vf0")
    echo_daemon.kill()
    assert run_json_trace(echo_daemon, "--since", "1h", "--vf", "vf0") == timeline
    assert (echo_daemon.runtime_dir / "history").stat().st_mode & 0o777 == 0o600

    assert [record["event"] for record in timeline][:2] == ["port", "port"]
    assert (timeline[-1]["event"], timeline[-1]["cause"]) == ("vf", "suspended")
    records = [record for record in timeline if record["verdict"]]
    assert [record["method"] for record in records] == ["Get", "GetResp"] * 3
    for record in records:
        assert (record["pid"], record["uid"], record["command"], record["host"]) == (
            client.pid, os.getuid(), "?]0;???client", socket.gethostname())
        assert datetime.fromisoformat(record["date"]).timestamp() == pytest.approx(record["time"],
                                                                                   abs=1e-5)
    for key in ("guest_tid", "wire_tid"):
        assert list_mads(echo_daemon, "--tid", records[2][key]) == records[2:4]
    assert list_mads(echo_daemon, "--pid", client.pid + 1) == []

    echo_daemon.run_cli("trace", "--since", "10m", "--vf", "vf0", "--write", "past.pcapng")
    assert run_json_trace(echo_daemon, "--read", "past.pcapng") == timeline
    capture = echo_daemon.directory / "past.pcapng"
    capture.write_bytes(capture.read_bytes().replace(b"?]0;???", b"\\u001bc"))
    assert "\x1b" not in echo_daemon.run_cli("trace", "--read", capture).stdout
    assert "?cclient" in draw_flows(echo_daemon, "--read", capture)


def test_flood_keeps_history_within_limit_and_other_vf_intact(echo_daemon):
    echo_daemon.settings["history_mib"] = 5
    echo_daemon.start_and_wait_active(make_numbered_vfs(2))
    echo_daemon.get_vf_host("vf0").run(CLIENT, "echo", 1, 10)
    echo_daemon.get_vf_host("vf1").run(CLIENT, "echo", 64, 10_000)
    history = echo_daemon.runtime_dir / "history"
    wait_until(lambda: history.stat().st_size == 5 << 20, "the file to grow to its limit")
    restart(echo_daemon)
    quiet = echo_daemon.run_cli("trace", "--since", "10m", "--vf", "vf0", "--class", "0x32")
    assert (len(quiet.stdout.splitlines()), quiet.stderr) == (20, "")
    flood = echo_daemon.run_cli("trace", "--since", "10m", "--vf", "vf1", "--class", "0x32")
    lost_count = int(re.match(r"madtun: (\d+) records lost", flood.stderr)[1])
    assert lost_count + len(flood.stdout.splitlines()) == 20_000


@pytest.mark.parametrize("content", [b"", b"madtun history\0\0\2\0\0\0" + bytes(1 << 20)],
                         ids=["empty", "later version"])
def test_history_of_unknown_format_is_replaced(echo_daemon, content):
    echo_daemon.runtime_dir.mkdir()
    (echo_daemon.runtime_dir / "history").touch(0o600)
    (echo_daemon.runtime_dir / "history").write_bytes(content)
    assert "is not running" in echo_daemon.run_cli("trace", "--last", 1, check=False).stderr
    echo_daemon.start_and_wait_active(make_numbered_vfs(1)).get_vf_host("vf0").run(
        CLIENT, "echo", 1, 1)
    echo_daemon.kill()
    assert len(list_mads(echo_daemon)) == 2


@needs_root
@pytest.mark.parametrize("size, warning", [("1m", "the history will end with this process"),
                                           ("6m", "the history is limited to")])
def test_full_file_system_only_limits_history(echo_daemon, size, warning):
    """The service has a mount namespace of its own, which the commands enter through /proc."""
    echo_daemon.runtime_dir.mkdir()
    echo_daemon.configure(make_numbered_vfs(1))
    if subprocess.run(["unshare", "--mount", "true"]).returncode != 0:
        pytest.skip("mount namespaces are not available")
    echo_daemon.process = echo_daemon.host.spawn(
        "unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o "size=$0" tmpfs run && exec "$@"',
        size, echo_daemon.program, "--config", echo_daemon.config)
    echo_daemon.process.wait_for(lambda: "ready in" in echo_daemon.log, "the ready message")
    runtime_dir = f"/proc/{echo_daemon.process.pid}/root{echo_daemon.runtime_dir}"
    echo_daemon.operator.env["MADTUN_RUNTIME_DIR"] = runtime_dir
    echo_daemon.wait_for("vf0", state="active")
    guest = echo_daemon.operator.with_env(MADTUN_SOCKET=f"{runtime_dir}/vf/vf0/madtun.sock",
                                          LD_PRELOAD=str(BUILD / "lib/libmadtun-umad.so"))
    guest.run(CLIENT, "echo", 64, 10_000)
    echo_daemon.process.wait_for(lambda: warning in echo_daemon.log, "the warning")
    assert [record["method"] for record in run_json_trace(echo_daemon, "--last", 1)] == ["GetResp"]
    assert echo_daemon.process.stop(signal.SIGTERM) == 0


@needs_root
def test_operator_reads_through_service_and_monitor_gets_no_records(echo_daemon):
    users = Users(echo_daemon)
    echo_daemon.settings |= {"control_group": 61001, "monitor_group": 61002}
    echo_daemon.start_and_wait_active(make_numbered_vfs(1), {"echo": {"own_cm": True}})
    echo_daemon.get_vf_host("vf0").run(CLIENT, "cm", 1, 300)
    operator, monitor = users.get_cli_host(61011, 61001), users.get_cli_host(61012, 61002)
    echo_daemon.wait_for("vf0", attachments=0)
    for args in (("trace", "--since", "10m"), ("connections", "--closed")):
        assert operator.run(*args).stdout == echo_daemon.run_cli(*args).stdout
    assert monitor.run("connections", "--closed").stdout.count("disconnected by the guest") == 300
    assert monitor.run("trace", "--since", "10m", check=False).returncode == 1
    assert "no VF is named" in operator.run("trace", "--last", 1, "--vf", "x", check=False).stderr


def test_zero_history_size_disables_trace(echo_daemon):
    echo_daemon.settings["history_mib"] = 0
    echo_daemon.start_and_wait_active(make_numbered_vfs(1)).get_vf_host("vf0").run(
        CLIENT, "cm", 1, 1)
    for options in ((), ("--since", "1m")):
        assert "history_mib is 0" in echo_daemon.run_cli("trace", *options, check=False).stderr
