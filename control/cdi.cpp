#include "control/cdi.hpp"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <fstream>
#include <map>

#include "os/printable.hpp"

namespace madtun {
namespace {

namespace fs = std::filesystem;

Json make_read_only_mount(const std::string& host_path, const std::string& container_path) {
  return {{"hostPath", host_path},
          {"containerPath", container_path},
          {"options", Json::array({"bind", "ro", "nosuid", "nodev"})}};
}

Json make_container_edits(const std::string& variable, const std::string& value,
                          const Json& mount) {
  return {{"env", Json::array({variable + "=" + value})}, {"mounts", Json::array({mount})}};
}

// A spec cannot add to LD_PRELOAD, only replace the image's own. glibc also reads this file.
Json make_preload_mount(const char* name) {
  return make_read_only_mount(find_guest_library(name), "/etc/ld.so.preload");
}

// The hook does what depends on the image, or on the container's other devices.
Json make_hook(const std::string& socket_on_host, const std::string& socket_in_container) {
  const std::string hook = find_guest_library(kCdiHook);
  return {{"hookName", "createContainer"},
          {"path", hook},
          {"args", Json::array({hook, socket_on_host, socket_in_container})}};
}

// Returns a map from adapter name to the path of its uverbs device.
std::map<std::string, std::string> find_uverbs_devices() {
  std::map<std::string, std::string> devices;
  std::error_code ignored;
  for (const fs::directory_entry& entry :
       fs::directory_iterator("/sys/class/infiniband_verbs", ignored)) {
    if (std::string adapter; std::getline(std::ifstream(entry.path() / "ibdev"), adapter)) {
      devices[adapter] = "/dev/infiniband" / entry.path().filename();
    }
  }
  return devices;
}

void add_rdma_cm(Json& edits, const std::string& uverbs_device) {
  edits["mounts"] += make_preload_mount(kRdmaCmPreloadList);
  edits["mounts"] +=
      make_read_only_mount(find_guest_library(kRdmaCmLibrary), kContainerRdmaCmLibrary);
  edits["deviceNodes"] = Json::array({{{"path", uverbs_device}, {"permissions", "rw"}}});
}

}  // namespace

std::string find_guest_library(const char* name) {
  // It is read once, since the link loses its mount point when the process leaves its namespace.
  static const fs::path bin = fs::read_symlink("/proc/self/exe").parent_path();
  for (const char* directory : {MADTUN_BIN_TO_LIB, "../lib"}) {
    const fs::path library = (bin / directory / name).lexically_normal();
    if (fs::exists(library)) return library;
  }
  throw std::runtime_error(name + std::string(" is not installed beside ") + bin.string());
}

bool check_cdi_name(const std::string& name, std::vector<std::string>& warnings) {
  const auto is_alphanumeric = [](unsigned char c) { return std::isalnum(c) != 0; };
  const auto is_allowed = [&](char c) {
    return is_alphanumeric(c) || std::string_view("_-.").contains(c);
  };
  if (!name.empty() && is_alphanumeric(name.front()) && is_alphanumeric(name.back()) &&
      std::ranges::all_of(name, is_allowed)) {
    return true;
  }
  warnings.push_back("vf " + escape_control_characters(name) +
                     " is omitted from the CDI spec: its name must start and end with a letter or "
                     "digit, and may also contain '_', '-' and '.'");
  return false;
}

Json make_cdi_spec(const std::string& runtime_dir, const std::vector<CdiVf>& vfs,
                   std::vector<std::string>& warnings) {
  Json devices = Json::array();
  const std::map<std::string, std::string> uverbs = find_uverbs_devices();
  for (const auto& [name, adapter] : vfs) {
    if (!check_cdi_name(name, warnings)) continue;
    // The directory is mounted, since a restarted service creates a new socket in it.
    const fs::path host_socket =
        fs::absolute(get_vf_socket_path(runtime_dir, name)).lexically_normal();
    const fs::path socket = get_vf_socket_path(kDefaultRuntimeDir, name);
    const Json mount = make_read_only_mount(host_socket.parent_path(), socket.parent_path());
    Json device_edits = make_container_edits("MADTUN_SOCKET", socket, mount);
    device_edits["hooks"] += make_hook(host_socket, socket);
    if (uverbs.contains(adapter)) {
      add_rdma_cm(device_edits, uverbs.at(adapter));
    } else {
      device_edits["mounts"] += make_preload_mount(kUmadPreloadList);
    }
    if (!adapter.empty() && !uverbs.contains(adapter)) {
      warnings.push_back("vf " + name + ": its containers get no RDMA-CM, since " + adapter +
                         " has no uverbs device; run modprobe ib_uverbs, and reload");
    }
    devices.push_back({{"name", name}, {"containerEdits", device_edits}});
  }
  // Programs that ignore /etc/ld.so.preload, as on musl, can set LD_PRELOAD from this variable.
  const Json common_edits = make_container_edits(
      "MADTUN_LIBRARY", kContainerUmadLibrary,
      make_read_only_mount(find_guest_library(kUmadLibrary), kContainerUmadLibrary));
  return {{"cdiVersion", "0.5.0"},
          {"kind", "madtun/vf"},
          {"containerEdits", common_edits},
          {"devices", devices}};
}

}  // namespace madtun
