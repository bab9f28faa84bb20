// Reads and writes TOML. No other file uses toml++.
#pragma once

#include "config/value.hpp"
#include "control/protocol.hpp"

namespace madtun {

// Returns the top-level table. Throws a ConfigError for the first syntax error.
Value parse_toml(std::string_view text, const std::string& path);

// Returns "[vf.NAME]". A table is written line by line, since toml++ sorts the keys of a whole
// table and cannot write comments.
std::string format_toml_vf_header(const std::string& name, const char* kind = "vf");
// Returns "KEY = VALUE". `value` is a string, an integer, a boolean or an array of those.
std::string format_toml_entry(const std::string& key, const Json& value);

}  // namespace madtun
