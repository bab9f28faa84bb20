#include "daemon/runtime/job_thread.hpp"

#include <gtest/gtest.h>

#include <future>

namespace madtun {
namespace {

TEST(JobThread, StopRunsTheQueuedJobsEvenIfOneThrows) {
  JobThread thread("test");
  int run_count = 0;
  thread.post([] { throw std::runtime_error("the first job fails"); });
  for (int index = 0; index < 1000; ++index) thread.post([&] { ++run_count; });
  thread.stop();
  EXPECT_EQ(run_count, 1000);
}

TEST(JobThread, CancelWaitsForTheCurrentJobAndDiscardsTheQueuedOnes) {
  JobThread thread("test");
  std::promise<void> started;
  std::string order;
  thread.post([&] {
    thread.post([&] { order += 'b'; });
    started.set_value();
    while (thread.count_queued() != 0) std::this_thread::yield();
    order += 'a';
  });
  started.get_future().wait();
  thread.cancel();
  EXPECT_EQ(order, "a");
}

TEST(JobThread, PeriodicJobRunsWhileTheQueueIsEmpty) {
  std::promise<void> finished;
  int run_count = 0;
  const auto count_run = [&] {
    if (++run_count == 3) finished.set_value();
  };
  const JobThread thread("test", count_run, 1ms);
  EXPECT_EQ(finished.get_future().wait_for(60s), std::future_status::ready);
}

}  // namespace
}  // namespace madtun
