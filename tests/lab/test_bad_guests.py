"""A misbehaving guest affects only its own VF."""
import socket
import struct
from contextlib import ExitStack, suppress
from dataclasses import replace

from support import mads
from support.echo import CLIENT
from support.frames import connect
from support.lab import NODES
from support.tenant import BLUE_PKEY, VFS

HYP1, PEER = NODES["hyp1"], NODES["peer"]


def test_guest_that_never_reads_affects_only_its_vf(lab, daemon):
    vf = {"pkeys": [BLUE_PKEY], "classes": ["0x32"], "rate": "unlimited"}
    daemon.start_and_wait_active({"deaf": vf, "loud": vf})
    non_reader, sender = daemon.get_vf_host("deaf").open_peer().listen(), \
        daemon.get_vf_host("loud").open_peer()
    assert sender.register(mads.VENDOR, rmpp=True)
    trace = daemon.start_trace("--drops")
    gid = mads.make_gid(daemon.get_vf_status("deaf")["guid"])
    long_mad = mads.make_vendor_mad(bytes(65000), mads.SEND)
    # Set the RMPP header's Active flag.
    long_mad = replace(long_mad, body=b"\1\1\1" + long_mad.body[3:])
    with non_reader.process.pause():
        for _ in range(1100):  # Over 64 MiB.
            sender.send(long_mad, HYP1.lid, gid=gid)
        trace.wait_for(vf="deaf", reason="guest_not_reading")
        assert PEER.lid in mads.parse_node_lids(sender.query_sa(mads.make_node_query()))
    non_reader.kill()
    daemon.wait_for("deaf", attachments=0)
    assert daemon.get_vf_host("deaf").open_peer().query_sa(mads.make_node_query()).status == 0


def test_guest_over_attachment_limit_affects_only_its_vf(lab, daemon):
    daemon.start_and_wait_active(VFS)
    with ExitStack() as exit_stack:
        for _ in range(300):
            last_connection = exit_stack.enter_context(connect(daemon, "blue"))
        assert b"limit of attached processes" in last_connection.recv(4096)
        assert daemon.get_vf_status("blue")["attachments"] == 256
        daemon.get_vf_host("red").run("saquery", "-t", 15000)
    daemon.wait_for("blue", attachments=0)
    daemon.get_vf_host("blue").run("saquery", "-t", 15000)


def test_flood_of_refused_mads_does_not_block_other_vf(lab, daemon):
    """The flood's MADs are refused, so neither the rate limit nor the wire throttles it."""
    daemon.start_and_wait_active({**VFS, "loud": {}})
    floods = [daemon.get_vf_host("loud").spawn(CLIENT, "echo", 2000, 1 << 40) for _ in range(3)]
    daemon.wait_for("loud", attachments=3)
    for _ in range(5):
        daemon.get_vf_host("red").run("saquery", "-t", 15000)
    assert [flood.poll() for flood in floods] == [None] * 3
    daemon.stop()


def test_passed_descriptor_with_blocking_close_does_not_stall(lab, daemon):
    daemon.start_and_wait_active(VFS)
    with socket.create_server(("127.0.0.1", 0)) as listener, connect(daemon, "blue") as guest:
        with daemon.process.pause(), socket.create_connection(listener.getsockname()) as lingering:
            lingering.setblocking(False)
            with suppress(BlockingIOError):
                while True:
                    lingering.send(bytes(65536))
            lingering.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 3600))
            socket.send_fds(guest, [b"x"], [lingering.fileno()])
        daemon.process.wait_for(lambda: "the peer sent a file descriptor" in daemon.log,
                                "the log message")
        daemon.wait_for("blue", attachments=0)
        daemon.get_vf_host("red").run("saquery", "-t", 15000)


def test_log_of_guest_disconnects_is_rate_limited(lab, daemon):
    daemon.start_and_wait_active(VFS)
    for _ in range(50):
        with connect(daemon, "blue") as guest, suppress(ConnectionResetError):
            socket.send_fds(guest, [b"x"], [0])
            assert guest.recv(1) == b""
    daemon.stop()
    assert daemon.log.count("was disconnected") == 10
