// The columns of `madtun top`: one table defines their headings, cells and sort order.
#pragma once

#include <span>

#include "cli/top/activity.hpp"

namespace madtun {

struct Column {
  const char* name;  // For --sort.
  const char* heading;
  int priority;  // On a narrow terminal, the lowest are omitted first.
  std::string (*format_text)(const VfActivity& vf);
  // The sort key, in descending order. If it is null, the column sorts by text.
  double (*get_sort_key)(const VfActivity& vf) = nullptr;
  bool is_number = false;  // Numbers are right-aligned.
  // The variants for a narrow terminal.
  const char* short_heading = heading;
  std::string (*format_short_text)(const VfActivity& vf) = format_text;
};

std::span<const Column> get_top_columns();

// Ties are ordered by descending MAD rate, and then by name.
void sort_by_column(const Column& column, bool is_reversed, std::vector<VfActivity>& vfs);

// Returns at most five characters, such as "0.5", "9999" and "12.3k".
std::string format_short_number(double value);
std::string format_short_bytes(uint64_t bytes);

}  // namespace madtun
