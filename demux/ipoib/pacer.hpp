#pragma once

#include <algorithm>

#include "mad/time.hpp"

namespace madtun {

// Assigns send times that are `interval` apart, after a burst of `burst_size` with no delay.
class Pacer {
 public:
  constexpr Pacer(Duration interval, int burst_size)
      : interval_(interval), burst_(interval * burst_size) {}

  // Returns `now`, or a later time.
  Time reserve_send_time(Time now) {
    next_time_ = std::max(next_time_ + interval_, now - burst_ + interval_);
    return std::max(next_time_, now);
  }

 private:
  Duration interval_, burst_;
  Time next_time_ = Time::min();
};

}  // namespace madtun
