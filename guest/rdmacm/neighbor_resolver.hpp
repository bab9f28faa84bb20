// Runs PhysicalAdapter::resolve_neighbor(), which blocks, on threads that exist only while there
// are lookups. Its own methods are not thread-safe.
#pragma once

#include <functional>
#include <memory>
#include <set>
#include <vector>

#include "guest/rdmacm/adapter.hpp"
#include "mad/time.hpp"

namespace madtun::rdmacm {

class NeighborResolver {
 public:
  // A lookup of an absent neighbour occupies a thread for a second.
  static constexpr size_t kMaxThreadCount = 64;
  static constexpr Duration kCacheLifetime = 1s;

  struct Result {
    NeighborQuery query;
    int error;  // Zero or an errno.
  };

  // A lookup's thread calls `on_result` when pop_results() has something to return.
  explicit NeighborResolver(std::function<void()> on_result);

  // Returns true if the neighbour was resolved recently. Otherwise a result follows.
  bool resolve(std::shared_ptr<const PhysicalAdapter> adapter, const NeighborQuery& query);
  std::vector<Result> pop_results();
  // Discards the cache, and the lookups that have not started.
  void on_device_removed();

 private:
  struct SharedState;

  static void run_lookups(SharedState& state);

  std::shared_ptr<SharedState> state_;
  std::set<NeighborQuery> resolved_;
  Time cache_expiry_;
};

}  // namespace madtun::rdmacm
