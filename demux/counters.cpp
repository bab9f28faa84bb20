#include "demux/counters.hpp"

#include <algorithm>
#include <numeric>

namespace madtun {

void Histogram::add(Duration duration) {
  size_t bucket = 0;
  while (bucket < kBounds.size() && duration > kBounds[bucket]) ++bucket;
  ++counts[bucket];
  total += duration;
}

uint64_t Histogram::get_count() const { return std::reduce(counts.begin(), counts.end()); }

void Counters::record_queue_delay(Time enqueue_time, Time now) {
  queue_delays.add(now - enqueue_time);
  throttled_time += now - std::max(enqueue_time, last_dequeue_time);
  last_dequeue_time = now;
}

void Counters::record_event(const Event& event) {
  const Verdict& verdict = event.verdict;
  const bool is_class_unchecked =
      verdict.reason == Reason::malformed || verdict.reason == Reason::class_not_allowed;
  uint8_t mgmt_class = event.mad->header().mgmt_class;
  if (mgmt_class == UMAD_CLASS_SUBN_ADM && event.response_time &&
      event.direction == Direction::in) {
    sa_response_times.add(*event.response_time);
  }
  if (is_smp_class(mgmt_class)) mgmt_class = UMAD_CLASS_SUBN_LID_ROUTED;
  if (is_class_unchecked && mgmt_class > UMAD_CLASS_SNMP) mgmt_class = 0;
  const bool is_internal = event.is_internal && event.vf == nullptr;

  for (Row& row : rows) {
    if (row.mgmt_class == mgmt_class && row.direction == event.direction &&
        row.action == verdict.action && row.reason == verdict.reason &&
        row.is_internal == is_internal) {
      ++row.count;
      return;
    }
  }
  rows.push_back({mgmt_class, event.direction, verdict.action, verdict.reason, is_internal, 1});
}

}  // namespace madtun
