// Text in aligned columns.
#pragma once

#include <string>
#include <vector>

#include "control/json.hpp"

namespace madtun {

// Formats a value for a table. A list is comma-separated, and an empty value is "-".
std::string format_cell(const Json& value);
std::string format_cell(const auto& field) { return format_cell(field_to_json(field)); }

class Table {
 public:
  explicit Table(std::vector<std::string> headings) { rows_.push_back(std::move(headings)); }

  // Cells beyond the last heading are not printed.
  void add(const auto&... fields) { rows_.push_back({format_cell(fields)...}); }
  void add_row(std::vector<std::string> cells) { rows_.push_back(std::move(cells)); }
  void print() const;

 private:
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace madtun
