"""Refusal notices on a tenant's stderr."""
import os
import pty
from contextlib import suppress

import pytest

from support import mads
from support.daemon import Daemon
from support.lab import NODES
from support.process import BUILD, wait_until

PEER = NODES["peer"].lid
VENDOR_CLASS_VF = {"classes": ["0x32"], "pkeys": [0x8010, 0x7fff]}
VFS = {"plain": {"pkeys": [0x8010, 0x7fff]}, "blue": VENDOR_CLASS_VF,
       "red": {**VENDOR_CLASS_VF, "pkeys": [0x8020, 0x7fff]}}


@pytest.fixture(scope="module")
def service(module_lab, tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("hyp1"), module_lab.get_node("hyp1").env) as daemon:
        yield daemon.start_and_wait_active(VFS)


def get_debug_host(service, name, **env):
    vf = service.get_vf_host(name)
    vf.env = {**vf.env, "MADTUN_DEBUG": "1", **env}
    return vf


def parse_notices(stderr):
    return [line for line in stderr.splitlines() if line.startswith("madtun: ")]


def parse_reasons(stderr):
    return [line.partition("(")[2].partition(")")[0] for line in parse_notices(stderr)]


def test_notice_is_printed_by_default_only_on_terminal(service):
    command = ("ibping", "-f", "-c", 3, PEER)
    assert parse_notices(service.get_vf_host("plain").run(*command, check=False).stderr) == []

    master_fd, slave_fd = pty.openpty()
    service.get_vf_host("plain").spawn(*command, stderr=slave_fd).wait()
    os.close(slave_fd)
    output = b""
    with suppress(OSError), open(master_fd, "rb", buffering=0) as terminal:
        while chunk := terminal.read(4096):
            output += chunk
    assert parse_notices(output.decode()) == [
        "madtun: refused (class_not_allowed): The VF may not use this management class."]


@pytest.mark.parametrize("transport", ["shm", "stream"])
@pytest.mark.parametrize("command, reason", [
    (f"perfquery {PEER}", "diagnostics_off"),
    ("ibping -S", "class_not_allowed"),
    (f"ibaddr -G {NODES['red1'].guid:#x}", "no_path"),
    ("ibaddr -G 0x1234", "no_path"),  # A nonexistent port is indistinguishable from a hidden one.
])
def test_refused_tool_prints_reason(service, command, reason, transport):
    result = get_debug_host(service, "plain", MADTUN_TRANSPORT=transport).run(*command.split(),
                                                                              check=False)
    assert result.returncode != 0 and parse_reasons(result.stderr) == [reason]


def test_each_reason_is_printed_once_and_only_by_requester(service):
    requester, other_process = (get_debug_host(service, "blue").open_peer() for _ in range(2))
    for _ in range(2):
        requester.send_and_receive(mads.make_vendor_mad(), PEER, qp=77)
        requester.send_and_receive(mads.make_vendor_mad(), PEER, pkey_index=5)
    # This MAD gets a notice but no response.
    requester.send(mads.Mad(mads.CM, mads.SEND, 0x14), PEER)
    wait_until(lambda: parse_reasons(requester.process.stderr_text) == [
        "wrong_qp", "bad_pkey_index", "class_not_allowed"], lambda: requester.process.stderr_text)
    other_process.query_sa(mads.make_node_query())
    assert other_process.process.stderr_text == ""


def test_drop_at_receiving_vf_sends_no_notice_to_sender(service):
    trace = service.start_trace("--drops")
    service.get_vf_host("red").open_peer().listen()
    red = mads.make_gid(int(service.get_vf_status("red")["guid"], 16))
    blue = get_debug_host(service, "blue").open_peer()
    assert blue.send_and_receive(mads.make_vendor_mad(), NODES["hyp1"].lid, gid=red,
                                 timeout_ms=100).error
    trace.wait_for(reason="foreign_partition")
    # Notices are delivered in order.
    blue.send_and_receive(mads.make_vendor_mad(tid=2), PEER, qp=77)
    assert parse_reasons(blue.process.stderr_text) == ["wrong_qp"]


def test_connect_failure_prints_escaped_socket_path(service):
    result = get_debug_host(service, "plain").run("env", "MADTUN_SOCKET=/no\x1b[2Jne", "ibstat",
                                                  check=False)
    assert parse_notices(result.stderr) == [
        r"madtun: cannot reach the VF at /no\x1b[2Jne: No such file or directory"]


@pytest.mark.parametrize("attribute", ["ping", "host", "cpu"])
def test_ibsysstat_fails_on_refused_request(service, attribute):
    result = service.get_vf_host("plain").run("ibsysstat", 999, attribute, check=False)
    assert result.returncode != 0 and "succeeded" not in result.stdout
    assert "Connection refused" in result.stdout + result.stderr


def test_agent_forwards_notice_to_each_process(service, tmp_path):
    agent_socket = tmp_path / "agent/madtun.sock"
    agent = service.host.with_env(LD_PRELOAD="").spawn(
        "madtun-agent", "--no-device", "--socket", agent_socket,
        "--channel", service.get_vf_status("plain")["socket"])
    agent.wait_for(lambda: "connected to" in agent.stderr_text, "the agent to connect")
    vm = service.host.with_env(LD_PRELOAD=str(BUILD / "lib/libmadtun-umad.so"),
                               MADTUN_SOCKET=str(agent_socket), MADTUN_DEBUG="1")
    for _ in range(2):
        assert parse_reasons(vm.run("perfquery", PEER, check=False).stderr) == ["diagnostics_off"]
    assert agent.stderr_text.count("refused (diagnostics_off)") == 1


def test_service_shutdown_prints_notice(lab, daemon):
    peer = get_debug_host(daemon.start_and_wait_active(VFS), "blue").open_peer()
    peer.get_port()
    daemon.stop()
    wait_until(lambda: "until its service is back" in peer.process.stderr_text, "the notice")
