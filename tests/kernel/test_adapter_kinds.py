"""Unusual adapter types, emulated through the parameters of lab/kernel's module."""
import json
import re

from support import mads, sa, stored
from support.lab import NODES
from support.process import wait_until

HYP1, PEER = NODES["hyp1"], NODES["peer"]
GUID, PKEY = 0x0002c903aa000001, 0x8010
BLUE = {"guid": f"{GUID:#018x}", "pkeys": [PKEY, 0x7fff], "classes": ["0x32"],
        "diagnostics": "read"}
GROUP_CREATED = 66


def expect_startup_failure(daemon, vfs, ports=None):
    daemon.configure(vfs, ports)
    result = daemon.host.run("madtund", "--config", daemon.config, check=False)
    assert result.returncode == 1
    [line] = (line for line in result.stderr.splitlines() if " info: " not in line)
    return line


def get_down_port_detail(daemon, vfs, ports=None):
    [port] = daemon.start(vfs, ports).get_status()["ports"]
    assert port["state"] == "down"
    return port["detail"]


def expect_only_local_smps(daemon, trace):
    """The service cannot send SMPs to the port either, so it responds from sysfs and verbs data."""
    blue = daemon.get_vf_host("blue")
    assert "madproxy" in blue.run("smpquery", "nodedesc", HYP1.lid).stdout
    assert re.search(rf"Channel Adapter\nNumPorts:\.+1\n.*PortGuid:\.+{GUID:#018x}\n",
                     blue.run("smpquery", "-D", "nodeinfo", "0").stdout, re.DOTALL)
    port = dict(re.findall(r"(\w+):\.+(.*)", blue.run("smpquery", "-D", "portinfo", "0").stdout))
    assert port.items() >= {"Lid": "2", "LinkState": "Active", "LinkWidthActive": "4X",
                            "LinkSpeedActive": "2.5 Gbps", "NeighborMTU": "2048"}.items()
    assert blue.run("smpquery", "nodeinfo", PEER.lid, check=False).returncode != 0
    trace.wait_for(attribute="NodeInfo", verdict="refuse", reason="bad_destination")


def test_grh_required_port_routes_by_gid_only(set_adapter_parameter, unstarted_lab, daemon):
    set_adapter_parameter("grh_required")
    lab = unstarted_lab.start()
    # saquery sends no GRH.
    assert lab.get_node("hyp1").run("saquery", "-c", check=False).returncode != 0
    trace = daemon.start_and_wait_active({"blue": BLUE}).start_trace("--drops")
    assert "ibsim0/1 requires a GRH on every MAD" in daemon.log

    guest = daemon.get_vf_host("blue").open_peer().listen(mads.SA, [sa.REPORT]).listen()
    assert PEER.lid in mads.parse_node_lids(guest.query_sa(mads.make_node_query()))
    assert guest.query_sa(sa.make_join(sa.make_broadcast_mgid(PKEY), mads.make_gid(GUID))).status \
        == 0
    daemon.get_vf_host("blue").run("perfquery")

    remote = lab.get_node("peer").open_peer().listen()
    guest.send_request(mads.make_vendor_mad(b"by GID"), PEER.lid, gid=mads.make_gid(PEER.guid))
    remote.send_response(remote.recv())
    assert guest.recv().mad.payload == b"by GID"
    remote.send_request(mads.make_vendor_mad(b"back"), HYP1.lid, gid=mads.make_gid(GUID),
                        pkey_index=remote.get_port()["pkeys"].index(PKEY))
    guest.send_response(guest.recv())
    assert remote.recv().mad.payload == b"back"
    assert guest.send_and_receive(mads.make_vendor_mad(b"by LID", tid=2), PEER.lid).mad.status != 0
    trace.wait_for(class_="0x32", verdict="refuse", reason="bad_destination")

    def trigger_and_poll_report():
        assert remote.query_sa(sa.make_join("ff15::1", mads.make_gid(PEER.guid),
                                            create_pkey=PKEY)).status == 0
        report = guest.poll(1000)
        assert remote.query_sa(sa.make_leave("ff15::1", mads.make_gid(PEER.guid))).status == 0
        return report
    assert guest.query_sa(sa.make_subscription(GROUP_CREATED)).status == 0
    assert sa.parse_notice(wait_until(trigger_and_poll_report, "a Report").mad) == (
        GROUP_CREATED, "ff15::1")
    expect_only_local_smps(daemon, trace)
    assert not trace.get_records(reason="send_failed")


def test_port_without_qp0_supports_only_local_smps(set_adapter_parameter, unstarted_lab, daemon):
    set_adapter_parameter("no_qp0")
    unstarted_lab.start()
    trace = daemon.start_and_wait_active({"blue": BLUE}).start_trace("--drops")
    wait_until(lambda: "ibsim0/1 has no QP0" in daemon.log, "the log message")
    expect_only_local_smps(daemon, trace)


def test_omni_path_adapter_is_rejected(set_adapter_parameter, unstarted_lab, daemon):
    set_adapter_parameter("hfi1")
    unstarted_lab.start(sm=False)
    assert "ibsim0 is an Omni-Path adapter" in get_down_port_detail(daemon, {"blue": BLUE})


def test_mlx4_with_sriov_allows_only_shared_guids(set_adapter_parameter, lab, daemon):
    expected_error = "ibsim0 is an mlx4 adapter with SR-IOV on"
    daemon.start_and_wait_active({}).run_cli("vf", "add", "old")
    daemon.wait_for("old", state="active")
    set_adapter_parameter("iov")
    lab.reset_adapter()
    wait_until(lambda: "SR-IOV has been turned on" in (daemon.get_status()["ports"][0]["detail"]
                                                       or ""), "detection of SR-IOV")
    assert daemon.get_vf_status("old")["state"] == "down"
    daemon.stop()

    assert f"vf blue: guid: {expected_error}" in expect_startup_failure(daemon, {"blue": BLUE})
    daemon.start_and_wait_active({"blue": {"guid": "shared"}})
    assert expected_error in daemon.wait_for("old", reason="set_aside")["detail"]
    assert expected_error in daemon.run_cli("vf", "add", "new", "--guid", "sm", check=False).stderr
    daemon.run_cli("vf", "set", "old", "--guid", "shared")
    daemon.wait_for("old", state="active")
    assert expected_error in daemon.run_cli("vf", "set", "old", "--guid", "auto",
                                            check=False).stderr
    stored_vfs = json.loads((stored.get_state_path(daemon).parent / "vfs.json").read_text())["vfs"]
    assert [(vf["name"], vf["settings"]) for vf in stored_vfs if "settings" in vf] \
        == [("old", {"guid": "shared"})]
    assert daemon.get_vf_status("old")["state"] == "active"


def test_adapter_selected_by_address_or_guid_keeps_vfs_on_rename(set_adapter_parameter,
                                                                 unstarted_lab, daemon):
    set_adapter_parameter("on_pci")
    lab = unstarted_lab.start()
    guids = set()
    for old_name, new_name, device in (("ibsim0", "ibp0", "0000:00:00.0"),
                                       ("ibp0", "ibp1", hex(HYP1.guid))):
        lab.get_node("hyp1").run("rdma", "dev", "set", old_name, "name", new_name)
        status = daemon.start_and_wait_active({"blue": {}}, {"ib": {"device": device}}).get_status()
        assert status["ports"][0]["device"] == new_name
        guids.add(status["vfs"][0]["guid"])
        daemon.stop()
    assert len(guids) == 1
    assert "this host has ibp1/1 at 0000:00:00.0" in get_down_port_detail(
        daemon, {}, {"ib": {"device": "03:00.0"}})
