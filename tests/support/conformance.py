"""Conformance tests for every transport, run between two VFs of one port.

A suite derives a class from Conformance, and provides these fixtures: `service`, a Daemon with the
VFs "left" and "right", which may use class 0x32; `transport`; `route`, the address of right as used
by left; and `change_port`, a context manager that modifies a field of left's port data and yields
its name.
"""
import errno
import json
import struct
from contextlib import ExitStack

import pytest

from . import mads
from .host import Host
from .process import TIMEOUT_SECONDS, wait_until


def expect_round_trip(left, right, route, payload):
    left.send_request(mads.make_vendor_mad(payload, tid=7), **route)
    request = right.recv()
    assert request.mad.payload == payload
    right.send_response(request, mads.make_vendor_mad(payload[::-1]))
    response = left.recv()
    assert (response.error, response.mad.low_tid, response.mad.payload) == (0, 7, payload[::-1])


def expect_lossless_ping(service, transport, count, size):
    summary = json.loads(
        service.run_cli("ping", "left", "--json", "--transport", transport,
                        "--timeout", TIMEOUT_SECONDS, "--interval", 0, "--count", count,
                        "--size", size).stdout)
    assert (summary["received"], summary["corrupt"]) == (count, 0)


class Conformance:
    @pytest.fixture(scope="class")
    def peer_pair(self, service, transport):
        """Shared by all tests of a transport, because process startup is slow under emulation."""
        with ExitStack() as cleanup:
            def open_peer(name):
                vf = service.get_vf_host(name).with_env(MADTUN_TRANSPORT=transport)
                return Host(vf.directory, vf.env, cleanup, vf.prefix).open_peer()
            yield open_peer("left"), open_peer("right").listen()

    def test_request_gets_response(self, peer_pair, route):
        expect_round_trip(*peer_pair, route, bytes(range(1, 217)))

    def test_64_kib_message_arrives_intact(self, service, transport):
        expect_lossless_ping(service, transport, count=1, size=65536)

    def test_request_without_response_times_out(self, peer_pair, route):
        left, right = peer_pair
        left.send_request(mads.make_vendor_mad(b"ignored", tid=8), timeout_ms=100, **route)
        assert right.recv().mad.payload == b"ignored"
        timed_out = left.recv()
        assert (timed_out.error, timed_out.mad.low_tid) == (errno.ETIMEDOUT, 8)

    def test_listener_can_unregister_and_register_again(self, service, peer_pair, route):
        left, right = peer_pair
        assert not right.register(0x33, [mads.GET])
        right.unregister(mads.VENDOR)
        service.wait_for("right", listeners=0)
        right.listen()
        expect_round_trip(left, right, route, b"back")

    def test_burst_preserves_mad_order(self, peer_pair, route):
        left, right = peer_pair
        payloads = [struct.pack(">Hc", index, b"!") for index in range(20)]
        for tid, payload in enumerate(payloads, 100):
            left.send(mads.make_vendor_mad(payload, mads.SEND, tid), **route)
        assert [right.recv().mad.payload for _ in payloads] == payloads

    def test_burst_larger_than_all_windows_loses_no_mad(self, service, transport):
        expect_lossless_ping(service, transport, count=600, size=256)

    def test_port_change_is_delivered_to_guest(self, peer_pair, change_port):
        left, _ = peer_pair
        before = left.get_port()
        with change_port() as field:
            wait_until(lambda: left.get_port()[field] != before[field], f"{field} to change")
        wait_until(lambda: left.get_port() == before, f"{field} to be restored")

    def test_guests_reattach_after_service_restart(self, service, peer_pair, route):
        left, right = peer_pair
        service.kill()
        service.start()

        def are_both_reattached():
            # A guest reattaches only during its libibumad calls.
            assert (left.poll(), right.poll()) == (None, None)
            vfs = {vf["name"]: vf for vf in service.get_status()["vfs"]}
            return vfs["right"]["listeners"] == 1 and all(
                (vf["state"], vf["attachments"]) == ("active", 1) for vf in vfs.values()
            ) and left.get_port()["state"] == right.get_port()["state"] == 4
        wait_until(are_both_reattached, "both guests to reattach")
        expect_round_trip(left, right, route, b"again")
