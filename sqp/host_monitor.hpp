// Reports the changes to the host that affect a port and cause no adapter event: an interface's MTU
// or priority map, default_roce_tos, and the addition or removal of an RDMA device node.
#pragma once

#include <array>

#include "mad/port.hpp"
#include "os/fd.hpp"

namespace madtun {

class HostMonitor {
 public:
  HostMonitor();

  // Readable while a change is pending.
  int get_fd() const { return fds_.get_fd(); }
  // Returns whether anything may have changed since the last call. It also watches the directories
  // of `port` that have appeared, so call it before reading them.
  bool pop_changes(const PortName& port);

 private:
  bool update_watches(const PortName& port);

  Fd netlink_;
  Fd inotify_;
  EpollSet fds_;
  std::array<int, 3> watches_{-1, -1, -1};  // Negative while the directory is absent.
};

}  // namespace madtun
