#include "config/value.hpp"

#include <boost/tokenizer.hpp>

#include <algorithm>
#include <format>

#include "mad/text.hpp"
#include "os/printable.hpp"

namespace madtun {

const Value& Value::at(std::string_view name) const {
  const auto entry = std::ranges::find(items, name, &Value::key);
  return entry == items.end() ? *this : *entry;
}

std::string Value::to_display_text() const {
  return kind == Kind::string ? quote_text(text) : text;
}

std::string parse_token(const Value& value) {
  const size_t start = value.text.find_first_not_of(" \t");
  if (start == std::string::npos) throw InvalidValue{value};
  if (escape_control_characters(value.text, /*keep_tabs=*/true) != value.text)
    throw InvalidValue{value, "has a control character"};
  return value.text.substr(start, value.text.find_last_not_of(" \t") + 1 - start);
}

std::string parse_string(const Value& value) {
  if (value.kind != Value::Kind::string) throw InvalidValue{value};
  return parse_token(value);
}

uint32_t parse_integer(const Value& value, uint32_t minimum, uint32_t maximum) {
  const auto number = parse_number(parse_token(value));
  if (!number || *number < minimum || *number > maximum) throw InvalidValue{value};
  return static_cast<uint32_t>(*number);
}

bool is_keyword(const Value& value, std::string_view keyword) {
  return to_lower_case(parse_token(value)) == keyword;
}

bool parse_boolean(const Value& value, std::string_view true_keyword,
                   std::string_view false_keyword) {
  if (!is_keyword(value, true_keyword) && !is_keyword(value, false_keyword))
    throw InvalidValue{value};
  return is_keyword(value, true_keyword);
}

std::span<const Value> parse_list(const Value& value, size_t min_size, size_t max_size) {
  if (value.kind != Value::Kind::list) return {&value, 1};
  if (value.items.size() < min_size) throw InvalidValue{value, "is empty"};
  if (value.items.size() > max_size) {
    throw InvalidValue{value, std::format("has over {} entries", max_size)};
  }
  return value.items;
}

Owner parse_owner(const Value& value, const std::string& prefix) {
  const bool is_string = value.kind == Value::Kind::string;
  try {
    return resolve_owner(prefix + (is_string
                                       ? parse_token(value)
                                       : std::to_string(parse_integer(value, 0, UINT32_MAX))));
  } catch (const std::runtime_error& error) {
    throw InvalidValue{value, error.what()};
  }
}

// Brackets and quotes are separators too, so that a list copied from the TOML file is accepted.
std::vector<std::string> split_list(const std::string& text) {
  const boost::tokenizer<boost::char_separator<char>> items(text,
                                                            boost::char_separator(", \t[]\""));
  std::vector<std::string> list;
  for (auto item = items.begin(); item != items.end() && list.size() < kMaxListItems; ++item)
    list.push_back(*item);
  return list;
}

std::string quote_text(std::string_view text) {
  constexpr size_t kMaxQuotedLength = 60;
  std::string result = "\"";
  for (const char character : text.substr(0, kMaxQuotedLength)) {
    const auto byte = static_cast<unsigned char>(character);
    result +=
        byte >= ' ' && byte < 0x7f ? std::string(1, character) : std::format("\\x{:02x}", byte);
  }
  return result + (text.size() > kMaxQuotedLength ? "...\"" : "\"");
}

}  // namespace madtun
