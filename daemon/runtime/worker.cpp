#include "daemon/runtime/worker.hpp"

#include <nlohmann/json.hpp>

#include "control/failure.hpp"

namespace madtun {

Worker::Worker(EventLoop& loop, const char* name)
    : step_source_(loop.add_io_source(has_step_.get_fd(), [this] { run_slice(); })),
      thread_(name) {}

void Worker::stop() {
  {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
  }
  step_finished_.notify_one();
  thread_.cancel();
}

void Worker::post(JobThread::Job job, Priority priority) {
  if (thread_.count_queued(priority) >= kMaxQueuedJobs) {
    throw Failure(Failure::kBusy, "too many commands are waiting (limit " +
                                      std::to_string(kMaxQueuedJobs) +
                                      "); a disk or a name service may be blocked");
  }
  // stop() unblocks the current job before it empties the queues, so another job can be dequeued.
  thread_.post(
      [this, run = std::move(job)]() mutable {
        if (!is_stopping_) run();
      },
      priority);
}

void Worker::post(const ControlConnectionPtr& client, RequestJob job, Priority priority) {
  const bool needs_client = client != nullptr && priority == Priority::normal;
  auto run_and_respond = [this, needs_client, weak_client = std::weak_ptr(client),
                          run = std::move(job)]() mutable {
    if (needs_client && weak_client.expired()) return;
    std::string response;
    try {
      response = make_result_line(run());
    } catch (const std::exception& error) {
      response = make_error_line(error);
    }
    run_on_loop([&] {
      if (const ControlConnectionPtr requester = weak_client.lock())
        requester->send_final_line(std::move(response));
    });
  };
  post(std::move(run_and_respond), priority);
}

void Worker::run_in_slices(const Step& step) {
  if (std::this_thread::get_id() == loop_thread_id_) {
    while (step()) continue;
    return;
  }
  std::unique_lock lock(mutex_);
  step_ = &step;
  has_step_.raise();
  step_finished_.wait(lock, [this] { return is_stopping_ || step_ == nullptr; });
  if (std::exchange(step_, nullptr) != nullptr) throw std::runtime_error("madtund is stopping");
  if (step_exception_) std::rethrow_exception(std::exchange(step_exception_, nullptr));
}

// has_step_ stays readable until the last step, so the loop calls this again on its next iteration.
void Worker::run_slice() {
  std::unique_lock lock(mutex_);
  const Step* const step = step_;
  lock.unlock();
  std::exception_ptr exception;
  try {
    for (const Time deadline = Clock::now() + kSlice; step != nullptr && (*step)();) {
      if (Clock::now() >= deadline) return;
    }
  } catch (...) {
    exception = std::current_exception();
  }
  has_step_.clear();
  lock.lock();
  step_ = nullptr;
  step_exception_ = std::move(exception);
  lock.unlock();
  step_finished_.notify_one();
}

}  // namespace madtun
