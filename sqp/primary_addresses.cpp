#include "sqp/primary_addresses.hpp"

#include <ifaddrs.h>
#include <netinet/in.h>

#include <algorithm>
#include <bit>
#include <map>
#include <memory>
#include <ranges>
#include <string_view>
#include <tuple>

#include "mad/rdma_cm.hpp"

namespace madtun {

Gid convert_socket_address(const sockaddr& address) {
  if (address.sa_family == AF_INET6)
    return std::bit_cast<Gid>(reinterpret_cast<const sockaddr_in6&>(address).sin6_addr);
  return make_ipv4_gid(ntohl(reinterpret_cast<const sockaddr_in&>(address).sin_addr.s_addr));
}

void PrimaryAddressReader::read_addresses() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::map<std::tuple<std::string_view, Gid, Gid>, Gid> by_subnet;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || entry->ifa_netmask == nullptr) continue;
    const int family = entry->ifa_addr->sa_family;
    if (family != AF_INET && family != AF_INET6) continue;
    const Gid address = convert_socket_address(*entry->ifa_addr);
    const Gid mask = convert_socket_address(*entry->ifa_netmask);
    if ((mask.guid.value() & 1) != 0) continue;
    const Gid subnet = Gid::make(address.prefix.value() & mask.prefix.value(),
                                 Guid(address.guid.value() & mask.guid.value()));
    // An IPv4 address may have a label, such as "eth0:1", in place of its interface's name.
    const std::string_view label = entry->ifa_name;
    Gid& primary = by_subnet[{label.substr(0, label.find(':')), subnet, mask}];
    // The kernel lists a subnet's IPv4 addresses oldest first, and its IPv6 addresses newest first.
    if (!primary || family == AF_INET6) primary = address;
  }
  addresses_.assign_range(by_subnet | std::views::values);
  std::ranges::sort(addresses_);
}

std::vector<Gid> PrimaryAddressReader::find_primary_addresses(std::span<const GidEntry> gids) {
  read_addresses();
  std::vector<Gid> addresses = addresses_;
  std::erase_if(addresses, [&](const Gid& address) {
    return !std::ranges::contains(gids, address, &GidEntry::gid);
  });
  return addresses;
}

}  // namespace madtun
