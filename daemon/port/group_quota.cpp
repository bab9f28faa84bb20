#include "daemon/port/group_quota.hpp"

namespace madtun {
namespace {

constexpr size_t kMembershipBytes = 144;  // One node of each container.

}  // namespace

Reason GroupQuota::Process::join_group(const Gid& group) {
  const Vf& vf = quota_.vf_;
  if (!vf.policy.rdma_cm) return Reason::rdma_cm_off;
  if (groups_.contains(group)) return Reason::none;
  if (!quota_.process_counts_.contains(group) && quota_.count_groups() >= vf.policy.max_groups)
    return Reason::over_quota;
  if (!vf.memory->can_allocate(kMembershipBytes)) return Reason::over_memory_budget;
  groups_.insert(group);
  ++quota_.process_counts_[group];
  lease_.resize(groups_.size() * kMembershipBytes);
  return Reason::none;
}

void GroupQuota::Process::leave_group(const Gid& group) {
  if (groups_.erase(group) == 0) return;
  if (--quota_.process_counts_.at(group) == 0) quota_.process_counts_.erase(group);
  lease_.resize(groups_.size() * kMembershipBytes);
}

void GroupQuota::Process::leave_all_groups() {
  while (!groups_.empty()) leave_group(Gid(*groups_.begin()));
}

}  // namespace madtun
