// The VFs of a guest process, as a list of socket paths.
//
// A list is stored in two ways, in the same format: in $MADTUN_SOCKET, and in a file of the guest's
// mount namespace. The file reaches a process that has lost its environment, or never had it, as
// under `podman exec`.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace madtun {

inline constexpr const char* kSocketVariable = "MADTUN_SOCKET";
// A class directory is the only mount point that a host and every container have in common.
inline constexpr const char* kSocketListFile = "/sys/class/infiniband_mad/madtun/sockets";

// The separator is a colon. Each path after the first must be absolute, so that a path may itself
// contain a colon. Throws if the paths cannot be represented.
std::string format_socket_list(const std::vector<std::string>& sockets);
std::vector<std::string> parse_socket_list(std::string_view text);

// Returns the sockets of this process's VFs, in the order of their default device names. Throws if
// it has none.
//
// The variable overrides the file, unless it names only sockets that are in the file. Each CDI
// device sets the variable to its own socket, and a runtime keeps only the last value.
std::vector<std::string> list_vf_sockets();

}  // namespace madtun
