// Declarations shared by the files of `madtun doctor`.
#pragma once

#include <filesystem>

#include "cli/command.hpp"

namespace madtun {

int run_probe(const Invocation& invocation);
// Returns the problems with the VFs of this host's libvirt domains.
CheckResults check_domains(const Invocation& invocation);

// Returns the directory that contains the host's sys and dev.
std::filesystem::path get_host_root(const Invocation& invocation);
// Returns an empty string if the file cannot be read.
std::string read_first_line(const std::filesystem::path& path);
size_t count_problems(const CheckResults& results);
// The last line is the number of problems.
void print_check_results(const CheckResults& results);

}  // namespace madtun
