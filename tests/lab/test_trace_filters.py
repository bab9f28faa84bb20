"""`madtun trace`: reason, attribute and peer filters; drop history; SMP and PMA decoding."""
import json
import random
import re
import signal

import pytest

from support import mads, sa
from support.daemon import Daemon
from support.lab import NODES
from support.process import wait_until

PEER, OUTSIDE = NODES["peer"], NODES["outside"]
BLUE = "0x0002c903aa000001"
VFS = {"blue": {"guid": BLUE, "pkeys": [0x8010, 0x7fff], "diagnostics": "read"},
       "red": {"guid": "auto", "pkeys": [0x8020]}}


@pytest.fixture
def running_daemon(module_lab, tmp_path):
    with Daemon(tmp_path, module_lab.get_node("hyp1").env) as daemon:
        daemon.settings["history_mib"] = 1  # It holds 2,500 records.
        yield daemon.start_and_wait_active(VFS)


def parse_records(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def get_tids(records):
    return [int(record["guest_tid"], 16) & 0xffffffff for record in records if record["verdict"]]


def send_refused_mads(guest, tids):
    for tid in tids:
        guest.send_and_receive(mads.make_vendor_mad(mgmt_class=0x33, tid=tid), PEER.lid)


def test_filters_match_equally_for_live_file_and_history(running_daemon):
    path, no_path = "out SA PathRecord forward", "in SA PathRecord refuse"
    cases = {
        "--reason no_path": [no_path],
        "--reason class_not_allowed,no_path": [no_path, "out 0x33 0xff00 refuse"],
        "--attribute 0xff00": ["out 0x33 0xff00 refuse"],
        "--attribute portinfo": ["out SMP PortInfo forward", "in SMP PortInfo forward",
                                 "out SA PortInfoRecord forward", "in SA PortInfoRecord forward"],
        "--attribute PortInfoRecord,path --drops": [no_path],
        "--attribute portinfo --class sa": ["out SA PortInfoRecord forward",
                                            "in SA PortInfoRecord forward"],
        f"--peer {PEER.lid}": ["out SMP PortInfo forward", "in SMP PortInfo forward",
                               "out 0x33 0xff00 refuse"],
        f"--peer {mads.make_gid(PEER.guid)}": ["out 0x33 0xff00 refuse"],
        f"--peer {OUTSIDE.guid:#x} --attribute path": [path, "in SA PathRecord forward", no_path],
    }
    full_trace = running_daemon.start_trace("--write", "all.pcapng")
    traces = {options: running_daemon.start_trace(*options.split()) for options in cases}
    guest = running_daemon.get_vf_host("blue").open_peer()
    guest.send_and_receive(mads.Mad(mads.SMP, mads.GET, 0x15), PEER.lid)
    guest.query_sa(mads.make_sa_request(mads.GET, 0x12, [0], b"\0\2"))
    guest.query_sa(sa.make_path_query(mads.GET, mads.make_gid(BLUE), mads.make_gid(OUTSIDE.guid),
                                      pkey=0x8010))
    guest.send_and_receive(mads.make_vendor_mad(mgmt_class=0x33), PEER.lid,
                           gid=mads.make_gid(PEER.guid))
    full_trace.wait_for(reason="class_not_allowed")
    full_trace.process.stop(signal.SIGINT)

    def summarize_records(records):
        return ["{direction} {class} {attribute} {verdict}".format(**record) for record in records]
    for options, expected in cases.items():
        def run_trace(*source):
            return summarize_records(
                parse_records(running_daemon.run_cli("trace", "--json", *options.split(), *source)))
        assert run_trace("--read", "all.pcapng") == expected, options
        assert run_trace("--last", 9, *["--drops"] * ("--drops" not in options)) == [
            summary for summary in expected if summary.endswith("refuse")], options
        live_trace = traces[options]
        live_trace.process.wait_for(lambda: summarize_records(live_trace.get_records()) == expected,
                                    options)


def test_invalid_filter_is_usage_error(daemon):
    for options, expected_error in [
            ("--reason no_pat", "no_path"), ("--reason no_path,", '""'),
            ("--attribute pat", '"pat"'), ("--attribute 0x10000", "0x10000"),
            ("--attribute req --class sa", "that class"), ("--peer x", '"x"')]:
        result = daemon.run_cli("trace", *options.split(), check=False)
        assert result.returncode == 2 and expected_error in result.stderr, options


def test_filter_matches_vf_added_later(running_daemon):
    trace = running_daemon.start_trace("--vf", "green")
    assert 'no VF is named "green"' in trace.process.stderr_text
    send_refused_mads(running_daemon.get_vf_host("blue").open_peer(), [1])
    running_daemon.run_cli("vf", "add", "green", "--guid", "shared")
    send_refused_mads(running_daemon.get_vf_host("green").open_peer(), [2])
    trace.wait_for(vf="green", verdict="refuse")
    assert get_tids(trace.get_records()) == [2]


def test_refusal_flood_does_not_evict_drops_of_other_vf(running_daemon):
    def get_last_drops(count, *options):
        return running_daemon.run_cli("trace", "--drops", "--last", count, "--json", *options)
    blue, red = running_daemon.get_vf_host("blue").open_peer(), \
        running_daemon.get_vf_host("red").open_peer()
    send_refused_mads(blue, range(1, 4))
    wait_until(lambda: "alias is new" not in running_daemon.run_cli("doctor", check=False).stdout)
    findings = running_daemon.run_cli("doctor", "--json", check=False).stdout
    flood_tids = list(range(101, 2801))
    send_refused_mads(red, flood_tids)
    assert running_daemon.run_cli("doctor", "--json", check=False).stdout == findings

    kept_tids = get_tids(parse_records(get_last_drops(5000, "--vf", "red")))
    evicted_count = len(flood_tids) - len(kept_tids)
    assert 0 < evicted_count < 500 and kept_tids == flood_tids[evicted_count:]
    for result, expected, lost_count in [
            (get_last_drops(20, "--vf", "blue"), [1, 2, 3], 0),
            (get_last_drops(20), flood_tids[-20:], 0),
            (get_last_drops(len(kept_tids), "--vf", "red"), kept_tids, 0),
            (get_last_drops(5000, "--vf", "red"), kept_tids, evicted_count),
            # The lost records are in the middle of this range.
            (get_last_drops(len(kept_tids) + 1), [3, *kept_tids], evicted_count),
    ]:
        records = parse_records(result)
        assert get_tids(records) == expected
        assert [record["lost"] for record in records if "lost" in record] == [lost_count] * bool(
            lost_count)
        assert (f"{lost_count} records lost; the service keeps only" in result.stderr) == bool(
            lost_count)

    running_daemon.reload({"red": VFS["red"]})
    assert get_tids(parse_records(get_last_drops(20, "--vf", "blue"))) == [1, 2, 3]
    assert running_daemon.run_cli("trace", "--vf", "green", "--drops", "--last", 1,
                                  check=False).returncode == 1


@pytest.mark.parametrize("command, attribute", [
    ("smpquery nodeinfo 4", "NodeInfo"), ("smpquery portinfo 4 1", "PortInfo"),
    ("smpquery switchinfo 6", "SwitchInfo"), ("perfquery 4 1", "PortCounters")])
def test_decoded_attribute_matches_stock_tool_output(running_daemon, command, attribute):
    trace = running_daemon.start_trace("--verbose")
    printed = dict(re.findall(
        r"^(\w+):\.+(.*)$", running_daemon.get_vf_host("blue").run(*command.split()).stdout, re.M))
    decoded = trace.wait_for(direction="in", attribute=attribute)["decoded"]
    printed.pop("Mkey", None)  # The tool prints "<not displayed>", and the trace has zero.
    assert len(printed) > 10
    for name, value in printed.items():
        assert decoded[name].startswith(value), name


def test_verbose_decodes_route_description_and_pkeys(running_daemon):
    trace = running_daemon.start_trace("--verbose", "--write", "smp.pcapng")
    running_daemon.get_vf_host("blue").run("smpquery", "-D", "nodedesc", "0,1,8")
    running_daemon.get_vf_host("blue").run("smpquery", "pkeys", PEER.lid, 1)
    assert trace.wait_for(direction="out", attribute="NodeDescription")["decoded"] == {
        "modifier": "0", "route": "0,1,8"}
    assert trace.wait_for(direction="in", attribute="NodeDescription")["decoded"][
        "NodeDescription"] == "sw2"
    assert set(trace.wait_for(direction="in", attribute="P_KeyTable")["decoded"][
        "P_Keys"].split(",")) == {"0x7fff", "0x8010", "0x0020"}
    text = running_daemon.run_cli("trace", "--read", "smp.pcapng", "--verbose").stdout
    assert re.search(r"^    NodeDescription +sw2$", text, re.M)


def test_arbitrary_payload_decodes_to_printable_ascii(running_daemon):
    guest, rng = running_daemon.get_vf_host("blue").open_peer(), random.Random(1)
    sent_mads = [mads.Mad(mgmt_class, mads.SET, attribute, body=body)
                 for mgmt_class in (0x81, mads.PMA) for attribute in [*range(1, 0x38), 0xff90]
                 for body in (bytes(232), b"\xff" * 232, b"\x1b" * 232, rng.randbytes(232))]
    for mad in sent_mads:
        guest.send_and_receive(mad, PEER.lid)
    text = running_daemon.run_cli("trace", "--drops", "--last", 1000, "--verbose").stdout
    assert text.count(": refuse ") == len(sent_mads) and "IsSM" in text
    assert re.fullmatch(r"[ -~\n]*", text)
