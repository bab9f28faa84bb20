#include "cli/table.hpp"

#include <print>

#include "config/value.hpp"

namespace madtun {

std::string format_cell(const Json& value) {
  if (value.empty() || value == "") return "-";
  if (value.is_string()) return value;
  if (value.is_boolean()) return value ? "yes" : "no";
  if (!value.is_array()) return value.dump();
  std::vector<std::string> cells;
  for (const Json& item : value) cells.push_back(format_cell(item));
  return join_strings(cells, ",");
}

void Table::print() const {
  std::vector<std::string> lines(rows_.size());
  for (size_t column = 0; column < rows_.front().size(); ++column) {
    const size_t max_width = std::ranges::max_element(lines, {}, &std::string::size)->size();
    for (size_t row = 0; row < rows_.size(); ++row) {
      if (column != 0) lines[row].resize(max_width + 2, ' ');
      lines[row] += rows_[row].at(column);
    }
  }
  std::println("{}", join_strings(lines, "\n"));
}

}  // namespace madtun
