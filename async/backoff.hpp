#pragma once

#include <algorithm>
#include <cstdint>

#include "mad/time.hpp"

namespace madtun {

// Shortens `delay` by up to a quarter, so that hosts whose timers started together drift apart.
// `random` is uniform, from the caller's seeded generator; 0 gives no jitter.
constexpr Duration apply_jitter(Duration delay, uint32_t random) {
  return delay - delay / 1024 * (random % 256);
}

// The delays between the attempts of an operation: `initial`, then doubling up to `maximum`.
class ExponentialBackoff {
 public:
  constexpr ExponentialBackoff(Duration initial, Duration maximum)
      : initial_(initial), maximum_(maximum) {}

  // Returns the next delay, after apply_jitter().
  Duration next_delay(uint32_t random) {
    delay_ = std::clamp(2 * delay_, initial_, maximum_);
    return apply_jitter(delay_, random);
  }
  // Returns the last delay without its jitter, or zero if there was none since the last reset().
  Duration get_last_delay() const { return delay_; }
  void reset() { delay_ = {}; }

 private:
  Duration initial_, maximum_, delay_{};
};

}  // namespace madtun
