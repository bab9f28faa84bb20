// Socket addresses, and lookups in the VF's tables.
#pragma once

#include <netinet/in.h>

#include <optional>

#include "mad/port.hpp"

namespace madtun::rdmacm {

// True for fe80::/10.
constexpr bool is_link_local(const Gid& address) { return address.prefix.value() >> 54 == 0x3fa; }

// Returns the size of the family's sockaddr, or zero if RDMA-CM does not support the family.
uint16_t get_sockaddr_size(sa_family_t family);

struct SocketAddress {
  sa_family_t family = AF_UNSPEC;
  Gid gid;            // The IP address, IPv4-mapped for AF_INET, or the GID for AF_IB.
  uint16_t port = 0;  // For AF_IB, the low 16 bits of the masked service ID.
  uint32_t scope_id = 0;
  uint32_t flow_info = 0;
  // Only for AF_IB.
  Pkey pkey;
  uint64_t service_id = 0;
  uint64_t service_id_mask = 0;

  // The older commands pass both IP families in a sockaddr_in6. Returns nullopt for any other
  // family.
  static std::optional<SocketAddress> from_sockaddr(const sockaddr_in6& address);
  // `storage` is a sockaddr_storage. Returns nullopt unless `size` is the size of its family.
  static std::optional<SocketAddress> from_storage(const void* storage, uint16_t size);
  // `gid` is an IP address.
  static SocketAddress from_gid(const Gid& gid, uint16_t port);
  static SocketAddress make_wildcard(sa_family_t family);

  // An AF_IB address is truncated, as by the kernel.
  sockaddr_in6 to_sockaddr() const;
  // Writes the address to a sockaddr_storage, and returns its size.
  uint16_t write_storage(void* storage) const;
  // Also true for loopback, as in the kernel. libfabric relies on that when it probes for devices.
  bool is_wildcard() const;
  // Returns the interface of a link-local address, or else zero.
  uint32_t get_scope() const { return is_link_local(gid) ? scope_id : 0; }
};

// On RoCE these are the VF's GID entries, which may be zero. Several VLANs may have one address.
std::vector<GidEntry> list_ip_addresses(const Port& port);
// Returns the first entry of list_ip_addresses() with `address`.
std::optional<GidEntry> find_ip_address(const Port& port, const Gid& address);
// Returns the only GID of a VF on InfiniBand, which is zero until its alias is registered.
GidEntry get_infiniband_gid(const Port& port);

std::optional<VirtualGidIndex> find_virtual_gid_index(const Port& port, const GidEntry& entry);
std::optional<PhysicalGidIndex> find_physical_gid_index(const Port& port, const GidEntry& entry);
// These ignore the membership bit of `pkey`. On RoCE the index is always zero.
std::optional<VirtualPkeyIndex> find_virtual_pkey_index(const Port& port, Pkey pkey);
std::optional<PhysicalPkeyIndex> find_physical_pkey_index(const Port& port, Pkey pkey);
// Returns the defaults if the service has sent no attributes for `entry`.
AddressAttributes get_address_attributes(const Port& port, const GidEntry& entry);

}  // namespace madtun::rdmacm
