// The transport for a guest that is trusted with uverbs: UD datagrams between its proxy QP and its
// VF's tunnel QP. Both are instances of TunnelQp; a proxy QP has exactly one peer.
//
// Any sender that can reach the port can forge a QP number and a GID, so each datagram also carries
// the tunnel's secret, which is exchanged on the command channel.
#pragma once

#include <unordered_map>

#include "tunnel/transport.hpp"
#include "tunnel/verbs/reliable_stream.hpp"
#include "tunnel/verbs/ud_qp.hpp"

namespace madtun {

struct VerbsCounters {
  uint64_t wrong_length = 0;
  uint64_t wrong_qp = 0;
  uint64_t wrong_gid = 0;
  uint64_t wrong_secret = 0;
  uint64_t recoveries = 0;
  uint64_t resends = 0;  // Retransmission timeouts.
};

class VerbsTransport;

class TunnelQp {
 public:
  // Allocates receive buffers for the maximum number of datagrams in flight from `max_peers` peers.
  TunnelQp(const QpAttributes& attributes, uint32_t max_peers, VerbsCounters& counters);

  const QpAttributes& get_attributes() const { return qp_.get_attributes(); }
  uint32_t get_number() const { return qp_.get_number(); }
  size_t get_buffer_bytes() const { return qp_.get_buffer_bytes(); }

  // Call process_events() when get_fd() is readable, and no later than get_next_deadline().
  // VerbsTransport::flush() can make that deadline earlier.
  int get_fd() const { return qp_.get_fd(); }
  Time get_next_deadline() const;
  void process_events();

 private:
  friend class VerbsTransport;

  static constexpr uint32_t kMaxSendDepth = 256;

  void dispatch_datagram(const UdQp::ReceivedDatagram& received);

  UdQp qp_;
  uint32_t max_peers_;
  VerbsCounters& counters_;
  std::unordered_map<uint64_t, VerbsTransport*> peers_;  // Keyed by secret.
};

class VerbsTransport : public Transport {
 public:
  // TunnelQp::process_events() calls `on_datagram` for each valid datagram. Throws if `qp` already
  // has its maximum number of peers.
  VerbsTransport(std::shared_ptr<TunnelQp> qp, uint32_t peer_qp, uint64_t secret,
                 std::function<void()> on_datagram);
  VerbsTransport(const VerbsTransport&) = delete;
  VerbsTransport& operator=(const VerbsTransport&) = delete;
  ~VerbsTransport() override { qp_->peers_.erase(secret_); }

  Fragment* post() override { return stream_.post(); }
  void flush() override;
  size_t poll(std::span<Fragment> fragments) override { return stream_.consume(fragments); }
  bool arm(bool wake_on_capacity) override {
    return !stream_.has_received_fragments() && !(wake_on_capacity && stream_.has_capacity());
  }
  bool is_send_complete() const override { return stream_.is_send_complete(); }

 private:
  friend class TunnelQp;

  std::shared_ptr<TunnelQp> qp_;
  uint32_t peer_qp_;
  uint64_t secret_;
  std::function<void()> on_datagram_;
  ReliableStream stream_;
};

}  // namespace madtun
