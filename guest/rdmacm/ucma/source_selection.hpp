// Selects a VF and its source address for a destination.
//
// The kernel takes the source from the route to the destination, and fails with ENODEV if that
// route's interface has no RDMA device. A VF has a device only at its own addresses, so it takes
// its address on that interface. Three cases have no equivalent in the kernel:
//
// - On a host with several adapters, the best route may use another VF's interface. The VF then
//   uses its own interface, if that has an equally specific route other than a default route.
// - The namespace lacks the VF's address, as in a container, and always on InfiniBand. Its routes
//   then do not apply, and the address with the longest common prefix is used.
// - The process has VFs of both kinds. A route other than a default route then takes precedence,
//   and otherwise the longest common prefix does.
#pragma once

#include <memory>

#include "guest/rdmacm/ucma/device.hpp"

namespace madtun::rdmacm {

using Devices = std::vector<std::unique_ptr<Device>>;

struct Source {
  Device* device;
  GidEntry address;  // An IP address, or the VF's GID for AF_IB.
};

// The error is ENODEV if no VF has an address that reaches `destination`, or else the errno of the
// route lookup.
std::expected<Source, int> select_source(const Devices& devices, NetworkStack& network,
                                         const SocketAddress& destination);

// Returns the VF that has `address`, which is not a wildcard.
std::optional<Source> find_owner(const Devices& devices, const SocketAddress& address);

// Returns the errno for binding `address`, which no VF has.
int get_foreign_address_error(const Devices& devices, NetworkStack& network,
                              const SocketAddress& address);

}  // namespace madtun::rdmacm
