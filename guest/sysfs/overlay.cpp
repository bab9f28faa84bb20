#include "guest/sysfs/overlay.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mount.h>
#include <sys/vfs.h>

#include <fstream>

#include "os/files.hpp"

namespace madtun {
namespace {

namespace fs = std::filesystem;

constexpr unsigned long kMountFlags = MS_NOSUID | MS_NODEV | MS_NOEXEC;

}  // namespace

void isolate_mount(const fs::path& path) {
  for (fs::path parent = path; mount(nullptr, parent.c_str(), nullptr, MS_SLAVE, nullptr) < 0;
       parent = parent.parent_path()) {
    // EINVAL means that `parent` is not a mount point.
    if (errno != EINVAL || !parent.has_relative_path())
      throw_errno("cannot isolate " + path.string());
  }
}

void isolate_sysfs(const fs::path& sysfs_root) {
  struct statfs filesystem{};
  if (fs::is_symlink(sysfs_root) || statfs(sysfs_root.c_str(), &filesystem) < 0 ||
      filesystem.f_type != SYSFS_MAGIC) {
    throw std::runtime_error(sysfs_root.string() + " is not sysfs");
  }
  if (mount(nullptr, sysfs_root.c_str(), nullptr, MS_SLAVE | MS_REC, nullptr) < 0) {
    throw_errno("cannot isolate " + sysfs_root.string());
  }
}

void bind_mount(const fs::path& source, const fs::path& target) {
  if (mount(source.c_str(), target.c_str(), nullptr, MS_BIND, nullptr) < 0) {
    throw_errno("cannot mount " + source.string() + " on " + target.string());
  }
}

Fd open_without_symlinks(const fs::path& path) {
  Fd fd(open(path.c_str(), O_PATH | O_CLOEXEC));
  return fd && fs::read_symlink(get_descriptor_path(fd)) == path ? std::move(fd) : Fd();
}

fs::path get_descriptor_path(const Fd& fd) { return "/proc/self/fd/" + std::to_string(fd.get()); }

Overlay::Overlay(fs::path directory)
    : path_(std::move(directory)),
      original_(open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC),
                "cannot open " + path_.string()) {
  if (mount("madtun", path_.c_str(), "tmpfs", kMountFlags, "mode=755") < 0) {
    throw_errno("cannot mount over " + path_.string());
  }
}

Overlay::~Overlay() {
  if (!is_persistent_) umount2(path_.c_str(), MNT_DETACH);
}

void Overlay::sync_device_links() {
  std::set<std::string> current_names;
  std::error_code ignored_error;
  for (const auto& entry : fs::directory_iterator(get_descriptor_path(original_), ignored_error)) {
    const fs::path target = fs::read_symlink(entry.path(), ignored_error);
    if (target.empty()) continue;
    const std::string name = entry.path().filename();
    current_names.insert(name);
    if (!linked_names_.contains(name)) fs::create_symlink(target, path_ / name, ignored_error);
  }
  for (const std::string& name : linked_names_) {
    if (!current_names.contains(name)) fs::remove(path_ / name, ignored_error);
  }
  linked_names_ = std::move(current_names);
}

void Overlay::mount_entries(const std::function<bool(const std::string&)>& is_retained) {
  for (const auto& entry : fs::directory_iterator(get_descriptor_path(original_))) {
    if (entry.is_symlink() || !is_retained(entry.path().filename())) continue;
    const fs::path mount_point = path_ / entry.path().filename();
    if (entry.is_directory()) {
      make_directories(mount_point);
    } else {
      std::ofstream(mount_point).close();
    }
    if (mount(entry.path().c_str(), mount_point.c_str(), nullptr, MS_BIND | MS_REC, nullptr) < 0) {
      throw_errno("cannot mount " + mount_point.string());
    }
  }
}

void Overlay::make_persistent() {
  constexpr unsigned long kReadOnly = MS_REMOUNT | MS_BIND | MS_RDONLY | kMountFlags;
  if (mount(nullptr, path_.c_str(), nullptr, kReadOnly, nullptr) < 0) {
    throw_errno("cannot make " + path_.string() + " read-only");
  }
  is_persistent_ = true;
}

}  // namespace madtun
