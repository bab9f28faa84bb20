// The JSON of trace records. It builds no Json object, which would take most of a trace's time.
#pragma once

#include "control/trace_record.hpp"

namespace madtun {

// Records that are missing from a trace.
struct TraceLoss {
  int64_t time_us = 0;
  uint64_t lost = 0;
  std::optional<bool> forgotten;  // Set if the records were evicted from the history.
  MADTUN_FIELDS(time_us, lost, forgotten)
};

// Appends the record's keys and values, without the braces. An event has the fields of a MAD as
// null, so that scripts need no special case. A capture omits `mad` and every null field.
void append_record_fields(std::string& output, const TraceRecord& record, bool is_for_capture);

// Returns nullopt unless `text` is a record's JSON with every mandatory field except `mad`.
std::optional<TraceRecord> parse_record_json(std::string_view text);

}  // namespace madtun
