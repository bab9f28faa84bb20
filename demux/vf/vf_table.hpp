// Owns the VFs of one port. Store a VfId, not a pointer, across calls into the router.
#pragma once

#include <tsl/robin_map.h>

#include <functional>
#include <memory>
#include <unordered_map>

#include "demux/vf/vf.hpp"

namespace madtun {

class VfTable {
 public:
  Vf& add(VfPolicy policy);
  // `should_remove` is called once per VF, before any is removed, and may use the table.
  void remove_if(const std::function<bool(Vf&)>& should_remove);
  // Call after a change of `vf.policy` or `vf.gids`.
  void index_gids(Vf& vf);
  void set_memory_limit(size_t bytes) { budget_->limit = bytes; }
  const MemoryBudget& get_memory_budget() const { return *budget_; }

  Vf* find(VfId id) const {
    const auto it = by_id_.find(id);
    return it == by_id_.end() ? nullptr : it->second.get();
  }
  Vf* find(const std::string& name) const;
  // Several VFs may have the same `gid` on different VLANs. If none has it on `vlan`, returns any
  // VF that has it, so that the drop can be attributed to a VF.
  Vf* find_by_gid(const Gid& gid, Vlan vlan = {}) const;
  // Returns the VF that has the IP address `address` in `partition`, on InfiniBand.
  Vf* find_by_address(Partition partition, const Gid& address) const;

  const std::vector<Vf*>& get_all() const { return ordered_vfs_; }

 private:
  std::shared_ptr<MemoryBudget> budget_ = std::make_shared<MemoryBudget>();
  uint32_t last_id_ = 0;
  tsl::robin_map<VfId, std::unique_ptr<Vf>> by_id_;
  std::unordered_map<std::string, Vf*> by_name_;
  std::unordered_multimap<Gid, Vf*, IdHash> by_gid_;
  std::unordered_multimap<Gid, Vf*, IdHash> by_address_;
  std::vector<Vf*> ordered_vfs_;
};

}  // namespace madtun
