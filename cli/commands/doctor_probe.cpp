// `madtun doctor --probe`. The service probes each port, and this adds the host's details.
#include <sys/utsname.h>

#include <fstream>
#include <thread>

#include "cli/commands/doctor.hpp"
#include "control/probe.hpp"
#include "os/printable.hpp"

namespace madtun {
namespace {

// The loop terminates, since every step of a probe has a timeout in the service.
ProbeReport await_report(const Invocation& invocation) {
  constexpr Duration kInterval = 50ms;
  invocation.send_request(ProbeStartRequest());
  for (;; std::this_thread::sleep_for(kInterval)) {
    ProbeReport report = invocation.send_request(ProbeReportRequest());
    if (!report.running) return report;
  }
}

std::string read_distribution_name(const std::filesystem::path& root) {
  constexpr std::string_view kKey = "PRETTY_NAME=";
  std::ifstream file(root / "etc/os-release");
  for (std::string line; std::getline(file, line);) {
    std::erase(line, '"');
    if (line.starts_with(kKey)) return line.substr(kKey.size());
  }
  return "";
}

std::string get_kernel_version() {
  utsname names{};
  uname(&names);
  return std::format("{} {} {}", +names.sysname, +names.release, +names.machine);
}

Json read_adapter_info(const std::filesystem::path& device) {
  std::error_code ignored;
  const auto driver = std::filesystem::read_symlink(device / "device/driver", ignored);
  return {{"adapter", field_to_json(to_optional_text(read_first_line(device / "hca_type")))},
          {"board", field_to_json(to_optional_text(read_first_line(device / "board_id")))},
          {"firmware", field_to_json(to_optional_text(read_first_line(device / "fw_ver")))},
          {"driver", field_to_json(to_optional_text(driver.filename().string()))}};
}

void print_properties(const Json& properties) {
  for (const auto& [name, value] : properties.items()) {
    std::println(
        "{:11} {}", name + ":",
        madtun::escape_control_characters(parse_message<OptionalText>(value).value_or("unknown")));
  }
}

}  // namespace

int run_probe(const Invocation& invocation) {
  const std::filesystem::path root = get_host_root(invocation);
  const ProbeReport report = await_report(invocation);
  Json reply = report;
  Json host = {{"madtun", MADTUN_VERSION},
               {"madtund", report.madtund},
               {"libibumad", field_to_json(report.libibumad)},
               {"system", field_to_json(to_optional_text(read_distribution_name(root)))},
               {"kernel", get_kernel_version()}};
  const bool is_text = !invocation.has_option("json");
  if (is_text) print_properties(host);

  CheckResults findings;
  for (size_t index = 0; index < report.ports.size(); ++index) {
    const ProbedPort& port = report.ports[index];
    const Json adapter = read_adapter_info(root / "sys/class/infiniband" / port.device);
    reply["ports"][index].update(adapter);
    findings.append_range(port.findings);
    if (!is_text) continue;
    std::println();
    print_properties(
        {{"port", std::format("{}/{}, {}", port.device, port.number, port.link_layer)}});
    print_properties(adapter);
  }

  if (is_text) {
    std::println();
    print_check_results(findings);
  } else {
    reply.erase("running");
    host.update(reply);
    host["problems"] = count_problems(findings);
    invocation.print_json_if_requested(host);
  }
  return count_problems(findings) == 0 ? 0 : 1;
}

}  // namespace madtun
