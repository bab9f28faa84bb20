"""Guests share the service's descriptors and memory, and cannot use an idle VF's reservation."""
import resource
import socket
import struct
from contextlib import ExitStack
from dataclasses import replace

import pytest

from support import frames, mads
from support.echo import EchoDaemon
from support.lab import NODES
from support.process import wait_until
from support.tenant import BLUE_PKEY

HYP1, PEER = NODES["hyp1"], NODES["peer"]
GREEDY = [f"greedy{n}" for n in range(4)]
VFS = {name: {"guid": f"{0x0002c903aa000001 + n:#018x}", "pkeys": [BLUE_PKEY], "classes": ["0x32"],
              "rate": "unlimited"} for n, name in enumerate([*GREEDY, "quiet", "loud"])}
BUDGET_BYTES = 16 << 20
HELLO, FRAGMENTS = 1, 11
SHARED_MEMORY, STREAM = 1, 3


@pytest.fixture
def exit_stack():
    with ExitStack() as stack:
        yield stack


def start_with_memory_budget(daemon):
    daemon.configure(VFS)
    daemon.config.write_text(f"max_memory_mib = {BUDGET_BYTES >> 20}\n" + daemon.config.read_text())
    daemon.start()
    for name in VFS:
        daemon.wait_for(name, state="active")


def limit_descriptors(daemon):
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (200, 200))


def attach(daemon, vf, exit_stack, transport=SHARED_MEMORY):
    """Returns (socket, None) with nothing read from the socket, or (None, refusal message)."""
    guest = exit_stack.enter_context(frames.connect(daemon, vf))
    try:
        guest.sendall(frames.make_frame(HELLO, struct.pack(">HHBQ", 1, 1, transport, 1)))
    except BrokenPipeError:
        pass  # The service refused and closed the connection first.
    command, payload = next(frames.pop_frames(bytearray(guest.recv(4096, socket.MSG_PEEK))))
    if command != frames.REFUSAL:
        return guest, None
    guest.close()
    return None, payload.decode()


def attach_until_refused(daemon, vf, exit_stack):
    return [attach(daemon, vf, exit_stack)[1] for _ in range(256)][-1]


def get_port_memory(daemon):
    """Returns the port's memory usage in bytes, which includes that of every VF."""
    status = daemon.get_status()
    port, = status["ports"]
    assert port["max_memory_bytes"] == BUDGET_BYTES
    assert port["memory_bytes"] >= max(vf["memory_bytes"] for vf in status["vfs"])
    return port["memory_bytes"]


def can_query_sa(guest):
    return PEER.lid in mads.parse_node_lids(guest.query_sa(mads.make_node_query()))


def test_descriptor_exhaustion_by_vfs_leaves_reserve_for_others(lab, daemon):
    limit_descriptors(daemon.start_and_wait_active(VFS))
    with ExitStack() as exit_stack:
        for name in GREEDY:
            assert "RLIMIT_NOFILE" in attach_until_refused(daemon, name, exit_stack)
            assert daemon.get_vf_status(name)["attachments"] >= 1
        daemon.process.wait_for(lambda: "a guest was refused" in daemon.log, "the log message")
        daemon.run_cli("vf", "add", "late", "--guid", "0x0002c903aa0000ff")
        daemon.run_cli("reload")
        lab.remove_adapters()
        daemon.wait_for("quiet", state="down")
        lab.start()
        for name in ("quiet", "late"):
            daemon.wait_for(name, state="active")
        assert can_query_sa(daemon.get_vf_host("quiet").open_peer().listen())
    daemon.wait_for(GREEDY[0], attachments=0)
    assert can_query_sa(daemon.get_vf_host(GREEDY[0]).open_peer())


def test_socket_with_unread_memfd_is_counted_until_closed(lab, daemon, exit_stack):
    limit_descriptors(daemon.start_and_wait_active(VFS))
    with ExitStack() as unread_sockets:
        for _ in range(200):
            guest, refusal = attach(daemon, GREEDY[0], unread_sockets)
            if refusal:
                break
            guest.shutdown(socket.SHUT_WR)
            daemon.wait_for(GREEDY[0], attachments=0)
        assert "RLIMIT_NOFILE" in refusal
        assert can_query_sa(daemon.get_vf_host("quiet").open_peer())
    wait_until(lambda: not attach(daemon, GREEDY[0], exit_stack)[1],
               "an attachment to be accepted again")


def test_passed_descriptors_are_not_leaked(lab, daemon, exit_stack):
    limit_descriptors(daemon.start_and_wait_active(VFS))
    for _ in range(20):
        guest = exit_stack.enter_context(frames.connect(daemon, GREEDY[0]))
        socket.send_fds(guest, [b"x"], [0] * 200)
    assert can_query_sa(daemon.get_vf_host("quiet").open_peer())
    daemon.wait_for(GREEDY[0], attachments=0)
    assert can_query_sa(daemon.get_vf_host(GREEDY[0]).open_peer())


def test_vfs_with_256_processes_each_stay_within_memory_budget(lab, daemon):
    start_with_memory_budget(daemon)
    with ExitStack() as exit_stack:
        for name in GREEDY:
            assert "max_memory_mib" in attach_until_refused(daemon, name, exit_stack)
        attachment_count = sum(vf["attachments"] for vf in daemon.get_status()["vfs"])
        assert attachment_count * 2 * 256 * frames.FRAGMENT_SIZE < get_port_memory(daemon) \
            <= BUDGET_BYTES
        assert can_query_sa(daemon.get_vf_host("quiet").open_peer())
    wait_until(lambda: get_port_memory(daemon) < 1 << 20, "the memory to be released")


def test_vfs_that_never_read_stay_within_memory_budget(lab, daemon, exit_stack):
    start_with_memory_budget(daemon)
    trace, sender = daemon.start_trace("--drops"), daemon.get_vf_host("loud").open_peer()
    assert sender.register(mads.VENDOR, rmpp=True)
    long_mad = mads.make_vendor_mad(bytes(65000), mads.SEND)
    # Set the RMPP header's Active flag.
    long_mad = replace(long_mad, body=b"\1\1\1" + long_mad.body[3:])
    sibling = daemon.get_vf_host(GREEDY[-1]).open_peer()
    for name in GREEDY:
        exit_stack.enter_context(daemon.get_vf_host(name).open_peer().listen().process.pause())
        for _ in range(100):  # Together, more than the budget.
            sender.send(long_mad, HYP1.lid, gid=mads.make_gid(VFS[name]["guid"]))
        trace.wait_for(vf=name, reason="guest_not_reading")
    assert BUDGET_BYTES / 4 < get_port_memory(daemon) <= BUDGET_BYTES
    assert can_query_sa(daemon.get_vf_host("quiet").open_peer())
    assert mads.parse_node_lids(sibling.query_sa(mads.make_node_query(PEER.lid))) == [PEER.lid]


def send_long_message(guest, count):
    """Sends `count` of the 256 fragments of a message of an unknown type, on a stream."""
    received = bytearray()
    for index in range(count):
        while index % 64 == 0 and index and not any(
                command == FRAGMENTS for command, _ in frames.pop_frames(received)):
            received += guest.recv(4096) or pytest.fail("the service closed the connection")
        header = struct.pack(">IIBxII", index, 0, 99, 65536, index * 256)
        guest.sendall(frames.make_frame(FRAGMENTS, header.ljust(8 + frames.FRAGMENT_SIZE, b"\0")))


def test_reassembly_buffer_is_counted_until_message_is_complete(tmp_path, exit_stack):
    daemon = exit_stack.enter_context(EchoDaemon(tmp_path))
    daemon.start_and_wait_active({"blue": {"guid": "shared"}})
    complete_sender, partial_sender = (attach(daemon, "blue", exit_stack, STREAM)[0]
                                       for _ in range(2))
    baseline_bytes = daemon.get_vf_status("blue")["memory_bytes"]

    def get_memory_growth():
        return daemon.get_vf_status("blue")["memory_bytes"] - baseline_bytes
    send_long_message(complete_sender, 256)
    send_long_message(partial_sender, 255)
    wait_until(lambda: 65536 <= get_memory_growth() < 2 * 65536, get_memory_growth)
