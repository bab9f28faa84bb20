// A cache of SA responses, each with its own lifetime.
//
// Bounds: a response is charged to the memory budget of the VF that it was fetched for. It is
// cached only if that VF could still double its memory use, so no entry is ever evicted.
#pragma once

#include <functional>
#include <map>

#include "demux/component.hpp"
#include "demux/sa/client/query.hpp"

namespace madtun {

class SaQueryCache : public Component {
 public:
  explicit SaQueryCache(const Context& context);

  // Returns null unless it has a response that was received less than `max_age` ago.
  const SharedResult* find(const SaQuery& query, Duration max_age) const {
    const auto it = entries_.find(query);
    if (it == entries_.end()) return nullptr;
    const SaResult& result = *it->second.result;
    const bool is_valid =
        context_.now < result.receive_time + max_age && !is_invalidated(query, result.request_time);
    return is_valid ? &it->second.result : nullptr;
  }
  // Whether `query` is for a path that was invalidated at or after `request_time`.
  bool is_invalidated(const SaQuery& query, Time request_time) const {
    return !invalidations_.empty() && request_time <= get_invalidation_time(query);
  }
  // Call if `destination` may have moved to another port, for which the SM sends no trap. It takes
  // constant time: the tenants' paths to it stay in the cache, but are no longer returned.
  void invalidate_paths(Partition partition, Guid destination);
  void insert(const SaQuery& query, SharedResult result, Duration lifetime, const Vf& charged_vf);
  void erase(const SaQuery& query) { entries_.erase(query); }
  void erase_if(const std::function<bool(const SaQuery&)>& is_outdated);
  // DeferredQueries erases every entry at the same change.
  void on_port_changed(PortChange /*change*/) override { invalidations_.clear(); }
  SaQueryHash get_hasher() const { return {&secrets_}; }

 private:
  // Erases itself from the cache when its timer expires.
  struct Entry final : Timer {
    explicit Entry(SaQueryCache& owner) : Timer(owner.context_.timers), cache(owner) {}
    void on_expired() override { cache.entries_.extract(*query); }

    SaQueryCache& cache;
    const SaQuery* query = nullptr;  // The entry's key in `entries_`.
    SharedResult result;
  };

  // When a partition has kMaxInvalidations, they are replaced by one for all of its destinations.
  struct Invalidations {
    Time all_destinations = Time::min();
    std::map<Guid, Time> by_destination;
  };
  static constexpr size_t kMaxInvalidations = 1024;

  Time get_invalidation_time(const SaQuery& query) const;

  std::map<Partition, Invalidations> invalidations_;
  SaQueryHash::Words secrets_{};
  BySaQuery<Entry> entries_{0, get_hasher()};
};

}  // namespace madtun
