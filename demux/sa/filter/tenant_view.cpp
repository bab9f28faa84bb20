#include "demux/sa/filter/tenant_view.hpp"

namespace madtun {

// Checks one P_Key at a time, and stops at the first whose result is true or pending. P_Keys that
// need only the member list are checked before those that need full membership.
bool TenantView::is_visible(PortId other) {
  if (get_port().has_lid(other.lid) || other.guid == get_port().guid) return true;
  if (vf_.policy.pkeys.empty()) return other.lid == get_port().sm_lid;
  for (const bool uses_reachability : {true, false}) {
    for (const Pkey key : vf_.pkeys.get_preferred_keys()) {
      if (is_port_equivalent(key) != uses_reachability) continue;
      const auto result = uses_reachability ? membership_.is_reachable(other, key.partition())
                                            : membership_.is_full_member(other, key.partition());
      if (result != false) return result.has_value();
    }
  }
  return false;
}

bool TenantView::is_port_visible(Lid lid, uint8_t port_number, bool is_down) {
  if (!is_visible({lid})) return false;
  if (port_number == 0 || is_down || get_port().has_lid(lid)) return true;
  const NodeRecord* const node = membership_.find_node({lid}).value_or(nullptr);
  if (node == nullptr) return false;
  if (node->node.node_type != NodeInfo::kSwitch) return true;
  const LinkRecord* const link = membership_.find_link(lid, port_number).value_or(nullptr);
  return link != nullptr && is_visible({link->to_lid});
}

bool TenantView::is_local_visible(Guid guid, Pkey vf_key, bool is_named) const {
  if (guid == vf_.view.guid || (vf_.shares_guid() && guid == get_port().guid)) return true;
  if (const Vf* sibling = context_.vfs.find_by_gid(get_port().make_gid(guid)))
    return vf_key.can_communicate_with(sibling->pkeys.get_pkey(vf_key.partition()));
  return (is_named || guid == get_port().guid) &&
         vf_key.can_communicate_with(context_.tables.get_pkey(vf_key.partition()));
}

bool TenantView::is_end_visible(PortId end, bool is_named, Pkey vf_key, bool is_reached_locally) {
  if (get_port().has_lid(end.lid)) return is_local_visible(end.guid, vf_key, is_named);
  if (!is_named && !membership_.is_port_guid(end)) return false;
  if (vf_key.is_full() || (is_reached_locally && is_port_equivalent(vf_key))) return true;
  return membership_.has_full_pkey(end, vf_key.partition()) == true;
}

}  // namespace madtun
