#include "cli/top/activity.hpp"

#include <algorithm>
#include <utility>

namespace madtun {
namespace {

double get_increase(auto previous, auto current) {
  return current > previous ? static_cast<double>(current - previous) : 0;
}

std::optional<double> divide_if_positive(double dividend, double divisor) {
  return divisor > 0 ? std::optional(dividend / divisor) : std::nullopt;
}

VfActivity compute_activity(const VfUsage& previous, const VfUsage& current, double seconds) {
  const auto get_counter_increase = [&](auto counter) {
    return get_increase(previous.*counter, current.*counter);
  };
  const double hits = get_counter_increase(&VfUsage::cache_hits);
  VfActivity activity{
      .name = current.name,
      .port = current.port,
      .state = current.state,
      .reason = current.reason,
      .mads_per_second = get_counter_increase(&VfUsage::mads) / seconds,
      // A wait is counted when it ends and may start before `previous`, so the ratio can exceed 1.
      .throttled = std::min(get_counter_increase(&VfUsage::throttled_seconds) / seconds, 1.0),
      .sa_cost_per_second = get_counter_increase(&VfUsage::sa_cost) / seconds,
      .cache_hits = divide_if_positive(hits, hits + get_counter_increase(&VfUsage::cache_misses)),
      .sa_response_seconds = divide_if_positive(get_counter_increase(&VfUsage::sa_response_seconds),
                                                get_counter_increase(&VfUsage::sa_responses)),
      .quotas = current.quotas};
  for (const auto& [reason, count] : current.refusals) {
    const auto previous_sample =
        std::ranges::find(previous.refusals, reason, &RefusalCount::reason);
    const double rate =
        get_increase(previous_sample != previous.refusals.end() ? previous_sample->count : 0,
                     count) /
        seconds;
    if (rate == 0) continue;
    activity.refusals[reason] = rate;
    activity.refusals_per_second += rate;
    if (!activity.main_refusal || rate > activity.refusals.at(*activity.main_refusal))
      activity.main_refusal = reason;
  }
  return activity;
}

}  // namespace

ActivityMeter::ActivityMeter(const Usage& initial_usage)
    : start_time_(initial_usage.start_time), last_sample_time_(std::chrono::steady_clock::now()) {
  for (const VfUsage& vf : initial_usage.vfs) vf_samples_[vf.name] = {vf};
}

Activity ActivityMeter::add_sample(const Usage& usage) {
  const auto now = std::chrono::steady_clock::now();
  Activity activity{get_unix_time(), to_seconds(now - last_sample_time_), usage.ports};
  last_sample_time_ = now;
  auto previous = std::exchange(vf_samples_, {});
  // Counters reset when the service restarts, and when a VF is deleted and added again.
  if (usage.start_time != start_time_) previous.clear();
  start_time_ = usage.start_time;
  for (const VfUsage& vf : usage.vfs) {
    VfSample& previous_sample = previous[vf.name];
    if (vf.mads < previous_sample.usage.mads) previous_sample = {};
    VfActivity& row =
        activity.vfs.emplace_back(compute_activity(previous_sample.usage, vf, activity.seconds));
    row.history = std::move(previous_sample.history);
    row.history.push_back(row.sa_response_seconds);
    if (row.history.size() > kHistorySize) row.history.pop_front();
    vf_samples_[vf.name] = {vf, row.history};
  }
  return activity;
}

}  // namespace madtun
