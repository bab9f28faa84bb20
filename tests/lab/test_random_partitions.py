"""With random partitions and QoS, a VF gets the SA responses of a physical port with its P_Keys.

The reference hosts are on the hypervisor's leaf switch, so their path attributes are equal. Records
about either local port necessarily differ, and are not compared. This also excludes the aliases,
which are in no table that a tenant receives.
"""
import random
from collections import defaultdict

import pytest

from support import mads, sa
from support.lab import NODES, format_partitions, get_host_guid

HOST_COUNT = 48
SM, HYP1 = 1, 2
REFERENCE_HOSTS = range(6, 10)
DEFAULT, FULL = 0x7fff, 0x8000
ABSENT_LID, ABSENT_GUID = 0x700, get_host_guid(HOST_COUNT + 1)
SERVICE_IDS, QOS_CLASSES = range(0x1060001, 0x1060005), range(1, 4)
PATH_LID, PATH_PKEY, PATH_ATTRIBUTES = slice(40, 42), slice(50, 52), slice(52, 57)


def generate_pkeys(rng, default_full_share):
    """Returns each host's P_Keys. A reference host has only keys that hyp1's port can provide."""
    # Each entry: the fraction of full members, whether hyp1 is full, and whether the SM is a
    # member.
    partition_types = [(1, True, False), (1, True, True), (0.5, True, False), (0.5, True, True),
                       (0.5, False, False), (0.5, False, True), (0, False, False),
                       (0.1, True, False)]
    keys = defaultdict(list)

    def add_partition(partition, members, full_share, hypervisor_is_full):
        for host in members:
            is_full = rng.random() < full_share
            if host == HYP1:
                is_full = hypervisor_is_full
            elif host in REFERENCE_HOSTS:
                is_full = hypervisor_is_full and rng.random() < 0.5
            elif host == SM and partition == DEFAULT:
                is_full = True
            keys[host].append(partition | FULL * is_full)

    hosts = range(1, HOST_COUNT + 1)
    # Both bytes are random, so that numeric order differs from byte-swapped order.
    *local_partitions, foreign_partition = rng.sample(range(1, DEFAULT), len(partition_types) + 1)
    for partition, (full_share, hypervisor_is_full, has_sm) in zip(local_partitions,
                                                                   partition_types):
        members = {host for host in hosts[1:] if rng.random() < 0.4} | {HYP1}
        add_partition(partition, sorted(members) + [SM] * has_sm, full_share, hypervisor_is_full)
    add_partition(foreign_partition,
                  [host for host in hosts[max(REFERENCE_HOSTS):] if rng.random() < 0.5], 0.5, False)
    add_partition(DEFAULT, hosts, default_full_share, default_full_share >= 0.5)
    return keys


def format_random_partitions(rng, keys):
    """Each partition has a random SL, which OpenSM ignores unless QoS is enabled."""
    members = defaultdict(list, {DEFAULT: ["ALL_SWITCHES=full"]})
    for host, host_keys in keys.items():
        for key in host_keys:
            membership = "full" if key & FULL else "limited"
            members[key & ~FULL].append(f"{get_host_guid(host):#x}={membership}")
    names = {partition: f"p{partition:x}" for partition in members} | {DEFAULT: "Default"}
    return "".join(f"{names[partition]}={partition:#x}, ipoib, sl={rng.randrange(4)} :\n"
                   + ",\n".join(entries) + " ;\n" for partition, entries in members.items())


def format_qos_policy(groups, levels, rules):
    """Each argument is a list of dictionaries, from a field of qos-policy.conf to its value."""
    def format_section(name, entries):
        return f"{name}s\n" + "".join(
            f"{name}\n" + "".join(f"{field}: {value}\n" for field, value in entry.items())
            + f"end-{name}\n" for entry in entries) + f"end-{name}s\n"
    return (format_section("port-group", groups) + format_section("qos-level", levels)
            + format_section("qos-match-rule", rules))


def generate_qos_policy(rng, partitions, restricts_partitions):
    """Every port group has either hyp1 and all reference hosts, or none of them."""
    def format_sample(values, count):
        return ", ".join(map(hex, rng.sample(values, count)))

    def choose_fields(probability, fields):
        return {field: value for field, value in fields.items() if rng.random() < probability}

    groups = []
    for index in range(4):
        hosts = rng.sample(range(max(REFERENCE_HOSTS) + 1, HOST_COUNT + 1), 14)
        hosts += [HYP1, *REFERENCE_HOSTS] * (index == 0)
        groups.append({"name": f"group{index}",
                       "port-guid": ", ".join(hex(get_host_guid(host)) for host in hosts)})
    levels = [{"name": "DEFAULT", "sl": rng.randrange(4)}]
    for index in range(6):
        level = {"name": f"level{index}", "sl": rng.randrange(8), **choose_fields(0.4, {
            "mtu-limit": rng.randint(1, 3), "rate-limit": 2, "packet-life": rng.randint(8, 14)})}
        if restricts_partitions and index % 2:
            level["pkey"] = format_sample(partitions, 4)
        levels.append(level)
    rules = []
    for level in levels[1:] * 2:
        conditions = {}
        while len(conditions) < 1 + ("pkey" in level):
            conditions = choose_fields(0.35, {
                "source": rng.choice(groups)["name"], "destination": rng.choice(groups)["name"],
                "pkey": format_sample(partitions, 3), "service-id": format_sample(SERVICE_IDS, 2),
                "qos-class": format_sample(QOS_CLASSES, 1)})
        rules.append({**conditions, "qos-level-name": level["name"]})
    rng.shuffle(rules)
    return format_qos_policy(groups, levels, rules)


def start_sm_with_qos(lab, policy):
    """`policy` is the text of the policy file, or empty for QoS with no policy."""
    path = lab.directory / "qos-policy.conf"
    if policy:
        path.write_text(policy)
    lab.start_sm("--qos", "--qos_policy_file", path)
    log = (lab.directory / "opensm.log").read_text()
    assert not policy or "ERR AC" not in log, f"the policy is invalid: {log}"


def generate_queries(rng, ports, vf_keys, all_keys):
    """Returns shuffled (name, function from the requester's GID to a query), grouped by type."""
    def make_fixed_case(name, query):
        return name, lambda _: query

    def make_path_case(method, **components):
        return f"path {method=:#x} {components}", lambda gid: sa.make_path_query(
            method, sgid=gid, **components)

    def make_group_query(key):
        return mads.make_sa_request(mads.GET, mads.MCMEMBER_RECORD, [0],
                                    sa.pack_gid(sa.make_broadcast_mgid(key)))

    ports = [*ports, sa.EndPort(ABSENT_LID, ABSENT_GUID, False)]
    gids = [mads.make_gid(port.guid) for port in ports]
    queried_key, service_id = rng.choice(vf_keys), rng.choice(SERVICE_IDS)
    query_groups = [[make_fixed_case(f"table {attribute:#x}", sa.make_table_query(attribute))]
                    for attribute in (mads.NODE_RECORD, sa.PORT_RECORD, mads.GUID_RECORD,
                                      mads.MCMEMBER_RECORD)]
    query_groups += [
        [make_fixed_case(f"node {port.lid}", sa.make_lid_query(mads.NODE_RECORD, port.lid))
         for port in ports], [make_fixed_case(f"port {port.lid}", sa.make_lid_query(
             sa.PORT_RECORD, port.lid, 0 if port.is_switch else 1)) for port in ports],
        [make_fixed_case(f"GUIDs {port.lid}", sa.make_lid_query(mads.GUID_RECORD, port.lid, 0))
         for port in ports],
        [make_fixed_case(f"group {key:#x}", make_group_query(key)) for key in all_keys],
        [make_path_case(mads.GET, dgid=gid) for gid in gids],
        [make_path_case(mads.GET, dlid=port.lid) for port in ports],
        [make_path_case(mads.GET_TABLE, dgid=gid) for gid in gids],
        [make_path_case(mads.GET, dgid=gid, pkey=queried_key) for gid in gids],
        [make_path_case(mads.GET, dlid=port.lid, pkey=queried_key ^ FULL) for port in ports],
        [make_path_case(mads.GET, dgid=gid, pkey=queried_key, service_id=service_id,
                        qos_class=QOS_CLASSES[0]) for gid in gids],
        [make_path_case(mads.GET, dgid=gid, pkey=rng.choice([queried_key, 0]),
                        service_id=rng.choice(SERVICE_IDS), qos_class=rng.choice(QOS_CLASSES))
         for gid in gids],
        [make_path_case(mads.GET_TABLE)],
        [make_path_case(mads.GET_TABLE, pkey=key) for key in all_keys]]
    # The service's cache state, and so its code path, depends on the order of the queries.
    for query_group in [query_groups, *query_groups]:
        rng.shuffle(query_group)
    return [query for query_group in query_groups for query in query_group]


def get_query_pkey(query):
    return mads.PATH.unpack_from(query.body, mads.SA_HEADER.size)[-1]


def has_foreign_pkey(query, vf_keys):
    """For such a query a tenant gets the status "no records"; OpenSM returns an empty table."""
    if query.attribute != mads.PATH_RECORD:
        return False
    pkey = get_query_pkey(query)
    return pkey != 0 and pkey | FULL not in {key | FULL for key in vf_keys}


def normalize_response(response, local_gid, local_lid, local_lids, switches):
    """Returns the status and the records about remote ports, with the source address zeroed."""
    records = []
    for record in response.records:
        lid = int.from_bytes(record[:2], "big")
        if response.attribute == mads.PATH_RECORD:
            dgid, sgid, lid, slid, *_ = mads.PATH.unpack_from(record)
            assert (sa.format_gid(sgid), slid) == (local_gid, local_lid)
            record = record[:24] + bytes(16) + record[40:42] + bytes(2) + record[44:]
        elif response.attribute == mads.MCMEMBER_RECORD:
            lid = None
        elif response.attribute == sa.PORT_RECORD and lid in switches and record[2] != 0:
            continue  # Not an end port.
        if lid not in local_lids:
            records.append(record.hex())
    return response.status, sorted(records)


def get_record_lid(attribute, record):
    raw = bytes.fromhex(record)
    return int.from_bytes(raw[PATH_LID] if attribute == mads.PATH_RECORD else raw[:2], "big")


def find_denied_lids(host, ports, keys, vf_keys):
    """Returns the members of the VF's partitions to which the QoS policy denies a probe."""
    local_gid, probes = mads.make_gid(get_host_guid(HYP1)), []
    for port in ports:
        gid, port_keys = mads.make_gid(port.guid), keys[port.lid]
        for key in vf_keys:
            sources = [local_gid, gid] if key | FULL in port_keys \
                else [local_gid] if key & FULL and key & ~FULL in port_keys else []
            probes += [(port.lid, sa.make_path_query(mads.GET, source, gid, pkey=key | FULL))
                       for source in sources]
    responses = host.query_sa_batch([query for _, query in probes], 8)
    return {lid for (lid, _), response in zip(probes, responses) if not response.records}


def has_path_with_pkey(host, query, path):
    """Returns whether `host` gets a path for `query`, with the destination and P_Key of `path`."""
    mask = mads.SA_HEADER.unpack_from(query.body)[-1]
    components = {bit for bit in range(64) if mask >> bit & 1} | {4, 13}
    record = bytearray(query.body[mads.SA_HEADER.size:])
    record[PATH_LID], record[PATH_PKEY] = path[PATH_LID], path[PATH_PKEY]
    return bool(host.query_sa(mads.make_sa_request(
        mads.GET, mads.PATH_RECORD, components, bytes(record))).records)


def is_allowed_difference(host, query, vf_records, reference_records, can_communicate, denied_lids):
    """For a policy whose levels restrict the partition; see the security model."""
    if query.attribute == mads.PATH_RECORD and not get_query_pkey(query):
        actual, expected = ({get_record_lid(query.attribute, record): bytes.fromhex(record)
                             for record in records} for records in (vf_records, reference_records))
        # The VF may get another of its partitions, but never other attributes.
        return all(can_communicate(lid, int.from_bytes(path[PATH_PKEY], "big"))
                   and expected.get(lid, path)[PATH_ATTRIBUTES] == path[PATH_ATTRIBUTES]
                   for lid, path in actual.items()) and not any(
            has_path_with_pkey(host, query, expected[lid])
            for lid in expected.keys() - actual.keys() - denied_lids)
    missing_records = set(reference_records) - set(vf_records)
    return (set(vf_records) < set(reference_records) and denied_lids
            >= {get_record_lid(query.attribute, record) for record in missing_records})


@pytest.mark.parametrize("seed, default_full_share, qos, has_key", [
    *((seed, share, "off", has_key) for seed, share in [(1, 1), (2, 0), (3, 0.5), (4, 0.2)]
      for has_key in (False, True)),
    (5, 1, "no_policy", False), (6, 0.5, "levels", False), (7, 0.5, "partitions", False),
    (8, 1, "partitions", False), (7, 0.5, "partitions", True)])
def test_vf_view_equals_physical_port_with_same_pkeys(unstarted_lab, daemon, seed,
                                                      default_full_share, qos, has_key):
    """With `qos` "partitions", some of the policy's levels restrict a path's partition."""
    rng = random.Random(seed)
    keys = generate_pkeys(rng, default_full_share)
    all_keys = sorted({key | FULL for host_keys in keys.values() for key in host_keys})
    net = unstarted_lab.generate_fat_tree(HOST_COUNT)
    unstarted_lab.set_partitions(format_random_partitions(rng, keys))
    lab = unstarted_lab.start(net, sm=qos == "off")
    if qos != "off":
        start_sm_with_qos(lab, qos != "no_policy" and generate_qos_policy(
            rng, [key & ~FULL for key in all_keys], qos == "partitions"))
    ports = {port.guid: port for port in sa.query_end_ports(lab.get_node("sm").open_peer())}
    switches = {port.lid for port in ports.values() if port.is_switch}
    assert len(ports) == HOST_COUNT + len(switches)
    keys_by_lid = dict.fromkeys(switches, [DEFAULT | FULL]) | {
        ports[get_host_guid(host)].lid: host_keys for host, host_keys in keys.items()}
    host = lab.get_node("hyp1").open_peer()
    (daemon.directory / "key").write_text("0x1\n")  # OpenSM's default.
    tables = {reference: rng.sample(keys[reference], len(keys[reference]))
              for reference in REFERENCE_HOSTS}
    daemon.start_and_wait_active({f"h{reference}": {"pkeys": list(map(hex, table))}
                                  for reference, table in tables.items()},
                                 {"ib": {"sa_key_file": "key"} if has_key else {}})

    differences = []
    for number in REFERENCE_HOSTS:
        name, reference_port = f"h{number}", ports[get_host_guid(number)]
        vf, reference = daemon.get_vf_host(name).open_peer(), lab.get_node(name).open_peer()
        assert {key for key in reference.get_port()["pkeys"] if key} == set(vf.get_port()["pkeys"])
        local_lids = {NODES["hyp1"].lid, reference_port.lid}
        remote_ports = [port for port in ports.values() if port.lid not in local_lids]
        cases = generate_queries(rng, remote_ports, keys[number], all_keys)
        denied_lids = set() if has_key or qos != "partitions" \
            else find_denied_lids(host, remote_ports, keys_by_lid, keys[number])

        def can_communicate(lid, pkey):
            return pkey in keys[number] and any((key ^ pkey) & ~FULL == 0 and (key | pkey) & FULL
                                                for key in keys_by_lid[lid])

        def collect_responses(peer):
            port = peer.get_port()
            gid = mads.make_gid(port["guid"])
            responses = peer.query_sa_batch([query(gid) for _, query in cases], 8)
            peer.close()
            return [normalize_response(response, gid, port["lid"], local_lids, switches)
                    for response in responses]
        expected = collect_responses(reference)
        assert {bool(records) for _, records in expected} == {True, False}
        for (description,
             query), vf_result, reference_result in zip(cases, collect_responses(vf), expected):
            if reference_result == (0, []) and has_foreign_pkey(query(None), keys[number]):
                assert vf_result in (reference_result, (sa.NO_RECORDS, [])), description
            elif vf_result != reference_result and not (
                    qos == "partitions" and is_allowed_difference(
                        host, query(mads.make_gid(NODES["hyp1"].guid)), vf_result[1],
                        reference_result[1], can_communicate, denied_lids)):
                differences.append(
                    f"{name} {[hex(key) for key in keys[number]]}: {description}: "
                    f"status {vf_result[0]:#x} for {reference_result[0]:#x}, "
                    f"with {sorted(set(vf_result[1]) - set(reference_result[1]))}, "
                    f"without {sorted(set(reference_result[1]) - set(vf_result[1]))}")
    (daemon.directory / "differences").write_text("".join(line + "\n" for line in differences))
    assert not differences, \
        f"{len(differences)} responses differ; see {daemon.directory}/differences"


@pytest.mark.parametrize("has_key", [False, True], ids=["keyless", "with_key"])
def test_full_member_without_path_to_itself_is_not_taken_for_limited(unstarted_lab, daemon,
                                                                     has_key):
    """The policy confines the paths among hyp2 and outside to a partition that hyp1 lacks."""
    unstarted_lab.set_partitions(format_partitions(
        p0010={"hyp1": "full", "hyp2": "full", "peer": "full"},
        p0020={"hyp1": "full", "hyp2": "full", "peer": "limited"},
        p0030={"hyp2": "full", "outside": "full"}))
    lab = unstarted_lab.start(sm=False)
    start_sm_with_qos(lab, format_qos_policy(
        [{"name": "storage", "port-guid": f"{NODES['hyp2'].guid:#x}, {NODES['outside'].guid:#x}"}],
        [{"name": "DEFAULT", "sl": 0}, {"name": "replication", "sl": 1, "pkey": "0x30"},
         {"name": "named", "sl": 2}],
        [{"source": "storage", "destination": "storage", "qos-level-name": "replication"},
         {"pkey": "0x10", "qos-level-name": "named"}]))
    (daemon.directory / "key").write_text("0x1\n")
    daemon.start_and_wait_active({"limited": {"pkeys": [0x20]}, "full": {"pkeys": [0x8010]}},
                                 {"ib": {"sa_key_file": "key"} if has_key else {}})
    limited, full = (daemon.get_vf_host(name).open_peer() for name in ("limited", "full"))
    assert mads.parse_node_lids(limited.query_sa(mads.make_node_query())) == [
        NODES["hyp1"].lid, NODES["hyp2"].lid]
    for name, is_visible in [("hyp2", True), ("peer", False)]:
        for query in (mads.make_node_query(NODES[name].lid),
                      sa.make_path_query(dgid=mads.make_gid(NODES[name].guid))):
            assert bool(limited.query_sa(query).records) == is_visible, name
    for pkey, sl in [(0, 0), (0x8010, 2)]:
        path, = full.query_sa(sa.make_path_query(dlid=NODES["peer"].lid, pkey=pkey)).records
        assert (path[PATH_PKEY], path[53]) == (b"\x80\x10", sl)
