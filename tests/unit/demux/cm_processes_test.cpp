// The service claims, connections and addresses of guest processes that run their own CM.
#include <gtest/gtest.h>

#include "demux/cm/connection_tracker.hpp"
#include "tests/unit/demux/cm_test_support.hpp"

namespace madtun {
namespace {

const Gid kRemote = parse_address("192.0.2.2"), kWeb = parse_address("192.0.2.10"),
          kWeb6 = parse_address("fd00::10"), kDb = parse_address("192.0.2.11"),
          kOtherVlanGid = parse_address("192.0.2.12");
constexpr uint64_t kHttp = make_service_id(PortSpace::tcp, 80);
constexpr ServiceClaim kAnyHttp{kHttp, {}, ServiceClaim::kIpv4 | ServiceClaim::kIpv6};

Mad add_http_header(const Mad& request, const RdmaCmHeader& header) {
  return add_rdma_cm_header(request, kHttp, header);
}

Mad make_ip_req(uint32_t id, const Gid& from, const Gid& to) {
  return add_http_header(make_cm_req(id, from, {}, to, Pkey(0xffff)),
                         RdmaCmHeader::make(from, 50000, to));
}

struct CmProcesses : testing::Test {
  static std::vector<VfPolicy> make_policies() {
    std::vector vf_policies{make_roce_policy("web", "192.0.2.10"),
                            make_roce_policy("db", "192.0.2.11"),
                            make_roce_policy("far", "192.0.2.12", {Vlan(200)})};
    vf_policies[0].gids.push_back(kWeb6);
    for (VfPolicy& vf_policy : vf_policies) vf_policy.rdma_cm = true;
    return vf_policies;
  }
  static Port make_port() {
    Port port = make_roce_port({{kDb}, {kWeb}, {kOtherVlanGid, Vlan(200)}, {}, {kWeb6}});
    port.node_guid = kPortGuid;
    return port;
  }
  CmProcesses() {
    harness.port_policy.own_cm = true;
    harness.configure(make_policies());
  }

  RouterTestHarness::Guest attach_process(uint64_t id, const std::string& vf = "web") {
    const RouterTestHarness::Guest guest = harness.attach(vf);
    harness.get_router().attach_cm(guest.vf, guest.attachment, CmProcessId(id));
    return guest;
  }
  void detach_process(RouterTestHarness::Guest guest) {
    harness.get_router().detach(guest.vf, guest.attachment, harness.now);
  }
  ClaimResult claim_service(RouterTestHarness::Guest guest,
                            const ServiceClaim& service = kAnyHttp) {
    return harness.get_router().claim_service(guest.vf, guest.attachment, service, harness.now);
  }
  Reason send_to_remote(RouterTestHarness::Guest guest, const Mad& mad) {
    return harness.send(guest, make_gid_address({}, kRemote), mad);
  }
  Reason inject_from_remote(const Mad& mad) {
    return harness.inject_from_wire(make_roce_address(kRemote, 1), mad);
  }
  Mad pop_sent_mad() { return harness.pop_sent_mads().at(0).mad; }
  Mad pop_received_mad(RouterTestHarness::Guest guest) {
    return harness.pop_delivered_mads(guest).at(0).mad;
  }
  size_t get_entry_count() { return harness.get_router().get_connections().size(); }

  // Establishes a connection with guest ID 1, and returns its wire ID.
  uint32_t connect(RouterTestHarness::Guest guest, uint32_t peer_id) {
    send_to_remote(guest, make_ip_req(1, kWeb, kRemote));
    const uint32_t wire_id = get_local_id(pop_sent_mad());
    inject_from_remote(make_cm_mad(UMAD_CM_ATTR_REP, peer_id, wire_id));
    EXPECT_EQ(get_local_id(pop_received_mad(guest)), peer_id);
    EXPECT_EQ(send_to_remote(guest, make_cm_mad(UMAD_CM_ATTR_RTU, 1, peer_id)), Reason::none);
    harness.pop_sent_mads();
    return wire_id;
  }

  RouterTestHarness harness{make_policies(), make_port()};
  RouterTestHarness::Guest first = attach_process(1), second = attach_process(2);
};

TEST_F(CmProcesses, PhysicalGidIndexesAreExposedOnlyWithRdmaCm) {
  EXPECT_EQ(harness.get_vf("web").view.physical,
            (PhysicalPort{kPortGuid, 1, {PhysicalGidIndex(1), PhysicalGidIndex(4)}}));
  harness.configure({make_roce_policy("web", "192.0.2.10")});
  EXPECT_FALSE(harness.get_vf("web").view.physical);
}

TEST_F(CmProcesses, IdsArePerProcessAndDetachTerminatesOnlyItsConnections) {
  const uint32_t first_wire_id = connect(first, 7), second_wire_id = connect(second, 8);
  EXPECT_EQ(send_to_remote(second, make_cm_mad(UMAD_CM_ATTR_DREQ, 1, 7)),
            Reason::unknown_connection);
  detach_process(first);
  const Mad dreq = pop_sent_mad();
  EXPECT_EQ(get_attr_id(dreq), UMAD_CM_ATTR_DREQ);
  EXPECT_EQ(get_local_id(dreq), first_wire_id);
  EXPECT_EQ(get_entry_count(), 1);
  harness.pop_delivered_mads(second);
  EXPECT_EQ(inject_from_remote(make_cm_mad(UMAD_CM_ATTR_DREQ, 8, second_wire_id)), Reason::none);
  EXPECT_EQ(get_remote_id(pop_received_mad(second)), 1);
}

TEST_F(CmProcesses, DreqOfDeadProcessIsRetransmittedUntilItsDrep) {
  const uint32_t wire_id = connect(first, 7);
  detach_process(first);
  const Mad dreq = pop_sent_mad();
  const Mad drep = make_cm_mad(UMAD_CM_ATTR_DREP, 7, wire_id);
  EXPECT_EQ(inject_from_remote(make_cm_mad(UMAD_CM_ATTR_DREP, 8, wire_id)),
            Reason::unknown_connection);
  EXPECT_EQ(harness.inject_from_wire(make_roce_address(parse_address("192.0.2.3"), 1), drep),
            Reason::unknown_connection);
  harness.advance_clock(TeardownSender::kRetryInterval);
  EXPECT_TRUE(std::ranges::equal(pop_sent_mad().bytes(), dreq.bytes()));
  EXPECT_EQ(inject_from_remote(drep), Reason::none);
  harness.advance_clock(TeardownSender::kRetryInterval);
  EXPECT_TRUE(harness.pop_sent_mads().empty());
}

TEST_F(CmProcesses, TeardownsOfRemovedVfEndAfterMaxRetriesAndReleaseMemory) {
  connect(first, 7);
  send_to_remote(second, make_ip_req(1, kWeb, kRemote));
  inject_from_remote(make_cm_mad(UMAD_CM_ATTR_REP, 8, get_local_id(pop_sent_mad())));
  harness.configure({});
  for (int count = 0; count < 2 * TeardownSender::kMaxRetries; ++count)
    harness.advance_clock(TeardownSender::kRetryInterval);
  std::map<uint16_t, int> counts;
  for (const auto& sent : harness.pop_sent_mads()) ++counts[get_attr_id(sent.mad)];
  EXPECT_EQ(counts, (std::map<uint16_t, int>{{UMAD_CM_ATTR_REJ, 16}, {UMAD_CM_ATTR_DREQ, 16}}));
  EXPECT_EQ(harness.get_router().get_memory_budget().used_bytes, 0U);
}

TEST_F(CmProcesses, DreqOfProcessThatExitsBeforeDrepIsRetransmitted) {
  const uint32_t wire_id = connect(first, 7);
  send_to_remote(first, make_cm_mad(UMAD_CM_ATTR_DREQ, 1, 7));
  detach_process(first);
  EXPECT_EQ(harness.pop_sent_mads().size(), 1U);
  harness.advance_clock(TeardownSender::kRetryInterval);
  EXPECT_EQ(get_attr_id(pop_sent_mad()), UMAD_CM_ATTR_DREQ);
  EXPECT_EQ(inject_from_remote(make_cm_mad(UMAD_CM_ATTR_DREQ, 7, wire_id)), Reason::none);
  EXPECT_EQ(get_attr_id(pop_sent_mad()), UMAD_CM_ATTR_DREP);
  harness.advance_clock(TeardownSender::kRetryInterval);
  EXPECT_TRUE(harness.pop_sent_mads().empty());
  EXPECT_EQ(inject_from_remote(make_cm_mad(UMAD_CM_ATTR_DREP, 7, wire_id)), Reason::none);
}

TEST_F(CmProcesses, AdapterRemovalEndsConnectionsAndLinkDownDoesNot) {
  connect(first, 7);
  Port port = make_port();
  port.state = LinkState::down;
  harness.set_port(port);
  EXPECT_EQ(get_entry_count(), 1U);
  EXPECT_FALSE(harness.get_vf("web").view.is_removed);
  port.is_removed = true;
  harness.set_port(port);
  EXPECT_EQ(get_entry_count(), 0U);
  EXPECT_TRUE(harness.get_vf("web").view.is_removed);
  EXPECT_TRUE(harness.pop_delivered_mads(first).empty());

  harness.set_port(make_port());
  harness.advance_clock(TeardownSender::kRetryInterval);
  EXPECT_EQ(get_attr_id(pop_sent_mad()), UMAD_CM_ATTR_DREQ);
}

TEST_F(CmProcesses, NewDeviceIndexEndsConnections) {
  Port port = make_port();
  port.device_index = 1;
  harness.set_port(port);
  connect(first, 7);
  harness.set_port(port);
  EXPECT_EQ(get_entry_count(), 1U);
  port.device_index = 2;
  harness.set_port(port);
  EXPECT_EQ(get_entry_count(), 0U);
}

TEST_F(CmProcesses, ServiceIdHasOneOwnerPerAddress) {
  EXPECT_EQ(claim_service(first, ServiceClaim::for_address(kHttp, kWeb)), ClaimResult::accepted);
  EXPECT_EQ(claim_service(second, ServiceClaim::for_address(kHttp, kWeb)), ClaimResult::in_use);
  EXPECT_EQ(claim_service(second), ClaimResult::in_use);
  EXPECT_EQ(claim_service(second, {kHttp, {}, ServiceClaim::kIpv6}), ClaimResult::accepted);
  EXPECT_EQ(claim_service(attach_process(1, "db")), ClaimResult::accepted);

  inject_from_remote(make_ip_req(5, kRemote, kWeb));
  harness.inject_from_wire(make_roce_address(parse_address("fd00::2"), 4),
                           make_ip_req(6, parse_address("fd00::2"), kWeb6));
  EXPECT_EQ(get_local_id(pop_received_mad(first)), 5);
  EXPECT_EQ(get_local_id(pop_received_mad(second)), 6);
  EXPECT_EQ(send_to_remote(second, make_cm_mad(UMAD_CM_ATTR_REP, 1, 5)),
            Reason::unknown_connection);

  harness.get_router().release_service(second.vf, second.attachment,
                                       ServiceClaim::for_address(kHttp, kWeb));
  EXPECT_EQ(claim_service(second, ServiceClaim::for_address(kHttp, kWeb)), ClaimResult::in_use);
  detach_process(first);
  EXPECT_EQ(claim_service(second, ServiceClaim::for_address(kHttp, kWeb)), ClaimResult::accepted);
}

TEST_F(CmProcesses, UnclaimedRequestIsDeliveredToRawListenerOrRejected) {
  EXPECT_EQ(inject_from_remote(make_ip_req(5, kRemote, kWeb)), Reason::no_listener);
  EXPECT_EQ(+pop_sent_mad().view<CmRej>().reason, CmRej::kNoSuchService);
  const RouterTestHarness::Guest raw_listener = attach_cm_listener(harness, "web");
  inject_from_remote(make_ip_req(6, kRemote, kWeb));
  EXPECT_EQ(get_local_id(pop_received_mad(raw_listener)), 6);
  claim_service(first);
  inject_from_remote(make_ip_req(7, kRemote, kWeb));
  EXPECT_EQ(get_local_id(pop_received_mad(first)), 7);
  detach_process(raw_listener);
  EXPECT_EQ(get_remote_id(pop_sent_mad()), 6);
  EXPECT_EQ(get_entry_count(), 1);
}

TEST_F(CmProcesses, RetransmissionIsDeliveredToOriginalServerAfterRelease) {
  claim_service(first);
  inject_from_remote(make_ip_req(5, kRemote, kWeb));
  harness.get_router().release_service(first.vf, first.attachment, kAnyHttp);
  claim_service(second);
  EXPECT_EQ(inject_from_remote(make_ip_req(5, kRemote, kWeb)), Reason::none);
  EXPECT_EQ(harness.pop_delivered_mads(first).size(), 2);
  EXPECT_TRUE(harness.pop_delivered_mads(second).empty());
}

TEST_F(CmProcesses, RefusedClaimIsTraced) {
  EXPECT_EQ(claim_service(first, ServiceClaim::for_address(kHttp, kDb)),
            ClaimResult::foreign_address);
  EXPECT_EQ(harness.outcomes.back().reason, Reason::foreign_address);
  EXPECT_EQ(claim_service(harness.attach("web")), ClaimResult::not_allowed);
  const size_t used_bytes = harness.get_vf("web").memory->get_used_bytes();
  for (uint64_t id = 0; id < ServiceRegistry::kMaxClaims; ++id) {
    ASSERT_EQ(claim_service(first, ServiceClaim::for_address(id, kWeb)), ClaimResult::accepted);
  }
  EXPECT_EQ(claim_service(second), ClaimResult::no_capacity);
  EXPECT_EQ(harness.outcomes.back().reason, Reason::too_many_listeners);
  detach_process(first);
  EXPECT_EQ(harness.get_vf("web").memory->get_used_bytes(), used_bytes);
}

TEST_F(CmProcesses, RdmaCmHeaderThatDiffersFromGrhIsRefused) {
  claim_service(first);
  const auto check_req_and_sidr_req = [&](const Gid& from, const Gid& to, auto route_mad) {
    for (const Mad& request : {make_ip_req(1, from, to), make_cm_sidr_req(1, Pkey(0xffff))}) {
      for (const RdmaCmHeader& header :
           {RdmaCmHeader::make(kDb, 1, to), RdmaCmHeader::make(from, 1, kDb),
            RdmaCmHeader::make(kWeb6, 1, kWeb6)}) {
        EXPECT_EQ(route_mad(add_http_header(request, header)), Reason::foreign_address);
      }
      EXPECT_EQ(route_mad(add_http_header(request, RdmaCmHeader::make(from, 1, to))), Reason::none);
    }
  };
  const RouterTestHarness::Guest raw_listener = attach_cm_listener(harness, "web");
  check_req_and_sidr_req(kWeb, kRemote, [&](const Mad& mad) { return send_to_remote(first, mad); });
  check_req_and_sidr_req(kWeb, kRemote,
                         [&](const Mad& mad) { return send_to_remote(raw_listener, mad); });
  check_req_and_sidr_req(kRemote, kWeb, [&](const Mad& mad) { return inject_from_remote(mad); });
}

TEST_F(CmProcesses, PrivateDataOfNonRdmaCmServiceIsNotChecked) {
  Mad request = add_http_header(make_ip_req(1, kWeb, kRemote), RdmaCmHeader::make(kDb, 1, kDb));
  request.view<CmReq>().service_id = 0x1000'0000'0106'0050;
  EXPECT_EQ(send_to_remote(first, request), Reason::none);
}

TEST_F(CmProcesses, RequestToAnotherVlanIsRejectedImmediately) {
  claim_service(attach_process(1, "far"));
  harness.send(first, make_gid_address({}, kOtherVlanGid), make_ip_req(1, kWeb, kOtherVlanGid));
  EXPECT_EQ(
      std::ranges::count(harness.outcomes, Reason::wrong_vlan, &RouterTestHarness::Outcome::reason),
      1);
  const Mad rej = pop_received_mad(first);
  EXPECT_EQ(get_attr_id(rej), UMAD_CM_ATTR_REJ);
  EXPECT_EQ(get_remote_id(rej), 1);
  harness.send(first, make_gid_address({}, kOtherVlanGid), make_cm_sidr_req(2, Pkey(0xffff)));
  EXPECT_EQ(pop_received_mad(first).view<CmSidrRep>().status, CmSidrRep::kNoSuchService);
}

TEST_F(CmProcesses, SendFailureOfReqDeliversRejToProcess) {
  send_to_remote(first, make_ip_req(1, kWeb, kRemote));
  const RouterTestHarness::SentMad request = harness.pop_sent_mads().at(0);
  WirePacket unsent{request.address, false, static_cast<uint32_t>(first.vf), request.mad};
  harness.get_router().route_from_wire(unsent, harness.now);
  const Mad rej = pop_received_mad(first);
  EXPECT_EQ(get_attr_id(rej), UMAD_CM_ATTR_REJ);
  EXPECT_EQ(get_remote_id(rej), 1);
  EXPECT_EQ(get_entry_count(), 0);
}

TEST_F(CmProcesses, RestartRetainsConnectionsOfReattachedProcessesOnly) {
  const uint32_t first_wire_id = connect(first, 7), second_wire_id = connect(second, 8);
  harness.restart(make_policies());
  second = attach_process(2);
  attach_cm_listener(harness, "web");
  harness.advance_clock(ConnectionTracker::kMinTimeout);
  EXPECT_EQ(get_local_id(pop_sent_mad()), first_wire_id);
  EXPECT_EQ(send_to_remote(second, make_cm_mad(UMAD_CM_ATTR_DREQ, 1, 8)), Reason::none);
  EXPECT_EQ(get_local_id(pop_sent_mad()), second_wire_id);
}

TEST_F(CmProcesses, ReattachBeforeDetachTransfersConnections) {
  connect(first, 7);
  claim_service(first);
  const RouterTestHarness::Guest reattached = attach_process(1);
  EXPECT_EQ(claim_service(reattached), ClaimResult::accepted);
  detach_process(first);
  EXPECT_EQ(send_to_remote(reattached, make_cm_mad(UMAD_CM_ATTR_DREQ, 1, 7)), Reason::none);
}

TEST_F(CmProcesses, DisablingRdmaCmSendsDreqToBothSides) {
  connect(first, 7);
  claim_service(second);
  std::vector new_policies = make_policies();
  new_policies[0].rdma_cm = false;
  harness.configure(new_policies);
  EXPECT_EQ(get_remote_id(pop_sent_mad()), 7);
  const Mad dreq = pop_received_mad(first);
  EXPECT_EQ(std::pair(get_local_id(dreq), get_remote_id(dreq)), std::pair(7U, 1U));
  EXPECT_EQ(+dreq.view<CmDreq>().remote_qp_and_reserved, 0x77 << 8);
  EXPECT_EQ(send_to_remote(first, make_ip_req(2, kWeb, kRemote)), Reason::rdma_cm_off);
  EXPECT_EQ(inject_from_remote(make_ip_req(5, kRemote, kWeb)), Reason::no_listener);
  harness.configure(make_policies());
  EXPECT_EQ(inject_from_remote(make_ip_req(5, kRemote, kWeb)), Reason::none);
}

}  // namespace
}  // namespace madtun
