#include "cli/commands/doctor.hpp"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <set>

namespace madtun {
namespace {

using Path = std::filesystem::path;

std::set<Path> list_directory(const Path& directory) {
  std::error_code ignored;
  return {std::filesystem::directory_iterator(directory, ignored), {}};
}

CheckResult check_device(const Path& root, const Path& device, const Path& port,
                         const std::string& subject) {
  for (const Path& entry : list_directory(root / "sys/class/infiniband_mad")) {
    if (!entry.filename().string().starts_with("umad") ||
        read_first_line(entry / "ibdev") != device.filename() ||
        read_first_line(entry / "port") != port.filename()) {
      continue;
    }
    const std::string node = root / "dev/infiniband" / entry.filename();
    if (access(node.c_str(), R_OK | W_OK) == 0) {
      return {subject, "device", CheckResult::kOk, "this user may open " + node};
    }
    if (errno == ENOENT) {
      return {subject, "device", CheckResult::kProblem, node + " is missing",
              "run udevadm trigger; in a container, pass /dev/infiniband in"};
    }
    return {subject, "device", CheckResult::kProblem, "this user may not open " + node,
            "run this as root; madtund's user needs to read and write it too"};
  }
  return {subject, "device", CheckResult::kProblem, "the port has no umad device",
          "modprobe ib_umad"};
}

void check_link(CheckResults& results, const Path& port, const std::string& subject) {
  const std::string state = read_first_line(port / "state");  // Such as "4: ACTIVE".
  if (state.ends_with("DOWN")) {
    return results.push_back(
        {subject, "link", CheckResult::kProblem, "the link is down", kLinkDownFix});
  }
  if (state.empty()) {
    return results.push_back(
        {subject, "link", CheckResult::kUnknown, "the link state cannot be read"});
  }
  results.push_back({subject, "link", CheckResult::kOk, "the link is up"});
  if (read_first_line(port / "link_layer") == "Ethernet") return;
  results.push_back(
      state.ends_with("ACTIVE")
          ? CheckResult{subject, "sm", CheckResult::kOk, "an SM has brought the port up"}
          : CheckResult{subject, "sm", CheckResult::kProblem, "no SM has brought the port up",
                        kNoSmFix});
}

// The checks that need no service. `root` contains the host's sys and dev.
CheckResults check_host(const std::string& root) {
  CheckResults results;
  for (const Path& device : list_directory(Path(root) / "sys/class/infiniband")) {
    for (const Path& port : list_directory(device / "ports")) {
      const std::string subject =
          "port " + device.filename().string() + "/" + port.filename().string();
      results.push_back(check_device(root, device, port, subject));
      check_link(results, port, subject);
    }
  }
  if (results.empty()) {
    results.push_back({"host", "device", CheckResult::kProblem, "no RDMA device was found",
                       "load the adapter's driver (such as mlx5_ib) and ib_umad"});
  }
  if (!list_directory(Path(root) / "sys/module/ib_cm").empty() &&
      list_directory(Path(root) / "sys/module/madtun_cm").empty()) {
    results.push_back({"host", "cm", CheckResult::kWarning,
                       "the kernel's ib_cm holds CM, and the module madtun_cm is not loaded",
                       "if VFs must connect to other hosts, install madtun-cm-dkms"});
  }
  return results;
}

}  // namespace

Path get_host_root(const Invocation& invocation) {
  return invocation.has_option("root") ? invocation.get_text("root") : "/";
}

std::string read_first_line(const Path& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

size_t count_problems(const CheckResults& results) {
  return std::ranges::count(results, CheckResult::kProblem, &CheckResult::result);
}

void print_check_results(const CheckResults& results) {
  for (const CheckResult& check_result : results) {
    std::println("{:8} {}: {}", check_result.result, check_result.subject, check_result.detail);
    if (check_result.remedy) std::println("{:8} remedy: {}", "", *check_result.remedy);
  }
  const size_t problem_count = count_problems(results);
  std::println("{} problem{}", problem_count, problem_count == 1 ? "" : "s");
}

// A running service performs the checks, since they depend on its ports and its permissions. The
// CLI checks the host itself only if the service is unreachable.
int run_doctor(const Invocation& invocation) {
  if (invocation.has_option("probe")) return run_probe(invocation);
  CheckResults results;
  std::optional<Failure> service_error;
  try {
    results = invocation.send_request(DoctorRequest());
    results.append_range(check_domains(invocation));
  } catch (const std::runtime_error& error) {
    service_error = Failure::from_exception(error);
    results = check_host(get_host_root(invocation));
    results.push_back(
        {"host", "service", CheckResult::kProblem, "the VFs cannot be checked", error.what()});
  }
  const size_t problem_count = count_problems(results);
  const Json result{{"problems", problem_count}, {"findings", results}};
  if (!invocation.has_option("json")) print_check_results(results);
  if (service_error) invocation.fail_with_result(result, *service_error);
  invocation.print_json_if_requested(result);
  return problem_count == 0 ? 0 : 1;
}

}  // namespace madtun
