// The verbs handshake. After the welcome, the service sends its tunnel QP's attributes and a secret
// for the tunnel. The guest creates a proxy QP at the same address, and responds with its QP
// number. Only then does the service send the port data, which signals that it accepts the guest's
// datagrams.
#include "tunnel/handshake.hpp"

#include "tunnel/verbs/verbs.hpp"

namespace madtun {
namespace {

class VerbsHandshake : public GuestHandshake {
 public:
  explicit VerbsHandshake(Channel& channel) : GuestHandshake(channel) {
    fds_.add(channel.get_fd());
  }

  std::unique_ptr<Transport> on_frame(const Frame& frame) override {
    if (frame.command != TunnelCommand::tunnel_qp) return nullptr;
    const auto& offer = decode<VerbsOffer>(frame.payload);
    proxy_qp_ = std::make_shared<TunnelQp>(offer.attributes, 1, counters_);
    fds_.add(proxy_qp_->get_fd());
    channel_.send(TunnelCommand::proxy_qp, to_bytes(Be32(proxy_qp_->get_number())));
    return std::make_unique<VerbsTransport>(proxy_qp_, offer.qp, offer.secret, [] {});
  }

  int get_fd() const override { return fds_.get_fd(); }
  Time get_next_deadline() const override {
    return proxy_qp_ ? proxy_qp_->get_next_deadline() : kNever;
  }
  void advance(State state) override {
    if (state > State::awaiting_transport) proxy_qp_->process_events();
  }

 private:
  EpollSet fds_;  // The channel, and the proxy QP once it exists.
  VerbsCounters counters_;
  std::shared_ptr<TunnelQp> proxy_qp_;
};

}  // namespace

std::unique_ptr<GuestHandshake> request_verbs(Channel& channel) {
  return std::make_unique<VerbsHandshake>(channel);
}

uint64_t offer_tunnel_qp(Channel& channel, const TunnelQp& qp) {
  const uint64_t secret = generate_random_bits();
  channel.send(TunnelCommand::welcome, to_bytes(Welcome{kTunnelVersion}));
  channel.send(TunnelCommand::tunnel_qp,
               to_bytes(VerbsOffer{qp.get_attributes(), qp.get_number(), secret}));
  return secret;
}

std::unique_ptr<Transport> accept_proxy_qp(std::shared_ptr<TunnelQp> qp, uint32_t proxy_qp,
                                           uint64_t secret, std::function<void()> on_datagram) {
  constexpr uint32_t kMulticastQp = 0xff'ffff;
  if (proxy_qp <= kGsiQp || proxy_qp >= kMulticastQp) {
    throw TunnelError("invalid proxy QP number ", proxy_qp);
  }
  return std::make_unique<VerbsTransport>(std::move(qp), proxy_qp, secret, std::move(on_datagram));
}

}  // namespace madtun
