// Makes the running ports, their VFs and the files in runtime_dir match a configuration.
//
// The reconciler runs in the jobs of one Worker, or on the routing thread before the loop starts.
// It records what it has applied, and compares a new configuration with that record, so it needs no
// router state to compute the difference. It accesses a port only in Worker steps, which run on the
// routing thread. Blocking work, such as listing and opening devices, is done outside the steps.
//
// Removing a VF disconnects its guests and cannot be undone, so the operations that can fail come
// first: validation, placement, creating sockets and opening ports.
#pragma once

#include <unordered_map>

#include "daemon/port/port_set.hpp"
#include "daemon/reconcile/adapter_watcher.hpp"
#include "daemon/reconcile/function_watcher.hpp"
#include "daemon/reconcile/placement.hpp"
#include "daemon/reconcile/socket_files.hpp"
#include "daemon/runtime/worker.hpp"

namespace madtun {

struct Changes;

// Access to the host's RDMA devices. Tests and benchmarks replace it.
struct PortBackend {
  Placer::ListPorts list_ports = list_host_ports;
  std::function<std::unique_ptr<Wire>(const HostPort&)> open_wire = open_umad_wire;
};

class Reconciler {
 public:
  // Applies the initial configuration. Call before the loop runs.
  Reconciler(const PortDependencies& dependencies, PortBackend backend, PortSet& ports,
             FunctionWatcher& functions, Worker& worker, Config config);
  // Sets socket owners, and writes the first CDI file and audit entries. Call once the control
  // sockets exist, before the loop runs.
  void start();

  // Applies and audits the difference from the active configuration, which stays active if this
  // throws. A stored VF that its port does not support is set aside, unless it is in `changed_vfs`,
  // in which case this throws.
  Changes apply(Config config, const Author& author, const std::set<std::string>& changed_vfs = {});
  // Runs the function and placement checks of apply(), and returns the changes that it would make.
  Changes dry_run(Config config, const std::set<std::string>& changed_vfs);
  // Makes `config` the active configuration, and does not change the ports. A caller may change
  // only its identities.
  void replace_config(Config config);
  // Returns the port that is selected for the VF's [port] table, such as "mlx5_0/1", or "".
  std::string find_device(const VfConfig& vf) const;

  // The active configuration. A step of apply() replaces it once the ports match the new one, so
  // both the worker and the routing thread may call this. Any thread may keep a copy of the
  // pointer.
  const std::shared_ptr<const Config>& get_config() const { return config_; }

 private:
  struct AppliedVf {
    PortService* port;
    VfPolicy policy;
    bool has_socket = false;  // Set when the addition of the VF is complete.
  };
  struct PortPlan;

  void reconcile(Config config, const std::set<std::string>& changed_vfs);
  std::vector<StoredPort> list_stored_ports();
  void open_ports(const Config& config, std::vector<Placement>& placements, Placer& placer);
  PortService& open_port(const Placement& placement, std::unique_ptr<Wire> wire, Placer& placer);
  void retire_stored_ports();
  PortPlan make_plan(const Placement& placement, const Config& config) const;
  void remove_vfs(const std::vector<PortPlan>& plans, VfListeners& listeners);
  void update_vfs(PortPlan& plan);
  void add_vfs(PortPlan& plan, VfListeners& listeners);
  std::vector<std::string> write_cdi_file(const std::string& old_path);

  const PortDependencies& dependencies_;
  PortBackend backend_;
  PortSet& ports_;
  FunctionWatcher& functions_;
  Worker& worker_;
  std::shared_ptr<const Config> config_;
  // The record of what is applied.
  std::vector<Placement> placements_;
  AdapterWatcher adapters_{dependencies_.loop, worker_, *this, backend_.list_ports, placements_};
  std::unordered_map<std::string, AppliedVf> vfs_;  // By name.
};

}  // namespace madtun
