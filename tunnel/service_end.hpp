// The service's end of one tunnel. The guest is untrusted: no input makes a call block, and invalid
// input throws TunnelError, after which the owner must destroy this object.
#pragma once

#include "tunnel/endpoint.hpp"
#include "tunnel/handshake.hpp"

namespace madtun {

class ServiceEnd {
 public:
  class Owner {
   public:
    virtual ~Owner() = default;
    virtual const Port& get_port() const = 0;
    // Sent before each port update, unless its id is zero.
    virtual VfInstance get_instance() const { return {}; }
    // A prefetch hint, with the unvalidated fragments whose MADs on_mad() receives next.
    virtual void on_batch(std::span<const Fragment> /*batch*/) {}
    virtual void on_mad(GuestPacket& packet) = 0;
    virtual bool on_listen(const Registration& registration) = 0;
    virtual void on_stop_listening(const Registration& registration) = 0;
    // `command` is the untrusted field of a hello.
    virtual void on_command_name(Bytes /*command*/) {}
    // The guest runs its own CM. Called before on_mad() and on_claim().
    virtual void on_cm_process(CmProcessId /*process*/) {}
    virtual ClaimResult on_claim(const ServiceClaim& /*claim*/) { return ClaimResult::not_allowed; }
    virtual void on_release(const ServiceClaim& /*claim*/) {}
    // Returns true if the VF may use the multicast group.
    virtual bool on_join_group(const Gid& /*group*/) { return false; }
    virtual void on_leave_group(const Gid& /*group*/) {}
    // The owner must respond with send_resolution(), now or later.
    virtual void on_resolve_address(const Gid& /*address*/) {}
    // Returns true if a MAD of this size may be queued for the guest.
    virtual bool has_capacity_for(const Mad& /*mad*/) const { return true; }
    // A new session has started on the stream. The owner must discard the previous session's state.
    virtual void on_new_session() {}
    // Returns the VF's tunnel QP, which the owner polls. An exception becomes a refusal.
    virtual std::shared_ptr<TunnelQp> get_tunnel_qp() {
      throw TunnelError("this socket does not support the verbs transport");
    }
    // The tunnel QP received a datagram for this tunnel. The owner must call poll() and flush().
    virtual void on_datagram() {}
  };

  ServiceEnd(Fd socket, Owner& owner)
      : channel_(std::move(socket), Channel::DescriptorPolicy::refused), owner_(owner) {}

  // Sends a refusal on a socket for which no ServiceEnd is created.
  static Fd refuse_connection(Fd socket, std::string_view reason);
  // This and refuse_connection() return the socket, because close() can block (see AsyncCloser).
  Fd release_socket() { return channel_.release_socket(); }

  int get_fd() const { return channel_.get_fd(); }
  bool has_unsent_commands() const { return channel_.get_unsent_size() != 0; }
  void on_readable();
  bool is_open() const { return endpoint_.has_value(); }
  bool uses_verbs() const { return tunnel_qp_ != nullptr; }
  // Sends `reason` as a refusal, and throws it as a TunnelError.
  [[noreturn]] void refuse(const std::string& reason);

  // Returns the number of fragments consumed.
  size_t poll();
  // Processes the fragments that the guest sent before it disconnected: at most one full ring.
  void drain();
  void post(const GuestAddress& address, const Mad& mad);
  bool has_notices_enabled() const { return notices_enabled_ && endpoint_; }
  // Discards `notice` if notices are disabled, or the channel's send buffer is half full.
  void send_notice(const TunnelNotice& notice);
  void send_resolution(const AddressResolution& resolution);
  void schedule_port_update() { is_port_update_pending_ = true; }
  void flush();
  bool arm() { return !endpoint_ || endpoint_->arm(); }
  size_t get_backlog_bytes() const { return endpoint_ ? endpoint_->get_backlog_bytes() : 0; }
  // The memory used by the channel's buffers and by a partially reassembled message.
  size_t get_buffer_bytes() const {
    return channel_.get_buffer_bytes() + (endpoint_ ? endpoint_->get_buffer_bytes() : 0);
  }

 private:
  // open_stream is distinct from open, because a stream accepts a further hello from a new session.
  enum class State : uint8_t { awaiting_hello, awaiting_proxy_qp, open, open_stream };

  void handle_frame(const Frame& frame);
  void on_hello(Bytes payload);
  void on_proxy_qp(Bytes payload);
  void on_listen(const Registration& registration);
  void on_claim(const ServiceClaim& claim);
  void on_join_group(const Gid& group);
  void open(std::unique_ptr<Transport> transport, State state = State::open);

  Channel channel_;
  Owner& owner_;
  State state_ = State::awaiting_hello;
  std::shared_ptr<TunnelQp> tunnel_qp_;  // This and secret_ are set only for verbs.
  uint64_t secret_ = 0;
  std::optional<Endpoint> endpoint_;  // Set in the states open and open_stream.
  bool is_port_update_pending_ = true;
  bool notices_enabled_ = false;
};

}  // namespace madtun
