#include "sqp/ipoib_addresses.hpp"

#include <net/if_arp.h>
#include <netpacket/packet.h>

#include <cstddef>
#include <map>
#include <memory>
#include <set>
#include <string_view>

#include "sqp/primary_addresses.hpp"

namespace madtun {
namespace {

// Returns the GID in IPoIB's 20-byte link-layer address, or zero for any other address.
// getifaddrs() stores all 20 bytes, although sll_addr is declared with 8.
Gid get_link_gid(const sockaddr* address) {
  constexpr size_t kQpnSize = 4;
  if (address == nullptr || address->sa_family != AF_PACKET) return {};
  const auto* const link = reinterpret_cast<const sockaddr_ll*>(address);
  if (link->sll_hatype != ARPHRD_INFINIBAND || link->sll_halen != kQpnSize + sizeof(Gid)) return {};
  const auto* const bytes = reinterpret_cast<const uint8_t*>(address);
  return *view_as<Gid>(Bytes(bytes + offsetof(sockaddr_ll, sll_addr) + kQpnSize, sizeof(Gid)));
}

}  // namespace

std::vector<std::pair<Partition, Gid>> find_ipoib_addresses(const ifaddrs* interfaces,
                                                            Guid port_guid) {
  std::map<std::string_view, Partition> partitions;
  for (const ifaddrs* entry = interfaces; entry != nullptr; entry = entry->ifa_next) {
    const Gid gid = get_link_gid(entry->ifa_addr);
    if (!gid || gid.guid != port_guid) continue;
    // The P_Key is in bytes 4 and 5 of the broadcast MGID.
    const uint64_t prefix = get_link_gid(entry->ifa_broadaddr).prefix.value();
    partitions.emplace(entry->ifa_name, Pkey(static_cast<uint16_t>(prefix >> 16)).partition());
  }
  std::set<std::pair<Partition, Gid>> addresses;
  for (const ifaddrs* entry = interfaces; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr != nullptr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if (family != AF_INET && family != AF_INET6) continue;
    // An IPv4 address may have a label, such as "ib0:1", in place of its interface's name.
    const std::string_view label = entry->ifa_name;
    const auto partition = partitions.find(label.substr(0, label.find(':')));
    if (partition != partitions.end())
      addresses.emplace(partition->second, convert_socket_address(*entry->ifa_addr));
  }
  return {addresses.begin(), addresses.end()};
}

std::vector<std::pair<Partition, Gid>> read_ipoib_addresses(Guid port_guid) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  return find_ipoib_addresses(first, port_guid);
}

}  // namespace madtun
