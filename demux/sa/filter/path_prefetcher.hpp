// Decides when one table replaces a VF's single queries.
//
// The number of queries that will follow is unknown. So the table is requested once the queries
// that it would have served have cost the SA as much as the table will, which bounds the total at
// twice the better choice. A table's cost is proportional to the fabric's GUIDs. They are estimated
// as the highest LID that the local switch forwards, times the median GUID count of three LIDs.
//
// In a large job, all hosts reach that point together, and their tables would fill the SA's queue
// for longer than any guest's timeout. The latency of a single query shows how many others are
// queued. Each further miss requests the table with a probability such that, if all those hosts do
// likewise, the tables add kMaxAddedDelay to the queue. On an idle SA the probability is 1.
//
// Bounds: kMaxCounters candidate tables for each VF.
#pragma once

#include "demux/sa/filter/deferred_query.hpp"

namespace madtun {

class PathPrefetcher {
 public:
  static constexpr uint64_t kMinCost = 16;  // Below this, not even the fabric's size is queried.
  static constexpr size_t kMaxCounters = 256;
  static constexpr Duration kRetryDelay = 30s, kEstimateLifetime = 10min, kMaxAddedDelay = 250ms;

  PathPrefetcher(const Context& context, SaClient& client, DeferredQueries& queries,
                 SaCostModel& cost_model)
      : context_(context), client_(client), queries_(queries), cost_model_(cost_model) {}

  // Counts a request of `cost` that `table` would have served. Returns whether the table is due.
  bool add_miss(const SaQuery& table, uint64_t cost);
  // For a table that is due: returns whether to request it now. If so, it is not due again for
  // kRetryDelay, or until on_table_used().
  bool try_select(const SaQuery& table);
  bool is_selected(const SaQuery& table);
  void on_table_used(const SaQuery& table);
  // When this becomes false, DeferredQueries resumes its suspended jobs.
  bool is_measuring() const {
    return port_measurement_.task.is_running() || guid_measurement_.task.is_running();
  }
  // Starts to measure the port count, if it is outdated. Returns whether it is current.
  bool update_port_count(VfId charged_vf);
  void remove_vf(VfId vf) { states_.erase(vf); }

 private:
  struct Counter {
    size_t table_hash;    // A collision changes only when the same VF gets a table.
    Duration start_time;  // In VfState::guest_time.
    Time retry_time{};    // In the future while the table is selected.
    uint64_t cost = 0;
  };
  // A measurement that is repeated when it is needed, at most once in kEstimateLifetime.
  struct Measurement {
    Task<> task;
    Time expiry;
  };
  struct VfState {
    std::vector<Counter> counters;
    // A clock that stops while the guest waits for the SA, as it would not with the table.
    Duration guest_time{};
    Time last_miss_time;
  };

  Counter* find_counter(const SaQuery& table);
  Counter& get_counter(VfState& state, const SaQuery& table);
  uint64_t get_table_cost() const { return cost_model_.get_table_cost() * guids_per_port_; }
  bool update_measurement(Measurement& measurement, Task<> (PathPrefetcher::*measure)(VfId),
                          VfId charged_vf);
  Task<> run_measurement(Task<> task);
  Task<> measure_port_count(VfId charged_vf);
  Task<> measure_guids_per_port(VfId charged_vf);

  const Context& context_;
  SaClient& client_;
  DeferredQueries& queries_;
  SaCostModel& cost_model_;
  uint64_t guids_per_port_ = 1;
  Measurement port_measurement_, guid_measurement_;
  std::unordered_map<VfId, VfState> states_;
};

}  // namespace madtun
