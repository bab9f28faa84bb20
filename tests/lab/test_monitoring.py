"""Health metrics, and the alert rules that use them."""
import re
import subprocess
import time
from dataclasses import replace

import pytest

from support import mads, sa
from support.daemon import Daemon
from support.lab import NODES
from support.doctor import find_issue
from support.metrics import Metrics
from support.process import ROOT, TIMEOUT_SECONDS, wait_until

BLUE = "0x0002c903aa000001"
VFS = {"blue": {"guid": BLUE, "pkeys": [0x8010, 0x7fff], "max_groups": 4, "rate": "unlimited"},
       "slow": {"guid": "auto", "pkeys": [0x8010], "rate": 10}}
RULES = (ROOT / "integrations/prometheus/madtun-alerts.yml").read_text()
RULE_TESTS = ROOT / "tests/lab/alerts_test.yml"


@pytest.fixture
def running_daemon(module_lab, tmp_path):
    with Daemon(tmp_path, module_lab.get_node("hyp1").env) as daemon:
        yield daemon.start_and_wait_active(VFS)


@pytest.mark.parametrize("vfs", [VFS, {}], ids=["with VFs", "with none"])
def test_stalled_sm_clears_sm_up_metric(module_lab, running_daemon, vfs):
    running_daemon.reload(vfs)
    assert Metrics(running_daemon)("sm_up") == 1
    with module_lab.sm.pause():
        wait_until(lambda: Metrics(running_daemon)("sm_up") == 0, "sm_up to be 0")
        stalled_metrics = Metrics(running_daemon)
        assert stalled_metrics("port_active") == 1
        assert "does not answer" in find_issue(running_daemon, "port default", "sm")["detail"]
        assert not any(stalled_metrics.get_values("vf_inactive"))
        for name in vfs:
            running_daemon.wait_for(name, state="active", reason="no_sm")
    wait_until(lambda: Metrics(running_daemon)("sm_up") == 1, "sm_up to be 1")


def test_scrape_sends_no_sa_requests(running_daemon):
    def count_sent_mads(metrics):
        return sum(metrics.get_values("mads_total", owner="service", direction="out"))
    running_daemon.wait_until_idle()
    start_time, before = time.monotonic(), count_sent_mads(Metrics(running_daemon))
    scrapes = [Metrics(running_daemon) for _ in range(20)]
    max_alias_checks = 1 + (time.monotonic() - start_time) // 2
    assert count_sent_mads(scrapes[-1]) - before <= max_alias_checks


def test_inactive_vf_metric_has_state_and_reason(running_daemon):
    assert Metrics(running_daemon).get_values("vf_inactive") == []
    running_daemon.reload(VFS | {"green": {"guid": "auto", "pkeys": [0x8030]}})
    running_daemon.wait_for("green", reason="pkey_missing")
    assert Metrics(running_daemon)("vf_inactive", vf="green", state="pending",
                                   reason="pkey_missing") == 1


def test_metrics_report_last_reload_start_time_and_version(running_daemon):
    initial_metrics = Metrics(running_daemon)
    start_time = initial_metrics("start_time_seconds")
    assert time.time() - 2 * TIMEOUT_SECONDS < start_time <= time.time()
    assert initial_metrics("build_info",
                           version=running_daemon.run_cli("--version").stdout.split()[1]) == 1
    assert (initial_metrics("last_reload_successful"),
            initial_metrics("last_reload_time_seconds")) == (1, start_time)
    last_reload_time = start_time
    for vfs, outcome in (({"blue": {"rate": "fast"}}, 0), (VFS, 1)):
        running_daemon.reload(vfs)
        metrics = Metrics(running_daemon)
        assert metrics("last_reload_successful") == outcome
        assert metrics("last_reload_time_seconds") > last_reload_time
        assert metrics("start_time_seconds") == start_time
        last_reload_time = metrics("last_reload_time_seconds")


def test_metrics_report_quota_usage_and_limits(running_daemon):
    guest = running_daemon.get_vf_host("blue").open_peer()
    for request in (sa.make_join(sa.make_broadcast_mgid(0x10), mads.make_gid(BLUE)),
                    sa.make_subscription(64),
                    sa.make_service_request(1, mads.make_gid(BLUE), 0x8010),
                    sa.make_service_request(2, mads.make_gid(BLUE), 0x8010)):
        assert guest.query_sa(request).status == 0
    metrics = Metrics(running_daemon)
    assert {quota: (metrics("vf_quota_used", vf="blue", quota=quota),
                    metrics("vf_quota_limit", vf="blue", quota=quota))
            for quota in ("groups", "services", "subscriptions", "connections", "attachments")} == {
        "groups": (1, 4), "services": (2, 32), "subscriptions": (1, 32), "connections": (0, 8192),
        "attachments": (1, 256)}
    vf_bytes, port_bytes = metrics("vf_memory_bytes", vf="blue"), metrics("port_memory_bytes")
    assert 0 < vf_bytes <= port_bytes and metrics("port_memory_limit_bytes") == 256 << 20
    # With two VFs, the limit of each is a quarter of the port's.
    assert metrics("vf_memory_limit_bytes", vf="blue") == 64 << 20
    assert metrics.get_values("vf_rate_limit") == [metrics("vf_rate_limit", vf="slow")] == [10]


def test_cache_hits_add_no_sa_cost(running_daemon):
    def query_and_get_counters(count):
        guest.query_sa_batch(
            [mads.make_path_query(mads.make_gid(BLUE), mads.make_gid(NODES["peer"].guid))] * count)
        metrics = Metrics(running_daemon)
        return [metrics(f"vf_{name}_total", vf="blue")
                for name in ("cache_hits", "cache_misses", "sa_cost")]
    running_daemon.reload(VFS, {"ib": {"path_cache": 3600}})
    guest = running_daemon.get_vf_host("blue").open_peer()
    # A query with no P_Key also needs the SA's ClassPortInfo.
    assert query_and_get_counters(1) == [0, 1, 2]
    assert query_and_get_counters(5) == [5, 1, 2]
    guest.query_sa(mads.make_node_query())
    # Includes the filter's internal requests.
    assert Metrics(running_daemon)("vf_sa_cost_total", vf="blue") > 3


def test_throttling_delay_is_excluded_from_sa_response_time(running_daemon):
    """At 10 MADs per second, the last of 11 requests is delayed by one second."""
    guest = running_daemon.get_vf_host("slow").open_peer()
    start_time = time.monotonic()
    for tid in range(1, 12):
        guest.send_request(replace(mads.make_sa_request(mads.GET, 0x01), tid=tid), NODES["sm"].lid)
    latencies = [time.monotonic() - start_time for _ in range(11) if not guest.recv().error]
    metrics = Metrics(running_daemon)
    assert metrics("sa_response_seconds_count", vf="slow") == 11
    sa_seconds, wait_seconds = (metrics(f"{name}_seconds_sum", vf="slow")
                                for name in ("sa_response", "wait"))
    assert len(latencies) == 11 and 0 < sa_seconds < wait_seconds
    assert sa_seconds + wait_seconds <= sum(latencies)  # No time is counted twice.
    assert 0 < metrics("vf_throttled_seconds_total", vf="slow") <= latencies[-1]
    assert metrics("vf_throttled_seconds_total", vf="blue") == 0
    assert "WAITS FOR RATE" in running_daemon.run_cli("stats").stdout


def test_alert_rules_and_manual_match_exported_metrics(running_daemon):
    running_daemon.reload(VFS | {"green": {"guid": "auto", "pkeys": [0x8030]}})
    running_daemon.get_vf_host("slow").open_peer().query_sa_batch(
        [mads.make_sa_request(mads.GET, 0x01)] * 3, in_flight=3)
    metrics = Metrics(running_daemon)
    subprocess.run(["promtool", "check", "metrics"], input=metrics.text, text=True, check=True)
    assert set(re.findall(r"\bmadtun_(\w+)", RULES)) <= {name for name, _, _ in metrics.samples}
    manual = (ROOT / "docs/guide/monitoring.md").read_text()
    assert set(re.findall(r"`(madtun_\w+)`", manual)) == set(
        re.findall(r"^# TYPE (\w+)", metrics.text, re.M))


def test_every_alert_is_tested_documented_and_has_action():
    subprocess.run(["promtool", "test", "rules", RULE_TESTS], check=True)
    manual = (ROOT / "docs/guide/monitoring.md").read_text()
    rules = RULES.split("- alert: ")[1:]
    assert rules
    for rule in rules:
        name = rule.split()[0]
        assert "summary: " in rule and "action: " in rule, name
        assert f'alertname="{name}"' in RULE_TESTS.read_text() and f"`{name}`" in manual, name
