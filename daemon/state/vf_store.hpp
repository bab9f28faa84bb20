// vfs.json and its copy, vfs.json.backup, which replaces it if it is deleted. Every call may block
// on the disk. Not thread-safe.
#pragma once

#include <optional>
#include <set>
#include <string>

#include "config/config.hpp"
#include "os/files.hpp"

namespace madtun {

class VfStore {
 public:
  VfStore(std::string directory, DirectoryLock& lock);

  // Returns the records of vfs.json, or of the backup if it is missing. Call once, at startup.
  VfRecords load();
  // Returns the names in suspended.json, which the next write() renames.
  std::set<std::string> load_suspended_names();

  // Returns the records if another program has changed vfs.json, and throws if it has corrupted the
  // file. A missing file is not a change, so that it never means the deletion of every VF.
  std::optional<VfRecords> read_external_change();
  // Throws if read_external_change() throws or returns records.
  void require_unchanged();
  // Permits write() to replace the content that read_external_change() last returned.
  void accept_external_change() { text_ = external_text_; }

  // Writes each file whose content would change. If vfs.json is not unchanged, this writes only
  // the backup, and throws.
  void write(const Config& config);

 private:
  void write_backup(const std::string& text) const;

  std::string path_, backup_path_, suspended_path_;
  DirectoryLock& lock_;
  std::optional<std::string> text_;  // Of vfs.json when it was last loaded or written.
  std::string external_text_;
  bool is_missing_ = false;  // At the last read.
};

}  // namespace madtun
