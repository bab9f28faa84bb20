// `madtun cdi`. Container runtimes apply a spec as root, so no path in it comes from the service.
#include "control/cdi.hpp"

#include <poll.h>
#include <sys/inotify.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <thread>

#include "cli/command.hpp"
#include "cli/commands/cdi_mounts.hpp"
#include "os/printable.hpp"

namespace madtun {
namespace {

// Returns the VFs that can be CDI devices. Appends a warning for each invalid name.
std::vector<CdiVf> query_cdi_vfs(const Invocation& invocation, std::vector<std::string>& warnings) {
  const ServiceStatus status = invocation.send_request(StatusRequest());
  std::vector<CdiVf> vfs;
  for (const VfStatus& vf : status.vfs) {
    if (vf.reason == "set_aside" || !check_cdi_name(vf.name, warnings)) continue;
    const auto port = std::ranges::find(status.ports, vf.port.value_or(""), &PortStatus::name);
    vfs.push_back({vf.name, vf.rdma_cm && port != status.ports.end() ? port->device : ""});
  }
  return vfs;
}

void update_cdi_spec(const Invocation& invocation, const CdiMounts& mounts,
                     std::vector<std::string>& warnings) {
  constexpr size_t kMaxSpecSize = size_t{64} << 20;
  std::vector<CdiVf> mounted_vfs;
  std::set<std::string> names;
  for (const CdiVf& vf : query_cdi_vfs(invocation, warnings)) {
    try {
      mounts.mount_vf(vf.name);
      if (names.insert(vf.name).second) mounted_vfs.push_back(vf);
    } catch (const std::runtime_error& error) {
      warnings.push_back("vf " + vf.name + " is omitted from the CDI spec: " + error.what());
    }
  }
  const std::string path = invocation.get_text("maintain");
  const std::string spec =
      make_cdi_spec(invocation.get_text("mount-dir"), mounted_vfs, warnings).dump(2) + "\n";
  if (mounted_vfs.empty()) {
    remove_file(path);  // A spec without a device is not valid.
  } else if (read_file(path, kMaxSpecSize) != spec) {
    make_directories(std::filesystem::path(path).parent_path());
    replace_file(path, spec, 0600);  // It lists the names of all VFs.
  }
  mounts.unmount_all_except(names);
}

// The service creates a VF's directory before it lists the VF, so the interval restarts at its
// minimum after each inotify event. Polling also finds a change of `rdma_cm`, which causes no
// event. While the service is unreachable, the spec stays as it is.
//
// A runtime starts its containers once at boot, so systemd delays it until the first update. If the
// service stays unreachable, the delay ends after kStartTimeout, for the containers that need no
// VF.
[[noreturn]] void maintain_cdi_spec(const Invocation& invocation) {
  constexpr Duration kMinInterval = 10ms;
  constexpr Duration kMaxInterval = 5s;
  constexpr Duration kStartTimeout = 30s;
  Time ready_time = Clock::now() + kStartTimeout;  // kNever once systemd has been notified.
  const CdiMounts mounts(invocation.runtime_dir, invocation.get_text("mount-dir"));
  const Fd inotify(inotify_init1(IN_NONBLOCK | IN_CLOEXEC), "cannot create an inotify instance");
  std::vector<std::string> previous_warnings;
  for (Duration interval = kMinInterval;; interval = std::min(2 * interval, kMaxInterval)) {
    for (const std::string& directory : {invocation.runtime_dir, invocation.runtime_dir + "/vf"}) {
      // If the directory does not exist yet, a later iteration adds the watch.
      inotify_add_watch(inotify.get(), directory.c_str(),
                        IN_CREATE | IN_DELETE | IN_MOVE | IN_DONT_FOLLOW | IN_ONLYDIR);
    }
    std::vector<std::string> warnings;
    try {
      update_cdi_spec(invocation, mounts, warnings);
      if (ready_time != kNever) ready_time = Clock::now();
    } catch (const std::exception& error) {
      warnings.emplace_back(error.what());
    }
    if (warnings != previous_warnings) {
      for (const std::string& warning : warnings) print_warning(escape_control_characters(warning));
    }
    previous_warnings = std::move(warnings);
    if (Clock::now() >= ready_time) {
      sd_notify(0, "READY=1");
      ready_time = kNever;
    }
    if (!wait_for_events(inotify.get(), POLLIN, Clock::now() + interval)) continue;
    std::this_thread::sleep_for(kMinInterval);  // Coalesces the events of one change.
    for (std::array<char, 65536> events; read(inotify.get(), events.data(), events.size()) > 0;) {
    }
    interval = kMinInterval;
  }
}

}  // namespace

int run_cdi(const Invocation& invocation) {
  if (invocation.has_option("maintain") != invocation.has_option("mount-dir")) {
    throw UsageError("--maintain and --mount-dir require each other");
  }
  if (invocation.has_option("maintain")) maintain_cdi_spec(invocation);
  std::vector<std::string> warnings;
  const Json spec =
      make_cdi_spec(invocation.runtime_dir, query_cdi_vfs(invocation, warnings), warnings);
  std::ranges::for_each(warnings, print_warning);
  if (spec["devices"].empty()) throw std::runtime_error("no VF is available as a CDI device");
  std::println("{}", spec.dump(2));
  return 0;
}

}  // namespace madtun
