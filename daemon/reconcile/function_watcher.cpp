#include "daemon/reconcile/function_watcher.hpp"

#include <algorithm>
#include <map>

#include "control/functions.hpp"
#include "control/json.hpp"
#include "sriov/functions.hpp"

namespace madtun {
namespace {

std::map<std::string, const VfConfig*> index_vfs_by_function(const Config& config) {
  std::map<std::string, const VfConfig*> vfs;
  for (const VfConfig& vf : config.vfs) {
    if (vf.policy.has_function()) vfs[vf.policy.pci] = &vf;
  }
  return vfs;
}

// True for a stored VF that was set aside, and becomes valid through a change to another VF. Its
// function must not make that change fail.
bool is_stored_unchanged(const Config& old_config, const Config& new_config,
                         const std::string& name) {
  const StoredVf *const old_vf = old_config.find_stored_vf(name), *const new_vf =
                                                                      new_config.find_stored_vf(
                                                                          name);
  return old_vf != nullptr && new_vf != nullptr && *old_vf == *new_vf &&
         old_config.invalid_vfs.contains(name) && !new_config.invalid_vfs.contains(name);
}

FunctionStatus make_function_status(const VfPolicy& policy, const FunctionState& function) {
  const FunctionSettings settings = policy.get_function_settings();
  FunctionStatus status{policy.name, policy.pci, to_optional_id(settings.guid),
                        to_optional_id(settings.vlan)};
  if (!function.fault.empty()) {
    status.fault = find_compatibility_error(function, settings)->to_string();
    return status;
  }
  status.interface = function.interface;
  status.index = function.index;
  status.driver = to_optional_text(function.driver);
  status.in_use = function.is_in_use;
  if (!function.has_no_guid()) status.guid = function.port_guid;
  status.vlan = to_optional_id(function.vlan);
  status.link_enabled = !function.is_link_disabled;
  if (function.mac != MacAddress()) status.mac = format_mac(function.mac);
  return status;
}

}  // namespace

std::vector<std::string> check_function_changes(const Config& old_config,
                                                const Config& new_config) {
  std::vector<std::string> changed_addresses;
  auto old_vfs = index_vfs_by_function(old_config);
  FunctionReader reader;
  for (const auto& [address, vf] : index_vfs_by_function(new_config)) {
    const FunctionSettings settings = vf->policy.get_function_settings();
    const auto old_vf = old_vfs.extract(address);
    if (old_vf && old_vf.mapped()->policy.get_function_settings() == settings) continue;
    changed_addresses.push_back(address);
    const auto error = find_configuration_error(reader.read(address), settings);
    if (!error || is_stored_unchanged(old_config, new_config, vf->policy.name)) continue;
    throw ConfigError((vf->is_stored ? "" : new_config.path + ": ") + "vf " + vf->policy.name +
                      ": pci: " + error->to_string());
  }
  for (const auto& [address, vf] : old_vfs) changed_addresses.push_back(address);
  return changed_addresses;
}

FunctionWatcher::FunctionWatcher(EventLoop& loop, const PortSet& ports)
    : ports_(ports), timer_(loop.add_timer([this] { on_timer(); })), worker_(loop, "functions") {}

void FunctionWatcher::set_config(std::shared_ptr<const Config> config) {
  config_ = std::move(config);
  const auto has_function = [](const VfConfig& vf) { return vf.policy.has_function(); };
  timer_.set_deadline(std::ranges::any_of(config_->vfs, has_function) ? Clock::now() : kNever);
}

void FunctionWatcher::on_timer() {
  timer_.set_deadline(Clock::now() + kPollInterval);
  if (is_poll_queued_) return;
  try {
    worker_.post([this] {
      worker_.run_on_loop([this] { is_poll_queued_ = false; });
      read_functions(false);
    });
    is_poll_queued_ = true;
  } catch (const std::runtime_error&) {
    // The queue is full of list requests, each of which also reads the functions.
  }
}

void FunctionWatcher::send_list(const ControlConnectionPtr& client) {
  worker_.post(client, [this] { return Json(read_functions(true)); });
}

FunctionList FunctionWatcher::read_functions(bool should_query_sa) {
  const auto config = worker_.run_on_loop([&] { return config_; });
  FunctionList result;
  std::map<std::string, FunctionState> functions_by_vf;
  FunctionReader reader;
  for (const auto& [address, vf] : index_vfs_by_function(*config)) {
    const FunctionState& function = functions_by_vf[vf->policy.name] = reader.read(address);
    result.functions.push_back(make_function_status(vf->policy, function));
  }
  worker_.for_each_on_loop(functions_by_vf, [&](const auto& entry) {
    const auto location = ports_.find_vf(entry.first);
    if (location) location->port.set_function(location->vf.id, entry.second, should_query_sa);
  });
  return result;
}

}  // namespace madtun
