// Declarations shared by the files of `madtun trace`.
#pragma once

#include "cli/command.hpp"

namespace madtun {

TraceFilter make_trace_filter(const Invocation& invocation);

}  // namespace madtun
