// Tests the detection of a hardened SA, as opposed to a slow or absent one, and the adapter probe,
// with timings and faults that cannot be reproduced with a real SM.
#include <gtest/gtest.h>

#include <algorithm>

#include "demux/sa/diagnostics/adapter_probe.hpp"
#include "tests/unit/demux/router_test_harness.hpp"

namespace madtun {
namespace {

constexpr uint64_t kSaKey = 0x5a;

class SaTrustTest : public testing::Test {
 protected:
  void SetUp() override {
    harness.should_sa_ignore = [this](const Mad& request) {
      const uint64_t key = request.view<SaHeader>().sm_key;
      return key != 0 ? key != kSaKey : is_hardened && !is_allowed_untrusted(request);
    };
    // The SA has several groups for any port GID, but none that matches a query by MGID.
    harness.sa_request_handler = [](Mad& mad) {
      if (!is_registration(mad.header()) || mad.header().method != UMAD_METHOD_GET) return false;
      const bool is_group = mad.header().attr_id == McMemberRecord::kAttribute;
      const bool has_mgid = mad.view<SaMad<McMemberRecord>>().has_components(McMemberRecord::kMgid);
      mad.convert_to_response(is_group && !has_mgid ? Status::sa_too_many_records
                                                    : Status::sa_no_records);
      return true;
    };
  }
  void configure_key(uint64_t key) {
    harness.port_policy.sm_key = key;
    harness.configure({blue});
  }
  const SaTrust& get_trust() { return harness.get_router().get_sa_trust(); }
  size_t count_aliases() const {
    return harness.sa_guids.size() - 1 - std::ranges::count(harness.sa_guids, Guid());
  }

  const ProbeResult& run_probe_for(Duration duration) {
    harness.get_router().start_probe(harness.now);
    harness.advance_clock(1ms);  // The SA responds only when the clock is advanced.
    harness.advance_clock(duration - 1ms);
    return harness.get_router().get_probe_result();
  }
  // Makes the adapter's GID table readable, with only the port's own GID in it.
  void publish_adapter_gid_table() {
    Port port = make_test_port();
    port.gids = {{make_alias_gid(kPortGuid)}};
    harness.set_port(port);
  }

  bool is_hardened = false;
  VfPolicy blue = make_vf_policy("blue", kBlueGuid, {kBlue});
  RouterTestHarness harness{{blue}};
};

TEST_F(SaTrustTest, SmOutageIsNotDetectedAsHardenedSaOrWrongKey) {
  for (const uint64_t key : {uint64_t{0}, kSaKey}) {
    configure_key(key);
    for (Duration outage = 100ms; outage < 6s; outage += 130ms) {
      harness.is_sm_responding = false;
      harness.get_router().on_sm_changed(harness.now);
      for (const Time end = harness.now + outage + 5s; harness.now < end;
           harness.advance_clock(10ms)) {
        harness.is_sm_responding = harness.now >= end - 5s;
        ASSERT_EQ(get_trust().is_hardened, false) << outage / 1ms;
        ASSERT_NE(get_trust().key, SaTrust::Key::rejected) << outage / 1ms;
        ASSERT_TRUE(harness.get_vf("blue").is_usable) << outage / 1ms;
      }
      EXPECT_EQ(harness.get_vf("blue").inactive_reason, InactiveReason::none);
    }
  }
}

TEST_F(SaTrustTest, HardeningChangeIsDetectedWithinCheckInterval) {
  constexpr Duration kMaxDetectionDelay = TrustDetector::kCheckInterval + 5s;
  for (const uint64_t key : {uint64_t{0}, kSaKey}) {
    configure_key(key);
    for (const bool expected_hardened : {true, false}) {
      is_hardened = expected_hardened;
      harness.advance_clock(kMaxDetectionDelay);
      EXPECT_EQ(get_trust().is_hardened, expected_hardened);
      EXPECT_EQ(harness.get_vf("blue").inactive_reason, InactiveReason::none);
    }
  }
}

TEST_F(SaTrustTest, RejectedKeyIsSentOnlyInPeriodicChecks) {
  configure_key(kSaKey + 1);
  harness.advance_clock(1min);
  EXPECT_EQ(get_trust().key, SaTrust::Key::rejected);
  harness.internal_requests.clear();
  harness.advance_clock(2 * TrustDetector::kCheckInterval);
  const auto has_key = [](const Mad& mad) { return mad.view<SaHeader>().sm_key != 0; };
  // Two attempts in each check. With jitter, the period has two or three checks.
  EXPECT_GE(std::ranges::count_if(harness.internal_requests, has_key), 4);
  EXPECT_LE(std::ranges::count_if(harness.internal_requests, has_key), 6);
}

TEST_F(SaTrustTest, HostSlotsAreNotModifiedWithoutKey) {
  is_hardened = true;
  for (size_t slot = 1; slot < 12; ++slot) harness.sa_guids[slot] = Guid(0x900 + slot);
  std::vector<Guid> expected = harness.sa_guids;
  expected[12] = kBlueGuid;
  harness.restart({blue});
  harness.advance_clock(4s);
  EXPECT_EQ(harness.sa_guids, expected);
  EXPECT_EQ(harness.get_router().get_guid_table(), expected);
}

TEST_F(SaTrustTest, AliasStaysActiveWhenUntrustedTableReadTimesOut) {
  is_hardened = true;
  harness.restart({blue});
  harness.advance_clock(10s);
  harness.should_sa_ignore = [previous_filter = harness.should_sa_ignore](const Mad& request) {
    return request.header().attr_id == GuidInfoRecord::kAttribute || previous_filter(request);
  };
  harness.advance_clock(2 * AliasReconciler::kReadInterval);
  EXPECT_EQ(harness.get_vf("blue").inactive_reason, InactiveReason::none);
  harness.sa_guids[1] = {};
  harness.advance_clock(10s);
  EXPECT_EQ(harness.get_vf("blue").inactive_reason, InactiveReason::sa_key_missing);
  EXPECT_FALSE(harness.get_vf("blue").is_usable);
}

TEST_F(SaTrustTest, UnconfirmedGroupWithoutMgidCountsTowardsQuota) {
  is_hardened = true;
  blue.max_groups = 1;
  harness.restart({blue});
  harness.advance_clock(4s);
  const Mad create_request =
      make_sa_request(UMAD_METHOD_SET, McMemberRecord::kPortGid | McMemberRecord::kPkey,
                      McMemberRecord{.portgid = make_alias_gid(kBlueGuid), .pkey = kBlue});
  ASSERT_EQ(harness.send(harness.attach("blue"), make_lid_address(kSmLid), create_request, 1ms),
            Reason::none);
  EXPECT_EQ(harness.pop_sent_mads().at(0).timeout, SaClient::kMaxTimeout);
  harness.advance_clock(1min);
  EXPECT_EQ(harness.send(harness.attach("blue"), make_lid_address(kSmLid), create_request),
            Reason::over_quota);
}

TEST_F(SaTrustTest, ProbeDetectsAliasMissingFromAdapter) {
  publish_adapter_gid_table();
  const ProbeResult& result = run_probe_for(10s);
  EXPECT_FALSE(result.is_running);
  EXPECT_EQ(result.alias_error, InactiveReason::none);
  EXPECT_EQ(result.is_in_adapter, false);
  EXPECT_EQ(count_aliases(), 1);
  EXPECT_EQ(harness.get_router().save().aliases.size(), 1);
  EXPECT_TRUE(harness.is_stored_state_current());
}

TEST_F(SaTrustTest, ProbeAliasIsStoredBeforeRegistration) {
  harness.is_disk_writable = false;
  EXPECT_TRUE(run_probe_for(5s).is_running);
  EXPECT_EQ(count_aliases(), 1);
  harness.advance_clock(2s);
  EXPECT_FALSE(harness.get_router().get_probe_result().is_running);
  EXPECT_EQ(harness.get_router().save().aliases.size(), 1);
}

TEST_F(SaTrustTest, ProbeCompletesDuringSmOutageAndAliasIsReleasedAfterIt) {
  publish_adapter_gid_table();
  EXPECT_TRUE(run_probe_for(1s).is_running);
  EXPECT_EQ(count_aliases(), 2);
  harness.is_sm_responding = false;
  harness.advance_clock(15s);
  EXPECT_FALSE(harness.get_router().get_probe_result().is_running);
  EXPECT_FALSE(harness.get_router().get_probe_result().is_released);
  harness.is_sm_responding = true;
  harness.advance_clock(10s);
  EXPECT_EQ(count_aliases(), 1);
}

}  // namespace
}  // namespace madtun
