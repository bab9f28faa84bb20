#include "daemon/runtime/job_thread.hpp"

#include "daemon/runtime/log.hpp"
#include "os/thread.hpp"

namespace madtun {

static void run_and_log_error(JobThread::Job& job) {
  try {
    job();
  } catch (const std::exception& error) {
    log_warning(error.what());
  }
}

JobThread::JobThread(const char* name, Job periodic_job, Duration period) {
  const BlockedSignals blocked_signals;
  thread_ = std::jthread(
      [this, name, period, job = std::move(periodic_job)](const std::stop_token& token) mutable {
        pthread_setname_np(pthread_self(), name);
        run_jobs(token, std::move(job), period);
      });
}

void JobThread::post(Job job, Priority priority) {
  {
    const std::scoped_lock lock(mutex_);
    (priority == Priority::urgent ? urgent_jobs_ : normal_jobs_).push_back(std::move(job));
  }
  has_job_.notify_one();
}

size_t JobThread::count_queued(Priority priority) const {
  const std::scoped_lock lock(mutex_);
  return (priority == Priority::urgent ? urgent_jobs_ : normal_jobs_).size();
}

void JobThread::cancel() {
  {
    const std::scoped_lock lock(mutex_);
    urgent_jobs_.clear();
    normal_jobs_.clear();
  }
  stop();
}

void JobThread::run_jobs(const std::stop_token& stop_token, Job periodic_job, Duration period) {
  const auto has_job = [this] { return !urgent_jobs_.empty() || !normal_jobs_.empty(); };
  for (Time deadline = periodic_job ? Clock::now() + period : kNever;;) {
    if (Clock::now() >= deadline) {
      run_and_log_error(periodic_job);
      deadline = Clock::now() + period;
    }
    std::unique_lock lock(mutex_);
    if (has_job_.wait_until(lock, stop_token, deadline, has_job)) {
      std::deque<Job>& queue = urgent_jobs_.empty() ? normal_jobs_ : urgent_jobs_;
      Job job = std::move(queue.front());
      queue.pop_front();
      lock.unlock();
      run_and_log_error(job);
    } else if (stop_token.stop_requested()) {
      return;
    }
  }
}

}  // namespace madtun
