// simulate_fleet SCENARIO [KEY=NUMBER...]: runs one scenario on a Fleet, and prints its results as
// JSON. Request counts are for each service.
//
//   idle     for `seconds`
//   stall    of the SA for `seconds`, and the `window` seconds from its start
//   restart  of the SM, which is down for `seconds`, until all records are restored
//   launch   of a job with `peers` peers, directly and then through the services
//
// The other keys are hosts, services, vfs, groups, events, limited, cost_factor and seed.
#include <print>
#include <string>

#include "tests/fleet/fleet.hpp"

namespace madtun::fleet {
namespace {

using Numbers = std::map<std::string, double>;

double to_seconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }
Duration to_duration(double seconds) { return Milliseconds(static_cast<int64_t>(seconds * 1000)); }

struct Cost {
  double request_count, cpu_seconds;
};

Cost measure_cost(Fleet& fleet, const std::function<void()>& run) {
  const uint64_t initial_count = fleet.get_request_count();
  const Duration initial_time = fleet.get_sa_cpu_time();
  run();
  return {static_cast<double>(fleet.get_request_count() - initial_count),
          to_seconds(fleet.get_sa_cpu_time() - initial_time)};
}

Cost measure_period(Fleet& fleet, Duration period) {
  return measure_cost(fleet, [&] { fleet.run_for(period); });
}

// The load is idle again from the first 5 s in which the SA is at most 1.2 times as busy as before,
// if no later period of the following two minutes exceeds that.
Numbers simulate_stall(Fleet& fleet, const Numbers& options) {
  constexpr Duration kPeriod = 5s, kIdlePeriod = 1min;
  const double idle_utilization =
      measure_period(fleet, kIdlePeriod).cpu_seconds / to_seconds(kIdlePeriod);
  const Duration stall = to_duration(options.at("seconds"));
  fleet.stall_sa(stall);
  Numbers results{{"requests", measure_period(fleet, stall).request_count},
                  {"recovery_seconds", 0}};
  for (Duration elapsed = kPeriod; elapsed <= 2min; elapsed += kPeriod) {
    const Cost cost = measure_period(fleet, kPeriod);
    if (to_seconds(stall + elapsed) <= options.at("window"))
      results["requests"] += cost.request_count;
    if (cost.cpu_seconds / to_seconds(kPeriod) > 1.2 * idle_utilization)
      results["recovery_seconds"] = to_seconds(elapsed);
  }
  results["idle_utilization"] = idle_utilization;
  results["deactivations"] = static_cast<double>(fleet.get_deactivation_count());
  return results;
}

Numbers simulate_restart(Fleet& fleet, const Numbers& options) {
  const Duration downtime = to_duration(options.at("seconds"));
  fleet.restart_sm(downtime);
  fleet.run_for(downtime);
  Duration recovery_time{};
  const Cost cost = measure_cost(fleet, [&] {
    recovery_time = fleet.run_until([&] { return fleet.is_converged(); }, 1h).value();
  });
  return {{"requests", cost.request_count}, {"recovery_seconds", to_seconds(recovery_time)}};
}

Numbers simulate_launch(Fleet& fleet, const Numbers& options) {
  Numbers results;
  for (const std::string prefix : {"direct_", ""}) {
    const Cost cost = measure_cost(fleet, [&] {
      results[prefix + "seconds"] =
          to_seconds(fleet.launch_job(static_cast<size_t>(options.at("peers")), !prefix.empty()));
    });
    results[prefix + "cpu_seconds"] = cost.cpu_seconds;
    results["requests"] = cost.request_count;
    fleet.run_for(1min);
  }
  return results;
}

Numbers simulate(const std::string& scenario, const Numbers& options) {
  const auto get_count = [&](const char* key) { return static_cast<size_t>(options.at(key)); };
  const size_t service_count = get_count(options.contains("services") ? "services" : "hosts");
  Fleet fleet({get_count("hosts"), service_count, get_count("vfs"), get_count("groups"),
               get_count("events") != 0, Pkey(get_count("limited") != 0 ? 0x7fff : 0xffff),
               options.at("cost_factor"), static_cast<uint32_t>(get_count("seed"))});
  fleet.run_for(1min);
  Numbers results;
  if (scenario == "idle") {
    const Cost cost = measure_period(fleet, to_duration(options.at("seconds")));
    results = {{"requests", cost.request_count}, {"cpu_seconds", cost.cpu_seconds}};
  } else if (scenario == "stall") {
    results = simulate_stall(fleet, options);
  } else if (scenario == "restart") {
    results = simulate_restart(fleet, options);
  } else if (scenario == "launch") {
    results = simulate_launch(fleet, options);
  } else {
    throw std::runtime_error("unknown scenario \"" + scenario + "\"");
  }
  results.at("requests") /= static_cast<double>(service_count);
  return results;
}

}  // namespace
}  // namespace madtun::fleet

int main(int argc, char** argv) try {
  if (argc < 2) throw std::runtime_error("usage: simulate_fleet SCENARIO [KEY=NUMBER...]");
  madtun::fleet::Numbers options{{"hosts", 100}, {"vfs", 7},         {"groups", 4}, {"events", 0},
                                 {"limited", 0}, {"cost_factor", 1}, {"seed", 1},   {"seconds", 4},
                                 {"window", 0},  {"peers", 100}};
  for (const std::string argument : std::span(argv, argc).subspan(2)) {
    const size_t equals = argument.find('=');
    options[argument.substr(0, equals)] = std::stod(argument.substr(equals + 1));
  }
  std::println("{}", madtun::fleet::simulate(argv[1], options));  // A map's format is JSON.
  return 0;
} catch (const std::exception& error) {
  std::println(stderr, "simulate_fleet: {}", error.what());
  return 1;
}
