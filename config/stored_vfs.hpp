// The format of vfs.json, which has one record for each VF: its identity and, for a VF created by
// `madtun vf add`, its unparsed settings. Each record has a checksum.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "mad/ids.hpp"

namespace madtun {

// Twice kMaxVfs, since invalid VFs stay stored.
inline constexpr size_t kMaxStoredVfs = 8192;
inline constexpr size_t kMaxVfsFileSize = size_t{16} << 20;

struct StoredVf {
  std::string name;
  std::map<std::string, std::string> settings;  // Key to value. A list is comma-separated.
  // Its `pkeys` was added by the migration from format 1, where 0x7fff was the default.
  bool has_migrated_pkeys = false;
  std::string lease{};  // If set, the VF is deleted when this lease of `madtun run` expires.
  bool operator==(const StoredVf&) const = default;
};
using StoredVfs = std::vector<StoredVf>;  // Ordered by last change, oldest first.

// The state that stays with a VF across changes, ports and restarts. See identities.hpp.
struct VfIdentity {
  std::string name;
  bool is_stored = false;  // It belongs to the StoredVf of this name, not to a VF of the file.
  uint64_t instance = 0;   // See VfPolicy::instance. Zero if the VF has not run with this record.
  Guid guid;               // Zero if the VF has none, or the SM has yet to assign one.
  bool is_guid_assigned = false;  // The VF's `guid` is "auto" or "sm".
  bool suspended = false;
  std::string port;    // The name of its [port] table.
  std::string device;  // The port that the table selected, such as "mlx5_0/1".
  // These two recognise a VF that returns.
  std::string owner;  // "UID:GID", with either part empty if it is not set.
  uint32_t pkeys_crc = 0;
  int64_t absent_since = 0;  // The Unix time at which it left the file, or zero.

  bool operator==(const VfIdentity&) const = default;
};
using VfIdentities = std::vector<VfIdentity>;

struct VfRecords {
  StoredVfs stored;
  VfIdentities identities;
};

// The only valid control character is a tab in a value, so a VF with any other is invalid anyway.
// After this escaping, its name and keys are safe to print, and the name can be typed to delete it.
StoredVf escape_stored_vf(const StoredVf& vf);

std::string get_stored_vfs_path(const std::string& state_dir);
// Returns the content of vfs.json, with `separator` between records. Throws if parse_vf_records()
// would reject it for its size.
std::string format_vf_records(const StoredVfs& stored, const VfIdentities& identities,
                              const char* separator = "\n");
// Throws if `text` is truncated or corrupt, exceeds a limit or has an unknown format version. A
// record without a checksum, as in format 1 or after an edit, is accepted.
VfRecords parse_vf_records(const std::string& text);
// Parses suspended.json, which accompanied format 1. Throws as parse_vf_records() does.
std::set<std::string> parse_suspended_names(const std::string& text);

}  // namespace madtun
