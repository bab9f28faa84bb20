// A guest library's diagnostics on standard error. A tenant cannot trace the service, and the stock
// tools report a refusal like a fabric failure.
#pragma once

#include <string_view>

namespace madtun {

// Sets the level unless `new_level` is negative, and returns it. The initial level is 1 if
// $MADTUN_DEBUG is set, and otherwise 0.
int update_debug_level(int new_level = -1);

// True if standard error is a terminal, or the debug level is above zero. Otherwise a script may be
// parsing standard error.
bool are_diagnostics_enabled();

// Prints `text` as one line if diagnostics are enabled and this process has not printed it before.
void print_once(std::string_view text) noexcept;

}  // namespace madtun
