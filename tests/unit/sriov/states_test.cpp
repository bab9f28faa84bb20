// Tests the state of a VF that has a PCI function, and the number of SA requests that determine it.
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <set>

#include "demux/sa/diagnostics/pci_function_monitor.hpp"
#include "tests/unit/demux/router_test_harness.hpp"
#include "tests/unit/sriov/functions.hpp"

namespace madtun {
namespace {

VfPolicy add_pci_function(VfPolicy vf) {
  vf.pci = kFunctionAddress;
  return vf;
}

class FunctionStates : public testing::Test {
 protected:
  FunctionStates() {
    harness_.sa_request_handler = [this](Mad& mad) { return handle_path_query(mad); };
  }

  // Responds as OpenSM does if the local port is a full member.
  bool handle_path_query(Mad& mad) {
    if (mad.header().attr_id != PathRecord::kAttribute) return false;
    ++request_count_;
    const auto query = mad.view<SaMad<PathRecord>>();
    const PathRecord& path = query.record;
    Status status = Status::sa_no_records;
    if (query.has_components(PathRecord::kSlid)) {
      if (pkeys_by_guid_.contains(path.sgid.guid)) status = Status::sa_invalid;
    } else if (const auto port = pkeys_by_guid_.find(path.dgid.guid);
               port != pkeys_by_guid_.end()) {
      const Pkey limited = Pkey::limited(path.pkey.partition());
      if (port->second.contains(path.pkey.value()) ||
          (path.sgid.guid == kPortGuid && port->second.contains(limited.value()))) {
        status = Status::ok;
      }
    }
    mad.convert_to_response(status);
    return true;
  }

  std::string_view apply_function_state(const FunctionState& function,
                                        bool should_recheck = false) {
    harness_.get_router().set_function(harness_.get_vf("blue").id, function, should_recheck,
                                       harness_.now);
    return get_reason_after(1ms);
  }
  std::string_view get_reason_after(Duration delay) {
    harness_.advance_clock(delay);
    return get_vf_state_info(harness_.get_vf("blue"), harness_.get_router().get_port()).reason;
  }
  std::string describe_state() {
    return describe_vf_state(harness_.get_vf("blue"), harness_.get_router().get_port());
  }

  const FunctionState healthy_function_ = make_infiniband_function(kBlueGuid);
  std::map<Guid, std::set<uint16_t>> pkeys_by_guid_{{kBlueGuid, {kBlue.value()}}};
  int request_count_ = 0;
  RouterTestHarness harness_{
      {add_pci_function(make_vf_policy("blue", kBlueGuid, {kBlue, kDefault}))}};
};

TEST_F(FunctionStates, VfWithMissingFunctionReportsItsGuidAndSendsAsSharedVf) {
  EXPECT_EQ(get_reason_after(1ms), "registering");
  EXPECT_EQ(apply_function_state({.address = kFunctionAddress, .fault = "does not exist"}),
            "function_missing");
  EXPECT_EQ(harness_.get_vf("blue").view.guid, kBlueGuid);
  EXPECT_EQ(std::ranges::count(harness_.sa_guids, kBlueGuid), 0);

  const RouterTestHarness::Guest guest = harness_.attach("blue");
  EXPECT_EQ(harness_.send(guest, make_gid_address(kPeerLid, make_alias_gid(kPeerGuid)),
                          make_vendor_mad(UMAD_METHOD_GET, 1)),
            Reason::none);
  EXPECT_EQ(harness_.pop_sent_mads().at(0).address.gid_index, PhysicalGidIndex(0));
  EXPECT_EQ(harness_.send(guest, kToPeer, make_vendor_mad(UMAD_METHOD_SET, 2)),
            Reason::needs_alias);
  EXPECT_EQ(request_count_, 0);
}

TEST_F(FunctionStates, AddingFunctionToVfReleasesItsAlias) {
  harness_.configure({make_vf_policy("blue", kBlueGuid, {kBlue})});
  EXPECT_EQ(std::ranges::count(harness_.sa_guids, kBlueGuid), 1);
  harness_.configure({add_pci_function(make_vf_policy("blue", kBlueGuid, {kBlue}))});
  EXPECT_EQ(apply_function_state(healthy_function_), "");
  EXPECT_EQ(std::ranges::count(harness_.sa_guids, kBlueGuid), 0);
}

TEST_F(FunctionStates, EachHostSideErrorHasItsInactiveReason) {
  const auto apply_modified = [&](auto modify) {
    FunctionState function = healthy_function_;
    modify(function);
    return apply_function_state(function);
  };
  EXPECT_EQ(apply_function_state(healthy_function_), "");
  EXPECT_EQ(apply_modified([](auto& state) { state.fault = "is a physical function"; }),
            "function_unusable");
  EXPECT_EQ(apply_function_state(make_ethernet_function(Vlan())), "function_unusable");
  EXPECT_EQ(apply_function_state(make_infiniband_function(Guid())), "function_guid_zero");
  EXPECT_EQ(apply_function_state(make_infiniband_function(kUnsetGuid)), "function_guid_zero");
  EXPECT_EQ(apply_modified([](auto& state) { state.node_guid = kRedGuid; }),
            "function_guid_changed");
  EXPECT_EQ(apply_modified([](auto& state) { state.is_link_disabled = true; }),
            "function_link_disabled");
  EXPECT_EQ(apply_modified([](auto& state) { state.driver_guid = Guid(); }),
            "function_needs_rebind");
  EXPECT_EQ(apply_function_state(make_passed_through(make_infiniband_function(kRedGuid))),
            "function_guid_changed");
  EXPECT_TRUE(
      describe_state().ends_with("stop the guest that uses it, and run as root: madtun pci apply"));
  EXPECT_EQ(apply_function_state(make_passed_through(healthy_function_)), "");
}

TEST(EthernetFunction, RequiresVlanAndSpoofCheckingButNoAddress) {
  RouterTestHarness harness(
      {add_pci_function({.name = "web", .vlans = {Vlan(100)}, .vlan_is_imposed = true})},
      {{.link_layer = LinkLayer::ethernet, .state = LinkState::active}, {Pkey(0xffff)}});
  const auto apply_function_state = [&](const FunctionState& function) {
    harness.get_router().set_function(harness.get_vf("web").id, function, false, harness.now);
    return harness.get_vf("web").inactive_reason;
  };
  FunctionState function = make_ethernet_function(Vlan(100));
  EXPECT_EQ(apply_function_state(function), InactiveReason::none);
  EXPECT_FALSE(harness.get_vf("web").is_usable);
  function.checks_spoofing = false;
  EXPECT_EQ(apply_function_state(function), InactiveReason::function_spoof_check_off);
  function.checks_spoofing = true;
  function.driver_mac = MacAddress{2, 0, 0, 0, 0, 9};
  EXPECT_EQ(apply_function_state(function), InactiveReason::function_needs_rebind);
  function.mac = {};
  EXPECT_EQ(apply_function_state(function), InactiveReason::function_mac_missing);
  EXPECT_EQ(apply_function_state(make_ethernet_function(Vlan(7))),
            InactiveReason::function_vlan_changed);
  EXPECT_EQ(apply_function_state(make_infiniband_function(kBlueGuid)),
            InactiveReason::function_unusable);
}

TEST_F(FunctionStates, UnknownGuidIsDistinguishedFromMissingPkey) {
  pkeys_by_guid_.clear();
  EXPECT_EQ(apply_function_state(healthy_function_), "function_guid_unknown");
  pkeys_by_guid_[kBlueGuid] = {};
  EXPECT_EQ(get_reason_after(1s), "function_pkey_missing");
  pkeys_by_guid_[kBlueGuid] = {0x0010};
  EXPECT_EQ(get_reason_after(2s), "function_pkey_missing");
  EXPECT_NE(describe_state().find("has not given the function P_Key 0x8010;"), std::string::npos);
  harness_.configure({add_pci_function(make_vf_policy("blue", kBlueGuid, {Pkey(0x0010)}))});
  EXPECT_EQ(get_reason_after(1ms), "");
}

TEST_F(FunctionStates, RemovedPkeyIsDetectedWithinIntervalAndRestoredPkeyOnRecheck) {
  EXPECT_EQ(apply_function_state(healthy_function_), "");
  pkeys_by_guid_[kBlueGuid] = {};
  EXPECT_EQ(get_reason_after(PciFunctionMonitor::kCheckInterval), "function_pkey_missing");
  get_reason_after(10min);
  pkeys_by_guid_[kBlueGuid] = {kBlue.value()};
  EXPECT_EQ(apply_function_state(healthy_function_), "function_pkey_missing");
  EXPECT_EQ(apply_function_state(healthy_function_, true), "");
}

TEST_F(FunctionStates, SaTimeoutKeepsPreviousResult) {
  EXPECT_EQ(apply_function_state(healthy_function_), "");
  harness_.is_sm_responding = false;
  EXPECT_EQ(get_reason_after(2min), "no_sm");
  EXPECT_TRUE(harness_.get_vf("blue").function_sa_status->is_healthy());
  harness_.configure({});  // While a request is outstanding.
  harness_.advance_clock(5s);
  EXPECT_TRUE(harness_.get_router().get_vfs().get_all().empty());
}

TEST_F(FunctionStates, SaIsQueriedOncePerMinuteForEachPkey) {
  apply_function_state(healthy_function_);
  for (int poll_index = 0; poll_index < 300; ++poll_index) {
    get_reason_after(2s);
    apply_function_state(healthy_function_, true);
  }
  // Jitter shortens the interval by up to a quarter.
  EXPECT_GE(request_count_, 11);
  EXPECT_LE(request_count_, 14);
}

TEST_F(FunctionStates, QueriesForManyUnknownFunctionsStayWithinPortRateLimit) {
  std::vector<VfPolicy> vfs;
  for (uint64_t index = 0; index < 500; ++index) {
    vfs.push_back(
        add_pci_function(make_vf_policy(std::to_string(index), Guid(0x1000 + index), {kBlue})));
  }
  harness_.configure(vfs);
  for (const VfPolicy& vf : vfs) {
    harness_.get_router().set_function(harness_.get_vf(vf.name).id,
                                       make_infiniband_function(vf.guid), false, harness_.now);
  }
  harness_.advance_clock(200s);
  EXPECT_LE(request_count_,
            PciFunctionMonitor::kMaxBurstCount + 200s / PciFunctionMonitor::kRequestCost);
  for (const Vf* vf : harness_.get_router().get_vfs().get_all()) {
    EXPECT_EQ(vf->inactive_reason, InactiveReason::function_guid_unknown);
  }
}

}  // namespace
}  // namespace madtun
