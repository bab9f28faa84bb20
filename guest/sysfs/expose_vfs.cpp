#include "guest/sysfs/expose_vfs.hpp"

#include <fstream>
#include <system_error>
#include <thread>

#include "guest/device_names.hpp"
#include "guest/sysfs/device_tree.hpp"
#include "guest/sysfs/overlay.hpp"
#include "guest/vf_sockets.hpp"
#include "os/files.hpp"
#include "tunnel/guest_end.hpp"

namespace madtun {
namespace {

namespace fs = std::filesystem;

constexpr Duration kServiceTimeout = 5s;

// Attaching also makes the service write the VF's files. If the service is unreachable, the names
// come from the existing files.
Port query_port(const fs::path& socket) {
  try {
    GuestEnd end(socket, TransportKind::stream);
    end.wait_until_ready(Clock::now() + kServiceTimeout);
    return end.get_port();
  } catch (const std::runtime_error&) {
    if (const std::optional<Port> port = VfTree(socket).read_names()) return *port;
    throw;
  }
}

void wait_for_tree(const GuestVf& vf, Time deadline) {
  for (const VfTree tree(vf.socket);; std::this_thread::sleep_for(1ms)) {
    const std::optional<Port> names = tree.read_names();
    if (names && (!vf.adapter->has_physical_name || names->physical)) return;
    if (Clock::now() > deadline)
      throw std::runtime_error("timeout waiting for " + tree.get_directory().string());
  }
}

fs::path to_guest_path(const fs::path& root, const fs::path& path) {
  return "/" / path.lexically_relative(root);
}

// libibverbs, and programs that look for the PCI device, read the adapter's own files. So the entry
// `device` links to those, except that its only ports are the VFs.
void add_physical_port(const fs::path& root, const fs::path& device,
                       const fs::path& adapter_directory, const GuestVf& vf) {
  const fs::path adapter_in_guest = to_guest_path(root, adapter_directory);
  if (fs::is_symlink(device)) {
    fs::remove(device);
    make_directories(device);
    for (const auto& entry : fs::directory_iterator(adapter_directory)) {
      const fs::path name = entry.path().filename();
      if (name != "ports") fs::create_symlink(adapter_in_guest / name, device / name);
    }
  }
  const VfTree tree(vf.socket), tree_in_guest(vf.socket_in_guest);
  const fs::path port = "ports/" + std::to_string(vf.adapter->port_number);
  make_directories(device / port);
  for (const auto& entry : fs::directory_iterator(tree.get_directory() / "ports/1")) {
    const fs::path name = entry.path().filename();
    if (name.string().starts_with('.')) continue;  // A file that is being written.
    fs::path directory = tree_in_guest.get_directory() / "ports/1";
    if (name == "gid_attrs" || name == "pkeys") directory = adapter_in_guest / port;
    if (fs::exists(tree.get_verbs_directory() / name))
      directory = tree_in_guest.get_verbs_directory();
    fs::create_symlink(directory / name, device / port / name);
  }
}

}  // namespace

void query_adapters(std::vector<GuestVf>& vfs) {
  AdapterList adapters(vfs.size());
  for (size_t index = 0; index < vfs.size(); ++index) {
    try {
      adapters[index] = make_vf_adapter(query_port(vfs[index].socket));
    } catch (const std::runtime_error& error) {
      vfs[index].error_message = error.what();
    }
  }
  const std::string conflict = assign_device_names(adapters);
  if (!conflict.empty()) throw std::runtime_error(conflict);
  for (size_t index = 0; index < vfs.size(); ++index) vfs[index].adapter = adapters[index];
}

// The path does not depend on /sys/class/infiniband, which an enclosing guest has replaced. An
// adapter and its uverbs device have the same parent device.
std::map<std::string, fs::path> find_guest_adapters(const fs::path& root) {
  std::map<std::string, fs::path> adapters;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(root / "sys/class/infiniband_verbs", ignored)) {
    const fs::path node = entry.path().filename();
    std::string name;
    if (!std::getline(std::ifstream(entry.path() / "ibdev"), name)) continue;
    // There is no directory for the class if the parent device itself belongs to a class.
    fs::path parent = fs::canonical(entry.path(), ignored).parent_path();
    if (parent.filename() == "infiniband_verbs") parent = parent.parent_path();
    if (fs::exists(root / "dev/infiniband" / node, ignored) &&
        fs::exists(parent / "infiniband" / name, ignored)) {
      adapters[node] = parent / "infiniband" / name;
    }
  }
  return adapters;
}

void hide_device_nodes(const fs::path& root,
                       const std::function<bool(const std::string&)>& is_retained) {
  const fs::path directory = root / "dev/infiniband";
  if (!open_without_symlinks(directory)) return;
  isolate_mount(directory);
  Overlay overlay(directory);
  overlay.mount_entries(is_retained);
  overlay.make_persistent();
}

std::vector<std::string> expose_vfs(const fs::path& root, const std::vector<GuestVf>& vfs) {
  isolate_sysfs(root / "sys");
  const fs::path classes = root / "sys/class", devices = classes / "infiniband",
                 nodes = classes / "infiniband_mad";
  std::optional<Overlay> class_overlay;
  if (!fs::exists(devices) || !fs::exists(nodes)) {  // Their kernel modules are not loaded.
    class_overlay.emplace(classes).mount_entries([](const std::string&) { return true; });
    make_directories(devices);
    make_directories(nodes);
  }
  Overlay device_overlay(devices), node_overlay(nodes);

  std::map<std::string, fs::path> adapter_directories;  // By adapter name.
  for (const auto& [node, directory] : find_guest_adapters(root)) {
    adapter_directories[directory.filename()] = directory;
    fs::create_directory_symlink(to_guest_path(root, directory), devices / directory.filename());
  }
  std::vector<std::string> sockets, warnings;
  const Time deadline = Clock::now() + kServiceTimeout;
  for (const GuestVf& vf : vfs) {
    sockets.push_back(vf.socket_in_guest);
    try {
      if (!vf.adapter) throw std::runtime_error(vf.error_message);
      wait_for_tree(vf, deadline);
      const std::string& name = vf.adapter->name;
      if (vf.adapter->has_physical_name && adapter_directories.contains(name)) {
        add_physical_port(root, devices / name, adapter_directories.at(name), vf);
      } else {
        fs::remove(devices / name);
        fs::create_directory_symlink(VfTree(vf.socket_in_guest).get_directory(), devices / name);
      }
    } catch (const std::runtime_error& error) {
      warnings.push_back("vf " + vf.socket.parent_path().filename().string() +
                         " is not in sysfs: " + error.what());
    }
  }
  write_attribute(root / fs::path(kSocketListFile).relative_path(), format_socket_list(sockets));

  device_overlay.make_persistent();
  node_overlay.make_persistent();
  if (class_overlay) class_overlay->make_persistent();
  return warnings;
}

}  // namespace madtun
