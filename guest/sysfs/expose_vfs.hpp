// Replaces the host's RDMA devices with a guest's VFs, in one mount namespace.
//
// `root` is the canonical path of the guest's root directory in the caller's namespace.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <vector>

#include "guest/link.hpp"

namespace madtun {

struct GuestVf {
  std::filesystem::path socket;  // In the caller's namespace.
  std::filesystem::path socket_in_guest;
  std::optional<Adapter> adapter;  // Empty if the VF is unreachable, and has no sysfs files.
  std::string error_message;       // Why `adapter` is empty.
};

// Sets each VF's `adapter`, with its name in the guest. Throws if two names conflict.
void query_adapters(std::vector<GuestVf>& vfs);

// Returns the sysfs directory of each adapter whose uverbs node the guest has, by that node's name.
std::map<std::string, std::filesystem::path> find_guest_adapters(const std::filesystem::path& root);

// Hides the nodes of /dev/infiniband whose names do not satisfy `is_retained`, and any node that is
// added later.
void hide_device_nodes(const std::filesystem::path& root,
                       const std::function<bool(const std::string&)>& is_retained);

// Afterwards /sys/class/infiniband lists only `vfs` and the adapters of find_guest_adapters(), and
// kSocketListFile exists. If this throws, the guest's sysfs is unchanged. Returns a warning for
// each VF that has no entry.
std::vector<std::string> expose_vfs(const std::filesystem::path& root,
                                    const std::vector<GuestVf>& vfs);

}  // namespace madtun
