// The screen of `madtun top`: a line of totals, the table, the details of one VF, and the keys.
#pragma once

#include "cli/top/columns.hpp"
#include "cli/top/screen.hpp"

namespace madtun {

class TopView {
 public:
  TopView(Screen& screen, const Column& sort_column)
      : screen_(screen), sort_column_(&sort_column - get_top_columns().data()) {}

  void show_activity(Activity activity);
  // Replaces the table, whose values are stale, with `notice`.
  void show_notice(std::string notice);
  void handle_key(Screen::Key key);
  void draw();

 private:
  // The position of a visible column.
  struct ColumnPosition {
    size_t column;
    int x, width;
  };

  void sort_rows();
  void select_row(int row);
  int get_table_height() const;
  std::vector<ColumnPosition> compute_layout();
  std::string format_vf_cell(size_t column, const VfActivity& vf) const;
  std::string get_heading(size_t column) const;
  void draw_table();

  Screen& screen_;
  Activity activity_;
  std::string notice_;
  size_t sort_column_;
  bool is_reversed_ = false;
  // The VF that the user selected. If it is empty, the first row is selected.
  std::string selected_name_;
  int selected_row_ = 0;
  int first_visible_row_ = 0;
  bool is_narrow_ = false;
  // Widths only grow, so that columns do not shift with every sample.
  std::vector<int> widths_;
};

}  // namespace madtun
