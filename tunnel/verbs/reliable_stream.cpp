#include "tunnel/verbs/reliable_stream.hpp"

#include <algorithm>

namespace madtun {

bool ReliableStream::transmit(Time now, const Send& send) {
  const bool is_timed_out = now >= retransmit_time_;
  if (is_timed_out) sent_count_ = acknowledged_count_;
  // No jitter is needed, because these datagrams never leave the host.
  if (!is_send_complete() && (is_timed_out || retransmit_time_ == kNever)) {
    retransmit_time_ = now + backoff_.next_delay(0);
  }

  for (; sent_count_ != posted_count_ &&
         send({sent_count_, consumed_count_}, &send_slots_[sent_count_ % kWindowSize]);
       ++sent_count_) {
    is_ack_pending_ = false;
  }
  if (is_ack_pending_) is_ack_pending_ = !send({sent_count_, consumed_count_}, nullptr);
  return is_timed_out;
}

void ReliableStream::receive(const StreamPositions& positions, const Fragment* fragment) {
  const uint32_t ack_delta = positions.consumed_count - acknowledged_count_;
  if (ack_delta != 0 && ack_delta <= posted_count_ - acknowledged_count_) {
    if (sent_count_ - acknowledged_count_ < ack_delta) {
      sent_count_ = positions.consumed_count;
    }
    acknowledged_count_ = positions.consumed_count;
    backoff_.reset();
    retransmit_time_ = kNever;
  }
  if (fragment == nullptr) return;
  if (positions.sequence == received_count_ && received_count_ - consumed_count_ < kWindowSize) {
    receive_slots_[received_count_++ % kWindowSize] = *fragment;
  } else {
    is_ack_pending_ = true;  // A duplicate suggests that the last acknowledgement was lost.
  }
}

size_t ReliableStream::consume(std::span<Fragment> fragments) {
  const size_t count = std::min<size_t>(received_count_ - consumed_count_, fragments.size());
  for (Fragment& fragment : fragments.first(count)) {
    fragment = receive_slots_[consumed_count_++ % kWindowSize];
  }
  is_ack_pending_ |= count != 0;
  return count;
}

}  // namespace madtun
