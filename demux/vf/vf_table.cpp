#include "demux/vf/vf_table.hpp"

#include <algorithm>

namespace madtun {
namespace {

void replace_keys(std::unordered_multimap<Gid, Vf*, IdHash>& index, Vf& vf, std::vector<Gid>& keys,
                  std::vector<Gid> new_keys) {
  for (const Gid& key : keys) {
    auto entry = index.equal_range(key).first;
    while (entry->second != &vf) ++entry;
    index.erase(entry);
  }
  keys = std::move(new_keys);
  for (const Gid& key : keys) index.emplace(key, &vf);
}

}  // namespace

Vf& VfTable::add(VfPolicy policy) {
  const VfId id{++last_id_};
  Vf& vf = *(by_id_[id] = std::make_unique<Vf>());
  vf.id = id;
  vf.policy = std::move(policy);
  by_name_[vf.policy.name] = &vf;
  ordered_vfs_.push_back(&vf);
  vf.memory = std::make_shared<MemoryAccount>(budget_);
  budget_->vf_count = ordered_vfs_.size();
  return vf;
}

void VfTable::remove_if(const std::function<bool(Vf&)>& should_remove) {
  std::vector<Vf*> retained, removed;
  for (Vf* vf : ordered_vfs_) (should_remove(*vf) ? removed : retained).push_back(vf);
  ordered_vfs_ = std::move(retained);
  budget_->vf_count = ordered_vfs_.size();
  for (Vf* vf : removed) {
    replace_keys(by_gid_, *vf, vf->indexed_gids, {});
    replace_keys(by_address_, *vf, vf->indexed_addresses, {});
    by_name_.erase(vf->policy.name);
    by_id_.erase(VfId{vf->id});
  }
}

void VfTable::index_gids(Vf& vf) {
  std::vector<Gid> gids = vf.policy.gids;
  if (gids.empty() && vf.get_gid()) gids = {vf.get_gid()};
  if (vf.shares_guid()) gids.clear();  // The physical port's GID belongs to the host.
  replace_keys(by_gid_, vf, vf.indexed_gids, std::move(gids));
  replace_keys(by_address_, vf, vf.indexed_addresses, vf.policy.addresses);
}

Vf* VfTable::find(const std::string& name) const {
  const auto it = by_name_.find(name);
  return it == by_name_.end() ? nullptr : it->second;
}

Vf* VfTable::find_by_gid(const Gid& gid, Vlan vlan) const {
  Vf* owner = nullptr;
  for (auto [entry, end] = by_gid_.equal_range(gid); entry != end; ++entry) {
    owner = entry->second;
    if (std::ranges::contains(owner->policy.vlans, vlan)) break;
  }
  return owner;
}

Vf* VfTable::find_by_address(Partition partition, const Gid& address) const {
  for (auto [entry, end] = by_address_.equal_range(address); entry != end; ++entry) {
    if (entry->second->policy.get_address_partition() == partition) return entry->second;
  }
  return nullptr;
}

}  // namespace madtun
