// Transfers fragments between the two ends of a tunnel. The interface resembles a queue pair's:
// post a batch, poll a batch, and arm before sleeping. Delivery is reliable and ordered for the
// lifetime of the tunnel.
#pragma once

#include "tunnel/protocol.hpp"

namespace madtun {

class Transport {
 public:
  virtual ~Transport() = default;

  // Returns a slot for the caller to fill, or null while the queue is full. The fragment is sent
  // by the next flush().
  virtual Fragment* post() = 0;
  virtual void flush() = 0;
  // Copies received fragments, so that the peer cannot modify them after validation. Returns the
  // count.
  virtual size_t poll(std::span<Fragment> fragments) = 0;
  // Requests a wake-up when a fragment arrives and, if `wake_on_capacity`, when a slot becomes
  // free. It then checks both conditions again to avoid a lost wake-up, and returns false if either
  // holds.
  virtual bool arm(bool wake_on_capacity) = 0;
  // Returns true if every flushed fragment would be delivered even if this process exited now.
  virtual bool is_send_complete() const { return true; }
  // Called with the payload of each `fragments` command. Only StreamTransport uses it.
  virtual void on_command(Bytes /*payload*/) {}
};

}  // namespace madtun
