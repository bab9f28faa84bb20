// The services' requests to the SA, counted in a small fleet whose SA is as busy as a large one's.
#include "tests/fleet/fleet.hpp"

#include <gtest/gtest.h>

namespace madtun::fleet {
namespace {

constexpr size_t kHostCount = 40;
constexpr double kLargeFleetFactor = 10'000.0 / kHostCount;

double count_requests_per_host(Fleet& fleet, Duration period) {
  const uint64_t initial_count = fleet.get_request_count();
  fleet.run_for(period);
  return static_cast<double>(fleet.get_request_count() - initial_count) / kHostCount;
}

Duration measure_sa_cpu_time(Fleet& fleet, Duration period) {
  const Duration initial_time = fleet.get_sa_cpu_time();
  fleet.run_for(period);
  return fleet.get_sa_cpu_time() - initial_time;
}

TEST(Fleet, IdleHostWithSmEventsSendsUnderTenRequestsAMinute) {
  Fleet fleet({.host_count = kHostCount, .has_sm_events = true});
  EXPECT_LT(count_requests_per_host(fleet, 20min) / 20, 4);
}

TEST(Fleet, VfThatWaitsForASlotCostsTheSaNothing) {
  Fleet idle_fleet({.host_count = kHostCount, .group_count = 0});
  Fleet full_fleet({.host_count = kHostCount, .vf_count = 8, .group_count = 0});
  EXPECT_LE(measure_sa_cpu_time(full_fleet, 2min), measure_sa_cpu_time(idle_fleet, 2min) * 1.02);
}

TEST(Fleet, SilentSaGetsFewerRequestsThanARespondingOne) {
  Fleet fleet({.host_count = kHostCount, .group_count = 0});
  fleet.restart_sm(1h);
  EXPECT_LE(count_requests_per_host(fleet, 20s), 7);
  EXPECT_LE(count_requests_per_host(fleet, 1min), 10);
  EXPECT_EQ(fleet.get_deactivation_count(), 0);
}

TEST(Fleet, StallLeavesVfsActiveAndLoadIsIdleAfterThirtySeconds) {
  Fleet fleet({.host_count = kHostCount, .group_count = 1, .cost_factor = kLargeFleetFactor});
  const Duration idle_time = measure_sa_cpu_time(fleet, 2min) / 2;
  for (const Duration stall : {4s, 20s}) {
    fleet.stall_sa(stall);
    fleet.run_for(stall + 30s);
    EXPECT_LE(measure_sa_cpu_time(fleet, 1min), idle_time * 1.1);
    EXPECT_EQ(fleet.get_deactivation_count(), 0);
  }
}

TEST(Fleet, SmRestartCostsAtMostFiftyRequestsForSevenVfsOfFourGroups) {
  for (const bool has_sm_events : {false, true}) {
    Fleet fleet({.host_count = kHostCount, .has_sm_events = has_sm_events});
    fleet.restart_sm(3s);
    EXPECT_LE(count_requests_per_host(fleet, 15s), 50) << "has_sm_events " << has_sm_events;
    EXPECT_TRUE(fleet.is_converged());
  }
}

TEST(Fleet, ConvergesAfterRandomStallsRestartsAndLoss) {
  for (uint32_t seed = 1; seed <= 4; ++seed) {
    Fleet fleet({.host_count = 10,
                 .has_sm_events = seed % 2 == 0,
                 .cost_factor = 4 * kLargeFleetFactor,
                 .seed = seed});
    std::mt19937 random(seed);
    for (int step = 0; step < 10; ++step) {
      fleet.set_loss_rate(static_cast<double>(random() % 3) / 10);
      const Duration duration = 100ms * (random() % 200);
      if (random() % 2 == 0) {
        fleet.stall_sa(duration);
      } else {
        fleet.restart_sm(duration);
      }
      fleet.run_for(duration + 100ms * (random() % 300));
    }
    fleet.set_loss_rate(0);
    EXPECT_TRUE(fleet.run_until([&] { return fleet.is_converged(); }, 3min)) << "seed " << seed;
  }
}

}  // namespace
}  // namespace madtun::fleet
