// Transport negotiation. GuestEnd and ServiceEnd implement the states and steps that are common to
// all transports. The transport-specific steps are declared here, and defined in each transport's
// directory.
//
//   guest                          service
//   hello (versions, transport) ->
//                               <- welcome (with shm, the memfd; on a stream, the session)
//                               <- tunnel_qp (only with verbs)
//   proxy_qp (only with verbs)  ->
//                               <- port
//
// The service may send a refusal instead of any of its commands.
#pragma once

#include <functional>
#include <memory>

#include "tunnel/channel.hpp"
#include "tunnel/transport.hpp"

namespace madtun {

class TunnelQp;

// The guest's side of one transport's handshake. After the handshake it drives the transport's
// timers and completion events.
class GuestHandshake {
 public:
  // The states in their order of occurrence. A failure throws, and so has no state.
  enum class State : uint8_t { awaiting_welcome, awaiting_transport, awaiting_port, ready };

  explicit GuestHandshake(Channel& channel) : channel_(channel) {}
  virtual ~GuestHandshake() = default;

  // Returns false if `welcome` responds to the hello of a previous session on the channel.
  virtual bool matches_session(const Welcome& /*welcome*/) const { return true; }
  // Called with the welcome and each later frame, until it returns a non-null transport.
  virtual std::unique_ptr<Transport> on_frame(const Frame& frame) = 0;

  // GuestEnd calls advance() when get_fd() is readable, and no later than get_next_deadline().
  virtual int get_fd() const { return channel_.get_fd(); }
  virtual Time get_next_deadline() const { return kNever; }
  virtual void advance(State /*state*/) {}

 protected:
  Channel& channel_;
};

// The guest calls one of these immediately before it sends its hello.
std::unique_ptr<GuestHandshake> request_shared_memory(Channel& channel);
std::unique_ptr<GuestHandshake> request_stream(Channel& channel, uint64_t session);
std::unique_ptr<GuestHandshake> request_verbs(Channel& channel);

// The service responds to a hello with one of these three. Each sends the welcome.
std::unique_ptr<Transport> accept_shared_memory(Channel& channel);
std::unique_ptr<Transport> accept_stream(Channel& channel, const Hello& hello);
// Returns the tunnel's secret, for accept_proxy_qp().
uint64_t offer_tunnel_qp(Channel& channel, const TunnelQp& qp);

// The service's second step for verbs. The message of a TunnelError becomes the refusal's text.
std::unique_ptr<Transport> accept_proxy_qp(std::shared_ptr<TunnelQp> qp, uint32_t proxy_qp,
                                           uint64_t secret, std::function<void()> on_datagram);

}  // namespace madtun
