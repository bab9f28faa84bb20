// The router's use of the CM steering module.
#include <gtest/gtest.h>

#include <set>

#include "demux/cm/steering_probe.hpp"
#include "mad/cm_steering.hpp"
#include "tests/unit/demux/cm_test_support.hpp"

namespace madtun {
namespace {

using RuleSet = std::set<SteeringRule>;

class FakeSteering final : public CmSteering {
 public:
  uint64_t get_generation() const override { return generation; }
  bool add_rule(const SteeringRule& rule) override {
    ++command_count;
    if (is_full) return false;
    rules.insert(rule);
    stale_rules_.erase(rule);
    return true;
  }
  bool remove_rule(const SteeringRule& rule) override {
    if (rules.erase(rule) != 0) removed_rules.insert(rule);
    stale_rules_.erase(rule);
    return true;
  }
  CommId reserve_comm_id() override {
    return add_rule(SteeringRule::for_local_id(CommId(++last_id))) ? CommId(last_id) : CommId();
  }
  bool mark_rules_stale() override {
    stale_rules_ = rules;
    return true;
  }
  bool prune_stale_rules() override {
    if (!stale_rules_.empty()) remove_rule(SteeringRule(*stale_rules_.begin()));
    return !stale_rules_.empty();
  }

  RuleSet rules, removed_rules;
  uint64_t generation = 1;
  uint32_t last_id = 0x5000;
  size_t command_count = 0;
  bool is_full = false;

 private:
  RuleSet stale_rules_;
};

class SteeringTest : public testing::Test {
 protected:
  void load_module(RouterTestHarness& harness) {
    harness.cm_steering = &module_;
    harness.set_port(Port(harness.get_router().get_port()));
    harness.advance_clock(1s);
  }
  RouterTestHarness::Guest attach_blue(RouterTestHarness& harness) const {
    const RouterTestHarness::Guest guest = harness.attach("blue");
    harness.listen(guest, make_request(1));
    return guest;
  }
  static Mad make_request(uint32_t id, Guid target = kPeerGuid) {
    return make_cm_req(id, make_alias_gid(kBlueGuid), kLocalLid, make_alias_gid(target));
  }

  FakeSteering module_;
  const VfPolicy blue_ = make_vf_policy("blue", kBlueGuid, {kBlue});
  const VfPolicy red_ = make_vf_policy("red", kRedGuid, {kBlue});
  const SteeringRule partition_rule_ = SteeringRule::for_ip_address(kBlue.partition(), {});
};

TEST_F(SteeringTest, ModuleTakesPrecedenceOverOwnCm) {
  RouterTestHarness harness({blue_});
  attach_cm_listener(harness, "blue");
  load_module(harness);
  EXPECT_EQ(harness.get_router().get_cm_ownership(), CmOwnership::shared);
  EXPECT_FALSE(harness.registered_methods[AgentKey::from_mad(make_request(1))]);
  EXPECT_TRUE(harness.registered_methods[kSteeredCmAgent]);

  harness.cm_steering = nullptr;
  harness.set_port(make_test_port());
  EXPECT_EQ(harness.get_router().get_cm_ownership(), CmOwnership::owned);
  EXPECT_FALSE(harness.registered_methods[kSteeredCmAgent]);
}

TEST_F(SteeringTest, RulesOfAnotherServiceAreNotChanged) {
  RouterTestHarness harness({blue_});
  const RuleSet foreign_rules = module_.rules = {SteeringRule::for_alias(kRedGuid)};
  harness.host_agents = {kSteeredCmAgent};
  load_module(harness);
  EXPECT_EQ(harness.get_router().get_cm_ownership(), CmOwnership::taken);
  EXPECT_EQ(module_.rules, foreign_rules);
}

TEST_F(SteeringTest, SharedRuleLastsUntilItsLastVfIsRemoved) {
  VfPolicy shared = make_vf_policy("shared", {}, {kRed});
  shared.guid_mode = GuidMode::shared;
  RouterTestHarness harness({blue_, red_, shared});
  load_module(harness);
  harness.configure({blue_, shared});
  EXPECT_EQ(module_.rules, (RuleSet{SteeringRule::for_alias(kBlueGuid), partition_rule_}));
  harness.configure({shared});
  EXPECT_EQ(module_.rules, RuleSet());
}

TEST_F(SteeringTest, AddressHasRuleInItsPartitionWhileTheVfHasIt) {
  const Gid address = parse_address("192.0.2.1"), new_address = parse_address("fd00::1");
  VfPolicy shared = make_address_policy("shared", {}, kRed, address);
  RouterTestHarness harness({shared, make_address_policy("blue", kBlueGuid, kBlue, address)});
  load_module(harness);
  EXPECT_EQ(module_.rules, (RuleSet{SteeringRule::for_alias(kBlueGuid), partition_rule_,
                                    SteeringRule::for_ip_address(kBlue.partition(), address),
                                    SteeringRule::for_ip_address(kRed.partition(), address)}));
  shared.addresses = {new_address};
  shared.suspended = true;
  harness.configure({shared});
  const RuleSet expected{SteeringRule::for_ip_address(kRed.partition(), new_address)};
  EXPECT_EQ(module_.rules, expected);
  module_.removed_rules.clear();
  harness.restart({shared});
  harness.advance_clock(1s);
  EXPECT_EQ(module_.rules, expected);
  EXPECT_EQ(module_.removed_rules, RuleSet());
}

TEST_F(SteeringTest, AddressOfTheHostsIpoibNeverHasRuleInItsPartition) {
  const Gid address = parse_address("192.0.2.1");
  Port port = make_test_port();
  port.ipoib_addresses = {{kBlue.partition(), address}};
  RouterTestHarness harness({}, port);
  load_module(harness);
  std::vector policies{make_address_policy("blue", {}, kBlue, address),
                       make_address_policy("red", {}, kRed, address)};
  const RuleSet expected{SteeringRule::for_ip_address(kRed.partition(), address)};
  for (const bool is_suspended : {false, true}) {
    policies[0].suspended = is_suspended;
    harness.configure(policies);
    harness.advance_clock(1s);
    EXPECT_EQ(module_.rules, expected);
  }
  EXPECT_EQ(module_.removed_rules, RuleSet());
}

TEST_F(SteeringTest, RequestToPortGidIsForTheHostUnlessAVfHasItsAddressInThePartition) {
  const Gid port_gid = make_alias_gid(kPortGuid), client_address = parse_address("192.0.2.1"),
            server_address = parse_address("192.0.2.2"), red_address = parse_address("192.0.2.3");
  RouterTestHarness harness({make_address_policy("blue", {}, kBlue, client_address),
                             make_address_policy("server", {}, kBlue, server_address),
                             make_address_policy("red", {}, kRed, red_address)});
  load_module(harness);
  const RouterTestHarness::Guest client = attach_blue(harness), server = harness.attach("server");
  harness.listen(server, make_request(1));
  const GuestAddress to_port = make_lid_address(kLocalLid);
  for (const Mad& request : {make_cm_req(7, port_gid, kLocalLid, port_gid), make_cm_sidr_req(8)}) {
    for (const Gid& destination : {server_address, red_address}) {
      const Mad mad = add_rdma_cm_header(request, make_service_id(PortSpace::ib, 1),
                                         RdmaCmHeader::make(client_address, 1, destination));
      EXPECT_EQ(harness.send(client, to_port, mad), Reason::none);
      EXPECT_EQ(harness.pop_delivered_mads(server).size(), destination == server_address);
      EXPECT_EQ(harness.pop_sent_mads().size(), destination == red_address);
    }
  }
  // The host connects to the server. The REP must reach ib_cm, which only the adapter can do.
  const Mad request = add_rdma_cm_header(make_cm_req(9, port_gid, kLocalLid, port_gid),
                                         make_service_id(PortSpace::tcp, 1),
                                         RdmaCmHeader::make(red_address, 1, server_address));
  harness.inject_from_wire({to_port.peer, PhysicalPkeyIndex(1)}, request);
  EXPECT_EQ(harness.send(server, to_port, make_cm_mad(UMAD_CM_ATTR_REP, 5, 9)), Reason::none);
  EXPECT_EQ(get_remote_id(harness.pop_sent_mads().at(0).mad), 9);
}

TEST_F(SteeringTest, ConnectionHasReservedIdUntilItExpires) {
  RouterTestHarness harness({blue_});
  load_module(harness);
  const RuleSet vf_rules = module_.rules;
  EXPECT_EQ(harness.send(attach_blue(harness), kToPeer, make_request(7)), Reason::none);
  EXPECT_EQ(get_local_id(harness.pop_sent_mads().at(0).mad), module_.last_id);
  harness.inject_with_pkey(
      kBlue, make_cm_req(9, make_alias_gid(kPeerGuid), kPeerLid, make_alias_gid(kBlueGuid)));
  EXPECT_TRUE(module_.rules.contains(SteeringRule::for_remote_id(kPeerGuid, CommId(9))));
  EXPECT_EQ(module_.rules.size(), vf_rules.size() + 3);
  harness.advance_clock(5min);
  EXPECT_EQ(module_.rules, vf_rules);
}

TEST_F(SteeringTest, RestartRemovesOnlyObsoleteRules) {
  RouterTestHarness harness({blue_, red_});
  load_module(harness);
  harness.send(attach_blue(harness), kToPeer, make_request(7));
  const SteeringRule connection_rule = SteeringRule::for_local_id(CommId(module_.last_id));
  harness.restart({blue_});
  harness.advance_clock(1s);
  EXPECT_EQ(module_.removed_rules, RuleSet{SteeringRule::for_alias(kRedGuid)});
  EXPECT_TRUE(module_.rules.contains(connection_rule));
}

TEST_F(SteeringTest, ReloadedModuleGetsAllRulesInBatches) {
  RouterTestHarness harness({blue_});
  load_module(harness);
  const RouterTestHarness::Guest guest = attach_blue(harness);
  for (uint32_t id = 1; id <= 500; ++id) harness.send(guest, kToPeer, make_request(id));
  const RuleSet expected_rules = std::exchange(module_.rules, {});
  ASSERT_EQ(expected_rules.size(), 502U);
  ++module_.generation;
  module_.command_count = 0;
  harness.get_router().set_port(Port(harness.get_router().get_port()), harness.now);
  EXPECT_LT(module_.command_count, 100U);
  harness.advance_clock(1s);
  EXPECT_EQ(module_.rules, expected_rules);
}

TEST_F(SteeringTest, RefusedRuleIsRetried) {
  RouterTestHarness harness({blue_});
  module_.is_full = true;
  load_module(harness);
  module_.is_full = false;
  harness.advance_clock(10s);
  EXPECT_TRUE(module_.rules.contains(SteeringRule::for_alias(kBlueGuid)));
}

TEST_F(SteeringTest, OnlyMessagesForHostLeaveThroughAdapter) {
  RouterTestHarness harness({blue_, red_});
  load_module(harness);
  const RouterTestHarness::Guest guest = attach_blue(harness);
  const GuestAddress to_port = make_lid_address(kLocalLid);
  harness.send(guest, to_port, make_request(1, kRedGuid));
  EXPECT_TRUE(harness.wire.empty());
  harness.send(guest, to_port, make_request(2, kPortGuid));
  const uint32_t wire_id = get_local_id(harness.pop_sent_mads().at(0).mad);
  const WireAddress from_host{{.lid = kLocalLid, .qp = kGsiQp}, PhysicalPkeyIndex(1)};
  EXPECT_EQ(harness.inject_from_wire(from_host, make_cm_mad(UMAD_CM_ATTR_REP, 8, wire_id)),
            Reason::none);
  EXPECT_EQ(harness.send(guest, to_port, make_cm_mad(UMAD_CM_ATTR_RTU, 2, 8)), Reason::none);
  EXPECT_EQ(get_attr_id(harness.pop_sent_mads().at(0).mad), UMAD_CM_ATTR_RTU);
}

TEST_F(SteeringTest, SidrRequestForRdmaCmServiceWithoutGrhLeavesThroughAdapter) {
  RouterTestHarness harness({blue_, red_});
  load_module(harness);
  const RouterTestHarness::Guest guest = attach_blue(harness);
  Mad request = make_cm_sidr_req(1);
  request.view<CmSidrReq>().service_id = 0x1234;
  harness.send(guest, make_lid_address(kLocalLid), request);
  EXPECT_TRUE(harness.wire.empty());
  request = make_cm_sidr_req(2);
  request.view<CmSidrReq>().service_id = 0x0111'1c06;  // RDMA_PS_UDP, port 7174.
  EXPECT_EQ(harness.send(guest, make_lid_address(kLocalLid), request), Reason::none);
  EXPECT_EQ(harness.pop_sent_mads().size(), 1U);
}

TEST_F(SteeringTest, SynchronizationKeepsRuleOfTeardown) {
  RouterTestHarness harness({blue_});
  load_module(harness);
  harness.send(attach_blue(harness), kToPeer, make_request(7));
  const uint32_t wire_id = module_.last_id;
  harness.inject_with_pkey(kBlue, make_cm_mad(UMAD_CM_ATTR_REP, 8, wire_id));
  harness.configure({});
  ASSERT_TRUE(harness.get_router().has_teardowns());
  ++module_.generation;
  load_module(harness);
  EXPECT_EQ(module_.rules, RuleSet{SteeringRule::for_local_id(CommId(wire_id))});
  harness.inject_with_pkey(kBlue, make_cm_mad(UMAD_CM_ATTR_REJ, 8, wire_id));
  EXPECT_FALSE(harness.get_router().has_teardowns());
  EXPECT_EQ(module_.rules, RuleSet());
}

TEST_F(SteeringTest, HostAddressHasNoRuleEvenWhileAdapterIsAbsent) {
  const Gid address = parse_address("192.0.2.1");
  Port port = make_roce_port({{address}});
  port.host_addresses = {address};
  RouterTestHarness harness({make_roce_policy("blue", "192.0.2.1")}, port);
  load_module(harness);
  EXPECT_EQ(harness.get_vf("blue").inactive_reason, InactiveReason::host_address);
  EXPECT_FALSE(harness.get_vf("blue").is_usable);
  harness.set_port({{.link_layer = LinkLayer::ethernet}});
  harness.advance_clock(1s);
  EXPECT_EQ(module_.command_count, 0U);

  port.host_addresses.clear();
  harness.set_port(port);
  harness.advance_clock(1s);
  EXPECT_EQ(harness.get_vf("blue").inactive_reason, InactiveReason::none);
  EXPECT_EQ(module_.rules, RuleSet{SteeringRule::for_roce_gid(address)});
}

TEST_F(SteeringTest, ProbePassesOnlyIfBothMessagesReturn) {
  const Gid address = parse_address("192.0.2.10");
  RouterTestHarness harness({make_roce_policy("blue", "192.0.2.10")}, make_roce_port({{address}}));
  load_module(harness);
  Router& router = harness.get_router();
  for (const int returned_count : {0, 1, 2}) {
    harness.pop_sent_mads();
    router.start_probe(harness.now);
    for (int index = 0; index < returned_count; ++index) {
      EXPECT_EQ(router.get_steering_probe_result(), SteeringProbeResult::running);
      harness.inject_from_wire(make_roce_address(address, 0), harness.pop_sent_mads().at(0).mad);
    }
    harness.advance_clock(10s);
    EXPECT_EQ(router.get_steering_probe_result(),
              returned_count == 2 ? SteeringProbeResult::passed : SteeringProbeResult::timed_out);
    EXPECT_EQ(module_.rules, RuleSet{SteeringRule::for_roce_gid(address)});
  }
}

}  // namespace
}  // namespace madtun
