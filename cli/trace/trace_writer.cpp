#include "cli/trace/trace_writer.hpp"

#include "cli/capture/decode.hpp"
#include "cli/trace/record_text.hpp"
#include "cli/trace/sources.hpp"
#include "control/json.hpp"
#include "os/printable.hpp"

namespace madtun {

TraceWriter::TraceWriter(const Invocation& invocation)
    : as_json_(invocation.has_option("json")),
      is_verbose_(invocation.has_option("verbose")),
      shows_host_(!invocation.operands.empty()),
      last_date_(format_local_date(std::chrono::microseconds(get_unix_time_us()))) {
  if (invocation.has_option("write")) capture_.emplace(invocation.get_text("write"));
}

// A line has only the time of day, so a heading precedes the first one of any date but today's.
void TraceWriter::append_text_record(const TraceRecord& record) {
  const std::chrono::microseconds time = record.get_time_since_epoch();
  if (record.date && std::exchange(last_second_, time / 1s) != time / 1s) {
    const std::string date = format_local_date(time);
    if (std::exchange(last_date_, date) != date) output_ += date + ":\n";
  }
  if (shows_host_) output_ += escape_control_characters(record.host.value_or("-")) + " ";
  output_ += escape_control_characters(format_record(record)) + "\n";
  if (!is_verbose_ || record.event) return;
  const Fields fields = decode_payload(record.mad);
  size_t width = 13;
  for (const auto& field : fields) width = std::max(width, field.name.size());
  for (const auto& [name, value] : fields)
    output_ += std::format("    {:{}} {}\n", name, width, value);
}

void TraceWriter::append_json_record(const TraceRecord& record) {
  output_ += '{';
  append_record_fields(output_, record, /*is_for_capture=*/false);
  if (is_verbose_) {
    Json decoded = record.event ? Json() : Json::object();
    for (const auto& [name, value] : record.event ? Fields() : decode_payload(record.mad))
      decoded[name] = value;
    output_ += R"(,"decoded":)" + decoded.dump();
  }
  output_ += "}\n";
}

void TraceWriter::write_to_capture(const TraceRecord& record) {
  if (!capture_) return;
  metadata_ = '{';
  append_record_fields(metadata_, record, /*is_for_capture=*/true);
  metadata_ += '}';
  capture_->write_record(record, metadata_);
}

void TraceWriter::write_record(const TraceRecord& record) {
  constexpr size_t kMaxBufferSize = size_t{64} << 10;
  write_to_capture(record);
  if (has_printed_output()) as_json_ ? append_json_record(record) : append_text_record(record);
  if (output_.size() >= kMaxBufferSize) flush();
}

void TraceWriter::write_text(std::string_view text) {
  output_ += text;
  flush();
}

void TraceWriter::write_loss(const TraceLoss& loss) {
  flush();
  if (loss.lost == 0) return std::println(stderr, "madtun: older records have been evicted");
  std::println(stderr, "madtun: {} records lost; {}", loss.lost,
               loss.forgotten
                   ? "the service keeps only the latest records, and stats counts them all"
                   : "the trace is read too slowly");
  const std::chrono::microseconds time(loss.time_us);
  if (capture_) capture_->write_loss(time, loss.lost, Json(loss).dump());
  if (!as_json_) return;
  // The line has every key of a record, as null, so that scripts need no special case.
  Json json = TraceRecord();
  for (Json& value : json) value = nullptr;
  if (is_verbose_) json["decoded"] = nullptr;
  json["time"] = std::chrono::duration<double>(time).count();
  json["lost"] = loss.lost;
  output_ += to_json_line(json);
}

void TraceWriter::flush() {
  if (capture_) capture_->flush();
  if (output_.empty()) return;
  const bool is_written = std::fwrite(output_.data(), 1, output_.size(), stdout) == output_.size();
  output_.clear();
  if (!is_written) throw_errno("cannot write to standard output");
  flush_stdout();
}

}  // namespace madtun
