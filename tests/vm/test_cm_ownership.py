"""Conflicts between the service and the kernel's ib_cm over a port's CM."""
from support import cm, vm
from support.process import ROOT


def test_cm_is_unavailable_until_suggested_fix_is_applied(daemon, host):
    host.run(*vm.UNLOAD_CM.split())
    host.run("modprobe", "-a", "rdma_ucm", "ib_ipoib")
    host.cleanup.callback(host.run, "modprobe", "-r", "ib_ipoib")
    daemon.start_and_wait_active({"web": {"gids": ["192.0.2.1"]}},
                                 {"roce": {"device": "rxe0", "own_cm": True}})
    assert daemon.get_status()["ports"][0]["cm"] == "taken"
    text = daemon.run_cli("status").stdout
    assert "taken" in text and "madtun-cm-dkms" in text and "acquire-cm" in text

    guest = cm.listen(daemon.get_vf_host("web").open_peer())

    def get_reject_reason(local_id):
        guest.send(cm.make_ip_req(local_id, "192.0.2.1", "192.0.2.2", 9), 0,
                   gid=cm.to_gid("192.0.2.2"))
        return cm.parse_reject_reason(cm.expect_message(guest, cm.REJ).mad)
    assert get_reject_reason(1) == cm.UNSUPPORTED  # Sent by the service.

    daemon.operator.run(ROOT / "systemd/acquire-cm")
    port, = daemon.get_status()["ports"]
    assert (port["cm"], port["detail"]) == ("owned", None)
    assert get_reject_reason(2) == cm.NO_SUCH_SERVICE  # Sent by ib_cm on rxe1.
