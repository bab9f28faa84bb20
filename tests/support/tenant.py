"""A tenant with each kind of SA state, and the consistency check of the fault tests."""
import json
from ipaddress import IPv6Address

from . import mads, sa
from .process import wait_until

BLUE_PKEY = 0x8010
VFS = {"blue": {"guid": "0x0002c903aa000001", "pkeys": [BLUE_PKEY, 0x7fff], "classes": ["0x32"]},
       "red": {"guid": "auto", "pkeys": [0x8020, 0x7fff], "classes": ["0x32"]}}
PRIVATE_MGID = "ff15:1234::1"
GROUPS = {PRIVATE_MGID, sa.make_broadcast_mgid(0x7fff)}
LINK_LOCAL = 0xfe80 << 48
DOWN, ACTIVE = 1, 4
GROUP_CREATED = 66


class Tenant:
    """Guests of VF blue, which keep their descriptors open. VF red is another tenant."""

    def __init__(self, lab, daemon):
        self.lab, self.daemon = lab, daemon
        self.guest = daemon.get_vf_host("blue").open_peer()
        self.server = daemon.get_vf_host("blue").open_peer().listen()
        self.subscriber = daemon.get_vf_host("blue").open_peer().listen(mads.SA, [sa.REPORT])

    def create_sa_state(self):
        self.guids = {name: int(self.daemon.wait_for(name, state="active")["guid"], 16)
                      for name in VFS}
        wait_until(lambda: self.guest.get_port()["state"] == ACTIVE,
                   "the guest's port to be active")
        gid = mads.make_gid(self.guids["blue"])
        for request in (sa.make_join(PRIVATE_MGID, gid, create_pkey=BLUE_PKEY),
                        sa.make_join(sa.make_broadcast_mgid(0x7fff), gid),
                        sa.make_service_request(1, gid, BLUE_PKEY),
                        sa.make_subscription(GROUP_CREATED)):
            assert self.guest.query_sa(request).status == 0
        return self

    def expect_consistent_state(self, lid=2, sm_lid=1, prefix=LINK_LOCAL):
        """Waits until guest, service and SA have the tenant's state, then checks MAD delivery."""
        gid = str(IPv6Address(prefix << 64 | self.guids["blue"]))
        observer = self.lab.get_node("peer").open_peer()
        wait_until(lambda: observer.get_port()["sm_lid"] == sm_lid,
                   "the observer's SM LID to be updated")

        def get_service_view():
            status = self.daemon.get_status()
            groups = json.loads(self.daemon.run_cli("groups", "--json").stdout)["groups"]
            return ([(port["lid"], port["sm_lid"], port["detail"]) for port in status["ports"]],
                    {vf["name"]: int(vf["guid"], 16) for vf in status["vfs"]
                     if vf["state"] == "active"},
                    {group["mgid"] for group in groups if group["state"] == "joined"})

        def get_sa_view():
            return (mads.parse_aliases(observer.query_sa(mads.make_guid_query(lid))),
                    sa.query_members(observer), sa.query_services(observer))

        def get_guest_view():
            port = self.guest.get_port()
            return [port[field] for field in ("state", "guid", "lid", "sm_lid", "pkeys")]

        def get_guest_groups():
            query = mads.make_sa_request(mads.GET_TABLE, mads.MCMEMBER_RECORD, [1],
                                         bytes(16) + sa.pack_gid(gid))
            return {group.mgid for group in sa.parse_groups(self.guest.query_sa(query))}

        expected_views = {
            get_service_view: ([(lid, sm_lid, None)], self.guids, GROUPS),
            get_sa_view: (set(self.guids.values()), {(group, gid) for group in GROUPS},
                          {(1, gid, BLUE_PKEY)}),
            get_guest_view: [ACTIVE, self.guids["blue"], lid, sm_lid, [BLUE_PKEY, 0x7fff]],
            get_guest_groups: GROUPS}
        wait_until(lambda: all(get_view() == expected
                               for get_view, expected in expected_views.items()),
                   lambda: {get_view.__name__: (get_view(), expected)
                            for get_view, expected in expected_views.items()})
        self.daemon.wait_for("blue", attachments=3, listeners=2)
        self._expect_request(observer, lid)
        self._expect_report(observer, str(IPv6Address(prefix << 64 | observer.get_port()["guid"])))
        observer.close()

    def _expect_request(self, observer, lid):
        observer.send_request(mads.make_vendor_mad(b"there?"), lid,
                              pkey_index=observer.get_port()["pkeys"].index(BLUE_PKEY))
        self.server.send_response(self.server.recv())
        assert observer.recv().mad.payload == b"there?"

    def _expect_report(self, observer, observer_gid):
        group = "ff15:1234::2"

        def trigger_and_check_report():
            assert observer.query_sa(sa.make_join(group, observer_gid,
                                                  create_pkey=BLUE_PKEY)).status == 0
            reports = [sa.parse_notice(received.mad)
                       for received in iter(lambda: self.subscriber.poll(50), None)]
            assert observer.query_sa(sa.make_leave(group, observer_gid)).status == 0
            return (GROUP_CREATED, group) in reports
        wait_until(trigger_and_check_report, "a Report at the subscriber")
