#include "sqp/interfaces.hpp"

#include <algorithm>

namespace madtun {
namespace {

// The kernel's limit on nesting. It also ends a cycle in an inconsistent dump.
constexpr int kMaxStackDepth = 8;

struct StackPath {
  std::vector<const Interface*> vlan_interfaces;  // From the top down.
  bool has_port = false;
};

// Appends each path from the interface `index` to the bottom of the stack that includes the port.
void collect_paths(const Interfaces& interfaces, uint32_t index, uint32_t port_index,
                   std::vector<StackPath>& paths, StackPath path = {}, int depth = 0) {
  const auto it = interfaces.find(index);
  if (it == interfaces.end() || depth > kMaxStackDepth) return;
  const Interface& interface = it->second;
  path.has_port |= index == port_index;
  if (interface.vlan) path.vlan_interfaces.push_back(&interface);
  if (interface.lower_indexes.empty() && path.has_port) paths.push_back(path);
  for (const uint32_t lower_index : interface.lower_indexes)
    collect_paths(interfaces, lower_index, port_index, paths, path, depth + 1);
}

Vlan get_interface_vlan(const Interface& interface) {
  return interface.vlan ? interface.vlan->id : Vlan();
}

}  // namespace

bool Interface::has_gid(const Gid& gid) const {
  // A modified EUI-64, whose two middle bytes depend on the driver.
  const Bytes id = to_bytes(gid.guid);
  const Octets<6> gid_mac{static_cast<uint8_t>(id[0] ^ 2), id[1], id[2], id[5], id[6], id[7]};
  return prefix_lengths.contains(gid) || (is_link_local(gid) && gid_mac == mac);
}

bool is_above_port(const Interfaces& interfaces, uint32_t index, uint32_t port_index) {
  std::vector<StackPath> paths;
  collect_paths(interfaces, index, port_index, paths);
  return !paths.empty();
}

std::expected<VlanLink, std::string> find_vlan(const Interfaces& interfaces, uint32_t index,
                                               uint32_t port_index) {
  std::vector<StackPath> paths;
  collect_paths(interfaces, index, port_index, paths);
  const Interface& top = interfaces.at(index);
  std::optional<VlanLink> vlan;
  for (const StackPath& path : paths) {
    const auto& stack = path.vlan_interfaces;
    if (stack.size() > 1) {
      return std::unexpected("the VLAN interface " + stack[0]->name + " is above another, " +
                             stack[1]->name + ", and an adapter adds only one tag");
    }
    const VlanLink link = stack.empty() ? VlanLink() : *stack[0]->vlan;
    if (!link.is_802_1q) {
      return std::unexpected(stack[0]->name + " is an 802.1ad interface, and an adapter adds " +
                             "802.1Q tags");
    }
    if (vlan && vlan->id != link.id)
      return std::unexpected(top.name + " reaches the port on more than one VLAN");
    vlan = link;
  }
  if (!vlan) return std::unexpected(top.name + " is not above the port's interface");
  if (top.vlan) return *vlan;
  // The order of the lower interfaces is not visible, so any of them may be the first.
  for (const uint32_t lower_index : top.lower_indexes) {
    const auto lower = interfaces.find(lower_index);
    if (lower == interfaces.end() || get_interface_vlan(lower->second) == vlan->id) continue;
    return std::unexpected(top.name + " reaches the port " +
                           (vlan->id ? "on VLAN " + std::to_string(vlan->id.value()) : "untagged") +
                           ", but an adapter may take its VLAN from the lower interface " +
                           lower->second.name);
  }
  return *vlan;
}

}  // namespace madtun
