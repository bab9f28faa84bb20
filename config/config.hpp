// The service's configuration: the TOML file, and the VFs stored by commands.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "config/owner.hpp"
#include "config/stored_vfs.hpp"
#include "control/failure.hpp"
#include "control/protocol.hpp"
#include "mad/port.hpp"
#include "os/spinner.hpp"
#include "policy/policy.hpp"

namespace madtun {

inline constexpr size_t kMaxConfigSize = size_t{1} << 20;
inline constexpr size_t kMaxVfs = 4096;
inline constexpr size_t kMaxNameLength = 64;  // Of a VF or a port.

struct PortConfig {
  std::string name;
  PortName hardware;  // Unresolved: `device` is a name, a PCI address, a GUID or empty.
  PortPolicy policy;
  std::string sa_key_file;
  std::chrono::microseconds busy_poll = Spinner::kDefaultTime;

  bool operator==(const PortConfig&) const = default;
};

struct VfConfig {
  VfPolicy policy;
  std::string port;
  Owner owner;
  std::string managed_by;  // The program that created it, or empty.
  bool is_stored = false;
};

struct Config {
  std::string path;
  std::string runtime_dir = kDefaultRuntimeDir;
  std::string state_dir = "/var/lib/madtun";
  Owner control_group, monitor_group;
  uint32_t max_memory_mib = PortPolicy().max_memory >> 20;  // Divided equally among ports.
  uint32_t history_mib = 128;                               // Zero disables the history and traces.
  std::string cdi_file;                                     // Empty disables the CDI spec.
  std::vector<PortConfig> ports;                            // Never empty.
  std::vector<VfConfig> vfs;                                // `port` is always set.
  std::vector<std::string> warnings;
  bool is_file_empty = false;  // The file has no key and no table.

  // A valid stored VF is also in `vfs`. An invalid one is in `invalid_vfs` instead ("set aside" in
  // the output): it stays stored, but does not run.
  StoredVfs stored;
  std::map<std::string, std::string> invalid_vfs;  // Name to errors, one per line.
  VfIdentities identities;
  std::set<std::string> suspended;  // Names of file and stored VFs, derived from `identities`.

  // Both return null if no VF has that name.
  const VfConfig* find_vf(const std::string& name) const;
  const StoredVf* find_stored_vf(const std::string& name) const;
};

// what() has one line per error, with the file, the line, the value and the expected form.
struct ConfigError : Failure {
  explicit ConfigError(const std::string& errors) : Failure(kInvalid, errors) {}
};

Config parse_config(std::string_view text, const std::string& path);
Config read_config(const std::string& path);
// Parses and validates stored VFs like those of the file. An invalid one goes to invalid_vfs. One
// with no `port` stays on the port of its identity.
Config add_stored_vfs(Config config, const StoredVfs& stored);

// A command's modification of the stored VFs.
struct StoredChange {
  // An [identity.NAME] table of an export.
  struct RestoredIdentity {
    Guid guid;  // Zero retains the current one.
    std::optional<bool> suspended;
    std::string owner_ids;  // With pkeys_crc, selects the VF if none of that name runs yet.
    uint32_t pkeys_crc = 0;
  };

  std::set<std::string> removed;  // Also deletes the identities of absent VFs with these names.
  StoredVfs written;              // Inserted, or replaced by name.
  std::map<std::string, std::string>
      source_locations;               // VF name to its "FILE:LINE: " prefix, if it is from a file.
  std::set<std::string> unvalidated;  // Written VFs that are set aside if they are invalid.
  std::map<std::string, RestoredIdentity> restored;

  // Returns the names of the written VFs that must be valid.
  std::set<std::string> get_validated_names() const;
};
// Validates only the written VFs, against the running ones, so that a command cannot invalidate
// another VF. Throws a ConfigError if a written VF is invalid.
Config change_stored_vfs(Config config, const StoredChange& change);

struct Change;
// Returns the differences between two configurations, removals first.
std::vector<Change> diff_configs(const Config& before, const Config& after);

// Joins the lines of a ConfigError with semicolons.
std::string join_error_lines(const std::string& errors);

}  // namespace madtun
