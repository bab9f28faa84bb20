// SA behaviour that a real SA cannot be made to produce: timeouts, errors, and races with changes.
#include <gtest/gtest.h>

#include "demux/sa/filter/deferred_query.hpp"
#include "demux/sa/records/registrations.hpp"
#include "tests/unit/demux/router_test_harness.hpp"

namespace madtun {
namespace {

constexpr uint8_t kGetTable = UMAD_SA_METHOD_GET_TABLE;

Gid make_mgid(uint64_t group_number) {
  return Gid::make(0xff12'0000'0000'0000, Guid(group_number));
}

template <class Record>
Mad make_table_response(Mad query, const std::vector<Record>& records) {
  query.convert_to_response(Status::ok);
  query.view<SaHeader>().attr_offset = (sizeof(Record) + 7) / 8;
  for (const Record& record : records) {
    query.append(to_bytes(record));
    query.resize(query.size() + (8 - sizeof(Record) % 8) % 8);
  }
  return query;
}

Mad make_lid_path_query(uint64_t tid, Lid to = kPeerLid) {
  Mad query = make_sa_request(kGetTable, PathRecord::kDlid, PathRecord{.dlid = to});
  query.header().tid = Tid(tid);
  return query;
}

Mad make_member_request(uint8_t method, uint64_t group_number) {
  Mad request = make_sa_request(
      method, McMemberRecord::kToJoin,
      McMemberRecord{
          .mgid = make_mgid(group_number), .portgid = make_alias_gid(kBlueGuid), .scope_state = 1});
  request.header().tid = Tid(group_number << 8 | method);
  return request;
}

class SaTenantTest : public testing::Test {
 protected:
  void SetUp() override {
    harness.sa_request_handler = [this](Mad& mad) {
      if (mad.header().method == UMAD_METHOD_GET) {  // A probe succeeds only for the peer.
        const PathRecord probe = mad.view<SaMad<PathRecord>>().record;
        const bool is_peer = probe.dlid == kPeerLid || probe.dgid.guid == kPeerGuid;
        mad.convert_to_response(is_peer ? Status::ok : Status::sa_no_records);
      }
      if (mad.header().method != kGetTable) return mad.header().is_response();
      if (mad.header().attr_id == failing_attribute) {
        mad.convert_to_response(Status::sa_no_resources);
      } else if (mad.header().attr_id == PathRecord::kAttribute) {
        mad = make_table_response<PathRecord>(mad, {{.dlid = kPeerLid}});
      } else if (mad.header().attr_id == McMemberRecord::kAttribute) {
        mad = make_table_response(mad, groups);
      }
      return mad.header().is_response();
    };
  }

  Reason send_to_sa(const Mad& mad) { return harness.send(guest, make_lid_address(kSmLid), mad); }
  RouterTestHarness::SentMad pop_sent() {
    const std::vector<RouterTestHarness::SentMad> wire = harness.pop_sent_mads();
    EXPECT_EQ(wire.size(), 1U);
    return wire.at(0);
  }
  Mad pop_received() {
    const std::vector<GuestPacket> packets = harness.pop_delivered_mads(guest);
    EXPECT_EQ(packets.size(), 1U);
    return packets.at(0).mad;
  }
  template <class Record>
  void respond_with(const std::vector<Record>& records) {
    const RouterTestHarness::SentMad request = pop_sent();
    harness.inject_from_wire(request.address, make_table_response(request.mad, records));
  }
  void respond_with_status(Status status) {
    RouterTestHarness::SentMad request = pop_sent();
    request.mad.convert_to_response(status);
    harness.inject_from_wire(request.address, request.mad);
  }
  void respond_with_paths(size_t count = 1) {
    respond_with(std::vector(count, PathRecord{.dgid = make_alias_gid(kPeerGuid),
                                               .sgid = make_alias_gid(kBlueGuid),
                                               .dlid = kPeerLid,
                                               .slid = kLocalLid,
                                               .pkey = kBlue}));
  }
  static Mad make_peer_path_query(uint64_t tid, uint8_t variant = 0) {
    Mad query =
        make_sa_request(kGetTable, PathRecord::kDgid,
                        PathRecord{.dgid = make_alias_gid(kPeerGuid), .preference = variant});
    query.header().tid = Tid(tid);
    return query;
  }
  // Responds to the group lookup, and leaves the join request in flight.
  Reason begin_join(uint64_t group_number) {
    const Reason reason = send_to_sa(make_member_request(UMAD_METHOD_SET, group_number));
    if (!harness.wire.empty()) respond_with_status(Status::sa_no_records);
    return harness.wire.empty() ? reason : Reason::none;
  }
  void grant_join(Pkey pkey) {
    RouterTestHarness::SentMad join = pop_sent();
    join.mad.view<SaMad<McMemberRecord>>().record.pkey = pkey;
    join.mad.view<SaMad<McMemberRecord>>().record.qkey = 0x5ec;
    harness.respond_to(join);
  }
  void change_policy(const std::function<void(VfPolicy&)>& edit) {
    edit(blue);
    harness.configure({blue});
  }
  size_t count_records() {
    return harness.get_router().get_registrations().find_records(guest.vf)->size();
  }

  // The Subscribe field of each InformInfo request that the service has sent for `trap`.
  std::vector<uint8_t> get_subscribe_fields(uint16_t trap) const {
    std::vector<uint8_t> fields;
    for (const Mad& request : harness.internal_requests) {
      const InformInfo& record = request.view<SaMad<InformInfo>>().record;
      if (request.header().attr_id == InformInfo::kAttribute && record.trap == trap)
        fields.push_back(record.subscribe);
    }
    return fields;
  }

  VfPolicy blue = make_vf_policy("blue", kBlueGuid, {kBlue});
  std::vector<McMemberRecord> groups;
  uint16_t failing_attribute = 0;  // The service's GetTable of this attribute fails.
  RouterTestHarness harness{{blue}};
  RouterTestHarness::Guest guest = harness.attach("blue");
};

TEST_F(SaTenantTest, QueryGetsNoResponseWhenProbeTimesOut) {
  send_to_sa(make_sa_request(kGetTable, 0, NodeRecord()));
  harness.is_sm_responding = false;
  respond_with<NodeRecord>({{.lid = kPeerLid}});
  harness.advance_clock(5s);
  EXPECT_TRUE(harness.pop_delivered_mads(guest).empty());
  EXPECT_EQ(harness.outcomes.back().reason, Reason::sa_silent);
}

TEST_F(SaTenantTest, PortInfoQueryGetsNoResponseWhenNodeLookupFails) {
  failing_attribute = NodeRecord::kAttribute;
  send_to_sa(make_sa_request(kGetTable, 0, PortInfoRecord()));
  respond_with<PortInfoRecord>({{.lid = kPeerLid, .port_number = 3, .port = {.state_info1 = 4}}});
  EXPECT_TRUE(harness.pop_delivered_mads(guest).empty());
  EXPECT_EQ(harness.outcomes.back().reason, Reason::sa_silent);
}

TEST_F(SaTenantTest, LargePortInfoTableIsFilteredWithMKeyZeroed) {
  std::vector<PortInfoRecord> ports;
  for (uint16_t lid = 10; lid < 49000; ++lid) ports.push_back({.lid = Lid(lid)});
  ports.push_back({.lid = kPeerLid, .port = {.mkey = 7}});
  send_to_sa(make_sa_request(kGetTable, 0, PortInfoRecord()));
  respond_with(ports);
  harness.advance_clock(1ms);
  const Mad table = pop_received();
  ASSERT_EQ(SaRecords(table).size(), 1U);
  EXPECT_EQ(table.view<SaMad<PortInfoRecord>>().record.lid, kPeerLid);
  EXPECT_EQ(+table.view<SaMad<PortInfoRecord>>().record.port.mkey, 0U);
}

TEST_F(SaTenantTest, PathIsCachedUntilLifetimeExpires) {
  send_to_sa(make_peer_path_query(1));
  respond_with_paths();
  harness.advance_clock(4s);
  send_to_sa(make_peer_path_query(2));
  EXPECT_TRUE(harness.wire.empty());
  EXPECT_EQ(harness.pop_delivered_mads(guest).size(), 2U);
  harness.advance_clock(1s);
  send_to_sa(make_peer_path_query(3));
  EXPECT_EQ(harness.wire.size(), 1U);
}

TEST_F(SaTenantTest, PathQueriesShareOnlyInFlightRequestWhenCacheIsDisabled) {
  harness.port_policy.path_cache = 0s;
  harness.configure({blue});
  send_to_sa(make_peer_path_query(1));
  send_to_sa(make_peer_path_query(2));
  respond_with_paths();
  EXPECT_EQ(harness.pop_delivered_mads(guest).size(), 2U);
  send_to_sa(make_peer_path_query(3));
  EXPECT_EQ(harness.wire.size(), 1U);
}

TEST_F(SaTenantTest, CacheRejectsEntriesOverMemoryBudgetUntilCleared) {
  harness.port_policy.max_memory = 1 << 20;
  harness.configure({blue});
  const auto is_cached = [&](uint8_t variant) {
    send_to_sa(make_peer_path_query(1, variant));
    respond_with_paths(harness.port_policy.max_memory / sizeof(PathRecord) / 10);
    send_to_sa(make_peer_path_query(2, variant));
    if (harness.wire.empty()) return true;
    respond_with_paths(0);
    return false;
  };
  EXPECT_TRUE(is_cached(1));
  EXPECT_FALSE(is_cached(2));
  harness.set_port(make_test_port());
  EXPECT_TRUE(is_cached(3));
}

TEST_F(SaTenantTest, QueryIsRefusedWhenVfHasMaxJobs) {
  for (size_t tid = 1; tid <= DeferredQueries::kMaxJobsPerVf; ++tid)
    ASSERT_EQ(send_to_sa(make_peer_path_query(tid)), Reason::none);
  EXPECT_EQ(send_to_sa(make_peer_path_query(0)), Reason::queue_full);
  harness.advance_clock(10s);
  EXPECT_EQ(send_to_sa(make_peer_path_query(0)), Reason::none);
}

TEST_F(SaTenantTest, ReusedTidGetsOneResponseForLatestQuery) {
  send_to_sa(make_peer_path_query(1));
  send_to_sa(make_peer_path_query(1));
  respond_with_paths();
  EXPECT_EQ(SaRecords(pop_received()).size(), 1U);

  send_to_sa(make_peer_path_query(2, 1));
  const RouterTestHarness::SentMad superseded = pop_sent();
  send_to_sa(make_peer_path_query(2, 2));
  harness.respond_to(superseded);
  EXPECT_TRUE(harness.pop_delivered_mads(guest).empty());
  respond_with_paths(2);
  EXPECT_EQ(SaRecords(pop_received()).size(), 2U);
}

TEST_F(SaTenantTest, PathQueryWithMismatchedGidAndLidReturnsEmptyTable) {
  send_to_sa(make_sa_request(kGetTable, PathRecord::kDgid | PathRecord::kDlid,
                             PathRecord{.dgid = make_alias_gid(kRedGuid), .dlid = kPeerLid}));
  respond_with_status(Status::sa_invalid);
  EXPECT_EQ(pop_received().header().get_status_code(), Status::ok);
  send_to_sa(make_lid_path_query(1));
  respond_with_status(Status::sa_invalid);
  EXPECT_EQ(pop_received().header().get_status_code(), Status::sa_invalid);
}

TEST_F(SaTenantTest, PathQueryToAnyLocalLidGetsVfGid) {
  Port port = make_test_port();
  port.lmc = 1;
  harness.set_port(port);
  send_to_sa(make_lid_path_query(1, Lid(3)));
  EXPECT_EQ(pop_sent().mad.view<SaMad<PathRecord>>().record.dgid, make_alias_gid(kBlueGuid));
  send_to_sa(make_lid_path_query(2, Lid(4)));
  EXPECT_FALSE(pop_sent().mad.view<SaMad<PathRecord>>().has_components(PathRecord::kDgid));
}

TEST_F(SaTenantTest, ShortRmppRequestIsSentPaddedWithSmKeyZeroed) {
  Mad query = make_sa_request(kGetTable, 0, NodeRecord());
  query.view<SaHeader>().sm_key = 1;
  query.resize(sizeof(SaHeader));
  query.write_rmpp_header();
  send_to_sa(query);
  const Mad sent_mad = pop_sent().mad;
  EXPECT_EQ(sent_mad.size(), kMadSize);
  EXPECT_FALSE(sent_mad.is_rmpp());
  EXPECT_EQ(+sent_mad.view<SaHeader>().sm_key, 0U);
}

TEST_F(SaTenantTest, UnfilteredResponseIsDroppedWhenSaIsNoLongerOpen) {
  change_policy([](VfPolicy& vf) { vf.sa_is_open = true; });
  send_to_sa(make_sa_request(kGetTable, 0, LinkRecord()));
  change_policy([](VfPolicy& vf) { vf.sa_is_open = false; });
  harness.respond_to(pop_sent());
  EXPECT_TRUE(harness.pop_delivered_mads(guest).empty());
}

TEST_F(SaTenantTest, JoinIsDeniedAndDeletedWhenForeignGroupIsCreatedConcurrently) {
  begin_join(1);
  groups = {{.mgid = make_mgid(1), .pkey = kRed, .scope_state = 1}};
  grant_join(kRed);
  const Mad response = pop_received();
  EXPECT_EQ(response.header().get_status_code(), Status::sa_denied);
  EXPECT_EQ(+response.view<SaMad<McMemberRecord>>().record.qkey, 0U);
  EXPECT_TRUE(std::ranges::any_of(harness.internal_requests, [](const Mad& request) {
    return request.header().method == UMAD_SA_METHOD_DELETE;
  }));
}

TEST_F(SaTenantTest, BurstOfJoinsIsCheckedAgainstOneTable) {
  groups = {{.mgid = make_mgid(100), .pkey = kRed}};
  harness.internal_requests.clear();
  size_t request_count = 0;
  for (uint64_t group_number = 1; group_number <= 100; ++group_number) {
    Mad join = make_member_request(UMAD_METHOD_SET, group_number);
    auto& [sa, record] = join.view<SaMad<McMemberRecord>>();
    sa.comp_mask = sa.comp_mask | McMemberRecord::kToCreate;
    record.pkey = kBlue;
    send_to_sa(join);
    for (; !harness.wire.empty(); ++request_count) {
      if (harness.wire.front().mad.header().method == UMAD_METHOD_GET) {
        respond_with_status(Status::sa_no_records);
      } else {
        grant_join(kBlue);
      }
    }
    EXPECT_EQ(pop_received().header().get_status_code(),
              group_number < 100 ? Status::ok : Status::sa_denied);
  }
  EXPECT_EQ(request_count + harness.internal_requests.size(), 99 + 5 + 1);
}

TEST_F(SaTenantTest, JoinWithLostResponseCountsAgainstQuotaAndIsAdopted) {
  change_policy([](VfPolicy& vf) { vf.max_groups = 1; });
  begin_join(1);
  pop_sent();
  groups = {{.mgid = make_mgid(1), .pkey = kBlue}};
  harness.advance_clock(1500ms);
  EXPECT_EQ(begin_join(2), Reason::over_quota);
  harness.advance_clock(2s);
  EXPECT_EQ(count_records(), 1U);
}

TEST_F(SaTenantTest, FailedLeaveCountsAgainstQuotaUntilReconciled) {
  change_policy([](VfPolicy& vf) { vf.max_groups = 1; });
  begin_join(1);
  grant_join(kBlue);
  send_to_sa(make_member_request(UMAD_SA_METHOD_DELETE, 1));
  respond_with_status(Status::sa_invalid_gid);
  EXPECT_EQ(begin_join(2), Reason::over_quota);
  harness.advance_clock(2s);
  EXPECT_EQ(begin_join(2), Reason::none);
}

TEST_F(SaTenantTest, JoinIsNotRecordedWhenGuidChangesInFlight) {
  begin_join(1);
  change_policy([](VfPolicy& vf) { vf.guid = kRedGuid; });
  grant_join(kBlue);
  EXPECT_EQ(count_records(), 0U);
}

TEST_F(SaTenantTest, VfWithReassignedGuidInheritsNoMembership) {
  begin_join(1);
  grant_join(kBlue);
  groups = {{.mgid = make_mgid(1), .pkey = kBlue, .scope_state = 1}};
  harness.sa_request_handler = [this, sa = harness.sa_request_handler](Mad& mad) {
    if (mad.header().method == UMAD_SA_METHOD_DELETE) groups.clear();
    return sa(mad);
  };
  change_policy([](VfPolicy& vf) { vf.name = "successor"; });
  harness.advance_clock(5s);
  EXPECT_EQ(harness.get_vf("successor").get_gid(), make_alias_gid(kBlueGuid));
  EXPECT_TRUE(groups.empty());
  EXPECT_TRUE(harness.get_router()
                  .get_registrations()
                  .find_records(harness.get_vf("successor").id)
                  ->empty());
}

TEST_F(SaTenantTest, ServiceRecordIsReregisteredWhenSubnetPrefixChanges) {
  send_to_sa(make_sa_request(UMAD_METHOD_SET, ServiceRecord::kIdentity,
                             ServiceRecord{7, make_alias_gid(kBlueGuid), kBlue}));
  harness.respond_to(pop_sent());
  harness.internal_requests.clear();
  Port port = make_test_port();
  port.subnet_prefix = kDefaultSubnetPrefix + 1;
  harness.set_port(port);
  std::map<uint8_t, Gid> gid_by_method;
  for (const Mad& request : harness.internal_requests) {
    if (request.header().attr_id != ServiceRecord::kAttribute) continue;
    gid_by_method[request.header().method] = request.view<SaMad<ServiceRecord>>().record.gid;
  }
  EXPECT_EQ(gid_by_method[UMAD_SA_METHOD_DELETE], make_alias_gid(kBlueGuid));
  EXPECT_EQ(gid_by_method[UMAD_METHOD_SET], port.make_gid(kBlueGuid));
}

TEST_F(SaTenantTest, AliasIsNotReleasedWhileServiceRecordQueryFails) {
  failing_attribute = ServiceRecord::kAttribute;
  harness.configure({});
  EXPECT_EQ(std::ranges::count(harness.sa_guids, kBlueGuid), 1);
  failing_attribute = 0;
  harness.advance_clock(10s);
  EXPECT_EQ(std::ranges::count(harness.sa_guids, kBlueGuid), 0);
}

TEST_F(SaTenantTest, RepeatedSubscriptionChangesAreCoalescedAndRateLimited) {
  harness.is_sm_responding = false;
  harness.internal_requests.clear();
  for (int round = 0; round < 2 * Flow::kChangeBurstSize; ++round) {
    ASSERT_EQ(send_to_sa(make_sa_request(UMAD_METHOD_SET, 0,
                                         InformInfo::make_wildcard(1, round % 2 == 0))),
              Reason::none);
  }
  EXPECT_LT(harness.internal_requests.size(), 10U);
  EXPECT_EQ(send_to_sa(make_sa_request(UMAD_METHOD_SET, 0, InformInfo::make_wildcard(1, true))),
            Reason::too_many_changes);
}

TEST_F(SaTenantTest, TrapSubscriptionIsRenewedUntilVfUnsubscribes) {
  harness.advance_clock(1s);  // The registration of the alias causes a renewal.
  InformInfo inform_info = InformInfo::make_wildcard(1, true);
  inform_info.trap = 66;
  send_to_sa(make_sa_request(UMAD_METHOD_SET, 0, inform_info));
  harness.advance_clock(31s);
  EXPECT_EQ(get_subscribe_fields(66), (std::vector<uint8_t>{1, 1}));
  inform_info.subscribe = 0;
  send_to_sa(make_sa_request(UMAD_METHOD_SET, 0, inform_info));
  harness.advance_clock(1min);
  EXPECT_EQ(get_subscribe_fields(66), (std::vector<uint8_t>{1, 1, 0}));
}

TEST_F(SaTenantTest, ReportWithoutSubscriptionCausesUnsubscribe) {
  const Notice notice{.type_and_producer = 0x8300'0004, .trap = 66};
  harness.inject_from_wire({{.lid = kSmLid, .qp = kGsiQp}},
                           make_sa_request(UMAD_METHOD_REPORT, 0, notice));
  harness.advance_clock(1min);
  EXPECT_EQ(get_subscribe_fields(66), std::vector<uint8_t>{0});
  EXPECT_EQ(get_subscribe_fields(InformInfo::kAny), std::vector<uint8_t>{0});
}

TEST_F(SaTenantTest, ReconciliationContinuesWhenVfIsRemovedDuringSnapshot) {
  harness.should_sa_ignore = [](const Mad& request) {
    return request.header().attr_id == McMemberRecord::kAttribute;
  };
  change_policy([](VfPolicy& vf) { vf.max_groups = 1; });
  harness.configure({make_vf_policy("red", kRedGuid, {kRed})});
  harness.should_sa_ignore = nullptr;
  groups = {{.mgid = make_mgid(1), .pkey = kRed, .scope_state = 1}};
  harness.advance_clock(10s);
  EXPECT_EQ(harness.get_router().get_registrations().find_records(guest.vf), nullptr);
  EXPECT_EQ(harness.get_router().get_registrations().find_records(harness.get_vf("red").id)->size(),
            1U);
}

TEST_F(SaTenantTest, SecurityAndPathTrapsAreHiddenFromTenant) {
  InformInfo inform_info = InformInfo::make_wildcard(1, true);
  ASSERT_EQ(send_to_sa(make_sa_request(UMAD_METHOD_SET, 0, inform_info)), Reason::none);
  ASSERT_EQ(harness.listen(guest, make_sa_request(UMAD_METHOD_REPORT, 0, Notice())), Reason::none);
  for (const uint16_t trap : std::to_array<uint16_t>({68, 69, 256, 257, 258, 259})) {
    const Notice notice{.type_and_producer = 0x8300'0004, .trap = trap, .issuer_lid = kLocalLid};
    harness.inject_from_wire({{.lid = kSmLid, .qp = kGsiQp}},
                             make_sa_request(UMAD_METHOD_REPORT, 0, notice));
    EXPECT_EQ(harness.outcomes.back().reason, Reason::hidden) << trap;
  }
  inform_info.trap = 257;
  EXPECT_EQ(send_to_sa(make_sa_request(UMAD_METHOD_SET, 0, inform_info)), Reason::bad_subscription);
}

TEST_F(SaTenantTest, RefusedSubscriptionKeepsExistingSubscription) {
  InformInfo inform_info = InformInfo::make_wildcard(1, true);
  send_to_sa(make_sa_request(UMAD_METHOD_SET, 0, inform_info));
  harness.host_agents.insert(AgentKey::from_mad(make_sa_request(UMAD_METHOD_REPORT, 0, Notice())));
  harness.restart({blue});
  guest = harness.attach("blue");
  inform_info.trap = 64;
  EXPECT_EQ(send_to_sa(make_sa_request(UMAD_METHOD_SET, 0, inform_info)), Reason::method_in_use);
  EXPECT_EQ(harness.get_router().count_subscriptions(guest.vf), 1U);
}

TEST_F(SaTenantTest, LeaveSentWhileJoinIsInFlightEndsMembership) {
  begin_join(1);
  const RouterTestHarness::SentMad join = pop_sent();
  send_to_sa(make_member_request(UMAD_SA_METHOD_DELETE, 1));
  const RouterTestHarness::SentMad leave = pop_sent();
  harness.wire.push_back(join);
  grant_join(kBlue);
  EXPECT_EQ(count_records(), 1U);
  harness.respond_to(leave);
  harness.advance_clock(5s);
  EXPECT_EQ(count_records(), 0U);
}

TEST_F(SaTenantTest, SmInfoRecordIsReturnedWithSmKeyZeroed) {
  send_to_sa(make_sa_request(UMAD_METHOD_GET, 0, SmInfoRecord()));
  respond_with<SmInfoRecord>({{.lid = kPeerLid, .sm = {.sm_key = 7}}, {.lid = Lid(9)}});
  const SmInfoRecord record = pop_received().view<SaMad<SmInfoRecord>>().record;
  EXPECT_EQ(record.lid, kPeerLid);
  EXPECT_EQ(+record.sm.sm_key, 0U);
}

TEST_F(SaTenantTest, VfRemovalWithRequestsInFlightReleasesAllState) {
  send_to_sa(make_sa_request(UMAD_METHOD_SET, 0, InformInfo::make_wildcard(1, true)));
  begin_join(1);
  send_to_sa(make_member_request(UMAD_METHOD_SET, 2));
  send_to_sa(make_peer_path_query(1));
  harness.configure({});
  harness.advance_clock(2min);
  EXPECT_EQ(harness.get_router().get_registrations().find_records(guest.vf), nullptr);
  EXPECT_EQ(harness.get_router().count_subscriptions(guest.vf), 0U);
  EXPECT_EQ(harness.get_router().get_transaction_count(), 0U);
  EXPECT_TRUE(harness.registered_methods.empty());
  EXPECT_GT(harness.get_router().get_next_deadline(), harness.now);
}

TEST_F(SaTenantTest, SmpResponseHasMKeyZeroedAndIsDroppedWhenDiagnosticsAreDisabled) {
  change_policy([](VfPolicy& vf) { vf.may_diagnose = true; });
  const Mad get =
      Mad::make_request(UMAD_CLASS_SUBN_LID_ROUTED, 1, UMAD_METHOD_GET, UMAD_SM_ATTR_PORT_INFO);
  harness.send(guest, {{.lid = kPeerLid}}, get);
  RouterTestHarness::SentMad request = pop_sent();
  request.mad.view<Smp<PortInfo>>().mkey = request.mad.view<Smp<PortInfo>>().data.mkey = 7;
  harness.respond_to(request);
  const Mad response = pop_received();
  EXPECT_EQ(response.view<Smp<PortInfo>>().mkey | response.view<Smp<PortInfo>>().data.mkey, 0U);

  harness.send(guest, {{.lid = kPeerLid}}, get);
  change_policy([](VfPolicy& vf) { vf.may_diagnose = false; });
  EXPECT_EQ(harness.respond_to(pop_sent()), Reason::diagnostics_off);
}

TEST_F(SaTenantTest, SmpWithInvalidDirectedRouteIsRefused) {
  harness.port_policy.number = 2;
  change_policy([](VfPolicy& vf) { vf.may_diagnose = true; });
  const auto send_smp = [&](uint16_t hop_ptr_and_cnt, uint8_t first_hop,
                            Lid dr_dlid = kPermissiveLid) {
    Mad mad = Mad::make_request(UMAD_CLASS_SUBN_DIRECTED_ROUTE, 1, UMAD_METHOD_GET,
                                UMAD_SM_ATTR_NODE_INFO);
    auto& [smp, initial_path, return_path] = mad.view<DirectedRouteSmp>();
    smp.header.class_specific = hop_ptr_and_cnt;
    smp.dr_slid = kPermissiveLid;
    smp.dr_dlid = dr_dlid;
    initial_path[1] = first_hop;
    return harness.send(guest, {{.lid = kPermissiveLid}}, mad);
  };
  EXPECT_EQ(send_smp(0x0003, 1), Reason::bad_destination);
  EXPECT_EQ(send_smp(0x0103, 2), Reason::bad_destination);
  EXPECT_EQ(send_smp(0x0040, 2), Reason::bad_destination);
  EXPECT_EQ(send_smp(0x0500, 0), Reason::bad_destination);
  EXPECT_EQ(send_smp(0x0000, 0, kPeerLid), Reason::bad_destination);
  EXPECT_TRUE(harness.wire.empty());
  EXPECT_EQ(send_smp(0x0003, 2), Reason::none);
  EXPECT_EQ(send_smp(0x0000, 0), Reason::none);
}

TEST_F(SaTenantTest, DeviceManagementAllowsSendButRefusesListen) {
  const Mad set = Mad::make_request(UMAD_CLASS_DEVICE_MGMT, 1, UMAD_METHOD_SET, 0x10);
  EXPECT_EQ(harness.send(guest, make_lid_address(kPeerLid), set), Reason::none);
  EXPECT_EQ(pop_sent().address.pkey_index, PhysicalPkeyIndex(1));
  EXPECT_EQ(harness.listen(guest, set), Reason::class_not_allowed);
}

}  // namespace
}  // namespace madtun
