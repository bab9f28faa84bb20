"""The service with the kernel's ib_cm on the same or a remote InfiniBand port."""
from pathlib import Path

from support import cm, mads
from support.lab import NODES

HYP1, PEER = NODES["hyp1"], NODES["peer"]
BLUE_PKEY, GUID = 0x8010, 0x0002c903aa000001
VFS = {"blue": {"guid": f"{GUID:#018x}", "pkeys": [BLUE_PKEY]}}
COMM_ID = 0x1234
IS_CM_SUPPORTED = 1 << 16


def is_cm_advertised(device):
    mask = Path("/sys/class/infiniband", device, "ports/1/cap_mask").read_text()
    return bool(int(mask, 16) & IS_CM_SUPPORTED)


def expect_rejection(peer, source, target, lids):
    """ib_cm has no listener, so it rejects a valid REQ with the sender's communication ID."""
    peer.send(cm.make_req(COMM_ID, mads.make_gid(source), mads.make_gid(target), lids, BLUE_PKEY),
              lids[1], pkey_index=peer.get_port()["pkeys"].index(BLUE_PKEY))
    rej = cm.expect_message(peer, cm.REJ)
    assert (rej.lid, cm.parse_ids(rej.mad)[1], cm.parse_reject_reason(rej.mad)) \
        == (lids[1], COMM_ID, cm.NO_SUCH_SERVICE)


def test_remote_ib_cm_responds_to_req_from_vf(lab, daemon, load_cm):
    daemon.start_and_wait_active(VFS, {"ib": {"device": "ibsim0", "own_cm": True}})
    lab.add_adapter("ibsim1", "peer")
    load_cm()
    assert daemon.get_status()["ports"][0]["cm"] == "owned"
    # The README documents this limit.
    assert is_cm_advertised("ibsim1") and not is_cm_advertised("ibsim0")
    expect_rejection(cm.listen(daemon.get_vf_host("blue").open_peer()), GUID, PEER.guid,
                     (HYP1.lid, PEER.lid))


def test_ib_cm_loaded_first_keeps_cm_ownership(lab, daemon, load_cm):
    load_cm()
    daemon.start_and_wait_active(VFS, {"ib": {"device": "ibsim0", "own_cm": True}})
    assert daemon.get_status()["ports"][0]["cm"] == "taken"
    expect_rejection(cm.listen(lab.get_node("peer").open_peer()), PEER.guid, HYP1.guid,
                     (PEER.lid, HYP1.lid))
