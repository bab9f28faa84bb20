// The entries for the VFs' IP addresses in the list that getifaddrs() returns.
//
// A VF's address may carry no IP data, so its entry must not be selected for TCP. It is last in the
// list, has a host netmask, and lacks IFF_RUNNING, which libfabric requires for sockets but not for
// verbs. Its name starts with "lo", because NCCL skips interfaces only by a prefix of their name.
#pragma once

#include <ifaddrs.h>

#include "mad/port.hpp"

namespace madtun::rdmacm {

// True if the process has loaded librdmacm.
bool is_librdmacm_loaded();

// Reads the port of each of the process's VFs, without a session. It omits a VF that is
// unreachable, and waits for at most 2 s.
std::vector<Port> read_vf_ports();

// Appends the addresses that `list` lacks, of the ports that may use RDMA-CM.
void append_vf_addresses(ifaddrs*& list, const std::vector<Port>& ports);
// Unlinks and frees the entries of append_vf_addresses().
void erase_vf_addresses(ifaddrs*& list);

}  // namespace madtun::rdmacm
