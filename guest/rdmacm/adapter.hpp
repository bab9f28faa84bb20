// What RDMA-CM requires of the physical adapter and the service does not provide.
#pragma once

#include <memory>

#include "mad/port.hpp"

namespace madtun::rdmacm {

struct AdapterAttributes {
  uint32_t device_index = 0;  // librdmacm finds the verbs device by this and the node GUID.
  uint8_t active_mtu = 0;     // An ibv_mtu.
  uint8_t ack_delay = 0;
  bool supports_flush = false;   // The RDMA FLUSH operation.
  bool is_grh_required = false;  // As on a PCI function of an mlx5 adapter.
};

struct NeighborQuery {
  PhysicalGidIndex source;
  Gid destination;

  auto operator<=>(const NeighborQuery&) const = default;
};

class PhysicalAdapter {
 public:
  virtual ~PhysicalAdapter() = default;
  virtual AdapterAttributes get_attributes() = 0;
  // Resolves the next hop from the source's interface, in that interface's network namespace.
  // Returns zero or an errno, which is ETIMEDOUT after about a second. It is thread-safe.
  virtual int resolve_neighbor(const NeighborQuery& query) const = 0;
};

// The preloaded library defines this with libibverbs. Throws if the device cannot be opened.
std::unique_ptr<PhysicalAdapter> open_adapter(const PhysicalPort& port);

}  // namespace madtun::rdmacm
