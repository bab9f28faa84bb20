#include "demux/ipoib/neighbor_message.hpp"

#include <net/ethernet.h>
#include <net/if_arp.h>
#include <netinet/icmp6.h>

namespace madtun {
namespace {

using MessageType = NeighborMessage::Type;

constexpr uint64_t kLinkLocalMulticastPrefix = uint64_t{0xff02} << 48;
constexpr Gid kAllNodesAddress = Gid::make(kLinkLocalMulticastPrefix, Guid(1));
constexpr uint32_t kSolicitedFlag = 1 << 30, kOverrideFlag = 1 << 29;

struct IpoibHeader {
  Be16 ethertype;
  Be16 reserved;
};

struct ArpPacket {
  Be16 hardware_type = ARPHRD_INFINIBAND;
  Be16 protocol_type = ETHERTYPE_IP;
  uint8_t hardware_length = sizeof(LinkAddress);
  uint8_t protocol_length = sizeof(Be32);
  Be16 operation;
  LinkAddress sender;
  Be32 sender_ip;
  LinkAddress target;
  Be32 target_ip;
};

struct Ipv6Header {
  Be32 version_and_flow = 6 << 28;
  Be16 payload_length;
  uint8_t next_header = IPPROTO_ICMPV6;
  uint8_t hop_limit = 255;  // No router has forwarded a packet that arrives with this value.
  Gid source;
  Gid destination;
};

// A neighbor solicitation or advertisement, without its options.
struct NdHeader {
  uint8_t type;
  uint8_t code;
  Be16 checksum;
  Be32 flags;
  Gid target;
};

struct NdOptionHeader {
  uint8_t type;
  uint8_t length;  // In units of 8 bytes, with this header.
};

struct NdLinkOption {
  NdOptionHeader header;
  Be16 padding;
  LinkAddress link_address;
};

struct NdPayload {
  NdHeader header;
  NdLinkOption option;
};

// Returns zero if `payload` already has the correct checksum.
uint16_t compute_icmp_checksum(const Ipv6Header& ip, Bytes payload) {
  uint32_t sum = static_cast<uint32_t>(payload.size()) + IPPROTO_ICMPV6;
  for (const Bytes bytes : {to_bytes(ip.source), to_bytes(ip.destination), payload}) {
    for (size_t index = 0; index < bytes.size(); ++index)
      sum += index % 2 == 0 ? bytes[index] << 8 : bytes[index];
  }
  while (sum > UINT16_MAX) sum = (sum & UINT16_MAX) + (sum >> 16);
  return static_cast<uint16_t>(~sum);
}

// The low 64 bits of both the solicited-node IPv6 address and its MGID.
Guid get_solicited_node_id(const Gid& address) {
  return Guid(0x1'ff00'0000 | (address.guid.value() & 0xff'ffff));
}

// The first 16 bits mean a transient group of link-local scope.
Gid make_ipoib_mgid(uint16_t signature, Partition partition, Guid group_id) {
  return Gid::make(uint64_t{0xff12} << 48 | uint64_t{signature} << 32 |
                       uint64_t{Pkey::full(partition).value()} << 16,
                   group_id);
}

std::optional<NeighborMessage> parse_arp(Bytes bytes) {
  constexpr ArpPacket kExpected{};
  const auto* const arp = view_as<ArpPacket>(bytes);
  if (arp == nullptr || arp->hardware_type != kExpected.hardware_type ||
      arp->protocol_type != kExpected.protocol_type ||
      arp->hardware_length != kExpected.hardware_length ||
      arp->protocol_length != kExpected.protocol_length ||
      (arp->operation != ARPOP_REQUEST && arp->operation != ARPOP_REPLY)) {
    return std::nullopt;
  }
  const Gid address = make_ipv4_gid(arp->sender_ip), target = make_ipv4_gid(arp->target_ip);
  if (address == target) return {{MessageType::announcement, address, arp->sender}};
  if (arp->operation == ARPOP_REQUEST)
    return {{MessageType::solicitation, address, arp->sender, target}};
  return {{MessageType::response, address, arp->sender, target, arp->target}};
}

// Returns the link address in the option of type `type`, which is zero if there is no such option.
// The result is empty if an option is malformed.
std::optional<LinkAddress> find_link_option(Bytes options, uint8_t type) {
  LinkAddress link_address{};
  while (!options.empty()) {
    const auto* const header = view_as<NdOptionHeader>(options);
    const size_t size = header != nullptr ? header->length * size_t{8} : 0;
    if (size == 0 || size > options.size()) return std::nullopt;
    if (header->type == type && size == sizeof(NdLinkOption))
      link_address = view_as<NdLinkOption>(options)->link_address;
    options = options.subspan(size);
  }
  return link_address;
}

// The validity checks are those of RFC 4861, section 7.1.
std::optional<NeighborMessage> parse_nd(Bytes bytes) {
  constexpr Ipv6Header kExpected{};
  const auto* const ip = view_as<Ipv6Header>(bytes);
  if (ip == nullptr || ip->version_and_flow >> 28 != 6 || ip->hop_limit != kExpected.hop_limit ||
      ip->next_header != kExpected.next_header || ip->payload_length > bytes.size() - sizeof *ip) {
    return std::nullopt;
  }
  const Bytes payload = bytes.subspan(sizeof *ip, ip->payload_length);
  const auto* const nd = view_as<NdHeader>(payload);
  if (nd == nullptr || (nd->type != ND_NEIGHBOR_SOLICIT && nd->type != ND_NEIGHBOR_ADVERT) ||
      nd->code != 0 || nd->target.is_multicast() || compute_icmp_checksum(*ip, payload) != 0) {
    return std::nullopt;
  }
  // An IPv4-mapped address would be taken for an IPv4 address.
  if (is_ipv4(nd->target) || is_ipv4(ip->source) || is_ipv4(ip->destination)) return std::nullopt;
  const bool is_solicitation = nd->type == ND_NEIGHBOR_SOLICIT;
  const std::optional<LinkAddress> link_address =
      find_link_option(payload.subspan(sizeof *nd),
                       is_solicitation ? ND_OPT_SOURCE_LINKADDR : ND_OPT_TARGET_LINKADDR);
  if (!link_address) return std::nullopt;
  if (is_solicitation) return {{MessageType::solicitation, ip->source, *link_address, nd->target}};
  if (!link_address->gid) return std::nullopt;
  if ((nd->flags & kSolicitedFlag) == 0)
    return {{MessageType::announcement, nd->target, *link_address}};
  return {{MessageType::response, nd->target, *link_address, ip->destination}};
}

std::vector<uint8_t> join_headers(uint16_t ethertype, const auto&... headers) {
  std::vector<uint8_t> datagram(std::from_range, to_bytes(IpoibHeader{ethertype}));
  (datagram.append_range(to_bytes(headers)), ...);
  return datagram;
}

std::vector<uint8_t> encode_arp(const NeighborMessage& message) {
  const bool is_announcement = message.type == MessageType::announcement;
  const uint16_t operation = message.type == MessageType::response ? ARPOP_REPLY : ARPOP_REQUEST;
  return join_headers(
      ETHERTYPE_ARP,
      ArpPacket{.operation = operation,
                .sender = message.link_address,
                .sender_ip = to_ipv4(message.address),
                .target = message.target_link_address,
                .target_ip = to_ipv4(is_announcement ? message.address : message.target)});
}

std::vector<uint8_t> encode_nd(const NeighborMessage& message) {
  Ipv6Header ip{.payload_length = sizeof(NdPayload), .source = message.address};
  NdPayload payload{{ND_NEIGHBOR_ADVERT, 0, 0, kOverrideFlag, message.address},
                    {{ND_OPT_TARGET_LINKADDR, sizeof(NdLinkOption) / 8}, 0, message.link_address}};
  switch (message.type) {
    case MessageType::solicitation:
      ip.destination = Gid::make(kLinkLocalMulticastPrefix, get_solicited_node_id(message.target));
      payload.header = {.type = ND_NEIGHBOR_SOLICIT, .target = message.target};
      payload.option.header.type = ND_OPT_SOURCE_LINKADDR;
      break;
    case MessageType::response:
      ip.destination = message.target;
      payload.header.flags = kOverrideFlag | kSolicitedFlag;
      break;
    case MessageType::announcement:
      ip.destination = kAllNodesAddress;
      break;
  }
  payload.header.checksum = compute_icmp_checksum(ip, to_bytes(payload));
  return join_headers(ETHERTYPE_IPV6, ip, payload);
}

}  // namespace

std::optional<NeighborMessage> parse_neighbor_message(Bytes datagram) {
  const auto* const header = view_as<IpoibHeader>(datagram);
  if (header == nullptr) return std::nullopt;
  const Bytes payload = datagram.subspan(sizeof *header);
  if (header->ethertype == ETHERTYPE_ARP) return parse_arp(payload);
  return header->ethertype == ETHERTYPE_IPV6 ? parse_nd(payload) : std::nullopt;
}

std::vector<uint8_t> encode_neighbor_message(const NeighborMessage& message) {
  return is_ipv4(message.address) ? encode_arp(message) : encode_nd(message);
}

Gid make_broadcast_mgid(Partition partition) {
  return make_ipoib_mgid(0x401b, partition, Guid(UINT32_MAX));
}

Gid make_solicited_node_mgid(Partition partition, const Gid& address) {
  return make_ipoib_mgid(0x601b, partition, get_solicited_node_id(address));
}

}  // namespace madtun
