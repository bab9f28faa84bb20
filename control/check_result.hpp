// The result of one check of `madtun doctor`.
#pragma once

#include "control/protocol.hpp"

namespace madtun {

struct CheckResult {
  static constexpr const char *kOk = "ok", *kUnknown = "unknown", *kWarning = "warning",
                              *kProblem = "problem";

  std::string subject;  // Such as "port ib0" or "vf blue".
  std::string check, result, detail;
  OptionalText remedy;
  MADTUN_FIELDS(subject, check, result, detail, remedy)
};
using CheckResults = Rows<CheckResult>;

// Suggested fixes that both the service and the CLI print.
inline constexpr const char* kLinkDownFix =
    "check the cable, and that the switch's port is enabled";
inline constexpr const char* kNoSmFix =
    "start a subnet manager on the fabric (systemctl start opensm), or see its log";

}  // namespace madtun
