#include "daemon/reconcile/reconciler.hpp"

#include <algorithm>
#include <ranges>

#include "control/messages.hpp"
#include "daemon/port/placeholder_wire.hpp"
#include "daemon/port/sysfs_writer.hpp"
#include "daemon/reconcile/cdi_file.hpp"
#include "daemon/reconcile/owner_changes.hpp"
#include "daemon/reconcile/steering_checks.hpp"
#include "daemon/runtime/log.hpp"
#include "daemon/runtime/waiting_clients.hpp"

namespace madtun {
namespace {

// Divides `items` into the batches that one Worker step handles.
template <class Item>
auto split_into_batches(const std::vector<Item>& items) {
  constexpr size_t kBatchSize = 32;
  return std::span(items) | std::views::chunk(kBatchSize);
}

// Returns the open service for `port`, or null.
PortService* find_service(const HostPort& port, const std::vector<PortSet::OpenPort>& open_ports,
                          Placer& placer) {
  for (const auto& [service, identity] : open_ports) {
    if (service->is_placeholder()) continue;
    const HostPort* const current = find_open_port(identity, placer.get_host_ports());
    if (current != nullptr && current->name == port.name) return service;
  }
  return nullptr;
}

}  // namespace

// The difference between a new configuration and what is applied, for one port.
struct Reconciler::PortPlan {
  PortService* port;
  const PortConfig& config;
  std::unordered_set<std::string_view> names;  // All VFs of the port in the new configuration.
  std::unordered_set<std::string> stored_names;
  std::vector<VfPolicy> added, retained;
  // Disjoint subsets of `retained`. A VF in `readdressed` has a new GUID or new addresses.
  std::vector<VfPolicy> changed, readdressed;
};

Reconciler::Reconciler(const PortDependencies& dependencies, PortBackend backend, PortSet& ports,
                       FunctionWatcher& functions, Worker& worker, Config config)
    : dependencies_(dependencies),
      backend_(std::move(backend)),
      ports_(ports),
      functions_(functions),
      worker_(worker),
      config_(std::make_shared<Config>()) {
  reconcile(std::move(config), {});
  retire_stored_ports();
}

void Reconciler::start() {
  set_socket_owners(*config_, *config_);
  for (const std::string& warning : config_->warnings) log_warning(warning);
  worker_.post([this] {
    remove_stale_vf_directories(*config_);
    write_cdi_file("");
    audit_start(diff_configs({}, *config_));
  });
}

Changes Reconciler::apply(Config config, const Author& author,
                          const std::set<std::string>& changed_vfs) {
  const std::shared_ptr<const Config> old_config = config_;
  std::vector<std::string> functions = check_function_changes(*old_config, config);
  reconcile(std::move(config), changed_vfs);
  Changes result{diff_configs(*old_config, *config_), config_->warnings};
  result.functions = std::move(functions);
  set_sysfs_owners(*config_, dependencies_.sysfs);
  set_socket_owners(*old_config, *config_);
  audit_changes(result.changes, author);
  for (const std::string& warning : result.warnings) log_warning(warning);
  result.warnings.append_range(write_cdi_file(old_config->cdi_file));
  return result;
}

Changes Reconciler::dry_run(Config config, const std::set<std::string>& changed_vfs) {
  check_function_changes(*config_, config);
  Placer placer(backend_.list_ports, list_stored_ports());
  const auto placements = placer.compute_placements(config, placements_, changed_vfs);
  reject_host_addresses(config, placements, ports_, worker_);
  return {diff_configs(*config_, config), config.warnings};
}

void Reconciler::reconcile(Config config, const std::set<std::string>& changed_vfs) {
  const auto close_lock = ports_.defer_closing();
  Placer placer(backend_.list_ports, list_stored_ports());
  std::vector<Placement> placements = placer.compute_placements(config, placements_, changed_vfs);
  reject_host_addresses(config, placements, ports_, worker_);
  std::vector<std::string> new_names;
  for (const VfConfig& vf : config.vfs) {
    const auto it = vfs_.find(vf.policy.name);
    if (it == vfs_.end() || !it->second.has_socket) new_names.push_back(vf.policy.name);
  }
  VfListeners listeners = create_vf_listeners(config.runtime_dir, new_names);
  open_ports(config, placements, placer);
  revoke_previous_owners(*config_, config, ports_, worker_, dependencies_.sysfs);

  const bool have_ports_changed =
      !std::ranges::equal(placements, placements_, {}, &Placement::service, &Placement::service);
  placements_ = std::move(placements);
  std::vector<PortPlan> plans;
  for (const Placement& placement : placements_) plans.push_back(make_plan(placement, config));
  const size_t reserve = DescriptorBudget::compute_reserve(config);
  worker_.run_on_loop([&] { dependencies_.descriptors.set_reserve(reserve, config.vfs.size()); });
  // Every removal precedes every addition, so that no two ports have a VF of the same name.
  remove_vfs(plans, listeners);
  for (PortPlan& plan : plans) update_vfs(plan);
  for (PortPlan& plan : plans) add_vfs(plan, listeners);
  if (have_ports_changed) remove_stored_steering_rules(list_stored_ports(), placements_);

  // The listeners that add_vfs() did not consume are those of deleted VFs.
  std::erase_if(listeners, [](const auto& entry) { return entry.second == nullptr; });
  for (auto& [name, listener] : listeners) {
    dependencies_.sysfs.remove_files(name);
    remove_vf_listener(std::move(listener), get_vf_socket_path(config.runtime_dir, name));
  }
  replace_config(std::move(config));
}

void Reconciler::replace_config(Config config) {
  // After the swap this owns the old configuration, which is thus not freed on the routing thread.
  std::shared_ptr<const Config> swapped = std::make_shared<Config>(std::move(config));
  worker_.run_on_loop([&] {
    config_.swap(swapped);
    functions_.set_config(config_);
    adapters_.on_placements_changed();
    dependencies_.waiting_clients.notify();
  });
}

std::string Reconciler::find_device(const VfConfig& vf) const {
  const auto placement = std::ranges::find_if(
      placements_, [&](const Placement& candidate) { return candidate.has_vf(vf); });
  if (placement == placements_.end() || placement->is_placeholder()) return "";
  return placement->port.name.to_string();
}

// Returns the ports that have stored state and have not been opened. State that was migrated from
// state.json has no PortIdentity, so its port is identified by name only.
std::vector<StoredPort> Reconciler::list_stored_ports() {
  return worker_.run_on_loop([&] {
    std::vector<StoredPort> ports;
    for (const auto& [key, state] : dependencies_.store.get_unopened()) {
      const PortIdentity name_only{PortName::parse(key).value_or(PortName())};
      const bool has_records =
          !state.aliases.empty() || !state.requests.empty() || !state.connections.empty();
      ports.push_back({key, state.port.value_or(name_only), has_records});
    }
    return ports;
  });
}

// Sets the `service` of each placement. If a device cannot be opened, no port is added.
void Reconciler::open_ports(const Config& config, std::vector<Placement>& placements,
                            Placer& placer) {
  const auto open_list = worker_.run_on_loop([&] { return ports_.list_open_ports(); });
  std::vector<std::pair<Placement*, std::unique_ptr<Wire>>> wires;
  for (Placement& placement : placements) {
    if (std::ranges::contains(open_list, placement.service, &PortSet::OpenPort::service)) continue;
    if (placement.is_placeholder()) {
      wires.emplace_back(&placement, std::make_unique<PlaceholderWire>(placement.port));
      continue;
    }
    PortService* const service = find_service(placement.port, open_list, placer);
    const auto get_name = [](const auto& entry) { return entry.first->port.name; };
    if (service != nullptr ? std::ranges::contains(placements, service, &Placement::service)
                           : std::ranges::contains(wires, placement.port.name, get_name)) {
      throw ConfigError(config.path + ": two [port] tables name " +
                        placement.port.name.to_string());
    }
    placement.service = service;
    if (service == nullptr) wires.emplace_back(&placement, backend_.open_wire(placement.port));
  }
  for (auto& [placement, wire] : wires) {
    placement->service = &open_port(*placement, std::move(wire), placer);
  }
}

PortService& Reconciler::open_port(const Placement& placement, std::unique_ptr<Wire> wire,
                                   Placer& placer) {
  const HostPort& port = placement.port;
  const StoredPort* const stored = placer.find_stored_state(port);
  PortService::Storage storage{.identity = port};
  if (!placement.old_name.device.empty()) storage.identity.name = placement.old_name;
  return *worker_.run_on_loop([&] {
    storage.key = stored != nullptr ? stored->storage_key : ports_.make_storage_key(port.name);
    return &ports_.add(
        std::make_unique<PortService>(dependencies_, port, storage, std::move(wire)));
  });
}

// Releases the aliases of ports that left the configuration while the service was stopped. It runs
// before the loop does, and so needs no Worker steps.
void Reconciler::retire_stored_ports() {
  // A [port] table with no device uses the best port available. A stored port may still be the
  // intended one, and merely slow to come up.
  const auto has_no_device = [](const PortConfig& port) { return port.hardware.device.empty(); };
  if (std::ranges::any_of(config_->ports, has_no_device)) return;
  // So may the port of a table that has a typo in `device`.
  if (std::ranges::any_of(placements_, &Placement::is_placeholder)) return;
  for (const StoredPort& stored : list_stored_ports()) {
    if (dependencies_.store.get_unopened().at(stored.storage_key).aliases.empty()) continue;
    try {
      Placer placer(backend_.list_ports, {stored});
      const HostPort* const port = find_stored_port(stored.identity, placer.get_host_ports());
      if (port == nullptr) throw std::runtime_error("this host no longer has that port");
      if (!port->error_message.empty()) throw std::runtime_error(port->error_message);
      if (find_service(*port, ports_.list_open_ports(), placer) != nullptr) continue;
      ports_.retire(open_port({.port = *port}, backend_.open_wire(*port), placer));
    } catch (const std::runtime_error& error) {
      log_warning("cannot release the aliases of " + stored.identity.name.to_string() + ": " +
                  error.what());
    }
  }
}

Reconciler::PortPlan Reconciler::make_plan(const Placement& placement, const Config& config) const {
  PortPlan plan{placement.service, placement.config};
  for (const VfConfig& vf : config.vfs) {
    if (!placement.has_vf(vf)) continue;
    const VfPolicy& policy = vf.policy;
    plan.names.insert(policy.name);
    if (vf.is_stored) plan.stored_names.insert(policy.name);
    const auto it = vfs_.find(policy.name);
    const bool is_retained =
        it != vfs_.end() && it->second.port == plan.port && it->second.has_socket;
    (is_retained ? plan.retained : plan.added).push_back(policy);
    if (!is_retained || it->second.policy == policy) continue;
    (it->second.policy.has_same_identity(policy) ? plan.changed : plan.readdressed)
        .push_back(policy);
  }
  return plan;
}

// Disconnects the guests of each VF that leaves its port, removes those VFs, and retires the ports
// that have no plan. Their listeners move to `listeners`, so a VF that changes port keeps its own.
void Reconciler::remove_vfs(const std::vector<PortPlan>& plans, VfListeners& listeners) {
  std::map<PortService*, std::vector<std::string>> removed;
  for (const auto& [name, vf] : vfs_) {
    const auto plan = std::ranges::find(plans, vf.port, &PortPlan::port);
    if (plan == plans.end() || !plan->names.contains(name)) removed[vf.port].push_back(name);
  }
  for (const auto& [port, names] : removed) {
    worker_.for_each_on_loop(names, [&](const std::string& name) {
      if (!std::exchange(vfs_.at(name).has_socket, false)) return;
      listeners[name] = port->get_tunnels().release_socket(ports_.find_vf(name).value().vf.id);
    });
  }
  worker_.run_on_loop([&] {
    for (const auto& [port, identity] : ports_.list_open_ports()) {
      const bool has_plan = std::ranges::contains(plans, port, &PortPlan::port);
      if (!has_plan && ports_.is_running(*port)) ports_.retire(*port);
    }
  });
  for (const auto& [port, names] : removed) {
    worker_.for_each_on_loop(split_into_batches(names), [&](std::span<const std::string> batch) {
      std::vector<VfId> ids;
      for (const std::string& name : batch) {
        if (const auto location = ports_.find_vf(name)) ids.push_back(location->vf.id);
        vfs_.erase(name);
      }
      std::ranges::sort(ids);
      if (!ids.empty()) port->change_vfs(ids, {});
    });
  }
}

void Reconciler::update_vfs(PortPlan& plan) {
  PortService* const port = plan.port;
  const auto update = [&](std::span<const VfPolicy> policies) {
    port->change_vfs({}, policies);
    for (const VfPolicy& policy : policies) {
      vfs_.at(policy.name).policy = policy;
      port->get_tunnels().on_vf_changed(*port->get_router().get_vfs().find(policy.name));
    }
  };
  // These VFs may exchange identities. One step ensures that no MAD is routed while two have the
  // same.
  if (!plan.readdressed.empty()) worker_.run_on_loop([&] { update(plan.readdressed); });
  worker_.for_each_on_loop(split_into_batches(plan.changed), update);
  worker_.run_on_loop([&] {
    port->swap_stored_vfs(plan.stored_names);
    // The kernel may have released the CM class since the last attempt, so a reload claims it
    // again.
    const bool needs_configure = port->get_config() != plan.config ||
                                 port->get_router().get_cm_ownership() == CmOwnership::taken;
    if (needs_configure && ports_.is_running(*port)) port->configure(plan.config, plan.retained);
  });
}

void Reconciler::add_vfs(PortPlan& plan, VfListeners& listeners) {
  PortService* const port = plan.port;
  for (const VfPolicy& policy : plan.added) vfs_[policy.name] = {port, policy};
  const bool was_running = worker_.run_on_loop([&] {
    if (ports_.is_running(*port)) return true;
    // A router matches its stored state to the VFs of its first configure(), so that call
    // must include every VF.
    port->configure(plan.config, plan.added);
    ports_.activate(*port);
    return false;
  });
  if (was_running) {
    worker_.for_each_on_loop(split_into_batches(plan.added),
                             [&](std::span<const VfPolicy> batch) { port->change_vfs({}, batch); });
  }
  worker_.for_each_on_loop(plan.added, [&](const VfPolicy& policy) {
    const Vf& vf = *port->get_router().get_vfs().find(policy.name);
    port->get_tunnels().add_socket(vf, std::move(listeners.at(policy.name)));
    vfs_.at(policy.name).has_socket = true;
  });
}

// Returns the warnings.
std::vector<std::string> Reconciler::write_cdi_file(const std::string& old_path) {
  AdapterNames adapters;
  for (const auto& port : worker_.run_on_loop([&] { return ports_.list_open_ports(); })) {
    for (const auto& [name, vf] : vfs_) {
      if (vf.port == port.service) adapters[name] = port.identity.name.device;
    }
  }
  return update_cdi_file(*config_, adapters, old_path);
}

}  // namespace madtun
