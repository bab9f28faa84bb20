// Per-VF rates between two samples of the service's counters.
#pragma once

#include <deque>
#include <unordered_map>

#include "control/usage.hpp"

namespace madtun {

// A null value means that the interval had no events to compute it from.
struct VfActivity {
  std::string name, port, state;
  OptionalText reason;
  double mads_per_second = 0;
  double refusals_per_second = 0;
  OptionalText main_refusal;
  std::map<std::string, double> refusals;  // Reason to refusals per second.
  double throttled = 0;                    // This and cache_hits range from 0 to 1.
  double sa_cost_per_second = 0;
  std::optional<double> cache_hits;
  std::optional<double> sa_response_seconds;  // The mean.
  std::vector<Quota> quotas;
  MADTUN_FIELDS(name, port, state, reason, mads_per_second, refusals_per_second, main_refusal,
                refusals, throttled, sa_cost_per_second, cache_hits, sa_response_seconds, quotas)

  // The recent values of sa_response_seconds, oldest first.
  std::deque<std::optional<double>> history;
};

struct Activity {
  double time = 0;     // Of the later sample, in seconds since the Unix epoch.
  double seconds = 0;  // The interval between the samples.
  std::vector<PortUsage> ports;
  std::vector<VfActivity> vfs;
  MADTUN_FIELDS(time, seconds, ports, vfs)
};

class ActivityMeter {
 public:
  static constexpr size_t kHistorySize = 12;

  explicit ActivityMeter(const Usage& initial_usage);

  // Returns the activity since the previous sample. Call it immediately, since it reads the clock.
  Activity add_sample(const Usage& usage);

 private:
  struct VfSample {
    VfUsage usage;
    std::deque<std::optional<double>> history;
  };

  std::unordered_map<std::string, VfSample> vf_samples_;
  double start_time_;
  std::chrono::steady_clock::time_point last_sample_time_;
};

}  // namespace madtun
