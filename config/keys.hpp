// The tables of configuration keys.
//
// A key is defined only by its row in keys.cpp. `parse` reads the TOML file and stored VFs. `print`
// produces `vf show`, the changes that a reload reports and the default in the manual. The flags of
// `vf add` and `vf set`, the man page and the reference use `name` and `help`. Rules that involve
// several keys are in config.cpp.
#pragma once

#include <nlohmann/json.hpp>

#include <functional>
#include <string>
#include <vector>

#include "config/config.hpp"
#include "config/value.hpp"

namespace madtun {

// The syntax of a value, and its conversion to and from a field of Target.
template <class Target>
struct ValueFormat {
  std::string value_name;     // For a flag's help. Ends in ",..." for a list.
  std::string expected_form;  // Follows "expected" in an error message.
  // Throws InvalidValue.
  std::function<void(const Value& value, Target& target)> parse;
  // Returns a value that `parse` accepts, or null if the key is unset and has no default.
  std::function<Json(const Target& target)> print;
};

template <class Target>
struct Key {
  std::string name;
  std::string help;
  ValueFormat<Target> format;
};

template <class Target>
using Keys = std::vector<Key<Target>>;

const Keys<Config>& get_service_keys();
const Keys<PortConfig>& get_port_keys();
const Keys<VfConfig>& get_vf_keys();

// Returns every key that has a value, including defaults.
template <class Target>
Json keys_to_json(const Keys<Target>& keys, const Target& target) {
  Json table = Json::object();
  for (const Key<Target>& key : keys) {
    if (Json value = key.format.print(target); !value.is_null()) table[key.name] = std::move(value);
  }
  return table;
}

bool is_list_key(std::string_view name);
// Returns the stored VF's settings, without validating them.
Json settings_to_json(const StoredVf& vf);
// Returns every key with its help and its default, as commented-out TOML.
std::string describe_keys();

}  // namespace madtun
