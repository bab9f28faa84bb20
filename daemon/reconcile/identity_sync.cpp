#include "daemon/reconcile/identity_sync.hpp"

#include <algorithm>
#include <cstdlib>
#include <ctime>
#include <map>
#include <ranges>
#include <string_view>
#include <tuple>
#include <utility>

#include "config/identities.hpp"

namespace madtun {
namespace {

uint64_t generate_random_word() { return uint64_t{arc4random()} << 32 | arc4random(); }

struct StoredAlias {
  Guid guid;
  std::string device;
};

// Returns the aliases by VF name. A name with aliases on several ports maps to an empty entry,
// since only the router of the port on which it starts can identify the current one.
std::map<std::string, StoredAlias> index_stored_aliases(const State& state) {
  std::map<std::string, StoredAlias> aliases;
  for (const auto& [key, port_state] : state) {
    const std::string device = port_state.port ? port_state.port->name.to_string() : key;
    for (const PersistentState::Alias& alias : port_state.aliases) {
      if (alias.vf.empty() || !alias.guid) continue;
      if (!aliases.emplace(alias.vf, StoredAlias{alias.guid, device}).second)
        aliases[alias.vf] = {};
    }
  }
  return aliases;
}

// Deletes the identity of a VF that has left the file if the file names its GUID for another VF. A
// reload refuses that, but a failed start would stop every VF, and `vf del` needs a running
// service.
void release_renamed_guids(Config& config) {
  std::set<Guid> file_guids;
  std::set<std::string_view> file_names;
  for (const VfConfig& vf : config.vfs) {
    if (vf.is_stored) continue;
    file_names.insert(vf.policy.name);
    if (vf.policy.guid) file_guids.insert(vf.policy.guid);
  }
  std::erase_if(config.identities, [&](const VfIdentity& identity) {
    return !identity.is_stored && identity.is_guid_assigned && file_guids.contains(identity.guid) &&
           !file_names.contains(identity.name);
  });
}

}  // namespace

Config complete_config(Config config, const StoredVfs& stored) {
  const auto check_owner = [&](const std::string& key, const Owner& owner) {
    if (const auto result = check_can_chown(owner); !result)
      throw ConfigError(config.path + ": " + key + ": " + result.error());
  };
  check_owner("control_group", config.control_group);
  check_owner("monitor_group", config.monitor_group);
  for (const VfConfig& vf : config.vfs) check_owner("vf " + vf.policy.name + ": owner", vf.owner);
  return add_stored_vfs(std::move(config), stored);
}

Guid generate_guid() { return make_random_guid(generate_random_word()); }

void assign_identities_now(Config& config, const std::set<std::string>& changed_vfs) {
  assign_identities(config, changed_vfs, std::time(nullptr), generate_random_word);
}

Config load_initial_config(Config config, VfStore& store, StateStore& state_store,
                           LeaseTable& leases) {
  VfRecords records = store.load();
  std::erase_if(records.stored, [&](const StoredVf& vf) { return leases.has_expired(vf); });
  leases.retain_only(records.stored);
  const bool needs_migration = records.identities.empty();
  config.identities = std::move(records.identities);
  const std::map<std::string, StoredAlias> aliases =
      index_stored_aliases(state_store.get_unopened());

  std::set<std::string> known_names;
  for (const VfIdentity& identity : config.identities) known_names.insert(identity.name);
  const auto add_missing_identity = [&](const std::string& name, bool is_stored) {
    if (aliases.contains(name) && known_names.insert(name).second)
      config.identities.push_back({.name = name, .is_stored = is_stored, .is_guid_assigned = true});
  };
  for (const VfConfig& vf : config.vfs) add_missing_identity(vf.policy.name, /*is_stored=*/false);
  for (const StoredVf& vf : records.stored) add_missing_identity(vf.name, /*is_stored=*/true);
  std::set<Guid> known_guids;
  for (const VfIdentity& identity : config.identities) known_guids.insert(identity.guid);
  for (VfIdentity& identity : config.identities) {
    const auto alias = aliases.find(identity.name);
    if (alias == aliases.end() || !identity.is_guid_assigned || identity.absent_since != 0)
      continue;
    if (identity.guid || !known_guids.insert(alias->second.guid).second) continue;
    identity.guid = alias->second.guid;
    identity.device = alias->second.device;
  }

  config = complete_config(std::move(config), records.stored);
  if (needs_migration) {
    for (const std::string& name : store.load_suspended_names())
      get_or_add_identity(config, name).suspended = true;
  }
  release_renamed_guids(config);
  std::map<std::string, std::set<uint64_t>> old_instances;
  for (const VfIdentity& identity : config.identities) {
    if (identity.instance != 0) old_instances[identity.name].insert(identity.instance);
  }
  assign_identities_now(config);

  // state.db is keyed by name, so a new instance would otherwise inherit the old one's records.
  std::set<std::string> replaced_names;
  for (const VfConfig& vf : config.vfs) {
    const auto entry = old_instances.find(vf.policy.name);
    if (entry != old_instances.end() && !entry->second.contains(vf.policy.instance))
      replaced_names.insert(vf.policy.name);
  }
  state_store.orphan_unopened_records(replaced_names);
  return config;
}

void merge_identities(VfIdentities& active, const VfIdentities& loaded) {
  using IdentityKey = std::tuple<std::string, bool, int64_t>;
  const auto get_key = [](const VfIdentity& identity) {
    return IdentityKey(identity.name, identity.is_stored, identity.absent_since);
  };
  std::map<IdentityKey, size_t> indexes;
  for (size_t index = 0; index < active.size(); ++index) indexes[get_key(active[index])] = index;
  for (const VfIdentity& identity : loaded) {
    const auto [entry, is_new] = indexes.emplace(get_key(identity), active.size());
    if (is_new) active.emplace_back();
    VfIdentity& merged = active[entry->second];
    const bool was_suspended = std::exchange(merged, identity).suspended;
    merged.suspended |= was_suspended;
  }
}

void record_devices(VfIdentities& identities, const Config& config, const Reconciler& reconciler) {
  std::map<std::string_view, const VfConfig*> vfs;
  for (const VfConfig& vf : config.vfs) vfs[vf.policy.name] = &vf;
  for (VfIdentity& identity : identities) {
    const VfConfig* const vf = vfs[identity.name];
    if (vf == nullptr || !is_identity_in_use(identity, config)) continue;
    if (std::string device = reconciler.find_device(*vf); !device.empty())
      identity.device = std::move(device);
  }
}

bool can_sm_change_guid(const VfIdentity& identity, const Config& config) {
  return identity.is_guid_assigned && (!identity.guid || is_opensm_guid(identity.guid)) &&
         is_identity_in_use(identity, config);
}

std::vector<VfIdentity*> find_sm_identities(VfIdentities& identities, const Config& config) {
  std::vector<VfIdentity*> result;
  for (VfIdentity& identity : identities) {
    if (can_sm_change_guid(identity, config)) result.push_back(&identity);
  }
  return result;
}

bool replace_reserved_guids(VfIdentities& identities, const VfIdentities& previous) {
  std::set<Guid> reserved_guids;
  for (const VfIdentity& identity : previous) reserved_guids.insert(identity.guid);
  bool has_replaced = false;
  for (auto [identity, old_identity] : std::views::zip(identities, previous)) {
    if (identity.guid == old_identity.guid || reserved_guids.insert(identity.guid).second) continue;
    identity.guid = make_random_guid(generate_random_word());
    has_replaced = true;
  }
  return has_replaced;
}

void read_router_guid(const std::optional<PortSet::VfLocation>& location, VfIdentity& identity) {
  if (!location) return;
  const Port& port = location->port.get_router().get_port();
  if (port.is_roce() || !port.guid) return;  // A port with no GUID belongs to an absent adapter.
  const Vf& vf = location->vf;
  if (vf.policy.instance == identity.instance && vf.policy.has_assigned_guid() && vf.identity.guid)
    identity.guid = vf.identity.guid;
}

}  // namespace madtun
