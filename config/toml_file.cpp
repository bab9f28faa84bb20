#include "config/toml_file.hpp"

#include <boost/algorithm/string/trim.hpp>
#include <nlohmann/json.hpp>
#include <toml++/toml.h>

#include <algorithm>
#include <format>
#include <sstream>

#include "config/config.hpp"
#include "config/text_limits.hpp"
#include "mad/text.hpp"
#include "os/printable.hpp"

namespace madtun {
namespace {

// The levels that have items: the file, [vf], a VF's table and a list in that table.
constexpr int kMaxItemDepth = 4;

// The most common syntax error is a GUID or a keyword with missing or typographic quotes. For an
// error inside an unquoted scalar value, the message therefore has the value and the valid forms.
std::string describe_syntax_error(std::string_view text, const toml::parse_error& error) {
  const std::string description = escape_control_characters(error.description());
  if (description.contains("utf-8")) return "the file has another encoding; save it as UTF-8";
  const auto [line_number, column] = error.source().begin;
  for (size_t index = 1; index < line_number; ++index) text.remove_prefix(text.find('\n') + 1);
  const std::string_view line = text.substr(0, text.find_first_of("#\r\n"));
  const size_t equals_index = line.find('=');
  if (equals_index >= column || description.contains("redefine")) return description;
  const auto value = boost::trim_copy(std::string(line.substr(equals_index + 1)));
  if (value.empty() || value.find_first_of("\"'[{") != value.npos) return description;
  return quote_text(value) +
         " is not valid TOML; expected text in straight quotes, a number or a [list]";
}

void append_json(toml::array& array, const Json& value) {
  if (value.is_string()) return array.push_back(value.get<std::string>());
  if (value.is_boolean()) return array.push_back(value.get<bool>());
  if (!value.is_array()) return array.push_back(value.get<int64_t>());
  auto& items = array.emplace_back<toml::array>();
  for (const Json& item : value) append_json(items, item);
}

std::string format_table(const toml::table& table) {
  std::ostringstream stream;
  stream << toml::toml_formatter(table, toml::format_flags::indent_array_elements);
  return boost::trim_copy(stream.str());
}

// An integer keeps its base, since a GUID or a P_Key in decimal is often a mistake.
std::string get_node_text(const toml::node& node) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* number = node.as_integer()) {
    const bool is_hex = number->flags() == toml::value_flags::format_as_hexadecimal;
    return is_hex ? format_hex(number->get(), 4) : std::to_string(number->get());
  }
  if (const auto* boolean = node.as_boolean()) return boolean->get() ? "true" : "false";
  if (const auto* floating_point = node.as_floating_point()) {
    const std::string text = std::format("{:#}", floating_point->get());
    return text.ends_with('.') ? text + '0' : text;
  }
  return node.is_array() ? "[...]" : node.is_table() ? "{...}" : "a date or time";
}

Value convert_node(std::string_view key, const toml::node& node, int depth) {
  using enum Value::Kind;
  const auto kind = node.is_string()  ? string
                    : node.is_array() ? list
                    : node.is_table() ? table
                                      : bare;
  const auto [line, column] = node.source().begin;
  Value value{std::string(key), kind, get_node_text(node), {}, line, column};
  if (kind == list && depth < kMaxItemDepth) {
    for (auto&& item : *node.as_array()) value.items.push_back(convert_node("", item, depth + 1));
  } else if (kind == table && depth < kMaxItemDepth) {
    for (auto&& [name, item] : *node.as_table())
      value.items.push_back(convert_node(name, item, depth + 1));
    std::ranges::sort(value.items, {},
                      [](auto& item) { return std::pair(item.line, item.column); });
  }
  return value;
}

}  // namespace

Value parse_toml(std::string_view text, const std::string& path) {
  if (const auto result = check_text_limits(text); !result) {
    throw ConfigError(
        std::format("{}:{}: {}", path, result.error().line, result.error().description));
  }
  try {
    return convert_node("", toml::parse(text), 0);
  } catch (const toml::parse_error& error) {
    throw ConfigError(std::format("{}:{}: {}", path, error.source().begin.line,
                                  describe_syntax_error(text, error)));
  }
}

std::string format_toml_vf_header(const std::string& name, const char* kind) {
  return format_table(toml::table{{kind, toml::table{{name, toml::table()}}}});
}

std::string format_toml_entry(const std::string& key, const Json& value) {
  toml::array nodes;
  append_json(nodes, value);
  toml::table table;
  table.insert(key, nodes.front());
  return format_table(table);
}

}  // namespace madtun
