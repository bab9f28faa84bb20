// Multiplexes a VF's single tunnel among the machine's processes. Each connects to an ordinary VF
// socket.
//
// The guest library does not use a TID's top 16 bits, so the mux stores the client number there. A
// response then identifies its client, and no table of requests is needed. A request is delivered
// to the client that is registered for it. Number zero is reserved for GuestRegistrations.
#pragma once

#include <map>

#include "guest/agent/registrations.hpp"
#include "guest/tunnel_link.hpp"
#include "os/unix_socket.hpp"
#include "tunnel/protocol.hpp"

namespace madtun {

class TunnelMux : Link::Receiver {
 public:
  static constexpr size_t kMaxClients = 256;
  static constexpr size_t kMaxBacklog = size_t{64} << 20;  // For each client.

  TunnelMux(TunnelLink& host, const std::string& path);
  ~TunnelMux() override;

  // Waits for I/O, for `extra_fd` to be readable, or until `deadline`, and then processes the I/O.
  void run_iteration(int extra_fd, Time deadline);
  // Forwards `notice` to the client that `notice.tid` identifies.
  void forward_notice(const TunnelNotice& notice);
  const Port& get_port() const { return client_port_; }

 private:
  struct Client;

  void on_receive(GuestPacket& packet) override;
  void accept_client();
  void update_port();

  TunnelLink& host_;
  UnixListener listener_;
  Port host_port_, client_port_;
  GuestRegistrations registrations_;
  uint16_t last_number_ = 0;
  std::map<uint16_t, std::unique_ptr<Client>> clients_;  // By number.
};

}  // namespace madtun
