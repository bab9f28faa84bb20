// Runs round trips with a given number in flight, and prints the results as JSON.
#pragma once

#include <algorithm>
#include <array>
#include <cstdio>
#include <vector>

#include "mad/time.hpp"

namespace madtun {

enum class Outcome : uint8_t { verified, timed_out, refused, wrong };

// `send(serial)` starts a round trip, and `receive()` completes one. Only verified responses count
// in the rate. Latency is measured only with one in flight, so that reading the clock does not slow
// a pipeline.
template <class Send, class Receive>
void measure_round_trips(size_t in_flight, uint64_t count, Send send, Receive receive) {
  std::array<uint64_t, 4> outcomes{};
  std::vector<Duration> latencies;
  latencies.reserve(in_flight == 1 ? count : 0);
  const Time start = Clock::now();
  Time last = start;
  for (uint64_t sent_count = 0, completed_count = 0; completed_count < count; ++completed_count) {
    while (sent_count < count && sent_count < completed_count + in_flight) send(sent_count++);
    ++outcomes[static_cast<size_t>(receive())];
    if (in_flight != 1) continue;
    const Time now = Clock::now();
    latencies.push_back(now - last);
    last = now;
  }
  const std::chrono::duration<double> elapsed = Clock::now() - start;
  std::ranges::sort(latencies);
  const std::chrono::duration<double, std::micro> median =
      latencies.empty() ? 0s : latencies[latencies.size() / 2];
  std::printf(
      R"({"rate": %.0f, "median_us": %.3f, "verified": %lu, "timed_out": %lu, "refused": %lu, "wrong": %lu})"
      "\n",
      static_cast<double>(outcomes[0]) / elapsed.count(), median.count(), outcomes[0], outcomes[1],
      outcomes[2], outcomes[3]);
}

}  // namespace madtun
