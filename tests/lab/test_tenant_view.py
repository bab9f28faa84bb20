"""A tenant's SA responses, compared with those that OpenSM sends to a physical host."""
import pytest

from support import mads, sa
from support.lab import NODES, format_partitions
from support.process import wait_until

BLUE, RED, BLUE2 = 0x0002c903aa000001, 0x0002c903aa000002, 0x0002c903aa000003
VFS = {"blue": {"guid": hex(BLUE), "pkeys": [0x8010, 0x7fff]},
       "red": {"guid": hex(RED), "pkeys": [0x8020, 0x7fff]}}
HYP1, BLUE1, RED1, PEER = (NODES[name] for name in ("hyp1", "blue1", "red1", "peer"))


def query_node_lids(peer):
    return mads.parse_node_lids(peer.query_sa(mads.make_node_query()))


def parse_path_endpoints(response):
    return {(path.sgid, path.dgid, path.pkey & 0x7fff) for path in mads.parse_paths(response)}


@pytest.mark.parametrize("membership, pkey", [("full", 0x8010), ("limited", 0x0010)])
def test_every_record_type_matches_host_with_same_partitions(unstarted_lab, daemon, membership,
                                                             pkey):
    unstarted_lab.set_partitions(format_partitions(
        p0010={"hyp1": "full", "hyp2": "limited", "peer": "full", "blue1": membership},
        p0020={"hyp1": "full", "red1": "full"}, p0030={"outside": "full"}))
    lab = unstarted_lab.start()
    daemon.start_and_wait_active({"blue": {"guid": hex(BLUE), "pkeys": [pkey, 0x7fff]},
                                  "red": VFS["red"]})
    vf, host = daemon.get_vf_host("blue").open_peer(), lab.get_node("blue1").open_peer()
    for name, key in [("peer", 0x8010), ("red1", 0x8020), ("sm", 0)]:
        owner = lab.get_node(name).open_peer()
        assert owner.query_sa(sa.make_service_request(7, mads.make_gid(NODES[name].guid),
                                                      key)).status == 0
        owner.close()

    # Records about the two local ports necessarily differ. The SA also hides links to limited
    # members, so the switch port that hyp2 is connected to is hidden from a tenant.
    def query_remote_records(peer, attribute):
        switch_ports = {b"\0\6\2", b"\0\7\4", b"\0\7\1"} if attribute == sa.PORT_RECORD else ()
        return {record for record in peer.query_sa(sa.make_table_query(attribute)).records
                if record[:2] not in (b"\0\2", b"\0\x08") and record[:3] not in switch_ports}

    for attribute in (mads.NODE_RECORD, sa.PORT_RECORD, mads.GUID_RECORD, mads.MCMEMBER_RECORD,
                      sa.SERVICE_RECORD):
        expected = query_remote_records(host, attribute)
        assert expected and query_remote_records(vf, attribute) == expected, hex(attribute)

    # The activity count increases, so only the SM's LID and GUID are compared.
    host_records, vf_records = (
        [record[:12] for record in peer.query_sa(sa.make_table_query(sa.SM_RECORD)).records]
        for peer in (host, vf))
    assert host_records and vf_records == host_records

    def query_destinations(peer, guid):
        return {(path.dlid, path.pkey & 0x7fff) for path
                in mads.parse_paths(peer.query_sa(sa.make_path_query(sgid=mads.make_gid(guid))))
                if path.dlid not in (HYP1.lid, BLUE1.lid)}
    assert query_destinations(vf, BLUE) == query_destinations(host, BLUE1.guid)
    assert ((NODES["hyp2"].lid, 0x10) in query_destinations(vf, BLUE)) == (membership == "full")


def test_tenant_lists_only_nodes_and_groups_of_its_partitions(lab, daemon):
    daemon.start_and_wait_active({**VFS, "open": {"sa": "open"}})
    trace = daemon.start_trace("--vf", "blue")
    blue, red = daemon.get_vf_host("blue").open_peer(), daemon.get_vf_host("red").open_peer()
    assert query_node_lids(blue) == [1, 2, 3, 4, 6, 7, BLUE1.lid]
    assert query_node_lids(red) == [1, 2, 3, 4, 6, 7, RED1.lid]
    assert query_node_lids(daemon.get_vf_host("open").open_peer()) == [1, 2, 3, 4, 6, 7, BLUE1.lid,
                                                                       RED1.lid]
    assert trace.wait_for(direction="in", attribute="NodeRecord")["hidden_records"] == 1

    node_query = mads.make_sa_request(mads.GET, mads.NODE_RECORD, [0], RED1.lid.to_bytes(2, "big"))
    assert blue.query_sa(node_query).status == sa.NO_RECORDS
    assert mads.parse_node_lids(red.query_sa(node_query)) == [RED1.lid]
    for peer, pkey in [(blue, 0x10), (red, 0x20)]:
        assert {group.mgid for group in sa.parse_groups(
            peer.query_sa(sa.make_table_query(mads.MCMEMBER_RECORD)))} \
            == {sa.make_broadcast_mgid(pkey), sa.make_broadcast_mgid(0x7fff)}


def test_path_to_group_does_not_reveal_other_members(lab, daemon):
    blue, host = daemon.start_and_wait_active(VFS).get_vf_host("blue").open_peer(), \
        lab.get_node("hyp1").open_peer()
    group = sa.make_broadcast_mgid(0x7fff)
    assert daemon.get_vf_host("red").open_peer() \
        .query_sa(sa.make_join(group, mads.make_gid(RED))).status == 0
    for source in ({"sgid": mads.make_gid(RED)}, {"slid": HYP1.lid}):
        assert host.query_sa(sa.make_path_query(dgid=group, **source)).records
        assert not blue.query_sa(sa.make_path_query(dgid=group, **source)).records
    assert blue.query_sa(sa.make_join(group, mads.make_gid(BLUE))).status == 0
    for source in ({"sgid": mads.make_gid(BLUE)}, {"slid": HYP1.lid}, {}):
        assert blue.query_sa(sa.make_path_query(dgid=group, **source)).records


def test_local_port_records_have_only_vf_guid(lab, daemon):
    blue = daemon.start_and_wait_active(VFS).get_vf_host("blue")
    output = blue.run("saquery", "NR", HYP1.lid).stdout + blue.run("saquery", "GIR").stdout
    assert f"{BLUE:#018x}" in output
    assert f"{RED:#018x}" not in output and f"{HYP1.guid:#018x}" not in output

    def make_port_guid_query(guid):
        record = bytes(24) + guid.to_bytes(8, "big")
        return mads.make_sa_request(mads.GET, mads.NODE_RECORD, [8], record)
    peer = blue.open_peer()
    assert mads.parse_node_lids(peer.query_sa(make_port_guid_query(BLUE))) == [HYP1.lid]
    assert peer.query_sa(make_port_guid_query(HYP1.guid)).status == sa.NO_RECORDS


def test_paths_are_limited_to_tenant_partitions(lab, daemon):
    daemon.start_and_wait_active({**VFS, "blue2": {"guid": hex(BLUE2), "pkeys": [0x0010]}})
    trace = daemon.start_trace("--drops")
    blue, red = daemon.get_vf_host("blue").open_peer(), daemon.get_vf_host("red").open_peer()
    make_gid = mads.make_gid
    for query in (sa.make_path_query(dlid=PEER.lid),
                  sa.make_path_query(slid=HYP1.lid, dgid=make_gid(PEER.guid)),
                  sa.make_path_query(mads.GET, sgid=make_gid(RED), dlid=PEER.lid)):
        assert parse_path_endpoints(red.query_sa(query)) == {
            (make_gid(RED), make_gid(PEER.guid), 0x20)}

    red1_query = sa.make_path_query(dgid=make_gid(RED1.guid))
    assert parse_path_endpoints(red.query_sa(red1_query)) and not parse_path_endpoints(
        blue.query_sa(red1_query))
    pkey_query = sa.make_path_query(dlid=PEER.lid, pkey=0x8020)
    assert parse_path_endpoints(red.query_sa(pkey_query)) \
        and blue.query_sa(pkey_query).status == sa.NO_RECORDS
    trace.wait_for(vf="blue", verdict="refuse", reason="foreign_partition")
    assert not parse_path_endpoints(
        blue.query_sa(sa.make_path_query(sgid=make_gid(RED), dlid=PEER.lid)))
    assert not parse_path_endpoints(blue.query_sa(sa.make_path_query(dgid=make_gid(RED))))
    local_dgids = {path.dgid for path in mads.parse_paths(blue.query_sa(sa.make_path_query()))
                   if path.dlid == HYP1.lid}
    assert local_dgids == {make_gid(BLUE), make_gid(BLUE2), make_gid(HYP1.guid)}


def test_remote_alias_is_hidden_in_tables_but_resolves_by_gid(lab, make_daemon):
    remote_guid = 0x0002c903bb000001
    make_daemon("hyp2").start_and_wait_active(
        {"far": {"guid": hex(remote_guid), "pkeys": [0x8010]}})
    blue = make_daemon("hyp1").start_and_wait_active(VFS).get_vf_host("blue").open_peer()
    assert remote_guid not in mads.parse_aliases(
        blue.query_sa(sa.make_table_query(mads.GUID_RECORD)))
    assert remote_guid in mads.parse_aliases(
        lab.get_node("blue1").open_peer().query_sa(sa.make_table_query(mads.GUID_RECORD)))
    assert mads.make_gid(remote_guid) not in {
        path.dgid for path in mads.parse_paths(blue.query_sa(sa.make_path_query()))}
    assert parse_path_endpoints(blue.query_sa(sa.make_path_query(dgid=mads.make_gid(
        remote_guid)))) == {(mads.make_gid(BLUE), mads.make_gid(remote_guid), 0x10)}


def test_trusted_records_require_open_vf(lab, daemon):
    daemon.start_and_wait_active({**VFS, "open": {"sa": "open"}})
    trace = daemon.start_trace("--drops")
    pkey_tables = sa.make_table_query(mads.PKEY_RECORD, sm_key=1)
    assert daemon.get_vf_host("open").open_peer().query_sa(pkey_tables).records
    blue, red = daemon.get_vf_host("blue").open_peer(), daemon.get_vf_host("red").open_peer()
    for query in (pkey_tables, sa.make_table_query(sa.LINK_RECORD)):
        assert blue.query_sa(query).status == sa.DENIED
    trace.wait_for(vf="blue", reason="sa_record_unfiltered")
    assert red.query_sa(sa.make_join(sa.make_broadcast_mgid(0x7fff), mads.make_gid(RED))).status \
        == 0
    assert not sa.query_members(blue)
    assert sa.query_members(daemon.get_vf_host("open").open_peer()) == {
        (sa.make_broadcast_mgid(0x7fff), mads.make_gid(RED))}


def test_view_tracks_remote_partition_change(lab, daemon):
    blue = daemon.start_and_wait_active(VFS).get_vf_host("blue").open_peer()
    blue1_query = sa.make_path_query(dlid=BLUE1.lid)
    assert BLUE1.lid in query_node_lids(blue) and parse_path_endpoints(blue.query_sa(blue1_query))
    lab.set_partitions(format_partitions(p0010={"hyp1": "full", "red1": "full"},
                                         p0020={"hyp1": "full"}))
    wait_until(lambda: query_node_lids(blue) == [1, 2, 6, 7, RED1.lid],
               "the visible nodes to change")
    wait_until(lambda: not parse_path_endpoints(blue.query_sa(blue1_query)), "removal of the path")


def test_identical_path_queries_cause_one_request_per_source(lab, daemon):
    names = [f"vf{number}" for number in range(15)]
    daemon.start_and_wait_active({name: {"pkeys": [0x7fff, 0x8010]} for name in names},
                                 {"ib": {"path_cache": 600}})
    trace = daemon.start_trace("--class", "sa")
    peers = [daemon.get_vf_host(name).open_peer() for name in names]
    # The second batch finds its result in the cache.
    for total in (750, 1500):
        for tid in range(50):
            for peer in peers:
                peer.send_request(sa.make_path_query(mads.GET, dgid=mads.make_gid(PEER.guid),
                                                     tid=tid), 1)
        for peer in peers:
            local_gid = mads.make_gid(peer.get_port()["guid"])
            for _ in range(50):
                assert parse_path_endpoints(peer.recv().mad) == {
                    (local_gid, mads.make_gid(PEER.guid), 0x10)}
        wait_until(lambda: len(trace.get_records(direction="out")) == total,
                   f"{total} trace records")
    assert sorted(record["vf"] for record in trace.get_records(direction="out",
                                                               verdict="forward")) == sorted(names)

    lab.set_partitions(format_partitions(p0010={"peer": "full"}))
    daemon.wait_for("vf0", reason="pkey_missing")
    assert peers[0].query_sa(sa.make_path_query(mads.GET, dgid=mads.make_gid(PEER.guid))).status \
        == sa.NO_RECORDS


def test_out_of_service_trap_invalidates_cached_path(lab, daemon):
    blue = daemon.start_and_wait_active(VFS, {"ib": {"path_cache": 3600}}).get_vf_host("blue") \
        .open_peer()
    trace = daemon.start_trace("--own")
    blue1_query = sa.make_path_query(dgid=mads.make_gid(BLUE1.guid))
    assert parse_path_endpoints(blue.query_sa(blue1_query))
    trace.wait_for(direction="in", attribute="InformInfo")
    lab.run_console_command('Unlink "blue1"')
    wait_until(lambda: not parse_path_endpoints(blue.query_sa(blue1_query)), "removal of the path")


def test_sa_key_is_used_and_never_printed(unstarted_lab, daemon):
    key = "0x1234567890abcdef"
    (unstarted_lab.directory / "opensm.conf").write_text(f"sa_key {key}\n")
    lab = unstarted_lab.start(sm=False)
    lab.start_sm("-F", "opensm.conf")
    ports = {"ib": {"sa_key_file": "key"}}
    (daemon.directory / "key").write_text("0x1\n")
    daemon.start(VFS, ports)
    wait_until(lambda: daemon.get_status()["ports"][0]["sa_key"] == "rejected",
               "the SA to reject the key")
    trace = daemon.start_trace("--own")
    (daemon.directory / "key").write_text(key + "\n")
    daemon.reload()
    wait_until(lambda: daemon.get_status()["ports"][0]["sa_key"] == "accepted",
               "the SA to accept the key")
    trace.wait_for(direction="out", attribute="ClassPortInfo")
    assert key[2:] not in trace.process.stdout_text + daemon.log + str(daemon.get_status())


def test_saquery_output_has_no_data_of_other_tenant(lab, daemon):
    blue = daemon.start_and_wait_active(VFS).get_vf_host("blue")
    owner = lab.get_node("peer").open_peer()
    assert owner.query_sa(sa.make_service_request(7, mads.make_gid(PEER.guid), 0x8010)).status == 0
    local_gid, remote_gid = mads.make_gid(BLUE), mads.make_gid(BLUE1.guid)
    for name, gid in (("blue", local_gid), ("red", mads.make_gid(RED))):
        assert daemon.get_vf_host(name).open_peer() \
            .query_sa(sa.make_join(sa.make_broadcast_mgid(0x7fff), gid)).status == 0
    for options, expected in [(["-p"], remote_gid), (["-g"], sa.make_broadcast_mgid(0x10)),
                              (["-S"], mads.make_gid(PEER.guid)), (["-s"], "EndPortLid"),
                              (["-c"], "ClassPortInfo"), (["-m"], sa.make_broadcast_mgid(0x7fff)),
                              (["--src-to-dst", f"{HYP1.lid}:{BLUE1.lid}"], local_gid),
                              (["--sgid-to-dgid", f"{local_gid}-{remote_gid}"], remote_gid),
                              (["blue1"], f"{BLUE1.guid:x}"), (["PIR"], "EndPortLid"),
                              (["GIR"], f"{BLUE:x}"), (["MCMR"], sa.make_broadcast_mgid(0x10))]:
        result = blue.run("saquery", *options)
        assert expected in result.stdout, options
        for secret in (f"{RED:x}", f"{RED1.guid:x}", mads.make_gid(RED), mads.make_gid(RED1.guid),
                       sa.make_broadcast_mgid(0x20)):
            assert secret not in result.stdout, options


def test_mismatched_gid_and_lid_do_not_reveal_hidden_port(lab, daemon):
    blue = daemon.start_and_wait_active(VFS).get_vf_host("blue").open_peer()
    queries = [sa.make_path_query(dgid=mads.make_gid(guid), dlid=PEER.lid)
               for guid in (RED1.guid, 0x1234)]
    hidden, absent = map(lab.get_node("hyp1").open_peer().query_sa, queries)
    assert hidden.status != absent.status, \
        "the SA must distinguish a hidden port from an absent one"
    hidden, absent = map(blue.query_sa, queries)
    assert hidden.status == absent.status and not parse_path_endpoints(hidden)
