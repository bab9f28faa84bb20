// The listening socket of a VF, and the accounting of its guests' descriptors.
//
// A guest's socket is counted until it is fully closed, which the guest can delay in two ways. It
// can send a descriptor whose close() blocks (see AsyncCloser). It can also leave unread the memfd
// that it was sent: the kernel counts descriptors in flight against the sender's RLIMIT_NOFILE, and
// above that limit passes no more to any guest.
#pragma once

#include "config/owner.hpp"
#include "daemon/port/descriptor_budget.hpp"
#include "daemon/runtime/event_loop.hpp"
#include "os/async_closer.hpp"
#include "os/credentials.hpp"
#include "os/unix_socket.hpp"

namespace madtun {

// Returns the supplementary groups that the peer had at connect(), or none on an error.
std::vector<gid_t> get_peer_groups(int socket);
// Returns whether `peer`, which is connected to `socket`, could connect to a socket of `owner`.
bool is_peer_permitted(int socket, const Credentials& peer, const Owner& owner);

class VfSocket {
 public:
  // No guest is accepted until start_accepting() is called, or one second has passed. The SA can
  // confirm the VF in that time, so a guest that reattaches after a restart of the service does not
  // observe a briefly inactive port.
  VfSocket(EventLoop& loop, std::unique_ptr<UnixListener> listener, const DescriptorBudget& budget,
           std::function<void(Fd guest)> on_guest);
  // Keeps the directory, because a container may have it mounted.
  ~VfSocket();

  void start_accepting();
  void recreate_socket();
  std::unique_ptr<UnixListener> release();

  bool can_allocate_descriptor() const { return budget_.can_allocate(*account_); }
  // Charges `count` descriptors to the VF for the lifetime of the lease.
  MemoryLease lease_descriptors(size_t count) const { return {account_, count}; }

  // Closes `guest` on another thread, because a guest can make close() block.
  void close(Fd guest);
  // Shuts the connection down immediately, but counts the socket until the guest has read all
  // output or disconnected.
  void close_after_read(Fd guest);
  size_t count_unread_sockets() const { return unread_sockets_.size(); }

 private:
  void update_closing_lease();

  const DescriptorBudget& budget_;
  std::shared_ptr<MemoryAccount> account_;
  AsyncCloser closer_;
  std::vector<Fd> unread_sockets_;
  MemoryLease closing_lease_;  // For the sockets in closer_ and unread_sockets_.
  bool is_recount_scheduled_ = false;
  std::unique_ptr<UnixListener> listener_;
  EventLoop::Source accept_source_, resume_timer_, recount_timer_;
};

}  // namespace madtun
