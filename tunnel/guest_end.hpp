// The guest's end of one tunnel. Only the wait_* functions block. After a TunnelError the object is
// unusable.
#pragma once

#include <string>

#include "tunnel/endpoint.hpp"
#include "tunnel/handshake.hpp"

namespace madtun {

class GuestEnd {
 public:
  // Connects and sends the hello. It opens only a socket, so an untrusted path is safe even for
  // root.
  GuestEnd(const std::string& socket_path, TransportKind transport);
  // For a stream, `channel` may be a serial port. An empty `on_notice` disables notices.
  GuestEnd(Fd channel, TransportKind transport, CmProcessId cm_process = {},
           NoticeHandler on_notice = {});

  // Call on_readable() when get_fd() is readable, and no later than get_next_deadline().
  int get_fd() const { return handshake_->get_fd(); }
  Time get_next_deadline() const { return handshake_->get_next_deadline(); }
  void on_readable();

  // True once the handshake is complete. get_port() and get_endpoint() require it.
  bool is_ready() const { return state_ == State::ready; }
  void wait_until_ready(Time deadline);
  const Port& get_port() const { return port_; }
  // Returns true once after port data has arrived.
  bool pop_port_update() { return std::exchange(has_port_update_, false); }
  const VfInstance& get_instance() const { return instance_; }
  Endpoint& get_endpoint() { return *endpoint_; }

  void listen(const Registration& registration);
  // Waits for the reply to listen(), and returns true if the registration was accepted.
  bool wait_for_reply(const Registration& registration, Time deadline);
  void stop_listening(const Registration& registration);

  void claim_service_id(const ServiceClaim& claim);
  ClaimResult wait_for_reply(const ServiceClaim& claim, Time deadline);
  void release_service_id(const ServiceClaim& claim);

  void join_group(const Gid& group) { channel_.send(TunnelCommand::join_group, to_bytes(group)); }
  void leave_group(const Gid& group) { channel_.send(TunnelCommand::leave_group, to_bytes(group)); }
  std::vector<JoinReply> pop_join_replies() { return std::exchange(join_replies_, {}); }

  void resolve_address(const Gid& address) {
    channel_.send(TunnelCommand::resolve_address, to_bytes(address));
  }
  std::vector<AddressResolution> pop_address_resolutions() {
    return std::exchange(address_resolutions_, {});
  }

  // Registrations and claims whose refusal arrived outside wait_for_reply().
  bool has_refusals() const { return !refused_registrations_.empty() || !refused_claims_.empty(); }
  std::vector<Registration> pop_refused_registrations() {
    return std::exchange(refused_registrations_, {});
  }
  std::vector<ServiceClaim> pop_refused_claims() { return std::exchange(refused_claims_, {}); }

 private:
  using State = GuestHandshake::State;

  void handle_frame(const Frame& frame);
  void continue_handshake(const Frame& frame);
  void wait_for_command(Time deadline);

  Channel channel_;
  NoticeHandler on_notice_;
  State state_ = State::awaiting_welcome;
  std::unique_ptr<GuestHandshake> handshake_;
  std::optional<Endpoint> endpoint_;  // Set in the states awaiting_port and ready.
  Port port_;
  bool has_port_update_ = false;
  VfInstance instance_{};
  std::optional<ListenReply> listen_reply_;
  std::vector<Registration> refused_registrations_;
  size_t pending_claim_count_ = 0;
  ClaimResult last_claim_result_{};
  std::vector<ServiceClaim> refused_claims_;
  std::vector<JoinReply> join_replies_;
  std::vector<AddressResolution> address_resolutions_;
};

}  // namespace madtun
