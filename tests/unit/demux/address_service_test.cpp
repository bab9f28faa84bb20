#include "demux/ipoib/address_service.hpp"

#include <gtest/gtest.h>

#include "demux/sa/diagnostics/reachability.hpp"
#include "tests/unit/demux/ipoib_host.hpp"

namespace madtun {
namespace {

constexpr auto kSolicitation = NeighborMessage::Type::solicitation,
               kResponse = NeighborMessage::Type::response,
               kAnnouncement = NeighborMessage::Type::announcement;
constexpr Gid kPeerGid = make_alias_gid(kPeerGuid);

class AddressServiceTest : public testing::Test, public IpoibHost {
 protected:
  // Makes the peer respond to the solicitations for `address`.
  void add_peer(const Gid& address) {
    on_packet = [this, address](const NeighborPacket& packet) {
      if (packet.message.type == kSolicitation && packet.message.target == address)
        receive(Pkey::full(packet.partition), {kResponse, address, kPeerLinkAddress});
    };
  }
  // Returns the GID in the response, or zero if there is none.
  Gid solicit(Pkey pkey, const Gid& target, Lid source_lid = kPeerLid) {
    sent_packets.clear();
    receive(pkey, {kSolicitation, is_ipv4(target) ? peer_v4 : peer_v6, kPeerLinkAddress, target},
            source_lid);
    return sent_packets.empty() ? Gid() : sent_packets.back().message.link_address.gid;
  }
  size_t count_sent(NeighborMessage::Type type) const {
    return std::ranges::count(sent_packets, type,
                              [](const NeighborPacket& packet) { return packet.message.type; });
  }

  const Gid own_v4 = parse_address("192.0.2.10"), own_v6 = parse_address("fd00::10");
  const Gid peer_v4 = parse_address("192.0.2.2"), peer_v6 = parse_address("fd00::2");
  const Gid broadcast_mgid = make_broadcast_mgid(kBlue.partition());
  const Gid solicited_mgid = make_solicited_node_mgid(kBlue.partition(), own_v6);
  const VfPolicy blue = make_address_policy("blue", kBlueGuid, kBlue, {"192.0.2.10", "fd00::10"});
};

TEST_F(AddressServiceTest, VfIsActiveOnlyAfterItsAddressesAreProbedAndThenAnnouncesThem) {
  harness.configure({blue});
  advance_clock(200ms);
  EXPECT_EQ(get_state("blue"), InactiveReason::registering);
  EXPECT_EQ(count_sent(kAnnouncement), 0);
  EXPECT_FALSE(solicit(kBlue, own_v4));
  advance_clock(5s);
  EXPECT_EQ(get_state("blue"), InactiveReason::none);
  EXPECT_EQ(count_sent(kAnnouncement), 4);
  const NeighborPacket& announcement = sent_packets.back();
  EXPECT_EQ(announcement.message.link_address.gid, make_alias_gid(kBlueGuid));
  EXPECT_EQ(announcement.peer.gid, broadcast_mgid);
  EXPECT_EQ(announcement.peer.sl, kBroadcastSl);
  EXPECT_EQ(harness.get_vf("blue").view.ip_interface.broadcast_group.qkey, kBroadcastQkey);
  EXPECT_EQ(qps.at(kBlue.partition()).config.groups.size(), 2);
}

TEST_F(AddressServiceTest, OneAddressInTwoPartitionsResolvesToTheVfOfEach) {
  start_vfs({blue, make_address_policy("red", {}, kRed, {"192.0.2.10"})});
  EXPECT_EQ(solicit(kBlue, own_v4), make_alias_gid(kBlueGuid));
  EXPECT_EQ(solicit(kBlue, own_v6), make_alias_gid(kBlueGuid));
  EXPECT_EQ(sent_packets.back().peer.lid, kPeerLid);
  EXPECT_EQ(sent_packets.back().peer.qp, kPeerQpn);
  EXPECT_EQ(solicit(kRed, own_v4), make_alias_gid(kPortGuid));
  EXPECT_FALSE(solicit(kRed, own_v6));
  EXPECT_FALSE(solicit(kBlue, parse_address("192.0.2.11")));
}

TEST_F(AddressServiceTest, FloodFromOnePortIsLimitedAndOtherPortsGetResponses) {
  start_vfs({blue});
  int response_count = 0;
  for (int index = 0; index < 10'000; ++index) response_count += solicit(kBlue, own_v4) ? 1 : 0;
  EXPECT_EQ(response_count, IpoibLink::kResponseRate / 4 + 1);
  EXPECT_TRUE(solicit(kBlue, own_v4, Lid(9)));
}

TEST_F(AddressServiceTest, PeerIsSolicitedOnceForAllProcessesAndThenCached) {
  start_vfs({blue});
  sent_packets.clear();
  add_peer(peer_v4);
  const auto first = harness.attach("blue"), second = harness.attach("blue");
  for (const auto guest : {first, second, second}) EXPECT_FALSE(resolve(guest, peer_v4));
  advance_clock(20ms);
  const AddressResolution expected{peer_v4, kPeerGid, ResolveResult::resolved};
  EXPECT_EQ(resolutions,
            (decltype(resolutions){{first.attachment, expected}, {second.attachment, expected}}));
  EXPECT_EQ(resolve(first, peer_v4), expected);
  ASSERT_EQ(sent_packets.size(), 1);
  EXPECT_EQ(sent_packets[0].message.address, kAnyIpv4);
  EXPECT_EQ(sent_packets[0].message.link_address.gid, make_alias_gid(kPortGuid));

  receive(kBlue, {kAnnouncement, peer_v4, {5, make_alias_gid(Guid(0x501))}});
  EXPECT_EQ(resolve(first, peer_v4).value().gid, make_alias_gid(Guid(0x501)));
  advance_clock(NeighborCache::kLifetime + 1s);
  EXPECT_EQ(harness.get_vf("blue").memory->get_used_bytes(), 0);
}

TEST_F(AddressServiceTest, AddressOfAnotherPartitionFailsWithinTwoSecondsAndIsTraced) {
  start_vfs({blue, make_address_policy("red", {}, kRed, {"192.0.2.2"})});
  EXPECT_FALSE(resolve(harness.attach("blue"), peer_v4));
  advance_clock(1600ms);
  ASSERT_EQ(resolutions.size(), 1);
  EXPECT_EQ(resolutions[0].second.result, ResolveResult::no_response);
  EXPECT_EQ(harness.outcomes.back().reason, Reason::no_neighbor);
  EXPECT_EQ(harness.outcomes.back().vf, "blue");
}

TEST_F(AddressServiceTest, AnnouncementEndsTheCachedPathToItsGidInItsPartition) {
  start_vfs({blue, make_address_policy("red", {}, kRed, {"192.0.2.10"})});
  const auto guest = harness.attach("blue");
  const auto is_path_cached = [&] {
    const PathRecord path{.dgid = kPeerGid, .sgid = make_alias_gid(kBlueGuid), .pkey = kBlue};
    advance_clock(1ms);
    harness.send(guest, make_lid_address(kSmLid),
                 make_sa_request(UMAD_METHOD_GET, PathRecord::kDgid | PathRecord::kSgid, path));
    const auto requests = harness.pop_sent_mads();
    for (const RouterTestHarness::SentMad& request : requests) harness.respond_to(request);
    return requests.empty();
  };
  EXPECT_FALSE(is_path_cached());
  receive(kRed, {kAnnouncement, peer_v4, kPeerLinkAddress});
  receive(kBlue, {kAnnouncement, peer_v4, {5, make_alias_gid(Guid(0x501))}});
  EXPECT_TRUE(is_path_cached());
  receive(kBlue, {kAnnouncement, peer_v4, kPeerLinkAddress}, Lid(9));
  EXPECT_FALSE(is_path_cached());
  EXPECT_TRUE(is_path_cached());

  // The invalidation outlasts an overflow of their table.
  receive(kBlue, {kAnnouncement, peer_v4, kPeerLinkAddress});
  for (uint64_t guid = 0x1000; guid < 0x2000; ++guid)
    receive(kBlue, {kAnnouncement, peer_v4, {5, make_alias_gid(Guid(guid))}});
  EXPECT_FALSE(is_path_cached());
  EXPECT_TRUE(is_path_cached());
}

TEST_F(AddressServiceTest, ReachResolvesARemoteAddressAndTracesNoFailure) {
  start_vfs({blue});
  add_peer(peer_v4);
  harness.sa_request_handler = [](Mad& mad) {
    mad.convert_to_response(Status::ok);
    return true;
  };
  const auto check_reach = [&](const Gid& address) {
    std::optional<ReachResult> result;
    const auto on_result = [&](const Vf*, const ReachResult& reach) { result = reach; };
    harness.get_router().check_reach({harness.get_vf("blue").id, {}, address, on_result},
                                     harness.now);
    advance_clock(2s);
    return result.value();
  };
  const ReachResult result = check_reach(peer_v4);
  EXPECT_EQ(result.unreachable_reason, ReachResult::UnreachableReason::none);
  EXPECT_EQ(result.peer_kind, ReachResult::PeerKind::remote_port);
  EXPECT_EQ(result.path.dgid, kPeerGid);
  EXPECT_EQ(check_reach(peer_v6).unreachable_reason, ReachResult::UnreachableReason::no_neighbor);
  EXPECT_TRUE(harness.outcomes.empty());
}

TEST_F(AddressServiceTest, LocalVfIsResolvedAtOnceUnlessBothAreLimited) {
  const Pkey limited = Pkey::limited(kBlue.partition());
  start_vfs({blue, make_address_policy("one", {}, limited, {"192.0.2.21"}),
             make_address_policy("two", {}, limited, {"192.0.2.22"})});
  const auto guest = harness.attach("one");
  EXPECT_EQ(resolve(guest, own_v6).value().gid, make_alias_gid(kBlueGuid));
  EXPECT_EQ(resolve(guest, parse_address("192.0.2.21")).value().gid, make_alias_gid(kPortGuid));
  EXPECT_FALSE(resolve(guest, parse_address("192.0.2.22")));
  advance_clock(2s);
  EXPECT_EQ(resolutions.at(0).second.result, ResolveResult::no_response);
}

TEST_F(AddressServiceTest, UnresolvedAddressesAreBoundedAndPaced) {
  start_vfs({blue});
  sent_packets.clear();
  const auto guest = harness.attach("blue");
  for (uint32_t index = 0; index < NeighborCache::kMaxUnresolved; ++index)
    ASSERT_FALSE(resolve(guest, make_ipv4_gid(0x0a00'0001 + index)));
  EXPECT_EQ(resolve(guest, peer_v4).value().result, ResolveResult::no_capacity);
  EXPECT_EQ(harness.outcomes.back().reason, Reason::too_many_unresolved);
  advance_clock(1s);
  EXPECT_NEAR(static_cast<double>(sent_packets.size()), 1256, 2);

  harness.configure({});
  EXPECT_EQ(resolutions.size(), NeighborCache::kMaxUnresolved);
  EXPECT_EQ(harness.get_router().get_memory_budget().used_bytes, 0);
}

TEST_F(AddressServiceTest, DuplicateIsWithheldUntilItsOwnerHasGone) {
  add_peer(own_v4);
  start_vfs({blue});
  EXPECT_EQ(get_state("blue"), InactiveReason::duplicate_address);
  EXPECT_EQ(harness.get_vf("blue").view.ip_interface.addresses, std::vector{own_v6});
  for (const NeighborPacket& packet : sent_packets) EXPECT_NE(packet.message.address, own_v4);
  EXPECT_FALSE(solicit(kBlue, own_v4));

  on_packet = nullptr;
  advance_clock(1400ms);
  EXPECT_EQ(get_state("blue"), InactiveReason::none);
  EXPECT_GE(count_sent(kAnnouncement), 1);
  EXPECT_TRUE(solicit(kBlue, own_v4));
}

TEST_F(AddressServiceTest, LateResponseToAProbeWithdrawsTheAddressAndRestoresThePeers) {
  harness.configure({blue});
  advance_clock(500ms);
  ASSERT_EQ(get_state("blue"), InactiveReason::none);
  receive(kBlue, {kResponse, own_v4, kPeerLinkAddress});
  advance_clock(10ms);
  EXPECT_EQ(get_state("blue"), InactiveReason::duplicate_address);
  EXPECT_EQ(sent_packets.back().message,
            (NeighborMessage{kAnnouncement, own_v4, kPeerLinkAddress}));
}

TEST_F(AddressServiceTest, EstablishedAddressIsDefendedAndALastingConflictIsReported) {
  start_vfs({blue});
  sent_packets.clear();
  add_peer(own_v4);
  for (int index = 0; index < 100; ++index) {
    receive(kBlue, {kAnnouncement, own_v4, kPeerLinkAddress});
    advance_clock(1ms);
  }
  EXPECT_EQ(count_sent(kAnnouncement), 1);
  advance_clock(2s);
  EXPECT_EQ(get_state("blue"), InactiveReason::duplicate_address);
  EXPECT_EQ(harness.get_vf("blue").view.ip_interface.addresses, blue.addresses);
  EXPECT_TRUE(solicit(kBlue, own_v4));
  on_packet = nullptr;
  advance_clock(5s);
  EXPECT_EQ(get_state("blue"), InactiveReason::none);
}

TEST_F(AddressServiceTest, AddressOfTheHostsIpoibIsADuplicateForASharedVf) {
  on_packet = [this](const NeighborPacket& /*packet*/) {
    receive(kBlue, {kResponse, own_v4, {kPeerQpn, make_alias_gid(kPortGuid)}}, kLocalLid);
  };
  start_vfs({make_address_policy("blue", {}, kBlue, {"192.0.2.10"})});
  EXPECT_TRUE(describe_vf_state(harness.get_vf("blue"), make_test_port())
                  .contains("192.0.2.10 is also in use by this host's IPoIB"));
}

TEST_F(AddressServiceTest, AddressThatTheHostsIpoibGetsIsWithheldUntilItIsRemovedThere) {
  start_vfs({blue});
  Port port = make_test_port();
  port.ipoib_addresses = {{kBlue.partition(), own_v4}, {kRed.partition(), own_v6}};
  harness.set_port(port);
  advance_clock(5s);
  EXPECT_TRUE(describe_vf_state(harness.get_vf("blue"), port)
                  .contains("192.0.2.10 is also in use by this host's IPoIB"));
  EXPECT_EQ(harness.get_vf("blue").view.ip_interface.addresses, std::vector{own_v6});
  EXPECT_FALSE(solicit(kBlue, own_v4));
  harness.set_port(make_test_port());
  advance_clock(1s);
  EXPECT_EQ(get_state("blue"), InactiveReason::none);
  EXPECT_TRUE(solicit(kBlue, own_v4));
}

TEST_F(AddressServiceTest, DuplicateStaysWithheldWhileTheVfIsSuspendedOrProbing) {
  add_peer(own_v4);
  start_vfs({blue});
  VfPolicy suspended = blue;
  suspended.suspended = true;
  start_vfs({suspended});
  EXPECT_EQ(harness.get_vf("blue").view.ip_interface.addresses, std::vector{own_v6});
  on_packet = nullptr;
  harness.configure({blue});
  advance_clock(200ms);
  EXPECT_EQ(harness.get_vf("blue").view.ip_interface.addresses, std::vector{own_v6});
  advance_clock(1s);
  EXPECT_EQ(harness.get_vf("blue").view.ip_interface.addresses, blue.addresses);
  EXPECT_EQ(get_state("blue"), InactiveReason::none);
}

TEST_F(AddressServiceTest, MissingBroadcastGroupIsReportedAndRetriedWithBackoff) {
  ipoib_partitions.clear();
  harness.configure({blue});
  advance_clock(60s);
  EXPECT_EQ(get_state("blue"), InactiveReason::ipoib_group_refused);
  EXPECT_TRUE(describe_vf_state(harness.get_vf("blue"), make_test_port())
                  .contains("give partition 0x0010 the flag ipoib"));
  EXPECT_LE(join_count, 8);
  ipoib_partitions.insert(kBlue.partition());
  advance_clock(33s);
  EXPECT_EQ(get_state("blue"), InactiveReason::none);
}

TEST_F(AddressServiceTest, QpErrorIsReportedUntilTheQpExists) {
  qp_error = "no memory";
  start_vfs({blue});
  EXPECT_EQ(get_state("blue"), InactiveReason::ipoib_qp_failed);
  EXPECT_EQ(resolve(harness.attach("blue"), peer_v4).value().result, ResolveResult::unavailable);
  qp_error.clear();
  advance_clock(1s);
  EXPECT_EQ(get_state("blue"), InactiveReason::none);
}

TEST_F(AddressServiceTest, SmRestartCostsOneJoinForEachGroupAndMovesTheAttachments) {
  start_vfs({blue, make_address_policy("two", {}, kBlue, {"192.0.2.11"})});
  const Qp old_qp = qps.at(kBlue.partition());
  join_states.clear();
  join_count = 0;
  first_mlid = 0xc100;
  harness.get_router().on_sm_changed(harness.now);
  advance_clock(1s);
  EXPECT_EQ(join_count, 2);
  EXPECT_EQ(join_states.size(), 2);
  EXPECT_EQ(qps.at(kBlue.partition()).number, old_qp.number);
  EXPECT_EQ(qps.at(kBlue.partition()).config.groups.at(broadcast_mgid), Lid(0xc1ff));
  EXPECT_EQ(get_state("blue"), InactiveReason::none);
}

TEST_F(AddressServiceTest, IdlePortRenewsAboutTwoMembershipsAMinute) {
  std::vector<VfPolicy> vfs;
  for (int index = 1; index <= 100; ++index) {
    const std::string number = std::to_string(index);
    vfs.push_back(make_address_policy("vf" + number, {}, kBlue, {"fd00::" + number}));
  }
  start_vfs(vfs);
  EXPECT_EQ(std::exchange(join_count, 0), 101);
  harness.advance_clock(10min);
  EXPECT_GE(join_count, 20);
  EXPECT_LE(join_count, 27);
}

TEST_F(AddressServiceTest, NewPkeyIndexOrDeviceGivesANewQpAndAnAnnouncement) {
  start_vfs({blue});
  Port port = make_test_port();
  for (const bool is_reset : {false, true}) {
    port.pkeys = {kDefault, kRed, kBlue};
    if (is_reset) port.device_index = 7;
    const uint32_t old_qpn = qps.at(kBlue.partition()).number;
    harness.set_port(port);
    advance_clock(5s);
    const Qp& qp = qps.at(kBlue.partition());
    EXPECT_EQ(qp.config.identity.pkey_index, PhysicalPkeyIndex(2));
    EXPECT_NE(qp.number, old_qpn);
    EXPECT_EQ(sent_packets.back().message.link_address.flags_and_qpn, qp.number);
  }
  port.pkeys = {kDefault};
  harness.set_port(port);
  EXPECT_TRUE(qps.empty());
  EXPECT_EQ(get_state("blue"), InactiveReason::pkey_missing);
}

TEST_F(AddressServiceTest, SuspendedVfDoesNotRespond) {
  start_vfs({blue, make_address_policy("two", {}, kBlue, {"192.0.2.11"})});
  VfPolicy suspended = blue;
  suspended.suspended = true;
  harness.get_router().change_vfs(harness.port_policy, {}, {&suspended, 1}, harness.now);
  EXPECT_FALSE(solicit(kBlue, own_v4));
  EXPECT_TRUE(solicit(kBlue, parse_address("192.0.2.11")));
}

TEST_F(AddressServiceTest, RemovedVfLeavesOnlyTheGroupsThatTheHostCannotNeed) {
  const VfPolicy other = make_address_policy("two", {}, kBlue, {"fd00::11"});
  Port port = make_test_port();
  port.host_groups = {solicited_mgid};
  harness.set_port(port);
  start_vfs({blue, other});
  ASSERT_EQ(join_states.size(), 3);
  start_vfs({});
  EXPECT_TRUE(qps.empty());
  EXPECT_EQ(join_states, (std::map<Gid, uint8_t>{{broadcast_mgid, 3}, {solicited_mgid, 1}}));
}

TEST_F(AddressServiceTest, MembershipsThatTheHostsIpoibEndsAreRestored) {
  Port port = make_test_port();
  port.host_groups = {solicited_mgid};
  harness.set_port(port);
  start_vfs({blue});
  harness.set_port(make_test_port());
  advance_clock(100ms);
  join_states.clear();
  advance_clock(GroupMemberships::kHostLeaveDelay);
  EXPECT_EQ(join_states, (std::map<Gid, uint8_t>{{broadcast_mgid, 3}, {solicited_mgid, 3}}));
}

}  // namespace
}  // namespace madtun
