// Finds the IP addresses that the host's IPoIB interfaces have on an InfiniBand port.
#pragma once

#include <ifaddrs.h>

#include <utility>
#include <vector>

#include "mad/port.hpp"

namespace madtun {

// Returns the sorted addresses of those of `interfaces` whose link-layer address has `port_guid`.
std::vector<std::pair<Partition, Gid>> find_ipoib_addresses(const ifaddrs* interfaces,
                                                            Guid port_guid);
// Searches the interfaces of this network namespace. It can block.
std::vector<std::pair<Partition, Gid>> read_ipoib_addresses(Guid port_guid);

}  // namespace madtun
