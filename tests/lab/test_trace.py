"""`madtun trace`: its fields and filters."""
import json
import re
import signal
import time

import pytest

from support import mads
from support.lab import NODES
from support.process import TIMEOUT_SECONDS

PEER = NODES["peer"]
VFS = {"blue": {"guid": "0x0002c903aa000001", "pkeys": [0x8010, 0x7fff], "classes": ["0x32"]},
       "red": {"guid": "auto", "pkeys": [0x8020, 0x7fff]}}


def test_json_record_has_expected_fields(lab, daemon):
    trace = daemon.start_and_wait_active(VFS).start_trace()
    remote, blue = lab.get_node("peer").open_peer().listen(), daemon.get_vf_host("blue").open_peer()
    start_time = time.time()
    blue.send_request(mads.make_vendor_mad(b"traced", tid=0x1234), PEER.lid,
                      gid=mads.make_gid(PEER.guid), sl=2)
    request = remote.recv()
    remote.send_response(request)

    common_fields = {
        "vf": "blue", "class": "0x32", "verdict": "forward", "reason": None, "status": 0,
        "guest_pkey": "0x8010", "wire_pkey": "0x8010", "peer_lid": PEER.lid, "sl": 2,
        "peer_gid": mads.make_gid(PEER.guid), "local_gid": mads.make_gid(VFS["blue"]["guid"])}
    for direction, method in (("out", "Get"), ("in", "GetResp")):
        record = trace.wait_for(direction=direction)
        assert {key: record[key] for key in common_fields} == common_fields
        assert record["method"] == method
        assert start_time <= record["time"] <= time.time()
        assert int(record["guest_tid"], 16) & 0xffffffff == 0x1234
        assert int(record["wire_tid"], 16) & 0xffffffff == request.mad.low_tid
        assert mads.Mad.parse(bytes.fromhex(record["mad"])).payload == b"traced"
        assert (record["response_us"] is None) == (direction == "out")


@pytest.mark.parametrize("options, expected", [
    ("", ["blue SA out", "blue SA in", "blue 0x33 out", "red SA out", "red SA in", "red 0x32 out"]),
    ("--vf red", ["red SA out", "red SA in", "red 0x32 out"]),
    ("--class 0x32", ["red 0x32 out"]),
    ("--class sa", ["blue SA out", "blue SA in", "red SA out", "red SA in"]),
    ("--drops", ["blue 0x33 out", "red 0x32 out"]),
    ("--drops --vf red", ["red 0x32 out"]),
])
def test_filters_and_count_select_expected_records(lab, daemon, options, expected):
    trace = daemon.start_and_wait_active(VFS).start_trace(*options.split(), "--count",
                                                          len(expected))
    for name, forbidden_class in (("blue", 0x33), ("red", 0x32)):
        guest = daemon.get_vf_host(name).open_peer()
        guest.query_sa(mads.make_node_query())
        guest.send_and_receive(mads.make_vendor_mad(mgmt_class=forbidden_class), PEER.lid)
    assert trace.process.wait(TIMEOUT_SECONDS) == 0
    assert ["{vf} {class} {direction}".format(**record) for record in trace.get_records()] \
        == expected


def test_own_option_includes_internal_requests(lab, daemon):
    trace = daemon.start({}).start_trace("--own")
    daemon.reload(VFS)
    trace.wait_for(own=True, vf=None, method="Set", attribute="GUIDInfoRecord")


def test_text_output_has_one_line_per_mad(lab, daemon):
    trace = daemon.start_and_wait_active(VFS).get_vf_host("blue").spawn("madtun", "trace",
                                                                        "--count", 3)
    trace.wait_for(lambda: "madtun: tracing" in trace.stderr_text, "the subscription")
    guest = daemon.get_vf_host("blue").open_peer()
    guest.query_sa(mads.make_node_query(tid=0x1234))
    guest.send_and_receive(mads.make_vendor_mad(mgmt_class=0x33), PEER.lid)
    assert trace.wait(TIMEOUT_SECONDS) == 0
    query, table, refusal = trace.stdout_text.splitlines()
    assert re.search(r"blue +out SA GetTable NodeRecord to lid 1 pid \d+ \(python[\d.]*\) "
                     r"tid 0x\w*1234/0x\w+ pkey 0x8010/0x7fff: forward$", query)
    assert re.search(r"blue +in +SA GetTableResp NodeRecord from lid 1 .*: forward$", table)
    assert refusal.endswith(": refuse class_not_allowed")


def test_unknown_class_is_usage_error(daemon):
    result = daemon.run_cli("trace", "--class", "nope", check=False)
    assert result.returncode == 2 and '"nope"' in result.stderr


def test_recent_drops_are_retained_without_subscriber(lab, daemon):
    guest = daemon.start_and_wait_active(VFS).get_vf_host("blue").open_peer()
    for tid in range(1, 1031):
        guest.send_and_receive(mads.make_vendor_mad(mgmt_class=0x33, tid=tid), PEER.lid)

    def get_last_tids(count, *options):
        lines = daemon.run_cli("trace", "--drops", "--last", count, "--json", *options).stdout
        return [int(json.loads(line)["guest_tid"], 16) & 0xffffffff for line in lines.splitlines()]
    assert get_last_tids(3) == [1028, 1029, 1030]
    assert get_last_tids(5000) == list(range(1, 1031))
    assert get_last_tids(3, "--vf", "red") == []
    guest.query_sa(mads.make_node_query())
    assert daemon.run_cli("trace", "--last", 3).stdout.count(": forward") == 2


def test_slow_reader_gets_lost_record_count(lab, daemon):
    daemon.settings["history_mib"] = 1  # It holds 2,500 records.
    trace, sent_count = daemon.start_and_wait_active(VFS).start_trace("--write",
                                                                      "slow.pcapng"), 4000
    guest = daemon.get_vf_host("blue").open_peer()
    trace.process.send_signal(signal.SIGSTOP)
    try:
        for _ in range(sent_count):
            assert guest.send_and_receive(mads.make_vendor_mad(mgmt_class=0x33),
                                          PEER.lid).mad.status != 0
    finally:
        trace.process.send_signal(signal.SIGCONT)
    lost_count = trace.wait_for(verdict=None)["lost"]
    assert lost_count > 0
    trace.process.wait_for(
        lambda: lost_count + len(trace.get_records(verdict="refuse")) == sent_count,
        "the records that were not evicted")
    assert f"{lost_count} records lost" in trace.process.stderr_text
    assert f"{lost_count} records lost" in daemon.run_cli("trace", "--read", "slow.pcapng").stderr
