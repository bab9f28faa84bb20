#include "tunnel/stream/stream.hpp"

#include <algorithm>

namespace madtun {

void StreamTransport::on_command(Bytes payload) {
  const auto& positions = decode<StreamPositions>(payload);
  const auto expected = static_cast<uint32_t>(consumed_count_ + received_.size());
  if (positions.sequence != expected) {
    throw TunnelError("fragment sequence mismatch: expected ", expected, ", received ",
                      positions.sequence);
  }
  if (positions.consumed_count - peer_consumed_count_ > posted_count_ - peer_consumed_count_) {
    throw TunnelError("consumed_count ", positions.consumed_count, " is outside the range ",
                      peer_consumed_count_, " to ", posted_count_);
  }
  peer_consumed_count_ = positions.consumed_count;
  const auto* const sequenced = view_as<SequencedFragment>(payload);
  if (sequenced == nullptr) return;
  if (received_.size() == kWindowSize) {
    throw TunnelError("window overrun: more than ", kWindowSize, " fragments");
  }
  received_.push_back(sequenced->fragment);
}

void StreamTransport::queue_positions() {
  reported_count_ = consumed_count_;
  channel_.queue(TunnelCommand::fragments,
                 to_bytes(StreamPositions{posted_count_, consumed_count_}));
}

void StreamTransport::send_keepalive() {
  flush();
  queue_positions();
  channel_.flush();
}

Fragment* StreamTransport::post() {
  return has_capacity() ? &unflushed_.emplace_back(SequencedFragment{{posted_count_++}}).fragment
                        : nullptr;
}

void StreamTransport::flush() {
  for (SequencedFragment& sequenced : unflushed_) {
    sequenced.positions.consumed_count = reported_count_ = consumed_count_;
    channel_.queue(TunnelCommand::fragments, to_bytes(sequenced));
  }
  unflushed_.clear();
  if (consumed_count_ - reported_count_ >= kWindowSize / 2) queue_positions();
  channel_.flush();
}

size_t StreamTransport::poll(std::span<Fragment> fragments) {
  const size_t count = std::min(received_.size(), fragments.size());
  std::copy_n(received_.begin(), count, fragments.begin());
  received_.erase(received_.begin(), received_.begin() + static_cast<ptrdiff_t>(count));
  consumed_count_ += static_cast<uint32_t>(count);
  return count;
}

}  // namespace madtun
