// A channel's descriptor: one end of a socket pair, which contains one byte while an event is
// queued.
//
// So poll, select and epoll need no hook. A thread that waits for an event uses MSG_PEEK. That
// gives it the kernel's handling of O_NONBLOCK, SA_RESTART and cancellation, and leaves no state to
// clean up if the call never returns.
#pragma once

#include <memory>
#include <vector>

#include "os/fd.hpp"

namespace madtun::rdmacm {

class ChannelSocket {
 public:
  // The write end of a channel that must become readable. The byte is sent after the lock is
  // released, because the woken thread would otherwise block on that lock.
  using Wakeup = std::shared_ptr<const Fd>;
  static void send_wakeup(const Wakeup& writer);

  explicit ChannelSocket(bool is_nonblocking);

  // The program's descriptor and its duplicates. The program closes them.
  std::vector<int>& get_descriptors() { return descriptors_; }
  // Call when an event was queued, or the queue has become empty.
  void set_readable(bool is_readable, std::vector<Wakeup>& wakeups);

 private:
  std::shared_ptr<const Fd> writer_;
  std::vector<int> descriptors_;
  bool is_readable_ = false;
};

}  // namespace madtun::rdmacm
