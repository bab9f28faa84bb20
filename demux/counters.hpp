// Totals of verdicts, queueing delays and SA costs, for one VF or for the traffic with no VF.
#pragma once

#include <array>
#include <vector>

#include "demux/verdict.hpp"

namespace madtun {

struct Histogram {
  static constexpr auto kBounds = std::to_array<Duration>(
      {100us, 250us, 500us, 1ms, 2500us, 5ms, 10ms, 25ms, 50ms, 100ms, 250ms, 500ms, 1s});

  void add(Duration duration);
  uint64_t get_count() const;

  std::array<uint64_t, kBounds.size() + 1> counts{};  // One per upper bound, plus overflow.
  Duration total{};
};

struct Counters {
  struct Row {
    uint8_t mgmt_class;
    Direction direction;
    Action action;
    Reason reason;
    bool is_internal;  // The service's traffic. False for a VF's, and for inbound MADs that match
                       // no VF.
    uint64_t count;
  };

  void record_event(const Event& event);
  // Records that a MAD, queued at `enqueue_time` by the VF's rate or window, was dequeued `now`.
  void record_queue_delay(Time enqueue_time, Time now);

  // Only the combinations that have occurred. Refused MADs of classes above UMAD_CLASS_SNMP are
  // counted as class 0, so that a guest cannot create an arbitrary number of rows.
  std::vector<Row> rows;
  Histogram sa_response_times;  // Excludes the queueing delay.
  uint64_t sa_cost = 0;         // In the unit of flow/cost.hpp.
  uint64_t cache_hits = 0;
  uint64_t cache_misses = 0;
  Histogram queue_delays;
  Duration throttled_time{};  // Total time during which at least one MAD was queued.
  Time last_dequeue_time;
};

}  // namespace madtun
