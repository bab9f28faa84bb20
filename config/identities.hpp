// Matches each VF of a configuration to its VfIdentity.
//
// A VF keeps its identity while it stays in the file, or stays stored, whatever else changes. That
// includes a stored VF that is set aside. Deleting a stored VF deletes its identity.
//
// The identity of a VF that leaves the file is retained for kIdentityRetention. It passes only to a
// VF with the same name, owner and P_Keys. So does the identity of a VF that moves between the file
// and the store. One name can therefore have several identities, of which at most one is in use.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <set>
#include <string>

#include "config/config.hpp"

namespace madtun {

inline constexpr std::chrono::seconds kIdentityRetention = std::chrono::weeks(1);

// Updates `config.identities`, and derives from them `config.suspended` and each VF's `instance`,
// `assigned_guid` and `suspended`. If a VF's GUID is reserved for another VF, this throws a
// ConfigError; but a stored VF that is not in `changed_vfs` is set aside instead.
void assign_identities(Config& config, const std::set<std::string>& changed_vfs, int64_t unix_time,
                       const std::function<uint64_t()>& generate_random);

// Returns the identity of the VF `name`: that of the file's VF, else of the stored VF, else of an
// absent VF. If there is none, it adds one that passes to the next VF of that name.
VfIdentity& get_or_add_identity(Config& config, const std::string& name);

// Returns whether the identity's VF is in `config.vfs`. Valid after assign_identities().
inline bool is_identity_in_use(const VfIdentity& identity, const Config& config) {
  return identity.absent_since == 0 &&
         !(identity.is_stored && config.invalid_vfs.contains(identity.name));
}

}  // namespace madtun
