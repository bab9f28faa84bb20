// An SR-IOV virtual function: the settings that a VF requires, and the state that the kernel
// reports.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "mad/port.hpp"

namespace madtun {

// Returns the address in sysfs format, "0000:03:00.2". `text` is case-insensitive, and may omit a
// zero domain.
std::optional<std::string> parse_pci_address(std::string_view text);

// Setting this value clears a function's GUID.
inline constexpr Guid kUnsetGuid{UINT64_MAX};

using MacAddress = Octets<6>;  // All zeros means "none".

std::string format_mac(const MacAddress& mac);

struct FunctionSettings {
  Guid guid;            // For an InfiniBand function, as both its node's and its port's.
  Vlan vlan;            // For an Ethernet function. Zero imposes none.
  std::string vf_name;  // An Ethernet function's MAC address is derived from it.

  bool operator==(const FunctionSettings&) const = default;
};

struct FunctionState {
  std::string address;
  bool exists = false;
  // `fault` is why it cannot be configured, as a predicate that follows its address, and `remedy`
  // is the suggested fix. If `fault` is not empty, the fields below are unknown.
  std::string fault, remedy;

  std::string physical_function;
  std::string interface;  // The physical function's netdev, which holds the settings.
  int ifindex = 0;
  uint32_t index = 0;  // The N of `ip link set INTERFACE vf N`.
  LinkLayer link_layer = LinkLayer::infiniband;
  MacAddress physical_mac{};  // The permanent address of `interface`, on Ethernet.

  Guid node_guid, port_guid;
  MacAddress mac{};
  Vlan vlan;
  bool checks_spoofing = false;
  bool is_link_disabled = false;

  std::string driver;            // Empty if none is bound.
  bool has_host_driver = false;  // False for a driver such as vfio-pci.
  // The GUID and the MAC address that the driver read when it was bound. Each is nullopt if it is
  // not visible to the host, or belongs to the other link layer.
  std::optional<Guid> driver_guid;
  std::optional<MacAddress> driver_mac;
  bool is_in_use = false;  // By a VM, or in another network namespace.

  bool is_ethernet() const { return link_layer == LinkLayer::ethernet; }
  bool has_guid(Guid guid) const { return node_guid == guid && port_guid == guid; }
  bool has_no_guid() const { return !port_guid || port_guid == kUnsetGuid; }
  bool has_stale_driver() const {
    return (driver_guid && driver_guid != node_guid) || (driver_mac && driver_mac != mac);
  }
  bool operator==(const FunctionState&) const = default;
};

// Returns the MAC address that an Ethernet function must have. Spoof checking drops every frame
// with another source address, so the function cannot send without one. An address that another
// tool has set, such as libvirt, is retained.
MacAddress select_mac(const FunctionState& function, const FunctionSettings& settings);

struct FunctionError {
  std::string cause, remedy;

  std::string to_string() const { return cause + "; " + remedy; }
};

// Returns the error if `function` can never have `settings`.
std::optional<FunctionError> find_compatibility_error(const FunctionState& function,
                                                      const FunctionSettings& settings);
// Returns that error, or the reason why `settings` cannot be applied now.
std::optional<FunctionError> find_configuration_error(const FunctionState& function,
                                                      const FunctionSettings& settings);

}  // namespace madtun
