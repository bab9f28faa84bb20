#include "guest/rdmacm/neighbor_resolver.hpp"

#include <deque>
#include <mutex>
#include <system_error>
#include <utility>

#include "os/thread.hpp"

namespace madtun::rdmacm {

struct NeighborResolver::SharedState {
  struct Lookup {
    std::shared_ptr<const PhysicalAdapter> adapter;
    NeighborQuery query;
  };

  const std::function<void()> on_result;
  std::mutex mutex;  // Guards the fields below.
  std::deque<Lookup> queue;
  std::vector<Result> results;
  size_t thread_count = 0;
};

NeighborResolver::NeighborResolver(std::function<void()> on_result)
    : state_(std::make_shared<SharedState>(std::move(on_result))) {}

void NeighborResolver::run_lookups(SharedState& state) {
  std::unique_lock lock(state.mutex);
  while (!state.queue.empty()) {
    auto [adapter, query] = std::move(state.queue.front());
    state.queue.pop_front();
    lock.unlock();
    const int error = adapter->resolve_neighbor(query);
    adapter.reset();  // After a removal, this closes the device.
    lock.lock();
    state.results.push_back({query, error});
    state.on_result();
  }
  --state.thread_count;
}

bool NeighborResolver::resolve(std::shared_ptr<const PhysicalAdapter> adapter,
                               const NeighborQuery& query) {
  if (resolved_.contains(query) && Clock::now() < cache_expiry_) return true;
  const std::scoped_lock lock(state_->mutex);
  if (state_->thread_count < kMaxThreadCount) {
    try {
      start_thread("madtun-neighbor", [state = state_] { run_lookups(*state); }).detach();
      ++state_->thread_count;
    } catch (const std::system_error&) {
      // The process is at its limit of threads. rdma_connect() also detects an absent neighbour.
      if (state_->thread_count == 0) return true;
    }
  }
  state_->queue.push_back({std::move(adapter), query});
  return false;
}

std::vector<NeighborResolver::Result> NeighborResolver::pop_results() {
  const std::scoped_lock lock(state_->mutex);
  for (const auto& [query, error] : state_->results) {
    if (const Time now = Clock::now(); now >= cache_expiry_) {
      resolved_.clear();
      cache_expiry_ = now + kCacheLifetime;
    }
    if (error == 0) resolved_.insert(query);
  }
  return std::exchange(state_->results, {});
}

void NeighborResolver::on_device_removed() {
  resolved_.clear();
  const std::scoped_lock lock(state_->mutex);
  state_->queue.clear();
}

}  // namespace madtun::rdmacm
