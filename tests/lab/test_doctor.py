"""`madtun doctor` detects each setup error, and its suggested fix works without side effects."""
import re

import pytest

from support import hardened_sa, mads
from support.doctor import (ConnectivityBaseline, expect_resolved, find_issue,
                            get_findings_by_check, run_doctor, wait_for_problems,
                            wait_for_suggested_fix)
from support.lab import NODES, format_partitions
from support.process import IN_VM, wait_until

HYP1, OUTSIDE = NODES["hyp1"], NODES["outside"]
BLUE = {"guid": "0x0002c903aa000001", "pkeys": [0x8010]}
RED = {"pkeys": [0x8020]}
DEFAULT_PARTITIONS = "Default=0x7fff, ipoib : ALL=full ;\n"
SHARED_GUID_SETTING = 'guid = "shared"'


def add_partition_line(lab, suggested_fix):
    """Applies `suggested_fix` to partitions.conf, creating the file if necessary."""
    first_line, new_line = \
        re.search(r'must begin with "(.*)"\), and send it SIGHUP: (.*)$', suggested_fix).groups()
    path = lab.directory / "partitions.conf"
    lab.set_partitions((path.read_text() if path.exists() else first_line + "\n") + new_line + "\n")


def test_doctor_reports_healthy_host_missing_sm_and_link_down(lab, daemon):
    daemon.start_and_wait_active({"blue": BLUE})
    assert daemon.run_cli("doctor").stdout.endswith("\n0 problems\n")
    if IN_VM:
        wait_until(lambda: "adapter" in get_findings_by_check(daemon, result="ok"),
                   "the alias in the adapter's GID table")
    else:
        finding = get_findings_by_check(daemon, result="unknown")["adapter"]
        assert "cannot determine" in finding["detail"]
    lab.stop_sm()
    assert "does not answer" in wait_for_problems(daemon, "sm")["sm"]["detail"]
    lab.run_console_command('Unlink "hyp1"')
    assert "cable" in wait_for_problems(daemon, "link")["link"]["remedy"]

    lab.run_console_command('ReLink "hyp1"')
    assert "start a subnet manager" in wait_for_problems(daemon, "sm")["sm"]["remedy"]
    lab.start_sm()
    daemon.wait_for("blue", state="active")
    assert get_findings_by_check(daemon) == {}


def test_port_in_init_state_suggests_starting_sm(unstarted_lab, daemon):
    unstarted_lab.start(sm=False)
    assert "opensm" in wait_for_problems(daemon.start({"blue": BLUE}), "sm")["sm"]["remedy"]
    unstarted_lab.start_sm()
    expect_resolved(daemon, "port default", "sm")


@pytest.mark.parametrize("pkey", [0x8030, 0x0030, 0xffff], ids=hex)
def test_suggested_partition_line_fixes_missing_pkey(lab, daemon, pkey):
    daemon.start({"blue": {**BLUE, "pkeys": [0x8010, pkey]}, "red": RED})
    assert "madtun doctor prints" in daemon.wait_for("blue", reason="pkey_missing")["detail"]
    baseline = ConnectivityBaseline(lab, daemon, "red")
    add_partition_line(lab, wait_for_suggested_fix(daemon, "vf blue", "partition"))
    expect_resolved(daemon, "vf blue", "partition")
    assert get_findings_by_check(daemon) == {}
    baseline.expect_no_regression()


def test_first_partition_line_preserves_default_partition(unstarted_lab, daemon):
    (unstarted_lab.directory / "partitions.conf").unlink()
    lab = unstarted_lab.start()
    daemon.start({"blue": {"pkeys": [0x8010]}, "red": {"pkeys": [0xffff]}})
    baseline = ConnectivityBaseline(lab, daemon, "red")
    add_partition_line(lab, wait_for_suggested_fix(daemon, "vf blue", "partition"))
    expect_resolved(daemon, "vf blue", "partition")
    baseline.expect_no_regression()


def test_fix_for_limited_vf_preserves_fix_for_full_vf(lab, daemon):
    daemon.start({"full": {"pkeys": [0x8030]}, "limited": {"pkeys": [0x0030]}})
    suggested_fixes = [wait_for_suggested_fix(daemon, f"vf {name}", "partition")
                       for name in ("full", "limited")]
    assert "if vf limited, whose key is limited, may send as a full member" in suggested_fixes[0]
    for suggested_fix in suggested_fixes:
        add_partition_line(lab, suggested_fix)
    for name in ("full", "limited"):
        expect_resolved(daemon, f"vf {name}", "partition")


@pytest.mark.parametrize("partition, access", [(0x0010, "tenant"), (0x7fff, "open")])
def test_limited_pkey_on_full_member_port_is_reported_and_fixed(unstarted_lab, daemon, partition,
                                                                access):
    unstarted_lab.set_partitions(DEFAULT_PARTITIONS
                                 + "a=0x0010, ipoib : ALL=full ;\nb=0x0020, ipoib : ALL=full ;\n")
    lab = unstarted_lab.start()
    daemon.start_and_wait_active({"blue": {**BLUE, "pkeys": [partition], "sa": access}, "red": RED})
    finding = find_issue(daemon, "vf blue", "membership")
    assert finding["result"] == ("warning" if partition == 0x7fff else "problem")
    baseline = ConnectivityBaseline(lab, daemon, "red")
    add_partition_line(lab, finding["remedy"])
    expect_resolved(daemon, "vf blue", "membership")
    baseline.expect_no_regression()


def test_membership_fix_keeps_full_pkey_needed_by_other_vf(lab, daemon):
    daemon.start_and_wait_active({"blue": {"pkeys": [0x0020]}, "red": RED})
    suggested_fix, baseline = wait_for_suggested_fix(daemon, "vf blue", "membership"), \
        ConnectivityBaseline(lab, daemon, "red")
    assert "vf red needs" in suggested_fix and "partitions.conf" not in suggested_fix
    pkey = int(suggested_fix.split("full member, use ")[1], 16)
    daemon.reload({"blue": {"pkeys": [pkey]}, "red": RED})
    expect_resolved(daemon, "vf blue", "membership")
    baseline.expect_no_regression()


def test_full_default_partition_causes_isolation_warning(unstarted_lab, daemon):
    def is_outside_host_visible():
        return OUTSIDE.lid in mads.parse_node_lids(guest.query_sa(mads.make_node_query()))
    unstarted_lab.set_partitions(DEFAULT_PARTITIONS)
    lab = unstarted_lab.start()
    admin = {"guid": "auto", "sa": "open", "pkeys": [0xffff]}
    guest = daemon.start_and_wait_active({"blue": {"pkeys": [0x7fff]}, "admin": admin}) \
        .get_vf_host("blue").open_peer()
    assert is_outside_host_visible()
    finding, baseline = (find_issue(daemon, "port default", "isolation"),
                         ConnectivityBaseline(lab, daemon, "admin"))
    assert finding["result"] == "warning" and "vf blue holds" in finding["detail"]
    assert "pkeys without 0x7fff and 0xffff" in finding["remedy"]

    daemon.reload({"blue": {"pkeys": [0x8010]}, "admin": admin})
    add_partition_line(lab, wait_for_suggested_fix(daemon, "vf blue", "partition"))
    daemon.wait_for("blue", state="active")
    assert [finding for finding in run_doctor(daemon) if finding["remedy"]] == []
    assert not is_outside_host_visible()
    baseline.expect_no_regression()


@pytest.mark.parametrize("pkey, membership, check", [(0x7fff, "full", "membership"),
                                                     (0xffff, "limited", "partition")])
def test_tenant_is_advised_to_remove_default_pkey(unstarted_lab, daemon, pkey, membership, check):
    unstarted_lab.set_partitions(format_partitions(p7fff={"hyp1": membership},
                                                   p0010={"hyp1": "full"}))
    unstarted_lab.start()
    daemon.start({"blue": {"pkeys": [0x8010, pkey]}, "admin": {"sa": "open", "pkeys": [0xffff]}})
    suggested_fix = wait_for_suggested_fix(daemon, "vf blue", check)
    assert suggested_fix.startswith(f"remove {pkey:#06x} from its pkeys")
    assert "use 0xffff" not in suggested_fix


def test_default_pkey_on_limited_port_is_not_reported_as_isolated(unstarted_lab, daemon):
    """Making only this port a limited member hides no other host."""
    unstarted_lab.set_partitions(DEFAULT_PARTITIONS
                                 + f"Default=0x7fff : {HYP1.guid:#018x}=limited ;\n")
    unstarted_lab.start()
    daemon.start_and_wait_active({name: {"pkeys": [0x7fff]} for name in ("blue", "red")})
    nodes = daemon.get_vf_host("blue").open_peer().query_sa(mads.make_node_query())
    assert OUTSIDE.lid in mads.parse_node_lids(nodes)
    detail = get_findings_by_check(daemon, result="unknown")["isolation"]["detail"]
    assert detail.startswith("vf blue, vf red hold the default P_Key")


def test_vf_without_pkeys_is_reported_with_port_pkeys(lab, daemon):
    daemon.start_and_wait_active({"blue": {"pkeys": []}})
    finding = wait_for_problems(daemon, "partition")["partition"]
    assert finding["subject"] == "vf blue" and "no pkeys" in finding["detail"]
    pkeys = finding["remedy"].split("the port has ")[1].split(", ")
    assert sorted(pkeys) == ["0x8010", "0x8020"]
    daemon.reload({"blue": {"pkeys": pkeys[:1]}})
    assert get_findings_by_check(daemon) == {}


def test_stored_vf_that_is_set_aside_is_a_problem(lab, daemon):
    daemon.start({}).run_cli("vf", "add", "green", "--guid", BLUE["guid"], "--pkeys", "0x8010")
    daemon.reload({"blue": BLUE})
    daemon.wait_for("green", reason="set_aside")
    finding = wait_for_problems(daemon, "configuration")["configuration"]
    assert finding["subject"] == "vf green" and "vf blue" in finding["detail"]
    daemon.run_cli("vf", "set", "green", "--guid", "0x0002c903aa000002")
    expect_resolved(daemon, "vf green", "configuration")


@pytest.mark.parametrize("access", ["tenant", "open"])
def test_monitor_vf_without_paths_gets_working_fix(lab, daemon, access):
    def can_read_counters():
        query = daemon.get_vf_host("monitor").run("perfquery", "-G", hex(OUTSIDE.guid), 1,
                                                  check=False)
        return f"Lid {OUTSIDE.lid} " in query.stdout
    monitor = {"diagnostics": "read", "sa": access, "pkeys": [0x7fff]}
    daemon.start_and_wait_active({"monitor": monitor, "red": RED})
    baseline = ConnectivityBaseline(lab, daemon, "red")
    assert not can_read_counters()
    suggested_fix = wait_for_suggested_fix(daemon, "vf monitor", "diagnostics")

    if access == "tenant":
        drop = \
            daemon.run_cli("trace", "--vf", "monitor", "--drops", "--last", 1, "--verbose").stdout
        assert "refuse no_path" in drop and mads.make_gid(OUTSIDE.guid) in drop
        pkey = int(re.search(r"put (\w+) in its pkeys", suggested_fix)[1], 16)
        daemon.reload({"monitor": {**monitor, "pkeys": [pkey]}, "red": RED})
        suggested_fix = wait_for_suggested_fix(daemon, "vf monitor", "partition")
    add_partition_line(lab, suggested_fix)
    expect_resolved(daemon, "vf monitor", "diagnostics")
    wait_until(can_read_counters, "perfquery to reach the host")
    baseline.expect_no_regression()


@pytest.mark.parametrize("expected_fix",
                         ["choose another guid", "remove it from the port that holds it"])
def test_duplicate_guid_is_resolved_by_either_fix(lab, daemon, make_daemon, expected_fix):
    other_daemon = make_daemon("hyp2").start_and_wait_active({"first": BLUE})
    daemon.start({"blue": BLUE, "red": RED})
    assert expected_fix in daemon.wait_for("blue", reason="duplicate_guid")["detail"]
    assert expected_fix in wait_for_suggested_fix(daemon, "vf blue", "identity")
    baseline = ConnectivityBaseline(lab, daemon, "red")
    if expected_fix.startswith("choose"):
        daemon.reload({"blue": {**BLUE, "guid": "auto"}, "red": RED})
    else:
        other_daemon.reload({})
    expect_resolved(daemon, "vf blue", "identity")
    baseline.expect_no_regression()


def test_full_guid_table_is_resolved_by_suggested_fix(lab, daemon):
    slots = daemon.start_and_wait_active({"red": RED}).get_status()["ports"][0]["guid_slots"]
    vfs = {"red": RED, **{f"vf{number}": RED for number in range(slots - 2)}}
    daemon.reload(vfs)
    assert SHARED_GUID_SETTING in wait_for_suggested_fix(daemon, "port default", "guid_capacity")
    daemon.reload({**vfs, "one": RED, "two": RED})
    suggested_fix = wait_for_suggested_fix(daemon, "vf two", "guid_capacity")
    baseline = ConnectivityBaseline(lab, daemon, "red")
    assert SHARED_GUID_SETTING in suggested_fix and "remove a VF that has an alias" in suggested_fix
    assert suggested_fix in daemon.get_vf_status("two")["detail"]

    del vfs["vf0"]
    daemon.reload({**vfs, "one": RED, "two": {**RED, "guid": "shared"}})
    for name in ("one", "two"):
        expect_resolved(daemon, f"vf {name}", "guid_capacity")
    baseline.expect_no_regression()


def test_roce_vf_on_infiniband_port_is_reported_and_fixed(lab, daemon):
    ports = {"ib": {"device": "ibsim0"}}
    daemon.start({"blue": {"gids": ["192.0.2.1"]}, "red": RED}, ports)
    assert "remove its gids" in wait_for_suggested_fix(daemon, "vf blue", "identity")
    baseline = ConnectivityBaseline(lab, daemon, "red")
    daemon.reload({"blue": BLUE, "red": RED}, ports)
    expect_resolved(daemon, "vf blue", "identity")
    baseline.expect_no_regression()


@pytest.mark.parametrize("rule, key, reason, expected_fix", [
    ("ignore-aliases", "none", "guid_ignored", "enable alias GUIDs in the SM"),
    ("refuse-aliases", "none", "guid_refused", "enable alias GUIDs in the SM"),
    ("untrusted", "none", "sa_key_missing", "sa_etm_allow_untrusted_guidinfo_rec"),
    ("untrusted", "none", "sa_key_missing", "set the port's sa_key_file"),
    ("untrusted", "wrong", "sa_key_wrong", "put the SM's sa_key in that file"),
])
def test_alias_refused_by_sa_is_reported_with_working_fix(unstarted_lab, daemon, rule, key, reason,
                                                          expected_fix):
    lab = hardened_sa.start_sm(unstarted_lab.start(sm=False), rule)
    vfs, ports = {"blue": BLUE, "red": RED}, hardened_sa.make_ports_with_key(daemon, key)
    assert expected_fix in daemon.start(vfs, ports).wait_for("blue", reason=reason)["detail"]
    assert expected_fix in wait_for_suggested_fix(daemon, "vf blue", "identity")
    assert "sm" not in get_findings_by_check(daemon) and "no SM" not in daemon.log

    if key == "none":
        assert SHARED_GUID_SETTING in wait_for_suggested_fix(daemon, "vf blue", "identity")
        vfs["red"] = {**RED, "guid": "shared"}
        daemon.reload(vfs, ports)
        expect_resolved(daemon, "vf red", "identity")
    if "sa_key" in expected_fix:
        daemon.reload(vfs, hardened_sa.make_ports_with_key(daemon, "right"))
    else:
        hardened_sa.start_sm(lab, *["untrusted", "allow-aliases"] * (rule == "untrusted"))
    expect_resolved(daemon, "vf blue", "identity")
    daemon.wait_for("red", state="active")


@pytest.mark.parametrize("rules, key, result, expected_detail", [
    ([], "wrong", "problem", "is not hardened, and rejects the key"),
    (["untrusted", "allow-aliases"], "none", "warning", "is hardened and madtund has no key"),
], ids=["wrong", "none"])
def test_bad_sa_key_is_reported_while_vfs_are_active(unstarted_lab, daemon, rules, key, result,
                                                     expected_detail):
    lab = hardened_sa.start_sm(unstarted_lab.start(sm=False), *rules)
    daemon.start_and_wait_active({"red": RED}, hardened_sa.make_ports_with_key(daemon, key))
    finding, baseline = find_issue(daemon, "port ib",
                                   "sa"), ConnectivityBaseline(lab, daemon, "red")
    assert finding["result"] == result and expected_detail in finding["detail"]
    assert f"{finding['detail']}; {finding['remedy']}" in daemon.run_cli("status").stdout
    assert "sa_key" in finding["remedy"] and "reload" in finding["remedy"]

    daemon.reload({"red": RED}, hardened_sa.make_ports_with_key(daemon, "right"))
    wait_until(lambda: "sa" in get_findings_by_check(daemon, result="ok"),
               "the SA to accept the key")
    port, = daemon.get_status()["ports"]
    assert (port["sa_key"], port["sa_hardened"], port["detail"]) == ("accepted", bool(rules), None)
    baseline.expect_no_regression()


def test_host_checks_run_without_service(daemon, tmp_path):
    def write_file(path, text=""):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text + "\n")

    def get_suggested_fixes(result="problem"):
        return {check: finding["remedy"] for check, finding
                in get_findings_by_check(daemon, "--root", tmp_path, result=result).items()}
    assert "driver" in get_suggested_fixes()["device"] \
        and "not running" in get_suggested_fixes()["service"]
    state = "sys/class/infiniband/mlx5_0/ports/1/state"
    write_file(state, "1: DOWN")
    assert get_suggested_fixes()["device"] == "modprobe ib_umad" \
        and "cable" in get_suggested_fixes()["link"]
    write_file(state, "2: INIT")
    write_file("sys/class/infiniband_mad/umad0/ibdev", "mlx5_0")
    write_file("sys/class/infiniband_mad/umad0/port", "1")
    assert "udevadm" in get_suggested_fixes()["device"] and "opensm" in get_suggested_fixes()["sm"]
    write_file(state, "4: ACTIVE")
    write_file("dev/infiniband/umad0")
    write_file("sys/module/ib_cm/refcnt", "1")
    assert set(get_suggested_fixes()) == {"service"} \
        and "madtun-cm-dkms" in get_suggested_fixes("warning")["cm"]
