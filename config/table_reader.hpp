// Parses tables with their keys, and collects the errors so that one run reports all of them.
#pragma once

#include <algorithm>
#include <format>
#include <numeric>
#include <string>
#include <vector>

#include "config/keys.hpp"
#include "mad/text.hpp"

namespace madtun {

class TableReader {
 public:
  // `path` is empty for a stored VF, whose errors have no source location.
  explicit TableReader(std::string path = "") : path_(std::move(path)) {}

  // Parses each value into `target`. `subject` is the prefix of error messages, such as "vf blue:
  // ".
  template <class Target>
  void parse_table(const Value& table, const std::string& subject, const Keys<Target>& keys,
                   Target& target) {
    const std::vector<std::string_view> names(std::from_range,
                                              keys | std::views::transform(&Key<Target>::name));
    for (const Value& value : table.items) {
      const size_t index = std::ranges::find(names, value.key) - names.begin();
      if (index == keys.size()) {
        add_error(value, "{}unknown key {}; {}", subject, quote_text(value.key),
                  suggest_key(value.key, names));
        continue;
      }
      try {
        keys[index].format.parse(value, target);
      } catch (const InvalidValue& error) {
        add_error(error.value, "{}{}: {} {}; expected {}", subject, value.key,
                  error.value.to_display_text(), error.description,
                  keys[index].format.expected_form);
      }
    }
  }

  template <class... Arguments>
  void add_error(const Value& source, std::format_string<Arguments...> pattern,
                 Arguments&&... arguments) {
    const std::string text = std::format(pattern, std::forward<Arguments>(arguments)...);
    errors_.emplace_back(source.line, format_location(source) + text);
    if (errors_.size() == get_max_error_count()) throw_if_errors();
  }

  // Returns "FILE:LINE: ", or an empty string for a stored VF.
  std::string format_location(const Value& source) const {
    return path_.empty() ? "" : std::format("{}:{}: ", path_, source.line);
  }

  // Throws a ConfigError with one line per error, if there are any.
  void throw_if_errors() {
    if (errors_.empty()) return;
    std::ranges::sort(errors_);
    std::string text = join_strings(errors_ | std::views::values, "\n");
    if (errors_.size() == get_max_error_count())
      text += std::format("\nstopped after {} errors", get_max_error_count());
    throw ConfigError(text);
  }

 private:
  // The limit is lower for stored VFs, since the errors of each stay in memory.
  size_t get_max_error_count() const { return path_.empty() ? 10 : 100; }

  // The Levenshtein distance.
  static size_t compute_edit_distance(std::string_view from, std::string_view to) {
    std::vector<size_t> row(to.size() + 1);
    std::iota(row.begin(), row.end(), 0);
    for (const char character : from) {
      size_t diagonal = row[0]++;
      for (size_t column = 1; column < row.size(); ++column) {
        const size_t substitution_cost = diagonal + (character == to[column - 1] ? 0 : 1);
        diagonal = row[column];
        row[column] = std::min({substitution_cost, row[column] + 1, row[column - 1] + 1});
      }
    }
    return row.back();
  }

  static std::string suggest_key(const std::string& unknown_key,
                                 const std::vector<std::string_view>& names) {
    const std::string normalized_key = to_lower_case(unknown_key.substr(0, 32));
    const auto distance = [&](std::string_view name) {
      return compute_edit_distance(normalized_key, name);
    };
    const std::string_view nearest = std::ranges::min(names, {}, distance);
    return distance(nearest) <= std::max<size_t>(2, normalized_key.size() / 3)
               ? std::format("did you mean \"{}\"?", nearest)
               : std::format("the keys are {}", join_strings(names, ", "));
  }

  std::string path_;
  std::vector<std::pair<uint32_t, std::string>> errors_;  // Line number and message.
};

}  // namespace madtun
