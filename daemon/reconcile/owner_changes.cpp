#include "daemon/reconcile/owner_changes.hpp"

#include <string_view>
#include <unordered_map>
#include <vector>

namespace madtun {

void revoke_previous_owners(const Config& old_config, const Config& new_config, PortSet& ports,
                            Worker& worker, SysfsWriter& sysfs) {
  std::unordered_map<std::string_view, const Owner*> old_owners;
  for (const VfConfig& vf : old_config.vfs) old_owners[vf.policy.name] = &vf.owner;
  std::vector<const VfConfig*> transferred_vfs;
  for (const VfConfig& vf : new_config.vfs) {
    const auto it = old_owners.find(vf.policy.name);
    const bool is_transferred = it != old_owners.end() && (it->second->user != vf.owner.user ||
                                                           it->second->group != vf.owner.group);
    sysfs.set_owner(vf.policy.name, is_transferred ? Owner() : vf.owner);
    if (is_transferred) transferred_vfs.push_back(&vf);
  }
  worker.for_each_on_loop(transferred_vfs, [&](const VfConfig* vf) {
    const auto location = ports.find_vf(vf->policy.name);
    if (location) location->port.get_tunnels().restrict_to_owner(location->vf.id, vf->owner);
  });
}

void set_sysfs_owners(const Config& config, SysfsWriter& sysfs) {
  for (const VfConfig& vf : config.vfs) sysfs.set_owner(vf.policy.name, vf.owner);
}

}  // namespace madtun
