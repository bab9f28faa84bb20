// The mount namespace of a command that runs as a guest.
#pragma once

#include <vector>

#include "control/messages.hpp"
#include "guest/sysfs/expose_vfs.hpp"

namespace madtun {

enum class NamespaceKind : uint8_t { none, mount, user_and_mount };

// Moves this process to a new mount namespace, and for an ordinary user also to a user namespace in
// which it has the same UID and GID. Returns `none`, and changes nothing, if the host forbids that.
NamespaceKind enter_guest_namespace();

// In that namespace, replaces the host's RDMA devices and its libibumad. `guest_vfs` corresponds to
// `vfs`.
void replace_host_devices(const std::vector<VfDetails>& vfs, const std::vector<GuestVf>& guest_vfs);

// Whether this process may open a node through which MADs or connections bypass its VFs.
bool can_open_host_devices();

}  // namespace madtun
