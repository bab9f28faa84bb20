#include "cli/guest_namespace.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <set>

#include "cli/command.hpp"
#include "control/cdi.hpp"
#include "guest/sysfs/overlay.hpp"
#include "mad/pci_function.hpp"
#include "os/printable.hpp"

namespace madtun {
namespace {

namespace fs = std::filesystem;

void write_process_file(const std::string& name, const std::string& text) {
  if (!(std::ofstream("/proc/self/" + name) << text << std::flush))
    throw_errno("cannot write /proc/self/" + name);
}

void unshare_namespaces(NamespaceKind kind) {
  const uid_t uid = geteuid();
  const gid_t gid = getegid();
  if (unshare(kind == NamespaceKind::mount ? CLONE_NEWNS : CLONE_NEWNS | CLONE_NEWUSER) < 0)
    throw_errno("cannot create a namespace");
  if (kind == NamespaceKind::mount) return;
  write_process_file("setgroups", "deny");
  write_process_file("uid_map", std::format("{0} {0} 1", uid));
  write_process_file("gid_map", std::format("{0} {0} 1", gid));
}

// A child process tries it, because unshare() cannot be undone, and a security module may allow it
// but deny the mounts.
bool can_mount_in_namespace(NamespaceKind kind) {
  const sighandler_t saved_handler = std::signal(SIGCHLD, SIG_DFL);  // SIG_IGN discards the status.
  const pid_t child = fork();
  if (child < 0) throw_errno("cannot create a process");
  if (child == 0) {
    try {
      unshare_namespaces(kind);
      isolate_mount("/");
      isolate_sysfs("/sys");
      const Overlay overlay("/sys/class");
      _exit(0);
    } catch (const std::exception&) {
      _exit(1);
    }
  }
  int wait_status = -1;
  TEMP_FAILURE_RETRY(waitpid(child, &wait_status, 0));
  std::signal(SIGCHLD, saved_handler);
  return wait_status == 0;
}

// A program that has lost LD_PRELOAD, as under sudo or `env -i`, then loads the guest library too.
void replace_host_library() {
  link_map* library = nullptr;
  void* const handle = dlopen("libibumad.so.3", RTLD_LAZY);
  if (handle == nullptr || dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&library)) < 0)
    return;
  const std::string guest_library = find_guest_library(kUmadLibrary);
  if (fs::equivalent(library->l_name, guest_library)) return;
  const fs::path host_library = fs::canonical(library->l_name);
  isolate_mount(host_library);
  bind_mount(guest_library, host_library);
}

// Leaves only `nodes` in /dev/infiniband, as links into a hidden view of the host's directory. A
// bind mount would outlast the adapter: librdmacm would then keep its context open, and block the
// removal.
void retain_device_nodes(const std::set<std::string>& nodes) {
  const fs::path directory = "/dev/infiniband", host_directory = ".host";
  if (!fs::is_directory(directory)) return;
  isolate_mount(directory);
  const Fd host_tree(
      open_tree(AT_FDCWD, directory.c_str(), OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC | AT_RECURSIVE),
      "cannot open " + directory.string());
  Overlay overlay(directory);
  fs::create_directory(directory / host_directory);
  if (move_mount(host_tree.get(), "", AT_FDCWD, (directory / host_directory).c_str(),
                 MOVE_MOUNT_F_EMPTY_PATH) < 0) {
    throw_errno("cannot mount " + (directory / host_directory).string());
  }
  for (const std::string& node : nodes) fs::create_symlink(host_directory / node, directory / node);
  overlay.make_persistent();
}

}  // namespace

NamespaceKind enter_guest_namespace() {
  // In a user namespace, root would lose its privileges on the host.
  const NamespaceKind kind = geteuid() == 0 ? NamespaceKind::mount : NamespaceKind::user_and_mount;
  if (!can_mount_in_namespace(kind)) return NamespaceKind::none;
  unshare_namespaces(kind);
  return kind;
}

// A guest keeps the uverbs device of a VF that is trusted with it. The data path of an SR-IOV
// function also uses the kernel's CM.
void replace_host_devices(const std::vector<VfDetails>& vfs,
                          const std::vector<GuestVf>& guest_vfs) {
  std::set<std::string> retained_nodes;
  for (const auto& [node, directory] : find_guest_adapters("/")) {
    for (const GuestVf& vf : guest_vfs) {
      if (vf.adapter && vf.adapter->port.adapter_name == directory.filename())
        retained_nodes.insert(node);
    }
    const std::string parent_device = directory.parent_path().parent_path().filename();
    for (const VfDetails& vf : vfs) {
      if (parse_pci_address(vf.pci.value_or("")) == parent_device)
        retained_nodes.insert({node, "rdma_cm"});
    }
  }
  retain_device_nodes(retained_nodes);
  for (const std::string& warning : expose_vfs("/", guest_vfs))
    print_warning(escape_control_characters(warning));
  replace_host_library();
}

bool can_open_host_devices() {
  std::error_code ignored;
  return std::ranges::any_of(fs::directory_iterator("/dev/infiniband", ignored), [](auto& entry) {
    const std::string name = entry.path().filename();
    return (name.starts_with("umad") || name == "rdma_cm") &&
           access(entry.path().c_str(), R_OK | W_OK) == 0;
  });
}

}  // namespace madtun
