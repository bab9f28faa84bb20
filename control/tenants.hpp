// The messages of `madtun vf suspend`, `resume`, `export` and `apply`.
#pragma once

#include "control/messages.hpp"

namespace madtun {

struct VfSuspendRequest {
  std::string vf;
  MADTUN_REQUEST("vf suspend", Changes, vf)
};

struct VfResumeRequest {
  std::string vf;
  MADTUN_REQUEST("vf resume", Changes, vf)
};

struct ExportedVf {
  std::string name;
  Json keys;  // The explicitly set keys and the GUID, as in the configuration file.
  bool suspended = false, set_aside = false;
  MADTUN_FIELDS(name, keys, suspended, set_aside)
};

struct ExportedIdentity {
  std::string name;
  OptionalText guid;  // Set if it is assigned, and is not among the keys of an ExportedVf.
  bool suspended = false;
  std::string owner_ids;  // "UID:GID". Empty if it and pkeys_crc are unknown.
  uint32_t pkeys_crc = 0;
  MADTUN_FIELDS(name, guid, suspended, owner_ids, pkeys_crc)
};

struct VfExport {
  Rows<ExportedVf> vfs;
  Rows<ExportedIdentity> identities;
  MADTUN_FIELDS(vfs, identities)
};

struct VfExportRequest {
  MADTUN_REQUEST("vf export", VfExport)
  MADTUN_OPEN_TO_MONITORS
};

// The request's body is the file.
struct VfApplyRequest {
  std::string path;  // Used only in error messages.
  bool dry_run = false, prune = false;
  MADTUN_REQUEST("vf apply", Changes, path, dry_run, prune)
};

}  // namespace madtun
