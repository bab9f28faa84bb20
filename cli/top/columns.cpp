#include "cli/top/columns.hpp"

#include <algorithm>
#include <format>

namespace madtun {
namespace {

using Row = const VfActivity&;

std::string format_percentage(std::optional<double> fraction) {
  return fraction ? std::format("{:.0f}%", *fraction * 100) : "-";
}

std::string format_short_time(std::optional<double> seconds) {
  if (!seconds) return "-";
  if (*seconds < 0.9995e-3) return std::format("{:.0f}us", *seconds * 1e6);
  if (*seconds < 0.9995) return std::format("{:.3g}ms", *seconds * 1e3);
  return std::format("{:.3g}s", *seconds);
}

// A limit of zero disables the feature, and counts as unused.
double get_utilization(const Quota& quota) {
  return quota.limit != 0 ? static_cast<double>(quota.used) / static_cast<double>(quota.limit) : 0;
}

Quota get_most_used_quota(Row vf) {
  return vf.quotas.empty() ? Quota() : std::ranges::max(vf.quotas, {}, get_utilization);
}

double get_max_utilization(Row vf) { return get_utilization(get_most_used_quota(vf)); }

std::string format_quota(Row vf) {
  const double utilization = get_max_utilization(vf);
  return utilization >= 0.005 ? format_percentage(utilization) + " " + get_most_used_quota(vf).name
                              : "-";
}

// Inactive VFs sort first.
double get_state_sort_key(Row vf) { return vf.reason ? 1 : 0; }

// clang-format off
constexpr Column kTopColumns[] = {
    {"vf", "VF", 12, [](Row vf) { return vf.name; }},
    {"port", "PORT", 1, [](Row vf) { return vf.port; }},
    {"state", "STATE", 2, [](Row vf) { return vf.reason.value_or(vf.state); }, get_state_sort_key},
    {"mads", "MAD/s", 11, [](Row vf) { return format_short_number(vf.mads_per_second); },
     [](Row vf) { return vf.mads_per_second; }, true},
    {"refused", "REFUSED/s", 10, [](Row vf) { return format_short_number(vf.refusals_per_second); },
     [](Row vf) { return vf.refusals_per_second; }, true, "REF/s"},
    {"reason", "REASON", 7, [](Row vf) { return vf.main_refusal.value_or("-"); }},
    {"throttled", "THROTTLED", 9, [](Row vf) { return format_percentage(vf.throttled); },
     [](Row vf) { return vf.throttled; }, true, "THROT"},
    {"cost", "SA COST/s", 6, [](Row vf) { return format_short_number(vf.sa_cost_per_second); },
     [](Row vf) { return vf.sa_cost_per_second; }, true, "SA/s"},
    {"cache", "CACHE", 5, [](Row vf) { return format_percentage(vf.cache_hits); },
     [](Row vf) { return vf.cache_hits.value_or(-1); }, true},
    {"latency", "LATENCY", 8, [](Row vf) { return format_short_time(vf.sa_response_seconds); },
     [](Row vf) { return vf.sa_response_seconds.value_or(-1); }, true},
    {"quota", "QUOTA", 3, format_quota, get_max_utilization, false, "QUOTA",
     [](Row vf) { return format_percentage(get_max_utilization(vf)); }},
};
// clang-format on

}  // namespace

std::span<const Column> get_top_columns() { return kTopColumns; }

void sort_by_column(const Column& column, bool is_reversed, std::vector<VfActivity>& vfs) {
  // Each sort key is computed once, since there may be thousands of rows. Empty cells sort last.
  std::vector<std::tuple<double, std::string, double, std::string, size_t>> keys;
  for (const VfActivity& vf : vfs) {
    const bool is_by_text = column.get_sort_key == nullptr;
    const std::string text = is_by_text ? column.format_text(vf) : "";
    const double rank = is_by_text ? static_cast<double>(text == "-") : -column.get_sort_key(vf);
    keys.emplace_back(rank, text, -vf.mads_per_second, vf.name, keys.size());
  }
  std::ranges::sort(keys);
  if (is_reversed) std::ranges::reverse(keys);
  std::vector<VfActivity> sorted;
  for (const auto& key : keys) sorted.push_back(std::move(vfs[std::get<size_t>(key)]));
  vfs = std::move(sorted);
}

std::string format_short_number(double value) {
  if (value > 0 && value < 9.95) return std::format("{:.1f}", value);
  if (value < 9999.5) return std::format("{:.0f}", value);
  if (value < 999'500) return std::format("{:.3g}k", value / 1e3);
  return std::format("{:.3g}M", value / 1e6);
}

std::string format_short_bytes(uint64_t bytes) {
  const double kib = static_cast<double>(bytes) / 1024;
  return kib < 1024 ? std::format("{:.0f} KiB", kib) : std::format("{:.1f} MiB", kib / 1024);
}

}  // namespace madtun
