// Admission of outbound MADs, and delivery of inbound MADs.
#include <gtest/gtest.h>

#include "tests/unit/demux/router_test_harness.hpp"
#include "tests/unit/vectors.hpp"

namespace madtun {
namespace {

const Mad kGet = make_vendor_mad(UMAD_METHOD_GET, 0xaabb'ccdd'0000'0001);

struct Routing : testing::Test {
  RouterTestHarness harness{{make_vf_policy("blue", kBlueGuid, {kBlue, kDefault}),
                             make_vf_policy("red", kRedGuid, {kDefault, kRed})}};
  RouterTestHarness::Guest blue = harness.attach("blue");
  RouterTestHarness::Guest red = harness.attach("red");

  void expect_refused(const GuestAddress& to, const Mad& mad, Reason reason, Status status) {
    EXPECT_EQ(harness.send(blue, to, mad), reason);
    EXPECT_TRUE(harness.pop_sent_mads().empty());
    const auto replies = harness.pop_delivered_mads(blue);
    ASSERT_EQ(replies.size(), 1);
    EXPECT_TRUE(replies[0].mad.header().is_response());
    EXPECT_EQ(replies[0].mad.header().tid, mad.header().tid);
    EXPECT_EQ(replies[0].mad.header().get_status_code(), status);
  }
};

TEST_F(Routing, PkeyIndexIsTranslatedInBothDirections) {
  harness.send(red, make_lid_address(kPeerLid, 1), kGet);
  const RouterTestHarness::SentMad sent = harness.pop_sent_mads().at(0);
  EXPECT_EQ(sent.address.pkey_index, PhysicalPkeyIndex(2));
  EXPECT_EQ(sent.address.peer.has_grh, 0);
  harness.respond_to(sent);
  const GuestPacket reply = harness.pop_delivered_mads(red).at(0);
  EXPECT_EQ(reply.address.pkey_index, VirtualPkeyIndex(1));
  EXPECT_EQ(reply.mad.header().tid, kGet.header().tid);
}

TEST_F(Routing, MovedPkeyIsRemappedAndRemovedPkeyIsRefused) {
  Port port = make_test_port();
  port.pkeys = {kDefault, kRed, Pkey(), kBlue};
  harness.set_port(port);
  harness.send(blue, make_lid_address(kPeerLid), kGet);
  EXPECT_EQ(harness.pop_sent_mads().at(0).address.pkey_index, PhysicalPkeyIndex(3));

  port.pkeys = {kDefault, kRed};
  harness.set_port(port);
  expect_refused(make_lid_address(kPeerLid), make_vendor_mad(UMAD_METHOD_GET, 2),
                 Reason::pkey_missing, Status::bad_value);
  EXPECT_EQ(harness.get_vf("blue").inactive_reason, InactiveReason::pkey_missing);
  EXPECT_EQ(harness.get_vf("blue").view.pkeys, (std::vector{Pkey(), kDefault}));
  EXPECT_EQ(harness.send(blue, make_lid_address(kPeerLid, 1), make_vendor_mad(UMAD_METHOD_GET, 3)),
            Reason::none);
}

TEST_F(Routing, SourceGidIsAliasOfSendingVf) {
  harness.send(red, make_gid_address(kPeerLid, make_alias_gid(kPeerGuid)), kGet);
  EXPECT_EQ(harness.sa_guids.at(harness.pop_sent_mads().at(0).address.gid_index.value()), kRedGuid);
}

TEST_F(Routing, SaQueryIsSentWithDefaultPkeyAndZeroSmKey) {
  Mad query = get_captured_mad("sa-classportinfo", "req");
  query.view<SaHeader>().sm_key = 1;
  harness.send(blue, make_lid_address(kSmLid, 0), query);
  const RouterTestHarness::SentMad sent = harness.pop_sent_mads().at(0);
  EXPECT_EQ(sent.address.pkey_index, PhysicalPkeyIndex(0));
  EXPECT_EQ(+sent.mad.view<SaHeader>().sm_key, 0);
  harness.respond_to(sent);
  EXPECT_EQ(harness.pop_delivered_mads(blue).at(0).address.pkey_index, VirtualPkeyIndex(0));
  expect_refused(make_lid_address(kPeerLid), query, Reason::not_the_sm, Status::sa_invalid);
  expect_refused(make_lid_address(kSmLid, 2), query, Reason::bad_pkey_index, Status::bad_value);
}

TEST_F(Routing, InvalidValueInAnyAddressFieldIsRefused) {
  const auto make_address = [](auto change) {
    GuestAddress address = make_gid_address(kPeerLid, make_alias_gid(kPeerGuid));
    change(address);
    return address;
  };
  const std::pair<GuestAddress, Reason> cases[] = {
      {make_lid_address(kPeerLid, 0xffff), Reason::bad_pkey_index},
      {make_address([](auto& to) { to.gid_index = VirtualGidIndex(1); }), Reason::bad_gid_index},
      {make_address([](auto& to) { to.peer.qp = 0; }), Reason::wrong_qp},
      {make_address([](auto& to) { to.peer.qp = 77; }), Reason::wrong_qp},
      {make_address([](auto& to) { to.peer.sl = 16; }), Reason::bad_destination},
      {make_address([](auto& to) { to.peer.path_bits = 1; }), Reason::bad_destination},
      {make_address([](auto& to) { to.peer.flow_label = 1 << 20; }), Reason::bad_destination},
      {make_gid_address(kPeerLid, parse_gid("ff12::1").value()), Reason::bad_destination},
      {make_lid_address(Lid(0)), Reason::bad_destination},
      {make_lid_address(Lid(0xc001)), Reason::bad_destination},
      {make_lid_address(kPermissiveLid), Reason::bad_destination},
  };
  for (const auto& [address, reason] : cases)
    expect_refused(address, kGet, reason, Status::bad_value);
}

TEST_F(Routing, DisallowedOrMalformedMadIsRefusedImmediately) {
  Mad other_class = kGet, bad_version = kGet, too_long = kGet;
  other_class.header().mgmt_class = 0x33;
  bad_version.header().base_version = 2;
  too_long.resize(300);
  expect_refused(make_lid_address(kPeerLid), other_class, Reason::class_not_allowed,
                 Status::unsupported);
  expect_refused(make_lid_address(kPeerLid), bad_version, Reason::malformed, Status::bad_version);
  expect_refused(make_lid_address(kPeerLid), too_long, Reason::malformed, Status::bad_version);
  expect_refused(make_lid_address(kSmLid), get_captured_mad("sa-guidinfo-delete", "req"),
                 Reason::sa_write, Status::sa_denied);

  other_class.header().method = UMAD_METHOD_SEND;  // A Send has no response for an error status.
  EXPECT_EQ(harness.send(blue, make_lid_address(kPeerLid), other_class), Reason::class_not_allowed);
  EXPECT_EQ(harness.outcomes.back().action, Action::drop);
  EXPECT_TRUE(harness.pop_delivered_mads(blue).empty());
}

TEST_F(Routing, VfWithSharedGuidMaySendOnlyGet) {
  VfPolicy shared = make_vf_policy("blue", {}, {kBlue});
  shared.guid_mode = GuidMode::shared;
  harness.configure({shared});
  EXPECT_EQ(harness.get_vf("blue").view.guid, kPortGuid);
  EXPECT_EQ(harness.listen(blue, kGet), Reason::needs_alias);
  expect_refused(make_lid_address(kPeerLid), make_vendor_mad(UMAD_METHOD_SET, 1),
                 Reason::needs_alias, Status::unsupported);
  EXPECT_EQ(harness.send(blue, make_lid_address(kPeerLid), kGet), Reason::none);
}

TEST_F(Routing, InboundRequestIsDeliveredToOwnerOfDestinationGid) {
  harness.listen(blue, kGet);
  harness.listen(red, kGet);
  EXPECT_EQ(harness.inject_with_pkey(kDefault, kGet, kBlueGuid), Reason::none);
  EXPECT_EQ(harness.pop_delivered_mads(blue).at(0).address.pkey_index, VirtualPkeyIndex(1));
  EXPECT_EQ(harness.inject_with_pkey(kRed, kGet, kBlueGuid), Reason::foreign_partition);
  EXPECT_TRUE(harness.pop_sent_mads().empty());
  EXPECT_EQ(harness.inject_with_pkey(kDefault, kGet, kPortGuid), Reason::no_such_gid);
  EXPECT_EQ(harness.pop_sent_mads().at(0).mad.header().get_status_code(), Status::unsupported);
  EXPECT_TRUE(harness.pop_delivered_mads(red).empty());
}

TEST_F(Routing, RequestWithoutGrhIsDeliveredToOnlyListenerInPartition) {
  harness.listen(blue, kGet);
  EXPECT_EQ(harness.inject_with_pkey(kDefault, kGet), Reason::none);
  EXPECT_EQ(harness.inject_with_pkey(kRed, kGet), Reason::no_listener);
  harness.listen(red, kGet);
  EXPECT_EQ(harness.inject_with_pkey(kDefault, kGet), Reason::ambiguous);
  EXPECT_EQ(harness.inject_with_pkey(kRed, kGet), Reason::none);
  EXPECT_EQ(harness.pop_delivered_mads(blue).size(), 1);
  EXPECT_EQ(harness.pop_delivered_mads(red).size(), 1);
}

TEST_F(Routing, GuestResponseMustMatchRequestAndIsSentToRequester) {
  harness.listen(blue, kGet);
  harness.inject_with_pkey(kDefault, kGet);
  Mad response = harness.pop_delivered_mads(blue).at(0).mad;
  response.convert_to_response(Status::ok);
  EXPECT_EQ(harness.send(red, make_lid_address(kPeerLid), response), Reason::unsolicited_response);
  EXPECT_EQ(harness.send(blue, make_lid_address(Lid(9), 0), response), Reason::none);
  EXPECT_EQ(harness.send(blue, make_lid_address(kPeerLid), response), Reason::unsolicited_response);

  const auto sent = harness.pop_sent_mads();
  ASSERT_EQ(sent.size(), 1);
  EXPECT_EQ(sent[0].address.peer.lid, kPeerLid);
  EXPECT_EQ(sent[0].address.pkey_index, PhysicalPkeyIndex(0));
  EXPECT_EQ(sent[0].mad.header().tid, kGet.header().tid);
}

TEST_F(Routing, MethodIsRegisteredOnlyWhileGuestListens) {
  const AgentKey agent_key = AgentKey::from_mad(kGet);
  EXPECT_TRUE(harness.registered_methods.empty());
  harness.listen(blue, kGet);
  harness.listen(red, make_vendor_mad(UMAD_METHOD_SET, 0));
  EXPECT_EQ(harness.listen(harness.attach("blue"), kGet), Reason::method_in_use);
  EXPECT_EQ(harness.registered_methods[agent_key],
            Methods::from_method(UMAD_METHOD_GET) | Methods::from_method(UMAD_METHOD_SET));
  harness.get_router().detach(red.vf, red.attachment, harness.now);
  EXPECT_EQ(harness.registered_methods[agent_key], Methods::from_method(UMAD_METHOD_GET));

  VfPolicy narrowed = harness.get_vf("blue").policy;
  narrowed.classes.reset();
  harness.configure({narrowed, harness.get_vf("red").policy});
  EXPECT_TRUE(harness.registered_methods.empty());
  EXPECT_EQ(harness.listen(blue, kGet), Reason::class_not_allowed);
  harness.host_agents.insert(agent_key);
  EXPECT_EQ(harness.listen(red, kGet), Reason::method_in_use);
  EXPECT_TRUE(harness.get_vf("red").listeners.empty());
}

TEST(Loopback, BypassesWireAndEnforcesMembership) {
  const Pkey limited(0x0010);
  RouterTestHarness harness(
      {make_vf_policy("full", Guid(1), {kBlue}), make_vf_policy("a", Guid(2), {limited}),
       make_vf_policy("b", Guid(3), {limited}), make_vf_policy("red", Guid(4), {kRed})});
  const auto full = harness.attach("full"), a = harness.attach("a"), b = harness.attach("b"),
             red = harness.attach("red");
  harness.listen(b, kGet);
  const GuestAddress to_b = make_gid_address(kLocalLid, make_alias_gid(Guid(3)));
  EXPECT_EQ(harness.send(a, to_b, kGet), Reason::limited_membership);
  EXPECT_EQ(harness.send(red, to_b, kGet), Reason::foreign_partition);
  EXPECT_EQ(harness.send(full, to_b, kGet), Reason::none);

  auto requests = harness.pop_delivered_mads(b);
  ASSERT_EQ(requests.size(), 1);
  EXPECT_EQ(requests[0].address.peer.gid, make_alias_gid(Guid(1)));
  requests[0].mad.convert_to_response(Status::ok);
  harness.send(b, requests[0].address, requests[0].mad);
  EXPECT_EQ(harness.pop_delivered_mads(full).at(0).mad.header().tid, kGet.header().tid);
  EXPECT_TRUE(harness.pop_sent_mads().empty());

  // A request with no guest listener may be for the host, so it is sent to the wire.
  harness.send(full, make_lid_address(kLocalLid), make_vendor_mad(UMAD_METHOD_SET, 2));
  EXPECT_EQ(harness.pop_sent_mads().size(), 1);
}

}  // namespace
}  // namespace madtun
