#include "demux/vf/derive.hpp"

#include <algorithm>

#include "demux/vf/function.hpp"
#include "mad/smp.hpp"

namespace madtun {
namespace {

// RoCE has no SA to register an alias with, but CM still requires a unique GUID for each VF.
Identity make_roce_identity(const VfPolicy& policy) {
  constexpr uint64_t kLocallyAdministered = uint64_t{0x02} << 56;
  if (policy.guid || policy.gids.empty()) return {policy.guid};
  const uint64_t address = IdHash()(policy.gids.front()) ^ uint64_t { policy.vlans.front().value() }
                                                               << 32;
  return {Guid(kLocallyAdministered | (address & (UINT64_MAX >> 8)))};
}

bool has_address(const GidEntry& entry) { return bool{entry.gid}; }

// An address that the VF may not use is zero, so that the others keep their indexes.
std::vector<Gid> list_vf_addresses(const VfPolicy& policy, const Identity& identity,
                                   const Port& port) {
  if (!port.is_roce())
    return {identity.is_confirmed && policy.gids.empty() ? port.make_gid(identity.guid) : Gid()};
  std::vector<Gid> addresses = policy.gids;
  for (const Gid& address : port.host_addresses) std::ranges::replace(addresses, address, Gid());
  return addresses;
}

InactiveReason get_inactive_reason(const Vf& vf, const Port& port, const Identity& identity) {
  using enum InactiveReason;
  if (vf.policy.suspended) return suspended;
  if (port.state == LinkState::down) return link_down;
  const InactiveReason host_reason = check_function_on_host(vf, port).reason;
  if (host_reason != none) return host_reason;
  // An Ethernet PCI function has the guest's addresses, so its VF needs no `gids`.
  const bool has_gids = !vf.policy.gids.empty();
  if (port.is_roce() ? !has_gids && !vf.policy.has_function() : has_gids) return wrong_link_layer;
  if (!port.is_active()) return port.is_roce() ? link_down : no_sm;
  if (identity.inactive_reason != none) return identity.inactive_reason;
  if (std::ranges::find_first_of(vf.policy.gids, port.host_addresses) != vf.policy.gids.end())
    return host_address;
  if (!std::ranges::all_of(vf.gids.get_table(), has_address)) return address_missing;
  const InactiveReason sa_reason = check_function_in_sa(vf, port).reason;
  if (sa_reason != none) return sa_reason;
  if (!vf.policy.pkeys.empty() && vf.pkeys.get_table() != vf.policy.pkeys) return pkey_missing;
  const AddressStatus& addresses = vf.address_status;
  if (addresses.refused_mgid) return ipoib_group_refused;
  if (!addresses.qp_error.empty()) return ipoib_qp_failed;
  if (!addresses.duplicates.empty()) return duplicate_address;
  return addresses.is_pending ? registering : none;
}

Port make_virtual_port(const Vf& vf, const Port& port, Guid guid) {
  Port view{static_cast<const PortAttributes&>(port), vf.pkeys.get_table(), vf.gids.get_table()};
  if (port.is_active() && !vf.is_usable) view.state = LinkState::init;
  if (vf.policy.suspended) view.state = LinkState::down;
  view.capabilities = port.capabilities & ~PortInfo::kIsSm;
  if (vf.policy.has_function() && vf.policy.guid && !port.is_roce()) {
    guid = vf.policy.guid;
    view.gids = {{port.make_gid(guid)}};
  }
  view.guid = view.node_guid = view.system_guid = guid;
  view.device_name = vf.policy.device_name;
  view.is_removed = port.is_removed;
  view.rate_text = port.rate_text;
  if (vf.policy.rdma_cm || vf.policy.verbs) view.adapter_name = port.adapter_name;
  view.sma.node_description = port.sma.node_description;
  if (vf.policy.vlan_is_imposed) {
    for (GidEntry& entry : view.gids) entry.vlan = {};
  }
  return view;
}

PhysicalPort make_physical_port(const Vf& vf, const Port& port, uint8_t port_number,
                                const PortTables& tables) {
  PhysicalPort physical{port.node_guid, port_number};
  for (const GidEntry& entry : vf.gids.get_table()) {
    physical.gid_indexes.push_back(
        tables.find_index(entry.gid, entry.vlan).value_or(PhysicalGidIndex()));
  }
  if (port.is_roce()) return physical;
  for (const Pkey pkey : vf.pkeys.get_table())
    physical.pkey_indexes.push_back(tables.find_index(pkey).value_or(PhysicalPkeyIndex()));
  return physical;
}

IpInterface make_ip_interface(const Vf& vf, const Port& port) {
  IpInterface interface{vf.pkeys.get_pkey(vf.policy.get_address_partition()),
                        vf.address_status.broadcast_group, vf.policy.addresses};
  for (const AddressStatus::Duplicate& duplicate : vf.address_status.duplicates) {
    if (!duplicate.is_retained) std::erase(interface.addresses, duplicate.address);
  }
  // AddressService reports these too, but only after a new VF has had its steering rules added.
  for (const auto& [partition, address] : port.ipoib_addresses) {
    if (partition == vf.policy.get_address_partition()) std::erase(interface.addresses, address);
  }
  return interface;
}

// Adds what a guest's CM requires of the port.
void add_rdma_cm_data(Port& view, const Vf& vf, const Port& port, uint8_t port_number,
                      const PortTables& tables) {
  view.physical = make_physical_port(vf, port, port_number, tables);
  view.device_index = port.device_index;
  if (!port.is_roce()) {
    view.ip_interface = make_ip_interface(vf, port);
    return;
  }
  for (const GidEntry& entry : vf.gids.get_table()) {
    AddressAttributes& attributes = view.address_attributes.emplace_back();
    const auto index = tables.find_index(entry.gid, entry.vlan);
    if (index && index->value() < port.address_attributes.size())
      attributes = port.address_attributes[index->value()];
    attributes.default_tos = vf.policy.tos.value_or(attributes.default_tos);
  }
}

}  // namespace

bool derive_state(Vf& vf, const Port& port, uint8_t port_number, const PortTables& tables) {
  const Identity identity = port.is_roce() ? make_roce_identity(vf.policy) : vf.identity;
  vf.pkeys = PkeyMap(vf.policy.pkeys, tables);
  vf.gids = GidMap(list_vf_addresses(vf.policy, identity, port), vf.policy.vlans, tables);
  vf.is_usable = port.is_active() && !vf.policy.suspended &&
                 std::ranges::any_of(vf.gids.get_table(), has_address) &&
                 (vf.policy.pkeys.empty() || !vf.pkeys.get_preferred_keys().empty());

  const InactiveReason inactive_reason = get_inactive_reason(vf, port, identity);
  Port view = make_virtual_port(vf, port, identity.guid);
  if (vf.policy.rdma_cm) add_rdma_cm_data(view, vf, port, port_number, tables);
  if (inactive_reason == vf.inactive_reason && view == vf.view) return false;
  vf.inactive_reason = inactive_reason;
  vf.view = std::move(view);
  return true;
}

}  // namespace madtun
