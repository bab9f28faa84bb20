// The devices that a node offers to the scheduler.
//
// A device represents capacity for one VF: a slot in a port's GUID table, or one of a fixed number
// of VFs that share the port's GUID. The VF is created when a claim is allocated the device.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "control/messages.hpp"

namespace madtun {

inline constexpr const char* kDriverName = "madtun";

// The fields encoded in a device name, such as "alias-0002c90300000201-3".
struct DeviceKind {
  bool is_shared = false;
  Guid port_guid;

  bool operator==(const DeviceKind&) const = default;
};

// Throws if `name` is not a device name of this driver.
DeviceKind parse_device_name(const std::string& name);

// The device of each VF that the driver has prepared, by the VF's name.
using AllocatedDevices = std::map<std::string, std::string>;

// Returns the PCIe root complex, such as "pci0000:3a", of the device whose link in
// /sys/bus/pci/devices has the target `link_target`. Returns nullopt if the path starts elsewhere,
// as on a platform bus, for which Kubernetes defines no value.
std::optional<std::string> parse_pcie_root(const std::filesystem::path& link_target);

// The devices of every active InfiniBand port, as a ResourceSlice lists them. The scheduler takes
// the first that are free, so the ports alternate, and a request with a count is spread over them.
Json list_offered_devices(const ServiceStatus& status, const AllocatedDevices& allocated,
                          size_t shared_per_port);

}  // namespace madtun
