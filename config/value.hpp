// An unparsed configuration value, from the TOML file or a flag, and its parsers.
#pragma once

#include <cstdint>
#include <ranges>
#include <span>
#include <string>
#include <vector>

#include "config/owner.hpp"

namespace madtun {

struct Value {
  // A bare value is one that TOML writes without quotes: a number, a boolean or a date.
  enum class Kind : uint8_t { string, bare, list, table };

  std::string key;  // Empty in a list.
  Kind kind = Kind::string;
  std::string text;          // For a list or a table, "[...]" or "{...}".
  std::vector<Value> items;  // Of a list or a table, in source order.
  uint32_t line = 0, column = 0;

  // Returns the table's value for key `name`, or else the table itself, as an error's location.
  const Value& at(std::string_view name) const;
  bool has(std::string_view name) const { return &at(name) != this; }
  std::string to_display_text() const;
};

// Thrown by the functions below, and by ValueFormat::parse.
struct InvalidValue {
  const Value& value;
  std::string description = "is not valid";
};

// Numbers and booleans may be quoted, keywords may be in any case, and spaces around a string are
// ignored.
std::string parse_token(const Value& value);
std::string parse_string(const Value& value);  // Like parse_token, but requires a string.
uint32_t parse_integer(const Value& value, uint32_t minimum, uint32_t maximum);
bool is_keyword(const Value& value, std::string_view keyword);
// Accepts only these two keywords, and returns whether the value is `true_keyword`.
bool parse_boolean(const Value& value, std::string_view true_keyword = "true",
                   std::string_view false_keyword = "false");
// A scalar is treated as a list of one item.
std::span<const Value> parse_list(const Value& value, size_t min_size, size_t max_size);
// Resolves the concatenation of `prefix` and the value.
Owner parse_owner(const Value& value, const std::string& prefix = "");

// split_list() splits a flag's comma-separated value. It stops at kMaxListItems, which is more than
// any key accepts.
inline constexpr size_t kMaxListItems = 257;
std::vector<std::string> split_list(const std::string& text);
// Quotes `text` for a message, truncating it and escaping all but printable ASCII.
std::string quote_text(std::string_view text);

std::string join_strings(const auto& strings, std::string_view separator) {
  const auto to_view = [](std::string_view text) { return text; };
  return strings | std::views::transform(to_view) | std::views::join_with(separator) |
         std::ranges::to<std::string>();
}

}  // namespace madtun
