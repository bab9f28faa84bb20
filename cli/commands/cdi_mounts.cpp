#include "cli/commands/cdi_mounts.hpp"

#include <fcntl.h>
#include <sys/mount.h>
#include <unistd.h>

#include <vector>

namespace madtun {
namespace {

// Containers that have the directory keep their own mount of it.
void remove_mount_point(const std::filesystem::path& path) {
  while (umount2(path.c_str(), MNT_DETACH | UMOUNT_NOFOLLOW) == 0) {
  }
  if (rmdir(path.c_str()) < 0 && errno != ENOENT) throw_errno("cannot remove " + path.string());
}

}  // namespace

CdiMounts::CdiMounts(const std::string& runtime_dir, const std::string& mount_dir)
    : source_dir_(runtime_dir + "/vf"),
      target_dir_(mount_dir + "/vf"),
      lock_(mount_dir, 0755, "madtun cdi --maintain") {
  make_directories(target_dir_, 0711);
}

void CdiMounts::mount_vf(const std::string& vf) const {
  constexpr int kFlags = O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC;
  const std::string operation = "cannot mount " + (source_dir_ / vf).string();
  const Fd parent(open(source_dir_.c_str(), kFlags), operation);
  const Fd source(openat(parent.get(), vf.c_str(), kFlags), operation);
  const std::string source_path = "/proc/self/fd/" + std::to_string(source.get());
  const std::filesystem::path target = target_dir_ / vf;
  std::error_code ignored;
  if (std::filesystem::equivalent(source_path, target, ignored)) return;
  remove_mount_point(target);
  make_directories(target);
  if (mount(source_path.c_str(), target.c_str(), nullptr, MS_BIND, nullptr) < 0) {
    throw_errno(operation);
  }
}

void CdiMounts::unmount_all_except(const std::set<std::string>& vfs) const {
  std::vector<std::filesystem::path> paths;
  for (const auto& entry : std::filesystem::directory_iterator(target_dir_)) paths.push_back(entry);
  for (const std::filesystem::path& path : paths) {
    if (!vfs.contains(path.filename())) remove_mount_point(path);
  }
}

}  // namespace madtun
