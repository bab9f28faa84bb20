#include "cli/trace/flow_diagram.hpp"

#include <algorithm>
#include <format>
#include <ranges>

#include "cli/capture/decode.hpp"
#include "cli/trace/record_text.hpp"
#include "history/entry.hpp"
#include "mad/names.hpp"
#include "mad/rdma_cm.hpp"
#include "mad/text.hpp"

namespace madtun {
namespace {

// One byte is then one column, and no text of a capture can control the terminal.
std::string to_diagram_text(std::string_view text) {
  return to_printable_ascii({reinterpret_cast<const uint8_t*>(text.data()), text.size()});
}

std::vector<std::string> wrap_text(std::string_view text, size_t width) {
  std::vector<std::string> lines;
  while (!text.empty()) {
    size_t size = text.size() <= width ? text.size() : text.rfind(' ', width);
    if (size == text.npos || size == 0) size = width;
    lines.emplace_back(text.substr(0, size));
    text.remove_prefix(std::min(text.find_first_not_of(' ', size), text.size()));
  }
  return lines;
}

// A step, or the repetitions of an earlier step.
struct DiagramRow {
  int64_t time_us = 0;
  StepPath path{};
  std::string label, note;
  size_t repeat_count = 0;
  int64_t last_time_us = 0;
  bool is_stop = false;
};

std::string describe_step(const TraceRecord& record) {
  if (record.event) return "ended: " + record.detail.value_or("");
  std::vector<std::string> parts;
  if (record.verdict != "forward") parts.push_back(record.format_verdict());
  if (record.queued_us) parts.push_back("queued for " + format_duration(*record.queued_us));
  const MadHeader& header = record.mad.header();
  if (header.get_status_code() != Status::ok)
    parts.push_back("status " + get_status_name(header.get_status_code()));
  if (record.hidden_records != 0) parts.push_back(std::format("{} hidden", record.hidden_records));
  if (header.mgmt_class == UMAD_CLASS_CM && header.attr_id == UMAD_CM_ATTR_REJ)
    parts.push_back(describe_reject_code(record.mad.view<CmRej>().reason, /*is_sidr=*/false));
  return parts | std::views::join_with(std::string_view(", ")) | std::ranges::to<std::string>();
}

std::vector<DiagramRow> make_rows(const Flow& flow, const FlowOutcome& outcome) {
  std::vector<DiagramRow> rows;
  // For each kind of step, the row of its repetitions once there is one.
  std::map<std::tuple<Lane, Lane, std::string, std::string>, std::optional<size_t>> repeat_rows;
  for (size_t index = 0; index < flow.steps.size(); ++index) {
    const Flow::Step& step = flow.steps[index];
    const TraceRecord& record = *step.record;
    DiagramRow row{step.time_us - flow.steps.front().time_us, get_step_path(step),
                   flow.near_end->is_cm ? record.attribute : record.method, describe_step(record)};
    // The sender's row has the arrow for the wire.
    if (flow.far_end && record.is_inbound())
      row.path.source = step.is_far ? Lane::peer : Lane::service;
    if (row.path.source == row.path.destination && !record.event)  // It has no arrow to label.
      row.note = row.label + ": " + row.note;
    const auto [entry, is_new] = repeat_rows.try_emplace(
        {row.path.source, row.path.destination, row.label, record.format_verdict()});
    if (!is_new && !entry->second && !record.event) entry->second = rows.size();
    const size_t row_index = entry->second.value_or(rows.size());
    if (row_index == rows.size()) rows.push_back(row);
    rows[row_index].repeat_count += entry->second || record.verdict == "merge";
    rows[row_index].last_time_us = row.time_us;
    rows[row_index].is_stop |= outcome.has_failed && index == outcome.stop_index;
    if (record.verdict == "answer" && is_new)
      rows.push_back({row.time_us, {row.path.destination, row.path.source}, "response"});
  }
  for (DiagramRow& row : rows) {
    // A first request that is merged has joined another guest's.
    if (row.repeat_count == 0 || &row == &rows.front()) continue;
    const std::string retries = row.repeat_count == 1
                                    ? "retry"
                                    : std::format("{} retries until +{}", row.repeat_count,
                                                  format_duration(row.last_time_us));
    row.note = row.note.empty() ? retries : retries + ", " + row.note;
  }
  return rows;
}

std::string describe_subject(const Flow& flow) {
  const TraceRecord& first = flow.near_end->records.front();
  if (!flow.near_end->is_cm)
    return std::format("{} {} {}", first.class_, first.method, first.attribute);
  if (first.event || !is_connection_request(first.mad.header())) return "CM connection";
  const char* const kind = is_sidr(first.mad.header()) ? "CM SIDR request" : "CM connection";
  const uint64_t service_id = first.mad.view<CmReq>().service_id;
  const RdmaCmHeader* const header = find_rdma_cm_header(first.mad);
  if (header == nullptr) return std::format("{} to service {:#x}", kind, service_id);
  return std::format("{} to {} port {}", kind, to_string(header->get_destination()),
                     get_service_port(service_id));
}

// Returns the IDs for `--tid` or `--connection`, as guest/wire, and the P_Key.
std::string describe_ids(const Exchange& exchange) {
  std::string guest_id = "-", wire_id = "-", pkey;
  for (const TraceRecord& record : exchange.records | std::views::reverse) {
    if (record.guest_id) guest_id = format_hex(record.guest_id->value(), 8);
    if (record.wire_id) wire_id = format_hex(record.wire_id->value(), 8);
    if (!exchange.is_cm && record.guest_tid)
      guest_id = format_hex(get_low_half(*record.guest_tid), 8);
    if (!exchange.is_cm && record.wire_tid) wire_id = format_hex(get_low_half(*record.wire_tid), 8);
    if (record.wire_pkey) pkey = ", pkey " + to_string(*record.wire_pkey);
  }
  return std::format("{} {}/{}{}", exchange.is_cm ? "id" : "tid", guest_id, wire_id, pkey);
}

// For each lane, its role and then its identity.
std::vector<std::array<std::string, 3>> make_lane_headings(const Flow& flow) {
  std::vector<std::array<std::string, 3>> headings;
  for (const Exchange* exchange : {flow.near_end.get(), flow.far_end.get()}) {
    if (exchange == nullptr) continue;
    std::array<std::string, 3> guest{"guest"},
        service{"service", exchange->records[0].host.value_or("")};
    for (const TraceRecord& record : exchange->records | std::views::reverse) {
      if (record.command) guest[1] = *record.command;
      if (record.pid) guest[2] = std::format("pid {}", *record.pid);
      if (record.vf) service[2] = "vf " + *record.vf;
    }
    headings.append_range(headings.empty() ? std::array{guest, service}
                                           : std::array{service, guest});
  }
  const TraceRecord& first = flow.near_end->records.front();
  if (!flow.far_end) headings.push_back({"peer", first.event ? "" : format_peer(first)});
  return headings;
}

class Diagram {
 public:
  Diagram(size_t width, size_t lane_count)
      : width_(width),
        lane_count_(lane_count),
        has_note_column_(width >= kTimeWidth + (lane_count - 1) * kMinWideSpacing + kMinNoteWidth),
        spacing_(std::min(kMaxSpacing, has_note_column_
                                           ? (width - kTimeWidth - kMinNoteWidth) / (lane_count - 1)
                                           : (width - kTimeWidth) / lane_count)) {}

  const std::string& get_text() const { return text_; }

  void add_paragraph(std::string_view text, size_t indent = 0) {
    for (const std::string& line : wrap_text(to_diagram_text(text), width_ - indent))
      add_line(std::string(indent, ' ') + line);
  }

  void add_headings(const std::vector<std::array<std::string, 3>>& headings) {
    for (size_t row = 0; row < headings[0].size(); ++row) {
      std::string line(kTimeWidth, ' ');
      for (size_t lane = 0; lane < lane_count_; ++lane) {
        const size_t size = lane + 1 < lane_count_ ? spacing_ - 1 : width_ - line.size();
        std::string text = to_diagram_text(headings[lane][row]);
        if (text.size() > size && text.starts_with("pid ")) text.erase(0, 4);
        if (text.size() > size) text.replace(size - 1, text.npos, "~");
        line += std::format("{:{}} ", text, size);
      }
      if (line.find_first_not_of(' ') != line.npos) add_line(line);
    }
  }

  void add_row(const DiagramRow& row) {
    std::string line = make_lifelines();
    line.replace(0, kTimeWidth - 1,
                 std::format("{:>{}.{}}", "+" + format_duration(row.time_us), kTimeWidth - 1,
                             kTimeWidth - 1));
    const size_t source = std::to_underlying(row.path.source);
    const size_t destination = std::to_underlying(row.path.destination);
    for (size_t lane = std::min(source, destination); lane < std::max(source, destination); ++lane)
      line.replace(get_column(lane) + 1, spacing_ - 1, make_arrow(row.label, source < destination));
    if (source == destination) line[get_column(source)] = '*';
    add_annotated_line(line, row.note);
  }

  void add_stop(Lane lane) {
    std::string line = make_lifelines();
    line[get_column(std::to_underlying(lane))] = 'X';
    add_annotated_line(line, "stopped here");
  }

 private:
  static constexpr size_t kTimeWidth = 10, kMinWideSpacing = 14, kMaxSpacing = 20,
                          kMinNoteWidth = 28;

  size_t get_column(size_t lane) const { return kTimeWidth + lane * spacing_; }

  std::string make_lifelines() const {
    std::string line(get_column(lane_count_ - 1) + 1, ' ');
    for (size_t lane = 0; lane < lane_count_; ++lane) line[get_column(lane)] = '|';
    return line;
  }

  std::string make_arrow(const std::string& label, bool is_rightward) const {
    const size_t size = spacing_ - 2;
    std::string text = to_diagram_text(label);
    if (text.size() + 4 <= size) text = " " + text + " ";
    const std::string shaft = std::format("{:-^{}.{}}", text, size, size);
    return is_rightward ? shaft + ">" : "<" + shaft;
  }

  // In a narrow terminal, a note that does not fit beside its row is below it.
  void add_annotated_line(std::string line, const std::string& note) {
    const size_t note_width = width_ - std::min(width_, line.size() + 2);
    if (!has_note_column_ && note.size() > note_width) {
      add_line(line);
      return add_paragraph(note, kTimeWidth + 2);
    }
    if (note.empty()) add_line(line);
    for (const std::string& part : wrap_text(to_diagram_text(note), note_width))
      add_line(std::exchange(line, make_lifelines()) + "  " + part);
  }

  void add_line(std::string_view line) {
    text_.append(line.substr(0, line.find_last_not_of(' ') + 1)).push_back('\n');
  }

  size_t width_, lane_count_;
  bool has_note_column_;
  size_t spacing_;  // The distance between two lifelines.
  std::string text_;
};

}  // namespace

std::string draw_flow(const Flow& flow, const FlowOutcome& outcome, size_t width) {
  const auto headings = make_lane_headings(flow);
  Diagram diagram(width, headings.size());
  const std::chrono::microseconds start(flow.steps.front().time_us);
  diagram.add_paragraph(std::format("{} {} {}, {}", format_local_date(start),
                                    format_local_time(start), describe_subject(flow),
                                    describe_ids(*flow.near_end)));
  diagram.add_headings(headings);
  for (const DiagramRow& row : make_rows(flow, outcome)) {
    diagram.add_row(row);
    if (row.is_stop) diagram.add_stop(outcome.stop_lane);
  }
  diagram.add_paragraph((outcome.has_failed ? "FAILED: " : "OK: ") + outcome.summary);
  for (const std::string& note : outcome.notes) diagram.add_paragraph(note, 2);
  if (std::abs(flow.clock_offset_us) >= 1000) {
    diagram.add_paragraph(
        std::format("The far host's times are shifted by {}, since the clocks differ.",
                    format_duration(flow.clock_offset_us)),
        2);
  }
  return diagram.get_text();
}

}  // namespace madtun
