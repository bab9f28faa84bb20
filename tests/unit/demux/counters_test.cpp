// Queueing delay counters, and the memory limit that is reported for a VF.
#include <gtest/gtest.h>

#include "tests/unit/demux/router_test_harness.hpp"

namespace madtun {
namespace {

RouterTestHarness make_harness_with_rate(uint32_t rate) {
  VfPolicy limited_policy = make_vf_policy("blue", kBlueGuid, {kBlue});
  limited_policy.rate = rate;
  return RouterTestHarness({limited_policy});
}

TEST(QueueingDelay, IsExcludedFromSaResponseTime) {
  RouterTestHarness harness = make_harness_with_rate(10);
  const RouterTestHarness::Guest blue = harness.attach("blue");
  Mad request = make_class_port_info_request();
  for (const uint64_t tid : {1, 2, 3}) {
    request.header().tid = Tid(tid);
    ASSERT_EQ(harness.send(blue, make_lid_address(kSmLid), request), Reason::none);
  }
  for (int millisecond = 0; millisecond < 300; ++millisecond) {
    const std::vector<RouterTestHarness::SentMad> sent = harness.pop_sent_mads();
    harness.advance_clock(1ms);
    for (const RouterTestHarness::SentMad& sent_request : sent)
      ASSERT_EQ(harness.respond_to(sent_request), Reason::none);
  }
  // The rate limiter allows a burst of 2 ms.
  const Counters& counters = harness.get_vf("blue").counters;
  EXPECT_EQ(counters.sa_response_times.get_count(), 3);
  EXPECT_EQ(counters.sa_response_times.total, 3ms);
  EXPECT_EQ(counters.queue_delays.get_count(), 2);
  EXPECT_EQ(counters.queue_delays.total, 98ms + 198ms);
  EXPECT_EQ(counters.throttled_time, 198ms);
  EXPECT_EQ(counters.sa_cost, 3);
}

TEST(QueueingDelay, OfSendMessagesIsCountedAsThrottledTime) {
  RouterTestHarness harness = make_harness_with_rate(10);
  const RouterTestHarness::Guest blue = harness.attach("blue");
  for (int burst = 0; burst < 2; ++burst) {
    for (const uint64_t tid : {1, 2})
      harness.send(blue, kToPeer, make_vendor_mad(UMAD_METHOD_SEND, tid));
    for (int millisecond = 0; millisecond < 300; ++millisecond) harness.advance_clock(1ms);
  }
  EXPECT_EQ(harness.get_vf("blue").counters.throttled_time, 2 * 98ms);
}

TEST(MemoryLimit, EqualsLargestPermittedAllocation) {
  for (const size_t vf_count : {1, 2, 3, 50}) {
    for (const size_t other_vfs_bytes : {0, 101, 400, 499, 700, 990}) {
      const auto budget =
          std::make_shared<MemoryBudget>(MemoryBudget{1000, vf_count, other_vfs_bytes});
      MemoryAccount account(budget);
      account.charge(5);
      EXPECT_TRUE(account.can_allocate(account.get_limit() - 5))
          << vf_count << " " << other_vfs_bytes;
      EXPECT_FALSE(account.can_allocate(account.get_limit() - 4))
          << vf_count << " " << other_vfs_bytes;
    }
  }
}

}  // namespace
}  // namespace madtun
