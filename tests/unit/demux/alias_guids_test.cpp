#include <gtest/gtest.h>

#include <algorithm>

#include "demux/sa/aliases/alias_reconciler.hpp"
#include "tests/unit/demux/router_test_harness.hpp"

namespace madtun {
namespace {

const VfPolicy kConfiguredVf = make_vf_policy("configured", kBlueGuid, {kBlue});
const VfPolicy kGeneratedVf = make_vf_policy("auto", {}, {kRed});
const VfPolicy kAssignedVf{.name = "sm", .guid_mode = GuidMode::assigned, .pkeys = {kDefault}};
// The longest time from the release of a duplicate GUID to its registration, if no guest runs.
constexpr Duration kMaxTakeoverDelay = AliasRetry::kMaxDelay + AliasReconciler::kOwnerGracePeriod;

bool is_registered(const RouterTestHarness& harness, Guid guid) {
  return std::ranges::count(harness.sa_guids, guid) == 1;
}

auto count_aliases(const RouterTestHarness& harness) {
  return harness.sa_guids.size() - 1 - std::ranges::count(harness.sa_guids, Guid());
}

bool is_lookup(const Mad& mad) {
  return mad.header().attr_id == PathRecord::kAttribute &&
         mad.view<SaMad<PathRecord>>().record.dgid == make_alias_gid(kBlueGuid);
}

void clear_aliases(RouterTestHarness& harness) {
  std::fill(harness.sa_guids.begin() + 1, harness.sa_guids.end(), Guid());
}

TEST(AliasGuids, VfCannotSendUntilAliasIsRegistered) {
  RouterTestHarness harness({});
  harness.is_sm_responding = false;
  harness.configure({kConfiguredVf});
  EXPECT_EQ(harness.get_vf("configured").inactive_reason, InactiveReason::registering);
  EXPECT_EQ(harness.get_vf("configured").view.state, LinkState::init);
  EXPECT_EQ(harness.send(harness.attach("configured"), make_lid_address(kPeerLid),
                         make_vendor_mad(UMAD_METHOD_GET, 1)),
            Reason::vf_not_active);
  harness.advance_clock(3s);
  EXPECT_EQ(harness.get_vf("configured").inactive_reason, InactiveReason::no_sm);
  harness.is_sm_responding = true;
  harness.advance_clock(TrustDetector::kMaxPingTimeout);
  EXPECT_EQ(harness.get_vf("configured").inactive_reason, InactiveReason::none);
  EXPECT_EQ(harness.get_vf("configured").view.node_guid, kBlueGuid);
}

TEST(AliasGuids, VfStaysActiveAndCanSendWhileSmIsSilent) {
  RouterTestHarness harness({kConfiguredVf});
  harness.is_sm_responding = false;
  harness.advance_clock(10s);
  const VfStateInfo state_info = get_vf_state_info(harness.get_vf("configured"), make_test_port());
  EXPECT_EQ(state_info.state, "active");
  EXPECT_EQ(state_info.reason, "no_sm");
  EXPECT_EQ(harness.send(harness.attach("configured"), make_lid_address(kPeerLid),
                         make_vendor_mad(UMAD_METHOD_GET, 1)),
            Reason::none);
}

TEST(AliasGuids, SameGuidsAreRegisteredAfterSmRestart) {
  RouterTestHarness harness({kGeneratedVf, kConfiguredVf});
  const std::vector<Guid> expected_guids = harness.sa_guids;
  clear_aliases(harness);
  harness.advance_clock(AliasReconciler::kAuditInterval);
  EXPECT_EQ(harness.sa_guids, expected_guids);
}

TEST(AliasGuids, AliasIsRegisteredAgainAfterLinkFlap) {
  RouterTestHarness harness({kConfiguredVf});
  Port port = make_test_port();
  port.state = LinkState::down;
  harness.set_port(port);
  EXPECT_EQ(harness.get_vf("configured").inactive_reason, InactiveReason::link_down);
  harness.sa_guids[1] = {};
  harness.set_port(make_test_port());
  EXPECT_TRUE(is_registered(harness, kBlueGuid));
  EXPECT_EQ(harness.get_vf("configured").inactive_reason, InactiveReason::none);
}

TEST(AliasGuids, DuplicateGuidIsRetriedWithBackoffUntilReleased) {
  RouterTestHarness harness({});
  harness.remote_guids = {kBlueGuid};
  harness.configure({kConfiguredVf, kGeneratedVf});
  EXPECT_EQ(harness.get_vf("configured").inactive_reason, InactiveReason::duplicate_guid);
  EXPECT_EQ(harness.get_vf("auto").inactive_reason, InactiveReason::none);
  harness.internal_requests.clear();
  harness.advance_clock(30s);
  // After 1, 3, 7, 15, 23, 31 and 39 s, each up to a quarter earlier.
  EXPECT_GE(std::ranges::count_if(harness.internal_requests, is_lookup), 5);
  EXPECT_LE(std::ranges::count_if(harness.internal_requests, is_lookup), 7);
  harness.remote_guids.clear();
  harness.advance_clock(kMaxTakeoverDelay);
  EXPECT_EQ(harness.get_vf("configured").inactive_reason, InactiveReason::none);
}

// One VF whose GUID is registered by another port. `has_path` is whether the local port has a path
// to that port.
struct HandoverHarness : RouterTestHarness {
  explicit HandoverHarness(bool has_path) : RouterTestHarness({}) {
    remote_guids = {kBlueGuid};
    sa_request_handler = [this, has_path](Mad& mad) {
      if (!is_lookup(mad) || (has_path && !remote_guids.empty())) return false;
      mad.convert_to_response(Status::sa_no_records);
      return true;
    };
    configure({kConfiguredVf});
    advance_clock(20s);
    internal_requests.clear();
  }
  void set_guests(GuestPresence guests) {
    get_router().set_guests(get_vf("configured").id, guests, now);
    advance_clock(1us);  // The SA responds to the resulting query before it times out.
  }
  bool is_awaiting_handover() { return get_router().is_awaiting_handover(get_vf("configured")); }
  auto count_lookups() const { return std::ranges::count_if(internal_requests, is_lookup); }
  auto count_sets() const {
    return std::ranges::count_if(
        internal_requests, [](const Mad& mad) { return mad.header().method == UMAD_METHOD_SET; });
  }
};

TEST(AliasGuids, HandoverToRunningGuestCompletesWithin300MsOfRelease) {
  for (const bool has_path : {true, false}) {
    for (Duration delay = 1ms; delay < (has_path ? 4min : 10s); delay *= 3) {
      HandoverHarness harness(has_path);
      harness.set_guests(GuestPresence::running);
      harness.advance_clock(delay);
      EXPECT_EQ(harness.get_vf("configured").inactive_reason, InactiveReason::duplicate_guid);
      harness.remote_guids.clear();
      harness.advance_clock(300ms);
      EXPECT_EQ(harness.get_vf("configured").inactive_reason, InactiveReason::none);
      EXPECT_TRUE(!has_path || harness.count_sets() == 1);
    }
  }
}

TEST(AliasGuids, HandoverUsesOrdinaryBackoffUntilGuestRuns) {
  HandoverHarness harness(true);
  EXPECT_FALSE(harness.is_awaiting_handover());
  harness.set_guests(GuestPresence::connected);
  harness.advance_clock(8min);
  EXPECT_TRUE(harness.is_awaiting_handover());
  EXPECT_EQ(harness.count_sets(), 0);
  // One query every 6 to 8 s. Without jitter there would be exactly 60.
  EXPECT_GT(harness.count_lookups(), 60);
  EXPECT_LE(harness.count_lookups(), 80);
}

TEST(AliasGuids, AuditDetectsGuidThatAnotherPortRegisteredAfterSmRestart) {
  RouterTestHarness harness({kConfiguredVf});
  clear_aliases(harness);
  harness.remote_guids = {kBlueGuid};
  harness.advance_clock(AliasReconciler::kAuditInterval);
  EXPECT_EQ(harness.get_vf("configured").inactive_reason, InactiveReason::duplicate_guid);
}

// The SM restarts at `start_time`, and is silent for `outage`. The owner then takes two audits.
void expect_owner_keeps_guid(HandoverHarness& harness, Duration start_time, Duration outage) {
  harness.advance_clock(start_time);
  harness.is_sm_responding = false;
  harness.advance_clock(outage);
  harness.is_sm_responding = true;
  harness.remote_guids.clear();
  harness.advance_clock(2 * AliasReconciler::kAuditInterval);
  EXPECT_FALSE(is_registered(harness, kBlueGuid)) << "restart at " << start_time / 1ms << " ms";
}

TEST(AliasGuids, WaitingHostLeavesGuidToOwnerAfterUndetectedSmRestart) {
  for (const GuestPresence guests : {GuestPresence::none, GuestPresence::connected}) {
    for (Duration start_time = 0s; start_time < 16s; start_time += 700ms) {
      HandoverHarness harness(true);
      harness.set_guests(guests);
      expect_owner_keeps_guid(harness, start_time, 0s);
    }
  }
}

TEST(AliasGuids, WaitingHostLeavesGuidToOwnerAfterSmOutage) {
  for (const GuestPresence guests : {GuestPresence::connected, GuestPresence::running}) {
    for (const bool has_path : {true, false}) {
      for (Duration start_time = 0s; start_time < 16s; start_time += 700ms) {
        HandoverHarness harness(has_path);
        harness.set_guests(guests);
        expect_owner_keeps_guid(harness, start_time, 3s);
        harness.advance_clock(2 * kMaxTakeoverDelay);  // The owner does not return.
        EXPECT_TRUE(is_registered(harness, kBlueGuid));
      }
    }
  }
}

TEST(AliasGuids, HandoverBudgetIsNotResetWhenGuestReattaches) {
  for (const bool has_path : {true, false}) {
    HandoverHarness harness(has_path);
    for (int iteration = 0; iteration < 4000; ++iteration) {
      harness.set_guests(GuestPresence::none);
      harness.set_guests(GuestPresence::running);
      harness.advance_clock(20ms);
    }
    EXPECT_FALSE(harness.is_awaiting_handover());
    // The ordinary back-off sends one of each every 6 s at most.
    EXPECT_LE(harness.count_lookups(), 1200 + 14);
    EXPECT_LE(harness.count_sets(), 60 + 14);
    harness.remote_guids.clear();
    harness.advance_clock(kMaxTakeoverDelay);
    EXPECT_EQ(harness.get_vf("configured").inactive_reason, InactiveReason::none);
  }
}

TEST(AliasGuids, RefusedRegistrationIsRetried) {
  RouterTestHarness harness({});
  harness.sm_allows_aliases = false;
  harness.configure({kConfiguredVf, kGeneratedVf});
  for (const char* name : {"configured", "auto"}) {
    EXPECT_EQ(harness.get_vf(name).inactive_reason, InactiveReason::guid_refused);
  }
  harness.sm_allows_aliases = true;
  harness.advance_clock(1s);
  for (const char* name : {"configured", "auto"})
    EXPECT_EQ(harness.get_vf(name).inactive_reason, InactiveReason::none);
}

TEST(AliasGuids, HostSlotsAreNotModifiedWhenTableIsFull) {
  RouterTestHarness harness({});
  for (size_t slot = 1; slot < harness.sa_guids.size(); ++slot)
    harness.sa_guids[slot] = Guid(0x900 + slot);
  const std::vector<Guid> host_guids = harness.sa_guids;
  harness.configure({kConfiguredVf});
  EXPECT_EQ(harness.get_vf("configured").inactive_reason, InactiveReason::guid_table_full);
  EXPECT_EQ(harness.sa_guids, host_guids);
  harness.sa_guids[9] = {};
  harness.advance_clock(AliasReconciler::kReadInterval + AliasReconciler::kAuditInterval);
  EXPECT_EQ(harness.sa_guids[9], kBlueGuid);
  harness.configure({});
  EXPECT_EQ(count_aliases(harness), 14);
}

// The table has one alias slot. VF "auto" holds it, and the VF before it in the order has none.
struct FullTableHarness : RouterTestHarness {
  FullTableHarness() : RouterTestHarness({}) {
    for (size_t slot = 2; slot < sa_guids.size(); ++slot) sa_guids[slot] = Guid(0x900 + slot);
    vfs[0].guid_mode = GuidMode::shared;
    configure(vfs);
    vfs[0] = kConfiguredVf;
    configure(vfs);
    expect_same_holder();
  }
  void expect_same_holder() {
    advance_clock(10s);
    EXPECT_EQ(get_vf("auto").inactive_reason, InactiveReason::none);
    EXPECT_EQ(get_vf("configured").inactive_reason, InactiveReason::guid_table_full);
    EXPECT_TRUE(is_stored_state_current());
  }

  std::vector<VfPolicy> vfs{kConfiguredVf, kGeneratedVf};
};

TEST(AliasGuids, SlotHolderKeepsSlotAfterSmRestartAndReboot) {
  FullTableHarness harness;
  harness.sa_guids[1] = {};
  harness.expect_same_holder();
  harness.sa_guids[1] = {};
  harness.restart(harness.vfs);
  harness.expect_same_holder();
}

TEST(AliasGuids, SlotStaysFreeWhileHolderRetries) {
  FullTableHarness harness;
  harness.sa_guids[1] = {};
  harness.sm_allows_aliases = false;
  harness.advance_clock(20s);
  EXPECT_EQ(harness.get_vf("configured").inactive_reason, InactiveReason::guid_table_full);
  harness.sm_allows_aliases = true;
  harness.expect_same_holder();
}

TEST(AliasGuids, HolderLosesSlotIfAnotherPortHasItsGuid) {
  FullTableHarness harness;
  harness.remote_guids = {std::exchange(harness.sa_guids[1], {})};
  harness.advance_clock(10s);
  EXPECT_EQ(harness.sa_guids[1], kBlueGuid);
  harness.sa_guids[1] = {};
  harness.remote_guids.clear();
  harness.restart({kGeneratedVf, kConfiguredVf});
  EXPECT_EQ(harness.sa_guids[1], kBlueGuid);
}

TEST(AliasGuids, RestartKeepsGuidsAndReleasesThoseOfRemovedVfs) {
  RouterTestHarness harness({kGeneratedVf, kConfiguredVf});
  const Guid generated_guid = harness.get_vf("auto").view.guid;
  harness.restart({kGeneratedVf});
  EXPECT_EQ(harness.get_vf("auto").view.guid, generated_guid);
  EXPECT_TRUE(is_registered(harness, generated_guid));
  EXPECT_EQ(count_aliases(harness), 1);
  EXPECT_EQ(harness.get_router().save().aliases.size(), 1);
}

TEST(AliasGuids, GuidChangeReleasesPreviousGuid) {
  RouterTestHarness harness({kConfiguredVf});
  harness.configure({make_vf_policy("configured", kRedGuid, {kBlue})});
  EXPECT_TRUE(is_registered(harness, kRedGuid));
  EXPECT_EQ(count_aliases(harness), 1);
}

TEST(AliasGuids, GuidIsStoredBeforeRegistration) {
  RouterTestHarness harness({});
  harness.is_disk_writable = false;
  harness.configure({kGeneratedVf, kAssignedVf, kConfiguredVf});
  harness.advance_clock(10s);
  EXPECT_EQ(count_aliases(harness), 1);
  EXPECT_EQ(harness.get_vf("auto").inactive_reason, InactiveReason::registering);
  harness.is_disk_writable = true;
  harness.advance_clock(1ms);
  EXPECT_EQ(count_aliases(harness), 3);
  EXPECT_EQ(harness.get_vf("auto").view.guid.value() >> 56, 0x02);
  EXPECT_TRUE(harness.is_stored_state_current());
}

TEST(AliasGuids, KillBeforeAssignedGuidIsStoredLeaksNoSlot) {
  for (const bool is_vf_kept : {true, false}) {
    RouterTestHarness harness({});
    harness.sa_guids[1] = Guid(0x1405);
    const PersistentState stored_state{{{"sm", {}, PersistentState::Alias::Origin::assigned, 1}}};
    harness.restart(is_vf_kept ? std::vector{kAssignedVf} : std::vector<VfPolicy>(), stored_state);
    EXPECT_EQ(count_aliases(harness), is_vf_kept ? 1 : 0);
    EXPECT_EQ(is_registered(harness, Guid(0x1405)), is_vf_kept);
    EXPECT_EQ(harness.get_router().has_aliases(), is_vf_kept);
    EXPECT_TRUE(harness.is_stored_state_current());
  }
}

TEST(AliasGuids, AssignedGuidIsKeptUntilAnotherPortRegistersIt) {
  for (const VfPolicy& vf : {kGeneratedVf, kAssignedVf}) {
    RouterTestHarness harness({});
    const Guid old_guid(0x1405);
    harness.restart({vf}, {{{vf.name, old_guid, PersistentState::Alias::Origin::assigned}}});
    EXPECT_EQ(harness.get_vf(vf.name).get_gid().guid, old_guid);
    harness.sa_guids[1] = {};
    harness.remote_guids = {old_guid};
    harness.advance_clock(AliasReconciler::kAuditInterval);
    EXPECT_EQ(harness.get_vf(vf.name).inactive_reason, InactiveReason::duplicate_guid);
    harness.advance_clock(10s);
    EXPECT_EQ(harness.get_vf(vf.name).inactive_reason, InactiveReason::none);
    EXPECT_EQ(count_aliases(harness), 1);
    EXPECT_FALSE(is_registered(harness, old_guid));
  }
}

TEST(AliasGuids, TableIsReadOncePerMinuteInSteadyState) {
  RouterTestHarness harness({kGeneratedVf, kConfiguredVf});
  harness.internal_requests.clear();
  harness.advance_clock(2 * AliasReconciler::kReadInterval);
  const auto is_table_read = [](const Mad& mad) {
    return mad.header().attr_id == GuidInfoRecord::kAttribute;
  };
  EXPECT_EQ(std::ranges::count_if(harness.internal_requests, is_table_read), 2);
  // An audit every 1.5 to 2 s. Without jitter there would be exactly 60.
  EXPECT_GT(harness.internal_requests.size(), 60);
  EXPECT_LE(harness.internal_requests.size(), 80);
}

TEST(AliasGuids, UnexpectedChangeOfAdapterTableCausesOneTableRead) {
  RouterTestHarness harness({kConfiguredVf});
  const auto update_adapter = [&] {
    Port port = make_test_port();
    for (const Guid guid : harness.sa_guids) port.gids.push_back({make_alias_gid(guid)});
    harness.set_port(port);
  };
  update_adapter();
  harness.configure({kConfiguredVf, kGeneratedVf});
  harness.internal_requests.clear();
  update_adapter();
  EXPECT_TRUE(harness.internal_requests.empty());
  clear_aliases(harness);
  update_adapter();
  EXPECT_EQ(count_aliases(harness), 2);
}

TEST(AliasGuids, ConfiguredGuidOverridesAnotherVfsGeneratedGuid) {
  RouterTestHarness harness({kGeneratedVf});
  const Guid generated_guid = harness.get_vf("auto").view.guid;
  harness.configure({kGeneratedVf, make_vf_policy("configured", generated_guid, {kBlue})});
  EXPECT_EQ(harness.get_vf("configured").get_gid().guid, generated_guid);
  EXPECT_NE(harness.get_vf("auto").get_gid().guid, generated_guid);
  EXPECT_EQ(count_aliases(harness), 2);
}

}  // namespace
}  // namespace madtun
