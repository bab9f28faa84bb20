// A directory that only the service can write, and that an Owner can read.
//
// The service's user must own it, because the service has no capability to write other users'
// files. The Owner's group is therefore the directory's group, and its user an entry of the ACL.
#pragma once

#include <string>

#include "config/owner.hpp"

namespace madtun {

// The parent of `path` must exist. If this throws, no other user can read the directory.
void create_private_directory(const std::string& path, const Owner& owner);
// Returns whether `path` has exactly the permissions that create_private_directory() sets.
bool is_private_directory(const std::string& path, const Owner& owner);

}  // namespace madtun
