#include "cli/trace/record_json.hpp"

#include <algorithm>
#include <charconv>

#include "control/json.hpp"

namespace madtun {
namespace {

struct FieldInfo {
  std::string name;
  std::string prefix;  // The quoted name, between a comma and a colon.
  bool is_optional;
  bool is_in_event;
  void (*assign)(TraceRecord&, const Json&);
};

using RecordFields = decltype(std::declval<TraceRecord&>().fields());
constexpr size_t kFieldCount = std::tuple_size_v<RecordFields>;

const std::vector<FieldInfo>& get_field_infos() {
  static const std::vector<FieldInfo> infos = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
    std::string_view names = TraceRecord::kFieldNames;
    const auto make_info = [&]<size_t kField>() {
      using Field = std::remove_reference_t<std::tuple_element_t<kField, RecordFields>>;
      const std::string name = pop_field_name(names);
      return FieldInfo{name, ",\"" + name + "\":", Optional<Field>,
                       Optional<Field> || name == "time" || name == "port",
                       [](TraceRecord& record, const Json& value) {
                         std::get<kField>(record.fields()) = parse_message<Field>(value);
                       }};
    };
    return std::vector{make_info.template operator()<kIndex>()...};
  }(std::make_index_sequence<kFieldCount>());
  return infos;
}

void append_json_string(std::string& output, const std::string& text) {
  const auto is_plain = [](char character) {
    return character >= ' ' && character <= '~' && character != '"' && character != '\\';
  };
  if (std::ranges::all_of(text, is_plain)) {
    output.append(1, '"').append(text).append(1, '"');
  } else {
    output += Json(text).dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
  }
}

template <class T>
void append_json_value(std::string& output, const T& value) {
  if constexpr (Optional<T>) {
    value ? append_json_value(output, *value) : void(output += "null");
  } else if constexpr (std::same_as<T, bool>) {
    output += value ? "true" : "false";
  } else if constexpr (std::is_arithmetic_v<T>) {
    std::array<char, 32> digits;
    output.append(digits.begin(), std::to_chars(digits.begin(), digits.end(), value).ptr);
  } else if constexpr (DecimalId<T>) {
    append_json_value(output, value.value());
  } else if constexpr (std::same_as<T, std::string>) {
    append_json_string(output, value);
  } else if constexpr (std::same_as<T, Mad>) {
    output.append(1, '"').append(to_hex(value.bytes())).append(1, '"');
  } else if constexpr (std::same_as<T, CommId>) {
    append_json_string(output, format_hex(value.value(), 8));
  } else {
    append_json_string(output, to_string(value));
  }
}

// Assigns the scalar members of the top-level object, and ignores unknown keys.
class RecordParser final : public nlohmann::json_sax<Json> {
 public:
  bool null() override { return true; }
  bool boolean(bool value) override { return assign_field(value); }
  bool number_integer(int64_t value) override { return assign_field(value); }
  bool number_unsigned(uint64_t value) override { return assign_field(value); }
  bool number_float(double value, const std::string& /*text*/) override {
    return assign_field(value);
  }
  bool string(std::string& value) override { return assign_field(std::move(value)); }
  bool binary(Json::binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*size*/) override { return depth_++ == 0 || !is_known_field(); }
  bool start_array(size_t /*size*/) override { return depth_++ != 0 && !is_known_field(); }
  bool end_object() override { return --depth_ >= 0; }
  bool end_array() override { return --depth_ >= 0; }
  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::detail::exception& /*error*/) override {
    return false;
  }

  // The search starts after the previous key, since the keys are normally in order.
  bool key(std::string& name) override {
    if (depth_ != 1) return true;
    const size_t start = is_known_field() ? index_ + 1 : 0;
    for (size_t offset = 0; offset < kFieldCount; ++offset) {
      index_ = (start + offset) % kFieldCount;
      if (infos_[index_].name == name) return true;
    }
    index_ = kFieldCount;
    return true;
  }

  bool has_mandatory_fields() const {
    for (size_t index = 0; index < kFieldCount; ++index) {
      const FieldInfo& info = infos_[index];
      if (!is_assigned_[index] && !info.is_optional && (info.is_in_event || !record.event) &&
          info.name != "mad") {
        return false;
      }
    }
    return true;
  }

  TraceRecord record;

 private:
  bool is_known_field() const { return index_ < kFieldCount; }
  bool assign_field(const Json& value) {
    if (!is_known_field()) return true;
    infos_[index_].assign(record, value);
    return is_assigned_[index_] = true;
  }

  const std::vector<FieldInfo>& infos_ = get_field_infos();
  std::array<bool, kFieldCount> is_assigned_{};
  size_t index_ = kFieldCount;
  int depth_ = 0;
};

}  // namespace

void append_record_fields(std::string& output, const TraceRecord& record, bool is_for_capture) {
  const FieldInfo* next_info = get_field_infos().data();
  bool is_first = true;
  const auto append_field = [&]<class Field>(const Field& field) {
    const FieldInfo& info = *next_info++;
    bool is_null = record.event && !info.is_in_event;
    if constexpr (Optional<Field>) is_null = !field;
    if (is_for_capture && (is_null || std::same_as<Field, Mad>)) return;
    output.append(info.prefix, std::exchange(is_first, false) ? 1 : 0);
    is_null ? void(output += "null") : append_json_value(output, field);
  };
  std::apply([&](const auto&... fields) { (append_field(fields), ...); }, record.fields());
}

std::optional<TraceRecord> parse_record_json(std::string_view text) {
  constexpr double kMaxTime = 1e11;
  RecordParser parser;
  try {
    if (!Json::sax_parse(text, &parser) || !parser.has_mandatory_fields()) return std::nullopt;
  } catch (const Json::exception&) {
    return std::nullopt;
  }
  if (parser.record.time < 0 || parser.record.time > kMaxTime) return std::nullopt;
  return std::move(parser.record);
}

}  // namespace madtun
