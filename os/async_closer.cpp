#include "os/async_closer.hpp"

#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "os/thread.hpp"

namespace madtun {

void AsyncCloser::close(Fd socket) {
  if (!socket) return;
  shutdown(socket.get(), SHUT_RDWR);
  // close() cannot block if the socket has no unread data. FIONREAD fails on a listening socket,
  // which is safe to close if its accept queue is empty. No client can connect after shutdown().
  if (int unread_bytes = 0; ioctl(socket.get(), FIONREAD, &unread_bytes) == 0) {
    if (unread_bytes == 0) return;
  } else if (const int client = accept4(socket.get(), nullptr, nullptr, SOCK_CLOEXEC);
             client >= 0) {
    pending_sockets_.push_back(client);
  } else if (errno == EAGAIN) {
    return;
  }
  pending_sockets_.push_back(socket.release());
  start_threads();
}

size_t AsyncCloser::count_pending() {
  start_threads();
  return pending_sockets_.size() + static_cast<size_t>(thread_token_.use_count() - 1);
}

void AsyncCloser::start_threads() {
  try {
    for (; !pending_sockets_.empty(); pending_sockets_.pop_back()) {
      start_thread("closer", [token = thread_token_, socket = pending_sockets_.back()] {
        ::close(socket);
      }).detach();
    }
  } catch (const std::system_error&) {  // The next call retries.
  }
}

}  // namespace madtun
