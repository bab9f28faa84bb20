#include "demux/sa/records/report_filter.hpp"

#include <algorithm>

namespace madtun {
namespace {

constexpr Milliseconds kReportJobTimeout = 10s;
constexpr Duration kRefreshRetryDelay = 30s;

bool is_tracked_creation(uint16_t trap, ReportFilter::TrackedKinds kinds) {
  return (trap == kPortInServiceTrap && kinds.ports) || (trap == kGroupCreatedTrap && kinds.groups);
}

// Visits no record if `table` is pending, or if the VF's rate limit defers the filtering.
template <class Record>
void visit_table(DeferredQuery& deferred, QueryResult table, const auto& visit) {
  if (table && deferred.charge_filtering((*table)->response.size()))
    SaRecords((*table)->response).for_each<Record>(visit);
}

bool is_sibling_visible(const TenantView& tenant, Guid guid) {
  return std::ranges::any_of(tenant.get_vf().pkeys.get_preferred_keys(),
                             [&](Pkey key) { return tenant.is_local_visible(guid, key, false); });
}

}  // namespace

ReportFilter::Tracker::Tracker(ReportFilter& filter, Vf& vf)
    : lease(vf.memory, 0),
      timer(filter.context_.timers, [this, &filter, &vf] { filter.process_vf(vf, *this); }) {}

void ReportFilter::set_tracked_kinds(Vf& vf, TrackedKinds kinds) {
  Tracker& tracker = get_tracker(vf);
  if (tracker.kinds == kinds) return;
  tracker.kinds = kinds;
  tracker.is_outdated = true;
  tracker.timer.set(context_.now);
}

void ReportFilter::on_vf_changed(const VfPolicy& /*before*/, Vf& vf) {
  if (!trackers_.contains(vf.id)) return;
  Tracker& tracker = trackers_.at(vf.id);
  // If the VF lost a P_Key or its full membership, the tracked subjects may now be hidden.
  const bool has_kept_pkeys = std::ranges::all_of(tracker.keys, [&](Pkey key) {
    const Pkey current_key = vf.pkeys.get_pkey(key.partition());
    return current_key == key || current_key.is_full();
  });
  if (!has_kept_pkeys) {
    tracker.visible_gids.clear();
    for (Report& report : tracker.reports) report.was_visible = false;
  }
  tracker.keys = vf.pkeys.get_preferred_keys();
  tracker.is_outdated = true;
  tracker.timer.set(context_.now);
}

void ReportFilter::on_report(Vf& vf, const Inbound& in, bool is_subscribed) {
  Tracker& tracker = get_tracker(vf);
  Report report{in.route, in.mad, is_subscribed};
  const Notice& notice = report.get_notice();
  const uint16_t trap = get_generic_trap(notice);
  if (!is_subscribed && (vf.policy.sa_is_open || !is_tracked_creation(trap, tracker.kinds))) return;
  if (vf.policy.sa_is_open) return deliver_report(vf, report, Reason::none);
  // Traps 68 and 69 list the paths of any tenant.
  if (is_security_trap(notice.is_generic(), notice.trap) || trap == UMAD_SM_UNPATH_TRAP ||
      trap == UMAD_SM_REPATH_TRAP)
    return deliver_report(vf, report, Reason::hidden);
  if (tracker.reports.size() >= kMaxUndelivered)
    return deliver_report(vf, report, Reason::queue_full);
  if (!vf.memory->can_allocate(sizeof report))
    return deliver_report(vf, report, Reason::over_memory_budget);
  report.was_visible = std::ranges::binary_search(tracker.visible_gids, notice.subject);
  tracker.reports.push_back(std::move(report));
  tracker.timer.set(context_.now);
}

void ReportFilter::process_vf(Vf& vf, Tracker& tracker) {
  if (tracker.refresh_time <= context_.now) {
    tracker.refresh_time = kNever;
    tracker.is_outdated = true;
  }
  if (tracker.activity == Activity::idle) start_next_job(vf, tracker);
  tracker.lease.resize(tracker.visible_gids.capacity() * sizeof(Gid) +
                       tracker.reports.size() * sizeof(Report));
  tracker.timer.set_if_earlier(tracker.refresh_time);
}

// A refresh precedes any queued Report, since a new subscriber has no `visible_gids` yet.
void ReportFilter::start_next_job(Vf& vf, Tracker& tracker) {
  if (tracker.is_outdated && (vf.policy.sa_is_open || tracker.kinds == TrackedKinds())) {
    tracker.visible_gids = {};
    tracker.is_outdated = false;
  }
  const bool needs_refresh = tracker.is_outdated && vf.is_usable;
  if (!needs_refresh && tracker.reports.empty()) return;
  tracker.activity = needs_refresh ? Activity::refreshing : Activity::filtering;
  if (needs_refresh) {
    tracker.is_outdated = false;
    // Refresh times are aligned, so that all VFs share the same cached tables.
    tracker.refresh_time =
        context_.now + kRefreshInterval - context_.now.time_since_epoch() % kRefreshInterval;
  }
  const auto run = [this, &tracker](DeferredQuery& deferred) {
    if (tracker.activity == Activity::filtering) {
      const bool is_visible = is_report_visible(deferred, tracker, tracker.reports.front());
      if (!deferred.is_pending())
        finish_report(deferred.get_vf(), tracker, is_visible ? Reason::none : Reason::hidden);
      return;
    }
    std::vector<Gid> visible_gids = list_visible_gids(deferred, tracker);
    if (deferred.is_pending()) return;
    tracker.visible_gids = std::move(visible_gids);
    tracker.keys = deferred.get_vf().pkeys.get_preferred_keys();
    tracker.activity = Activity::idle;
    tracker.timer.set(context_.now);
  };
  const auto on_failure = [this, id = vf.id](Reason reason) {
    const auto it = trackers_.find(id);
    if (it == trackers_.end()) return;
    if (it->second.activity == Activity::filtering)
      return finish_report(*context_.vfs.find(id), it->second, reason);
    it->second.activity = Activity::idle;
    it->second.refresh_time = context_.now + kRefreshRetryDelay;
    it->second.timer.set(context_.now);
  };
  const Verdict verdict = queries_.start_job(
      vf, {.from = {vf.id}, .timeout = kReportJobTimeout, .run = run, .on_failure = on_failure});
  if (verdict.is_failure()) on_failure(verdict.reason);
}

bool ReportFilter::is_port_visible(TenantView& tenant, const Gid& gid, bool was_visible) const {
  if (context_.vfs.find_by_gid(gid) != nullptr) return is_sibling_visible(tenant, gid.guid);
  const PortId port{.guid = gid.guid};
  return port.guid && tenant.is_visible(port) &&
         (was_visible || tenant.get_membership().is_port_guid(port));
}

// With its key, the SA returns a record for each member, which is too many for a Get.
bool ReportFilter::is_group_visible(DeferredQuery& deferred, const Gid& mgid) const {
  const PkeyMap& pkeys = deferred.get_vf().pkeys;
  if (pkeys.has_partition(get_ipoib_partition(mgid))) return true;
  SaQuery query = SaQuery::make_table(McMemberRecord::kMgid, McMemberRecord{mgid});
  if (!context_.sa_trust.has_key()) query.method = UMAD_METHOD_GET;
  const QueryResult groups = deferred.fetch(query, 0s);
  return groups && !(*groups)->is_empty() &&
         pkeys.has_partition(
             (*groups)->response.view<SaMad<McMemberRecord>>().record.pkey.partition());
}

// All subscribers need the same queries and no guest controls them, so they have no owner.
bool ReportFilter::is_report_visible(DeferredQuery& deferred, const Tracker& tracker,
                                     const Report& report) const {
  const Vf& vf = deferred.get_vf();
  const Gid& subject = report.get_notice().subject;
  const bool was_visible =
      report.was_visible || std::ranges::binary_search(tracker.visible_gids, subject);
  TenantView tenant(context_, deferred, VfId::none);
  switch (get_generic_trap(report.get_notice())) {
    case kPortInServiceTrap:
      return is_port_visible(tenant, subject, was_visible);
    case kPortOutOfServiceTrap:
      return was_visible;
    case kGroupCreatedTrap:
      return is_group_visible(deferred, subject);
    case kGroupDeletedTrap:
      return was_visible || vf.pkeys.has_partition(get_ipoib_partition(subject));
    default:
      return tenant.is_visible({report.get_notice().issuer_lid});
  }
}

std::vector<Gid> ReportFilter::list_visible_gids(DeferredQuery& deferred,
                                                 const Tracker& tracker) const {
  std::vector<Gid> gids;
  TenantView tenant(context_, deferred, VfId::none);
  const bool has_tables = !context_.sa_trust.is_restricted();
  tenant.get_membership().use_tables();  // No effect without `has_tables`.
  for (const Gid& gid : tracker.visible_gids) {
    if (has_tables) break;
    if (context_.vfs.find_by_gid(gid) != nullptr) continue;
    if (gid.is_multicast() ? is_group_visible(deferred, gid) : is_port_visible(tenant, gid, true))
      gids.push_back(gid);
  }
  if (has_tables && tracker.kinds.ports) {
    const QueryResult nodes = tenant.get_membership().fetch_nodes({});
    visit_table<NodeRecord>(deferred, nodes, [&](const NodeRecord& node) {
      const Guid guid = node.node.port_guid;
      if (tenant.is_visible({node.lid, guid})) gids.push_back(context_.port.make_gid(guid));
    });
  }
  if (has_tables && tracker.kinds.groups) {
    const QueryResult groups = deferred.fetch(SaQuery::make_table(0, McMemberRecord()), 1s);
    visit_table<McMemberRecord>(deferred, groups, [&](const McMemberRecord& group) {
      if (deferred.get_vf().pkeys.has_partition(group.pkey.partition())) gids.push_back(group.mgid);
    });
  }
  for (const Vf* sibling : context_.vfs.get_all()) {
    if (!tracker.kinds.ports || sibling->indexed_gids.empty()) continue;
    if (is_sibling_visible(tenant, sibling->get_gid().guid)) gids.push_back(sibling->get_gid());
  }
  std::ranges::sort(gids);
  return gids;
}

// An out-of-service port stays in `visible_gids` until the next refresh, so that its return needs
// no NodeRecord query.
void ReportFilter::finish_report(Vf& vf, Tracker& tracker, Reason failure) {
  Report report = std::move(tracker.reports.front());
  tracker.reports.pop_front();
  const Gid subject = report.get_notice().subject;
  const uint16_t trap = get_generic_trap(report.get_notice());
  const bool is_creation = is_tracked_creation(trap, tracker.kinds);
  if (is_creation || trap == kGroupDeletedTrap) std::erase(tracker.visible_gids, subject);
  if (is_creation && failure == Reason::none && vf.memory->can_allocate(sizeof subject))
    tracker.visible_gids.insert(std::ranges::lower_bound(tracker.visible_gids, subject), subject);
  deliver_report(vf, std::move(report), failure);
  tracker.activity = Activity::idle;
  tracker.timer.set(context_.now);
}

// Like every SA MAD, the Report arrived on the port's default P_Key. If the VF lacks that
// partition, the Report is delivered with the VF's first P_Key, or with index 0 if it has none.
void ReportFilter::deliver_report(Vf& vf, Report report, Reason failure) {
  if (!report.is_subscribed) return;
  Inbound in{report.route, report.mad};
  in.event = {.direction = Direction::in,
              .mad = &report.mad,
              .vf = &vf,
              .peer = report.route.peer,
              .wire = {{report.mad.header().tid, report.route.pkey}}};
  const std::vector<Pkey>& keys = vf.pkeys.get_preferred_keys();
  if (!vf.pkeys.has_partition(in.route.pkey.partition()) && !keys.empty())
    in.route.pkey = keys.front();
  in.route.peer.has_grh = 0;
  report.mad.view<SaHeader>().sm_key = 0;
  const AttachmentId listener = vf.find_listener(report.mad);
  if (vf.policy.suspended) failure = Reason::vf_not_active;
  if (failure == Reason::none && listener == AttachmentId::none) failure = Reason::no_listener;
  if (failure == Reason::none) {
    const GuestAddress address{
        in.route.peer,
        vf.pkeys.find_index(in.route.pkey.partition()).value_or(VirtualPkeyIndex(0))};
    in.event.guest = {report.mad.header().tid, vf.pkeys.at(address.pkey_index)};
    in.event.recipient = listener;
    failure = context_.delegate.send_to_guest(listener, address, report.mad);
  }
  in.event.verdict = drop_if(failure);
  context_.record_event(in.event);
}

}  // namespace madtun
