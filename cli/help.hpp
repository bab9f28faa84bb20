// The help, the manual and the shell completion, generated from the command and key tables.
#pragma once

#include <span>

#include "cli/command.hpp"

namespace madtun {

boost::program_options::options_description make_options_description(const Command& command);
std::string format_command_help(const Command& command);
// Lists the commands whose names start with `prefix`.
void print_overview(const std::string& prefix);

// For scripts/fill-manual. `name` is command-sections (scdoc), or one of command-table,
// service-keys, port-keys and vf-keys (Markdown).
void print_manual_fragment(const std::string& name);

// For packaging/completion.bash. `arguments` is not empty, and ends with the one being completed.
// Prints "files" or "programs" if the shell must complete it, else "list" and one candidate a line.
void print_completions(std::span<const std::string> arguments);

}  // namespace madtun
