"""Port selection on a host with several ports, and adapter renames."""
from support import mads, vm
from support.lab import NODES
from support.process import wait_until

HYP1 = NODES["hyp1"]
BLUE = {"pkeys": [0x8010], "classes": ["0x32"]}
LONG_NAME = "rocex0211223344556677"


def get_port_devices(daemon):
    return {port["name"]: port["device"] for port in daemon.get_status()["ports"]}


def test_vf_is_assigned_port_with_matching_link_layer(unstarted_lab, daemon):
    lab = unstarted_lab.start(sm=False)
    host = lab.get_node("hyp1")
    host.run("modprobe", "-a", "crc32_generic", "dummy", "rdma_rxe")
    vm.run_ip_commands(host, "link add eth9 up type dummy", "address add 192.0.2.1/24 dev eth9")
    lab.callback(vm.run_ip_commands, host, "link del eth9")
    host.run("rdma", "link", "add", "first0", "type", "rxe", "netdev", "eth9")
    lab.callback(host.run, "rdma", "link", "delete", "first0")

    # The RoCE port sorts first by name, and is the only active port.
    assert get_port_devices(daemon.start({})) == {"default": "first0"}
    daemon.run_cli("vf", "add", "blue")
    assert get_port_devices(daemon) == {"default": "ibsim0"}
    daemon.wait_for("blue", state="pending", reason="no_sm")
    lab.start_sm()
    guid = daemon.wait_for("blue", state="active")["guid"]
    guest = daemon.get_vf_host("blue").open_peer()

    daemon.run_cli("vf", "add", "web", "--gids", "192.0.2.1")
    expected_devices = {"default": "ibsim0", "default+roce": "first0"}
    assert get_port_devices(daemon) == expected_devices
    daemon.wait_for("web", state="active", port="default+roce")
    daemon.wait_for("blue", state="active", attachments=1)
    guest.close()

    daemon.stop()
    assert get_port_devices(daemon.start()) == expected_devices
    daemon.wait_for("blue", state="active", guid=guid)
    daemon.run_cli("vf", "del", "blue")
    daemon.wait_for("web", state="active", port="default")


def test_port_keeps_routing_after_adapter_rename(lab, daemon):
    host, remote = lab.get_node("hyp1"), lab.get_node("peer").open_peer()
    ports = {"ib": {"device": "ibsim0"}}
    guid = daemon.start_and_wait_active({"blue": BLUE}, ports).get_vf_status("blue")["guid"]

    def rename_device(old_name, new_name):
        host.run("rdma", "dev", "set", old_name, "name", new_name)

    def expect_port_routes(device):
        wait_until(lambda: get_port_devices(daemon) == {"ib": device},
                   f"the device name to be {device}")
        daemon.wait_for("blue", state="active", guid=guid, adapter_holds=True)
        # A listener makes the service reopen the device.
        server = daemon.get_vf_host("blue").open_peer().listen()
        remote.send_request(mads.make_vendor_mad(b"there?"), HYP1.lid, gid=mads.make_gid(guid),
                            pkey_index=remote.get_port()["pkeys"].index(0x8010))
        server.send_response(server.recv())
        assert remote.recv().mad.payload == b"there?"
        server.close()
        daemon.wait_for("blue", listeners=0)

    rename_device("ibsim0", "ibp3s0")
    expect_port_routes("ibp3s0")
    assert "ibsim0 is now called ibp3s0" in daemon.log and "link is down" not in daemon.log

    rename_device("ibp3s0", LONG_NAME)
    daemon.wait_for("blue", state="down")
    doctor_output = daemon.run_cli("doctor", check=False).stdout
    assert f"{LONG_NAME} has 21 characters" in doctor_output and "cable" not in doctor_output

    # After a reset, another adapter has the configured device name.
    lab.relay.stop()
    other_adapter = lab.add_adapter("ibsim0", "hyp2")
    lab.relay = lab.add_adapter("ibsim1", "hyp1")
    expect_port_routes("ibsim1")
    other_adapter.stop()

    daemon.stop()
    rename_device("ibsim1", LONG_NAME)
    for ports_in_file in ({"ib": {"device": LONG_NAME}}, {}, ports):
        daemon.configure({"blue": BLUE}, ports_in_file)
        [port] = daemon.start().get_status()["ports"]
        assert port["state"] == "down" and f"rdma dev set {LONG_NAME} name" in port["detail"]
        if ports_in_file is not ports:
            daemon.stop()
    rename_device(LONG_NAME, "nineteen_characters")
    expect_port_routes("nineteen_characters")
    assert "ibsim0 is now called nineteen_characters" in daemon.log
