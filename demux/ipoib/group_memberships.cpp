#include "demux/ipoib/group_memberships.hpp"

#include "demux/ipoib/neighbor_message.hpp"
#include "demux/sa/client/round_robin.hpp"

namespace madtun {
namespace {

constexpr uint8_t kFullMember = UMAD_SA_MCM_JOIN_STATE_FULL_MEMBER,
                  kNonMember = UMAD_SA_MCM_JOIN_STATE_NON_MEMBER;

Gid get_broadcast_mgid(const Gid& mgid) { return make_broadcast_mgid(get_mgid_partition(mgid)); }

}  // namespace

void GroupMemberships::add_user(const Gid& mgid, VfId vf) {
  Group& group = groups_[mgid];
  if (group.users.empty()) schedule_request(group, context_.now);
  group.users.insert(vf);
}

void GroupMemberships::remove_user(const Gid& mgid, VfId vf) {
  Group& group = groups_.at(mgid);
  group.users.erase(vf);
  if (!group.users.empty()) return;
  group.record.reset();
  group.has_failed = false;
  schedule_request(group, context_.now);
}

const McMemberRecord* GroupMemberships::find_record(const Gid& mgid) const {
  const auto it = groups_.find(mgid);
  return it != groups_.end() && it->second.record ? &*it->second.record : nullptr;
}

std::map<Gid, Lid> GroupMemberships::list_joined_groups(Partition partition) const {
  std::map<Gid, Lid> joined_groups;
  for (const auto& [mgid, group] : groups_) {
    if (group.record && get_mgid_partition(mgid) == partition)
      joined_groups.emplace(mgid, group.record->mlid);
  }
  return joined_groups;
}

void GroupMemberships::schedule_request(Group& group, Time due_time) {
  group.due_time = due_time;
  group.backoff.reset();
  wakeup_.notify_all();
  schedule_wakeup(context_.now);
}

void GroupMemberships::on_port_changed(PortChange change) {
  if (change == PortChange::attributes && context_.port.host_groups != host_groups_)
    renew_groups_left_by_host();
  if (change != PortChange::sm) return;
  task_ = {};
  for (auto& [mgid, group] : groups_) schedule_request(group, context_.now);
}

// The list does not have the broadcast group, but an interface's other groups end with it.
void GroupMemberships::renew_groups_left_by_host() {
  const std::vector<Gid> old_groups = std::exchange(host_groups_, context_.port.host_groups);
  for (const Gid& old_mgid : old_groups) {
    if (std::ranges::contains(host_groups_, old_mgid)) continue;
    for (const Gid& mgid : {old_mgid, get_broadcast_mgid(old_mgid)}) {
      const auto it = groups_.find(mgid);
      if (it != groups_.end() && it->second.record)
        schedule_request(it->second, context_.now + kHostLeaveDelay);
    }
  }
}

void GroupMemberships::on_deadline() {
  if (task_.is_running() || !context_.has_sa()) return;
  task_ = run_requests();
  task_.start();
}

Task<> GroupMemberships::run_requests() {
  ExponentialBackoff renewal_interval(kRenewalInterval, kRenewalInterval);  // For its jitter.
  Time renewal_time = context_.now + kRenewalInterval;
  const auto get_due_time = [this](const auto& entry) {
    const auto& [mgid, group] = entry;
    const bool needs_broadcast_group = !group.users.empty() && mgid != get_broadcast_mgid(mgid) &&
                                       find_record(get_broadcast_mgid(mgid)) == nullptr;
    return group.due_time == kNever || needs_broadcast_group ? kNever : group.due_time;
  };
  while (!groups_.empty()) {
    const auto next = std::ranges::min_element(groups_, {}, get_due_time);
    if (const Time due_time = get_due_time(*next); due_time <= context_.now) {
      next->second.due_time = kNever;
      if (next->second.users.empty()) {
        co_await leave_group(next->first);
      } else {
        co_await join_group(next->first);
      }
    } else if (context_.now < renewal_time) {
      co_await wakeup_.wait(std::min(due_time, renewal_time));
    } else {
      auto& [mgid, group] = *select_round_robin(groups_, last_renewed_mgid_);
      last_renewed_mgid_ = mgid;
      if (group.due_time == kNever) group.due_time = context_.now;
      renewal_time =
          context_.now + renewal_interval.next_delay(context_.delegate.generate_random());
    }
  }
}

McMemberRecord GroupMemberships::make_record(const Gid& mgid, uint8_t join_state) const {
  const McMemberRecord* const broadcast = find_record(get_broadcast_mgid(mgid));
  McMemberRecord record = broadcast != nullptr ? *broadcast : McMemberRecord();
  record.mgid = mgid;
  record.portgid = context_.port.make_gid(context_.port.guid);
  record.pkey = Pkey::full(get_mgid_partition(mgid));
  record.require_exact_mtu_and_rate();
  record.set_join_state(join_state);
  return record;
}

// As with Linux's IPoIB, only the SM creates the broadcast group.
Task<> GroupMemberships::join_group(Gid mgid) {
  Group& group = groups_.at(mgid);  // Only this Task erases an entry.
  group.may_be_member = true;
  const uint64_t comp_mask =
      McMemberRecord::kToJoin |
      (mgid == get_broadcast_mgid(mgid) ? McMemberRecord::kPkey : McMemberRecord::kToCreate);
  const std::optional<Mad> response = co_await client_.send_request(
      make_sa_request(UMAD_METHOD_SET, comp_mask, make_record(mgid, kFullMember | kNonMember)));
  if (group.users.empty()) co_return;
  const bool is_joined = response && response->header().get_status_code() == Status::ok;
  if (is_joined) {
    group.record = response->view<SaMad<McMemberRecord>>().record;
    group.backoff.reset();
  } else {
    group.due_time = context_.now + group.backoff.next_delay(context_.delegate.generate_random());
    // A timeout does not end a membership, nor does a busy SA.
    const bool is_refused = response && response->header().get_status_code() != Status::busy;
    if (!is_refused && group.record) co_return;
  }
  group.has_failed = !is_joined;
  on_change_(mgid, group);
}

Task<> GroupMemberships::leave_group(Gid mgid) {
  Group& group = groups_.at(mgid);
  if (group.may_be_member && mgid != get_broadcast_mgid(mgid)) {
    const bool is_host_member = std::ranges::contains(host_groups_, mgid);
    const McMemberRecord record =
        make_record(mgid, is_host_member ? kNonMember : kFullMember | kNonMember);
    const std::optional<Mad> response = co_await client_.send_request(
        make_sa_request(UMAD_SA_METHOD_DELETE, McMemberRecord::kToJoin, record));
    if (!response && group.users.empty()) {
      group.due_time = context_.now + group.backoff.next_delay(context_.delegate.generate_random());
      co_return;
    }
  }
  if (group.users.empty()) groups_.erase(mgid);
}

}  // namespace madtun
