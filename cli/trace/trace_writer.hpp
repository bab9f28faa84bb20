// Writes trace records to standard output, to a capture, or to both.
#pragma once

#include "cli/capture/pcapng.hpp"
#include "cli/command.hpp"
#include "cli/trace/record_json.hpp"

namespace madtun {

class TraceWriter {
 public:
  explicit TraceWriter(const Invocation& invocation);

  // Output is buffered until flush(), or until there is much of it.
  void write_record(const TraceRecord& record);
  void write_loss(const TraceLoss& loss);
  // These two are for output in another form than a line for each record.
  void write_to_capture(const TraceRecord& record);
  void write_text(std::string_view text);
  // The capture is written first, so it has every record that was printed.
  void flush();

  // Whether standard output is not replaced by a capture.
  bool has_printed_output() const { return as_json_ || is_verbose_ || !capture_; }

 private:
  void append_text_record(const TraceRecord& record);
  void append_json_record(const TraceRecord& record);

  bool as_json_, is_verbose_;
  bool shows_host_;
  std::optional<PcapngWriter> capture_;
  std::string output_, metadata_;
  std::string last_date_;
  int64_t last_second_ = 0;
};

}  // namespace madtun
