// Describes who receives a port's CM MADs, for `status`, `doctor`, `reach` and the log.
#pragma once

#include <string>
#include <string_view>

#include "policy/policy.hpp"
#include "sqp/wire.hpp"

namespace madtun {

struct CmStatus {
  std::string_view state;  // "off", "owned", "taken" or "shared".
  std::string detail;
  std::string suggested_fix{};  // Empty if VFs can connect to other hosts.
  bool is_fault = false;        // The configured or installed mechanism does not work.

  std::string to_string() const {
    return suggested_fix.empty() ? detail : detail + "; " + suggested_fix;
  }
};

CmStatus make_cm_status(CmOwnership ownership, Wire& wire);

}  // namespace madtun
