// The service's own memberships in IPoIB groups, which it holds under the port's GID.
//
// The SA keeps one JoinState for each GID and group, and does not count joins. No guest may use the
// port's GID, but the host's IPoIB does. So:
//
// - The service joins as both FullMember and NonMember. The host's IPoIB clears only FullMember,
//   and the port continues to receive for as long as the group has another full member.
// - It joins again when Port::host_groups changes in the partition. That list omits other network
//   namespaces, so one membership is also renewed every kRenewalInterval.
// - It does not clear FullMember in a group of the host. Every IPoIB interface needs the broadcast
//   group, wherever it is, so the service never leaves that group.
//
// One Task sends all requests in sequence, so the port has at most one at the SA.
#pragma once

#include <set>

#include "async/backoff.hpp"
#include "demux/sa/client/sa_client.hpp"
#include "mad/sa_records.hpp"

namespace madtun {

class GroupMemberships : public Component {
 public:
  static constexpr Duration kRenewalInterval = 30s;
  // The host's IPoIB sends its Delete shortly after the group has left Port::host_groups.
  static constexpr Duration kHostLeaveDelay = 1s;

  struct Group {
    std::set<VfId> users;
    std::optional<McMemberRecord> record;  // From the last successful join.
    bool has_failed = false;               // The last join was refused or timed out.
    bool may_be_member = false;            // A join has been sent.
    Time due_time;                         // Of the next join or leave. kNever if none is needed.
    ExponentialBackoff backoff{1s, 32s};
  };
  using ChangeHandler = std::move_only_function<void(const Gid& mgid, const Group& group)>;

  // `on_change` is called when a group's `record` or `has_failed` has changed.
  GroupMemberships(const Context& context, SaClient& client, ChangeHandler on_change)
      : Component(context), client_(client), on_change_(std::move(on_change)) {}

  // A solicited-node group is joined after its partition's broadcast group, whose parameters it
  // has, so a VF must add itself to both.
  void add_user(const Gid& mgid, VfId vf);
  void remove_user(const Gid& mgid, VfId vf);

  // Returns null if the group has no user, or has not been joined yet.
  const McMemberRecord* find_record(const Gid& mgid) const;
  bool has_failed(const Gid& mgid) const { return groups_.at(mgid).has_failed; }
  // The MLID of each joined group of `partition`.
  std::map<Gid, Lid> list_joined_groups(Partition partition) const;

  void on_port_changed(PortChange change) override;

 private:
  void on_deadline() override;
  void schedule_request(Group& group, Time due_time);
  void renew_groups_left_by_host();
  Task<> run_requests();
  Task<> join_group(Gid mgid);
  Task<> leave_group(Gid mgid);
  McMemberRecord make_record(const Gid& mgid, uint8_t join_state) const;

  SaClient& client_;
  ChangeHandler on_change_;
  std::map<Gid, Group> groups_;
  std::vector<Gid> host_groups_;  // The last value of Port::host_groups.
  Gid last_renewed_mgid_;
  Condition wakeup_{context_.timers};
  Task<> task_;  // Last, so that it is destroyed before the members that it uses.
};

}  // namespace madtun
