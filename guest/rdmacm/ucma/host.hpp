// The ucma layer's interfaces to its environment. Their methods must not call that layer.
#pragma once

#include "guest/rdmacm/adapter.hpp"
#include "guest/rdmacm/ucma/network_stack.hpp"
#include "mad/packet.hpp"
#include "mad/rdma_cm.hpp"

namespace madtun::rdmacm {

// One open of /dev/infiniband/rdma_cm, which librdmacm calls an event channel.
enum class ChannelId : uint32_t { none };

// The process.
class Host {
 public:
  virtual ~Host() = default;

  virtual uint32_t generate_random() = 0;
  virtual NetworkStack& get_network_stack() = 0;
  // An event was queued on the channel, or its queue has become empty.
  virtual void on_events_changed(ChannelId channel, bool has_events) = 0;
};

// One of the process's VFs.
class VfHost {
 public:
  virtual ~VfHost() = default;

  // Each VF has a clock of its own, which is paused while its service is unreachable.
  virtual Time get_time() = 0;
  // Returns the VF's port. The reference is valid until the next call that uses the tunnel.
  virtual const Port& get_port() = 0;
  virtual AdapterAttributes get_adapter_attributes() = 0;

  virtual void send(const GuestPacket& packet) = 0;
  virtual ClaimResult claim(const ServiceClaim& claim) = 0;
  virtual void release(const ServiceClaim& claim) = 0;

  // Returns true if the neighbour is resolved. Otherwise RoceDriver receives the result later.
  virtual bool resolve_neighbor(const NeighborQuery& query) = 0;
  // Counts the group against the VF's `max_groups`. RoceDriver receives the reply later.
  virtual void join_group(const Gid& group) = 0;
  virtual void leave_group(const Gid& group) = 0;

  // Requests the GID of an IP address. InfinibandDriver receives the reply, unless the tunnel
  // closes first.
  virtual void resolve_address(const Gid& address) = 0;
};

}  // namespace madtun::rdmacm
