// Reads the network stack through netlink and procfs. It needs no privilege, and can block.
#pragma once

#include "sqp/interfaces.hpp"

namespace madtun {

// These two throw std::system_error.
Interfaces read_interfaces();
// Returns the ifindex of an RDMA port's own interface, or zero if that is in another namespace.
uint32_t read_port_ifindex(uint32_t device_index, int port_number);

// Returns the value of net.ipv4.ip_default_ttl.
uint8_t read_default_ttl();

}  // namespace madtun
