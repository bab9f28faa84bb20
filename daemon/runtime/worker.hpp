// A JobThread for work that can block, or whose cost grows with the number of VFs.
//
// A job accesses the ports and the clients only in steps, which run on the event loop's thread
// while the job is blocked. A long sequence of steps is divided into slices of kSlice, and the loop
// routes MADs between them.
//
// Bounds: kMaxQueuedJobs jobs of each priority.
#pragma once

#include <atomic>
#include <optional>

#include "control/control_connection.hpp"
#include "daemon/runtime/event_loop.hpp"
#include "daemon/runtime/job_thread.hpp"
#include "os/fd.hpp"

namespace madtun {

class Worker {
 public:
  static constexpr size_t kMaxQueuedJobs = 256;
  static constexpr Duration kSlice = 500us;
  using Priority = JobThread::Priority;
  using RequestJob = std::move_only_function<Json()>;
  using Step = std::function<bool()>;  // Returns true if it must be called again.

  Worker(EventLoop& loop, const char* name);
  ~Worker() { stop(); }

  // Discards the queued jobs and waits for the current one, whose next step throws.
  void stop();

  // Throws Failure::kBusy if the queue is full. An exception from `job` is logged.
  void post(JobThread::Job job, Priority priority = Priority::normal);
  // Sends the result or exception of `job` to `client`, which may be null. A normal job is skipped
  // if the client has disconnected, because the client has then reported a failure to its user.
  void post(const ControlConnectionPtr& client, RequestJob job,
            Priority priority = Priority::normal);

  // The next three functions block until the loop has run the steps, and rethrow their exceptions.
  // Call them from a job, or from the loop's thread before the loop runs.

  // Calls `step` until it returns false. The loop may handle any event between two calls.
  void run_in_slices(const Step& step);

  // Runs `function` as a single step, and returns its result.
  template <class Function>
  auto run_on_loop(Function function) {
    if constexpr (std::is_void_v<decltype(function())>) {
      run_in_slices([&] {
        function();
        return false;
      });
    } else {
      std::optional<decltype(function())> result;
      run_on_loop([&] { result.emplace(function()); });
      return std::move(*result);
    }
  }

  // Runs visit(item) as a step for each of `items`.
  template <class Items, class Visit>
  void for_each_on_loop(Items&& items, Visit visit) {
    auto next = items.begin();
    if (next == items.end()) return;
    run_in_slices([&] {
      visit(*next);
      return ++next != items.end();
    });
  }

 private:
  void run_slice();

  std::mutex mutex_;            // Guards the next three members.
  const Step* step_ = nullptr;  // Null unless a job is blocked in run_in_slices().
  std::exception_ptr step_exception_;
  std::atomic<bool> is_stopping_ = false;
  std::condition_variable step_finished_;
  EventFd has_step_;
  EventLoop::Source step_source_;
  std::thread::id loop_thread_id_ = std::this_thread::get_id();
  JobThread thread_;
};

}  // namespace madtun
