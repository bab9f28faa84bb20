"""Removal and re-registration of an adapter, as by its driver after a fatal error."""
from support import mads, vm
from support.lab import NODES
from support.process import wait_until

HYP1 = NODES["hyp1"]
BLUE = {"guid": "auto", "pkeys": [0x8010], "classes": ["0x32"]}


def count_rejected_registrations(host):
    return host.run("busybox", "dmesg").stdout.count("already in use")


def test_gid_table_is_reread_after_adapter_reset(lab, daemon):
    daemon.start_and_wait_active({"blue": BLUE}).wait_for("blue", adapter_holds=True)
    server = daemon.get_vf_host("blue").open_peer().listen()
    lab.relay.stop()
    daemon.wait_for("blue", state="down", adapter_holds=None)
    lab.add_adapter("ibsim0", "hyp1")
    guid = daemon.wait_for("blue", state="active", adapter_holds=True)["guid"]

    remote = lab.get_node("peer").open_peer()
    remote.send_request(mads.make_vendor_mad(b"back?"), HYP1.lid, gid=mads.make_gid(guid),
                        pkey_index=remote.get_port()["pkeys"].index(0x8010))
    server.send_response(server.recv())
    assert remote.recv().mad.payload == b"back?"


def test_pkey_directory_with_gaps_makes_port_down(lab, daemon, tmp_path):
    """A listing has gaps while the adapter is removed. This index would be a segmentation fault."""
    host, pkey_directory = lab.get_node("hyp1"), "/sys/class/infiniband/ibsim0/ports/1/pkeys"
    (tmp_path / "pkeys").mkdir()
    (tmp_path / "pkeys/2000000000").write_text("0xffff\n")
    daemon.start_and_wait_active({"blue": BLUE})
    host.run("mount", "--bind", tmp_path / "pkeys", pkey_directory)
    try:
        daemon.wait_for("blue", state="down")
    finally:
        host.run("umount", "--lazy", pkey_directory)
    daemon.wait_for("blue", state="active")


def test_cm_lost_to_ib_cm_is_not_retried_until_reload(lab, daemon, load_cm):
    host = lab.get_node("hyp1")

    def get_port_status():
        return daemon.get_status()["ports"][0]
    daemon.start_and_wait_active({"blue": BLUE}, {"ib": {"device": "ibsim0", "own_cm": True}})
    load_cm()
    with daemon.process.pause():  # Ensures that ib_cm registers first.
        lab.reset_adapter()
        initial_count = count_rejected_registrations(host)
    wait_until(lambda: get_port_status()["cm"] == "taken", "the CM conflict to be detected")
    assert "acquire-cm" in get_port_status()["detail"] and "acquire-cm" in daemon.log

    # The wire and the router each attempt one registration, which costs libibumad two system calls.
    # A wire that kept retrying would log a conflict with a host agent.
    daemon.wait_for("blue", state="active", adapter_holds=True)
    assert "the host serves" not in daemon.log
    assert 0 < count_rejected_registrations(host) - initial_count <= 4

    host.run(*vm.UNLOAD_CM.split())
    daemon.reload()
    assert (get_port_status()["cm"], get_port_status()["detail"]) == ("owned", None)
