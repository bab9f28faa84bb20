// ARP and IPv6 neighbor discovery on IPoIB (RFC 4391), in one representation for both protocols.
#pragma once

#include <optional>
#include <vector>

#include "mad/rdma_cm.hpp"

namespace madtun {

// IPoIB's 20-byte link-layer address.
struct LinkAddress {
  Be32 flags_and_qpn;
  Gid gid;

  bool operator==(const LinkAddress&) const = default;
};

struct NeighborMessage {
  enum class Type : uint8_t {
    solicitation,  // Requests the link address of `target`.
    response,      // To the sender of a solicitation, whose addresses are the `target` fields.
    announcement,  // Unsolicited. It has no target.
  };

  Type type{};
  // The sender states that `address` is at `link_address`. In a solicitation `address` may be
  // unspecified: kAnyIpv4 or zero.
  Gid address;
  LinkAddress link_address;
  Gid target{};
  LinkAddress target_link_address{};  // Only an ARP reply carries it.

  bool has_address() const { return address && address != kAnyIpv4; }
  bool operator==(const NeighborMessage&) const = default;
};

// `datagram` starts with IPoIB's 4-byte header. The result is empty for any other protocol, for a
// malformed message, and for a message that is neither a solicitation nor has a link address.
std::optional<NeighborMessage> parse_neighbor_message(Bytes datagram);
std::vector<uint8_t> encode_neighbor_message(const NeighborMessage& message);

// The MGIDs of a partition's broadcast group, and of the group to which peers send their
// solicitations for the IPv6 address `address`.
Gid make_broadcast_mgid(Partition partition);
Gid make_solicited_node_mgid(Partition partition, const Gid& address);

// The partition that is encoded in an IPoIB MGID.
constexpr Partition get_mgid_partition(const Gid& mgid) {
  return Pkey(static_cast<uint16_t>(mgid.prefix.value() >> 16)).partition();
}

}  // namespace madtun
