#include "cli/commands/trace.hpp"

#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>

#include "cli/trace/flow_diagram.hpp"
#include "cli/trace/sources.hpp"
#include "cli/trace/trace_writer.hpp"
#include "control/json.hpp"

namespace madtun {
namespace {

std::vector<std::string> list_capture_paths(const Invocation& invocation) {
  if (!invocation.has_option("read")) {
    if (invocation.operands.empty()) return {};
    throw UsageError("unexpected \"" + invocation.operands.front() + "\"; only --read takes files");
  }
  std::vector<std::string> paths{invocation.get_text("read")};
  paths.append_range(invocation.operands);
  return paths;
}

void check_option_conflicts(const Invocation& invocation,
                            const std::vector<std::string>& captures) {
  if (invocation.has_option("last") && !captures.empty())
    throw UsageError("--last reads the history, so it conflicts with --read");
  if (invocation.has_option("payload") &&
      (invocation.has_option("last") || invocation.has_option("since") || !captures.empty())) {
    throw UsageError("--payload requires a live trace, since the history has no private data");
  }
  if (invocation.has_option("flow") && invocation.has_option("verbose"))
    throw UsageError("--flow conflicts with --verbose");
  if (invocation.get_text("write") == "-" &&
      (invocation.has_option("json") || invocation.has_option("verbose"))) {
    throw UsageError("--write - uses standard output, so it conflicts with --json and --verbose");
  }
  for (const std::string& path : captures) {
    std::error_code ignored;
    if (std::filesystem::equivalent(path, invocation.get_text("write"), ignored))
      throw UsageError("--read and --write name the same file");
  }
}

size_t get_output_width() {
  constexpr size_t kDefaultWidth = 100, kMaxWidth = 1000;
  winsize size{};
  const char* const columns = std::getenv("COLUMNS");
  size_t width = parse_number(columns != nullptr ? columns : "").value_or(kDefaultWidth);
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col != 0) width = size.ws_col;
  return std::clamp(width, kMinDiagramWidth, kMaxWidth);
}

// Prints a line for each record.
class LineSink : public RecordSink {
 public:
  explicit LineSink(const Invocation& invocation)
      : invocation_(invocation), remaining_count_(invocation.get_value("count", UINT64_MAX)) {}

  void on_start() override { writer_.emplace(invocation_); }
  bool on_record(TraceRecord& record, size_t /*source_index*/) override {
    writer_->write_record(record);
    return record.event || --remaining_count_ != 0;
  }
  void on_loss(const TraceLoss& loss) override { writer_->write_loss(loss); }
  bool on_idle() override {
    writer_->flush();
    return true;
  }
  // Called after the last record, even if the source has failed.
  virtual void finish() {
    if (writer_) writer_->flush();
  }

 protected:
  const Invocation& invocation_;
  uint64_t remaining_count_;
  std::optional<TraceWriter> writer_;
};

// Prints each flow of which any record matches the filter.
class FlowSink final : public LineSink {
 public:
  FlowSink(const Invocation& invocation, TraceFilter filter, bool is_live)
      : LineSink(invocation),
        // A flow can fail without a drop, as when its peer does not answer.
        is_failures_only_(std::exchange(filter.drops, false)),
        matcher_(std::move(filter)),
        // Ctrl-C prints the flows that are incomplete.
        signals_(is_live ? catch_signals({SIGINT, SIGTERM}) : Fd()) {}

  bool on_record(TraceRecord& record, size_t source_index) override {
    assembler_.add_record(std::move(record), source_index);
    return true;
  }
  bool on_idle() override {
    constexpr Duration kPrintInterval = 150ms;
    if (!signals_ || Clock::now() < next_print_time_) return true;
    print_flows(assembler_.pop_flows(get_unix_time_us()));
    next_print_time_ = Clock::now() + kPrintInterval;
    return remaining_count_ != 0 && !wait_for_events(signals_.get(), POLLIN, Clock::now());
  }
  void finish() override {
    if (writer_) print_flows(assembler_.pop_flows(std::nullopt));
  }

 private:
  void print_flows(const std::vector<Flow>& flows) {
    std::deque<std::pair<const Flow*, FlowOutcome>> selected;
    for (const Flow& flow : flows) {
      const auto is_match = [&](const Flow::Step& step) {
        return matcher_.match_record(*step.record);
      };
      if (std::ranges::none_of(flow.steps, is_match)) continue;
      FlowOutcome outcome = determine_outcome(flow, assembler_);
      if (outcome.has_failed || !is_failures_only_)
        selected.emplace_back(&flow, std::move(outcome));
      if (selected.size() > invocation_.get_value("last", UINT64_MAX)) selected.pop_front();
    }
    for (const auto& [flow, outcome] : selected) {
      if (remaining_count_ == 0) break;
      --remaining_count_;
      for (const Flow::Step& step : flow->steps) writer_->write_to_capture(*step.record);
      if (invocation_.has_option("json")) {
        writer_->write_text(format_flow_json(*flow, outcome));
      } else if (writer_->has_printed_output()) {
        writer_->write_text(draw_flow(*flow, outcome, get_output_width()) + "\n");
      }
    }
    writer_->flush();
  }

  static std::string format_flow_json(const Flow& flow, const FlowOutcome& outcome) {
    Json json{{"flow", flow.near_end->is_cm ? "connection" : "transaction"},
              {"failed", outcome.has_failed},
              {"summary", outcome.summary},
              {"notes", outcome.notes},
              {"stopped_at", outcome.has_failed ? Json(outcome.stop_index) : Json()}};
    std::string line = json.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
    line.back() = ',';
    line += R"("records":[)";
    for (const Flow::Step& step : flow.steps) {
      line += &step == &flow.steps.front() ? "{" : "},{";
      append_record_fields(line, *step.record, /*is_for_capture=*/false);
    }
    return line + "}]}\n";
  }

  bool is_failures_only_;
  TraceMatcher matcher_;
  Fd signals_;  // Only for a live trace.
  Time next_print_time_;
  FlowAssembler assembler_;
};

}  // namespace

int run_trace(const Invocation& invocation) {
  const std::vector<std::string> captures = list_capture_paths(invocation);
  check_option_conflicts(invocation, captures);
  TraceRequest request{.filter = make_trace_filter(invocation),
                       .past = invocation.has_option("since") || invocation.has_option("last"),
                       .last = invocation.get_value("last"),
                       .payload = invocation.has_option("payload")};
  std::unique_ptr<LineSink> sink;
  if (invocation.has_option("flow")) {
    sink =
        std::make_unique<FlowSink>(invocation, request.filter, !request.past && captures.empty());
    request.filter = {
        .vf = request.filter.vf, .since_us = request.filter.since_us, .with_context = true};
    request.last = 0;
  } else {
    sink = std::make_unique<LineSink>(invocation);
  }
  try {
    captures.empty() ? read_service_records(invocation, request, *sink)
                     : read_capture_records(captures, request.filter, *sink);
  } catch (const std::runtime_error&) {
    sink->finish();
    throw;
  }
  sink->finish();
  return 0;
}

}  // namespace madtun
