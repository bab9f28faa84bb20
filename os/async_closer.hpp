// Closes Unix sockets that an untrusted process can write to.
//
// Unread data can carry descriptors, and the last close() of one can block for a time that its
// sender controls, for example with SO_LINGER. So a socket that may hold descriptors is closed by a
// dedicated thread, never by the caller. If no thread can be started, the socket stays open until
// one can.
#pragma once

#include <memory>
#include <vector>

#include "os/fd.hpp"

namespace madtun {

class AsyncCloser {
 public:
  AsyncCloser() = default;
  AsyncCloser(const AsyncCloser&) = delete;
  // A socket that still has no thread stays open until the process exits.
  ~AsyncCloser() { start_threads(); }

  void close(Fd socket);
  // Retries the sockets that have no thread, and returns the number not yet closed. The owner
  // bounds this number by not accepting clients while it is high.
  size_t count_pending();

 private:
  void start_threads();

  std::vector<int> pending_sockets_;  // Raw descriptors, since no destructor may close them.
  std::shared_ptr<char> thread_token_ = std::make_shared<char>();  // Each thread holds a copy.
};

}  // namespace madtun
