// Resource usage and limits of the service, its ports and its VFs. `madtun top` polls only this, so
// it has one short row per VF. `stats` includes it.
#pragma once

#include <chrono>
#include <vector>

#include "control/protocol.hpp"

namespace madtun {

inline double to_seconds(std::chrono::duration<double> time) { return time.count(); }
inline double get_unix_time() {
  return to_seconds(std::chrono::system_clock::now().time_since_epoch());
}

struct Quota {
  static constexpr const char* kMemory = "memory";  // In bytes. The others are counts.

  std::string name;
  uint64_t used = 0, limit = 0;
  MADTUN_FIELDS(name, used, limit)
};

struct RefusalCount {
  std::string reason;
  uint64_t count = 0;
  MADTUN_FIELDS(reason, count)
};

// Its counters start when the VF is added.
struct VfUsage {
  std::string name, port, state;
  OptionalText reason;  // Null if the VF is active.
  uint64_t mads = 0;
  std::vector<RefusalCount> refusals;  // MAD counts by drop reason.
  std::optional<uint32_t> rate;        // Null if it is unlimited.
  double throttled_seconds = 0;
  uint64_t sa_cost = 0;  // In the unit of `rate`.
  uint64_t sa_responses = 0;
  double sa_response_seconds = 0;
  uint64_t cache_hits = 0, cache_misses = 0;
  std::vector<Quota> quotas;
  MADTUN_FIELDS(name, port, state, reason, mads, refusals, rate, throttled_seconds, sa_cost,
                sa_responses, sa_response_seconds, cache_hits, cache_misses, quotas)
};

struct PortUsage {
  std::string name;
  std::optional<bool> sm_up;  // Null on RoCE.
  uint64_t memory_bytes = 0, max_memory_bytes = 0;
  MADTUN_FIELDS(name, sm_up, memory_bytes, max_memory_bytes)
};

struct ReloadResult {
  bool succeeded = false;
  double time = 0;  // In seconds since the Unix epoch, as is the start time.
  MADTUN_FIELDS(succeeded, time)
};

struct Usage {
  std::string version;
  double start_time = 0;
  std::optional<ReloadResult> last_reload;
  std::vector<std::string> write_errors;  // For each state file whose last write failed.
  std::vector<PortUsage> ports;
  Rows<VfUsage> vfs;
  MADTUN_FIELDS(version, start_time, last_reload, write_errors, ports, vfs)
};

struct UsageRequest {
  std::string vf;
  MADTUN_REQUEST("usage", Usage, vf)
  MADTUN_OPEN_TO_MONITORS
};

}  // namespace madtun
