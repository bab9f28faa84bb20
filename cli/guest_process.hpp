// Runs a command as the guest of one or more VFs.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "cli/command.hpp"

namespace madtun {

using Environment = std::map<std::string, std::string>;  // The values, by variable name.

// Returns get_running_vf() for each of the comma-separated `names`, in that order. An empty or
// repeated name is a usage error.
std::vector<VfDetails> get_running_vfs(const Invocation& invocation, const std::string& names);

// Returns the variables that give `vfs` to a process and to the Apptainer containers that it
// starts. A variable that is a list, such as LD_PRELOAD, keeps the entries that it has in this
// process. Throws if this user cannot connect to a VF, or if two VFs have the same device name.
Environment make_guest_environment(const std::vector<VfDetails>& vfs);

// Replaces this process with `command`. It gets those variables, and a mount namespace in which
// `vfs` replace the host's RDMA devices. The process must have only one thread.
//
// `invocation` may have the option kNoNamespaceOption.
[[noreturn]] void exec_as_guest(const Invocation& invocation, const std::vector<VfDetails>& vfs,
                                std::vector<std::string> command);

inline constexpr const char* kNoNamespaceOption = "no-namespace";

}  // namespace madtun
