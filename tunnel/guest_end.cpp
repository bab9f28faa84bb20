#include "tunnel/guest_end.hpp"

#include <poll.h>

#include <cerrno>

#include "os/unix_socket.hpp"

namespace madtun {

GuestEnd::GuestEnd(const std::string& socket_path, TransportKind transport)
    : GuestEnd(connect_to(socket_path), transport) {}

GuestEnd::GuestEnd(Fd channel, TransportKind transport, CmProcessId cm_process,
                   NoticeHandler on_notice)
    : channel_(std::move(channel), Channel::DescriptorPolicy::accepted),
      on_notice_(std::move(on_notice)) {
  const uint64_t session = generate_random_bits();
  if (transport == TransportKind::verbs) {
    handshake_ = request_verbs(channel_);
  } else if (transport == TransportKind::stream) {
    handshake_ = request_stream(channel_, session);
  } else {
    handshake_ = request_shared_memory(channel_);
  }
  Hello hello{kTunnelVersion, kTunnelVersion, transport, session, cm_process, bool{on_notice_}};
  // The service's unit hides other users' processes in /proc.
  std::string_view(program_invocation_short_name)
      .copy(reinterpret_cast<char*>(hello.command.data()), hello.command.size());
  channel_.send(TunnelCommand::hello, to_bytes(hello));
}

void GuestEnd::on_readable() {
  channel_.flush();
  channel_.read();
  while (const auto frame = channel_.parse_next_frame()) handle_frame(*frame);
  handshake_->advance(state_);
}

void GuestEnd::continue_handshake(const Frame& frame) {
  if (state_ == State::awaiting_welcome) {
    // Before the welcome, a stream may still contain commands for its previous session.
    if (frame.command != TunnelCommand::welcome) return;
    const auto& welcome = decode<Welcome>(frame.payload);
    if (!handshake_->matches_session(welcome)) return;
    if (welcome.version != kTunnelVersion) {
      throw TunnelError("tunnel version mismatch: expected ", kTunnelVersion, ", received ",
                        welcome.version);
    }
    state_ = State::awaiting_transport;
  }
  if (std::unique_ptr<Transport> transport = handshake_->on_frame(frame)) {
    endpoint_.emplace(std::move(transport), kMaxMessageToGuest);
    state_ = State::awaiting_port;
  }
}

void GuestEnd::handle_frame(const Frame& frame) {
  if (frame.command == TunnelCommand::refusal) {
    throw TunnelError(std::string(frame.payload.begin(), frame.payload.end()));
  }
  if (state_ < State::awaiting_port) return continue_handshake(frame);
  switch (frame.command) {
    case TunnelCommand::fragments:
      endpoint_->get_transport().on_command(frame.payload);
      break;
    case TunnelCommand::unknown_session:
      throw TunnelClosed();
    case TunnelCommand::tunnel_qp:
      throw TunnelError("unexpected tunnel_qp command after the handshake");
    case TunnelCommand::instance:
      instance_ = decode<VfInstance>(frame.payload);
      break;
    case TunnelCommand::port:
      port_ = decode_port(frame.payload);
      has_port_update_ = true;
      state_ = State::ready;
      break;
    case TunnelCommand::notice:
      if (on_notice_) on_notice_(decode_notice(frame.payload));
      break;
    case TunnelCommand::listen_reply:
      listen_reply_ = decode<ListenReply>(frame.payload);
      if (listen_reply_->accepted == 0)
        refused_registrations_.push_back(listen_reply_->registration);
      break;
    case TunnelCommand::join_reply:
      join_replies_.push_back(decode<JoinReply>(frame.payload));
      break;
    case TunnelCommand::resolve_reply:
      address_resolutions_.push_back(decode<AddressResolution>(frame.payload));
      break;
    case TunnelCommand::claim_reply: {
      const auto& [claim, result] = decode<ClaimReply>(frame.payload);
      --pending_claim_count_;
      last_claim_result_ = result;
      if (result != ClaimResult::accepted) refused_claims_.push_back(claim);
      break;
    }
    default:
      break;
  }
}

void GuestEnd::wait_for_command(Time deadline) {
  if (Clock::now() >= deadline) throw TunnelError("timed out waiting for the service");
  wait_for_events(get_fd(), POLLIN, std::min(deadline, get_next_deadline()));
  on_readable();
}

void GuestEnd::wait_until_ready(Time deadline) {
  while (!is_ready()) wait_for_command(deadline);
}

void GuestEnd::listen(const Registration& registration) {
  listen_reply_.reset();
  channel_.send(TunnelCommand::listen, to_bytes(registration));
}

bool GuestEnd::wait_for_reply(const Registration& registration, Time deadline) {
  while (!listen_reply_ || listen_reply_->registration != registration) wait_for_command(deadline);
  std::erase(refused_registrations_, registration);
  return listen_reply_->accepted != 0;
}

void GuestEnd::stop_listening(const Registration& registration) {
  channel_.send(TunnelCommand::stop_listening, to_bytes(registration));
}

void GuestEnd::claim_service_id(const ServiceClaim& claim) {
  ++pending_claim_count_;
  channel_.send(TunnelCommand::claim, to_bytes(claim));
}

// Replies arrive in order, so the last reply belongs to the most recent claim.
ClaimResult GuestEnd::wait_for_reply(const ServiceClaim& claim, Time deadline) {
  while (pending_claim_count_ != 0) wait_for_command(deadline);
  if (!refused_claims_.empty() && refused_claims_.back() == claim) refused_claims_.pop_back();
  return last_claim_result_;
}

void GuestEnd::release_service_id(const ServiceClaim& claim) {
  channel_.send(TunnelCommand::release, to_bytes(claim));
}

}  // namespace madtun
