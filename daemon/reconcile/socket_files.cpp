#include "daemon/reconcile/socket_files.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

#include "daemon/runtime/log.hpp"
#include "guest/sysfs/device_tree.hpp"
#include "os/async_closer.hpp"
#include "os/files.hpp"

namespace madtun {

namespace fs = std::filesystem;

// The mode of the directory of all VFs. Other users may reach a socket, but not list the names.
constexpr mode_t kVfParentMode = 0711;

// Grows the process's descriptor table to fit `count` more sockets and a few control clients. The
// kernel takes milliseconds to grow it, which must not happen on the routing thread.
static void reserve_descriptors(size_t count) {
  constexpr size_t kControlClientCount = 16;
  const auto open_count = std::distance(fs::directory_iterator("/proc/self/fd"), {});
  const Fd root(open("/", O_PATH | O_CLOEXEC), "cannot open a descriptor");
  if (Fd(fcntl(root.get(), F_DUPFD_CLOEXEC, open_count + count + kControlClientCount))) return;
  throw std::runtime_error("cannot create " + std::to_string(count) +
                           " more sockets within the limit on open files (RLIMIT_NOFILE)");
}

VfListeners create_vf_listeners(const std::string& runtime_dir,
                                const std::vector<std::string>& vf_names) {
  if (!vf_names.empty()) reserve_descriptors(vf_names.size());
  VfListeners listeners;
  for (const std::string& name : vf_names) {
    const fs::path path = get_vf_socket_path(runtime_dir, name);
    make_directories(runtime_dir + "/vf", kVfParentMode);
    make_directories(path.parent_path());
    listeners[name] = std::make_unique<UnixListener>(path, 0600);
  }
  return listeners;
}

void remove_vf_listener(std::unique_ptr<UnixListener> listener, const std::string& path) {
  AsyncCloser().close(listener->release());
  listener.reset();
  rmdir(fs::path(path).parent_path().c_str());
}

void remove_stale_vf_directories(const Config& config) {
  std::set<std::string_view> names;
  for (const VfConfig& vf : config.vfs) names.insert(vf.policy.name);
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(config.runtime_dir + "/vf", ignored)) {
    const std::string name = entry.path().filename();
    if (names.contains(name) || entry.is_symlink(ignored)) continue;
    const std::string socket = get_vf_socket_path(config.runtime_dir, name);
    VfTree(socket).remove();
    if (fs::is_socket(socket, ignored)) fs::remove(socket, ignored);
    rmdir(entry.path().c_str());
  }
}

void set_socket_owners(const Config& old_config, const Config& new_config) {
  const std::string& directory = new_config.runtime_dir;
  chmod((directory + "/vf").c_str(), kVfParentMode);  // It may be absent, or have another mode.
  std::map<std::string, Owner> owners;
  const auto add_owner = [&](const std::string& path, const Owner& owner) {
    if (!owner.text.empty() || owners.contains(path)) owners[path] = owner;
  };
  for (const Config* config : {&old_config, &new_config}) {
    add_owner(get_control_socket_path(directory), config->control_group);
    add_owner(get_control_socket_path(directory, ClientRole::monitor), config->monitor_group);
    for (const VfConfig& vf : config->vfs) {
      add_owner(get_vf_socket_path(directory, vf.policy.name), vf.owner);
    }
  }
  for (const auto& [path, owner] : owners) {
    try {
      set_socket_owner(path, owner);
    } catch (const std::system_error& error) {
      // ENOENT is expected for a VF that is only in old_config.
      if (error.code().value() != ENOENT) log_warning(error.what());
    }
  }
}

}  // namespace madtun
