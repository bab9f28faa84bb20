// RDMA-CM on InfiniBand, for VFs with an alias and VFs that share the port's GUID.
#include <gtest/gtest.h>

#include "tests/unit/demux/cm_test_support.hpp"

namespace madtun {
namespace {

struct CmAddresses : testing::Test {
  using Guest = RouterTestHarness::Guest;
  static constexpr uint64_t kService = make_service_id(PortSpace::tcp, 7174);
  static constexpr ServiceClaim kAnyAddress{
      kService, {}, ServiceClaim::kIpv4 | ServiceClaim::kIpv6};
  static constexpr Gid kPortGid = make_alias_gid(kPortGuid), kPeerGid = make_alias_gid(kPeerGuid),
                       kAliasGid = make_alias_gid(kBlueGuid);
  static constexpr Gid kWebIp = make_ipv4_gid(0xc000'0201), kDbIp = make_ipv4_gid(0xc000'0202),
                       kAliasIp = make_ipv4_gid(0xc000'0203), kPeerIp = make_ipv4_gid(0xc000'0264);

  CmAddresses() {
    harness.port_policy.own_cm = true;
    harness.configure(policies);
    attach_servers();
  }

  Guest attach_server(const std::string& vf) {
    const Guest guest = harness.attach(vf);
    harness.get_router().attach_cm(guest.vf, guest.attachment, CmProcessId(1));
    EXPECT_EQ(claim_service(guest, kAnyAddress), ClaimResult::accepted);
    return guest;
  }
  void attach_servers() {
    web = attach_server("web"), db = attach_server("db");
    red = attach_server("red"), alias = attach_server("alias");
  }
  ClaimResult claim_service(Guest guest, const ServiceClaim& claim) {
    return harness.get_router().claim_service(guest.vf, guest.attachment, claim, harness.now);
  }
  static Mad add_header(const Mad& request, const Gid& source, const Gid& destination) {
    return add_rdma_cm_header(request, kService, RdmaCmHeader::make(source, 50000, destination));
  }
  Mad make_peer_req(const Gid& address, const Gid& dgid = kPortGid, Pkey pkey = kBlue) {
    return add_header(make_cm_req(++last_id, kPeerGid, kPeerLid, dgid, pkey), kPeerIp, address);
  }
  Mad make_guest_req(const Gid& source, const Gid& destination = kPeerIp,
                     const Gid& dgid = kPeerGid, Pkey pkey = kBlue) {
    return add_header(make_cm_req(++last_id, kPortGid, kLocalLid, dgid, pkey), source, destination);
  }
  // Returns the reason of the first failure, since the last verdict may be that of a REJ.
  Reason send_locally(Guest guest, const Mad& mad) {
    harness.outcomes.clear();
    harness.send(guest, make_lid_address(kLocalLid), mad);
    for (const RouterTestHarness::Outcome& outcome : harness.outcomes) {
      if (outcome.reason != Reason::none) return outcome.reason;
    }
    return Reason::none;
  }
  Mad pop_sent_mad() { return harness.pop_sent_mads().at(0).mad; }
  Mad pop_received_mad(Guest guest) { return harness.pop_delivered_mads(guest).at(0).mad; }
  size_t count_received_mads(Guest guest) { return harness.pop_delivered_mads(guest).size(); }
  // Connects `web` to the peer, and returns the wire ID.
  uint32_t connect_web(const Gid& source) {
    harness.send(web, kToPeer, make_guest_req(source));
    const uint32_t wire_id = get_local_id(pop_sent_mad());
    harness.inject_with_pkey(kBlue, make_cm_mad(UMAD_CM_ATTR_REP, last_id, wire_id));
    EXPECT_EQ(harness.send(web, kToPeer, make_cm_mad(UMAD_CM_ATTR_RTU, last_id, last_id)),
              Reason::none);
    harness.pop_sent_mads();
    harness.pop_delivered_mads(web);
    return wire_id;
  }

  // Sends the kernel's path query, which the SA answers with `sa_dlid`. Returns the DLID of the
  // response, or zero if it has no path.
  Lid query_path(Guest guest, const Gid& dgid, Lid sa_dlid) {
    const PathRecord path{.service_id = kService,
                          .dgid = dgid,
                          .sgid = harness.get_router().get_vfs().find(guest.vf)->get_gid(),
                          .reversible_numpath = 0x81,
                          .pkey = kBlue};
    constexpr uint64_t kKernelComponents = 0x780f;
    Mad query = make_sa_request(UMAD_METHOD_GET, kKernelComponents, path);
    query.header().tid = Tid(++last_id);
    harness.advance_clock(1ms);
    harness.pop_sent_mads();
    harness.pop_delivered_mads(guest);
    harness.send(guest, make_lid_address(kSmLid), query);
    for (RouterTestHarness::SentMad& request : harness.pop_sent_mads()) {
      ++sa_query_count;
      request.mad.view<SaMad<PathRecord>>().record.slid = kLocalLid;
      request.mad.view<SaMad<PathRecord>>().record.dlid = sa_dlid;
      harness.respond_to(request);
    }
    const Mad response = pop_received_mad(guest);
    return response.header().status == 0 ? response.view<SaMad<PathRecord>>().record.dlid : Lid();
  }

  std::vector<VfPolicy> policies{make_address_policy("web", {}, kBlue, kWebIp),
                                 make_address_policy("db", {}, kBlue, kDbIp),
                                 make_address_policy("red", {}, kRed, kWebIp),
                                 make_address_policy("alias", kBlueGuid, kBlue, kAliasIp)};
  RouterTestHarness harness{policies};
  Guest web{}, db{}, red{}, alias{};
  uint32_t last_id = 0;
  size_t sa_query_count = 0;
};

TEST_F(CmAddresses, RequestGoesToTheVfWithItsAddressInItsPartition) {
  const std::tuple<Pkey, Gid, Gid, Guest> cases[] = {{kBlue, kWebIp, kPortGid, web},
                                                     {kBlue, kDbIp, kPortGid, db},
                                                     {kRed, kWebIp, kPortGid, red},
                                                     {kBlue, kAliasIp, kAliasGid, alias}};
  for (const auto& [pkey, address, dgid, server] : cases) {
    const Mad sidr_req = add_header(make_cm_sidr_req(++last_id, pkey), kPeerIp, address);
    for (const Guid grh_guid : {Guid(), dgid.guid}) {
      EXPECT_EQ(harness.inject_with_pkey(pkey, make_peer_req(address, dgid, pkey), grh_guid),
                Reason::none);
      EXPECT_EQ(harness.inject_with_pkey(pkey, sidr_req, grh_guid), Reason::none);
    }
    EXPECT_EQ(count_received_mads(server), 4);
  }
}

TEST_F(CmAddresses, InconsistentRequestIsRejectedAtOnce) {
  policies[0].pkeys = {kBlue, kRed};
  harness.configure(policies);
  const std::tuple<Pkey, Mad, Reason> cases[] = {
      {kBlue, make_peer_req(kPeerIp), Reason::no_such_address},
      {kRed, make_peer_req(kDbIp, kPortGid, kRed), Reason::no_such_address},
      {kRed, make_peer_req(kDbIp, kPortGid, kBlue), Reason::no_such_address},
      {kBlue, make_peer_req(kWebIp, kPortGid, kRed), Reason::foreign_address},
      {kBlue, make_peer_req(kPeerIp, kAliasGid), Reason::foreign_address},
      {kBlue, make_peer_req(kWebIp, kAliasGid), Reason::foreign_gid},
      {kBlue, make_peer_req(kAliasIp, kPortGid), Reason::foreign_gid},
      {kBlue, make_cm_req(99, kPeerGid, kPeerLid, kPortGid), Reason::no_such_gid}};
  for (const auto& [pkey, request, reason] : cases) {
    for (const Guid grh_guid : {Guid(), kPortGuid}) {
      EXPECT_EQ(harness.inject_with_pkey(pkey, request, grh_guid), reason);
      EXPECT_EQ(get_attr_id(pop_sent_mad()), UMAD_CM_ATTR_REJ);
    }
  }
  const Mad sidr_req = add_header(make_cm_sidr_req(1, kRed), kPeerIp, kDbIp);
  EXPECT_EQ(harness.inject_with_pkey(kRed, sidr_req), Reason::no_such_address);
  EXPECT_EQ(pop_sent_mad().view<CmSidrRep>().status, CmSidrRep::kNoSuchService);
  EXPECT_EQ(harness.get_router().get_connections().size(), 0);
}

TEST_F(CmAddresses, SourceMustBeTheVfsAddressInTheRequestsPartition) {
  policies[0].pkeys = {kBlue, kRed};
  policies.push_back(make_vf_policy("raw", kRedGuid, {kBlue}));
  harness.configure(policies);
  EXPECT_EQ(harness.send(web, kToPeer, make_guest_req(kDbIp)), Reason::foreign_address);
  EXPECT_EQ(get_attr_id(pop_received_mad(web)), UMAD_CM_ATTR_REJ);
  EXPECT_EQ(harness.send(web, kToPeer, make_guest_req(kWebIp, kPeerIp, kPeerGid, kRed)),
            Reason::foreign_address);
  EXPECT_EQ(harness.send(db, kToPeer, make_guest_req(kDbIp, kPeerIp, kPeerGid, kRed)),
            Reason::foreign_partition);
  EXPECT_EQ(harness.send(web, kToPeer, add_header(make_cm_sidr_req(99), kDbIp, kPeerIp)),
            Reason::foreign_address);
  const Mad raw_req = make_cm_req(1, make_alias_gid(kRedGuid), kLocalLid, kPeerGid);
  EXPECT_EQ(harness.send(harness.attach("raw"), kToPeer, add_header(raw_req, kPeerIp, kPeerIp)),
            Reason::foreign_address);
  EXPECT_TRUE(harness.wire.empty());
  EXPECT_EQ(harness.send(harness.attach("web"), kToPeer, make_guest_req(kWebIp)), Reason::none);
}

TEST_F(CmAddresses, RequestWithoutAddressesNeedsAnAlias) {
  const auto set_service = [](const Mad& request) {
    return add_rdma_cm_header(request, kService, {});
  };
  harness.listen(harness.attach("web"), make_cm_sidr_req(1));
  EXPECT_EQ(harness.send(web, kToPeer, set_service(make_cm_req(1, kPortGid, kLocalLid, kPeerGid))),
            Reason::needs_alias);
  EXPECT_EQ(harness.send(web, kToPeer, make_cm_sidr_req(2)), Reason::needs_alias);
  EXPECT_EQ(
      harness.send(alias, kToPeer, set_service(make_cm_req(1, kAliasGid, kLocalLid, kPeerGid))),
      Reason::none);
  harness.get_router().release_service(alias.vf, alias.attachment, kAnyAddress);
  EXPECT_EQ(claim_service(alias, ServiceClaim::for_address(kService, kAliasGid)),
            ClaimResult::accepted);
  harness.inject_with_pkey(kBlue, set_service(make_cm_req(1, kPeerGid, kPeerLid, kAliasGid)));
  harness.inject_with_pkey(kBlue, set_service(make_cm_sidr_req(2)));
  EXPECT_EQ(count_received_mads(alias), 2);
  EXPECT_EQ(harness.inject_with_pkey(kBlue, make_cm_sidr_req(3)), Reason::no_listener);
}

TEST_F(CmAddresses, ProcessBindsOnlyToItsVfsAddresses) {
  const Gid second_ip = parse_address("fd00::1");
  policies[0].addresses.push_back(second_ip);
  harness.configure(policies);
  harness.get_router().release_service(web.vf, web.attachment, kAnyAddress);
  for (const Gid& address : {kDbIp, kPortGid, kAliasGid}) {
    EXPECT_EQ(claim_service(web, ServiceClaim::for_address(kService, address)),
              ClaimResult::foreign_address);
  }
  EXPECT_EQ(claim_service(web, ServiceClaim::for_address(kService, second_ip)),
            ClaimResult::accepted);
  EXPECT_EQ(harness.inject_with_pkey(kBlue, make_peer_req(kWebIp)), Reason::no_listener);
  const Mad request = add_header(make_peer_req(kWebIp), parse_address("fd00::2"), second_ip);
  EXPECT_EQ(harness.inject_with_pkey(kBlue, request), Reason::none);
}

TEST_F(CmAddresses, EachSharedVfHasItsOwnCaGuidAcrossRestarts) {
  const auto get_sent_guid = [&](Guest guest, const Gid& source) {
    harness.send(guest, kToPeer, make_guest_req(source));
    return pop_sent_mad().view<CmReq>().ca_guid;
  };
  const Guid web_guid = get_sent_guid(web, kWebIp);
  EXPECT_EQ((std::set{Guid(), kPortGuid, web_guid, get_sent_guid(db, kDbIp)}).size(), 4);
  harness.restart(policies);
  attach_servers();
  harness.get_router().detach(web.vf, web.attachment, harness.now);
  EXPECT_EQ(pop_sent_mad().view<CmRej>().ca_guid, web_guid);
}

TEST_F(CmAddresses, SharedVfsConnectWithinThePortAndAThirdCannotInterfere) {
  policies.push_back(make_address_policy("third", {}, kBlue, kPeerIp));
  harness.configure(policies);
  const Guest third = attach_server("third");
  EXPECT_EQ(send_locally(web, make_guest_req(kWebIp, kDbIp, kPortGid)), Reason::none);
  const uint32_t client_id = get_local_id(pop_received_mad(db));
  EXPECT_EQ(send_locally(third, make_cm_mad(UMAD_CM_ATTR_REP, 5, client_id)),
            Reason::unknown_connection);
  EXPECT_EQ(send_locally(db, make_cm_mad(UMAD_CM_ATTR_REP, 5, client_id)), Reason::none);
  const uint32_t server_id = get_local_id(pop_received_mad(web));
  EXPECT_EQ(send_locally(web, make_cm_mad(UMAD_CM_ATTR_RTU, last_id, server_id)), Reason::none);
  EXPECT_EQ(send_locally(third, make_cm_mad(UMAD_CM_ATTR_DREQ, client_id, server_id)),
            Reason::unknown_connection);
  EXPECT_EQ(count_received_mads(db), 1);
  EXPECT_EQ(send_locally(red, make_guest_req(kWebIp, kDbIp, kPortGid, kRed)),
            Reason::no_such_address);
  EXPECT_EQ(pop_received_mad(red).view<CmRej>().reason, CmRej::kNoSuchService);
  EXPECT_TRUE(harness.wire.empty());
}

TEST_F(CmAddresses, TwoLimitedSharedVfsCannotConnect) {
  policies[0].pkeys = {Pkey::limited(kBlue.partition())};
  harness.configure(policies);
  EXPECT_EQ(send_locally(web, make_guest_req(kWebIp, kDbIp, kPortGid)), Reason::none);
  policies[1].pkeys = policies[0].pkeys;
  harness.configure(policies);
  EXPECT_EQ(send_locally(web, make_guest_req(kWebIp, kDbIp, kPortGid)), Reason::limited_membership);
}

TEST_F(CmAddresses, ConnectionEndsWithItsAddressEvenIfTheServiceWasStopped) {
  const Gid second_ip = parse_address("192.0.2.9"), third_ip = parse_address("192.0.2.10");
  policies[0].addresses = {kWebIp, second_ip, third_ip};
  harness.configure(policies);
  const uint32_t wire_ids[] = {connect_web(kWebIp), connect_web(second_ip), connect_web(third_ip)};
  const auto expect_dreq = [&](uint32_t wire_id) {
    const auto sent = harness.pop_sent_mads();
    ASSERT_EQ(sent.size(), 1);
    EXPECT_EQ(get_attr_id(sent[0].mad), UMAD_CM_ATTR_DREQ);
    EXPECT_EQ(get_local_id(sent[0].mad), wire_id);
  };
  policies[0].addresses.pop_back();
  harness.configure(policies);
  expect_dreq(wire_ids[2]);
  EXPECT_EQ(get_attr_id(pop_received_mad(web)), UMAD_CM_ATTR_DREQ);

  policies[0].addresses.pop_back();
  harness.restart(policies);
  expect_dreq(wire_ids[1]);
  const Connection* const restored =
      harness.get_router().get_connections().find_by_wire_id(CommId(wire_ids[0]));
  ASSERT_NE(restored, nullptr);
  EXPECT_EQ(std::pair(restored->local_address, restored->peer_address), std::pair(kWebIp, kPeerIp));

  policies[0].pkeys = {kRed, kBlue};
  policies.erase(policies.begin() + 2);
  harness.configure(policies);
  expect_dreq(wire_ids[0]);
}

TEST_F(CmAddresses, SharedVfGetsAndCachesPathsAsFullOrLimitedMember) {
  harness.sa_request_handler = [](Mad& probe) {  // The peer is a full member.
    if (probe.header().attr_id != PathRecord::kAttribute) return false;
    probe.convert_to_response(Status::ok);
    return true;
  };
  policies[1].pkeys = {Pkey::limited(kBlue.partition())};
  harness.configure(policies);
  for (const Guest guest : {web, db}) {
    sa_query_count = 0;
    for (int round = 0; round < 2; ++round) {
      EXPECT_EQ(query_path(guest, kPeerGid, kPeerLid), kPeerLid);
      EXPECT_EQ(query_path(guest, kPortGid, kLocalLid), kLocalLid);
      EXPECT_EQ(query_path(guest, kAliasGid, kLocalLid), kLocalLid);
    }
    EXPECT_EQ(sa_query_count, 3);
  }
}

TEST_F(CmAddresses, CachedPathEndsWhenItsReqIsRejectedOrUnanswered) {
  const Lid new_lid(9);
  query_path(web, kPeerGid, kPeerLid);
  const auto reject_request = [&](uint16_t reason) {
    harness.send(web, kToPeer, make_guest_req(kWebIp));
    harness.inject_with_pkey(kBlue, make_stateless_rej(pop_sent_mad(), reason));
  };
  reject_request(CmRej::kByConsumer);
  EXPECT_EQ(query_path(web, kPeerGid, new_lid), kPeerLid);
  reject_request(CmRej::kNoSuchService);
  EXPECT_EQ(query_path(web, kPeerGid, new_lid), new_lid);
  const Mad request = make_guest_req(kWebIp);
  harness.send(web, kToPeer, request);
  EXPECT_EQ(query_path(web, kPeerGid, kPeerLid), new_lid);
  harness.send(web, kToPeer, request);
  EXPECT_EQ(query_path(web, kPeerGid, kPeerLid), kPeerLid);
}

TEST_F(CmAddresses, NoGuestJoinsOrLeavesUnderThePortsGid) {
  policies.push_back(make_vf_policy("impostor", kPortGuid, {kBlue}));
  for (const bool is_open : {false, true}) {
    for (VfPolicy& policy : policies) policy.sa_is_open = is_open;
    harness.configure(policies);
    for (const uint8_t method : {uint8_t{UMAD_METHOD_SET}, uint8_t{UMAD_SA_METHOD_DELETE}}) {
      const Mad request =
          make_sa_request(method, McMemberRecord::kToJoin,
                          McMemberRecord{.mgid = parse_address("ff12:401b:8010::ffff:ffff"),
                                         .portgid = kPortGid,
                                         .scope_state = 1});
      const GuestAddress to_sa = make_lid_address(kSmLid);
      EXPECT_EQ(harness.send(web, to_sa, request), Reason::needs_alias);
      EXPECT_EQ(harness.send(alias, to_sa, request), Reason::foreign_gid);
      EXPECT_EQ(harness.send(harness.attach("impostor"), to_sa, request), Reason::vf_not_active);
    }
  }
  EXPECT_TRUE(harness.wire.empty());
}

}  // namespace
}  // namespace madtun
