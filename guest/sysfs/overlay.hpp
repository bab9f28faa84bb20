// A tmpfs over a directory of /sys/class or /dev, in which a guest's entries can be created.
// Programs have those paths compiled in, and sysfs does not allow new files.
#pragma once

#include <filesystem>
#include <functional>
#include <set>
#include <string>

#include "os/fd.hpp"

namespace madtun {

// Stops mounts at `path` from propagating to other namespaces, by making the mount that contains it
// a slave.
void isolate_mount(const std::filesystem::path& path);
// Likewise for all mounts below `sysfs_root`. Throws unless that is a sysfs, since a container's
// image controls what the path refers to.
void isolate_sysfs(const std::filesystem::path& sysfs_root);

// Mounts the file or directory `source` at `target`, without the mounts below it.
void bind_mount(const std::filesystem::path& source, const std::filesystem::path& target);

// Returns an O_PATH descriptor, or an empty Fd if the absolute `path` is missing or has a symbolic
// link in any component. A container's image could point such a link at the host's files.
Fd open_without_symlinks(const std::filesystem::path& path);

std::filesystem::path get_descriptor_path(const Fd& fd);

class Overlay {
 public:
  explicit Overlay(std::filesystem::path directory);
  // Unmounts the tmpfs, unless make_persistent() was called.
  ~Overlay();

  const std::filesystem::path& get_path() const { return path_; }
  // For a class directory: copies each device's symlink, and removes those of removed devices.
  void sync_device_links();
  const std::set<std::string>& get_linked_names() const { return linked_names_; }
  // Bind-mounts each original entry whose name satisfies `is_retained` at its original path.
  void mount_entries(const std::function<bool(const std::string&)>& is_retained);
  // Remounts it read-only, like a container's sysfs, and leaves it mounted for the namespace's
  // lifetime.
  void make_persistent();

 private:
  std::filesystem::path path_;
  Fd original_;
  std::set<std::string> linked_names_;
  bool is_persistent_ = false;
};

}  // namespace madtun
