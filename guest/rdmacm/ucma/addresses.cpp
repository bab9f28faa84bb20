#include "guest/rdmacm/ucma/addresses.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <ranges>

#include "mad/rdma_cm.hpp"

namespace madtun::rdmacm {
namespace {

// Only librdmacm's headers define sockaddr_ib.
struct SockaddrIb {
  sa_family_t sib_family;
  Pkey sib_pkey;
  Be32 sib_flowinfo;
  Gid sib_addr;
  Be64 sib_sid;
  Be64 sib_sid_mask;
  uint64_t sib_scope_id;
};
static_assert(sizeof(SockaddrIb) == 48);

SockaddrIb to_sockaddr_ib(const SocketAddress& address) {
  return {AF_IB,           address.pkey,       address.flow_info,
          address.gid,     address.service_id, address.service_id_mask,
          address.scope_id};
}

}  // namespace

uint16_t get_sockaddr_size(sa_family_t family) {
  if (family == AF_INET) return sizeof(sockaddr_in);
  if (family == AF_INET6) return sizeof(sockaddr_in6);
  return family == AF_IB ? sizeof(SockaddrIb) : 0;
}

std::optional<SocketAddress> SocketAddress::from_storage(const void* storage, uint16_t size) {
  sockaddr_in6 ip_address{};
  std::memcpy(&ip_address, storage, sizeof ip_address);
  if (size != get_sockaddr_size(ip_address.sin6_family)) return std::nullopt;
  if (ip_address.sin6_family != AF_IB) return from_sockaddr(ip_address);
  SockaddrIb address{};
  std::memcpy(&address, storage, sizeof address);
  return SocketAddress{.family = AF_IB,
                       .gid = address.sib_addr,
                       .port = get_service_port(address.sib_sid & address.sib_sid_mask),
                       .scope_id = static_cast<uint32_t>(address.sib_scope_id),
                       .flow_info = address.sib_flowinfo,
                       .pkey = address.sib_pkey,
                       .service_id = address.sib_sid,
                       .service_id_mask = address.sib_sid_mask};
}

std::optional<SocketAddress> SocketAddress::from_sockaddr(const sockaddr_in6& address) {
  if (address.sin6_family == AF_INET6) {
    return SocketAddress{AF_INET6, std::bit_cast<Gid>(address.sin6_addr), ntohs(address.sin6_port),
                         address.sin6_scope_id, ntohl(address.sin6_flowinfo)};
  }
  if (address.sin6_family != AF_INET) return std::nullopt;
  sockaddr_in ipv4{};
  std::memcpy(&ipv4, &address, sizeof ipv4);
  return from_gid(make_ipv4_gid(ntohl(ipv4.sin_addr.s_addr)), ntohs(ipv4.sin_port));
}

SocketAddress SocketAddress::from_gid(const Gid& gid, uint16_t port) {
  return {static_cast<sa_family_t>(is_ipv4(gid) ? AF_INET : AF_INET6), gid, port};
}

SocketAddress SocketAddress::make_wildcard(sa_family_t family) {
  return {family, family == AF_INET ? kAnyIpv4 : Gid()};
}

sockaddr_in6 SocketAddress::to_sockaddr() const {
  sockaddr_in6 address{};
  if (family == AF_INET6) {
    address = {AF_INET6, htons(port), htonl(flow_info), std::bit_cast<in6_addr>(gid), scope_id};
  } else if (family == AF_INET) {
    const sockaddr_in ipv4{AF_INET, htons(port), {htonl(to_ipv4(gid))}};
    std::memcpy(&address, &ipv4, sizeof ipv4);
  } else if (family == AF_IB) {
    const SockaddrIb full_address = to_sockaddr_ib(*this);
    std::memcpy(&address, &full_address, sizeof address);
  }
  return address;
}

uint16_t SocketAddress::write_storage(void* storage) const {
  const uint16_t size = get_sockaddr_size(family);
  if (family == AF_IB) {
    const SockaddrIb address = to_sockaddr_ib(*this);
    std::memcpy(storage, &address, sizeof address);
  } else {
    const sockaddr_in6 address = to_sockaddr();
    std::memcpy(storage, &address, sizeof address);
  }
  return size;
}

bool SocketAddress::is_wildcard() const {
  if (family != AF_IB && is_ipv4(gid))
    return to_ipv4(gid) == INADDR_ANY || to_ipv4(gid) >> 24 == IN_LOOPBACKNET;
  return !gid.prefix && gid.guid.value() <= 1;
}

std::vector<GidEntry> list_ip_addresses(const Port& port) {
  if (port.is_roce()) return port.gids;
  return {std::from_range,
          port.ip_interface.addresses |
              std::views::transform([](const Gid& address) { return GidEntry{address}; })};
}

std::optional<GidEntry> find_ip_address(const Port& port, const Gid& address) {
  const std::vector<GidEntry> entries = list_ip_addresses(port);
  const auto it = std::ranges::find(entries, address, &GidEntry::gid);
  return address && it != entries.end() ? std::optional(*it) : std::nullopt;
}

GidEntry get_infiniband_gid(const Port& port) {
  return port.is_roce() || port.gids.empty() ? GidEntry() : port.gids.front();
}

std::optional<VirtualGidIndex> find_virtual_gid_index(const Port& port, const GidEntry& entry) {
  const auto it = std::ranges::find(port.gids, entry);
  if (!entry.gid || it == port.gids.end()) return std::nullopt;
  return VirtualGidIndex(static_cast<uint8_t>(it - port.gids.begin()));
}

std::optional<PhysicalGidIndex> find_physical_gid_index(const Port& port, const GidEntry& entry) {
  const auto index = find_virtual_gid_index(port, entry);
  if (!index || !port.physical || index->value() >= port.physical->gid_indexes.size()) {
    return std::nullopt;
  }
  return port.physical->gid_indexes[index->value()];
}

std::optional<VirtualPkeyIndex> find_virtual_pkey_index(const Port& port, Pkey pkey) {
  if (port.is_roce()) return VirtualPkeyIndex();
  const auto it = std::ranges::find(port.pkeys, pkey.partition(), &Pkey::partition);
  if (!pkey || it == port.pkeys.end()) return std::nullopt;
  return VirtualPkeyIndex(static_cast<uint16_t>(it - port.pkeys.begin()));
}

std::optional<PhysicalPkeyIndex> find_physical_pkey_index(const Port& port, Pkey pkey) {
  if (port.is_roce()) return PhysicalPkeyIndex();
  const auto index = find_virtual_pkey_index(port, pkey);
  if (!index || !port.physical || index->value() >= port.physical->pkey_indexes.size()) {
    return std::nullopt;
  }
  return port.physical->pkey_indexes[index->value()];
}

AddressAttributes get_address_attributes(const Port& port, const GidEntry& entry) {
  const auto index = find_virtual_gid_index(port, entry);
  if (!index || index->value() >= port.address_attributes.size()) return {};
  return port.address_attributes[index->value()];
}

}  // namespace madtun::rdmacm
