// Counts the multicast groups that a VF's processes have joined through RDMA-CM on RoCE, where no
// SA request passes the router.
//
// Bounds per VF: `max_groups` distinct groups, and its memory account for each membership.
#pragma once

#include <map>
#include <set>

#include "demux/vf/vf.hpp"
#include "policy/reason.hpp"

namespace madtun {

class GroupQuota {
 public:
  // The groups of one process. Its destructor leaves them.
  class Process {
   public:
    explicit Process(GroupQuota& quota) : quota_(quota), lease_(quota.vf_.memory, 0) {}
    Process(const Process&) = delete;
    Process& operator=(const Process&) = delete;
    ~Process() { leave_all_groups(); }

    // Returns Reason::none if the process is now a member. Both are idempotent.
    Reason join_group(const Gid& group);
    void leave_group(const Gid& group);
    void leave_all_groups();

   private:
    GroupQuota& quota_;
    std::set<Gid> groups_;
    MemoryLease lease_;
  };

  explicit GroupQuota(const Vf& vf) : vf_(vf) {}
  size_t count_groups() const { return process_counts_.size(); }

 private:
  const Vf& vf_;
  std::map<Gid, size_t> process_counts_;
};

}  // namespace madtun
