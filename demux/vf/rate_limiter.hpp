// A token bucket in virtual-scheduling form (GCRA): its state is the time at which it is full
// again.
#pragma once

#include <algorithm>

#include "mad/time.hpp"

namespace madtun {

class RateLimiter {
 public:
  // The maximum delay after any charge(), since a cost that is known only afterwards is unbounded.
  static constexpr Duration kMaxDelay = 1s;

  // `burst` is the bucket's capacity, as a duration.
  explicit constexpr RateLimiter(Duration burst) : burst_(burst) {}

  Time get_next_allowed_time() const { return full_time_ - burst_; }
  bool is_allowed(Time now) const { return get_next_allowed_time() <= now; }
  void charge(Duration cost, Time now) {
    full_time_ = std::min(std::max(full_time_, now) + cost, now + burst_ + kMaxDelay);
  }
  void reset() { full_time_ = {}; }

 private:
  Duration burst_;
  Time full_time_;
};

}  // namespace madtun
