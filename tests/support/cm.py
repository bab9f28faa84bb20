"""Builders and parsers of CM messages, independent of the code under test."""
import struct
from ipaddress import IPv6Address, ip_address

from .mads import CM, SEND, Mad

REQ, MRA, REJ, REP, RTU, DREQ, DREP, SIDR_REQ, SIDR_REP = range(0x10, 0x19)
NO_SUCH_SERVICE, UNSUPPORTED = 8, 5  # REJ reason codes.
QP = 0x4242  # The advertised local QPN. No data is sent, so the QP need not exist.
PERMISSIVE_LID = 0xffff

IDS = struct.Struct(">II")
# The fields after the communication IDs: service ID, CA GUID, Q_Key, QPN, remote timeout, PSN and
# local timeout, P_Key, MTU, retries; then the primary path, with its hop limit and ACK timeout, and
# an empty alternate path.
REQ_FIELDS = struct.Struct(">QQ8xI7xBIHBBHH16s16s5xBxB44x")
TIMEOUT = 22 << 3  # 17 s, so that the remote CM does not retransmit during a slow test.


def to_gid(address):
    """Converts an IP address or GID to the GID format that Peer uses."""
    return f"::ffff:{address}" if ip_address(address).version == 4 else address


def make_message(attribute, local_id, remote_id, tail=b""):
    return Mad(CM, SEND, attribute, body=IDS.pack(local_id, remote_id) + tail)


def make_req(local_id, source, target, lids=(PERMISSIVE_LID, PERMISSIVE_LID), pkey=0xffff,
             service=1, private_data=b""):
    gids = (IPv6Address(to_gid(address)).packed for address in (source, target))
    return make_message(REQ, local_id, 0, REQ_FIELDS.pack(
        service, 0, QP << 8, TIMEOUT, TIMEOUT | 7, pkey, 0x37, 0xf0, *lids, *gids, 64, 19 << 3)
        + private_data)


def make_ip_req(local_id, source, target, port, gids=None, **path):
    """Returns an RDMA-CM REQ: the service ID encodes `port`, and the private data the addresses.

    On InfiniBand, `gids` is the pair of the path's GIDs, and `path` has make_req's lids and pkey.
    """
    addresses = (ip_address(address).packed.rjust(16, b"\0") for address in (source, target))
    private_data = struct.pack(">xBH16s16s", ip_address(source).version << 4, 50000, *addresses)
    return make_req(local_id, *(gids or (source, target)), service=0x0106 << 16 | port,
                    private_data=private_data, **path)


def make_rep(local_id, remote_id):
    return make_message(REP, local_id, remote_id, struct.pack(">4xI8xBB", QP << 8, 1, 1))


def make_dreq(local_id, remote_id, remote_qp=QP):
    return make_message(DREQ, local_id, remote_id, struct.pack(">I", remote_qp << 8))


def make_sidr_rep(request):
    """Returns a SIDR_REP for `request`, with the local QPN and the Q_Key that RDMA-CM requires."""
    request_id, service = struct.unpack_from(">I4xQ", request.body)
    return make_message(SIDR_REP, request_id, 0, struct.pack(">IQI", QP << 8, service, 0x01234567))


def parse_ids(mad):
    """Returns the communication IDs of the sender and the receiver."""
    return IDS.unpack_from(mad.body)


def parse_qpn(mad):
    offset = {REQ: 32, REP: 12, DREQ: 8}[mad.attribute]
    return int.from_bytes(mad.body[offset:offset + 3], "big")


def parse_ca_guid(mad):
    offset = {REQ: 16, REP: 28}[mad.attribute]
    return int.from_bytes(mad.body[offset:offset + 8], "big")


def parse_reject_reason(mad):
    return int.from_bytes(mad.body[10:12], "big")


def listen(peer):
    return peer.listen(CM, [SEND])


def expect_message(peer, attribute, repeats=()):
    """Returns the next ReceivedMad, and asserts that its attribute is `attribute`.

    Preceding retransmissions of the attributes in `repeats` are skipped.
    """
    while (received := peer.recv()).mad.attribute in repeats:
        pass
    assert received.mad.attribute == attribute, received
    return received


def send_response(peer, received, mad):
    """Sends `mad` to the source of `received`, with the same GID index and P_Key index."""
    peer.send(mad, received.lid, gid=received.gid, gid_index=received.gid_index,
              pkey_index=received.pkey_index)
