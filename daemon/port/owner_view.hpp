// The part of a VF's traffic that its owner may examine: what the guest sent or received.
#pragma once

#include <optional>

#include "control/trace_record.hpp"
#include "demux/counters.hpp"

namespace madtun {

bool is_visible_to_owner(const Counters::Row& row);

// Returns nullopt if the owner may not see `record`. An inbound MAD that was dropped has not been
// filtered, so only its class, method and attribute remain.
std::optional<TraceRecord> redact_for_owner(TraceRecord record);

}  // namespace madtun
