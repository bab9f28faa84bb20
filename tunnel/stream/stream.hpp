// The transport for a guest in a virtual machine: fragments are sent as commands on the channel,
// which QEMU connects to a virtio-serial port.
//
// A byte stream is a single queue, so back-pressure by not reading would also block commands. Flow
// control is therefore credit-based. Each `fragments` command carries the number of fragments that
// its sender has consumed, and a sender stays within kWindowSize fragments of that number. Both
// ends can thus always read the stream, a command is queued behind at most one window, and both
// queues are bounded. An end with no fragments to send still sends its positions after it consumes
// half a window.
//
// Fragments have sequence numbers and are never retransmitted: a gap terminates the tunnel.
#pragma once

#include <deque>

#include "tunnel/channel.hpp"
#include "tunnel/transport.hpp"

namespace madtun {

class StreamTransport : public Transport {
 public:
  static constexpr uint32_t kWindowSize = 128;

  explicit StreamTransport(Channel& channel) : channel_(channel) {}

  // Sends the positions even if they are unchanged, to detect a peer that has lost the session.
  void send_keepalive();

  void on_command(Bytes payload) override;
  Fragment* post() override;
  void flush() override;
  size_t poll(std::span<Fragment> fragments) override;
  bool arm(bool wake_on_capacity) override {
    return received_.empty() && !(wake_on_capacity && has_capacity());
  }
  bool is_send_complete() const override { return channel_.get_unsent_size() == 0; }

 private:
  struct SequencedFragment {
    StreamPositions positions;
    Fragment fragment;
  };

  void queue_positions();
  bool has_capacity() const { return posted_count_ - peer_consumed_count_ < kWindowSize; }

  Channel& channel_;
  std::vector<SequencedFragment> unflushed_;
  std::deque<Fragment> received_;
  uint32_t posted_count_ = 0;
  uint32_t peer_consumed_count_ = 0;
  uint32_t consumed_count_ = 0;
  uint32_t reported_count_ = 0;
};

}  // namespace madtun
