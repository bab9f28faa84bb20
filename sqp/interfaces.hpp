// The network interfaces of the service's network namespace, and the VLAN of a stack of them.
#pragma once

#include <expected>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "mad/port.hpp"

namespace madtun {

using ServiceLevels = decltype(AddressAttributes::service_levels);

inline bool is_link_local(const Gid& gid) { return gid.prefix.value() == uint64_t{0xfe80} << 48; }

struct VlanLink {
  Vlan id;
  bool is_802_1q = true;
  ServiceLevels service_levels{};  // From the egress priority map.
};

struct Interface {
  std::string name;
  uint32_t mtu = 0;
  Octets<6> mac{};
  uint8_t ipv6_hop_limit = AddressAttributes().hop_limit;
  std::optional<VlanLink> vlan;
  // The parent of a VLAN or macvlan interface, or the members of a bond or a bridge.
  std::vector<uint32_t> lower_indexes;
  std::map<Gid, uint8_t> prefix_lengths;  // Of each of its addresses, in GID bits.

  // True for its addresses, and for the default GID, which the kernel derives from the MAC address.
  bool has_gid(const Gid& gid) const;
};

using Interfaces = std::map<uint32_t, Interface>;  // By ifindex.

// Whether the interface `index` is the interface `port_index`, or is stacked above it.
bool is_above_port(const Interfaces& interfaces, uint32_t index, uint32_t port_index);

// Returns the VLAN of the interface `index`, which must be above the port. Its id is zero if it is
// untagged.
//
// An adapter takes the tag from the interface itself or from its first lower interface, while
// Soft-RoCE's packets pass through the whole stack. Where the two could differ, this returns the
// reason instead.
std::expected<VlanLink, std::string> find_vlan(const Interfaces& interfaces, uint32_t index,
                                               uint32_t port_index);

}  // namespace madtun
