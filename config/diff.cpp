// Computes the differences between two configurations.
#include <map>
#include <set>

#include "config/identities.hpp"
#include "config/keys.hpp"
#include "control/messages.hpp"
#include "mad/text.hpp"

namespace madtun {
namespace {

using Tables = std::map<std::pair<std::string, std::string>, Json>;  // By kind and name.

// For a key with this suffix, the tables hold the file's content, which must never be printed.
constexpr std::string_view kSecretSuffix = "_key_file";

// Converts the configuration with each key's `print`, so that a new key needs no code here.
Tables convert_to_tables(const Config& config) {
  Tables tables;
  // A top-level key is reported as its old value removed and its new one added.
  const Json service = keys_to_json(get_service_keys(), config);
  for (const auto& [key, value] : service.items()) {
    tables[{key, value.is_string() ? value.get<std::string>() : value.dump()}] = Json::object();
  }
  for (const PortConfig& port : config.ports) {
    Json& table = tables[{"port", port.name}] = keys_to_json(get_port_keys(), port);
    for (const auto& [key, value] : table.items()) {
      if (key.ends_with(kSecretSuffix)) value = port.policy.sm_key;
    }
  }
  for (const VfConfig& vf : config.vfs) {
    Json& table = tables[{"vf", vf.policy.name}] = keys_to_json(get_vf_keys(), vf);
    table["origin"] = vf.is_stored ? "stored" : "file";
  }
  return tables;
}

Json get_redacted_value(const Json& table, const std::string& key) {
  if (!table.contains(key)) return nullptr;
  return key.ends_with(kSecretSuffix) ? Json("(secret)") : table[key];
}

std::vector<KeyChange> diff_values(const Json& before, const Json& after) {
  std::set<std::string> keys;
  for (const Json* table : {&before, &after}) {
    for (const auto& item : table->items()) keys.insert(item.key());
  }
  std::vector<KeyChange> values;
  for (const std::string& key : keys) {
    if (before.contains(key) && after.contains(key) && before[key] == after[key]) continue;
    values.push_back({key, get_redacted_value(before, key), get_redacted_value(after, key)});
  }
  return values;
}

// An added or removed table is reported with only its non-default values.
Json remove_defaults(const std::string& kind, Json table) {
  static const Json vf_defaults = keys_to_json(get_vf_keys(), VfConfig());
  static const Json port_defaults = keys_to_json(get_port_keys(), PortConfig());
  for (const auto& [key, value] : (kind == "vf" ? vf_defaults : port_defaults).items()) {
    if (table.contains(key) && table[key] == value) table.erase(key);
  }
  return table;
}

}  // namespace

std::vector<Change> diff_configs(const Config& before, const Config& after) {
  std::vector<Change> changes;
  const Json empty_table = Json::object();
  const auto add_change = [&](const Tables::key_type& id, const char* action,
                              std::vector<KeyChange> values) -> Change& {
    return changes.emplace_back(Change{id.first, id.second, action, {}, std::move(values)});
  };
  const Tables old_tables = convert_to_tables(before), new_tables = convert_to_tables(after);
  for (const auto& [id, table] : old_tables) {
    if (new_tables.contains(id)) continue;
    const bool is_invalid = id.first == "vf" && after.invalid_vfs.contains(id.second);
    add_change(id, is_invalid ? "set aside" : "removed",
               diff_values(remove_defaults(id.first, table), empty_table));
  }
  for (const auto& [id, table] : new_tables) {
    const auto old_entry = old_tables.find(id);
    if (old_entry == old_tables.end()) {
      add_change(id, "added", diff_values(empty_table, remove_defaults(id.first, table)));
    } else if (old_entry->second != table) {
      Change& change = add_change(id, "changed", diff_values(old_entry->second, table));
      for (const KeyChange& value : change.values) change.keys.push_back(value.key);
    }
  }
  // With guid = "auto" or "sm", the assigned GUID is not in the tables.
  std::map<std::string_view, Guid> old_guids;
  for (const VfIdentity& identity : before.identities) {
    if (identity.guid && is_identity_in_use(identity, before))
      old_guids[identity.name] = identity.guid;
  }
  for (const VfConfig& vf : after.vfs) {
    const Guid guid = vf.policy.assigned_guid;
    const auto old_guid = old_guids.find(vf.policy.name);
    if (!guid || old_guid == old_guids.end() || old_guid->second == guid) continue;
    add_change({"identity", vf.policy.name}, "changed",
               {{"guid", to_string(old_guid->second), to_string(guid)}})
        .keys = {"guid"};
  }
  for (const std::string& name : after.suspended) {
    if (!before.suspended.contains(name)) add_change({"vf", name}, "suspended", {});
  }
  for (const std::string& name : before.suspended) {
    const bool still_exists = new_tables.contains({"vf", name}) || after.invalid_vfs.contains(name);
    if (still_exists && !after.suspended.contains(name)) add_change({"vf", name}, "resumed", {});
  }
  // An invalid stored VF was not running, so it is in neither set of tables.
  const std::set<std::string_view> stored_names(
      std::from_range, after.stored | std::views::transform(&StoredVf::name));
  for (const auto& [name, errors] : before.invalid_vfs) {
    if (!stored_names.contains(name)) add_change({"stored vf", name}, "removed", {});
  }
  std::set<std::string_view> removed_identities;
  for (const VfIdentity& identity : before.identities) {
    if (identity.absent_since != 0) removed_identities.insert(identity.name);
  }
  for (const VfIdentity& identity : after.identities) removed_identities.erase(identity.name);
  for (const std::string_view name : removed_identities)
    add_change({"identity", std::string(name)}, "removed", {});
  return changes;
}

}  // namespace madtun
