#include "integrations/kubernetes/devices.hpp"

#include <algorithm>
#include <regex>
#include <set>

#include "mad/pci_function.hpp"

namespace madtun {
namespace {

const char* get_type_name(const DeviceKind& kind) { return kind.is_shared ? "shared" : "alias"; }

// It uses the GUID, since a port's name can change and may be invalid in a device name.
std::string get_name_prefix(const DeviceKind& kind) {
  return get_type_name(kind) + ("-" + to_string(kind.port_guid).substr(2)) + "-";
}

// Slots that the host or another VF uses are excluded.
size_t count_claim_slots(const PortStatus& port, const Rows<VfStatus>& vfs,
                         const AllocatedDevices& allocated) {
  const auto has_slot = [&](const VfStatus& vf) {
    return vf.sa_confirmed && vf.port == port.name && allocated.contains(vf.name);
  };
  return port.guid_slots - port.guid_slots_used + std::ranges::count_if(vfs, has_slot);
}

// The scheduler counts an allocated device only while it is listed, so those are listed first.
std::set<std::string> make_device_names(const DeviceKind& kind, size_t count,
                                        const AllocatedDevices& allocated) {
  const std::string prefix = get_name_prefix(kind);
  std::set<std::string> names;
  for (const auto& [vf, device] : allocated) {
    if (device.starts_with(prefix)) names.insert(device);
  }
  for (size_t index = 0; names.size() < count; ++index) {
    names.insert(prefix + std::to_string(index));
  }
  return names;
}

Json make_attributes(const DeviceKind& kind, const PortStatus& port) {
  const auto make_string = [](const std::string& value) { return Json{{"string", value}}; };
  Json attributes{{"type", make_string(get_type_name(kind))},
                  {"port", make_string(port.name)},
                  {"adapter", make_string(port.device)},
                  {"portGuid", make_string(to_string(port.guid))}};
  if (const auto address = parse_pci_address(port.pci.value_or(""))) {
    std::error_code ignored;
    if (const auto root = parse_pcie_root(
            std::filesystem::read_symlink("/sys/bus/pci/devices/" + *address, ignored))) {
      attributes["resource.kubernetes.io/pcieRoot"] = make_string(*root);
    }
  }
  return attributes;
}

}  // namespace

DeviceKind parse_device_name(const std::string& name) {
  constexpr size_t kGuidDigits = 16;
  const std::optional<Guid> guid = parse_guid(name.substr(name.find('-') + 1, kGuidDigits));
  const DeviceKind kind{name.starts_with("shared"), guid.value_or(Guid())};
  if (!name.starts_with(get_name_prefix(kind)))
    throw std::runtime_error("no device is named " + name);
  return kind;
}

std::optional<std::string> parse_pcie_root(const std::filesystem::path& link_target) {
  static const std::regex kTarget(R"((?:\.\./)*devices/(pci[^/]+)/.+)");
  std::smatch match;
  if (!std::regex_match(link_target.native(), match, kTarget)) return std::nullopt;
  return match[1];
}

Json list_offered_devices(const ServiceStatus& status, const AllocatedDevices& allocated,
                          size_t shared_per_port) {
  std::multimap<std::pair<bool, size_t>, Json> devices;  // By is_shared and index in the port.
  for (const PortStatus& port : status.ports) {
    // On RoCE each VF needs an IP address of its own, which a class cannot give.
    if (port.state != "active" || port.link_layer != "infiniband") continue;
    for (const bool is_shared : {false, true}) {
      const DeviceKind kind{is_shared, port.guid};
      const size_t count =
          is_shared ? shared_per_port : count_claim_slots(port, status.vfs, allocated);
      const Json attributes = make_attributes(kind, port);
      for (size_t index = 0; const std::string& name : make_device_names(kind, count, allocated)) {
        devices.emplace(std::pair(is_shared, index++),
                        Json{{"name", name}, {"attributes", attributes}});
      }
    }
  }
  Json list = Json::array();
  for (const auto& [position, device] : devices) list.push_back(device);
  return list;
}

}  // namespace madtun
