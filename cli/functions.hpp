// Applies the VFs' settings to their SR-IOV functions.
#pragma once

#include <expected>
#include <optional>
#include <string>
#include <vector>

#include "cli/command.hpp"

namespace madtun {

// The steps executed for one function.
struct FunctionResult {
  std::string address;
  OptionalText vf;  // Null if the function was cleared, because it is not assigned to a VF.
  std::vector<std::string> steps;
  OptionalText note, fault;
  MADTUN_FIELDS(address, vf, steps, note, fault)
};

struct FunctionResults {
  std::vector<FunctionResult> functions;
  MADTUN_FIELDS(functions)

  void print() const;
  // The error has one line for each function that failed.
  std::expected<void, std::string> get_status() const;
};

// Applies each VF's settings to its function, and clears the functions that an earlier run
// configured and no VF has now. If `address_filter` is set, other functions are not configured and
// their errors are ignored. Requires root unless `is_dry_run`.
FunctionResults apply_functions(const Invocation& invocation,
                                const std::optional<std::vector<std::string>>& address_filter,
                                bool is_dry_run = false);

}  // namespace madtun
