// Lookups that ids wait for. Ids with the same key share one lookup and have separate timeouts.
//
// A value is cached for up to kCacheLifetime, so that a burst of connections needs no round trip
// to the service. That is short, because nothing invalidates a value when a peer moves.
#pragma once

#include <cerrno>
#include <expected>
#include <map>
#include <ranges>
#include <set>

#include "async/timer_queue.hpp"

namespace madtun::rdmacm {

template <class Key, class Value>
class SharedLookups {
 public:
  static constexpr Duration kCacheLifetime = 250ms;

  using Result = std::expected<Value, int>;  // The error is an errno.
  using Callback = std::move_only_function<void(const Result&)>;

  // `on_abandoned` is called when the last waiter of a lookup is cancelled or times out.
  SharedLookups(TimerQueue& timers, std::move_only_function<void(const Key&)> on_abandoned)
      : timers_(timers), on_abandoned_(std::move(on_abandoned)) {}

  // Replaces the previous wait of the id `handle`. `callback` runs once, possibly before this
  // returns, and must not call this object. Returns true if the caller must start the lookup.
  bool wait(uint32_t handle, const Key& key, Time now, Duration timeout, Callback callback) {
    const auto cached = now < cache_expiry_ ? cache_.find(key) : cache_.end();
    const auto previous = waiters_.find(handle);
    if (previous != waiters_.end() && (cached != cache_.end() || previous->second.key != key))
      cancel(handle);
    if (cached != cache_.end()) {
      callback(cached->second);
      return false;
    }
    Waiter& waiter = waiters_.try_emplace(handle, *this, handle, key).first->second;
    waiter.callback = std::move(callback);
    waiter.set(now + timeout);
    const auto [lookup, is_new] = handles_by_key_.try_emplace(key);
    lookup->second.insert(handle);
    return is_new;
  }

  // Does nothing if the id is not waiting.
  void cancel(uint32_t handle) {
    const auto waiter = waiters_.find(handle);
    if (waiter == waiters_.end()) return;
    const auto lookup = handles_by_key_.find(waiter->second.key);
    waiters_.erase(waiter);
    lookup->second.erase(handle);
    if (lookup->second.empty()) on_abandoned_(handles_by_key_.extract(lookup).key());
  }

  // Does nothing if no id waits for `key`.
  void complete(const Key& key, const Result& result, Time now) {
    const auto lookup = handles_by_key_.extract(key);
    if (!lookup) return;
    if (now >= cache_expiry_) {
      cache_.clear();
      cache_expiry_ = now + kCacheLifetime;
    }
    if (result) cache_[key] = *result;
    for (const uint32_t handle : lookup.mapped())
      waiters_.extract(handle).mapped().callback(result);
  }

  // Abandons every lookup.
  void fail_all(int error) {
    while (!waiters_.empty()) waiters_.begin()->second.fail(error);
  }

  void clear_cache() { cache_.clear(); }
  bool is_pending(const Key& key) const { return handles_by_key_.contains(key); }
  auto get_pending_keys() const { return std::views::keys(handles_by_key_); }
  size_t count_entries() const { return waiters_.size() + handles_by_key_.size(); }

 private:
  struct Waiter final : Timer {
    Waiter(SharedLookups& parent, uint32_t id_handle, const Key& lookup_key)
        : Timer(parent.timers_), lookups(parent), handle(id_handle), key(lookup_key) {}
    void on_expired() override { fail(ETIMEDOUT); }
    // Destroys this object.
    void fail(int error) {
      Callback saved_callback = std::move(callback);
      lookups.cancel(handle);
      saved_callback(std::unexpected(error));
    }

    SharedLookups& lookups;
    uint32_t handle;
    Key key;
    Callback callback;
  };

  TimerQueue& timers_;
  std::move_only_function<void(const Key&)> on_abandoned_;
  std::map<uint32_t, Waiter> waiters_;  // By the id's handle.
  std::map<Key, std::set<uint32_t>> handles_by_key_;
  std::map<Key, Value> cache_;
  Time cache_expiry_;
};

}  // namespace madtun::rdmacm
