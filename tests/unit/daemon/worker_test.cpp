#include "daemon/runtime/worker.hpp"

#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include <future>

namespace madtun {
namespace {

TEST(Worker, UrgentJobsRunFirstInFifoOrder) {
  EventLoop loop;
  Worker worker(loop, "test");
  std::promise<void> all_posted;
  std::string order;
  const auto make_job = [&](char letter) {
    return [&order, letter] { return Json(order += letter); };
  };
  std::promise<void> first_job_started;
  worker.post([&] {
    first_job_started.set_value();
    all_posted.get_future().wait();
  });
  first_job_started.get_future().wait();
  worker.post(nullptr, make_job('c'));
  worker.post(nullptr, make_job('a'), Worker::Priority::urgent);
  worker.post(nullptr, make_job('b'), Worker::Priority::urgent);
  worker.post([&] { worker.run_on_loop([&] { loop.stop(); }); });
  all_posted.set_value();
  loop.run();
  EXPECT_EQ(order, "abc");
}

}  // namespace
}  // namespace madtun
