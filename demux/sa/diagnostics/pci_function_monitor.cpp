#include "demux/sa/diagnostics/pci_function_monitor.hpp"

#include <algorithm>

#include "demux/sa/client/query.hpp"
#include "demux/vf/function.hpp"

namespace madtun {
namespace {

Mad make_partition_query(const Port& port, Guid function, Pkey pkey) {
  const PathRecord path{.dgid = port.make_gid(function),
                        .sgid = port.make_gid(pkey.is_full() ? function : port.guid),
                        .reversible_numpath = 1,
                        .pkey = Pkey::full(pkey.partition())};
  return make_sa_request(
      UMAD_METHOD_GET,
      PathRecord::kSgid | PathRecord::kDgid | PathRecord::kPkey | PathRecord::kPathCount, path);
}

Mad make_existence_query(const Port& port, Guid function) {
  const PathRecord path{.sgid = port.make_gid(function), .dlid = port.lid, .slid = port.sm_lid};
  return make_sa_request(UMAD_METHOD_GET, PathRecord::kSgid | PathRecord::kSlid | PathRecord::kDlid,
                         path);
}

}  // namespace

void PciFunctionMonitor::restart_checks(Vf& vf) {
  on_vf_removed(vf);
  if (!vf.policy.has_function() || context_.port.is_roce() ||
      check_function_on_host(vf, context_.port).reason != InactiveReason::none) {
    return vf.function_sa_status.reset();
  }
  schedules_[vf.id] = {};
  if (checked_vf_ == VfId::none) restart_task();
}

void PciFunctionMonitor::on_vf_changed(const VfPolicy& old_policy, Vf& vf) {
  if (!vf.policy.has_function() && !old_policy.has_function()) return;
  if (vf.policy.has_same_identity(old_policy) && vf.policy.pkeys == old_policy.pkeys) return;
  vf.function_sa_status.reset();
  restart_checks(vf);
}

void PciFunctionMonitor::on_vf_removed(Vf& vf) {
  if (checked_vf_ == vf.id) restart_task();
  schedules_.erase(vf.id);
}

void PciFunctionMonitor::on_port_changed(PortChange change) {
  if (schedules_.empty() || (change != PortChange::sm && change != PortChange::attributes)) return;
  for (auto& [vf_id, schedule] : schedules_) schedule = {std::min(schedule.due_time, context_.now)};
  restart_task();
}

Task<> PciFunctionMonitor::run_checks() {
  checked_vf_ = VfId::none;
  co_await SleepUntil(context_.timers, context_.now);  // Until the router has applied the change.
  while (!schedules_.empty() && context_.port.is_active()) {
    auto& [vf_id, schedule] = *std::ranges::min_element(
        schedules_, {}, [](const auto& entry) { return entry.second.due_time; });
    if (schedule.due_time > context_.now) {
      co_await SleepUntil(context_.timers, schedule.due_time);
      continue;
    }
    checked_vf_ = vf_id;
    Vf& vf = *context_.vfs.find(vf_id);
    const std::optional<FunctionSaStatus> result = co_await check_function(vf);
    checked_vf_ = VfId::none;
    if (result && result->is_healthy()) {
      schedule = {context_.get_jittered_time(kCheckInterval)};
    } else {
      schedule.due_time =
          context_.now + schedule.backoff.next_delay(context_.delegate.generate_random());
    }
    if (result && std::exchange(vf.function_sa_status, result) != result) on_change_(vf);
  }
}

Task<std::optional<FunctionSaStatus>> PciFunctionMonitor::check_function(const Vf& vf) {
  FunctionSaStatus result;
  const std::vector<Pkey> pkeys = vf.policy.pkeys;  // The policy may be reassigned meanwhile.
  for (const Pkey pkey : pkeys) {
    if (!pkey.can_communicate_with(context_.tables.get_pkey(pkey.partition()))) continue;
    const std::optional<bool> is_member = co_await query_function(vf.policy.guid, pkey);
    if (!is_member) co_return std::nullopt;
    result.is_known |= *is_member;
    if (!*is_member) result.missing_pkeys.push_back(pkey);
  }
  if (result.is_known) co_return result;
  const std::optional<bool> exists = co_await query_function(vf.policy.guid, Pkey());
  if (!exists) co_return std::nullopt;
  result.is_known = *exists;
  co_return result;
}

// Returns whether `guid` has `pkey` or, if `pkey` is zero, whether `guid` exists.
Task<std::optional<bool>> PciFunctionMonitor::query_function(Guid guid, Pkey pkey) {
  if (!rate_limiter_.is_allowed(context_.now))
    co_await SleepUntil(context_.timers, rate_limiter_.get_next_allowed_time());
  rate_limiter_.charge(kRequestCost, context_.now);
  const Mad request = pkey ? make_partition_query(context_.port, guid, pkey)
                           : make_existence_query(context_.port, guid);
  const auto response = co_await client_.send_request(request);
  const Status status = response ? response->header().get_status_code() : Status::busy;
  if (status == Status::ok || (!pkey && status == Status::sa_invalid)) co_return true;
  if (status == Status::sa_no_records || status == Status::sa_invalid_gid) co_return false;
  co_return std::nullopt;
}

}  // namespace madtun
