// Determines how a flow has ended, and why.
#pragma once

#include "cli/trace/flow.hpp"

namespace madtun {

// The participants of a flow, from left to right. Without a far end, the third is the whole peer.
enum class Lane : uint8_t { guest, service, peer, far_guest };

// The part of the path that a step covers. The two are equal if its MAD did not move.
struct StepPath {
  Lane source, destination;
};
StepPath get_step_path(const Flow::Step& step);

struct FlowOutcome {
  bool has_failed = false;
  std::string summary;
  std::vector<std::string> notes;  // Probable causes and fixes.
  // Of a failed flow: the last step that made progress, and the participant at which it stopped.
  size_t stop_index = 0;
  Lane stop_lane{};
};

FlowOutcome determine_outcome(const Flow& flow, const FlowAssembler& context);

}  // namespace madtun
