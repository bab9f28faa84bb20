#include "guest/device.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "os/thread.hpp"

namespace madtun {

Link& Device::get_link() {
  if (link_) return *link_;
  if (is_shut_down_) throw std::runtime_error("the process is exiting");
  std::unique_ptr<Link> link = open_link(link_address_);
  wakeup_event_.emplace();
  start_thread("madtun", [this] { run_background(); }).detach();
  link_ = std::move(link);
  layer_.set_link(*link_);
  return *link_;
}

Device::OpenPort* Device::find_port(int fd) {
  const auto it = ports_.find(fd);
  if (it == ports_.end()) return nullptr;
  get_link();
  return &it->second;
}

// Calls body(port) under the lock, and then update_readiness().
int Device::with_port(int fd, auto body) {
  const std::scoped_lock lock(mutex_);
  OpenPort* const port = find_port(fd);
  if (port == nullptr) return -EBADF;
  const int result = body(*port);
  update_readiness(Clock::now());
  return result;
}

Time Device::get_next_wakeup(Time now) const {
  const Time lease_expiry = now < lease_expiry_ ? lease_expiry_ : kNever;
  return std::min({layer_.get_next_deadline(), link_->get_next_deadline(), lease_expiry});
}

void Device::handle_removal() {
  if (!link_->pop_removal_event()) return;
  for (auto& [fd, port] : ports_) {
    layer_.close(port.file);
    port.is_removed = port.is_signaled = true;
    port.event.raise();
  }
}

void Device::process_io(bool was_woken, Time now) {
  link_->poll(layer_, was_woken || now >= link_->get_next_deadline());
  layer_.run_expired_timers(now);
}

// Every public method ends with this call. Afterwards the link is armed or leased, a port's
// descriptor is readable if a message is queued, and wakeup_time_ is not after the next deadline.
// The exception is the port `reader` during a lease, whose messages are read without polling the
// descriptor.
void Device::update_readiness(Time now, const OpenPort* reader) {
  handle_removal();
  const bool is_leased = now < lease_expiry_;
  while (!is_leased && !link_->arm()) process_io(false, now);

  for (auto& [fd, port] : ports_) {
    const bool is_readable = port.is_removed || !port.file.queue.empty();
    if (is_readable == port.is_signaled || (is_readable && is_leased && &port == reader)) continue;
    is_readable ? port.event.raise() : port.event.clear();
    port.is_signaled = is_readable;
  }

  const Time deadline = get_next_wakeup(now);
  if (deadline >= wakeup_time_) return;
  wakeup_time_ = deadline;
  wakeup_event_->raise();
}

void Device::run_background() {
  std::array<pollfd, 2> fds{};
  for (int timeout_ms = 0;; ::poll(fds.data(), fds.size(), timeout_ms)) {
    const std::scoped_lock lock(mutex_);
    if (!link_) return;
    if (fds[0].revents != 0) wakeup_event_->clear();
    const Time now = Clock::now();
    const bool is_leased = now < lease_expiry_;
    // A scheduled wake-up is retained after its request completes. Later requests then have later
    // deadlines, so sending them does not wake this thread.
    const Time scheduled_wakeup = wakeup_time_ > now ? wakeup_time_ : kNever;
    try {
      wakeup_time_ = Time::min();  // Stops update_readiness() from signaling.
      process_io(fds[1].revents != 0, now);
      update_readiness(now);
      wakeup_time_ = std::min(scheduled_wakeup, get_next_wakeup(now));
    } catch (const std::exception&) {  // Out of memory or descriptors: retry later.
      wakeup_time_ = now + 100ms;
    }
    fds = {{{wakeup_event_->get_fd(), POLLIN, 0}, {is_leased ? -1 : link_->get_fd(), POLLIN, 0}}};
    timeout_ms = to_poll_timeout(wakeup_time_);
  }
}

Adapter Device::get_adapter() {
  const std::scoped_lock lock(mutex_);
  get_link().poll(layer_, true);
  handle_removal();
  try {
    Adapter adapter = link_->get_adapter();
    update_readiness(Clock::now());
    return adapter;
  } catch (const std::runtime_error&) {
    handle_removal();
    throw;
  }
}

std::string Device::get_issm_path() {
  const std::scoped_lock lock(mutex_);
  return get_link().get_issm_path();
}

int Device::open() {
  const std::scoped_lock lock(mutex_);
  get_link();
  EventFd event;
  const int fd = Fd(fcntl(event.get_fd(), F_DUPFD_CLOEXEC, 0), "dup").release();
  if (OpenPort* const stale_port = find_port(fd)) {  // The program closed it with close(2).
    layer_.close(stale_port->file);
    ports_.erase(fd);
  }
  ports_.emplace(fd, OpenPort{.event = std::move(event)});
  return fd;
}

int Device::close(int fd) {
  return with_port(fd, [&](OpenPort& port) {
    port.event.raise();  // Another thread may be polling it.
    layer_.close(port.file);
    ports_.erase(fd);
    ::close(fd);
    return 0;
  });
}

int Device::expose_fd(int fd) {
  const std::scoped_lock lock(mutex_);
  if (is_fd_exposed_ || find_port(fd) == nullptr) return fd;
  is_fd_exposed_ = true;
  lease_expiry_ = {};
  update_readiness(Clock::now());
  wakeup_event_->raise();
  return fd;
}

int Device::add_agent(int fd, const Registration& registration, bool uses_rmpp) {
  return with_port(fd, [&](OpenPort& port) {
    return port.is_removed ? -ENODEV : layer_.add_agent(port.file, registration, uses_rmpp);
  });
}

int Device::remove_agent(int fd, uint32_t agent) {
  return with_port(fd, [&](OpenPort& port) { return layer_.remove_agent(port.file, agent); });
}

int Device::send(int fd, uint32_t agent, GuestPacket& packet, uint32_t retries) {
  const std::scoped_lock lock(mutex_);
  OpenPort* const port = find_port(fd);
  if (port == nullptr) return -EBADF;
  const Time now = Clock::now();
  const int result = layer_.send(port->file, agent, packet, retries, now);
  update_readiness(now, port);
  return result;
}

void Device::busy_poll(const OpenPort& port, Time now) {
  if (link_->get_polling_time() == Duration() || !spinner_.should_poll()) return;
  constexpr int kPollsPerClockReading = 16;
  for (const Time end = now + link_->get_polling_time(); Clock::now() < end;) {
    for (int count = 0; count < kPollsPerClockReading; ++count) {
      link_->poll(layer_, false);
      if (!port.file.queue.empty()) return spinner_.record_success();
      Spinner::pause_cpu();
    }
  }
  spinner_.record_failure();
}

int Device::try_receive(int fd, int timeout_ms, WaitState& wait, CopyCallback copy_out,
                        void* context) {
  const std::scoped_lock lock(mutex_);
  OpenPort* const port = find_port(fd);
  if (port == nullptr) return -EBADF;
  if (port->is_removed) return -EIO;
  auto& queue = port->file.queue;
  const auto pop_first = [&] {
    const int result = copy_out != nullptr ? copy_out(queue.front(), context) : 0;
    if (copy_out != nullptr && result >= 0) queue.pop_front();
    return result;
  };
  // If a second message is queued, the descriptor stays readable, so update_readiness() is skipped.
  if (queue.size() > 1 && !wait.is_started) return pop_first();

  const Time now = Clock::now();
  const bool is_first_call = !std::exchange(wait.is_started, true);
  if (is_first_call) {
    if (timeout_ms >= 0) wait.deadline = now + Milliseconds(timeout_ms);
    if (timeout_ms != 0 && !is_fd_exposed_)
      lease_expiry_ = wait.lease_expiry = now + kLeaseDuration;
  }

  const bool is_leased = now < wait.lease_expiry;
  if (queue.empty() || wait.fds[1].revents != 0) process_io(wait.fds[1].revents != 0, now);
  if (queue.empty() && is_leased && is_first_call) busy_poll(*port, now);
  while (queue.empty() && is_leased && !link_->arm()) process_io(false, now);

  int result = now < wait.deadline ? kWouldBlock : -ETIMEDOUT;
  if (!queue.empty()) result = pop_first();
  update_readiness(now, port);
  if (result != kWouldBlock) return result;

  wait.fds = {{{port->event.get_fd(), POLLIN, 0}, {is_leased ? link_->get_fd() : -1, POLLIN, 0}}};
  wait.timeout_ms =
      to_poll_timeout(is_leased ? std::min(wait.lease_expiry, wait.deadline) : wait.deadline);
  return kWouldBlock;
}

void Device::before_fork() {
  mutex_.lock();
  for (auto& [fd, port] : ports_) port.was_open_at_fork = port.event.has_duplicate(fd);
}

// The child keeps its open ports and agents, and opens a new link on its next call. Queued messages
// and requests are discarded, or both processes would handle or retry them.
void Device::after_fork_in_child() {
  const std::scoped_lock lock(std::adopt_lock, mutex_);
  link_.reset();
  wakeup_event_.reset();
  wakeup_time_ = kNever;
  lease_expiry_ = {};
  layer_.discard_requests();
  for (auto& [fd, port] : ports_) {
    port.file.queue.clear();
    port.event = EventFd();
    port.is_signaled = false;
    if (port.was_open_at_fork) dup3(port.event.get_fd(), fd, O_CLOEXEC);
  }
}

void Device::shut_down() {
  // exit() may be called by a signal handler that interrupted this thread while it held the lock.
  const Time deadline = Clock::now() + 1s;
  std::unique_lock lock(mutex_, std::defer_lock);
  while (!lock.try_lock()) {
    if (Clock::now() > deadline) return;
    std::this_thread::sleep_for(100us);
  }
  is_shut_down_ = true;
  while (link_ && link_->has_unsent() && Clock::now() < deadline) {
    if (link_->arm())
      wait_for_events(link_->get_fd(), POLLIN, std::min(deadline, link_->get_next_deadline()));
    link_->poll(layer_, true);
  }
  link_.reset();
}

}  // namespace madtun
