#include <unistd.h>

#include <thread>

#include "cli/command.hpp"
#include "cli/table.hpp"
#include "mad/lookup.hpp"

namespace madtun {
namespace {

using Counts = std::map<std::string, uint64_t>;  // The key is the row's JSON without its count.

std::string format_owner(const StatsLabels& row) {
  return row.vf.value_or(row.owner == "service" ? "(service)" : "(no VF)");
}

// The buckets give only a bound for a quantile.
std::string format_quantile(const ResponseTimes& times, double fraction) {
  double bound_ms = 0;
  for (const auto& [seconds, count] : times.buckets) {
    bound_ms = seconds * 1000;
    if (static_cast<double>(count) >= fraction * static_cast<double>(times.count)) {
      return std::format("<= {:g} ms", bound_ms);
    }
  }
  return std::format("> {:g} ms", bound_ms);
}

void print_times(const char* heading, const Rows<ResponseTimes>& rows) {
  if (rows.empty()) return;
  Table table({"PORT", "VF", heading, "MEAN", "MEDIAN", "99%"});
  for (const ResponseTimes& row : rows) {
    const double mean = row.total_seconds / static_cast<double>(row.count);
    table.add(row.port, format_owner(row), row.count, std::format("{:.3g} ms", mean * 1000),
              format_quantile(row, 0.5), format_quantile(row, 0.99));
  }
  std::println();
  table.print();
}

// If `previous_counts` is set, also prints the increments.
Counts print_stats(const Stats& stats, const std::optional<Counts>& previous_counts) {
  std::vector<std::string> headings{"PORT",    "VF",     "CLASS", "DIRECTION",
                                    "VERDICT", "REASON", "COUNT"};
  if (previous_counts) headings.emplace_back("NEW");
  Table table(headings);
  Counts counts;
  for (MadCount row : stats.counters) {
    const uint64_t count = std::exchange(row.count, 0);
    const std::string key = to_json_line(row);
    const uint64_t previous_count = previous_counts ? get_or_default(*previous_counts, key) : 0;
    counts[key] = count;
    // A VF that was deleted and added again counts from zero.
    table.add(row.port, format_owner(row), row.class_, row.direction, row.verdict, row.reason,
              count, count >= previous_count ? count - previous_count : count);
  }
  table.print();

  print_times("SA RESPONSES", stats.sa_response_times);
  print_times("WAITS FOR RATE OR WINDOW", stats.wait_times);
  return counts;
}

}  // namespace

int run_stats(const Invocation& invocation) {
  const StatsRequest request{invocation.get_text("vf")};
  if (!invocation.has_option("watch")) {
    if (invocation.has_option("count")) throw UsageError("--count requires --watch");
    return invocation.print_reply(request,
                                  [](const Stats& stats) { print_stats(stats, std::nullopt); });
  }
  constexpr const char* kClearScreen = "\033[H\033[2J";
  std::optional<Counts> previous_counts;
  for (uint64_t remaining_count = invocation.get_value("count", UINT64_MAX);;
       std::this_thread::sleep_for(1s)) {
    const Stats reply = invocation.send_request(request);
    if (invocation.has_option("json")) {
      std::print("{}", to_json_line(reply));
    } else {
      std::print("{}", isatty(STDOUT_FILENO) != 0 ? kClearScreen : previous_counts ? "\n" : "");
      previous_counts = print_stats(reply, previous_counts);
    }
    if (--remaining_count == 0 || std::fflush(stdout) != 0) return 0;
  }
}

}  // namespace madtun
