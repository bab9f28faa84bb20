// Computes a VF's tables, state and virtual port from its policy, its identity and the physical
// port. No previous result is used, so the derived state cannot become stale.
#pragma once

#include "demux/vf/vf.hpp"

namespace madtun {

// Returns whether `vf.inactive_reason` or `vf.view` has changed.
bool derive_state(Vf& vf, const Port& port, uint8_t port_number, const PortTables& tables);

}  // namespace madtun
