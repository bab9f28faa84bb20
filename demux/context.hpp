// The state of the port that every component of the router reads. Only the router modifies it.
#pragma once

#include "async/backoff.hpp"
#include "async/timer_queue.hpp"
#include "demux/router_delegate.hpp"
#include "demux/sa_trust.hpp"
#include "demux/vf/vf_table.hpp"

namespace madtun {

struct Context {
  RouterDelegate& delegate;
  Counters& unowned_counters;  // For the verdicts that belong to no VF.
  TimerQueue& timers;
  Time now{};
  Port port{};
  PortPolicy policy{};
  PortTables tables{};
  VfTable vfs{};
  SaTrust sa_trust{};

  bool has_sa() const { return port.is_active() && !port.is_roce(); }
  // Whether Router::on_sm_changed() follows an SM restart. The events come from the verbs device.
  bool has_sm_events() const { return port.device_index.has_value(); }
  // Every timer that causes a request to the SA uses this, or an ExponentialBackoff.
  Time get_jittered_time(Duration delay) const {
    return now + apply_jitter(delay, delegate.generate_random());
  }
  // The SM_Key for the service's own requests. Zero if none is configured, or the SA rejected it.
  uint64_t get_sa_key() const { return sa_trust.has_key() ? policy.sm_key : 0; }
  // Returns a random seed, e.g. for the hash of a table whose keys a guest controls.
  uint64_t generate_secret() const {
    const uint64_t high = delegate.generate_random();
    return high << 32 | delegate.generate_random();
  }
  // Every verdict passes through here, so the counters and the trace cannot disagree.
  void record_event(const Event& event) const {
    if (event.verdict.action == Action::defer) return;
    if (event.is_queued && event.verdict.action == Action::forward) return record_queued(event);
    (event.vf != nullptr ? event.vf->counters : unowned_counters).record_event(event);
    delegate.record_event(event);
  }
  // The MAD is traced now, and is counted when it is sent or dropped.
  [[gnu::cold]] void record_queued(Event event) const {
    event.verdict.action = Action::queue;
    event.wire.reset();
    delegate.record_event(event);
  }
};

}  // namespace madtun
