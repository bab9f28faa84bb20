#include "sqp/host_ports.hpp"

#include <algorithm>
#include <memory>
#include <tuple>

#include "mad/text.hpp"
#include "sqp/umad_ca.hpp"

namespace madtun {
namespace {

// Returns the file name of the target of `link` in the device's sysfs directory, or "" if there is
// no such link.
std::string read_link_target(const std::string& device, const char* link) {
  std::error_code error_code;
  return std::filesystem::read_symlink(get_sysfs_path(device) / link, error_code).filename();
}

std::string get_device_error(const std::string& device, const UmadCa& ca) {
  if (device.size() >= UMAD_CA_NAME_LEN) {
    return "the name " + device + " has " + std::to_string(device.size()) +
           " characters, and libibumad allows " + std::to_string(UMAD_CA_NAME_LEN - 1) +
           "; shorten it with: rdma dev set " + device + " name NAME";
  }
  // Omni-Path reports its link layer as InfiniBand, so it is detected by its driver.
  if (read_link_target(device, "device/driver") == "hfi1") {
    return device + " is an Omni-Path adapter, whose MADs and subnet manager are not " +
           "InfiniBand's; madtun serves InfiniBand and RoCE";
  }
  return ca ? "" : "libibumad cannot read " + device + "; see the kernel's log (dmesg)";
}

void add_device_ports(const std::string& device, std::vector<HostPort>& ports) {
  const UmadCa ca(device);
  const Guid node_guid =
      ca ? ca.get_node_guid()
         : parse_guid(read_first_line(get_sysfs_path(device) / "node_guid")).value_or(Guid());
  const std::string error_message = get_device_error(device, ca);
  const auto add = [&](int number, const umad_port_t& port) {
    const LinkLayer link_layer = get_link_layer(port);
    ports.push_back({{{device, number}, node_guid, get_pci_address(device)},
                     Guid(be64toh(port.port_guid)),
                     link_layer,
                     LinkState(port.state),
                     link_layer == LinkLayer::infiniband && is_mlx4_master(device),
                     error_message});
  };
  for (int number = 0; number < UMAD_CA_MAX_PORTS; ++number) {
    umad_port_t umad_port{};
    if (const umad_port_t* const port = ca.find_port(number)) {
      add(number, *port);
    } else if (!ca && number != UMAD_ANY_PORT &&
               umad_get_port(device.c_str(), number, &umad_port) == 0) {
      // umad_get_port() accepts a name of any length, so the port is listed, with its error.
      add(number, umad_port);
      umad_release_port(&umad_port);
    }
  }
}

// The domain may be left out if it is zero, as lspci does.
bool has_pci_address(const HostPort& port, const std::string& address) {
  const std::string lower = to_lower_case(address);
  return !lower.empty() && (port.pci_address == lower || port.pci_address == "0000:" + lower);
}

}  // namespace

std::vector<HostPort> list_host_ports() {
  umad_device_node* list = umad_get_ca_device_list();
  umad_sort_ca_device_list(&list, 0);
  const std::shared_ptr<umad_device_node> devices(list, umad_free_ca_device_list);
  std::vector<HostPort> ports;
  for (const umad_device_node* node = list; node != nullptr; node = node->next) {
    add_device_ports(node->ca_name, ports);
  }
  return ports;
}

std::string get_pci_address(const std::string& device) {
  return read_link_target(device, "device/subsystem") == "pci" ? read_link_target(device, "device")
                                                               : "";
}

bool is_mlx4_master(const std::string& device) {
  std::error_code error_code;
  return std::filesystem::is_directory(get_sysfs_path(device) / "iov", error_code);
}

// A virtual function's node GUID is zero until the operator sets it.
MatchScore get_match_score(const PortIdentity& first, const PortIdentity& second) {
  if (first.name.number != second.name.number) return MatchScore::none;
  if (first.node_guid && first.node_guid == second.node_guid) return MatchScore::node_guid;
  if (!first.pci_address.empty() && first.pci_address == second.pci_address) {
    return MatchScore::pci_address;
  }
  return first.name == second.name ? MatchScore::name : MatchScore::none;
}

const HostPort* find_port_by_name(const PortName& requested, std::span<const HostPort> ports) {
  auto it = std::ranges::find(ports, requested, &HostPort::name);
  if (it != ports.end()) return &*it;
  const Guid guid = parse_guid(requested.device).value_or(Guid());
  it = std::ranges::find_if(ports, [&](const HostPort& port) {
    if (port.name.number == requested.number) {
      return has_pci_address(port, requested.device) ||
             (guid && (guid == port.node_guid || guid == port.guid));
    }
    // A port's GUID needs no number beside it.
    return requested.number == PortName().number && guid && guid == port.guid;
  });
  return it != ports.end() ? &*it : nullptr;
}

// Two devices can share a GUID or a PCI function. The name breaks the tie.
const HostPort* find_stored_port(const PortIdentity& identity, std::span<const HostPort> ports) {
  const auto best = std::ranges::max_element(ports, {}, [&](const HostPort& port) {
    return std::tuple(get_match_score(identity, port), identity.name == port.name);
  });
  return best != ports.end() && get_match_score(identity, *best) != MatchScore::none ? &*best
                                                                                     : nullptr;
}

const HostPort* find_open_port(const PortIdentity& identity, std::span<const HostPort> ports) {
  const HostPort* const port = find_stored_port(identity, ports);
  if (port == nullptr || get_match_score(identity, *port) == MatchScore::node_guid) return port;
  const bool is_same = identity.pci_address == port->pci_address &&
                       (identity.name == port->name || identity.node_guid == port->node_guid);
  return is_same ? port : nullptr;
}

}  // namespace madtun
