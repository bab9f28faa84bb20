// The SA's cost of a request, in the unit of `rate`: one path query between two GIDs.
//
// The constants were measured with OpenSM on a fabric of 2,000 hosts: that query takes 50 us, one
// NodeRecord takes 5 times as long, and a table of all nodes or all paths over 100 times as long.
#pragma once

#include <algorithm>
#include <array>

#include "mad/sa_records.hpp"
#include "mad/time.hpp"

namespace madtun {

enum class RequestSize : uint8_t {
  single,  // An indexed lookup in the SA, or not an SA query.
  lookup,  // Selects a few records, for which the SA must search.
  table,   // May match records of the whole fabric.
};

inline RequestSize get_request_size(const Mad& request) {
  const MadHeader& header = request.header();
  if (!is_sa(header) || is_sa_write(header)) return RequestSize::single;
  const auto& path = request.view<SaMad<PathRecord>>();
  uint64_t key_mask = get_component_bit(0);  // By default, the first field of a record is its key.
  switch (header.attr_id) {
    case UMAD_ATTR_CLASS_PORT_INFO:
      return RequestSize::single;
    case PathRecord::kAttribute:
      if (has_multicast_destination(path) ||
          path.has_components(PathRecord::kSgid | PathRecord::kDgid))
        return RequestSize::single;
      // With only an SLID, a GetTable covers every alias of that port, while a Get returns one
      // path.
      if (!path.has_components(PathRecord::kSgid) &&
          !(path.has_components(PathRecord::kSlid) && header.method == UMAD_METHOD_GET))
        return RequestSize::table;
      key_mask = PathRecord::kDlid;
      break;
    case NodeRecord::kAttribute:
      key_mask |= NodeRecord::kNodeGuid | NodeRecord::kPortGuid;
      break;
    case GuidInfoRecord::kAttribute:  // OpenSM treats LID 0 as a wildcard.
      if (!request.view<SaMad<GuidInfoRecord>>().record.lid) return RequestSize::table;
      break;
    default:
      break;
  }
  return (request.view<SaHeader>().comp_mask & key_mask) != 0 ? RequestSize::lookup
                                                              : RequestSize::table;
}

// Estimates what a request costs the SA, from the fabric's size and from the SA's responses.
class SaCostModel {
 public:
  static constexpr Duration kUnitTime = 50us;
  // A table of paths costs 1 for each 16 GUIDs, and for each 11 if most of them are in another
  // partition. An estimate that is too high delays a prefetch, which is the cheaper error.
  static constexpr size_t kGuidsPerUnit = 10;
  static constexpr size_t kDefaultPortCount = 2048;

  void record_response(RequestSize size, const Mad& response, Duration response_time);
  void set_port_count(size_t port_count) { port_count_ = port_count; }

  // Returns the cost of `response`, in addition to the one unit that was charged for its request.
  uint64_t get_response_cost(RequestSize size, const Mad& response, Duration response_time) const;
  size_t get_port_count() const { return std::max(port_count_, node_count_); }
  // Returns the cost of the paths from one port to all, if no port has an alias.
  uint64_t get_table_cost() const { return get_port_count() / kGuidsPerUnit; }
  // Returns the number of end ports that share a partition with the local port.
  size_t get_node_count() const { return node_count_ != 0 ? node_count_ : port_count_; }
  // Returns the median response time of the last requests that were not for a table. On a busy SA,
  // that is the time spent in its queue.
  Duration get_median_latency() const;
  Duration get_last_latency() const { return latencies_.front(); }

 private:
  size_t port_count_ = kDefaultPortCount;
  size_t node_count_ = 0;      // The size of the last complete NodeRecord table; zero if none.
  size_t max_path_count_ = 0;  // The size of the largest table of paths from one GID.
  std::array<Duration, 7> latencies_{};  // The newest is first.
};

// Returns the cost of filtering and delivering `bytes` of a table that is already in the router.
constexpr uint64_t get_filtering_cost(size_t bytes) { return bytes / 4096; }

}  // namespace madtun
