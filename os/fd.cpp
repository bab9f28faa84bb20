#include "os/fd.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <csignal>
#include <system_error>

namespace madtun {

using std::chrono::steady_clock;

void throw_errno(const std::string& operation) {
  throw std::system_error(errno, std::generic_category(), operation);
}

Fd::Fd(int fd, const std::string& operation) : fd_(fd) {
  if (fd < 0) throw_errno(operation);
}

Fd::~Fd() {
  if (fd_ >= 0) close(fd_);
}

EventFd::EventFd() : fd_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd") {}

void EventFd::raise() const { eventfd_write(get_fd(), 1); }

void EventFd::clear() const {
  eventfd_t count = 0;
  eventfd_read(get_fd(), &count);
}

// All eventfds share one inode, so fstat() cannot distinguish them. F_SETSIG can, because
// duplicates share its value, and it has no effect without O_ASYNC.
bool EventFd::has_duplicate(int other) const {
  return std::ranges::all_of(std::array{1, 0}, [&](int marker) {
    return fcntl(get_fd(), F_SETSIG, marker) == 0 && fcntl(other, F_GETSIG) == marker;
  });
}

EpollSet::EpollSet() : fd_(epoll_create1(EPOLL_CLOEXEC), "epoll_create1") {}

void EpollSet::add(int watched_fd) const {
  epoll_event event{.events = EPOLLIN, .data = {.fd = watched_fd}};
  if (epoll_ctl(get_fd(), EPOLL_CTL_ADD, watched_fd, &event) < 0) throw_errno("epoll_ctl");
}

void EpollSet::watch_writable(int watched_fd, bool is_enabled) const {
  epoll_event event{.events = is_enabled ? EPOLLIN | EPOLLOUT : EPOLLIN,
                    .data = {.fd = watched_fd}};
  if (epoll_ctl(get_fd(), EPOLL_CTL_MOD, watched_fd, &event) < 0) throw_errno("epoll_ctl");
}

void EpollSet::remove(int watched_fd) const {
  epoll_ctl(get_fd(), EPOLL_CTL_DEL, watched_fd, nullptr);
}

int to_poll_timeout(steady_clock::time_point deadline) {
  if (deadline == steady_clock::time_point::max()) return -1;
  const auto remaining_time =
      std::chrono::ceil<std::chrono::milliseconds>(deadline - steady_clock::now());
  return static_cast<int>(std::clamp<int64_t>(remaining_time.count(), 0, INT_MAX));
}

bool wait_for_events(int fd, short events, steady_clock::time_point deadline) {
  for (pollfd descriptor{.fd = fd, .events = events};;) {
    const int ready_count = poll(&descriptor, 1, to_poll_timeout(deadline));
    if (ready_count >= 0) return ready_count > 0;
    if (errno != EINTR) throw_errno("poll");
  }
}

void raise_descriptor_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

uint64_t generate_random_bits() {
  uint64_t bits = 0;
  if (getrandom(&bits, sizeof bits, 0) != sizeof bits) throw_errno("getrandom");
  return bits;
}

Fd catch_signals(std::initializer_list<int> signals) {
  sigset_t set;
  sigemptyset(&set);
  for (const int signal : signals) sigaddset(&set, signal);
  pthread_sigmask(SIG_BLOCK, &set, nullptr);
  return {signalfd(-1, &set, SFD_CLOEXEC), "signalfd"};
}

}  // namespace madtun
