// The three sources of trace records: the service, the history file and captures.
#pragma once

#include "cli/command.hpp"
#include "cli/trace/record_json.hpp"

namespace madtun {

class RecordSink {
 public:
  virtual ~RecordSink() = default;

  // Called once the source is open, so that a failed command creates no output file.
  virtual void on_start() = 0;
  // `source_index` identifies the capture. Returns false if no more records are needed.
  virtual bool on_record(TraceRecord& record, size_t source_index) = 0;
  virtual void on_loss(const TraceLoss& loss) = 0;
  // Called before the source waits, and periodically while a live one is idle. Returns false if no
  // more records are needed.
  virtual bool on_idle() = 0;
};

// Reads the history file for a past trace, if this user may, and otherwise queries the service.
void read_service_records(const Invocation& invocation, const TraceRequest& request,
                          RecordSink& sink);
// The records of several captures are merged by time. The path "-" is standard input.
void read_capture_records(const std::vector<std::string>& paths, const TraceFilter& filter,
                          RecordSink& sink);

int64_t get_unix_time_us();

}  // namespace madtun
