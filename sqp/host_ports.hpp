// Lists and identifies the host's RDMA ports.
//
// A device's name is not its identity: udev renames adapters at boot and after each reset, and the
// kernel numbers them in the order in which they appear.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "mad/port.hpp"

namespace madtun {

struct HostPort : PortIdentity {
  Guid guid;
  LinkLayer link_layer = LinkLayer::infiniband;
  LinkState state = LinkState::down;
  bool is_mlx4_master = false;
  std::string error_message;  // Why the service cannot use the port. Empty if it can.
};

// In the order of their names. It reads sysfs and each adapter's firmware, so it can block.
std::vector<HostPort> list_host_ports();

// Empty for a device that is not on PCI, such as Soft-RoCE.
std::string get_pci_address(const std::string& device);
// Whether `device` is an mlx4 physical function with SR-IOV enabled. That driver then proxies
// multicast for its virtual functions, and attributes all joins of the physical function to a
// single member.
bool is_mlx4_master(const std::string& device);

// The attribute on which two identities match, from the weakest to the strongest.
enum class MatchScore : uint8_t { none, name, pci_address, node_guid };
MatchScore get_match_score(const PortIdentity& first, const PortIdentity& second);

// These three return null if there is no such port.

// The device may be a name, a PCI address, or the GUID of a node or a port.
const HostPort* find_port_by_name(const PortName& requested, std::span<const HostPort> ports);
// Finds the port that a previous run stored, or else the one that now has its PCI address or name.
const HostPort* find_stored_port(const PortIdentity& identity, std::span<const HostPort> ports);
// Finds a port that is open. During an adapter reset another adapter may get its name, so a match
// by name alone is insufficient.
const HostPort* find_open_port(const PortIdentity& identity, std::span<const HostPort> ports);

}  // namespace madtun
