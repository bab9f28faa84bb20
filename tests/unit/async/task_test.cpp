#include "async/task.hpp"

#include <gtest/gtest.h>

#include <vector>

#include "async/wait.hpp"

namespace madtun {
namespace {

class TaskTest : public testing::Test {
 protected:
  Task<int> return_at(Time time, int value) {
    co_await SleepUntil(timers_, time);
    co_return value;
  }
  template <class Awaitable>
  Task<> record_result(Awaitable awaitable) {
    results_.push_back(co_await awaitable);
  }

  TimerQueue timers_;
  Condition condition_{timers_};
  std::vector<int> results_;
  TaskGroup tasks_;
};

TEST_F(TaskTest, NestedTaskReturnsValueAtDeadline) {
  Task<> task = record_result(return_at(Time(2s), 7));
  task.start();
  timers_.run_expired(Time(1s));
  EXPECT_TRUE(task.is_running());
  timers_.run_expired(Time(2s));
  EXPECT_FALSE(task.is_running());
  EXPECT_EQ(results_, std::vector{7});
}

TEST_F(TaskTest, ConditionResumesFromTimerQueueOnlyWhenPredicateHolds) {
  bool is_ready = false;
  tasks_.start(record_result(condition_.wait_until([&] { return is_ready; })));
  condition_.notify_all();
  timers_.run_expired(Time(1s));
  is_ready = true;
  condition_.notify_all();
  EXPECT_TRUE(results_.empty());
  timers_.run_expired(Time(1s));
  EXPECT_EQ(results_, std::vector{1});
}

TEST_F(TaskTest, ConditionReturnsFalseAtDeadline) {
  tasks_.start(record_result(condition_.wait_until([] { return false; }, Time(1s))));
  timers_.run_expired(Time(1s));
  EXPECT_EQ(results_, std::vector{0});
}

TEST_F(TaskTest, FutureDeliversValueSetBeforeOrAfterAwait) {
  Future<int> early(timers_), late(timers_);
  early.get_promise().set_value(1);
  const Promise<int> promise = late.get_promise();
  tasks_.start(record_result(std::move(late)));
  tasks_.start(record_result(std::move(early)));
  promise.set_value(2);
  timers_.run_expired(Time(1s));
  EXPECT_EQ(results_, (std::vector{1, 2}));
}

TEST_F(TaskTest, DestructionCancelsEveryKindOfWaitBeforeAndAfterNotification) {
  for (const bool is_notified : {false, true}) {
    Future<int> future(timers_);
    const Promise<int> promise = future.get_promise();
    tasks_.start(record_result(std::move(future)));
    tasks_.start(record_result(return_at(Time(1s), 1)));
    tasks_.start(record_result(condition_.wait_until([] { return false; }, Time(1s))));
    if (is_notified) {
      promise.set_value(1);
      condition_.notify_all();
    }
    tasks_.cancel_all();
    EXPECT_TRUE(promise.is_cancelled());
    promise.set_value(1);
    condition_.notify_all();
    EXPECT_EQ(timers_.get_next_deadline(), kNever);
  }
  EXPECT_TRUE(results_.empty());
}

}  // namespace
}  // namespace madtun
