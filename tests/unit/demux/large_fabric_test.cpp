// The SA cost of a tenant's queries on a fabric of kHostCount hosts. The SA is a model of OpenSM's,
// which can also delay responses or deviate from OpenSM.
#include <gtest/gtest.h>

#include "demux/sa/filter/membership.hpp"
#include "demux/sa/filter/paths.hpp"
#include "demux/sa/filter/qos.hpp"
#include "tests/unit/demux/router_test_harness.hpp"

namespace madtun {
namespace {

constexpr uint16_t kHostCount = 200;
constexpr Pkey kFullDefault = Pkey::full(kDefaultPartition);
constexpr Pkey kLimitedRed = Pkey::limited(kRed.partition());

constexpr size_t kTableCost = kHostCount / SaCostModel::kGuidsPerUnit;
// The LinkRecord and the SwitchInfoRecord, and the paths to three LIDs.
constexpr size_t kSizeRequestCount = 5;

Guid get_host_guid(uint16_t lid) { return Guid(lid << 8 | 1); }

Mad make_dlid_query(uint16_t lid) {
  return make_sa_request(UMAD_METHOD_GET, PathRecord::kDlid | PathRecord::kPkey,
                         PathRecord{.dlid = Lid(lid), .pkey = kBlue});
}

// Returns the query that RDMA-CM sends.
Mad make_cm_path_query(uint16_t lid, uint64_t service_id) {
  constexpr uint64_t kReversible = get_component_bit(11);
  return make_sa_request(UMAD_METHOD_GET,
                         PathRecord::kSgid | PathRecord::kDgid | PathRecord::kPkey |
                             PathRecord::kPathCount | kReversible | kPathServiceId | kPathQosClass,
                         PathRecord{.service_id = service_id,
                                    .dgid = make_alias_gid(get_host_guid(lid)),
                                    .sgid = make_alias_gid(kBlueGuid),
                                    .reversible_numpath = 0x81,
                                    .pkey = kBlue});
}

class LargeFabricTest : public testing::Test {
 protected:
  // Assigns `keys` to every host except the SM's.
  void set_host_pkeys(const std::vector<Pkey>& keys) {
    for (uint16_t lid = 1; lid <= kHostCount; ++lid) hosts[lid] = keys;
    hosts[kSmLid.value()] = {kFullDefault};
  }
  void start_vfs(std::vector<Pkey> keys, uint32_t rate = 5000) {
    Port port = make_test_port();
    port.pkeys = hosts[kLocalLid.value()];
    harness.sa_request_handler = [this](Mad& mad) { return make_response(mad), true; };
    harness.set_port(port);
    VfPolicy vf = make_vf_policy("blue", kBlueGuid, std::move(keys));
    vf.rate = rate;
    VfPolicy other_vf = vf;
    other_vf.name = "red";
    other_vf.guid = kRedGuid;
    harness.configure({vf, other_vf});
    blue = harness.attach("blue");
    red = harness.attach("red");
    request_count = table_count = error_count = 0;
  }

  void send_query(RouterTestHarness::Guest guest, Mad query, Milliseconds timeout = 10s) {
    query.header().tid = Tid(++last_tid_);
    harness.send(guest, make_lid_address(kSmLid), query, timeout);
  }
  void run_sa_for(Duration duration) {
    for (const Time end = harness.now + duration; harness.now < end; harness.advance_clock(100us)) {
      for (RouterTestHarness::SentMad& sent : harness.pop_sent_mads()) {
        ASSERT_FALSE(harness.should_sa_ignore && harness.should_sa_ignore(sent.mad));
        make_response(sent.mad);
        harness.inject_from_wire(sent.address, sent.mad);
      }
    }
  }
  Mad query_sa(RouterTestHarness::Guest guest, const Mad& query) {
    send_query(guest, query);
    for (const Time end = harness.now + 10s; harness.now < end; run_sa_for(100us)) {
      if (auto replies = harness.pop_delivered_mads(guest); !replies.empty())
        return replies.front().mad;
    }
    throw std::runtime_error("the guest received no SA response within 10 s");
  }
  std::set<uint16_t> query_visible_lids() {
    std::set<uint16_t> lids;
    const Mad table = query_sa(blue, all_nodes_query);
    SaRecords(table).for_each<NodeRecord>(
        [&](const NodeRecord& node) { lids.insert(node.lid.value()); });
    return lids;
  }
  std::set<uint16_t> get_reachable_lids(const std::vector<Pkey>& keys) {
    std::set<uint16_t> lids{kLocalLid.value()};
    for (const auto& [lid, host_keys] : hosts) {
      if (find_shared_pkey(host_keys, keys)) lids.insert(lid);
    }
    return lids;
  }
  static Mad make_path_query(uint16_t lid) {
    return make_sa_request(UMAD_METHOD_GET, PathRecord::kDgid,
                           PathRecord{.dgid = make_alias_gid(get_host_guid(lid))});
  }
  // Queries the first `peer_count` remote hosts, and returns the number that have a path.
  size_t resolve_paths(size_t peer_count, const std::function<Mad(uint16_t)>& make_query) {
    size_t path_count = 0;
    for (uint16_t lid = 3; lid < static_cast<uint16_t>(3 + peer_count); ++lid) {
      const Mad response = query_sa(blue, make_query(lid));
      const PathRecord& path = response.view<SaMad<PathRecord>>().record;
      path_count += path.dlid == Lid(lid) && path.dgid.guid == get_host_guid(lid);
    }
    return path_count;
  }
  size_t resolve_all_paths() { return resolve_paths(kHostCount - 2, make_path_query); }
  // Returns the SA's work since start_vfs(), in single path queries.
  size_t get_sa_cost() const { return request_count + table_count * (kTableCost - 1); }
  void respond_to_all(std::vector<RouterTestHarness::SentMad> requests) {
    for (RouterTestHarness::SentMad& request : requests) {
      make_response(request.mad);
      harness.inject_from_wire(request.address, request.mad);
    }
  }

  const Mad all_nodes_query = make_sa_request(UMAD_SA_METHOD_GET_TABLE, 0, NodeRecord());
  std::map<uint16_t, std::vector<Pkey>> hosts;  // P_Keys by LID, in the SA's order.
  bool reports_all_sources_as_full = false;
  bool has_qos = false;     // If true, a path's SL is the low bits of its service ID.
  uint8_t alias_count = 0;  // For each host.
  size_t request_count = 0, table_count = 0;
  size_t error_count = 0;  // The lines that OpenSM would log for ports outside a query's partition.
  RouterTestHarness harness{{}};
  RouterTestHarness::Guest blue{}, red{};

 private:
  static Pkey find_shared_pkey(const std::vector<Pkey>& from, const std::vector<Pkey>& to,
                               Partition partition = {}) {
    for (const Pkey key : from) {
      if (partition && key.partition() != partition) continue;
      if (std::ranges::any_of(to, [key](Pkey other) { return key.can_communicate_with(other); }))
        return key;
    }
    return {};
  }

  std::vector<std::pair<uint16_t, Gid>> find_endpoints(bool by_gid, const Gid& gid, bool by_lid,
                                                       Lid lid) {
    if (by_gid && (gid.guid == kBlueGuid || gid.guid == kRedGuid))
      return {{kLocalLid.value(), gid}};
    const auto host_lid = by_gid ? static_cast<uint16_t>(gid.guid.value() >> 8) : lid.value();
    std::vector<std::pair<uint16_t, Gid>> endpoints;
    for (auto host = by_gid || by_lid ? hosts.find(host_lid) : hosts.begin(); host != hosts.end();
         ++host) {
      for (uint64_t alias = by_gid ? 0 : alias_count; alias > 0; --alias)
        endpoints.emplace_back(host->first,
                               make_alias_gid(Guid(get_host_guid(host->first).value() + alias)));
      endpoints.emplace_back(host->first,
                             by_gid ? gid : make_alias_gid(get_host_guid(host->first)));
      if (by_gid || by_lid) break;
    }
    return endpoints;
  }

  void append_paths(const SaMad<PathRecord>& query, Mad& table) {
    const PathRecord& record = query.record;
    const Partition partition =
        query.has_components(PathRecord::kPkey) ? record.pkey.partition() : Partition();
    for (const auto& [slid, sgid] :
         find_endpoints(query.has_components(PathRecord::kSgid), record.sgid,
                        query.has_components(PathRecord::kSlid), record.slid)) {
      for (const auto& [dlid, dgid] :
           find_endpoints(query.has_components(PathRecord::kDgid), record.dgid,
                          query.has_components(PathRecord::kDlid), record.dlid)) {
        Pkey key = find_shared_pkey(hosts[slid], hosts[dlid], partition);
        error_count += !key && find_shared_pkey(hosts[slid], hosts[dlid]);
        if (!key) continue;
        const bool has_sl = has_qos && query.has_components(kPathServiceId);
        if (reports_all_sources_as_full) key = Pkey::full(key.partition());
        table.append(to_bytes(PathRecord{
            .dgid = dgid,
            .sgid = sgid,
            .dlid = Lid(dlid),
            .slid = Lid(slid),
            .pkey = partition ? record.pkey : key,
            .qosclass_sl = static_cast<uint16_t>(has_sl ? record.service_id & 0xf : 0)}));
      }
    }
  }

  void make_response(Mad& mad) {
    const Mad query = mad;
    const uint16_t attribute = query.header().attr_id;
    request_count += attribute != InformInfo::kAttribute;
    table_count += get_request_size(query) == RequestSize::table;
    mad.convert_to_response(Status::ok);
    if (is_sa_write(query.header())) return;
    mad.resize(sizeof(SaHeader));
    if (attribute == PathRecord::kAttribute) append_paths(query.view<SaMad<PathRecord>>(), mad);
    if (attribute == LinkRecord::kAttribute) mad.append(to_bytes(LinkRecord{.to_lid = Lid(0x300)}));
    if (attribute == UMAD_SA_ATTR_SWITCH_INFO_REC)  // The sixth word is LinearFDBTop.
      mad.append(to_bytes(std::array<Be16, 6>{0, 0, 0, 0, 0, kHostCount}));
    if (attribute == UMAD_ATTR_CLASS_PORT_INFO)  // The second word has CapabilityMask2.
      mad.append(
          to_bytes(std::array<Be32, 2>{0, has_qos ? UMAD_SA_CAP_MASK2_IS_QOS_SUP << 5 : 0U}));
    const auto& node = query.view<SaMad<NodeRecord>>();
    for (const auto& [lid, keys] : hosts) {
      if (attribute == NodeRecord::kAttribute &&
          (!node.has_components(NodeRecord::kLid) || node.record.lid == Lid(lid)) &&
          (!node.has_components(NodeRecord::kPortGuid) ||
           node.record.node.port_guid == get_host_guid(lid))) {
        mad.append(
            to_bytes(NodeRecord{.lid = Lid(lid), .node = {.port_guid = get_host_guid(lid)}}));
        mad.append(Octets<4>());
      } else if (attribute == GuidInfoRecord::kAttribute) {
        mad.append(to_bytes(GuidInfoRecord{.lid = Lid(lid)}));
      } else if (attribute == PkeyTableRecord::kAttribute && query.view<SaHeader>().sm_key != 0) {
        PkeyTableRecord record{.lid = Lid(lid), .port_num = 1};
        std::ranges::copy(keys, record.pkeys.begin());
        mad.append(to_bytes(record));
      }
    }
    if (query.header().method != UMAD_METHOD_GET) return;
    if (mad.size() == sizeof(SaHeader))
      mad.header().status = static_cast<uint16_t>(Status::sa_no_records);
    mad.resize(kMadSize);
  }

  uint64_t last_tid_ = 0;
};

TEST_F(LargeFabricTest, NodeTableOfDefaultFabricCostsFiveRequestsAtLowRate) {
  set_host_pkeys({kFullDefault});
  start_vfs({kDefault}, 10);
  EXPECT_EQ(query_visible_lids().size(), kHostCount);
  EXPECT_EQ(request_count, 5);  // NodeRecords, the SM's GID, source P_Keys, 2 probes.
}

TEST_F(LargeFabricTest, SingleNodeQueryCostsOneProbe) {
  set_host_pkeys({kFullDefault});
  hosts[8] = {kDefault};
  start_vfs({kDefault});
  for (const uint16_t lid : std::to_array<uint16_t>({7, 8})) {
    const Mad node =
        query_sa(blue, make_sa_request(UMAD_METHOD_GET, NodeRecord::kLid, NodeRecord{Lid(lid)}));
    EXPECT_EQ(node.header().get_status_code(), lid == 7 ? Status::ok : Status::sa_no_records);
  }
  EXPECT_EQ(request_count, 5);  // A failed probe is conclusive only if the SA reports no QoS.
  EXPECT_EQ(table_count, 0);
}

TEST_F(LargeFabricTest, ProbesDetectSaThatReportsAllSourcesAsFull) {
  set_host_pkeys({kDefault});
  hosts[kLocalLid.value()] = hosts[9] = {kFullDefault};
  reports_all_sources_as_full = true;
  start_vfs({kDefault});
  EXPECT_EQ(query_visible_lids(), (std::set<uint16_t>{1, 2, 9}));
  EXPECT_LT(request_count, 2 * Membership::kMaxConcurrentProbes);
}

TEST_F(LargeFabricTest, MemberWithFullAndLimitedPkeyCountsAsFull) {
  set_host_pkeys({kDefault});
  hosts[kLocalLid.value()] = {kFullDefault};
  hosts[3] = {kDefault, kFullDefault};
  start_vfs({kDefault});
  EXPECT_EQ(query_visible_lids(), (std::set<uint16_t>{1, 2, 3}));
}

TEST_F(LargeFabricTest, MemberProbesAreRateLimitedAndCachedForAllVfs) {
  set_host_pkeys({kBlue, kRed, kDefault});
  start_vfs({kLimitedRed}, 100);
  const Time start_time = harness.now;
  EXPECT_EQ(query_visible_lids().size(), kHostCount - 1);
  EXPECT_GT(harness.now - start_time, 1500ms);
  harness.advance_clock(1min);
  request_count = 0;
  EXPECT_EQ(SaRecords(query_sa(red, all_nodes_query)).size(), kHostCount - 1);
  EXPECT_EQ(request_count, 4);  // NodeRecords, source P_Keys, members, and ClassPortInfo.
}

TEST_F(LargeFabricTest, PkeyTablesReplaceMemberProbesWithSaKey) {
  set_host_pkeys({kBlue, kRed, kDefault});
  hosts[50] = {kBlue, kLimitedRed, kDefault};
  harness.port_policy.sm_key = 1;
  start_vfs({kLimitedRed});
  EXPECT_EQ(query_visible_lids(), get_reachable_lids({kLimitedRed}));
  EXPECT_EQ(request_count, 2);
  EXPECT_EQ(error_count, 0);
}

TEST_F(LargeFabricTest, VisiblePortsEqualReachablePortsForRandomMemberships) {
  std::mt19937 random(1);
  for (int round = 0; round < 30; ++round) {
    set_host_pkeys({});
    const auto percent_full = std::array{0U, 3U, 50U, 97U, 100U}[random() % 5];
    std::vector<Pkey> vf_keys;
    for (const Partition partition : {kBlue.partition(), kRed.partition(), kDefaultPartition}) {
      const auto make_pkey = [&](bool is_full) {
        return is_full ? Pkey::full(partition) : Pkey::limited(partition);
      };
      const bool is_default = partition == kDefaultPartition, port_is_full = random() % 4 != 0;
      for (uint16_t lid = 3; lid <= kHostCount; ++lid) {
        if (is_default || random() % 2 == 0)
          hosts[lid].push_back(make_pkey(random() % 100 < percent_full));
      }
      hosts[kLocalLid.value()].push_back(make_pkey(port_is_full));
      if (random() % 2 == 0 || (is_default && vf_keys.empty()))
        vf_keys.push_back(make_pkey(port_is_full && random() % 3 == 0));
    }
    harness.port_policy.sm_key = random() % 2;
    start_vfs(vf_keys);
    ASSERT_EQ(query_visible_lids(), get_reachable_lids(vf_keys)) << round;
    ASSERT_EQ(resolve_all_paths(),
              get_reachable_lids(vf_keys).size() - 1 - get_reachable_lids(vf_keys).count(1))
        << round;
  }
}

TEST_F(LargeFabricTest, JobLaunchIsServedFromPrefetchedTable) {
  set_host_pkeys({kFullDefault});
  start_vfs({kDefault});
  EXPECT_EQ(resolve_all_paths(), kHostCount - 2);
  EXPECT_EQ(table_count, 2);
  EXPECT_LE(get_sa_cost(), 4 * kTableCost + kSizeRequestCount + 7);
  request_count = 0;
  EXPECT_EQ(resolve_all_paths(), kHostCount - 2);
  EXPECT_EQ(request_count, 0);

  hosts[kHostCount + 1] = {kFullDefault};
  EXPECT_EQ(query_sa(blue, make_path_query(kHostCount + 1)).header().get_status_code(), Status::ok);
}

TEST_F(LargeFabricTest, LaunchOfAnySizeCostsAtMostTwiceTheBetterChoice) {
  set_host_pkeys({kBlue, kDefault});
  for (const Pkey key : {kBlue, Pkey::limited(kBlue.partition())}) {
    for (const size_t peer_count : {1, 15, 19, 20, 21, 22, 23, 40, 198}) {
      harness.restart({});
      start_vfs({key});
      ASSERT_EQ(resolve_paths(peer_count, [](uint16_t lid) { return make_cm_path_query(lid, 7); }),
                peer_count);
      // The fixed requests: the size, ClassPortInfo, two probes, and two paths while those wait.
      EXPECT_LE(get_sa_cost(), (key.is_full() ? 1 : 2) *
                                   (2 * std::min(peer_count, kTableCost) + kSizeRequestCount + 3))
          << peer_count;
      if (peer_count < PathPrefetcher::kMinCost) {
        EXPECT_EQ(request_count, (key.is_full() ? 1 : 2) * peer_count);
      }
    }
  }
}

TEST_F(LargeFabricTest, BurstWaitsForFabricSizeUntilHalfOfItsTimeout) {
  set_host_pkeys({kBlue, kDefault});
  for (const bool is_size_lost : {false, true}) {
    harness.restart({});
    start_vfs({kBlue});
    // The query for the size gets no response during the burst.
    harness.should_sa_ignore = [](const Mad& request) {
      return request.header().attr_id == LinkRecord::kAttribute;
    };
    for (uint16_t lid = 3; lid <= kHostCount; ++lid)
      send_query(blue, make_cm_path_query(lid, 7), 1s);
    if (!is_size_lost) {
      Mad link = harness.internal_requests.back();
      ASSERT_EQ(+link.header().attr_id, LinkRecord::kAttribute);
      respond_to_all({{{{.lid = kSmLid, .qp = kGsiQp}}, link, 1s}});
    }
    run_sa_for(600ms);
    EXPECT_EQ(harness.pop_delivered_mads(blue).size(), kHostCount - 2);
    EXPECT_LE(request_count, is_size_lost ? kHostCount + 1 : 2 * kTableCost);
  }
}

TEST_F(LargeFabricTest, AliasesOfPeersDelayPrefetch) {
  set_host_pkeys({kBlue, kDefault});
  alias_count = 3;
  start_vfs({kBlue});
  resolve_paths(4 * kTableCost - 1, make_path_query);
  EXPECT_EQ(table_count, 0);
  EXPECT_EQ(resolve_all_paths(), kHostCount - 2);
  EXPECT_EQ(table_count, 1);
}

TEST_F(LargeFabricTest, InfrequentQueriesCauseNoPrefetch) {
  set_host_pkeys({kBlue, kDefault});
  start_vfs({kBlue});
  resolve_paths(100, [&](uint16_t lid) { return harness.advance_clock(1s), make_path_query(lid); });
  EXPECT_EQ(table_count, 0);
}

TEST_F(LargeFabricTest, ConcurrentQueriesForOnePeerCountAsOneMiss) {
  set_host_pkeys({kBlue, kDefault});
  start_vfs({kBlue});
  for (int count = 0; count < 100; ++count) send_query(blue, make_cm_path_query(5, 7));
  run_sa_for(10ms);
  EXPECT_EQ(harness.pop_delivered_mads(blue).size(), 100);
  EXPECT_EQ(request_count, 2);  // The path, and ClassPortInfo.
}

TEST_F(LargeFabricTest, PathByLidNeedsNodeRecordOnlyIfPortHasAliases) {
  set_host_pkeys({kBlue, kDefault});
  for (const uint8_t count : std::to_array<uint8_t>({0, 2})) {
    alias_count = count;
    start_vfs({kBlue});
    EXPECT_EQ(resolve_paths(7, make_dlid_query), 7);
    EXPECT_EQ(request_count, count == 0 ? 7 : 14);
    EXPECT_EQ(resolve_paths(kHostCount - 2, make_dlid_query), kHostCount - 2);
    EXPECT_EQ(table_count, 2);
  }
}

TEST_F(LargeFabricTest, ServiceIdsShareTableOnlyWithoutQos) {
  set_host_pkeys({kBlue, kDefault});
  for (const bool is_enabled : {false, true}) {
    has_qos = is_enabled;
    start_vfs({kBlue});
    for (uint16_t lid = 3; lid <= kHostCount; ++lid) {
      const Mad response = query_sa(blue, make_cm_path_query(lid, lid));
      ASSERT_EQ(response.view<SaMad<PathRecord>>().record.get_sl(), has_qos ? lid & 0xfU : 0);
    }
    EXPECT_EQ(table_count, has_qos ? 0 : 1);
    EXPECT_LE(request_count, has_qos ? kHostCount + kSizeRequestCount : 2 * kTableCost);
  }
}

TEST_F(LargeFabricTest, TableUnderQosServesOnlyItsServiceId) {
  set_host_pkeys({kBlue, kDefault});
  has_qos = true;
  start_vfs({kBlue});
  const auto make_query_without_id = [](uint16_t lid) {
    Mad query = make_cm_path_query(lid, 0);
    auto& comp_mask = query.view<SaHeader>().comp_mask;
    comp_mask = comp_mask & ~(kPathServiceId | kPathQosClass);
    return query;
  };
  resolve_paths(100, make_query_without_id);
  for (const uint64_t service_id : {3, 5}) {
    for (uint16_t lid = 3; lid <= kHostCount; ++lid) {
      const Mad response = query_sa(blue, make_cm_path_query(lid, service_id));
      ASSERT_EQ(response.view<SaMad<PathRecord>>().record.get_sl(), service_id);
    }
  }
  EXPECT_EQ(table_count, 3);
}

TEST_F(LargeFabricTest, LimitedMemberWithDifferingServiceIdsUnderQosStopsProbing) {
  set_host_pkeys({kBlue, kDefault});
  has_qos = true;
  start_vfs({Pkey::limited(kBlue.partition())});
  EXPECT_EQ(resolve_paths(198, [](uint16_t lid) { return make_cm_path_query(lid, lid); }), 198);
  EXPECT_LE(get_sa_cost(), 198 * 13 / 10);
}

TEST_F(LargeFabricTest, LimitedMemberResolvesDestinationsThatAreNewerThanTheMemberList) {
  const Pkey limited_blue = Pkey::limited(kBlue.partition());
  set_host_pkeys({kBlue, kDefault});
  hosts[150] = hosts[160] = {limited_blue, kDefault};
  start_vfs({limited_blue});
  ASSERT_EQ(resolve_paths(100, make_path_query), 100);
  const auto query_status = [&](uint16_t lid, uint64_t alias_index) {
    const Gid destination = make_alias_gid(Guid(get_host_guid(lid).value() + alias_index));
    const Mad query =
        make_sa_request(UMAD_METHOD_GET, PathRecord::kDgid, PathRecord{.dgid = destination});
    return query_sa(blue, query).header().get_status_code();
  };
  hosts[160] = {kBlue, kDefault};
  EXPECT_EQ(query_status(160, 0), Status::ok);
  EXPECT_EQ(query_status(120, 1), Status::ok);
  EXPECT_EQ(query_status(150, 0), Status::sa_no_records);
  EXPECT_EQ(query_status(150, 1), Status::sa_no_records);
}

// Each host is in four of 100 partitions, and in an earlier one that the VF lacks.
TEST_F(LargeFabricTest, SearchOf25PartitionsCostsUnderTwoRequestsForEachPath) {
  const auto make_key = [](size_t index) { return Pkey(static_cast<uint16_t>(0x8201 + index)); };
  for (const Pkey default_key : {kDefault, kFullDefault}) {
    set_host_pkeys({Pkey(0x8100)});
    std::vector<Pkey> vf_keys;
    for (size_t index = 0; index < 24; ++index) vf_keys.push_back(make_key(index));
    vf_keys.push_back(default_key);
    hosts[kLocalLid.value()].append_range(vf_keys);
    size_t expected_count = 0;
    for (uint16_t lid = 3; lid <= kHostCount; ++lid) {
      for (size_t offset = 0; offset < 4; ++offset)
        hosts[lid].push_back(make_key((lid + offset) % 100));
      hosts[lid].push_back(default_key);
      expected_count += lid < 3 + 195 && (default_key.is_full() || (lid + 3) % 100 < 27);
    }
    harness.restart({});
    start_vfs(vf_keys);
    EXPECT_EQ(resolve_paths(195, make_path_query), expected_count);
    EXPECT_LT(request_count, 2 * 195);

    // A new alias is in no table, but its port is.
    const Mad to_alias = make_sa_request(UMAD_METHOD_GET, PathRecord::kDgid,
                                         PathRecord{.dgid = make_alias_gid(Guid(10 << 8 | 9))});
    EXPECT_EQ(query_sa(blue, to_alias).view<SaMad<PathRecord>>().record.pkey, make_key(10));
  }
}

TEST_F(LargeFabricTest, JobLaunchHasNoTimeoutWhenPrefetchIsLateOrLost) {
  set_host_pkeys({kBlue, kDefault});
  for (const bool is_lost : {true, false}) {
    start_vfs({kBlue});
    std::vector<RouterTestHarness::SentMad> tables;
    for (uint16_t lid = 3; lid <= kHostCount; ++lid) {
      if (lid == 100 && !is_lost) {
        harness.advance_clock(8s);  // Longer than `path_cache`.
        respond_to_all(tables);
        request_count = 0;
      }
      send_query(blue, make_path_query(lid), 1s);
      const Time deadline = harness.now + 1s;
      for (; harness.pop_delivered_mads(blue).empty(); harness.advance_clock(1ms)) {
        ASSERT_LT(harness.now, deadline) << lid;
        for (const RouterTestHarness::SentMad& request : harness.pop_sent_mads()) {
          if (get_request_size(request.mad) == RequestSize::table)
            tables.push_back(request);
          else
            respond_to_all({request});
        }
      }
    }
    EXPECT_EQ(tables.size(), 1);
    EXPECT_LE(request_count, is_lost ? kHostCount + kSizeRequestCount : 1);
    harness.advance_clock(1min);
  }
}

// If every host requested its table at once, the queue would be kTableCost times as long.
TEST_F(LargeFabricTest, LongQueueSpreadsPrefetchesOverTime) {
  constexpr Duration kLatency = 250ms;
  constexpr size_t kLaunchCount = 20;
  set_host_pkeys({kBlue, kDefault});
  std::multiset<size_t> miss_counts;
  for (size_t launch = 0; launch < kLaunchCount; ++launch) {
    start_vfs({kBlue});
    uint16_t lid = 3;
    for (; table_count == 0; ++lid) {
      ASSERT_LE(lid, kHostCount);
      send_query(blue, make_path_query(lid));
      harness.advance_clock(kLatency);
      respond_to_all(harness.pop_sent_mads());
    }
    miss_counts.insert(lid - 3U);
    run_sa_for(1ms);
    EXPECT_EQ(harness.pop_delivered_mads(blue).size(), lid - 3U);
    harness.advance_clock(1min);
  }
  EXPECT_GE(*miss_counts.begin(), kTableCost);
  for (const size_t count : miss_counts) EXPECT_LE(miss_counts.count(count), kLaunchCount / 3);
}

TEST_F(LargeFabricTest, SlowTableIsChargedForItsWorkAndNotForItsDelay) {
  set_host_pkeys({kBlue, kDefault});
  start_vfs({kBlue});
  for (int run = 0; run < 10; ++run) {
    send_query(blue, all_nodes_query, 1s);
    harness.advance_clock(100ms);
    ASSERT_EQ(harness.wire.size(), 1) << run;
    harness.advance_clock(300ms);
    run_sa_for(50ms);
    ASSERT_EQ(harness.pop_delivered_mads(blue).size(), 1) << run;
  }
}

TEST_F(LargeFabricTest, EmptyTableIsChargedForItsScanOfTheFabric) {
  set_host_pkeys({kDefault});
  hosts[kLocalLid.value()] = {kBlue, kDefault};
  start_vfs({kBlue});
  send_query(blue, make_sa_request(UMAD_SA_METHOD_GET_TABLE, PathRecord::kPkey,
                                   PathRecord{.pkey = kBlue}));
  harness.advance_clock(300ms);
  const uint64_t initial_cost = harness.get_vf("blue").counters.sa_cost;
  run_sa_for(1ms);
  EXPECT_EQ(harness.get_vf("blue").counters.sa_cost - initial_cost, 1 + kTableCost);
}

// The tenant's partition is preceded by kBlue in the second and third rounds.
TEST_F(LargeFabricTest, RepeatedNodeTableLogsNoErrorsAndHidesFormerMembers) {
  for (const auto& [member_count, first_key, vf_key] : std::to_array<std::tuple<int, Pkey, Pkey>>(
           {{150, kRed, kRed}, {15, kBlue, kRed}, {90, kBlue, kRed}, {40, kRed, kLimitedRed}})) {
    set_host_pkeys({kFullDefault});
    for (uint16_t lid = 2; lid < 2 + member_count; ++lid)
      hosts[lid] = {first_key, kRed, kFullDefault};
    if (!vf_key.is_full()) hosts[7] = {kLimitedRed, kFullDefault};
    start_vfs({vf_key});
    EXPECT_EQ(query_visible_lids(), get_reachable_lids({vf_key}));
    EXPECT_GT(std::exchange(error_count, 0), 0);
    for (int poll = 0; poll < 6; ++poll) {
      harness.advance_clock(31s);
      ASSERT_EQ(query_visible_lids(), get_reachable_lids({vf_key}));
    }
    EXPECT_EQ(error_count, 0) << member_count;

    hosts[5] = {kBlue, kFullDefault};
    harness.advance_clock(vf_key.is_full() ? Membership::kLifetime
                                           : Membership::kFullMembersLifetime);
    EXPECT_EQ(query_visible_lids(), get_reachable_lids({vf_key})) << member_count;
    hosts[kHostCount] = {kRed, kFullDefault};
    harness.advance_clock(Membership::kListLifetime);
    EXPECT_EQ(query_visible_lids(), get_reachable_lids({vf_key})) << member_count;
  }
}

TEST_F(LargeFabricTest, MemberThatTurnsLimitedUnderQosIsHiddenAsSoonAsWithout) {
  set_host_pkeys({kBlue, kRed, kDefault});
  has_qos = true;
  start_vfs({kLimitedRed});
  EXPECT_EQ(query_visible_lids().size(), kHostCount - 1);
  hosts[50] = {kBlue, kLimitedRed, kDefault};
  harness.advance_clock(Membership::kFullMembersLifetime);
  EXPECT_EQ(query_visible_lids(), get_reachable_lids({kLimitedRed}));
}

TEST_F(LargeFabricTest, PrefetchFromHardenedSaRequiresSaKey) {
  set_host_pkeys({kFullDefault});
  harness.should_sa_ignore = [](const Mad& request) {
    return request.view<SaHeader>().sm_key == 0 && !is_allowed_untrusted(request);
  };
  for (const uint64_t key : {1, 0}) {
    harness.port_policy.sm_key = key;
    start_vfs({kDefault});
    harness.advance_clock(1min);
    table_count = 0;
    EXPECT_EQ(resolve_all_paths(), kHostCount - 2);
    EXPECT_EQ(table_count, 2 * key);
  }
}

TEST_F(LargeFabricTest, QueryWithOtherVfsGidNeitherHitsNorEvictsItsCacheEntry) {
  set_host_pkeys({kBlue, kDefault});
  start_vfs({kBlue});
  query_sa(red, make_path_query(5));
  Mad spoofed_query = make_path_query(5);
  spoofed_query.view<SaHeader>().comp_mask = PathRecord::kSgid | PathRecord::kDgid;
  spoofed_query.view<SaMad<PathRecord>>().record.sgid = make_alias_gid(kRedGuid);
  request_count = 0;
  query_sa(blue, spoofed_query);
  EXPECT_EQ(request_count, 1);
  query_sa(red, make_path_query(5));
  EXPECT_EQ(request_count, 1);
}

TEST_F(LargeFabricTest, TableQueriesAreSerializedAndRateLimitedBySize) {
  set_host_pkeys({kBlue, kDefault});
  start_vfs({kBlue});
  for (int count = 0; count < 1000; ++count) send_query(blue, all_nodes_query);
  harness.advance_clock(100ms);
  EXPECT_EQ(harness.wire.size(), 1);
  run_sa_for(1ms);
  harness.advance_clock(1s);
  run_sa_for(1ms);
  harness.advance_clock(1s);
  request_count = 0;
  run_sa_for(1s);
  const size_t cost = 1 + kHostCount * size_t{112} / 1024;
  EXPECT_LE(request_count, 5000 / cost + 10);
  EXPECT_GE(request_count, 5000 / cost / 10);
}

TEST_F(LargeFabricTest, TableQueriesWithShortTimeoutAreStillSerialized) {
  set_host_pkeys({kBlue, kDefault});
  start_vfs({kBlue});
  for (int count = 0; count < 200; ++count) {
    send_query(blue, all_nodes_query, 1ms);
    harness.advance_clock(1ms);
  }
  EXPECT_EQ(harness.wire.size(), 1);
}

TEST_F(LargeFabricTest, GuidInfoQueryWithLidZeroIsFilteredByTables) {
  set_host_pkeys({kFullDefault});
  start_vfs({kDefault});
  const Mad query =
      make_sa_request(UMAD_SA_METHOD_GET_TABLE, GuidInfoRecord::kLid, GuidInfoRecord());
  EXPECT_EQ(get_request_size(query), RequestSize::table);
  EXPECT_EQ(SaRecords(query_sa(blue, query)).size(), kHostCount);
  EXPECT_EQ(request_count, 5);
}

TEST_F(LargeFabricTest, PathTablesOfSeveralPartitionsBypassLowRateLimit) {
  set_host_pkeys({kBlue, kRed, kDefault});
  start_vfs({kBlue, kRed, kDefault}, 10);
  send_query(blue, make_sa_request(UMAD_SA_METHOD_GET_TABLE, 0, PathRecord()), 1s);
  run_sa_for(10ms);
  EXPECT_EQ(SaRecords(harness.pop_delivered_mads(blue).at(0).mad).size(), kHostCount);
}

TEST_F(LargeFabricTest, JobLaunchCompletesWhenTableExceedsMemoryBudget) {
  set_host_pkeys({kBlue, kDefault});
  harness.port_policy.max_memory = 64 << 10;
  start_vfs({kBlue});
  EXPECT_EQ(resolve_all_paths(), kHostCount - 2);
  EXPECT_EQ(table_count, 1);
}

TEST_F(LargeFabricTest, CachedTableQueriesAreRateLimited) {
  set_host_pkeys({kBlue, kDefault});
  start_vfs({kBlue}, 300);
  const Mad all_paths_query = make_sa_request(UMAD_SA_METHOD_GET_TABLE, 0, PathRecord());
  query_sa(blue, all_paths_query);
  harness.advance_clock(1s);
  request_count = 0;
  for (int count = 0; count < 1000; ++count) send_query(blue, all_paths_query);
  EXPECT_EQ(query_sa(red, make_path_query(5)).header().get_status_code(), Status::ok);
  run_sa_for(1s);
  EXPECT_EQ(request_count, 1);
  EXPECT_NEAR(static_cast<double>(harness.pop_delivered_mads(blue).size()), 300.0 / 3, 3);
}

TEST_F(LargeFabricTest, LateSaResponseIsDeliveredWithLongTimeoutOrRetries) {
  set_host_pkeys({kFullDefault});
  start_vfs({kDefault});
  for (const Milliseconds timeout : {10'000ms, 1000ms}) {
    Mad query = make_sa_request(UMAD_METHOD_GET, NodeRecord::kLid, NodeRecord{Lid(7)});
    harness.send(blue, make_lid_address(kSmLid), query, timeout);
    harness.is_sm_responding = false;
    run_sa_for(1ms);
    for (int second = 0; second < 5; ++second) {
      harness.advance_clock(999ms);
      if (timeout == 1s) harness.send(blue, make_lid_address(kSmLid), query, timeout);
    }
    EXPECT_TRUE(harness.wire.empty());
    // Respond to the first attempt of the probe.
    Mad probe = *std::ranges::find_if(harness.internal_requests, [](const Mad& mad) {
      return mad.header().attr_id == PathRecord::kAttribute &&
             mad.view<SaMad<PathRecord>>().record.sgid.guid == get_host_guid(7);
    });
    probe.convert_to_response(Status::ok);
    harness.inject_from_wire({{.lid = kSmLid, .qp = kGsiQp}}, probe);
    EXPECT_EQ(harness.pop_delivered_mads(blue).at(0).mad.view<SaMad<NodeRecord>>().record.lid,
              Lid(7));
    harness.is_sm_responding = true;
    harness.advance_clock(1min);
    harness.internal_requests.clear();
  }
}

TEST_F(LargeFabricTest, RebootedHostIsRecheckedWithOneProbe) {
  set_host_pkeys({kBlue, kDefault});
  start_vfs({kBlue});
  InformInfo inform_info = InformInfo::make_wildcard(1, true);
  for (const uint16_t trap : std::to_array<uint16_t>({64, 65})) {
    inform_info.trap = trap;
    query_sa(blue, make_sa_request(UMAD_METHOD_SET, 0, inform_info));
  }
  ASSERT_EQ(harness.listen(blue, make_sa_request(UMAD_METHOD_REPORT, 0, Notice())), Reason::none);
  harness.advance_clock(10s);
  const auto is_report_delivered = [&](uint16_t trap, Guid guid) {
    const Notice notice{
        .type_and_producer = 0x8300'0004, .trap = trap, .subject = make_alias_gid(guid)};
    harness.inject_from_wire({{.lid = kSmLid, .qp = kGsiQp}},
                             make_sa_request(UMAD_METHOD_REPORT, 0, notice));
    return harness.pop_delivered_mads(blue).size() == 1;
  };
  request_count = 0;
  EXPECT_TRUE(is_report_delivered(65, get_host_guid(7)));
  EXPECT_TRUE(is_report_delivered(64, get_host_guid(7)));
  EXPECT_EQ(request_count, 1);

  EXPECT_TRUE(is_report_delivered(65, get_host_guid(7)));
  hosts[7] = {kDefault};
  EXPECT_FALSE(is_report_delivered(64, get_host_guid(7)));
  EXPECT_FALSE(is_report_delivered(65, get_host_guid(7)));
  hosts[kHostCount + 1] = {kBlue, kDefault};
  EXPECT_TRUE(is_report_delivered(64, get_host_guid(kHostCount + 1)));
  EXPECT_TRUE(is_report_delivered(65, get_host_guid(kHostCount + 1)));
  EXPECT_FALSE(is_report_delivered(64, Guid(0x0802)));  // An alias of the host at LID 8.

  for (const Mad& request : harness.internal_requests) {
    if (request.header().attr_id != InformInfo::kAttribute) continue;
    EXPECT_NE(+request.view<SaMad<InformInfo>>().record.trap, InformInfo::kAny);
  }
}

}  // namespace
}  // namespace madtun
