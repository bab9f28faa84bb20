#include "control/json.hpp"

#include <algorithm>

#include "control/failure.hpp"

namespace madtun {

std::string to_json_line(const Json& message) {
  return message.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string make_result_line(const Json& result) {
  std::string line = R"({"result":)" + to_json_line(result);
  line.insert(line.size() - 1, "}");
  return line;
}

Json make_error_object(const std::exception& error) {
  return {{"error", error.what()}, {"code", Failure::from_exception(error).code}};
}

std::string make_error_line(const std::exception& error) {
  return to_json_line(make_error_object(error));
}

std::string pop_field_name(std::string_view& names) {
  std::string_view name = names.substr(0, names.find(','));
  names.remove_prefix(std::min(names.find_first_not_of(", ", name.size()), names.size()));
  if (name.ends_with('_')) name.remove_suffix(1);
  return std::string(name);
}

}  // namespace madtun
