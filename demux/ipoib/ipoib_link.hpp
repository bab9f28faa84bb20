// The service's presence in one partition: its UD QP, and the messages that it sends from there.
//
// Solicitations and announcements of both protocols go to the broadcast group. RFC 4391 sends an
// IPv6 solicitation to the target's solicited-node group, but that would cost the SA a join for
// each peer, and Linux accepts it from any group.
#pragma once

#include "demux/context.hpp"
#include "demux/ipoib/ipoib_delegate.hpp"
#include "demux/ipoib/pacer.hpp"
#include "mad/sa_records.hpp"

namespace madtun {

class IpoibLink {
 public:
  // Each port of the partition may get this many responses a second, and a burst of a quarter.
  static constexpr int kResponseRate = 1000;

  IpoibLink(const Context& context, IpoibDelegate& delegate, Partition partition);
  IpoibLink(const IpoibLink&) = delete;
  IpoibLink& operator=(const IpoibLink&) = delete;

  // `broadcast` is null until that group is joined. Call it after a change of the port too.
  void configure(const McMemberRecord* broadcast, std::map<Gid, Lid> groups);
  void close() { configure(nullptr, {}); }
  // Returns whether the result differs from the previous one.
  bool set_qp_result(const IpoibQpResult& result);

  bool is_ready() const { return get_qpn() != 0; }
  uint32_t get_qpn() const { return qp_result_.value_or(0); }
  std::string get_qp_error() const { return qp_result_.error_or(""); }
  const BroadcastGroup& get_broadcast_group() const { return broadcast_group_; }
  // The adapter returns each multicast packet to its sender too.
  bool is_own_packet(const NeighborPacket& packet) const;

  // Paces the probes and announcements of all VFs, which start together.
  Time reserve_send_time() { return pacer_.reserve_send_time(context_.now); }
  void send_solicitation(const Gid& target);
  void send_announcement(const Gid& address, const LinkAddress& link_address);
  // Sends nothing if the source port of `solicitation` exceeds kResponseRate.
  void send_response(const NeighborPacket& solicitation, const Gid& gid);

 private:
  struct ResponseLimiter : RateLimiter {
    ResponseLimiter() : RateLimiter(250ms) {}
  };

  void send_message(const Peer& destination, const NeighborMessage& message);

  const Context& context_;
  IpoibDelegate& delegate_;
  Partition partition_;
  Gid link_local_address_;
  std::optional<IpoibQpConfig> qp_config_;
  IpoibQpResult qp_result_;  // Zero while there is no QP and no error.
  BroadcastGroup broadcast_group_;
  Peer broadcast_peer_{};
  Pacer pacer_{100us, 128};
  // Indexed by the source LID, which a sender cannot forge.
  std::array<ResponseLimiter, 61> response_limiters_;
};

}  // namespace madtun
