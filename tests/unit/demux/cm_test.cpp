#include <gtest/gtest.h>

#include <numeric>

#include "demux/cm/connection_codec.hpp"
#include "demux/cm/connection_tracker.hpp"
#include "demux/flow/scheduler.hpp"
#include "mad/text.hpp"
#include "tests/unit/demux/cm_test_support.hpp"

namespace madtun {
namespace {

constexpr uint16_t kMra = UMAD_CM_ATTR_MRA, kRej = UMAD_CM_ATTR_REJ, kRep = UMAD_CM_ATTR_REP,
                   kRtu = UMAD_CM_ATTR_RTU, kDreq = UMAD_CM_ATTR_DREQ, kDrep = UMAD_CM_ATTR_DREP;
constexpr uint32_t kGuestId = 0x11, kPeerId = 0x22;
const Mad kOutboundReq =
    make_cm_req(kGuestId, make_alias_gid(kBlueGuid), kLocalLid, make_alias_gid(kPeerGuid));
const Mad kInboundReq =
    make_cm_req(kPeerId, make_alias_gid(kPeerGuid), kPeerLid, make_alias_gid(kBlueGuid));

WireAddress make_wire_address(Lid lid) {
  return {{.lid = lid, .qp = kGsiQp}, PhysicalPkeyIndex(1)};
}

Mad make_timeout_rej(uint32_t id, Guid ca_guid) {
  Mad rej = make_cm_mad(kRej, id, 0);
  rej.view<CmRej>().reason = CmRej::kTimeout;
  rej.view<CmRej>().ca_guid = ca_guid;
  return rej;
}

struct Cm : testing::Test {
  RouterTestHarness harness{{make_vf_policy("blue", kBlueGuid, {kBlue, kDefault}),
                             make_vf_policy("red", kRedGuid, {kRed, kBlue})}};
  RouterTestHarness::Guest blue = attach_cm_listener(harness, "blue");
  RouterTestHarness::Guest red = attach_cm_listener(harness, "red");

  size_t get_entry_count() { return harness.get_router().get_connections().size(); }
  Mad pop_sent_mad() { return harness.pop_sent_mads().at(0).mad; }
  Reason inject_from_peer(const Mad& mad) {
    return harness.inject_from_wire(make_wire_address(kPeerLid), mad);
  }

  // These two return the connection's wire ID.
  uint32_t connect() {
    harness.send(blue, kToPeer, kOutboundReq);
    const uint32_t wire_id = get_local_id(pop_sent_mad());
    Mad rep = make_cm_mad(kRep, kPeerId, wire_id);
    rep.view<CmRep>().qp_and_reserved = 0x99 << 8;
    inject_from_peer(rep);
    harness.send(blue, kToPeer, make_cm_mad(kRtu, kGuestId, kPeerId));
    harness.pop_sent_mads();
    harness.pop_delivered_mads(blue);
    return wire_id;
  }
  uint32_t reply_to_peer() {
    inject_from_peer(kInboundReq);
    harness.send(blue, kToPeer, make_cm_mad(kRep, kGuestId, kPeerId));
    harness.pop_delivered_mads(blue);
    return get_local_id(pop_sent_mad());
  }
};

TEST_F(Cm, ReqWithSamePayloadAsSidrReqIsNotARetransmission) {
  for (Mad request : {kOutboundReq, kInboundReq}) {
    const bool is_outbound = get_local_id(request) == kGuestId;
    request.view<CmSidrReq>().pkey = kBlue;
    for (const uint16_t message : {UMAD_CM_ATTR_SIDR_REQ, UMAD_CM_ATTR_REQ}) {
      request.header().attr_id = message;
      EXPECT_EQ(is_outbound ? harness.send(blue, kToPeer, request)
                            : harness.inject_with_pkey(kBlue, request, kBlueGuid),
                Reason::none);
    }
  }
  std::multiset<CmState> states;
  harness.get_router().get_connections().for_each(
      [&](const Connection& entry) { states.insert(entry.state); });
  EXPECT_EQ(states, (std::multiset{CmState::resolving, CmState::requested, CmState::requested}));
}

TEST_F(Cm, ReqWithZeroIdIsDroppedAsMalformed) {
  EXPECT_EQ(inject_from_peer(
                make_cm_req(0, make_alias_gid(kPeerGuid), kPeerLid, make_alias_gid(kBlueGuid))),
            Reason::malformed);
  EXPECT_EQ(get_entry_count(), 0U);
}

TEST_F(Cm, ReqToForeignPartitionAndToUnusedGidGetSameRej) {
  std::set<std::string> responses;
  for (const Guid guid : {kRedGuid, Guid(0x999)}) {
    harness.send(blue, make_lid_address(kLocalLid),
                 make_cm_req(kGuestId, make_alias_gid(kBlueGuid), kLocalLid, make_alias_gid(guid),
                             kDefault));
    Mad response = harness.pop_delivered_mads(blue).at(0).mad;
    EXPECT_EQ(+response.view<CmRej>().reason, CmRej::kNoSuchService);
    response.header().tid = {};
    responses.insert(to_hex(response.bytes()));
  }
  EXPECT_EQ(responses.size(), 1);
}

TEST_F(Cm, DetachSendsOneUnthrottledTeardownPerAcceptedReq) {
  VfPolicy limited_policy = harness.get_vf("blue").policy;
  limited_policy.rate = 1;
  harness.configure({limited_policy});
  for (int round = 0; round < 3; ++round) {
    for (uint32_t id = 1; id <= 3000; ++id)
      harness.send(
          blue, kToPeer,
          make_cm_req(id, make_alias_gid(kBlueGuid), kLocalLid, make_alias_gid(kPeerGuid)));
    harness.get_router().detach(blue.vf, blue.attachment, harness.now);
    blue = attach_cm_listener(harness, "blue");
  }
  const auto count_sent = [&](uint16_t message) {
    return std::ranges::count(harness.wire, message,
                              [](auto& sent) { return get_attr_id(sent.mad); });
  };
  EXPECT_EQ(count_sent(kRej), Scheduler::kMaxQueuedMessages + 1);
  harness.advance_clock(1min);
  EXPECT_EQ(count_sent(UMAD_CM_ATTR_REQ), 1 + 60);
}

TEST_F(Cm, OwnershipIsLostIfHostRegistersAgentWhileWireIsClosed) {
  harness.host_agents.insert(AgentKey::from_mad(kOutboundReq));
  harness.close_wire();
  EXPECT_EQ(harness.get_router().get_cm_ownership(), CmOwnership::taken);
  EXPECT_EQ(harness.send(blue, kToPeer, kOutboundReq), Reason::cm_not_owned);
}

TEST_F(Cm, WireIdIsUniquePerVfAndStableAcrossRetransmissions) {
  harness.send(blue, kToPeer, kOutboundReq);
  harness.send(
      red, kToPeer,
      make_cm_req(kGuestId, make_alias_gid(kRedGuid), kLocalLid, make_alias_gid(kPeerGuid)));
  for (int retry = 0; retry < 3; ++retry) {
    harness.advance_clock(ConnectionTracker::kMinTimeout - 1s);
    harness.send(blue, kToPeer, kOutboundReq);
  }
  const auto wire = harness.pop_sent_mads();
  ASSERT_EQ(wire.size(), 5);
  EXPECT_NE(get_local_id(wire[0].mad), kGuestId);
  EXPECT_NE(get_local_id(wire[0].mad), get_local_id(wire[1].mad));
  EXPECT_EQ(get_local_id(wire[0].mad), get_local_id(wire[4].mad));
  EXPECT_EQ(get_entry_count(), 1);  // The entry of VF red has expired.
}

TEST_F(Cm, ReqWithForeignPathOrPartitionIsRejected) {
  Mad foreign_alternate = kOutboundReq, foreign_ca = kOutboundReq;
  foreign_alternate.view<CmReq>().alternate = {.local_lid = kLocalLid,
                                               .local_gid = make_alias_gid(kRedGuid)};
  const std::pair<Mad, Reason> cases[] = {
      {make_cm_req(kGuestId, make_alias_gid(kRedGuid), kLocalLid, make_alias_gid(kPeerGuid)),
       Reason::foreign_gid},
      {make_cm_req(kGuestId, make_alias_gid(kBlueGuid), Lid(9), make_alias_gid(kPeerGuid)),
       Reason::foreign_gid},
      {foreign_alternate, Reason::foreign_gid},
      {make_cm_req(kGuestId, make_alias_gid(kBlueGuid), kLocalLid, make_alias_gid(kPeerGuid), kRed),
       Reason::foreign_partition},
  };
  for (const auto& [req, reason] : cases) {
    EXPECT_EQ(harness.send(blue, kToPeer, req), reason);
    const Mad rej = harness.pop_delivered_mads(blue).at(0).mad;
    EXPECT_EQ(get_attr_id(rej), kRej);
    EXPECT_EQ(get_remote_id(rej), kGuestId);
  }
  EXPECT_TRUE(harness.wire.empty());
  foreign_ca.view<CmReq>().ca_guid = kRedGuid;
  harness.send(blue, make_lid_address(kPeerLid, 1), foreign_ca);
  EXPECT_EQ(harness.wire.at(0).address.pkey_index, PhysicalPkeyIndex(1));  // The REQ's partition.
  EXPECT_EQ(pop_sent_mad().view<CmReq>().ca_guid, kBlueGuid);
}

TEST_F(Cm, ValidIdsFromWrongHostOrVfAreNotForwarded) {
  const uint32_t wire_id = connect();
  EXPECT_EQ(
      harness.inject_from_wire(make_wire_address(Lid(5)), make_cm_mad(kDreq, kPeerId, wire_id)),
      Reason::wrong_sender);
  EXPECT_EQ(inject_from_peer(make_cm_mad(kDreq, kPeerId + 1, wire_id)), Reason::wrong_sender);
  EXPECT_EQ(inject_from_peer(make_cm_mad(kDrep, kPeerId, wire_id)), Reason::unexpected_message);
  for (const uint32_t id : {wire_id, kGuestId, 0U}) {
    EXPECT_EQ(harness.send(red, kToPeer, make_cm_mad(kRej, id, kPeerId)),
              Reason::unknown_connection);
  }
  EXPECT_EQ(harness.send(blue, make_lid_address(Lid(5)), make_cm_mad(kRej, kGuestId, kPeerId)),
            Reason::unknown_connection);
  EXPECT_TRUE(harness.wire.empty());
  EXPECT_TRUE(harness.pop_delivered_mads(blue).empty());
}

TEST_F(Cm, InboundReqFailsWithoutGidOwnerMembershipOrListener) {
  EXPECT_EQ(inject_from_peer(make_cm_req(1, make_alias_gid(kPeerGuid), kPeerLid,
                                         make_alias_gid(kBlueGuid), kRed)),
            Reason::foreign_partition);
  EXPECT_TRUE(harness.wire.empty());
  EXPECT_EQ(inject_from_peer(
                make_cm_req(2, make_alias_gid(kPeerGuid), kPeerLid, make_alias_gid(Guid(0xdead)))),
            Reason::no_such_gid);
  EXPECT_EQ(get_remote_id(pop_sent_mad()), 2);
  harness.get_router().detach(blue.vf, blue.attachment, harness.now);
  EXPECT_EQ(inject_from_peer(kInboundReq), Reason::no_listener);
  EXPECT_EQ(+pop_sent_mad().view<CmRej>().reason, CmRej::kNoSuchService);
  EXPECT_EQ(get_entry_count(), 0);
}

TEST_F(Cm, TimeoutRejIsMatchedByCaGuidWhenPeerIdsCollide) {
  inject_from_peer(kInboundReq);
  harness.inject_from_wire(
      make_wire_address(Lid(5)),
      make_cm_req(kPeerId, make_alias_gid(Guid(0x501)), Lid(5), make_alias_gid(kRedGuid)));
  inject_from_peer(make_cm_req(kPeerId, make_alias_gid(Guid(0x402)), kPeerLid,
                               make_alias_gid(kRedGuid)));  // Same LID as above.
  const auto get_recipient = [&](Lid lid, Guid ca_guid) {
    harness.inject_from_wire(make_wire_address(lid), make_timeout_rej(kPeerId, ca_guid));
    return harness.outcomes.back().vf;
  };
  EXPECT_EQ(get_recipient(Lid(5), Guid(0x501)), "red");
  EXPECT_EQ(get_recipient(kPeerLid, Guid(0x402)), "red");
  EXPECT_EQ(get_recipient(kPeerLid, kPeerGuid), "blue");
  EXPECT_EQ(get_recipient(Lid(5), kPeerGuid), "");
}

TEST_F(Cm, MraExtendsHandshakeTimeout) {
  harness.send(blue, kToPeer, kOutboundReq);
  const uint32_t wire_id = get_local_id(pop_sent_mad());
  Mad mra = make_cm_mad(kMra, kPeerId, wire_id);
  mra.view<CmMra>().service_timeout = 26 << 3;  // 275 s.
  inject_from_peer(mra);
  harness.advance_clock(280s);
  EXPECT_EQ(inject_from_peer(make_cm_mad(kRep, kPeerId, wire_id)), Reason::none);
  harness.advance_clock(ConnectionTracker::kMaxTimeout);
  EXPECT_EQ(get_entry_count(), 0);
}

TEST_F(Cm, EachEntryExpiresExactlyAtItsOwnDeadline) {
  std::vector<Time> deadlines;
  for (uint32_t id = 1; id <= 3; ++id) {
    harness.send(blue, kToPeer,
                 make_cm_req(id, make_alias_gid(kBlueGuid), kLocalLid, make_alias_gid(kPeerGuid)));
    deadlines.push_back(harness.get_router()
                            .get_connections()
                            .find_by_wire_id(CommId(get_local_id(pop_sent_mad())))
                            ->deadline);
    harness.advance_clock(100ms);
  }
  for (const Time deadline : deadlines) {
    const size_t previous_count = get_entry_count();
    harness.advance_clock(deadline - harness.now - 1us);
    EXPECT_EQ(get_entry_count(), previous_count);
    harness.advance_clock(1us);
    EXPECT_EQ(get_entry_count(), previous_count - 1);
  }
}

TEST_F(Cm, RejAfterMraShortensTheDeadline) {
  harness.send(blue, kToPeer, kOutboundReq);
  const uint32_t wire_id = get_local_id(pop_sent_mad());
  Mad mra = make_cm_mad(kMra, kPeerId, wire_id);
  mra.view<CmMra>().service_timeout = 26 << 3;  // 275 s.
  inject_from_peer(mra);
  harness.advance_clock(2min);  // The timer expires, and is set to the extended deadline.
  ASSERT_EQ(inject_from_peer(make_cm_mad(kRej, kPeerId, wire_id)), Reason::none);
  harness.advance_clock(ConnectionTracker::kMinTimeout);
  EXPECT_EQ(get_entry_count(), 0);
}

TEST_F(Cm, EstablishedConnectionExpiresOnlyAfterDreq) {
  connect();
  harness.advance_clock(10min);
  ASSERT_EQ(harness.send(blue, kToPeer, make_cm_mad(kDreq, kGuestId, kPeerId)), Reason::none);
  harness.advance_clock(2min);
  EXPECT_EQ(get_entry_count(), 0);
}

TEST_F(Cm, EntryExpiresWhenRepRetriesAreExhausted) {
  reply_to_peer();
  for (int retry = 0; retry < 2; ++retry)
    harness.send(blue, kToPeer, make_cm_mad(kRep, kGuestId, kPeerId));
  harness.advance_clock(ConnectionTracker::kMinTimeout + 2s);
  EXPECT_EQ(get_entry_count(), 0);
}

TEST_F(Cm, UnconfirmedConnectionAcceptsDreqFromEitherSide) {
  uint32_t wire_id = reply_to_peer();
  harness.advance_clock(10h);
  EXPECT_EQ(inject_from_peer(make_cm_mad(kDreq, kPeerId, wire_id)), Reason::none);
  EXPECT_EQ(get_remote_id(harness.pop_delivered_mads(blue).at(0).mad), kGuestId);
  harness.advance_clock(2min);
  EXPECT_EQ(get_entry_count(), 0);

  wire_id = reply_to_peer();
  harness.advance_clock(10h);
  harness.send(blue, kToPeer, make_cm_mad(kDreq, kGuestId, kPeerId));
  EXPECT_EQ(get_local_id(pop_sent_mad()), wire_id);
}

TEST_F(Cm, UnconfirmedConnectionExpiresAfterItsLifetime) {
  const uint32_t wire_id = reply_to_peer();
  harness.advance_clock(ConnectionTracker::kUnconfirmedLifetime + 2min);
  EXPECT_EQ(get_entry_count(), 0);
  EXPECT_EQ(inject_from_peer(make_cm_mad(kDreq, kPeerId, wire_id)), Reason::unknown_connection);
  EXPECT_EQ(get_attr_id(pop_sent_mad()), kDrep);
}

TEST_F(Cm, DetachRemovesEntriesAndSendsTeardownsToPeers) {
  const uint32_t wire_id = connect();
  inject_from_peer(make_cm_req(5, make_alias_gid(kPeerGuid), kPeerLid, make_alias_gid(kBlueGuid)));
  harness.advance_clock(1s);
  harness.get_router().detach(blue.vf, blue.attachment, harness.now);
  EXPECT_EQ(get_entry_count(), 0);
  std::map<uint16_t, Mad> teardowns;
  for (const RouterTestHarness::SentMad& teardown : harness.pop_sent_mads())
    teardowns[get_attr_id(teardown.mad)] = teardown.mad;
  EXPECT_EQ(get_local_id(teardowns.at(kDreq)), wire_id);
  EXPECT_EQ(+teardowns.at(kDreq).view<CmDreq>().remote_qp_and_reserved, 0x99 << 8);
  EXPECT_EQ(get_remote_id(teardowns.at(kRej)), 5);
}

TEST_F(Cm, MassTeardownDelaysNextSendByAtMostMaxDelay) {
  for (uint32_t id = 1; id <= 30; ++id) {
    harness.send(blue, kToPeer,
                 make_cm_req(id, make_alias_gid(kBlueGuid), kLocalLid, make_alias_gid(kPeerGuid)));
  }
  VfPolicy limited_policy = harness.get_vf("blue").policy;
  limited_policy.rate = 1;
  harness.configure({limited_policy});
  harness.get_router().detach(blue.vf, blue.attachment, harness.now);
  EXPECT_EQ(harness.pop_sent_mads().size(), 60);
  harness.send(blue, kToPeer, make_vendor_mad(UMAD_METHOD_SEND, 1));
  EXPECT_TRUE(harness.wire.empty());
  harness.advance_clock(RateLimiter::kMaxDelay);
  EXPECT_EQ(harness.wire.size(), 1);
}

// The digest is part of the stored format, so it must not change.
TEST(CmStorage, RequestDigestEqualsValueStoredByFirstRelease) {
  Mad request;
  std::iota(request.writable_bytes().begin() + sizeof(MadHeader), request.writable_bytes().end(),
            0);
  EXPECT_EQ(compute_request_digest(request), 0x545f'6f6b'f181'd91b);
}

TEST_F(Cm, RestoredConnectionAcceptsDreqFromEitherSide) {
  const uint32_t wire_id = connect();
  const std::vector policies{harness.get_vf("blue").policy, harness.get_vf("red").policy};
  for (const bool is_closed_by_peer : {true, false}) {
    harness.restart(policies);
    blue = attach_cm_listener(harness, "blue");
    harness.advance_clock(1s);
    EXPECT_EQ(is_closed_by_peer
                  ? inject_from_peer(make_cm_mad(kDreq, kPeerId, wire_id))
                  : harness.send(blue, kToPeer, make_cm_mad(kDreq, kGuestId, kPeerId)),
              Reason::none);
  }
  EXPECT_EQ(get_local_id(pop_sent_mad()), wire_id);
}

TEST_F(Cm, RestoredConnectionIsTerminatedIfGuestDoesNotReattach) {
  connect();
  harness.restart({harness.get_vf("blue").policy});
  EXPECT_EQ(get_entry_count(), 1);
  harness.advance_clock(ConnectionTracker::kMinTimeout);
  EXPECT_EQ(get_entry_count(), 0);
  EXPECT_EQ(get_attr_id(pop_sent_mad()), kDreq);
}

TEST_F(Cm, RemovingPkeyTerminatesItsConnections) {
  connect();
  harness.configure({make_vf_policy("blue", kBlueGuid, {kDefault})});
  EXPECT_EQ(get_entry_count(), 0);
  EXPECT_EQ(get_attr_id(pop_sent_mad()), kDreq);
}

TEST_F(Cm, SuspensionTerminatesConnectionsAndRefusesNewRequests) {
  connect();
  VfPolicy suspended = harness.get_vf("blue").policy;
  suspended.suspended = true;
  harness.configure({suspended});
  EXPECT_EQ(get_entry_count(), 0);
  EXPECT_EQ(get_attr_id(pop_sent_mad()), kDreq);
  EXPECT_EQ(inject_from_peer(kInboundReq), Reason::vf_not_active);
  EXPECT_EQ(harness.send(blue, kToPeer, kOutboundReq), Reason::vf_not_active);
}

TEST_F(Cm, LapIsValidatedAndEnablesAlternatePath) {
  const uint32_t wire_id = connect();
  Mad lap = make_cm_mad(UMAD_CM_ATTR_LAP, kGuestId, kPeerId);
  lap.view<CmLap>().alternate = {kLocalLid, Lid(8), make_alias_gid(kRedGuid),
                                 make_alias_gid(Guid(0x402))};
  EXPECT_EQ(harness.send(blue, kToPeer, lap), Reason::foreign_gid);
  lap.view<CmLap>().alternate.local_gid = make_alias_gid(kBlueGuid);
  harness.send(blue, kToPeer, lap);
  EXPECT_EQ(get_local_id(pop_sent_mad()), wire_id);
  EXPECT_EQ(inject_from_peer(make_cm_mad(UMAD_CM_ATTR_APR, kPeerId, wire_id)), Reason::none);
  EXPECT_EQ(
      harness.inject_from_wire(make_wire_address(Lid(8)), make_cm_mad(kDreq, kPeerId, wire_id)),
      Reason::none);
}

TEST_F(Cm, SidrWithoutGrhIsRoutedByPartition) {
  EXPECT_EQ(inject_from_peer(make_cm_sidr_req(kPeerId)), Reason::ambiguous);
  EXPECT_EQ(harness.inject_with_pkey(kRed, make_cm_sidr_req(kPeerId, kRed)), Reason::none);
  const Mad rep = make_cm_mad(UMAD_CM_ATTR_SIDR_REP, kPeerId, 0);
  EXPECT_EQ(harness.send(blue, kToPeer, rep), Reason::unknown_connection);
  EXPECT_EQ(harness.send(red, kToPeer, rep), Reason::none);
  EXPECT_EQ(get_local_id(pop_sent_mad()), kPeerId);

  EXPECT_EQ(harness.send(blue, make_lid_address(kLocalLid), make_cm_sidr_req(kGuestId)),
            Reason::none);
  harness.send(red, make_lid_address(kLocalLid),
               make_cm_mad(UMAD_CM_ATTR_SIDR_REP,
                           get_local_id(harness.pop_delivered_mads(red).back().mad), 0));
  EXPECT_EQ(get_local_id(harness.pop_delivered_mads(blue).at(0).mad), kGuestId);
  harness.advance_clock(2min);
  EXPECT_EQ(get_entry_count(), 0);
}

TEST_F(Cm, ConnectionQuotaRejectsRequestsOfThatVfOnly) {
  VfPolicy limited_policy = harness.get_vf("blue").policy;
  limited_policy.max_connections = 1;
  harness.configure({limited_policy, harness.get_vf("red").policy});
  const uint32_t wire_id = connect();
  const Mad second_req =
      make_cm_req(5, make_alias_gid(kPeerGuid), kPeerLid, make_alias_gid(kBlueGuid));
  EXPECT_EQ(inject_from_peer(second_req), Reason::too_many_connections);
  EXPECT_EQ(+pop_sent_mad().view<CmRej>().reason, CmRej::kNoResources);
  EXPECT_EQ(inject_from_peer(
                make_cm_req(5, make_alias_gid(kPeerGuid), kPeerLid, make_alias_gid(kRedGuid))),
            Reason::none);
  inject_from_peer(make_cm_mad(kRej, kPeerId, wire_id));
  EXPECT_EQ(inject_from_peer(second_req), Reason::none);  // The closed entry is evicted.
}

TEST(CmOwnership, UnownedCmAllowsOnlyLoopbackConnections) {
  RouterTestHarness harness(
      {make_vf_policy("blue", kBlueGuid, {kBlue}), make_vf_policy("red", kRedGuid, {kBlue})});
  EXPECT_EQ(harness.get_router().get_cm_ownership(), CmOwnership::off);
  harness.host_agents = {AgentKey::from_mad(kOutboundReq)};
  const RouterTestHarness::Guest blue = attach_cm_listener(harness, "blue"),
                                 red = attach_cm_listener(harness, "red");
  EXPECT_EQ(harness.get_router().get_cm_ownership(), CmOwnership::taken);
  EXPECT_EQ(harness.send(blue, kToPeer, kOutboundReq), Reason::cm_not_owned);
  harness.pop_delivered_mads(blue);

  harness.send(
      blue, make_lid_address(kLocalLid),
      make_cm_req(kGuestId, make_alias_gid(kBlueGuid), kLocalLid, make_alias_gid(kRedGuid)));
  harness.send(
      red, make_lid_address(kLocalLid),
      make_cm_mad(kRep, kGuestId, get_local_id(harness.pop_delivered_mads(red).at(0).mad)));
  const Mad rep = harness.pop_delivered_mads(blue).at(0).mad;
  EXPECT_EQ(get_remote_id(rep), kGuestId);
  harness.send(blue, make_lid_address(kLocalLid), make_cm_mad(kRtu, kGuestId, get_local_id(rep)));
  EXPECT_EQ(get_attr_id(harness.pop_delivered_mads(red).at(0).mad), kRtu);
  harness.get_router().detach(blue.vf, blue.attachment, harness.now);
  EXPECT_EQ(get_attr_id(harness.pop_delivered_mads(red).at(0).mad), kDreq);
  EXPECT_TRUE(harness.wire.empty());

  harness.host_agents.clear();
  attach_cm_listener(harness, "blue");
  EXPECT_EQ(harness.get_router().get_cm_ownership(), CmOwnership::owned);
}

}  // namespace
}  // namespace madtun
