// The parser for state.json, the first release's format of the records that are now in state.db.
#pragma once

#include <string>

#include "daemon/state/row.hpp"

namespace madtun {

inline constexpr size_t kMaxStateJsonSize = size_t{256} << 20;

// Throws if `text` is truncated, corrupt, nested too deeply, has too many values or has another
// version. Control characters in names are escaped.
State parse_state_json(const std::string& text);

}  // namespace madtun
