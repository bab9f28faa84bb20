#include "async/timer_queue.hpp"

#include <gtest/gtest.h>

#include <deque>
#include <map>
#include <memory>
#include <random>
#include <ranges>
#include <set>

#include "async/backoff.hpp"

namespace madtun {
namespace {

TEST(TimerQueue, RandomOperationsMatchSortedModel) {
  std::mt19937 random(1);
  TimerQueue queue;
  std::vector<size_t> expired;
  std::deque<CallbackTimer> timers;
  for (size_t index = 0; index < 50; ++index) {
    timers.emplace_back(queue, [&, index] { expired.push_back(index); });
  }
  std::multimap<Time, size_t> model;
  for (Time now{1s}; now < Time(6s); now += 1ms) {
    const size_t index = random() % timers.size();
    const Time deadline = random() % 4 == 0 ? kNever : now + Milliseconds(random() % 40);
    timers[index].set(deadline);
    ASSERT_EQ(timers[index].get_deadline(), deadline);
    std::erase_if(model, [&](const auto& entry) { return entry.second == index; });
    if (deadline != kNever) model.emplace(deadline, index);

    const std::ranges::subrange due(model.begin(), model.upper_bound(now));
    expired.clear();
    queue.run_expired(now);
    ASSERT_EQ(expired, due | std::views::values | std::ranges::to<std::vector>());
    model.erase(due.begin(), due.end());
    ASSERT_EQ(queue.get_next_deadline(), model.empty() ? kNever : model.begin()->first);
  }
}

TEST(TimerQueue, TimerThatResetsItselfRunsOncePerCall) {
  TimerQueue queue;
  int run_count = 0;
  CallbackTimer timer(queue, [&] {
    ++run_count;
    timer.set(kImmediately);
  });
  timer.set(kImmediately);
  queue.run_expired(Time(1s));
  queue.run_expired(Time(1s));
  EXPECT_EQ(run_count, 2);
}

TEST(TimerQueue, MaxCountLeavesRemainingTimersSet) {
  TimerQueue queue;
  CallbackTimer first(queue, [] {}), second(queue, [] {});
  first.set(Time(1s));
  second.set(Time(1s));
  queue.run_expired(Time(1s), 1);
  EXPECT_FALSE(first.is_set());
  EXPECT_TRUE(second.is_set());
}

TEST(TimerQueue, DestroyedTimerDoesNotRun) {
  TimerQueue queue;
  auto second = std::make_unique<CallbackTimer>(queue, [] { ADD_FAILURE(); });
  CallbackTimer first(queue, [&] { second.reset(); });
  first.set(Time(1s));
  second->set(Time(2s));
  queue.run_expired(Time(2s));
  EXPECT_EQ(queue.get_next_deadline(), kNever);
}

TEST(ExponentialBackoff, DelayDoublesUpToMaximumAndResets) {
  ExponentialBackoff backoff(1s, 5s);
  for (const Duration expected : {1s, 2s, 4s, 5s, 5s}) EXPECT_EQ(backoff.next_delay(0), expected);
  backoff.reset();
  EXPECT_EQ(backoff.next_delay(0), 1s);
}

TEST(ExponentialBackoff, JitterSpreadsDelaysOverLastQuarter) {
  std::mt19937 random(1);
  ExponentialBackoff backoff(4s, 4s);
  std::set<Duration> delays;
  for (int count = 0; count < 1000; ++count) {
    delays.insert(backoff.next_delay(static_cast<uint32_t>(random())));
  }
  EXPECT_GT(delays.size(), 200U);
  EXPECT_GT(*delays.begin(), 3s);
  EXPECT_LE(*delays.rbegin(), 4s);
}

}  // namespace
}  // namespace madtun
