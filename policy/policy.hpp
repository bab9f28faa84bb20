// The configuration of a port and of a VF, as the router uses it.
#pragma once

#include <infiniband/umad_types.h>

#include <bitset>
#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "mad/device_name.hpp"
#include "mad/ids.hpp"
#include "mad/pci_function.hpp"

namespace madtun {

enum class GuidMode : uint8_t {
  configured,  // By the operator.
  generated,   // By madtun, at random: "auto".
  assigned,    // By the SM: "sm".
  shared,      // The port's own.
};

// The first byte, 0x02, marks an EUI-64 as locally administered and not a group address.
inline Guid make_random_guid(uint64_t random) { return Guid(uint64_t{0x02} << 56 | random >> 8); }

// Whether `guid` has the OUI that OpenSM uses for the GUIDs that it assigns.
inline bool is_opensm_guid(Guid guid) { return guid.value() >> 40 == 0x001405; }

struct PortPolicy {
  bool own_cm = false;
  std::chrono::seconds path_cache{5};     // Zero turns it off.
  size_t max_memory = size_t{256} << 20;  // Bytes, for all guests of the port.
  uint64_t sm_key = 0;                    // For the service's own requests only.

  uint8_t number =
      1;  // The port number on the adapter, which is the first hop of a directed route.

  bool operator==(const PortPolicy&) const = default;
};

enum class CmOwnership : uint8_t {
  off,
  owned,   // By PortPolicy::own_cm.
  taken,   // The service's registration was refused, usually because ib_cm holds it.
  shared,  // With ib_cm, through the steering module.
};

struct VfPolicy {
  static constexpr uint32_t kUnlimited = 0;
  static constexpr size_t kMaxPkeys = 128;

  std::string name;
  // Random, and constant for the life of the VF's identity. A VF that is deleted and added again
  // under the same name gets a new one, as does a VF whose owner changes.
  uint64_t instance = 0;
  GuidMode guid_mode = GuidMode::generated;
  Guid guid;                // If chosen.
  std::vector<Pkey> pkeys;  // If empty, the VF is in no partition.
  std::string device_name = kDefaultDeviceName;
  std::bitset<256> classes{uint64_t{1} << UMAD_CLASS_CM};
  uint32_t rate = 5000;  // MADs a second towards the wire.
  uint32_t window = 64;  // Requests on the wire at once.
  uint32_t max_connections = 8192;
  uint32_t max_groups = 128;
  uint32_t max_services = 32;
  uint32_t max_subscriptions = 32;
  bool sa_is_open = false;
  bool may_diagnose = false;
  bool verbs = false;  // Its guest is trusted with uverbs, and so may use that transport.

  // If has_assigned_guid(): the GUID in the VF's stored identity. If it is zero, the router retains
  // the VF's current GUID, or allocates one.
  Guid assigned_guid;
  bool suspended = false;  // All MADs are dropped; its GUID and records stay registered.

  bool rdma_cm = false;  // Its programs may use librdmacm, and are trusted with uverbs.

  // On InfiniBand: its IP addresses for RDMA-CM. An IPv4 address is the IPv4-mapped GID.
  std::vector<Gid> addresses;
  Pkey address_pkey;  // Selects their partition. If zero, the first of `pkeys` does.

  // On RoCE.
  // If empty, its connections use the default_roce_tos of the port.
  std::optional<uint8_t> tos;
  std::vector<Gid> gids;
  std::vector<Vlan> vlans{Vlan()};  // Zero is untagged.
  bool vlan_is_imposed = false;     // If set, `vlans` has one entry, hidden from the guest.

  std::string pci;  // The PCI address of its SR-IOV function, or empty.

  Guid get_guid() const { return guid ? guid : assigned_guid; }
  // Whether the VF has an alias GUID that madtun or the SM selects.
  bool has_assigned_guid() const {
    return (guid_mode == GuidMode::generated || guid_mode == GuidMode::assigned) && gids.empty() &&
           !has_function();
  }
  // The partition of `addresses`, or zero if the VF has none.
  Partition get_address_partition() const {
    if (addresses.empty() || pkeys.empty()) return {};
    return (address_pkey ? address_pkey : pkeys.front()).partition();
  }
  bool has_function() const { return !pci.empty(); }
  FunctionSettings get_function_settings() const {
    return {guid, vlan_is_imposed ? vlans.front() : Vlan(), name};
  }
  // An InfiniBand function needs a GUID, and has no VLAN.
  bool is_for_ethernet() const {
    return !gids.empty() || (has_function() && (!guid || vlan_is_imposed));
  }
  bool has_same_identity(const VfPolicy& other) const {
    const bool has_same_guid = (guid_mode == other.guid_mode && guid == other.guid) ||
                               (get_guid() && get_guid() == other.get_guid());
    return has_same_guid && gids == other.gids && vlans == other.vlans && pci == other.pci;
  }
  bool operator==(const VfPolicy&) const = default;
};

}  // namespace madtun
