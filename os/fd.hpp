// An owning file descriptor, and wrappers for commonly used system calls.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <utility>

namespace madtun {

// Throws std::system_error for errno, whose message is "OPERATION: No such file or directory".
[[noreturn]] void throw_errno(const std::string& operation);

class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  // Owns the descriptor that a system call returned. Throws if `fd` is negative.
  Fd(int fd, const std::string& operation);
  Fd(Fd&& other) noexcept : fd_(other.release()) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd();

  int get() const { return fd_; }
  int release() { return std::exchange(fd_, -1); }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// Blocks `signals`, and returns a signalfd that is readable while one is pending.
Fd catch_signals(std::initializer_list<int> signals);

// An eventfd used as a pollable flag: readable from raise() until clear().
class EventFd {
 public:
  EventFd();
  int get_fd() const { return fd_.get(); }
  void raise() const;
  void clear() const;
  bool has_duplicate(int other) const;

 private:
  Fd fd_;
};

// An epoll descriptor, which is readable while any of its members is ready.
class EpollSet {
 public:
  EpollSet();
  int get_fd() const { return fd_.get(); }
  void add(int watched_fd) const;
  void watch_writable(int watched_fd, bool is_enabled) const;
  void remove(int watched_fd) const;

 private:
  Fd fd_;
};

// Returns poll()'s timeout in milliseconds, rounded up. Returns -1 for time_point::max().
int to_poll_timeout(std::chrono::steady_clock::time_point deadline);

// Waits for `events`, and retries on EINTR. Returns false if `deadline` passes first.
bool wait_for_events(int fd, short events, std::chrono::steady_clock::time_point deadline);

// Raises the soft RLIMIT_NOFILE, usually 1024, to the hard limit.
void raise_descriptor_limit();

uint64_t generate_random_bits();

}  // namespace madtun
