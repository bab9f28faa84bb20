// The sockets and directories in runtime_dir. These functions access only the file system, and may
// block.
#pragma once

#include "config/config.hpp"
#include "os/unix_socket.hpp"

namespace madtun {

using VfListeners = std::map<std::string, std::unique_ptr<UnixListener>>;  // By VF name.

VfListeners create_vf_listeners(const std::string& runtime_dir,
                                const std::vector<std::string>& vf_names);
// Also removes the socket's directory, if it is then empty.
void remove_vf_listener(std::unique_ptr<UnixListener> listener, const std::string& path);
// Removes the directories of VFs that left the configuration while the service was stopped. Their
// sysfs files may still show the state ACTIVE.
void remove_stale_vf_directories(const Config& config);
// Sets the owner of each socket that has one in either configuration. Other sockets are not
// changed, because the service may lack the privilege to do so.
void set_socket_owners(const Config& old_config, const Config& new_config);

}  // namespace madtun
