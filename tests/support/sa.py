"""SA records not in mads.py: groups, services, subscriptions and general path queries."""
import struct
from collections import namedtuple
from ipaddress import IPv6Address

from . import mads

INFORM_INFO, PORT_RECORD, SM_RECORD, LINK_RECORD, SERVICE_RECORD = 0x03, 0x12, 0x18, 0x20, 0x31
INFORM_RECORD = 0xf3
REPORT = 0x06
NO_RESOURCES, INVALID, NO_RECORDS, INVALID_GID, DENIED = 0x100, 0x200, 0x300, 0x500, 0x700


def pack_gid(gid):
    return IPv6Address(gid or 0).packed


def format_gid(raw):
    return str(IPv6Address(raw))


def make_broadcast_mgid(pkey):
    """Returns the MGID of the broadcast group that the lab's SM creates for `pkey`."""
    return f"ff12:401b:{pkey | 0x8000:x}::ffff:ffff"


def make_table_query(attribute, **options):
    return mads.make_sa_request(mads.GET_TABLE, attribute, **options)


def make_lid_query(attribute, lid, number=None):
    """Returns a Get by LID. `number` is a PortInfoRecord's port, or a GUIDInfoRecord's block."""
    return mads.make_sa_request(mads.GET, attribute, [0] if number is None else [0, 1],
                                struct.pack(">HB", lid, number or 0))


EndPort = namedtuple("EndPort", "lid guid is_switch")
NODE = struct.Struct(">H4xB17xQ")
SWITCH = 2


def query_end_ports(peer):
    """Returns the end ports in the NodeRecords visible to `peer`, sorted by LID."""
    records = peer.query_sa(make_table_query(mads.NODE_RECORD)).records
    return sorted(EndPort(lid, guid, node_type == SWITCH)
                  for lid, node_type, guid in map(NODE.unpack_from, records))


def make_path_query(method=mads.GET_TABLE, sgid=None, dgid=None, slid=0, dlid=0, pkey=0, tid=1):
    components = {2: dgid, 3: sgid, 4: dlid, 5: slid, 12: True, 13: pkey}
    record = mads.PATH.pack(pack_gid(dgid), pack_gid(sgid), dlid, slid, 1, pkey)
    return mads.make_sa_request(method, mads.PATH_RECORD,
                                [bit for bit in components if components[bit]], record, tid)


Group = namedtuple("Group", "mgid port_gid pkey join_state")
GROUP = struct.Struct(">16s16sI4xH6xB")


def make_join(mgid, gid, create_pkey=0, state=1, method=mads.SET, tid=1):
    """A nonzero `create_pkey` adds the components needed to create the group with that P_Key."""
    components = [0, 1, 16] + [2, 6, 7, 12, 13] * bool(create_pkey)
    record = GROUP.pack(pack_gid(mgid), pack_gid(gid), 0xb1b, create_pkey, 0x20 | state)
    return mads.make_sa_request(method, mads.MCMEMBER_RECORD, components, record, tid)


def make_leave(mgid, gid, state=1):
    return make_join(mgid, gid, state=state, method=mads.DELETE)


def parse_groups(response):
    return [Group(format_gid(mgid), format_gid(gid), pkey, state & 0xf)
            for mgid, gid, _, pkey, state in map(GROUP.unpack_from, response.records)]


def query_members(trusted_peer, **options):
    """Returns every (MGID, port GID) that the SA reports to a query with the SM_Key."""
    response = trusted_peer.query_sa(make_table_query(mads.MCMEMBER_RECORD, sm_key=1), **options)
    return {(group.mgid, group.port_gid)
            for group in parse_groups(response) if group.port_gid != "::"}


Service = namedtuple("Service", "id gid pkey")
SERVICE = struct.Struct(">Q16sH")


def make_service_request(service_id, gid, pkey, method=mads.SET):
    return mads.make_sa_request(method, SERVICE_RECORD, [0, 1, 2],
                                SERVICE.pack(service_id, pack_gid(gid), pkey))


def query_services(peer):
    records = peer.query_sa(make_table_query(SERVICE_RECORD)).records
    return {Service(service_id, format_gid(gid), pkey)
            for service_id, gid, pkey in map(SERVICE.unpack_from, records)}


def make_subscription(trap=0xffff, subscribe=True):
    record = struct.pack(">16xH4xBBHHII", 0xffff, 1, subscribe, 0xffff, trap, 0x112, 0xffffff)
    return mads.make_sa_request(mads.SET, INFORM_INFO, [], record)


def query_subscribed_traps(trusted_peer, gid):
    """Returns the trap numbers in the InformInfoRecords of `gid`."""
    records = trusted_peer.query_sa(make_table_query(INFORM_RECORD, sm_key=1)).records
    return {trap
            for subscriber, trap in (struct.unpack_from(">16s34xH", record) for record in records)
            if format_gid(subscriber) == gid}


def parse_notice(report):
    """Returns the trap number and the subject GID of `report`."""
    trap, subject_gid = struct.unpack_from(">4xH10x16s", report.body, mads.SA_HEADER.size)
    return trap, format_gid(subject_gid)
