// Bind mounts of the VFs' socket directories, at paths that only root can change.
//
// A container runtime resolves a spec's paths as root. The service's user owns the runtime
// directory, and could replace a VF's directory with a symlink to any directory of the host. A bind
// mount refers to the inode that was checked, whatever happens to its path afterwards.
#pragma once

#include <filesystem>
#include <set>
#include <string>

#include "os/files.hpp"

namespace madtun {

class CdiMounts {
 public:
  // `mount_dir` gets the layout of `runtime_dir`. Throws if another process uses it.
  CdiMounts(const std::string& runtime_dir, const std::string& mount_dir);

  // Mounts the VF's current directory, unless it is mounted already. `vf` must be a single path
  // component. Throws if the directory is missing or is reached through a symlink.
  void mount_vf(const std::string& vf) const;
  void unmount_all_except(const std::set<std::string>& vfs) const;

 private:
  std::filesystem::path source_dir_, target_dir_;
  DirectoryLock lock_;
};

}  // namespace madtun
