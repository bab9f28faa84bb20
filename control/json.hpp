// The only conversions between message structs and JSON.
//
// `Json(message)` serializes, and `parse_message<T>(json)` parses. The library converts strings,
// booleans, vectors and maps, and finds the functions here by ADL for other types.
#pragma once

#include <nlohmann/json.hpp>

#include <utility>

#include "control/protocol.hpp"
#include "mad/cm.hpp"
#include "mad/text.hpp"

namespace madtun {

// The library's own conversion is a bare cast: it wraps 256 to a byte's 0, and is undefined for
// 1e128. This throws as the library does for a wrong type, so one handler serves both.
template <class Integer>
Integer parse_json_integer(const Json& value) {
  const bool is_in_range =
      value.is_number_unsigned()
          ? std::in_range<Integer>(value.get<uint64_t>())
          : value.is_number_integer() && std::in_range<Integer>(value.get<int64_t>());
  if (is_in_range) return value.get<Integer>();
  constexpr int kNumberOverflow = 406;
  throw Json::out_of_range::create(kNumberOverflow, "expected an integer in range", &value);
}

// Identifiers are formatted as rdma-core's tools print them. An invalid one parses as zero.
template <class Id>
concept HexId = std::same_as<Id, Guid> || std::same_as<Id, Tid> || std::same_as<Id, Pkey>;
template <class Id>
concept DecimalId = std::same_as<Id, Lid> || std::same_as<Id, Vlan>;

void to_json(Json& json, const HexId auto& id) { json = to_string(id); }
void to_json(Json& json, const DecimalId auto& id) { json = id.value(); }
inline void to_json(Json& json, const CommId& id) { json = format_hex(id.value(), 8); }
inline void to_json(Json& json, const Gid& gid) { json = to_string(gid); }
inline void to_json(Json& json, const Mad& mad) { json = to_hex(mad.bytes()); }

template <class Id>
  requires HexId<Id> || std::same_as<Id, CommId>
void from_json(const Json& json, Id& id) {
  id = Id(static_cast<decltype(id.value())>(parse_number(json.get<std::string>()).value_or(0)));
}
template <DecimalId Id>
void from_json(const Json& json, Id& id) {
  id = Id(parse_json_integer<uint16_t>(json));
}
inline void from_json(const Json& json, Gid& gid) {
  gid = parse_gid(json.get<std::string>()).value_or(Gid());
}
inline void from_json(const Json& json, Mad& mad) {
  mad = Mad(parse_hex(json.get<std::string>()).value_or(std::vector<uint8_t>()));
}

template <class T>
concept Message = requires { T::kFieldNames; };
template <class T>
concept Optional = std::same_as<T, std::optional<typename T::value_type>>;

// Removes the first name from a list such as "port, class_", and returns its JSON key.
std::string pop_field_name(std::string_view& names);

template <class T>
Json field_to_json(const T& value) {
  if constexpr (Optional<T>) {
    return value ? Json(*value) : Json();
  } else {
    return value;
  }
}

// Null parses as the default. A value of the wrong type, or out of range, throws Json::exception.
template <class T>
T parse_message(const Json& json) {
  if (json.is_null()) return T();
  if constexpr (Optional<T>) {
    return parse_message<typename T::value_type>(json);
  } else if constexpr (std::integral<T> && !std::same_as<T, bool>) {
    return parse_json_integer<T>(json);
  } else {
    return json.get<T>();
  }
}

template <Message T>
void to_json(Json& json, const T& message) {
  json = Json::object();
  if constexpr (requires { typename T::Base; }) to_json<typename T::Base>(json, message);
  std::string_view names = T::kFieldNames;
  const auto write_field = [&](const auto& field) {
    json[pop_field_name(names)] = field_to_json(field);
  };
  std::apply([&](const auto&... fields) { (write_field(fields), ...); }, message.fields());
}

template <Message T>
void from_json(const Json& json, T& message) {
  if constexpr (requires { typename T::Base; }) from_json<typename T::Base>(json, message);
  const auto& object = json.get_ref<const Json::object_t&>();
  std::string_view names = T::kFieldNames;
  const auto read_field = [&]<class Field>(Field& field) {
    const auto entry = object.find(pop_field_name(names));
    if (entry != object.end()) field = parse_message<Field>(entry->second);
  };
  std::apply([&](auto&... fields) { (read_field(fields), ...); }, message.fields());
}

}  // namespace madtun
