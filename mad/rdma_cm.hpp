// IP addresses and ports in CM, as the specification's annex on the RDMA IP CM Service has them.
//
// The port number is part of the service ID, and the two addresses are at the start of the private
// data of a REQ or SIDR_REQ. A server reads its client's address from there, not from the MAD's
// GRH.
#pragma once

#include <optional>

#include "mad/cm.hpp"

namespace madtun {

inline constexpr Gid kAnyIpv4 = Gid::make(0, Guid(uint64_t{0xffff} << 32));

// An IPv4 address is kept as the IPv4-mapped GID.
constexpr bool is_ipv4(const Gid& gid) { return !gid.prefix && gid.guid.value() >> 32 == 0xffff; }
constexpr uint32_t to_ipv4(const Gid& gid) { return static_cast<uint32_t>(gid.guid.value()); }
constexpr Gid make_ipv4_gid(uint32_t address) {
  return Gid::make(0, Guid(kAnyIpv4.guid.value() | address));
}

enum class PortSpace : uint16_t { ipoib = 0x0002, tcp = 0x0106, udp = 0x0111, ib = 0x013f };

constexpr uint64_t make_service_id(PortSpace space, uint16_t port) {
  return uint64_t{static_cast<uint16_t>(space)} << 16 | port;
}

// Empty if the service ID is not one of RDMA-CM's. The byte after 0x01 may be any IP protocol.
constexpr std::optional<PortSpace> get_port_space(uint64_t service_id) {
  const auto space = static_cast<PortSpace>(service_id >> 16);
  const bool is_ip = service_id >> 24 == 1 || (service_id >> 32 == 0 && space == PortSpace::ipoib);
  return is_ip ? std::optional(space) : std::nullopt;
}

constexpr uint16_t get_service_port(uint64_t service_id) {
  return static_cast<uint16_t>(service_id);
}

struct RdmaCmHeader {
  uint8_t version;
  uint8_t ip_version;  // In its upper four bits.
  Be16 src_port;
  Gid src_addr;  // An IPv4 address is in the last four bytes.
  Gid dst_addr;

  static constexpr RdmaCmHeader make(const Gid& source, uint16_t port, const Gid& destination) {
    const auto strip_prefix = [](const Gid& gid) { return Gid::make(0, Guid(to_ipv4(gid))); };
    if (is_ipv4(source)) return {0, 4 << 4, port, strip_prefix(source), strip_prefix(destination)};
    return {0, 6 << 4, port, source, destination};
  }

  constexpr bool has_addresses() const { return ip_version >> 4 == 4 || ip_version >> 4 == 6; }
  constexpr Gid get_source() const { return to_gid(src_addr); }
  constexpr Gid get_destination() const { return to_gid(dst_addr); }

 private:
  constexpr Gid to_gid(const Gid& address) const {
    return ip_version >> 4 == 4 ? make_ipv4_gid(to_ipv4(address)) : address;
  }
};
static_assert(WireFormat<RdmaCmHeader> && sizeof(RdmaCmHeader) == 36);

// The header of a REQ or SIDR_REQ. Null if the request is not RDMA-CM's, or names no addresses.
inline const RdmaCmHeader* find_rdma_cm_header(const Mad& request) {
  const auto* const header = view_as<RdmaCmHeader>(
      is_sidr(request.header()) ? Bytes(request.view<CmSidrReq>().private_data)
                                : Bytes(request.view<CmReq>().private_data));
  // REQ and SIDR_REQ have the service ID at the same offset.
  const bool is_ip = get_port_space(request.view<CmReq>().service_id).has_value();
  return is_ip && header != nullptr && header->has_addresses() ? header : nullptr;
}

// A random id that a guest process with a CM generates once and keeps until it exits.
using CmProcessId = Id<uint64_t, struct CmProcessTag>;

// Such a process's registration for the requests of a service ID, like a socket's bound port.
struct ServiceClaim {
  static constexpr uint8_t kIpv4 = 1, kIpv6 = 2;  // An InfiniBand GID counts as IPv6.

  Be64 service_id;
  Gid address;  // Zero for any of the VF's.
  uint8_t families;

  static constexpr ServiceClaim for_address(uint64_t service_id, const Gid& address) {
    return {service_id, address, is_ipv4(address) ? kIpv4 : kIpv6};
  }
  constexpr bool overlaps(const ServiceClaim& other) const {
    return service_id == other.service_id && (families & other.families) != 0 &&
           (!address || !other.address || address == other.address);
  }
  constexpr bool operator==(const ServiceClaim& other) const {
    return service_id == other.service_id && address == other.address && families == other.families;
  }
};

// The tunnel carries these values.
enum class ClaimResult : uint8_t { accepted, in_use, foreign_address, no_capacity, not_allowed };

}  // namespace madtun
