// Monitors the SR-IOV functions that are assigned to VFs. The service only reads them; `madtun pci
// apply` configures them.
//
// The kernel sends no event when another tool changes a function, so they are polled while any VF
// has one. A read blocks on the adapter's firmware, so it runs on a dedicated worker.
#pragma once

#include <string>
#include <vector>

#include "config/config.hpp"
#include "daemon/port/port_set.hpp"
#include "daemon/runtime/worker.hpp"

namespace madtun {

struct FunctionList;

// Returns the PCI addresses of the functions that `new_config` adds, changes or removes. Throws a
// ConfigError if a function does not support its new settings. It may block. Startup skips this
// check, because at boot the functions may appear later.
std::vector<std::string> check_function_changes(const Config& old_config, const Config& new_config);

class FunctionWatcher {
 public:
  static constexpr Duration kPollInterval = 2s;

  FunctionWatcher(EventLoop& loop, const PortSet& ports);

  // Call on the routing thread whenever the active configuration is replaced.
  void set_config(std::shared_ptr<const Config> config);
  // Reads the functions without waiting for the next poll, and sends the list to `client`.
  void send_list(const ControlConnectionPtr& client);

 private:
  void on_timer();
  // If `should_query_sa` is true, any error that the SA reported is checked again immediately.
  FunctionList read_functions(bool should_query_sa);

  const PortSet& ports_;
  std::shared_ptr<const Config> config_;  // Accessed only on the routing thread.
  bool is_poll_queued_ = false;           // A poll is in the worker's queue.
  EventLoop::Source timer_;
  Worker worker_;
};

}  // namespace madtun
