// Trace records as text. A record may come from another host's capture, so the caller must escape
// the control characters of every result.
#pragma once

#include "control/trace_record.hpp"

namespace madtun {

// These two are in the local time zone.
std::string format_local_date(std::chrono::microseconds time);
std::string format_local_time(std::chrono::microseconds time);
// Such as "420 us", "1.3 ms" or "12.0 s".
std::string format_duration(int64_t microseconds);

// Such as "pid 7 (rping)". Empty if the record has no process.
std::string format_process(const TraceRecord& record);
std::string format_peer(const TraceRecord& record);
// For an event, such as "port ib: down".
std::string format_event(const TraceRecord& record);
// The line for a MAD or an event, with no newline.
std::string format_record(const TraceRecord& record);

}  // namespace madtun
