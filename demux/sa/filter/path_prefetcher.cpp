#include "demux/sa/filter/path_prefetcher.hpp"

#include <string_view>

namespace madtun {
namespace {

// The first fields of a SwitchInfoRecord.
struct SwitchInfoRecord {
  static constexpr uint16_t kAttribute = UMAD_SA_ATTR_SWITCH_INFO_REC;
  static constexpr uint64_t kLid = get_component_bit(0);

  Lid lid;
  Octets<2> reserved;
  Be16 linear_fdb_cap;
  Be16 random_fdb_cap;
  Be16 multicast_fdb_cap;
  Be16 linear_fdb_top;
};

size_t hash_table_query(const SaQuery& table) {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(&table), sizeof table});
}

// Returns a zero record if the request timed out or matched nothing.
template <class Record>
Record get_only_record(const std::optional<Mad>& response) {
  return response && SaRecords(*response).size() == 1 ? response->view<SaMad<Record>>().record
                                                      : Record();
}

}  // namespace

PathPrefetcher::Counter* PathPrefetcher::find_counter(const SaQuery& table) {
  const auto state = states_.find(table.owner);
  if (state == states_.end() || state->second.counters.empty()) return nullptr;
  std::vector<Counter>& counters = state->second.counters;
  const auto it = std::ranges::find(counters, hash_table_query(table), &Counter::table_hash);
  return it != counters.end() ? &*it : nullptr;
}

// A table serves only the queries of one `path_cache`, so a counter lasts as long.
PathPrefetcher::Counter& PathPrefetcher::get_counter(VfState& state, const SaQuery& table) {
  std::erase_if(state.counters, [&](const Counter& counter) {
    if (counter.retry_time != Time()) return counter.retry_time <= context_.now;
    return state.guest_time >= counter.start_time + context_.policy.path_cache;
  });
  if (Counter* const counter = find_counter(table)) return *counter;
  if (state.counters.size() >= kMaxCounters)
    state.counters.erase(std::ranges::min_element(state.counters, {}, &Counter::cost));
  return state.counters.emplace_back(hash_table_query(table), state.guest_time);
}

bool PathPrefetcher::add_miss(const SaQuery& table, uint64_t cost) {
  VfState& state = states_[table.owner];
  const Duration interval = context_.now - std::exchange(state.last_miss_time, context_.now);
  const Duration latency =
      std::max(cost_model_.get_last_latency(), cost_model_.get_median_latency());
  state.guest_time += std::max<Duration>(interval - 2 * latency, 0s);
  Counter& counter = get_counter(state, table);
  if (counter.retry_time > context_.now) return false;
  counter.cost += cost;
  return counter.cost >= kMinCost && update_port_count(table.owner) &&
         counter.cost >= cost_model_.get_table_cost() &&
         update_measurement(guid_measurement_, &PathPrefetcher::measure_guids_per_port,
                            table.owner) &&
         counter.cost >= get_table_cost();
}

bool PathPrefetcher::try_select(const SaQuery& table) {
  Counter* const counter = find_counter(table);
  if (counter == nullptr || counter->retry_time > context_.now) return false;
  // The length of the SA's queue if every request in it were such a table.
  const Duration max_delay =
      cost_model_.get_median_latency() * static_cast<int64_t>(get_table_cost());
  const double fraction = context_.delegate.generate_random() / 0x1p32;
  if (max_delay * fraction > kMaxAddedDelay) return false;
  counter->retry_time = context_.now + kRetryDelay;
  return true;
}

bool PathPrefetcher::is_selected(const SaQuery& table) {
  const Counter* const counter = find_counter(table);
  return counter != nullptr && counter->retry_time > context_.now;
}

void PathPrefetcher::on_table_used(const SaQuery& table) {
  if (const Counter* const counter = find_counter(table)) {
    std::vector<Counter>& counters = states_.at(table.owner).counters;
    counters.erase(counters.begin() + (counter - counters.data()));
  }
}

bool PathPrefetcher::update_measurement(Measurement& measurement,
                                        Task<> (PathPrefetcher::*measure)(VfId), VfId charged_vf) {
  if (measurement.expiry <= context_.now) {
    measurement.expiry = context_.now + kEstimateLifetime;
    (measurement.task = run_measurement((this->*measure)(charged_vf))).start();
  }
  return !measurement.task.is_running();
}

Task<> PathPrefetcher::run_measurement(Task<> task) {
  co_await task;
  queries_.resume_suspended_jobs();
}

bool PathPrefetcher::update_port_count(VfId charged_vf) {
  return update_measurement(port_measurement_, &PathPrefetcher::measure_port_count, charged_vf);
}

// The SA looks up both records directly. If it withholds either, the previous count remains.
Task<> PathPrefetcher::measure_port_count(VfId charged_vf) {
  const Mad link_query =
      make_sa_request(UMAD_METHOD_GET, LinkRecord::kFromLid, LinkRecord{context_.port.lid});
  const std::optional<Mad> link = co_await client_.send_request(link_query, charged_vf);
  const Lid switch_lid = get_only_record<LinkRecord>(link).to_lid;
  if (!switch_lid) co_return;
  const Mad switch_query =
      make_sa_request(UMAD_METHOD_GET, SwitchInfoRecord::kLid, SwitchInfoRecord{switch_lid});
  const std::optional<Mad> info = co_await client_.send_request(switch_query, charged_vf);
  const size_t max_lid = get_only_record<SwitchInfoRecord>(info).linear_fdb_top;
  if (const size_t port_count = max_lid >> context_.port.lmc)
    cost_model_.set_port_count(port_count);
}

// The SA returns a path to each GUID at a LID.
Task<> PathPrefetcher::measure_guids_per_port(VfId charged_vf) {
  const Port& port = context_.port;
  std::vector<size_t> guid_counts;
  while (guid_counts.size() < 3) {
    const size_t lid_count = cost_model_.get_port_count() << port.lmc;
    const Lid lid(static_cast<uint16_t>(1 + context_.delegate.generate_random() % lid_count));
    const Mad query = make_sa_request(
        UMAD_SA_METHOD_GET_TABLE, PathRecord::kSgid | PathRecord::kDlid | PathRecord::kPathCount,
        PathRecord{.sgid = port.make_gid(port.guid), .dlid = lid, .reversible_numpath = 1});
    const std::optional<Mad> paths = co_await client_.send_request(query, charged_vf);
    if (!paths) co_return;
    guid_counts.push_back(std::max<size_t>(SaRecords(*paths).size(), 1));
  }
  std::ranges::sort(guid_counts);
  guids_per_port_ = guid_counts[1];
}

}  // namespace madtun
