"""Frames and rings of the tunnel protocol, written from its specification, not from the code."""
import socket
import struct
from contextlib import chdir

from .process import TIMEOUT_SECONDS

WELCOME, REFUSAL, WAKE = 2, 3, 8
HEADER = struct.Struct(">4sBxHI")
FRAGMENT_SIZE, FIRST_FRAGMENT_OFFSET = 320, 192


def connect(daemon, vf):
    path = daemon.runtime_dir / "vf" / vf / "madtun.sock"
    guest = socket.socket(socket.AF_UNIX)
    guest.settimeout(TIMEOUT_SECONDS)
    with chdir(path.parent):  # The absolute path may exceed the size of sun_path.
        guest.connect(path.name)
    return guest


def compute_checksum(command, payload):
    value = 0x811c9dc5
    for byte in bytes([command]) + payload:
        value = (value ^ byte) * 0x01000193 % 2**32
    return value


def make_frame(command, payload=b""):
    return HEADER.pack(b"MTUN", command, len(payload), compute_checksum(command, payload)) + payload


def pop_frames(received):
    """Removes each complete frame from the bytearray `received`, and yields (command, payload)."""
    while len(received) >= HEADER.size:
        _, command, size, _ = HEADER.unpack_from(received)
        payload = bytes(received[HEADER.size:HEADER.size + size])
        if len(payload) < size:
            return
        assert received.startswith(make_frame(command, payload)), "invalid frame magic or checksum"
        del received[:HEADER.size + size]
        yield command, payload


class Ring:
    """One of the two rings in shared memory. Valid only until the ring wraps around."""

    def __init__(self, memory, index):
        self.memory, self.base_offset = memory, \
            index * (FIRST_FRAGMENT_OFFSET + 256 * FRAGMENT_SIZE)

    def read_fragments(self):
        count, = struct.unpack_from("=I", self.memory, self.base_offset)
        offsets = (self.base_offset + FIRST_FRAGMENT_OFFSET + index * FRAGMENT_SIZE
                   for index in range(count))
        return [self.memory[offset:offset + FRAGMENT_SIZE] for offset in offsets]

    def write(self, fragments):
        offset = self.base_offset + FIRST_FRAGMENT_OFFSET
        self.memory[offset:offset + len(fragments) * FRAGMENT_SIZE] = b"".join(fragments)
        struct.pack_into("=I", self.memory, self.base_offset, len(fragments))
