// The agent's end of one VF: its tunnel, its socket and its device node.
//
// Each has its own thread, since some calls on a tunnel block until the host responds.
#pragma once

#include <future>
#include <optional>
#include <set>

#include "guest/agent/sysfs.hpp"
#include "guest/agent/tunnel_mux.hpp"
#include "guest/agent/umad_node.hpp"

namespace madtun {

class VfChannel {
 public:
  // `path` is the stream to the host. If `sysfs` is null, there is no device. The thread runs until
  // `stop_event` is raised, and raises it if it fails.
  VfChannel(size_t index, std::string path, const std::string& socket, Sysfs* sysfs,
            const EventFd& stop_event);
  // Stops the threads of all channels.
  ~VfChannel();

  // Waits for the thread, and rethrows its exception.
  void join() { result_.get(); }

 private:
  void handle_notice(const TunnelNotice& notice);
  void run();

  size_t index_;
  std::string path_;
  Sysfs* sysfs_;
  const EventFd& stop_event_;
  std::set<std::string> logged_notices_;
  // The node is declared first so that it is destroyed after the mux. Its thread may be waiting for
  // the mux, and stops waiting when the mux closes its socket.
  std::optional<UmadNode> node_;
  TunnelLink host_;
  TunnelMux mux_;
  std::future<void> result_;
};

}  // namespace madtun
