// `madtun doctor --probe`: starts the probe of each port, and formats its results.
#include <dlfcn.h>
#include <fmt/format.h>

#include <filesystem>

#include "daemon/api/doctor/checks.hpp"
#include "daemon/api/requests.hpp"
#include "demux/cm/steering_probe.hpp"
#include "demux/sa/diagnostics/adapter_probe.hpp"

namespace madtun {
namespace {

void describe_alias(const ProbeResult& result, const CheckReporter& reporter) {
  if (result.uses_vf_alias) {
    reporter.add("identity", CheckResult::kUnknown,
                 "no slot is free, so a VF's alias was tried instead");
  } else if (result.alias_error == InactiveReason::none) {
    reporter.add("identity", CheckResult::kOk, "the SA registered a new alias");
  } else if (result.alias_error == InactiveReason::registering) {
    reporter.add("identity", CheckResult::kProblem, "a new alias was not registered in time",
                 "see the logs of madtund and the SM");
  } else {
    const VfStateInfo& state_info = get_vf_state_info(result.alias_error);
    reporter.add("identity", CheckResult::kProblem, std::string(state_info.cause),
                 state_info.suggested_fix);
  }
}

void describe_grh(ProbeResult::Grh grh, const CheckReporter& reporter) {
  switch (grh) {
    case ProbeResult::Grh::not_tested:
      return;
    case ProbeResult::Grh::no_path:
      return reporter.add("grh", CheckResult::kProblem,
                          "the SA gave no path from the alias to the SM", "see the SM's log");
    case ProbeResult::Grh::timed_out:
      return reporter.add("grh", CheckResult::kProblem,
                          "a request to the SA from the alias, with a GRH, went unanswered",
                          kAdapterFix);
    case ProbeResult::Grh::response_without_grh:
      return reporter.add(
          "grh", CheckResult::kUnknown,
          "a MAD with a GRH left from the alias, but the SA did not address its answer to it");
    case ProbeResult::Grh::response_with_grh:
      reporter.add("grh", CheckResult::kOk,
                   "a MAD with a GRH left from the alias, and one reached it");
  }
}

void describe_probe(const Port& port, const ProbeResult& result, const CheckReporter& reporter) {
  if (!result.trust) {
    if (port.state == LinkState::down) {
      reporter.add("link", CheckResult::kProblem, "the link is down", kLinkDownFix);
    } else {
      reporter.add("sm", CheckResult::kProblem, "no SA answers", kNoSmFix);
    }
    return;
  }
  check_sa_trust(*result.trust, reporter);
  if (result.slot_count != 0)
    check_guid_capacity(result.free_slot_count, result.slot_count, reporter);
  describe_alias(result, reporter);
  if (result.alias_error == InactiveReason::none || result.uses_vf_alias)
    check_adapter(result.is_in_adapter, reporter);
  describe_grh(result.grh, reporter);
  if (!result.is_released) {
    reporter.add("cleanup", CheckResult::kWarning, "the SA has not released the new alias yet",
                 "leave madtund running, so that it retries the release");
  }
}

void describe_steering(const PortService& service, const CheckReporter& reporter) {
  const Router& router = service.get_router();
  switch (router.get_steering_probe_result()) {
    case SteeringProbeResult::running:
      return;
    case SteeringProbeResult::not_tested:
      if (!router.get_port().is_roce()) return;
      return reporter.add("link", CheckResult::kUnknown,
                          "RoCE has no SA and no alias GUIDs, and the module madtun_cm is not in "
                          "use, so nothing was tried");
    case SteeringProbeResult::no_route:
      return reporter.add("cm", CheckResult::kUnknown,
                          "steering was not tried, because the port cannot send to itself: that "
                          "needs an active link, a GID and a full P_Key");
    case SteeringProbeResult::timed_out:
      return reporter.add("cm", CheckResult::kProblem,
                          "a CM message from the port to itself did not reach madtund, so "
                          "madtun_cm does not steer on this kernel and adapter",
                          "report this output; until it is fixed, remove madtun-cm-dkms and set "
                          "own_cm");
    case SteeringProbeResult::passed:
      reporter.add("cm", CheckResult::kOk,
                   "madtun_cm steered a CM message from the adapter to madtund");
  }
}

ProbeReport make_probe_report(const Daemon& daemon) {
  ProbeReport report{.madtund = MADTUN_VERSION};
  for (const auto& service : daemon.get_ports()) {
    const Port& port = service->get_router().get_port();
    const ProbeResult& result = service->get_router().get_probe_result();
    report.running |= result.is_running || service->get_router().get_steering_probe_result() ==
                                               SteeringProbeResult::running;
    ProbedPort& probed = report.ports.emplace_back(
        ProbedPort{.device = service->get_port_name().device,
                   .number = service->get_port_name().number,
                   .link_layer = port.is_roce() ? "ethernet" : "infiniband",
                   .guid_slots = to_optional_id(result.slot_count),
                   .sa_hardened = result.trust.value_or(SaTrust()).is_hardened});
    const CheckReporter reporter{probed.findings, "port " + service->get_port_name().to_string()};
    if (!result.is_running && !port.is_roce()) describe_probe(port, result, reporter);
    describe_steering(*service, reporter);
  }
  return report;
}

// Returns the file name of the loaded libibumad, which contains rdma-core's version.
OptionalText get_libibumad_file_name() {
  Dl_info library{};
  if (dladdr(dlsym(RTLD_DEFAULT, "umad_open_port"), &library) == 0) return std::nullopt;
  std::error_code ignored;
  return to_optional_text(
      std::filesystem::canonical(library.dli_fname, ignored).filename().string());
}

}  // namespace

void handle_command(Daemon& daemon, const ProbeStartRequest& /*request*/,
                    const ControlConnectionPtr& client) {
  for (const auto& port : daemon.get_ports()) port->start_probe();
  client->send_final_line(make_result_line(nullptr));
}

ProbeReport handle_query(const SnapshotReader& reader, const ProbeReportRequest& /*request*/) {
  ProbeReport report = reader.read_snapshot(make_probe_report);
  report.libibumad = get_libibumad_file_name();
  return report;
}

}  // namespace madtun
