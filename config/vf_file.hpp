// The stored VFs as a TOML file, which `madtun vf export` prints and `madtun vf apply` reads.
//
// A [vf.NAME] table has the assigned GUID of a VF whose `guid` is "auto" or "sm", so that it can be
// restored. A VF that already has that GUID keeps its stored `guid`, so applying an export changes
// nothing. An [identity.NAME] table has a VF's suspension, and the assigned GUID of a VF that is
// defined in the configuration file or set aside. VFs with `managed_by` are not exported.
#pragma once

#include <string>
#include <string_view>

#include "config/config.hpp"

namespace madtun {

struct VfExport;

VfExport export_vfs(const Config& running);

// Returns the change that makes the stored VFs match `text`. VFs absent from it are removed only
// with `prune`, and never if they have `managed_by`. Throws a ConfigError for errors in the file;
// change_stored_vfs() and assign_identities() detect conflicts between VFs.
StoredChange read_vf_file(std::string_view text, const std::string& path, bool prune,
                          const Config& running);

}  // namespace madtun
