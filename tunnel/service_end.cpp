#include "tunnel/service_end.hpp"

#include <utility>

#include "tunnel/shm/shared_memory.hpp"
#include "tunnel/verbs/verbs.hpp"

namespace madtun {
namespace {

constexpr size_t kMaxUnsentBytes = size_t{128} << 10;  // Includes a stream's full window.
constexpr size_t kMaxEchoBacklogBytes = size_t{1} << 20;

Bytes to_text_bytes(std::string_view text) {
  return {reinterpret_cast<const uint8_t*>(text.data()), text.size()};
}

}  // namespace

Fd ServiceEnd::refuse_connection(Fd socket, std::string_view reason) {
  Channel channel(std::move(socket), Channel::DescriptorPolicy::refused);
  channel.send(TunnelCommand::refusal, to_text_bytes(reason));
  try {
    channel.read();               // close() is cheaper with an empty receive queue.
  } catch (const TunnelError&) {  // The socket is about to be closed.
  }
  return channel.release_socket();
}

void ServiceEnd::refuse(const std::string& reason) {
  channel_.send(TunnelCommand::refusal, to_text_bytes(reason));
  throw TunnelError(reason);
}

void ServiceEnd::on_readable() {
  channel_.read();
  while (const auto frame = channel_.parse_next_frame()) handle_frame(*frame);
  if (channel_.get_unsent_size() > kMaxUnsentBytes) {
    throw TunnelError("the guest's unread replies exceed ", kMaxUnsentBytes, " bytes");
  }
}

void ServiceEnd::handle_frame(const Frame& frame) {
  const auto [command, payload] = frame;
  if (state_ == State::awaiting_hello) {
    if (command == TunnelCommand::hello) return on_hello(payload);
    // QEMU reconnected, and its guest still uses the session of the previous connection.
    if (command == TunnelCommand::fragments) return channel_.send(TunnelCommand::unknown_session);
    refuse("the first command must be a hello, but is " +
           std::to_string(std::to_underlying(command)));
  }
  if (state_ == State::awaiting_proxy_qp) {
    if (command == TunnelCommand::proxy_qp) return on_proxy_qp(payload);
    refuse("the second command must be proxy_qp, but is " +
           std::to_string(std::to_underlying(command)));
  }
  if (state_ == State::open_stream && command == TunnelCommand::hello) return on_hello(payload);
  if (state_ == State::open_stream && command == TunnelCommand::fragments) {
    return endpoint_->get_transport().on_command(payload);
  }
  if (command == TunnelCommand::listen) return on_listen(decode<Registration>(payload));
  if (command == TunnelCommand::stop_listening) {
    return owner_.on_stop_listening(decode<Registration>(payload));
  }
  if (command == TunnelCommand::claim) return on_claim(decode<ServiceClaim>(payload));
  if (command == TunnelCommand::release) return owner_.on_release(decode<ServiceClaim>(payload));
  if (command == TunnelCommand::join_group) return on_join_group(decode<Gid>(payload));
  if (command == TunnelCommand::leave_group) return owner_.on_leave_group(decode<Gid>(payload));
  if (command == TunnelCommand::resolve_address)
    return owner_.on_resolve_address(decode<Gid>(payload));
  // An open tunnel ignores other commands: wake, and those of later protocol versions.
}

void ServiceEnd::on_hello(Bytes payload) {
  const Hello hello = decode_hello(payload);
  if (hello.oldest_version > kTunnelVersion || hello.newest_version < kTunnelVersion) {
    refuse("tunnel version mismatch: the service supports " + std::to_string(kTunnelVersion) +
           ", the guest " + std::to_string(hello.oldest_version) + " to " +
           std::to_string(hello.newest_version));
  }
  const TransportKind kind = hello.transport;
  if (state_ == State::open_stream) {
    if (kind != TransportKind::stream)
      refuse("an open stream cannot change to transport " +
             std::to_string(std::to_underlying(kind)));
    owner_.on_new_session();
  }
  owner_.on_command_name(hello.command);
  if (hello.cm_process) owner_.on_cm_process(hello.cm_process);
  notices_enabled_ = hello.enable_notices != 0;
  if (kind == TransportKind::shared_memory) return open(accept_shared_memory(channel_));
  if (kind == TransportKind::stream)
    return open(accept_stream(channel_, hello), State::open_stream);
  if (kind != TransportKind::verbs) refuse("unknown transport " + std::to_string(uint8_t(kind)));
  try {
    tunnel_qp_ = owner_.get_tunnel_qp();
  } catch (const std::runtime_error& error) {
    refuse(error.what());
  }
  secret_ = offer_tunnel_qp(channel_, *tunnel_qp_);
  state_ = State::awaiting_proxy_qp;
}

void ServiceEnd::on_proxy_qp(Bytes payload) {
  const uint32_t qp_number = decode<Be32>(payload);
  try {
    open(accept_proxy_qp(tunnel_qp_, qp_number, secret_, [this] { owner_.on_datagram(); }));
  } catch (const TunnelError& error) {
    refuse(error.what());
  }
}

// The next flush() sends the port data, which completes every handshake.
void ServiceEnd::open(std::unique_ptr<Transport> transport, State state) {
  endpoint_.emplace(std::move(transport), kMaxMessageFromGuest);
  is_port_update_pending_ = true;
  state_ = state;
}

void ServiceEnd::on_listen(const Registration& registration) {
  const bool is_accepted = registration.methods && owner_.on_listen(registration);
  channel_.send(TunnelCommand::listen_reply, to_bytes(ListenReply{registration, is_accepted}));
}

void ServiceEnd::on_claim(const ServiceClaim& claim) {
  channel_.send(TunnelCommand::claim_reply, to_bytes(ClaimReply{claim, owner_.on_claim(claim)}));
}

void ServiceEnd::on_join_group(const Gid& group) {
  channel_.send(TunnelCommand::join_reply, to_bytes(JoinReply{group, owner_.on_join_group(group)}));
}

void ServiceEnd::send_resolution(const AddressResolution& resolution) {
  channel_.send(TunnelCommand::resolve_reply, to_bytes(resolution));
}

size_t ServiceEnd::poll() {
  if (!endpoint_) return 0;
  const auto on_batch = [this](std::span<const Fragment> batch) { owner_.on_batch(batch); };
  return endpoint_->poll(on_batch, [this](Fragment::Kind kind, GuestPacket& packet) {
    if (kind == Fragment::Kind::mad) {
      owner_.on_mad(packet);
    } else if (kind == Fragment::Kind::echo && get_backlog_bytes() < kMaxEchoBacklogBytes &&
               owner_.has_capacity_for(packet.mad)) {
      endpoint_->post(kind, packet.address, packet.timeout, packet.mad);
    }
  });
}

void ServiceEnd::drain() {
  if (tunnel_qp_) tunnel_qp_->process_events();
  try {
    for (size_t count = 0; count < Ring::kSlotCount && poll() != 0;) count += Endpoint::kBatchSize;
  } catch (const TunnelError&) {  // The tunnel is about to be closed.
  }
}

void ServiceEnd::post(const GuestAddress& address, const Mad& mad) {
  if (endpoint_) endpoint_->post(Fragment::Kind::mad, address, 0ms, mad);
}

void ServiceEnd::send_notice(const TunnelNotice& notice) {
  if (!has_notices_enabled() || channel_.get_unsent_size() > kMaxUnsentBytes / 2) return;
  channel_.send(TunnelCommand::notice, encode_notice(notice));
}

void ServiceEnd::flush() {
  channel_.flush();
  if (!endpoint_) return;
  // Port updates are coalesced until the channel's send buffer is empty.
  if (channel_.get_unsent_size() == 0 && is_port_update_pending_) {
    is_port_update_pending_ = false;
    if (const VfInstance instance = owner_.get_instance(); instance.id != 0) {
      channel_.queue(TunnelCommand::instance, to_bytes(instance));
    }
    channel_.send(TunnelCommand::port, encode_port(owner_.get_port()));
  }
  endpoint_->flush();
}

}  // namespace madtun
