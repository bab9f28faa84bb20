// The madtun_cm kernel module, through /dev/madtun_cm.
//
// The device is opened for each command, so the module can be loaded, unloaded and reloaded while
// the service runs. An inotify watch on /dev reports that.
#pragma once

#include <string>

#include "mad/cm_steering.hpp"
#include "mad/port.hpp"
#include "os/fd.hpp"

namespace madtun {

class SteeringModule final : public CmSteering {
 public:
  explicit SteeringModule(const PortIdentity& port);

  // Readable when handle_events() must be called. Negative if there is no watch.
  int get_event_fd() const { return watch_.get(); }
  // Returns whether the module may have been loaded or unloaded, or its permissions changed.
  bool handle_events();
  // The rules are keyed by the node GUID, which changes if the adapter is replaced.
  void set_port(const PortIdentity& port);

  bool is_available() const { return is_available_; }
  // Why a loaded module cannot be used, or why a command has failed since the last
  // mark_rules_stale(). Empty otherwise.
  const std::string& get_error() const { return error_; }

  uint64_t get_generation() const override { return generation_; }
  bool add_rule(const SteeringRule& rule) override;
  bool remove_rule(const SteeringRule& rule) override;
  CommId reserve_comm_id() override;
  bool mark_rules_stale() override;
  bool prune_stale_rules() override;

 private:
  void check_availability();
  // Returns the ioctl's result, which is negative on failure. `comm_id` receives its output.
  int send_command(unsigned long command, const SteeringRule& rule, CommId* comm_id = nullptr);

  PortIdentity port_;
  Fd watch_;
  Fd pinned_device_;  // Open only if there is no watch, to prevent an undetected reload.
  bool is_available_ = false;
  uint64_t generation_ = 0;
  std::string error_;
};

// Removes all rules of a port, unless a running service receives its steered MADs. It can block.
void remove_unused_steering_rules(const PortIdentity& port);

}  // namespace madtun
