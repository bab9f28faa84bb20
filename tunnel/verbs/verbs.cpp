#include "tunnel/verbs/verbs.hpp"

#include <algorithm>

namespace madtun {

TunnelQp::TunnelQp(const QpAttributes& attributes, uint32_t max_peers, VerbsCounters& counters)
    : qp_(attributes, max_peers * ReliableStream::kMaxInFlight,
          std::min(max_peers * ReliableStream::kMaxInFlight, kMaxSendDepth)),
      max_peers_(max_peers),
      counters_(counters) {}

Time TunnelQp::get_next_deadline() const {
  Time deadline = qp_.get_next_deadline();
  for (const auto& [secret, peer] : peers_) {
    deadline = std::min(deadline, peer->stream_.get_next_deadline());
  }
  return deadline;
}

void TunnelQp::process_events() {
  const auto receive = std::bind_front(&TunnelQp::dispatch_datagram, this);
  if (qp_.poll(Clock::now(), receive)) ++counters_.recoveries;
  for (const auto& [secret, peer] : peers_) peer->flush();
}

void TunnelQp::dispatch_datagram(const UdQp::ReceivedDatagram& received) {
  const auto increment = [](uint64_t& counter) { ++counter; };
  const auto* const datagram = view_as<Datagram>(received.payload);
  const size_t size = datagram != nullptr ? sizeof(Datagram) : sizeof(Datagram::Header);
  if (received.payload.size() != size) return increment(counters_.wrong_length);
  const auto& header = *view_as<Datagram::Header>(received.payload);
  const auto is_sender = [&](const auto& peer) {
    return peer.second->peer_qp_ == received.source.qp;
  };
  const auto entry = peers_.find(header.secret);
  const bool has_secret = entry != peers_.end();
  if (!has_secret && std::ranges::any_of(peers_, is_sender))
    return increment(counters_.wrong_secret);
  if (!has_secret || !is_sender(*entry)) return increment(counters_.wrong_qp);
  if (!received.has_local_sgid) return increment(counters_.wrong_gid);
  entry->second->stream_.receive(header.positions,
                                 datagram != nullptr ? &datagram->fragment : nullptr);
  entry->second->on_datagram_();
}

VerbsTransport::VerbsTransport(std::shared_ptr<TunnelQp> qp, uint32_t peer_qp, uint64_t secret,
                               std::function<void()> on_datagram)
    : qp_(std::move(qp)), peer_qp_(peer_qp), secret_(secret), on_datagram_(std::move(on_datagram)) {
  if (qp_->peers_.size() == qp_->max_peers_ || !qp_->peers_.emplace(secret, this).second) {
    throw TunnelError("the VF has reached its limit of ", qp_->max_peers_, " verbs attachments");
  }
}

void VerbsTransport::flush() {
  const Time now = Clock::now();
  const auto send = [this, &now](const StreamPositions& positions, const Fragment* fragment) {
    const Datagram::Header header{secret_, positions};
    if (fragment == nullptr) return qp_->qp_.send(peer_qp_, to_bytes(header), now);
    return qp_->qp_.send(peer_qp_, to_bytes(Datagram{header, *fragment}), now);
  };
  if (!stream_.transmit(now, send)) return;
  ++qp_->counters_.resends;
  qp_->qp_.invalidate_address();
}

}  // namespace madtun
