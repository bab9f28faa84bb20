#pragma once

#include "control/check_result.hpp"

namespace madtun {

// Reports each file in state_dir whose last write failed, or else that none did.
void check_state_writes(CheckResults& results);

}  // namespace madtun
