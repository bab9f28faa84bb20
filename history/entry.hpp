// Converts the entries of the history to the structures that commands print.
#pragma once

#include "control/messages.hpp"
#include "history/format.hpp"

namespace madtun {

// Returns an empty string for zero, and "unknown" for the code of a later release's reason.
std::string_view get_reason_name(uint16_t code);

// `mad` must outlive the result, and is overwritten with the entry's MAD.
TraceFilter::Subject make_filter_subject(const HistoryEntry& entry, Mad& mad);
// For a MAD, a state change or the end of a connection. `host` and `date` are not set.
TraceRecord make_trace_record(const HistoryEntry& entry);

// A ConnectionEnd also describes an open connection, with an empty `cause`.
ConnectionStatus make_connection_status(const HistoryEntry& entry);
ClosedConnection make_closed_connection(const HistoryEntry& entry);

// Returns the meaning of the reason in a REJ, or of the status in a SIDR_REP.
std::string describe_reject_code(uint16_t code, bool is_sidr);

HistoryEntry make_loss_entry(RecordKind kind, uint64_t lost_count);

}  // namespace madtun
