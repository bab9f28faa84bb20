#pragma once

#include <string>
#include <vector>

#include "cli/command.hpp"

namespace madtun {

// Returns the VFs once all are active. Fails with their reasons after the option --timeout or, with
// `fail_fast`, as soon as one is inactive for a reason other than `registering`.
std::vector<VfDetails> wait_until_active(const Invocation& invocation,
                                         const std::vector<std::string>& names, bool fail_fast);

}  // namespace madtun
