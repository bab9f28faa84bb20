// madtun-idmap-hook: lets a container that has a user namespace open its VF.
//
// A pod opens the VF's socket through a supplementary group. With `hostUsers: false`, the host sees
// that group under another ID, which the kubelet selects after the claim is prepared. So this hook
// covers the runtime's bind mount of the VF's directory with an ID-mapped one.
//
// The claim's CDI spec lists it as a createRuntime hook. The runtime runs such a hook as root in
// its own namespaces, after the container's mounts are created and before pivot_root.
#include <fcntl.h>
#include <linux/openat2.h>
#include <nlohmann/json.hpp>
#include <sched.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "os/fd.hpp"
#include "os/printable.hpp"

namespace madtun {
namespace {

namespace fs = std::filesystem;

fs::path get_process_path(pid_t pid) { return "/proc/" + std::to_string(pid); }

Fd open_path(const fs::path& path, int flags = O_RDONLY) {
  return {open(path.c_str(), flags | O_CLOEXEC), "cannot open " + path.string()};
}

// Returns the ID that `group` of the user namespace of `process` has in this process's namespace.
uint64_t get_outer_group(const fs::path& process, uint64_t group) {
  std::ifstream gid_map(process / "gid_map");
  for (uint64_t inner = 0, outer = 0, count = 0; gid_map >> inner >> outer >> count;) {
    if (group >= inner && group < inner + count) return outer + (group - inner);
  }
  throw std::runtime_error("the container's user namespace has no group " + std::to_string(group) +
                           "; give madtun-dra a lower --group");
}

void write_id_map(const fs::path& path, uint64_t inner, uint64_t outer) {
  const std::string line = std::to_string(inner) + " " + std::to_string(outer) + " 1\n";
  if (write(open_path(path, O_WRONLY).get(), line.data(), line.size()) < 0) {
    throw_errno("cannot write " + path.string());
  }
}

// Returns a user namespace that maps `user` to itself and `group` to `outer_group`.
Fd create_user_namespace(uid_t user, uint64_t group, uint64_t outer_group) {
  const pid_t child = fork();
  if (child < 0) throw_errno("cannot fork");
  if (child == 0) _exit(unshare(CLONE_NEWUSER) < 0 ? errno : raise(SIGSTOP));
  const auto kill_child = [](const pid_t* pid) {
    if (kill(*pid, SIGKILL) == 0) waitpid(*pid, nullptr, 0);
  };
  int wait_status = 0;
  if (waitpid(child, &wait_status, WUNTRACED) < 0) throw_errno("cannot wait for a child process");
  if (!WIFSTOPPED(wait_status)) {
    errno = WEXITSTATUS(wait_status);
    throw_errno("cannot create a user namespace");
  }
  const std::unique_ptr<const pid_t, decltype(kill_child)> guard(&child);
  write_id_map(get_process_path(child) / "uid_map", user, user);
  write_id_map(get_process_path(child) / "gid_map", group, outer_group);
  return open_path(get_process_path(child) / "ns/user");
}

// Returns a detached, read-only mount of `directory`, with the ID mapping of `user_namespace`.
Fd create_mapped_mount(const fs::path& directory, const Fd& user_namespace) {
  const std::string operation = "cannot create an ID-mapped mount of " + directory.string();
  Fd tree(open_tree(AT_FDCWD, directory.c_str(),
                    OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC | AT_SYMLINK_NOFOLLOW),
          operation);
  mount_attr attributes{
      .attr_set = MOUNT_ATTR_IDMAP | MOUNT_ATTR_RDONLY | MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV,
      .propagation = MS_PRIVATE,
      .userns_fd = static_cast<uint64_t>(user_namespace.get())};
  if (mount_setattr(tree.get(), "", AT_EMPTY_PATH, &attributes, sizeof attributes) < 0) {
    throw_errno(operation);
  }
  return tree;
}

// `path` is resolved inside `root`, since the container's image controls its symlinks.
void attach_mount(const Fd& tree, const fs::path& root, const fs::path& path) {
  const std::string operation = "cannot mount over " + path.string();
  const open_how how{.flags = O_PATH | O_DIRECTORY | O_CLOEXEC, .resolve = RESOLVE_IN_ROOT};
  const Fd target(static_cast<int>(syscall(SYS_openat2, open_path(root, O_PATH).get(), path.c_str(),
                                           &how, sizeof how)),
                  operation);
  if (move_mount(tree.get(), "", target.get(), "",
                 MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_EMPTY_PATH) < 0) {
    throw_errno(operation);
  }
}

void map_directory(const fs::path& host_path, const fs::path& container_path, uint64_t group) {
  const auto state = nlohmann::json::parse(std::cin);
  const fs::path process = get_process_path(state.at("pid").get<pid_t>());
  if (fs::equivalent(process / "ns/user", "/proc/self/ns/user")) return;
  const fs::path bundle = state.at("bundle").get<std::string>();
  const auto config = nlohmann::json::parse(std::ifstream(bundle / "config.json"));
  struct stat status{};
  if (lstat(host_path.c_str(), &status) < 0) throw_errno("cannot read " + host_path.string());

  // Only the group is mapped into the container. If the files' owner were too, a container with
  // CAP_SYS_ADMIN could remount the directory as writable, and modify the service's files.
  const Fd container_mount = create_mapped_mount(
      host_path, create_user_namespace(status.st_uid, group, get_outer_group(process, group)));
  // madtun-cdi-hook runs next, as the container's root but without the group, and uses
  // `host_path`. pivot_root then removes this mount, before the container's program starts.
  const Fd hook_mount = create_mapped_mount(host_path, open_path(process / "ns/user"));
  if (setns(open_path(process / "ns/mnt").get(), CLONE_NEWNS) < 0) {
    throw_errno("cannot enter the container's mount namespace");
  }
  attach_mount(container_mount, bundle / config.at("root").at("path").get<std::string>(),
               container_path);
  attach_mount(hook_mount, "/", host_path);
}

}  // namespace
}  // namespace madtun

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "Usage: madtun-idmap-hook DIRECTORY_ON_HOST DIRECTORY_IN_CONTAINER GID <STATE\n"
                 "The container runtime runs this hook, as the CDI specs of madtun-dra specify.\n";
    return 2;
  }
  try {
    madtun::map_directory(argv[1], argv[2], std::stoul(argv[3]));
  } catch (const std::exception& error) {
    std::cerr << "madtun-idmap-hook: " << madtun::escape_control_characters(error.what()) << '\n';
    return 1;
  }
  return 0;
}
