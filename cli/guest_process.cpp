#include "cli/guest_process.hpp"

#include <boost/algorithm/string.hpp>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <ranges>

#include "cli/apptainer.hpp"
#include "cli/guest_namespace.hpp"
#include "control/cdi.hpp"
#include "guest/vf_sockets.hpp"
#include "os/fd.hpp"
#include "os/unix_socket.hpp"

namespace madtun {
namespace {

constexpr const char* kUserNamespaceLibrary = "madtun/libmadtun-userns.so";

// LD_PRELOAD is split at spaces and colons, and a library that fails to load causes only a warning,
// so the tool would run on the host's port.
bool is_valid_in_preload(const std::string& library) {
  return library.find_first_of(" :") == std::string::npos;
}

std::vector<GuestVf> query_guest_vfs(const std::vector<VfDetails>& vfs) {
  std::vector<GuestVf> guest_vfs;
  for (const VfDetails& vf : vfs) {
    connect_to(*vf.socket);  // Fail now, since the library may not report a connection error.
    guest_vfs.push_back({*vf.socket, *vf.socket});
  }
  query_adapters(guest_vfs);
  return guest_vfs;
}

// A library whose path is not valid in LD_PRELOAD is passed as an open descriptor of this process.
Environment make_environment(const std::vector<VfDetails>& vfs,
                             const std::vector<GuestVf>& guest_vfs, NamespaceKind kind) {
  // Apptainer passes LD_PRELOAD on, so its containers need the same paths.
  std::vector<std::string> preload, container_paths;
  const auto add_library = [&](const char* name) {
    const std::string path = find_guest_library(name);
    if (is_valid_in_preload(path)) return preload.push_back(container_paths.emplace_back(path));
    preload.push_back(
        std::format("/proc/self/fd/{}", Fd(open(path.c_str(), O_RDONLY), path).release()));
  };
  // Under a glibc before 2.34, the hooks of RDMA-CM must be first. The second library precedes any
  // other preloaded libibumad, and the third follows any library that imitates chown.
  const bool has_rdma_cm = std::ranges::any_of(vfs, &VfDetails::rdma_cm);
  if (has_rdma_cm) add_library(kRdmaCmLibrary);
  add_library(kUmadLibrary);
  if (const char* const value = std::getenv("LD_PRELOAD"); value != nullptr && *value != 0)
    preload.emplace_back(value);
  if (kind == NamespaceKind::user_and_mount) add_library(kUserNamespaceLibrary);
  // When root runs Apptainer, it mounts a new sysfs.
  if (kind != NamespaceKind::none) container_paths.emplace_back("/sys/class");

  const auto sockets = std::ranges::to<std::vector<std::string>>(
      guest_vfs | std::views::transform(&GuestVf::socket));
  Environment environment{{"LD_PRELOAD", boost::join(preload, ":")},
                          {kSocketVariable, format_socket_list(sockets)}};
  add_apptainer_variables(environment, guest_vfs, has_rdma_cm, container_paths);
  return environment;
}

}  // namespace

std::vector<VfDetails> get_running_vfs(const Invocation& invocation, const std::string& names) {
  std::vector<VfDetails> vfs;
  Invocation query = invocation;
  std::vector<std::string> parts;
  for (const std::string& name : boost::split(parts, names, boost::is_any_of(","))) {
    if (name.empty()) throw_invalid_value("VF", names, "names separated by commas");
    if (std::ranges::contains(vfs, name, &VfDetails::name))
      throw UsageError("vf " + name + " is given twice");
    query.operands = {name};
    vfs.push_back(query.get_running_vf());
  }
  return vfs;
}

Environment make_guest_environment(const std::vector<VfDetails>& vfs) {
  if (const std::string path = find_guest_library(kUmadLibrary); !is_valid_in_preload(path)) {
    throw std::runtime_error("LD_PRELOAD cannot name " + path +
                             ", which contains a space or a colon; use madtun exec");
  }
  return make_environment(vfs, query_guest_vfs(vfs), NamespaceKind::none);
}

void exec_as_guest(const Invocation& invocation, const std::vector<VfDetails>& vfs,
                   std::vector<std::string> command) {
  find_guest_library(kUmadLibrary);  // The first call must precede a change of namespace.
  const std::vector<GuestVf> guest_vfs = query_guest_vfs(vfs);
  NamespaceKind kind = NamespaceKind::none;
  if (!invocation.has_option(kNoNamespaceOption)) {
    kind = enter_guest_namespace();
    if (kind != NamespaceKind::none) {
      replace_host_devices(vfs, guest_vfs);
    } else if (can_open_host_devices()) {
      print_warning(
          "cannot create a mount namespace, so sysfs has the host's devices, and a program that "
          "loses LD_PRELOAD uses them; --no-namespace accepts that");
    }
  }
  for (const auto& [name, value] : make_environment(vfs, guest_vfs, kind))
    setenv(name.c_str(), value.c_str(), 1);

  std::vector<char*> arguments(command.size() + 1);
  std::ranges::transform(command, arguments.begin(),
                         [](std::string& argument) { return argument.data(); });
  execvp(arguments.front(), arguments.data());
  throw_errno("cannot run " + command.front());
}

}  // namespace madtun
