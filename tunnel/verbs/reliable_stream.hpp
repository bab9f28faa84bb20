// Reliable, ordered delivery of fragments over unreliable datagrams. It performs no I/O.
//
// The protocol is go-back-N: the receiver accepts only the next sequence number. Every datagram
// carries the number of fragments that its sender has consumed, which serves as both
// acknowledgement and credit. At most kWindowSize fragments are posted beyond it, so a slow reader
// stalls the writer before a receive queue overflows. If the number does not advance within the
// timeout, all later fragments are retransmitted, and the timeout doubles up to 1 s.
//
// The counters wrap at 2^32, and so are compared only by their differences:
//   acknowledged_count_ <= sent_count_ <= posted_count_ <= acknowledged_count_ + kWindowSize
//   consumed_count_ <= received_count_ <= consumed_count_ + kWindowSize
#pragma once

#include <functional>

#include "async/backoff.hpp"
#include "tunnel/protocol.hpp"

namespace madtun {

class ReliableStream {
 public:
  static constexpr uint32_t kWindowSize = 16;
  // One window of fragments, plus an acknowledgement for each fragment of the peer's window.
  static constexpr uint32_t kMaxInFlight = 2 * kWindowSize;

  // Sends a datagram; a null `fragment` makes it a pure acknowledgement. Returns false if the send
  // queue is full.
  using Send = std::function<bool(const StreamPositions& positions, const Fragment* fragment)>;

  bool has_capacity() const { return posted_count_ - acknowledged_count_ < kWindowSize; }
  Fragment* post() {
    return has_capacity() ? &send_slots_[posted_count_++ % kWindowSize] : nullptr;
  }
  bool is_send_complete() const { return acknowledged_count_ == posted_count_; }

  // Call after each post() or receive(), and no later than get_next_deadline(). Returns true if the
  // retransmission timeout expired.
  bool transmit(Time now, const Send& send);
  Time get_next_deadline() const { return retransmit_time_; }

  // `positions` is untrusted; out-of-range values are ignored.
  void receive(const StreamPositions& positions, const Fragment* fragment);
  bool has_received_fragments() const { return consumed_count_ != received_count_; }
  size_t consume(std::span<Fragment> fragments);

 private:
  std::array<Fragment, kWindowSize> send_slots_{};
  uint32_t acknowledged_count_ = 0;
  uint32_t sent_count_ = 0;
  uint32_t posted_count_ = 0;
  ExponentialBackoff backoff_{100ms, 1s};
  Time retransmit_time_ = kNever;

  std::array<Fragment, kWindowSize> receive_slots_{};
  uint32_t consumed_count_ = 0;
  uint32_t received_count_ = 0;
  bool is_ack_pending_ = false;
};

}  // namespace madtun
