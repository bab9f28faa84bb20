"""`madtun stats` and `madtun metrics`."""
import json
import subprocess

import pytest

from support import mads
from support.lab import NODES
from support.process import TIMEOUT_SECONDS, wait_until

VFS = {"blue": {"guid": "auto", "pkeys": [0x8010, 0x7fff], "classes": ["0x32"]},
       "red": {"guid": "auto", "pkeys": [0x8020]}}


@pytest.fixture
def loaded_daemon(lab, daemon):
    """A daemon on which VF blue has had three SA responses and one refusal."""
    guest = daemon.start_and_wait_active(VFS).get_vf_host("blue").open_peer()
    for tid in (1, 2, 3):
        guest.query_sa(mads.make_node_query(tid=tid))
    guest.send_and_receive(mads.make_vendor_mad(mgmt_class=0x33), NODES["peer"].lid)
    return daemon


def get_stats(daemon, *options):
    return json.loads(daemon.run_cli("stats", "--json", *options).stdout)


def test_stats_report_counters_and_response_times(loaded_daemon):
    blue = get_stats(loaded_daemon, "--vf", "blue")
    assert {(row["class"], row["direction"], row["reason"]): row["count"]
            for row in blue["counters"]} == {
        ("SA", "out", None): 3, ("SA", "in", None): 3, ("other", "out", "class_not_allowed"): 1}
    times, = blue["sa_response_times"]
    counts = [bucket["count"] for bucket in times["buckets"]] + [times["count"]]
    assert counts == sorted(counts) and counts[-1] == 3 and times["total_seconds"] > 0
    red = get_stats(loaded_daemon, "--vf", "red")
    assert [(vf["name"], vf["mads"]) for vf in red.pop("usage")["vfs"]] == [("red", 0)]
    assert red == {"counters": [], "sa_response_times": [], "wait_times": []}


def test_unmatched_mad_is_not_attributed_to_service(lab, loaded_daemon):
    loaded_daemon.get_vf_host("blue").open_peer().listen()
    remote = lab.get_node("peer").open_peer()
    remote.send(mads.make_vendor_mad(), NODES["hyp1"].lid,
                pkey_index=remote.get_port()["pkeys"].index(0x0020))
    unmatched_row, = wait_until(lambda: [row for row in get_stats(loaded_daemon)["counters"]
                                         if row["owner"] == "none"])
    assert (unmatched_row["class"], unmatched_row["direction"], unmatched_row["count"]) == (
        "0x32", "in", 1)
    text = loaded_daemon.run_cli("stats").stdout
    assert "(no VF)" in text and "(service)" in text


def test_watch_prints_counter_deltas(loaded_daemon):
    lines = \
        loaded_daemon.run_cli("stats", "--vf", "blue", "--watch", "--count", 2).stdout.splitlines()
    assert [line.split()[-2:] for line in lines if "refuse" in line] == [
        ["class_not_allowed", "1"], ["1", "0"]]


def test_metrics_pass_promtool_and_match_traffic(loaded_daemon):
    text = loaded_daemon.run_cli("metrics").stdout
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True,
                   timeout=TIMEOUT_SECONDS)

    def get_value(name, *labels):
        line, = (line for line in text.splitlines()
                 if line.startswith(name + "{") and all(label in line for label in labels))
        return float(line.split()[-1])
    assert get_value("madtun_mads_total", 'vf="blue"', 'reason="class_not_allowed"') == 1
    assert get_value("madtun_sa_response_seconds_bucket", 'vf="blue"', 'le="+Inf"') == 3
    assert get_value("madtun_vf_active", 'vf="red"') == 1
    assert get_value("madtun_port_guid_slots_used") == 3
