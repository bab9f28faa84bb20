#include "cli/top/view.hpp"

#include <algorithm>
#include <cmath>
#include <format>
#include <utility>

#include "config/value.hpp"
#include "os/printable.hpp"

namespace madtun {
namespace {

using Style = Screen::Style;

constexpr int kHeaderLineCount = 2, kFooterLineCount = 3;
constexpr int kMaxColumnWidth = 24;
// Below this width, columns use their short forms and a gap of one space instead of two.
constexpr int kMinWideWidth = 120;

// The graph column exists only on the screen. It follows the latency column, and is not sortable.
constexpr Column kGraphColumn{"", "HISTORY", 4};
size_t get_graph_index() { return get_top_columns().size(); }
const Column& get_column(size_t index) {
  return index == get_graph_index() ? kGraphColumn : get_top_columns()[index];
}

// The newest sample is on the right. The bars are scaled to the VF's maximum.
std::string format_graph(const VfActivity& vf, bool has_unicode) {
  constexpr const char* kBlocks[] = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  constexpr const char* kAscii[] = {"_", ".", "-", ":", "=", "+", "*", "#"};
  double max_seconds = 1e-9;
  for (const auto seconds : vf.history) max_seconds = std::max(max_seconds, seconds.value_or(0));
  std::string graph(ActivityMeter::kHistorySize - vf.history.size(), ' ');
  for (const auto seconds : vf.history) {
    const auto level = std::lround(seconds.value_or(0) / max_seconds * (std::size(kBlocks) - 1));
    graph += seconds ? (has_unicode ? kBlocks : kAscii)[level] : " ";
  }
  return graph;
}

std::string pad_to_width(const std::string& text, int width, bool is_right_aligned) {
  if (get_text_width(text) > width) return text.substr(0, width - 1) + "~";
  const std::string padding(width - get_text_width(text), ' ');
  return is_right_aligned ? padding + text : text + padding;
}

// Problems come first, since a narrow terminal truncates the line.
std::string format_totals(const Activity& activity) {
  std::string text;
  uint64_t used_bytes = 0, limit = 0;
  for (const PortUsage& port : activity.ports) {
    if (port.sm_up == false) text += "NO SM on " + port.name + ", ";
    used_bytes += port.memory_bytes;
    limit += port.max_memory_bytes;
  }
  double mads = 0, refusals = 0;
  size_t inactive_count = 0;
  for (const VfActivity& vf : activity.vfs) {
    mads += vf.mads_per_second;
    refusals += vf.refusals_per_second;
    if (vf.reason) ++inactive_count;
  }
  text += std::format("{} VF{}", activity.vfs.size(), activity.vfs.size() == 1 ? "" : "s");
  if (inactive_count != 0) text += std::format(" ({} not active)", inactive_count);
  return text + std::format(", {} MAD/s, {} refused/s, memory {} of {}", format_short_number(mads),
                            format_short_number(refusals), format_short_bytes(used_bytes),
                            format_short_bytes(limit));
}

std::string format_state_and_refusals(const VfActivity& vf) {
  std::vector<std::pair<double, std::string>> refusals;
  for (const auto& [reason, rate] : vf.refusals) refusals.emplace_back(rate, reason);
  std::ranges::sort(refusals, std::greater());
  std::string text = std::format("{} on {}: {}", vf.name, vf.port, vf.state);
  if (vf.reason) text += " (" + *vf.reason + ")";
  for (const auto& [rate, reason] : refusals)
    text += std::format(", {} {}/s", reason, format_short_number(rate));
  return text;
}

std::string format_used_quotas(const VfActivity& vf) {
  std::vector<std::string> descriptions;
  for (const Quota& quota : vf.quotas) {
    const auto format_amount = [&](uint64_t count) {
      return quota.name == Quota::kMemory ? format_short_bytes(count) : std::to_string(count);
    };
    if (quota.used != 0)
      descriptions.push_back(quota.name + " " + format_amount(quota.used) + " of " +
                             format_amount(quota.limit));
  }
  return descriptions.empty() ? "uses none of its quotas" : join_strings(descriptions, ", ");
}

}  // namespace

void TopView::show_activity(Activity activity) {
  activity_ = std::move(activity);
  notice_.clear();
  sort_rows();
}

void TopView::show_notice(std::string notice) {
  activity_ = {};
  notice_ = std::move(notice);
}

void TopView::sort_rows() {
  sort_by_column(get_top_columns()[sort_column_], is_reversed_, activity_.vfs);
  const auto selection = std::ranges::find(activity_.vfs, selected_name_, &VfActivity::name);
  selected_row_ =
      selection != activity_.vfs.end() ? static_cast<int>(selection - activity_.vfs.begin()) : 0;
}

void TopView::select_row(int row) {
  if (activity_.vfs.empty()) return;
  selected_row_ = std::clamp(row, 0, static_cast<int>(activity_.vfs.size()) - 1);
  selected_name_ = activity_.vfs[selected_row_].name;
}

void TopView::handle_key(Screen::Key key) {
  using enum Screen::Key;
  const size_t columns = get_top_columns().size();
  switch (key) {
    case up:
      return select_row(selected_row_ - 1);
    case down:
      return select_row(selected_row_ + 1);
    case page_up:
      return select_row(selected_row_ - get_table_height());
    case page_down:
      return select_row(selected_row_ + get_table_height());
    case end:
      return select_row(static_cast<int>(activity_.vfs.size()));
    case left:
    case right:
      sort_column_ = (sort_column_ + (key == left ? columns - 1 : 1)) % columns;
      is_reversed_ = false;
      break;
    case reverse:
      is_reversed_ = !is_reversed_;
      break;
    case home:
      break;
    default:
      return;
  }
  selected_name_.clear();  // Select the first row of the new order.
  sort_rows();
}

int TopView::get_table_height() const {
  return std::max(screen_.get_height() - kHeaderLineCount - kFooterLineCount, 1);
}

std::string TopView::format_vf_cell(size_t column, const VfActivity& vf) const {
  if (column == get_graph_index()) return format_graph(vf, screen_.has_unicode());
  return is_narrow_ ? get_column(column).format_short_text(vf) : get_column(column).format_text(vf);
}

std::string TopView::get_heading(size_t column) const {
  return is_narrow_ ? get_column(column).short_heading : get_column(column).heading;
}

// Adds each column that fits, in order of priority. The name column and the sort column are always
// included.
std::vector<TopView::ColumnPosition> TopView::compute_layout() {
  std::vector<size_t> visible_columns;
  for (size_t column = 0; column < get_top_columns().size(); ++column) {
    const std::string_view name = get_top_columns()[column].name;
    if (name != "port" || activity_.ports.size() > 1 || column == sort_column_)
      visible_columns.push_back(column);
    if (name == "latency") visible_columns.push_back(get_graph_index());
  }
  const bool was_narrow = std::exchange(is_narrow_, screen_.get_width() < kMinWideWidth);
  if (was_narrow != is_narrow_) widths_.clear();
  widths_.resize(get_graph_index() + 1);
  for (const size_t column : visible_columns) {
    int& width = widths_[column];
    width = std::max(width, get_text_width(get_heading(column)));
    for (const VfActivity& vf : activity_.vfs)
      width = std::max(width, get_text_width(format_vf_cell(column, vf)));
    width = std::min(width, kMaxColumnWidth);
  }

  const auto is_fixed = [this](size_t column) { return column == 0 || column == sort_column_; };
  std::vector<size_t> by_priority = visible_columns;
  std::ranges::sort(by_priority, std::greater(), [&](size_t column) {
    return std::pair(is_fixed(column), get_column(column).priority);
  });
  const int gap = is_narrow_ ? 1 : 2;
  int remaining_width = screen_.get_width() + gap;
  for (const size_t column : by_priority) {
    if (is_fixed(column) || widths_[column] + gap <= remaining_width) {
      remaining_width -= widths_[column] + gap;
    } else {
      std::erase(visible_columns, column);
    }
  }
  std::vector<ColumnPosition> positions;
  int x = 0;
  for (const size_t column : visible_columns) {
    positions.push_back({column, x, widths_[column]});
    x += widths_[column] + gap;
  }
  return positions;
}

void TopView::draw_table() {
  const std::vector<ColumnPosition> positions = compute_layout();
  const std::string blank(screen_.get_width(), ' ');
  screen_.draw_text(kHeaderLineCount - 1, 0, blank, Style::inverse);
  for (const auto& [column, x, width] : positions) {
    screen_.draw_text(kHeaderLineCount - 1, x,
                      pad_to_width(get_heading(column), width, get_column(column).is_number),
                      column == sort_column_ ? Style::bold : Style::inverse);
  }

  const int rows = static_cast<int>(activity_.vfs.size());
  first_visible_row_ =
      std::clamp(first_visible_row_, selected_row_ - get_table_height() + 1, selected_row_);
  first_visible_row_ = std::max(std::min(first_visible_row_, rows - get_table_height()), 0);
  for (int row = first_visible_row_; row < std::min(rows, first_visible_row_ + get_table_height());
       ++row) {
    const VfActivity& vf = activity_.vfs[row];
    for (const auto& [column, x, width] : positions) {
      // Only the name is inverted, since an inverted graph would be upside down.
      const Style row_style = vf.reason ? Style::bold : Style::plain;
      screen_.draw_text(
          kHeaderLineCount + row - first_visible_row_, x,
          pad_to_width(format_vf_cell(column, vf), width, get_column(column).is_number),
          row == selected_row_ && column == 0 ? Style::inverse : row_style);
    }
  }
}

void TopView::draw() {
  screen_.start_frame();
  if (notice_.empty()) {
    screen_.draw_text(0, 0, format_totals(activity_), Style::bold);
    draw_table();
  } else {
    screen_.draw_text(0, 0, madtun::escape_control_characters(notice_), Style::bold);
  }
  const int footer_line = kHeaderLineCount + get_table_height();
  if (!activity_.vfs.empty()) {
    screen_.draw_text(footer_line, 0, format_state_and_refusals(activity_.vfs[selected_row_]));
    screen_.draw_text(footer_line + 1, 0, format_used_quotas(activity_.vfs[selected_row_]));
  }
  const std::string keys =
      std::format("q quit  < > sort ({}{})  r reverse  up, down: choose a VF",
                  get_top_columns()[sort_column_].name, is_reversed_ ? ", reversed" : "");
  screen_.draw_text(footer_line + 2, 0, keys + std::string(screen_.get_width(), ' '),
                    Style::inverse);
  screen_.show_frame();
}

}  // namespace madtun
