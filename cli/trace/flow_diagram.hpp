// Draws a flow as a sequence diagram, in ASCII.
#pragma once

#include "cli/trace/flow_outcome.hpp"

namespace madtun {

inline constexpr size_t kMinDiagramWidth = 40;

// No line is longer than `width`, which is at least kMinDiagramWidth.
std::string draw_flow(const Flow& flow, const FlowOutcome& outcome, size_t width);

}  // namespace madtun
