"""Reads the port data that a VF's guests receive, by the tunnel protocol's specification."""
import struct
from collections import namedtuple

from . import frames
from .process import TIMEOUT_SECONDS

HELLO, PORT, STREAM_TRANSPORT = 1, 4, 3
ATTRIBUTES_SIZE, PKEY_SIZE, GID_ENTRY_SIZE, NODE_DESCRIPTION_SIZE = 47, 2, 19, 64
ADDRESS_ATTRIBUTES = struct.Struct(">HBBB4s")

AddressAttributes = namedtuple("AddressAttributes",
                               "mtu prefix_length hop_limit default_tos service_levels")
PortData = namedtuple("PortData", "is_removed device_index addresses")


def parse_port_data(payload):
    pkey_count, gid_count = struct.unpack_from(">HH", payload, ATTRIBUTES_SIZE)
    offset = ATTRIBUTES_SIZE + 4 + pkey_count * PKEY_SIZE + gid_count * GID_ENTRY_SIZE
    node_guid, _ = struct.unpack_from(">QB", payload, offset)
    offset += 9 + (gid_count if node_guid else 0) + NODE_DESCRIPTION_SIZE
    offset += 1 + payload[offset]  # The device name.
    is_removed, has_index, index, count = struct.unpack_from(">??IH", payload, offset)
    attributes = payload[offset + 8:][:count * ADDRESS_ATTRIBUTES.size]
    addresses = [AddressAttributes(*fields[:-1], list(fields[-1]))
                 for fields in ADDRESS_ATTRIBUTES.iter_unpack(attributes)]
    assert len(addresses) == count
    return PortData(is_removed, index if has_index else None, addresses)


class PortDataReader:
    """A guest of a VF that has rdma_cm. It stays attached, so it receives each update."""

    def __init__(self, daemon, vf, cleanup):
        self._socket = cleanup.enter_context(frames.connect(daemon, vf))
        self._socket.sendall(frames.make_frame(HELLO, struct.pack(">HHBQ", 1, 1, STREAM_TRANSPORT,
                                                                  1)))
        self._received = bytearray()
        self.latest = None

    def wait_for(self, condition):
        """Returns the first PortData, from the latest on, that satisfies `condition`."""
        while not (self.latest and condition(self.latest)):
            try:
                data = self._socket.recv(4096)
            except TimeoutError:
                raise AssertionError(f"no update for {TIMEOUT_SECONDS} s: {self.latest}") from None
            assert data, "the service closed the tunnel"
            self._received += data
            for command, payload in frames.pop_frames(self._received):
                if command == PORT:
                    self.latest = parse_port_data(payload)
        return self.latest

    def wait_for_address(self, index=0, **fields):
        self.wait_for(
            lambda port: port.addresses[index]._replace(**fields) == port.addresses[index])
