// The requests for counters and resource usage.
#include "daemon/api/requests.hpp"
#include "daemon/port/owner_view.hpp"
#include "daemon/state/write_errors.hpp"
#include "demux/cm/connection_table.hpp"
#include "demux/sa/records/registrations.hpp"
#include "mad/names.hpp"

namespace madtun {
namespace {

const double kProcessStartTime = get_unix_time();

std::vector<Quota> get_quotas(const PortService& service, const Vf& vf) {
  const Router& router = service.get_router();
  size_t group_count = service.get_tunnels().count_groups(vf.id), service_count = 0;
  if (const SaRegistrations::Records* records = router.get_registrations().find_records(vf.id)) {
    for (const auto& [key, registration] : *records)
      ++(registration.get_attribute() == McMemberRecord::kAttribute ? group_count : service_count);
  }
  return {{Quota::kMemory, vf.memory->get_used_bytes(), vf.memory->get_limit()},
          {"attachments", service.get_tunnels().count_attachments(vf.id), Tunnels::kMaxAttachments},
          {"connections", router.get_connections().count_vf_connections(vf.id),
           vf.policy.max_connections},
          {"groups", group_count, vf.policy.max_groups},
          {"services", service_count, vf.policy.max_services},
          {"subscriptions", router.count_subscriptions(vf.id), vf.policy.max_subscriptions}};
}

VfUsage get_vf_usage(const PortService& service, const Vf& vf, const VfScope& scope) {
  const Counters& counters = vf.counters;
  const VfStateInfo& state_info = get_vf_state_info(vf.inactive_reason);
  VfUsage usage{.name = vf.policy.name,
                .port = service.get_config().name,
                .state = std::string(state_info.state),
                .reason = to_optional_text(state_info.reason),
                .rate = to_optional_id(vf.policy.rate),
                .throttled_seconds = to_seconds(counters.throttled_time),
                .sa_cost = counters.sa_cost,
                .sa_responses = counters.sa_response_times.get_count(),
                .sa_response_seconds = to_seconds(counters.sa_response_times.total),
                .cache_hits = counters.cache_hits,
                .cache_misses = counters.cache_misses,
                .quotas = get_quotas(service, vf)};
  // A VF's share of memory depends on the other VFs.
  if (scope.is_restricted())
    std::erase_if(usage.quotas, [](const Quota& quota) { return quota.name == Quota::kMemory; });
  std::map<std::string_view, uint64_t> refusals;
  for (const Counters::Row& row : counters.rows) {
    if (scope.is_restricted() && !is_visible_to_owner(row)) continue;
    usage.mads += row.count;
    if (row.reason != Reason::none) refusals[get_reason_info(row.reason).name] += row.count;
  }
  for (const auto& [reason, count] : refusals)
    usage.refusals.push_back({std::string(reason), count});
  return usage;
}

PortUsage get_port_usage(const PortService& service) {
  const Router& router = service.get_router();
  PortUsage usage{.name = service.get_config().name,
                  .memory_bytes = router.get_memory_budget().used_bytes,
                  .max_memory_bytes = router.get_memory_budget().limit};
  if (!router.get_port().is_roce()) usage.sm_up = router.is_sa_responding();
  return usage;
}

}  // namespace

Usage handle_query(const SnapshotReader& reader, const UsageRequest& request) {
  Usage usage{.version = MADTUN_VERSION, .start_time = kProcessStartTime};
  const VfScope& scope = reader.get_scope();
  if (!scope.is_restricted()) {
    usage.last_reload = reader.read_snapshot(
        [](const Daemon& daemon) { return daemon.get_change_queue().get_last_reload(); });
    usage.write_errors = list_write_errors();
  }
  const auto add_port = [&](const PortService& port) {
    if (!scope.is_restricted()) usage.ports.push_back(get_port_usage(port));
  };
  const auto add_vf = [&](const PortService& port, const Vf& vf) {
    usage.vfs.push_back(get_vf_usage(port, vf, scope));
  };
  reader.visit_vfs({.before_vfs = add_port, .on_vf = add_vf}, request.vf);
  return usage;
}

static void add_response_times(Rows<ResponseTimes>& rows, const StatsLabels& labels,
                               const Histogram& histogram) {
  if (histogram.get_count() == 0) return;
  ResponseTimes& times = rows.emplace_back(ResponseTimes{labels});
  for (size_t bucket = 0; bucket < Histogram::kBounds.size(); ++bucket) {
    times.count += histogram.counts[bucket];
    times.buckets.push_back({to_seconds(Histogram::kBounds[bucket]), times.count});
  }
  times.count = histogram.get_count();
  times.total_seconds = to_seconds(histogram.total);
}

// If `vf` is null, adds the counters of the MADs that belong to no VF.
static void add_stats(Stats& stats, const PortService& port, const Vf* vf, const VfScope& scope) {
  const Counters& counters =
      vf != nullptr ? vf->counters : port.get_router().get_unowned_counters();
  const auto make_labels = [&](bool is_internal) -> StatsLabels {
    if (vf != nullptr) return {port.get_config().name, "vf", vf->policy.name};
    return {port.get_config().name, is_internal ? "service" : "none"};
  };
  for (const Counters::Row& row : counters.rows) {
    if (scope.is_restricted() && !is_visible_to_owner(row)) continue;
    stats.counters.push_back({make_labels(row.is_internal),
                              row.mgmt_class != 0 ? get_class_name(row.mgmt_class) : "other",
                              std::string(get_name(row.direction)),
                              std::string(get_name(row.action)),
                              to_optional_text(get_reason_info(row.reason).name), row.count});
  }
  add_response_times(stats.sa_response_times, make_labels(true), counters.sa_response_times);
  add_response_times(stats.wait_times, make_labels(true), counters.queue_delays);
}

Stats handle_query(const SnapshotReader& reader, const StatsRequest& request) {
  Stats stats;
  const VfScope& scope = reader.get_scope();
  const auto add_vf = [&](const PortService& port, const Vf& vf) {
    add_stats(stats, port, &vf, scope);
  };
  const auto add_unowned = [&](const PortService& port) {
    if (request.vf.empty() && !scope.is_restricted()) add_stats(stats, port, nullptr, scope);
  };
  reader.visit_vfs({.on_vf = add_vf, .after_vfs = add_unowned}, request.vf);
  stats.usage = handle_query(reader, UsageRequest{request.vf});
  return stats;
}

}  // namespace madtun
