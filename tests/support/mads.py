"""Builders and parsers of MADs, independent of the code under test."""
import struct
from collections import namedtuple
from dataclasses import dataclass, replace
from ipaddress import IPv6Address

SMP, SA, PMA, CM, VENDOR = 0x01, 0x03, 0x04, 0x07, 0x32
GET, SET, SEND, GET_TABLE, DELETE, RESPONSE = 0x01, 0x02, 0x03, 0x12, 0x15, 0x80
NODE_RECORD, PKEY_RECORD, GUID_RECORD, PATH_RECORD, MCMEMBER_RECORD = 0x11, 0x33, 0x30, 0x35, 0x38
OUI = 0x001405  # ibping's OUI, for the vendor classes from 0x30.

HEADER = struct.Struct(">BBBBHHQHxxI")
SA_HEADER = struct.Struct(">12xQHxxQ")  # After the common header: SM_Key, record size / 8, mask.
SA_DATA = HEADER.size + SA_HEADER.size
VENDOR_DATA = 40
RMPP_DATA = bytes([1, 1, 1])  # An RMPP header's version, type and Active flag.


def get_class_version(mgmt_class):
    return 2 if mgmt_class in (SA, CM) else 1


def has_oui(mgmt_class):
    return 0x30 <= mgmt_class <= 0x4f


def make_gid(guid):
    """Returns the GID string for `guid`, an integer or a hex string as in `madtun status`."""
    return str(IPv6Address(0xfe80 << 112 | (int(guid, 16) if isinstance(guid, str) else guid)))


@dataclass
class Mad:
    mgmt_class: int
    method: int
    attribute: int = 0
    tid: int = 1
    body: bytes = b""  # The bytes after the common header.
    status: int = 0
    modifier: int = 0
    base_version: int = 1

    def __bytes__(self):
        header = HEADER.pack(self.base_version, self.mgmt_class, get_class_version(self.mgmt_class),
                             self.method, self.status, 0, self.tid, self.attribute, self.modifier)
        return (header + self.body).ljust(256, b"\0")

    @classmethod
    def parse(cls, raw):
        base_version, mgmt_class, _, method, status, _, tid, attribute, modifier = \
            HEADER.unpack_from(raw)
        return cls(mgmt_class, method, attribute, tid, raw[HEADER.size:], status, modifier,
                   base_version)

    @property
    def low_tid(self):
        """The lower 32 bits of the TID. The kernel overwrites the upper 32."""
        return self.tid & 0xffffffff

    @property
    def payload(self):
        """The `payload` argument of make_vendor_mad()."""
        return self.body[VENDOR_DATA - HEADER.size:].rstrip(b"\0")

    @property
    def records(self):
        """The records of an SA response."""
        size = SA_HEADER.unpack_from(self.body)[1] * 8
        data = self.body[SA_HEADER.size:]
        if self.status or not size:
            return []
        if self.method != GET_TABLE | RESPONSE:
            return [data[:size]]
        return [data[offset:offset + size] for offset in range(0, len(data) - size + 1, size)]


def make_vendor_mad(payload=b"", method=GET, tid=1, mgmt_class=VENDOR):
    return Mad(mgmt_class, method, 0xff00, tid, bytes(13) + OUI.to_bytes(3, "big") + payload)


def make_rmpp_vendor_mad(payload, **options):
    """Returns a vendor MAD that an RMPP agent splits into as many segments as necessary."""
    mad = make_vendor_mad(payload, **options)
    return replace(mad, body=RMPP_DATA + mad.body[len(RMPP_DATA):])


def make_sa_request(method, attribute, components=(), record=b"", tid=1, sm_key=0):
    mask = sum(1 << component for component in components)
    return Mad(SA, method, attribute, tid, SA_HEADER.pack(sm_key, 0, mask) + record)


def make_node_query(lid=None, tid=1):
    """Returns a NodeRecord query for `lid`, or for all nodes if `lid` is None."""
    return make_sa_request(GET_TABLE, NODE_RECORD, [0] if lid else [], struct.pack(">H", lid or 0),
                           tid)


def parse_node_lids(response):
    return sorted(int.from_bytes(record[:2], "big") for record in response.records)


def make_guid_query(lid):
    return make_sa_request(GET_TABLE, GUID_RECORD, [0], struct.pack(">H", lid))


def make_guid_request(method, lid, slot, guid=0):
    """Returns a request that sets or deletes the alias GUID in `slot`."""
    record = struct.pack(">HB5x", lid, slot // 8) + bytes(slot % 8 * 8) + struct.pack(">Q", guid)
    return make_sa_request(method, GUID_RECORD, [0, 1, 4 + slot % 8], record)


def parse_aliases(response):
    """Returns the GUIDs in a response to make_guid_query(), excluding the port GUID."""
    return {guid for record in response.records
            for index, guid in enumerate(struct.unpack_from(">8Q", record, 8))
            if guid and (record[2], index) != (0, 0)}


Path = namedtuple("Path", "dgid sgid dlid slid pkey")
PATH = struct.Struct(">8x16s16sHH5xBH")


def make_path_query(sgid, dgid, pkey=0, tid=1):
    record = PATH.pack(IPv6Address(dgid).packed, IPv6Address(sgid).packed, 0, 0, 1, pkey)
    return make_sa_request(GET_TABLE, PATH_RECORD, [2, 3, 12] + [13] * bool(pkey), record, tid)


def parse_paths(response):
    return [Path(str(IPv6Address(dgid)), str(IPv6Address(sgid)), dlid, slid, pkey)
            for dgid, sgid, dlid, slid, _, pkey in map(PATH.unpack_from, response.records)]
