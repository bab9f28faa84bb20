// The checks of a VF's SR-IOV function, in the host's kernel and at the SA.
#include "daemon/api/doctor/checks.hpp"
#include "demux/vf/function.hpp"
#include "mad/text.hpp"

namespace madtun {
namespace {

// Returns whether the function's settings match the VF's configuration.
bool check_on_host(const Port& port, const Vf& vf, const CheckReporter& reporter) {
  const FunctionVerdict verdict = check_function_on_host(vf, port);
  const FunctionState& function = vf.function;
  if (verdict.reason == InactiveReason::registering) {
    reporter.add("function", CheckResult::kUnknown, vf.policy.pci + " has not been read yet");
  } else if (verdict.reason != InactiveReason::none) {
    reporter.add("function", CheckResult::kProblem, verdict.cause, verdict.remedy);
  } else {
    reporter.add("function", CheckResult::kOk,
                 function.address + " is set up, as vf " + std::to_string(function.index) + " of " +
                     function.interface + ", and has " +
                     (function.driver.empty() ? "no driver" : "the driver " + function.driver));
  }
  return verdict.reason == InactiveReason::none;
}

void check_at_sa(const Port& port, const Vf& vf, const CheckReporter& reporter) {
  const FunctionVerdict verdict = check_function_in_sa(vf, port);
  if (verdict.reason == InactiveReason::registering) {
    return reporter.add("function_sm", CheckResult::kUnknown,
                        "the SA has not responded to the query for its GUID");
  }
  if (verdict.reason == InactiveReason::function_guid_unknown) {
    return reporter.add("function_sm", CheckResult::kProblem, verdict.cause, verdict.remedy);
  }
  reporter.add("function_sm", CheckResult::kOk,
               "the SM knows the function's GUID " + to_string(vf.policy.guid));
  for (const Pkey pkey : vf.function_sa_status->missing_pkeys) {
    reporter.add("function_partition", CheckResult::kProblem,
                 "the SM has not given the function P_Key " + to_string(pkey),
                 format_partition_fix(vf.policy.guid, pkey));
  }
}

}  // namespace

void check_function(const PortIdentity& adapter, const Port& port, const Vf& vf,
                    const CheckReporter& reporter) {
  const bool has_adapter = port != Port();
  if (!vf.policy.has_function() || !has_adapter || !check_on_host(port, vf, reporter)) return;
  const std::string& physical = vf.function.physical_function;
  if (!adapter.pci_address.empty() && adapter.pci_address != physical) {
    reporter.add("function_port", CheckResult::kWarning,
                 "the function belongs to " + physical + ", but the VF's port to " +
                     adapter.pci_address + ", which may be on another fabric",
                 "assign the VF to a [port] whose device is " + physical);
  }
  if (port.is_active() && !port.is_roce()) check_at_sa(port, vf, reporter);
}

}  // namespace madtun
