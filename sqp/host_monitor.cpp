#include "sqp/host_monitor.hpp"

#include <linux/rtnetlink.h>
#include <sys/inotify.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

namespace madtun {
namespace {

Fd subscribe_to_links() {
  Fd fd(socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_ROUTE));
  const sockaddr_nl address{.nl_family = AF_NETLINK,
                            .nl_groups = RTMGRP_LINK | RTMGRP_TC | 1U << (RTNLGRP_DCB - 1)};
  const int result = bind(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address);
  return result == 0 ? std::move(fd) : Fd();
}

// Returns true if there was a notification, or if `fd` is invalid and so could have missed one.
bool discard_notifications(const Fd& fd) {
  bool has_changed = !fd;
  // ENOBUFS reports that notifications were lost.
  for (Octets<4096> buffer; read(fd.get(), buffer.data(), buffer.size()) > 0 || errno == ENOBUFS;)
    has_changed = true;
  return has_changed;
}

}  // namespace

HostMonitor::HostMonitor()
    : netlink_(subscribe_to_links()), inotify_(inotify_init1(IN_NONBLOCK | IN_CLOEXEC)) {
  if (netlink_) fds_.add(netlink_.get());
  if (inotify_) fds_.add(inotify_.get());
}

bool HostMonitor::update_watches(const PortName& port) {
  const std::string configfs = "/sys/kernel/config/rdma_cm/";
  const std::array<std::string, 3> directories{
      "/dev/infiniband", configfs,
      configfs + port.device + "/ports/" + std::to_string(port.number)};
  bool has_changed = false;
  for (size_t index = 0; index < directories.size(); ++index) {
    // IN_MODIFY would report each write to a device node.
    const uint32_t mask = IN_CREATE | IN_DELETE | (index == 0 ? IN_ATTRIB : IN_MODIFY);
    const int watch = inotify_add_watch(inotify_.get(), directories[index].c_str(), mask);
    const int old_watch = std::exchange(watches_[index], watch);
    has_changed |= watch != old_watch;
    if (watch != old_watch && old_watch >= 0) inotify_rm_watch(inotify_.get(), old_watch);
  }
  return has_changed;
}

bool HostMonitor::pop_changes(const PortName& port) {
  bool has_changed = discard_notifications(netlink_);
  has_changed |= discard_notifications(inotify_);
  return update_watches(port) || has_changed;
}

}  // namespace madtun
