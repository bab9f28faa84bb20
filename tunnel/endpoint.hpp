// Sends and receives complete messages over a transport, at either end. It fragments and
// reassembles long messages, and queues messages while the transport is full. Its owner must bound
// that backlog.
#pragma once

#include <list>
#include <memory>

#include "tunnel/transport.hpp"

namespace madtun {

class Endpoint {
 public:
  static constexpr size_t kBatchSize = 32;

  Endpoint(std::unique_ptr<Transport> transport, size_t max_message_size)
      : transport_(std::move(transport)), max_message_size_(max_message_size) {}

  void post(Fragment::Kind kind, const GuestAddress& address, Milliseconds timeout, const Mad& mad);
  void flush();
  Transport& get_transport() { return *transport_; }
  size_t get_backlog_bytes() const { return backlog_bytes_; }
  size_t get_buffer_bytes() const { return incoming_.mad.get_heap_size(); }
  bool has_unsent_data() const { return !backlog_.empty() || !transport_->is_send_complete(); }
  bool arm() { return transport_->arm(!backlog_.empty()); }

  // Consumes one batch of fragments, calls receive(kind, packet) for each completed message, and
  // returns the fragment count.
  template <class Receive>
  size_t poll(Receive receive) {
    return poll([](std::span<const Fragment>) {}, receive);
  }
  // As above, but first calls on_batch(fragments), before validation, if there are at least two.
  template <class BatchHandler, class Receive>
  size_t poll(BatchHandler on_batch, Receive receive) {
    const size_t count = transport_->poll(batch_);
    if (count > 1) on_batch(std::span(batch_).first(count));
    for (const Fragment& fragment : std::span(batch_).first(count)) {
      if (!reassemble(fragment)) continue;
      receive(fragment.header.kind, incoming_);
      if (get_buffer_bytes() != 0) incoming_.mad = {};
    }
    return count;
  }

 private:
  struct QueuedMessage {
    Fragment::Header header;  // `offset` is the number of bytes already posted.
    Mad mad;
  };

  bool post_fragments(Fragment::Header& header, const Mad& mad);
  // Validates an untrusted fragment and appends it to `incoming_`. Returns true if the message is
  // complete.
  bool reassemble(const Fragment& fragment);

  std::unique_ptr<Transport> transport_;
  size_t max_message_size_;
  std::list<QueuedMessage> backlog_;  // A deque would retain its peak-size block map.
  size_t backlog_bytes_ = 0;
  std::array<Fragment, kBatchSize> batch_{};
  GuestPacket incoming_;
  Fragment::Kind message_kind_{};  // This and message_size_ are from the first fragment.
  size_t message_size_ = 0;
  size_t received_size_ = 0;  // Zero between messages.
};

}  // namespace madtun
