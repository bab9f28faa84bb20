#include "demux/flow/cost.hpp"

namespace madtun {

void SaCostModel::record_response(RequestSize size, const Mad& response, Duration response_time) {
  if (size != RequestSize::table) {
    std::shift_right(latencies_.begin(), latencies_.end(), 1);
    latencies_.front() = response_time;
    return;
  }
  const uint16_t attribute = response.header().attr_id;
  const uint64_t comp_mask = response.view<SaHeader>().comp_mask;
  const size_t record_count = SaRecords(response).size();
  if (attribute == NodeRecord::kAttribute && comp_mask == 0) node_count_ = record_count;
  if (attribute == PathRecord::kAttribute && (comp_mask & PathRecord::kSgid) != 0)
    max_path_count_ = std::max(max_path_count_, record_count);
}

Duration SaCostModel::get_median_latency() const {
  auto sorted = latencies_;
  std::ranges::sort(sorted);
  return sorted[sorted.size() / 2];
}

// A table can be expensive to compute and yet be empty, so the scan of the fabric is charged too.
// `response_time` is an upper bound on it, but includes the time behind other hosts' requests. It
// is the only bound for a path query without a GID, which can scan the fabric many times.
uint64_t SaCostModel::get_response_cost(RequestSize size, const Mad& response,
                                        Duration response_time) const {
  const uint64_t size_cost = response.size() / 1024;
  if (size != RequestSize::table) return size_cost;
  const auto time_cost = static_cast<uint64_t>(response_time / kUnitTime);
  const bool is_single_scan =
      response.header().attr_id != PathRecord::kAttribute ||
      (response.view<SaHeader>().comp_mask & (PathRecord::kSgid | PathRecord::kDgid)) != 0;
  const uint64_t scan_cost = std::max<uint64_t>(get_table_cost(), max_path_count_ / kGuidsPerUnit);
  return std::max(size_cost, is_single_scan ? std::min(time_cost, scan_cost) : time_cost);
}

}  // namespace madtun
