// Monitors a port on a dedicated thread, since reading it can block. It reads the port after each
// adapter event and each change of the host, and also periodically, because libibumad has no events
// and not every device has verbs.
#pragma once

#include <mutex>
#include <thread>

#include "os/fd.hpp"
#include "sqp/port_reader.hpp"
#include "sqp/sma_reader.hpp"

namespace madtun {

class PortWatcher {
 public:
  explicit PortWatcher(const HostPort& port);
  ~PortWatcher();

  int get_fd() const { return has_event_.get_fd(); }
  std::optional<PortEvent> pop_event();

 private:
  void monitor_port(PortSnapshot snapshot);
  void publish_snapshot(PortSnapshot snapshot, bool sm_changed);

  PortReader reader_;
  SmaReader sma_;
  PortSnapshot published_;
  EventFd has_event_;
  EventFd stop_;
  std::mutex mutex_;
  std::optional<PortEvent> event_;
  std::thread thread_;
};

}  // namespace madtun
