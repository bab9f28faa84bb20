// Constructs and connects the components of madtund.
//
// No file in daemon/ includes one from a higher layer. From the lowest, the layers are runtime/,
// state/, port/, reconcile/, this file, api/ and main.cpp.
#pragma once

#include "daemon/port/sysfs_writer.hpp"
#include "daemon/port/tracer.hpp"
#include "daemon/reconcile/change_queue.hpp"
#include "daemon/runtime/waiting_clients.hpp"

namespace madtun {

// Call the member functions on the routing thread.
class Daemon {
 public:
  // Locks runtime_dir and state_dir, and opens the ports.
  Daemon(EventLoop& loop, const std::string& config_path, PortBackend backend)
      : Daemon(loop, read_config(config_path), std::move(backend)) {}
  // The worker's jobs use the other members, so it stops first.
  ~Daemon() { change_worker_.stop(); }
  // Call once the control sockets exist.
  void start() {
    change_queue_.sync_identities();
    reconciler_.start();
  }

  // While a change is being applied, these return the old configuration.
  const Config& get_config() const { return *reconciler_.get_config(); }
  std::shared_ptr<const Config> get_shared_config() const { return reconciler_.get_config(); }

  const PortSet::Services& get_ports() const { return ports_.get_running(); }
  std::optional<PortSet::VfLocation> find_vf(const std::string& name) const {
    return ports_.find_vf(name);
  }
  // Throws a Failure if there is no such VF in `scope`.
  PortSet::VfLocation get_vf(const std::string& name, const VfScope& scope = {}) const;

  auto& get_tracer(this auto& self) { return self.tracer_; }
  auto& get_change_queue(this auto& self) { return self.change_queue_; }
  Worker& get_change_worker() { return change_worker_; }
  WaitingClients& get_waiting_clients() { return waiting_clients_; }
  FunctionWatcher& get_functions() { return functions_; }

 private:
  Daemon(EventLoop& loop, const Config& file_config, PortBackend backend);
  DirectoryLock& get_state_lock() { return state_lock_ ? *state_lock_ : runtime_lock_; }

  DirectoryLock runtime_lock_;
  std::optional<DirectoryLock> state_lock_;  // Empty if state_dir equals runtime_dir.
  StateStore store_;
  VfStore vf_store_;
  LeaseTable leases_;
  Tracer tracer_;
  Audit audit_;
  DescriptorBudget descriptors_;
  SysfsWriter sysfs_;
  WaitingClients waiting_clients_;
  PortDependencies dependencies_;
  PortSet ports_;
  FunctionWatcher functions_;
  Worker change_worker_;
  Reconciler reconciler_;
  ChangeQueue change_queue_;
};

}  // namespace madtun
