// The server side of the control sockets, of which there is one for each role.
//
// The server runs on the routing thread, so all its sockets are non-blocking. A client sends one
// request, as one line. Output is queued and sent as the client reads it, and the connection closes
// after the response. A long-running request, such as a change or a trace, holds only a weak
// reference to its client, so a client may disconnect at any time.
//
// Bounds, per role, so that monitors cannot lock out an operator: kMaxClients connections,
// kMaxRequestSize bytes per request, and kRequestTimeout to send it. Only the control role may also
// send a body. A client that stalls cannot lock out another: it is disconnected if its slot is
// needed, or if the output that is buffered for all clients exceeds kMaxBufferedBytes. Traces
// have no end, so they may use only kMaxTraces of the slots. Up to kMaxWaits waits need no slot.
//
// Any user can connect to the owners' socket. It has more slots, of which one owner gets a few, and
// it accepts at most kOwnerAcceptsPerSecond clients. No client can make close() block this thread.
#pragma once

#include <list>

#include "daemon/api/owner_access.hpp"
#include "daemon/daemon.hpp"
#include "os/async_closer.hpp"
#include "os/unix_socket.hpp"

namespace madtun {

class RoleServer {
 public:
  static constexpr size_t kMaxClients = 64;
  static constexpr size_t kMaxTraces = 48, kMaxTracesPerOwner = 4;
  static constexpr size_t kMaxWaits = Worker::kMaxQueuedJobs - kMaxClients;
  static constexpr int kOwnerAcceptsPerSecond = 1000;
  static constexpr size_t kMaxBufferedBytes = size_t{8}
                                              << 20;  // Excluding the most recent reader's.
  static constexpr Duration kStallTimeout = 1s;
  static constexpr size_t kMaxRequestSize = 65536, kMaxOwnerRequestSize = 4096;
  static constexpr Duration kRequestTimeout = 10s;

  RoleServer(EventLoop& loop, Daemon& daemon, ClientRole role);
  void recreate_socket();

 private:
  struct ClientSocket;
  using Clients = std::list<std::shared_ptr<ClientSocket>>;

  bool has_free_slot();
  void accept_client();
  void admit_owner(ClientSocket& client);
  void remove_client(Clients::iterator client);
  void evict_stalled_client();
  void enforce_buffer_limit();
  // Returns false if the connection must be closed.
  bool handle_io(const std::shared_ptr<ClientSocket>& client);
  void handle_input(const std::shared_ptr<ClientSocket>& client, std::string_view input);
  void parse_request(ClientSocket& client) const;

  EventLoop& loop_;
  Daemon& daemon_;
  ClientRole role_;
  // Separate from the change worker, so that a blocked disk does not block `status`.
  Worker query_worker_;
  UnixListener listener_;
  EventLoop::Source accept_source_;
  EventLoop::Source resume_timer_;
  EventLoop::Source buffer_limit_timer_;
  size_t buffered_bytes_ = 0;  // The sum over clients_.
  Clients clients_;
  AsyncCloser closer_;
  OwnerAccess owner_access_;
  RateLimiter owner_accept_limiter_{100ms};
};

class ControlServer {
 public:
  ControlServer(EventLoop& loop, Daemon& daemon);

 private:
  RoleServer control_, monitor_, owner_;
};

}  // namespace madtun
