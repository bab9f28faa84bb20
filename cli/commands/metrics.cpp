#include <prometheus/text_serializer.h>

#include "cli/command.hpp"

namespace madtun {
namespace {

using prometheus::ClientMetric;
using prometheus::MetricFamily;
using prometheus::MetricType;
using Labels = std::vector<ClientMetric::Label>;

Labels make_labels(const PortStatus& port) { return {{"port", port.name}}; }
Labels make_labels(const PortUsage& port) { return {{"port", port.name}}; }
Labels make_labels(const VfStatus& vf) { return {{"port", vf.port.value_or("")}, {"vf", vf.name}}; }
Labels make_labels(const VfUsage& vf) { return {{"port", vf.port}, {"vf", vf.name}}; }
Labels make_labels(const StatsLabels& row) {
  return {{"port", row.port}, {"owner", row.owner}, {"vf", row.vf.value_or("")}};
}
Labels make_labels(const auto& row, const Labels& extra_labels) {
  Labels labels = make_labels(row);
  labels.insert(labels.end(), extra_labels.begin(), extra_labels.end());
  return labels;
}

// Prometheus treats an empty label as absent, so it is omitted.
ClientMetric& add_metric(MetricFamily& family, Labels labels) {
  std::erase_if(labels, [](const auto& label) { return label.value.empty(); });
  return family.metric.emplace_back(ClientMetric{.label = std::move(labels)});
}

// An empty optional adds no sample.
template <class Value>
void add_sample(MetricFamily& family, Labels labels, const Value& value) {
  if constexpr (Optional<Value>) {
    if (value) add_sample(family, std::move(labels), *value);
  } else {
    ClientMetric& metric = add_metric(family, std::move(labels));
    metric.counter.value = metric.gauge.value = static_cast<double>(value);
  }
}

class Metrics {
 public:
  // By Prometheus convention, the name of a counter ends in _total.
  MetricFamily& add_family(std::string_view name, const char* help) {
    const MetricType type = name.ends_with("_total") ? MetricType::Counter : MetricType::Gauge;
    return families_.emplace_back(MetricFamily{std::string(name), help, type});
  }
  // `value` is a member pointer, or a function of a row.
  void add_rows(const char* name, const auto& rows, auto value, const char* help) {
    MetricFamily& new_family = add_family(name, help);
    for (const auto& row : rows) add_sample(new_family, make_labels(row), std::invoke(value, row));
  }
  void add_histogram(const char* name, const Rows<ResponseTimes>& rows, const char* help) {
    MetricFamily& new_family = add_family(name, help);
    new_family.type = MetricType::Histogram;
    for (const ResponseTimes& row : rows) {
      ClientMetric::Histogram histogram{row.count, row.total_seconds};
      for (const auto& [seconds, count] : row.buckets) histogram.bucket.push_back({count, seconds});
      histogram.bucket.push_back({row.count, std::numeric_limits<double>::infinity()});
      add_metric(new_family, make_labels(row)).histogram = histogram;
    }
  }

  std::string serialize_families() {
    return prometheus::TextSerializer().Serialize(
        {std::move_iterator(families_.begin()), std::move_iterator(families_.end())});
  }

 private:
  std::deque<MetricFamily> families_;  // A deque keeps references valid on insertion.
};

void add_counters(Metrics& metrics, const Stats& stats) {
  MetricFamily& mads =
      metrics.add_family("madtun_mads_total", "MADs, by class, direction, verdict and reason.");
  for (const MadCount& row : stats.counters) {
    const Labels kind{{"class", row.class_},
                      {"direction", row.direction},
                      {"verdict", row.verdict},
                      {"reason", row.reason.value_or("")}};
    add_sample(mads, make_labels(row, kind), row.count);
  }
  metrics.add_histogram("madtun_sa_response_seconds", stats.sa_response_times,
                        "Time from sending an SA request to its response.");
  metrics.add_histogram("madtun_wait_seconds", stats.wait_times,
                        "Time for which a MAD was delayed by its VF's rate or window.");
}

void add_states(Metrics& metrics, const ServiceStatus& status) {
  const auto& [ports, vfs] = status;
  const auto is_active = [](const auto& row) { return row.state == "active"; };
  metrics.add_rows("madtun_port_active", ports, is_active, "Whether the port is active.");
  metrics.add_rows("madtun_port_guid_slots", ports, &PortStatus::guid_slots,
                   "The size of the port's GUID table.");
  metrics.add_rows("madtun_port_guid_slots_used", ports, &PortStatus::guid_slots_used,
                   "GUIDs in the port's table.");
  metrics.add_rows("madtun_port_transactions", ports, &PortStatus::transactions,
                   "Requests that await a response.");
  metrics.add_rows("madtun_vf_active", vfs, is_active, "Whether the VF is active.");
  metrics.add_rows("madtun_vf_attachments", vfs, &VfStatus::attachments,
                   "Guest processes attached to the VF.");
  metrics.add_rows("madtun_vf_connections", vfs, &VfStatus::connections,
                   "CM connections of the VF.");
  MetricFamily& inactive =
      metrics.add_family("madtun_vf_inactive", "1 for a VF that is not active, with the reason.");
  for (const VfStatus& vf : vfs) {
    if (vf.reason && vf.state != "active")
      add_sample(inactive, make_labels(vf, {{"state", vf.state}, {"reason", *vf.reason}}), 1);
  }
}

void add_service(Metrics& metrics, const Usage& usage) {
  add_sample(metrics.add_family("madtun_build_info", "1, with the version of the running service."),
             {{"version", usage.version}}, 1);
  add_sample(metrics.add_family("madtun_start_time_seconds", "When the service started."), {},
             usage.start_time);
  // Startup reads the file too, so it counts as a successful reload.
  const ReloadResult reload = usage.last_reload.value_or(ReloadResult{true, usage.start_time});
  add_sample(metrics.add_family("madtun_last_reload_successful",
                                "Whether the last reload, or else the start, succeeded."),
             {}, reload.succeeded);
  add_sample(metrics.add_family("madtun_last_reload_time_seconds",
                                "Time of the last reload, or else of the start."),
             {}, reload.time);
  add_sample(metrics.add_family("madtun_state_files_failing",
                                "Files in state_dir whose last write failed."),
             {}, usage.write_errors.size());
  metrics.add_rows("madtun_sm_up", usage.ports, &PortUsage::sm_up,
                   "Whether the subnet manager's SA responds to the port.");
  metrics.add_rows("madtun_port_memory_bytes", usage.ports, &PortUsage::memory_bytes,
                   "Memory that the service has allocated for the port's guests.");
  metrics.add_rows("madtun_port_memory_limit_bytes", usage.ports, &PortUsage::max_memory_bytes,
                   "The port's share of max_memory_mib.");
}

void add_vf_usage(Metrics& metrics, const Rows<VfUsage>& vfs) {
  metrics.add_rows("madtun_vf_rate_limit", vfs, &VfUsage::rate,
                   "The VF's rate, in MADs per second.");
  metrics.add_rows("madtun_vf_throttled_seconds_total", vfs, &VfUsage::throttled_seconds,
                   "Time in which the VF had MADs delayed by its rate or window.");
  metrics.add_rows("madtun_vf_sa_cost_total", vfs, &VfUsage::sa_cost,
                   "The SA's work for the VF. A path between two GIDs is 1.");
  metrics.add_rows("madtun_vf_cache_hits_total", vfs, &VfUsage::cache_hits,
                   "Queries that were served directly from the cache.");
  metrics.add_rows("madtun_vf_cache_misses_total", vfs, &VfUsage::cache_misses,
                   "Queries that missed the cache and waited for the SA.");
  MetricFamily& memory = metrics.add_family("madtun_vf_memory_bytes",
                                            "Memory that the service has allocated for the VF.");
  MetricFamily& memory_limit = metrics.add_family(
      "madtun_vf_memory_limit_bytes", "The VF's memory limit, given the other VFs' current usage.");
  MetricFamily& used = metrics.add_family("madtun_vf_quota_used", "The VF's usage of a quota.");
  MetricFamily& limit = metrics.add_family("madtun_vf_quota_limit", "The VF's limit for a quota.");
  for (const VfUsage& vf : vfs) {
    for (const Quota& quota : vf.quotas) {
      const bool is_memory = quota.name == Quota::kMemory;
      const Labels labels = make_labels(vf, {{"quota", is_memory ? "" : quota.name}});
      add_sample(is_memory ? memory : used, labels, quota.used);
      add_sample(is_memory ? memory_limit : limit, labels, quota.limit);
    }
  }
}

}  // namespace

int run_metrics(const Invocation& invocation) {
  const Stats stats = invocation.send_request(StatsRequest());
  if (invocation.print_json_if_requested(stats)) return 0;
  Metrics metrics;
  add_counters(metrics, stats);
  add_states(metrics, invocation.send_request(StatusRequest()));
  add_service(metrics, stats.usage.value());
  add_vf_usage(metrics, stats.usage->vfs);
  std::print("{}", metrics.serialize_families());
  return 0;
}

}  // namespace madtun
