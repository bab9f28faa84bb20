#pragma once

#include <algorithm>
#include <chrono>

namespace madtun {

// Decides whether to busy-poll before sleeping. Polling saves a wake-up if the peer runs on another
// core, and delays the peer otherwise. So each unsuccessful poll doubles the number of subsequent
// waits that skip polling.
class Spinner {
 public:
  static constexpr std::chrono::microseconds kDefaultTime{50};

  bool should_poll() {
    if (waits_to_skip_ == 0) return true;
    --waits_to_skip_;
    return false;
  }
  void record_success() { skip_interval_ = 0; }
  void record_failure() {
    waits_to_skip_ = (skip_interval_ = std::clamp(2 * skip_interval_, 1U, 256U)) - 1;
  }

  static void pause_cpu() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

 private:
  unsigned waits_to_skip_ = 0;
  unsigned skip_interval_ = 0;
};

}  // namespace madtun
