#include "guest/rdmacm/process.hpp"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <mutex>
#include <system_error>

#include "guest/diagnostics.hpp"
#include "guest/rdmacm/interface_list.hpp"
#include "guest/rdmacm/session.hpp"
#include "os/thread.hpp"

namespace madtun::rdmacm {

constinit DescriptorTable channel_descriptors;

namespace {

// After any activity, the background thread sleeps for at most this time. The CM's default timeouts
// are longer, so a busy program sets timers without waking that thread.
constexpr Duration kMaxBusySleep = 1s;
constexpr Duration kFailureRetryDelay = 100ms;
constexpr Duration kExitTimeout = 1s;

// A session and the state of its background thread. Only the child of a fork destroys it, because
// other threads may still use it while the process exits.
struct ProcessState {
  EventFd wakeup_event;  // Wakes the background thread.
  Session session{channel_descriptors, [this] { wakeup_event.raise(); }};
  Time wakeup_time = Time::min();
  std::vector<pollfd> fds = session.list_poll_fds();  // Followed by that of `wakeup_event`.
};

constinit std::mutex mutex;
constinit ProcessState* process_state = nullptr;
// The process that owns `process_state`. The child of a vfork shares its parent's memory but not
// its descriptors, and runs no fork handler.
constinit std::atomic<pid_t> owner_pid = 0;
// True while this thread holds or waits for `mutex`, so that a signal handler does not deadlock.
[[gnu::tls_model("initial-exec")]] constinit thread_local bool is_lock_entered = false;

// Holds `mutex` with thread cancellation disabled. A cancelled thread must not unwind through a
// frame with destructors, because this library's C++ runtime is not the process's.
class LockGuard {
 public:
  LockGuard() {
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &saved_cancel_state_);
    is_lock_entered = true;
    mutex.lock();
  }
  LockGuard(const LockGuard&) = delete;
  LockGuard& operator=(const LockGuard&) = delete;
  ~LockGuard() {
    mutex.unlock();
    for (const ChannelSocket::Wakeup& wakeup : wakeups_) ChannelSocket::send_wakeup(wakeup);
    wakeups_ = {};
    is_lock_entered = false;
    pthread_setcancelstate(saved_cancel_state_, nullptr);
    errno = saved_errno_;
  }

  void update_readiness() { wakeups_ = process_state->session.update_readiness(); }

 private:
  int saved_errno_ = errno;
  int saved_cancel_state_ = 0;
  std::vector<ChannelSocket::Wakeup> wakeups_;
};

void run_background() {
  for (int timeout_ms = 0;;
       ::poll(process_state->fds.data(), process_state->fds.size(), timeout_ms)) {
    LockGuard lock;
    auto& [wakeup_event, session, wakeup_time, fds] = *process_state;
    const bool was_woken = std::ranges::any_of(fds, &pollfd::revents);
    if (fds.back().revents != 0) wakeup_event.clear();
    try {
      session.process_io(fds);
      lock.update_readiness();
      wakeup_time = session.get_next_deadline();
      if (was_woken) wakeup_time = std::min(wakeup_time, Clock::now() + kMaxBusySleep);
    } catch (const std::exception&) {  // Out of memory or descriptors.
      wakeup_time = Clock::now() + kFailureRetryDelay;
    }
    timeout_ms = to_poll_timeout(wakeup_time);
  }
}

int to_errno(const std::exception& error) {
  print_once(error.what());
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) return ENOMEM;
  const auto* const system_failure = dynamic_cast<const std::system_error*>(&error);
  const int code = system_failure != nullptr ? system_failure->code().value() : 0;
  // Any other failure to reach the service or the adapter gives ENODEV, as on a host without an
  // RDMA device.
  return code == EMFILE || code == ENFILE || code == ENOMEM ? code : ENODEV;
}

// Calls `function` under the lock, and returns its errno.
int run_locked(auto function) noexcept {
  if (is_lock_entered) return EDEADLK;
  LockGuard lock;
  try {
    const int error = function();
    if (process_state == nullptr) return error;
    lock.update_readiness();
    auto& [wakeup_event, session, wakeup_time, fds] = *process_state;
    if (const Time deadline = session.get_next_deadline(); deadline < wakeup_time) {
      wakeup_time = deadline;
      wakeup_event.raise();
    }
    return error;
  } catch (const std::exception& error) {
    return to_errno(error);
  }
}

// The child creates a new session if it opens the device. It must close the parent's tunnel,
// because the parent's connections end only when that tunnel closes.
void after_fork_in_child() {
  const std::unique_ptr<ProcessState> inherited_state(std::exchange(process_state, nullptr));
  owner_pid = 0;
  mutex.unlock();
  try {
    if (inherited_state) inherited_state->session.invalidate_descriptors();
  } catch (const std::exception& error) {
    to_errno(error);
  }
}

void register_fork_handlers() {
  static const int atfork_error =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, after_fork_in_child);
  if (atfork_error != 0) throw std::bad_alloc();
}

void start_session() {
  register_fork_handlers();
  auto new_state = std::make_unique<ProcessState>();
  new_state->fds.push_back({new_state->wakeup_event.get_fd(), POLLIN, 0});
  start_thread("madtun-rdmacm", run_background).detach();
  process_state = new_state.release();
  owner_pid = getpid();
}

// The session stays usable, since other threads and later destructors may still call librdmacm.
[[gnu::destructor]] void flush_at_exit() {
  if (owner_pid == 0 || owner_pid != getpid()) return;
  run_locked([] {
    process_state->session.flush_before_exit(Clock::now() + kExitTimeout);
    return 0;
  });
}

}  // namespace

int open_device(int flags) noexcept {
  int fd = -1;
  const int error = run_locked([&] {
    if (process_state == nullptr) start_session();
    fd = process_state->session.open_channel((flags & O_NONBLOCK) != 0);
    return 0;
  });
  if (fd < 0) errno = error;
  return fd;
}

int write_command(int fd, ChannelId channel, Bytes command) noexcept {
  return run_locked([&] {
    if (channel_descriptors.find(fd) != channel) return kChannelClosed;
    return process_state->session.execute_command(channel, command);
  });
}

void add_vf_addresses(ifaddrs*& list) noexcept {
  if (owner_pid == 0 && !is_librdmacm_loaded()) return;
  run_locked([&] {
    register_fork_handlers();
    append_vf_addresses(
        list, process_state != nullptr ? process_state->session.list_ports() : read_vf_ports());
    return 0;
  });
}

void set_descriptor_channel(int fd, ChannelId channel) noexcept {
  if (channel_descriptors.find(fd) == channel || owner_pid != getpid()) return;
  run_locked([&] {
    process_state->session.remove_descriptor(fd);
    process_state->session.add_descriptor(fd, channel);
    return 0;
  });
}

}  // namespace madtun::rdmacm
