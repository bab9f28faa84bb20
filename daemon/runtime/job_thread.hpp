// A thread that runs queued jobs one at a time, with all signals blocked.
//
// The queues are unbounded: each user limits what it posts. An exception from a job is logged.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "mad/time.hpp"

namespace madtun {

class JobThread {
 public:
  using Job = std::move_only_function<void()>;
  // Urgent jobs run before normal ones. Jobs of equal priority run in FIFO order.
  enum class Priority : uint8_t { normal, urgent };

  // `periodic_job`, if set, runs `period` after its previous run, and precedes any queued job.
  explicit JobThread(const char* name, Job periodic_job = nullptr, Duration period = {});

  // These two are thread-safe, and never wait for a job.
  void post(Job job, Priority priority = Priority::normal);
  size_t count_queued(Priority priority = Priority::normal) const;

  // Runs the queued jobs and joins the thread, as the destructor does.
  void stop() { thread_ = {}; }
  // Discards the queued jobs, waits for the current one and joins the thread.
  void cancel();

 private:
  void run_jobs(const std::stop_token& stop_token, Job periodic_job, Duration period);

  mutable std::mutex mutex_;
  std::condition_variable_any has_job_;
  std::deque<Job> normal_jobs_, urgent_jobs_;
  std::jthread thread_;
};

}  // namespace madtun
