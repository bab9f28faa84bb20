"""madtun ping, over shared memory."""
import json
import mmap
import os
import re
import signal
import socket
import struct
from contextlib import suppress

import pytest

from support.frames import make_frame
from support.process import TIMEOUT_SECONDS

VFS = {"blue": {"guid": "0x0002c903aa000001"}}


@pytest.fixture
def service(lab, daemon):
    return daemon.start_and_wait_active(VFS)


def spawn_ping(service, *options):
    return service.host.with_env(LD_PRELOAD="").spawn(
        "madtun", "--runtime-dir", service.runtime_dir, "ping", "blue", "-i", 0.01, *options)


def start_ping(service, *options):
    ping = spawn_ping(service, *options)
    ping.wait_for(lambda: "seq=1 " in ping.stdout_text, "the first response")
    return ping


def test_output_has_format_of_system_ping(service):
    assert re.fullmatch(r"256 bytes from blue: seq=1 time=[\d.]+ ms\n"
                        r"256 bytes from blue: seq=2 time=[\d.]+ ms\n\n"
                        r"2 sent, 2 received, 0 corrupt, 0% loss\n"
                        r"rtt min/avg/max/mdev = ([\d.]+/){3}[\d.]+ ms\n",
                        service.run_cli("ping", "blue", "-c", 2, "-i", 0.01).stdout)


def test_bursts_of_any_message_size_have_no_loss(service):
    for size, count in [(8, 10000), (257, 3000), (65536, 100)]:
        summary = json.loads(
            service.run_cli("ping", "blue", "--json", "--interval", 0, "--timeout", 30,
                            "--size", size, "--count", count).stdout)
        rtt = summary.pop("rtt_ms")
        assert summary == {"vf": "blue", "size": size, "sent": count, "received": count,
                           "corrupt": 0, "lost": 0}
        assert 0 < rtt["min"] <= rtt["avg"] <= rtt["max"]


def test_timeout_is_counted_as_loss(service):
    result = service.run_cli("ping", "blue", "-c", 1, "--timeout", 0, check=False)
    assert (result.returncode, result.stdout) == (1, "\n1 sent, 0 received, 0 corrupt, 100% loss\n")


def test_flipped_bit_is_counted_as_corruption(service, monkeypatch):
    """A mock on the VF's socket echoes the fragment twice, the first time with one bit flipped."""
    fragment_offset, ring_size = 192, 192 + 256 * 320
    welcome = make_frame(2, struct.pack(">HQ", 1, 0))
    directory, name = os.path.split(service.get_vf_status("blue")["socket"])
    monkeypatch.chdir(directory)  # The absolute path may exceed the size of sun_path.
    os.unlink(name)
    with socket.socket(socket.AF_UNIX) as listener, open(os.memfd_create("rings"), "rb") as file:
        listener.bind(name)
        listener.listen()
        listener.settimeout(TIMEOUT_SECONDS)
        os.ftruncate(file.fileno(), 2 * ring_size)
        rings = mmap.mmap(file.fileno(), 2 * ring_size)
        ping = spawn_ping(service, "-c", 1, "--timeout", TIMEOUT_SECONDS)
        with listener.accept()[0] as guest:
            socket.send_fds(guest, [welcome + make_frame(4, bytes(128))], [file.fileno()])
            ping.wait_for(lambda: any(rings[:4]), "the ping request")
            fragment = rings[fragment_offset:fragment_offset + 320]
            rings.seek(ring_size + fragment_offset)
            rings.write(fragment[:-1] + bytes([fragment[-1] ^ 1]) + fragment)
            rings[ring_size:ring_size + 4] = struct.pack("=I", 2)
            guest.recv(4096)
            # The client may have polled the ring and exited already.
            with suppress(BrokenPipeError):
                guest.send(make_frame(8))
            assert ping.wait(TIMEOUT_SECONDS) == 1
    assert "1 sent, 1 received, 1 corrupt, 0% loss" in ping.stdout_text


def test_sigint_prints_summary(service):
    ping = start_ping(service, "-c", 100000)
    assert ping.stop(signal.SIGINT) == 0
    assert " 0% loss" in ping.stdout_text


def test_service_stop_fails_ping(service):
    ping = start_ping(service, "-c", 100000)
    service.stop()
    assert ping.wait(TIMEOUT_SECONDS) == 1
    assert ping.stderr_text == "madtun: the peer closed the tunnel\n"


def get_verbs_error(service):
    result = service.run_cli("ping", "blue", "--transport", "verbs", check=False)
    assert (result.returncode, result.stdout) == (1, "")
    return result.stderr


def test_verbs_transport_requires_vf_setting(service):
    assert get_verbs_error(service) \
        == "madtun: this VF may not use the verbs transport; it needs verbs = true\n"


@pytest.mark.not_on_kernel("requires a port that libibverbs does not list")
def test_verbs_transport_requires_device(service):
    service.reload({"blue": {**VFS["blue"], "verbs": True}})
    assert re.fullmatch(r"madtun: libibverbs lists no device with node GUID 0x[0-9a-f]{16}\n",
                        get_verbs_error(service))


@pytest.mark.parametrize("option, value", [("--size", "7"), ("--size", "65537"), ("--count", "0"),
                                           ("--interval", "soon"), ("--interval", "nan"),
                                           ("--transport", "pigeon")])
def test_invalid_option_value_is_usage_error(daemon, option, value):
    result = daemon.run_cli("ping", "blue", option, value, check=False)
    assert result.returncode == 2
    assert result.stderr.startswith(f'madtun: {option}: "{value}" is not valid')
