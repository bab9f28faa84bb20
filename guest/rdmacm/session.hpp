// A process's RDMA-CM session: connects the ucma layer to the process's VFs and to the channel
// descriptors. It is not thread-safe.
#pragma once

#include <poll.h>

#include <functional>
#include <list>
#include <random>
#include <unordered_map>

#include "guest/rdmacm/channel_socket.hpp"
#include "guest/rdmacm/descriptor_table.hpp"
#include "guest/rdmacm/netlink_stack.hpp"
#include "guest/rdmacm/ucma/commands.hpp"
#include "guest/rdmacm/vf_session.hpp"

namespace madtun::rdmacm {

class Session : Host, Caller {
 public:
  // Connects to each of the process's VFs. Throws if none of them can use RDMA-CM, and otherwise
  // retries the others in the background. Other threads call `on_work` when process_io() is
  // required.
  Session(DescriptorTable& descriptors, const std::function<void()>& on_work);

  // Returns the channel's descriptor.
  int open_channel(bool is_nonblocking);
  void add_descriptor(int fd, ChannelId channel);
  // The channel closes with its last descriptor. Any other descriptor is ignored.
  void remove_descriptor(int fd);
  // Returns zero or an errno.
  int execute_command(ChannelId channel, Bytes command);
  // Returns the port of each VF.
  std::vector<Port> list_ports();

  // Call process_io() when one of these descriptors is readable, and by get_next_deadline(). They
  // are constant for the session's lifetime.
  std::vector<pollfd> list_poll_fds() const;
  Time get_next_deadline();
  // `fds` is the result of list_poll_fds(), after poll().
  void process_io(std::span<const pollfd> fds);
  // Call after each of the methods above. The caller must send the returned wake-ups.
  std::vector<ChannelSocket::Wakeup> update_readiness();

  void flush_before_exit(Time deadline);
  // Call in the child of a fork, before destroying the session.
  void invalidate_descriptors();

 private:
  uint32_t generate_random() override { return static_cast<uint32_t>(random_()); }
  NetworkStack& get_network_stack() override { return network_stack_; }
  void on_events_changed(ChannelId channel, bool has_events) override;

  void* get_memory(uint64_t address, size_t size) override;
  ChannelId find_channel(int fd) override { return descriptors_.find(fd); }

  DescriptorTable& descriptors_;
  std::mt19937_64 random_;
  NetlinkStack network_stack_;
  Ucma ucma_;
  std::list<VfSession> vfs_;
  std::unordered_map<ChannelId, ChannelSocket> sockets_;
  std::vector<ChannelId> changed_channels_;  // Their sockets' readiness may be stale.
};

}  // namespace madtun::rdmacm
