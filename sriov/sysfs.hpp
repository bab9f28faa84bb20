// Reads PCI functions from sysfs. `device` is a function's directory. A function can be removed at
// any time, so an unreadable attribute is treated as absent.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "mad/pci_function.hpp"

namespace madtun {

inline constexpr const char* kPciDevices = "/sys/bus/pci/devices";

// The address of its physical function; empty unless it is a virtual function.
std::string get_physical_function(const std::filesystem::path& device);

// Returns the index of each virtual function of a physical function, by address. The index cannot
// be computed from the address, since the offset and stride depend on the adapter.
std::map<std::string, uint32_t> list_virtual_functions(const std::filesystem::path& device);

// Returns the ifindex of each of its network interfaces, except stacked ones such as IPoIB child
// interfaces.
std::vector<int> list_interfaces(const std::filesystem::path& device);

// Returns whether a physical function has a representor of a virtual function, as it does in
// switchdev mode. Reading the mode through devlink would require CAP_NET_ADMIN.
bool is_in_switchdev_mode(const std::filesystem::path& device);

// Fills in the driver, the GUID or MAC address that it has read, and whether the function is in
// use. Requires `function.link_layer`.
void read_driver(const std::filesystem::path& device, FunctionState& function);

// Unbinds that driver and binds it again. It needs root, and can take seconds.
void rebind_driver(const std::filesystem::path& device, const std::string& driver);

}  // namespace madtun
