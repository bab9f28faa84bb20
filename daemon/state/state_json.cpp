// The format of the file, in which "requests" and "connections" are optional:
//
//   {"version": 1, "ports": {"mlx5_0/1": {
//       "aliases": [{"vf": "blue", "guid": "0x0014050000000001", "assigned": true}],
//       "requests": [{"vf": "blue", "bytes": HEX}],
//       "connections": [{"vf": "blue", "bytes": HEX}]}}}
#include "daemon/state/state_json.hpp"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>

#include "config/text_limits.hpp"
#include "mad/text.hpp"
#include "os/printable.hpp"

namespace madtun {
namespace {

using nlohmann::json;

// Checks the syntax, the depth and the number of values, without building a tree.
//
// A value takes about 100 bytes in a tree, so the tree of a corrupt file could be 30 times the size
// of the file. A valid file is mostly hex strings, with over 90 bytes for each value.
void check_json_limits(const std::string& text) {
  constexpr size_t kMinBytesPerValue = 64;
  std::ignore = json::parse(text, [](size_t depth, json::parse_event_t event, const json&) {
    using enum json::parse_event_t;
    if (depth < kMaxTextDepth || (event != object_start && event != array_start)) return false;
    throw std::runtime_error(
        fmt::format("the nesting depth exceeds the limit of {} levels", kMaxTextDepth));
  });
  const size_t max_values = kMaxTextItems + text.size() / kMinBytesPerValue;
  const size_t value_count = std::ranges::count_if(text, [](char character) {
    return character == ',' || character == '[' || character == '{';
  });
  if (value_count > max_values) {
    throw std::runtime_error(fmt::format(
        "the value count exceeds the limit of {} for a file of {} bytes", max_values, text.size()));
  }
}

[[noreturn]] void throw_invalid_value(const char* key, const std::string& text) {
  throw std::runtime_error(fmt::format(R"(invalid value "{}" for the key "{}")",
                                       escape_control_characters(text.substr(0, 64)), key));
}

std::string parse_vf_name(const json& record) {
  return escape_control_characters(record.at("vf").get<std::string>());
}

// Appends the elements of the array port[key], if it exists. Each must have `size` bytes.
template <class Record>
void parse_hex_records(const json& port, const char* key, size_t size,
                       std::vector<Record>& records) {
  if (!port.contains(key)) return;
  for (const json& record : port[key].get_ref<const json::array_t&>()) {
    auto& [vf, bytes] = records.emplace_back();
    vf = parse_vf_name(record);
    const std::string text = record.at("bytes");
    const auto decoded = parse_hex(text);
    if (!decoded || decoded->size() != size) throw_invalid_value("bytes", text);
    std::ranges::copy(*decoded, bytes.begin());
  }
}

void parse_port_state(const json& port, PersistentState& state) {
  using Origin = PersistentState::Alias::Origin;
  for (const json& alias : port.at("aliases").get_ref<const json::array_t&>()) {
    const std::string text = alias.at("guid");
    const std::optional<Guid> guid = parse_guid(text);
    if (!guid) throw_invalid_value("guid", text);
    const Origin origin = alias.at("assigned").get<bool>() ? Origin::assigned : Origin::configured;
    state.aliases.push_back({parse_vf_name(alias), *guid, origin});
  }
  parse_hex_records(port, "requests", kMadSize, state.requests);
  parse_hex_records(port, "connections", PersistentState::Connection::kSizeInJson,
                    state.connections);
}

}  // namespace

State parse_state_json(const std::string& text) {
  try {
    check_json_limits(text);
    const json root = json::parse(text);
    const json& version = root.at("version");
    if (!version.is_number_integer()) throw std::runtime_error(kTruncatedOrCorrupt);
    if (version != 1) {
      throw std::runtime_error("the format is version " + version.dump() +
                               ", and this release reads version 1");
    }
    State state;
    for (const auto& [name, port] : root.at("ports").get_ref<const json::object_t&>()) {
      parse_port_state(port, state[escape_control_characters(name)]);
    }
    return state;
  } catch (const json::exception&) {
    throw std::runtime_error(kTruncatedOrCorrupt);
  }
}

}  // namespace madtun
