// The attributes and tables of a physical port, or of a VF's virtual port.
#pragma once

#include <array>
#include <cstdlib>
#include <optional>
#include <string>
#include <vector>

#include "mad/ids.hpp"

namespace madtun {

// A physical port, as ibstat names it: "mlx5_0/1".
struct PortName {
  std::string device;
  int number = 1;

  std::string to_string() const { return device + "/" + std::to_string(number); }
  static std::optional<PortName> parse(const std::string& text) {
    const size_t slash = text.find('/');
    if (slash == 0 || slash == std::string::npos) return std::nullopt;
    return PortName{text.substr(0, slash), std::atoi(&text[slash + 1])};
  }
  bool operator==(const PortName&) const = default;
};

// Identifies a port after its device has been renamed.
struct PortIdentity {
  PortName name;
  Guid node_guid;
  std::string pci_address;  // Such as "0000:03:00.0", or empty.

  bool operator==(const PortIdentity&) const = default;
};

enum class LinkLayer : uint8_t { infiniband, ethernet };
enum class LinkState : uint8_t { down = 1, init = 2, armed = 3, active = 4 };

struct PortAttributes {
  LinkLayer link_layer = LinkLayer::infiniband;
  LinkState state = LinkState::down;
  uint8_t physical_state = 0;
  uint8_t lmc = 0;
  uint8_t sm_sl = 0;
  Lid lid;
  Lid sm_lid;
  Be16 gigabits;
  Be32 capabilities;
  Be64 subnet_prefix;
  Guid guid;
  Guid node_guid;
  Guid system_guid;

  bool operator==(const PortAttributes&) const = default;
};

// On RoCE an address belongs to a network interface, and so to a VLAN.
struct GidEntry {
  Gid gid;
  Vlan vlan;
  uint8_t is_roce_v1 = 0;

  auto operator<=>(const GidEntry&) const = default;
};

// What the kernel's RDMA-CM takes from the host for a RoCE connection from one local address.
struct AddressAttributes {
  Be16 interface_mtu;         // In bytes, of the interface that has the address. Zero if unknown.
  uint8_t prefix_length = 0;  // Of the address's subnet, in GID bits: 120 for an IPv4 /24.
  uint8_t hop_limit = 64;     // The default TTL on IPv4; the interface's hop limit on IPv6.
  uint8_t default_tos = 0;    // The VF's `tos`, or else the port's default_roce_tos.
  // The kernel maps a ToS to one of four socket priorities, by its bits 3 and 4.
  std::array<uint8_t, 4> service_levels{};

  static constexpr size_t get_tos_index(uint8_t tos) { return tos >> 3 & 3; }
  uint8_t get_service_level(uint8_t tos) const { return service_levels[get_tos_index(tos)]; }
  bool operator==(const AddressAttributes&) const = default;
};

// An entry of a RoCE port's GID table that is not used, because its VLAN is unknown.
struct UnusableAddress {
  Gid gid;
  std::string reason;

  bool operator==(const UnusableAddress&) const = default;
};

// The physical identifiers that a guest needs to create QPs, since verbs has no notion of a VF.
struct PhysicalPort {
  Guid node_guid;
  uint8_t number = 0;
  std::vector<PhysicalGidIndex> gid_indexes;    // Of each of the VF's GIDs.
  std::vector<PhysicalPkeyIndex> pkey_indexes;  // Of each of its P_Keys. Empty on RoCE.

  bool operator==(const PhysicalPort&) const = default;
};

// The IPoIB broadcast group of a partition, whose parameters every other IP group of the partition
// inherits. The fields are those of its MCMemberRecord.
struct BroadcastGroup {
  Gid mgid;  // Zero until the service has joined the group.
  Be32 qkey;
  Be32 sl_flow_hop;
  uint8_t mtu = 0;
  uint8_t rate = 0;
  uint8_t tclass = 0;
  uint8_t pkt_life = 0;

  bool operator==(const BroadcastGroup&) const = default;
};

// What an IPoIB interface would give the RDMA-CM of a VF on InfiniBand.
struct IpInterface {
  Pkey pkey;  // The VF's key for the partition of `addresses`. Zero if the port lacks it.
  BroadcastGroup broadcast_group;
  std::vector<Gid> addresses;  // An address that another port holds is omitted.

  bool operator==(const IpInterface&) const = default;
};

// The tunnel carries these values.
enum class ResolveResult : uint8_t {
  resolved,
  no_response,  // No port answered the solicitations, which take 1.5 s.
  no_capacity,  // The VF is at its limit of unresolved addresses.
  unavailable,  // The VF has no address, or the service cannot use the partition at present.
};

// The result of resolving an IP address on InfiniBand.
struct AddressResolution {
  Gid address;
  Gid gid;  // Zero unless `result` is `resolved`.
  ResolveResult result;

  bool operator==(const AddressResolution&) const = default;
};

using SmpData = std::array<uint8_t, 64>;

// The attributes read from an InfiniBand port's subnet management agent. smp.hpp has their formats.
struct SmaAttributes {
  SmpData node_description{};
  SmpData node_info{};
  SmpData port_info{};

  bool operator==(const SmaAttributes&) const = default;
};

struct Port : PortAttributes {
  std::vector<Pkey> pkeys;                               // By index; holes are zero.
  std::vector<GidEntry> gids;                            // Indexed like pkeys.
  std::vector<std::pair<Vlan, std::string>> interfaces;  // Of a physical RoCE port, for messages.
  // The RoCE addresses that no VF may have. Empty unless the CM steering module is available.
  std::vector<Gid> host_addresses;
  // The MGIDs that the host's IPoIB interfaces listen to, except their broadcast groups.
  std::vector<Gid> host_groups;
  // The IP addresses of the host's IPoIB interfaces on this port, which no VF may use.
  std::vector<std::pair<Partition, Gid>> ipoib_addresses;
  SmaAttributes sma;
  bool grh_required = false;  // The kernel sends nothing without a GRH, as on an mlx5 function.
  bool has_qp0 = true;        // A multi-plane port has none.
  std::optional<PhysicalPort> physical;  // Of a VF that may use RDMA-CM.
  std::string device_name;               // Empty for a physical port.
  // Indexed like gids. It is empty except on a physical RoCE port and a VF that may use RDMA-CM.
  std::vector<AddressAttributes> address_attributes;
  IpInterface ip_interface;  // Empty except on an InfiniBand VF that has `addresses`.
  // The kernel's index of the RDMA device. A device that is added again gets a new index, so a
  // change implies a removal. A VF has it only if it may use RDMA-CM.
  std::optional<uint32_t> device_index;
  std::vector<UnusableAddress> unusable_addresses;  // Of a physical RoCE port, for messages.
  bool is_default_tos_unknown = false;  // The host has a default_roce_tos that cannot be read.
  bool is_removed = false;  // The adapter is absent, or being removed. `state` is then down.
  // The name by which libibverbs knows the adapter. It is empty if that has no uverbs device, and
  // on a VF whose guests are not trusted with it.
  std::string adapter_name;
  std::string rate_text;  // As in sysfs, such as "100 Gb/sec (4X EDR)". Empty if unknown.

  bool is_active() const { return state == LinkState::active; }
  bool is_roce() const { return link_layer == LinkLayer::ethernet; }
  bool can_send_smps() const { return has_qp0 && !grh_required; }  // An SMP cannot have a GRH.
  bool has_lid(Lid other) const { return lid && other.value() >> lmc == lid.value() >> lmc; }
  Gid make_gid(Guid alias) const { return Gid::make(subnet_prefix, alias); }
  bool operator==(const Port&) const = default;
};

}  // namespace madtun
