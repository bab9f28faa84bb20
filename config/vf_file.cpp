#include "config/vf_file.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "config/identities.hpp"
#include "config/table_reader.hpp"
#include "config/toml_file.hpp"
#include "control/tenants.hpp"
#include "mad/text.hpp"
#include "os/printable.hpp"

namespace madtun {
namespace {

// Returns the settings that the equivalent flags of `vf add` would produce.
StoredVf make_stored_vf(const Value& table) {
  StoredVf vf{table.key};
  for (const Value& value : table.items) {
    std::vector<std::string_view> items;
    for (const Value& item : parse_list(value, 0, SIZE_MAX)) items.push_back(item.text);
    vf.settings[value.key] = join_strings(items, ",");
  }
  return vf;
}

// An accidentally empty file must not prune every VF, so a file with no VFs must contain [vf].
const Value& get_vf_tables(const Value& root, const std::string& path, TableReader& reader) {
  for (const Value& value : root.items) {
    if ((value.key == "vf" || value.key == "identity") && value.kind == Value::Kind::table)
      continue;
    reader.add_error(value,
                     "{} is not allowed at the top level; expected only tables such as [vf.blue]",
                     quote_text(value.key));
  }
  reader.throw_if_errors();
  if (root.has("vf")) return root.at("vf");
  throw ConfigError(path +
                    ": the file has no table; expected tables such as [vf.blue], or [vf] for none");
}

// A large export has each list as one comma-separated string, which takes less memory to parse.
Value expand_lists(Value table) {
  for (Value& value : table.items) {
    if (value.kind != Value::Kind::string || !is_list_key(value.key)) continue;
    for (const std::string& item : split_list(value.text))
      value.items.push_back({.text = item, .line = value.line});
    value.kind = Value::Kind::list;
  }
  return table;
}

std::string get_setting(const StoredVf& vf, const std::string& key) {
  const auto entry = vf.settings.find(key);
  return entry != vf.settings.end() ? entry->second : "";
}

// Returns the GUID that madtun generated or the SM assigned, by the name of each running VF.
std::map<std::string_view, Guid> index_assigned_guids(const Config& config) {
  std::map<std::string_view, Guid> guids;
  for (const VfIdentity& identity : config.identities) {
    if (identity.is_guid_assigned && identity.guid && is_identity_in_use(identity, config))
      guids[identity.name] = identity.guid;
  }
  return guids;
}

const Keys<StoredChange::RestoredIdentity>& get_identity_keys() {
  const auto parse_guid_key = [](const Value& value, StoredChange::RestoredIdentity& identity) {
    VfConfig vf;
    std::ranges::find(get_vf_keys(), "guid", &Key<VfConfig>::name)->format.parse(value, vf);
    if (!vf.policy.guid) throw InvalidValue{value};
    identity.guid = vf.policy.guid;
  };
  const auto parse_suspended = [](const Value& value, StoredChange::RestoredIdentity& identity) {
    identity.suspended = parse_boolean(value);
  };
  const auto parse_owner_ids = [](const Value& value, StoredChange::RestoredIdentity& identity) {
    identity.owner_ids = parse_string(value);
  };
  const auto parse_pkeys_crc = [](const Value& value, StoredChange::RestoredIdentity& identity) {
    identity.pkeys_crc = static_cast<uint32_t>(parse_integer(value, 0, UINT32_MAX));
  };
  static const Keys<StoredChange::RestoredIdentity> keys{
      {"owner_ids", "", {"", "UID:GID", parse_owner_ids}},
      {"pkeys_crc", "", {"", "a 32-bit number", parse_pkeys_crc}},
      {"guid", "", {"", "16 hex digits", parse_guid_key}},
      {"suspended", "", {"", "true or false", parse_suspended}}};
  return keys;
}

class VfFileReader {
 public:
  VfFileReader(const std::string& path, const Config& running)
      : path_(path), running_(running), guids_(index_assigned_guids(running)), reader_(path) {
    for (const StoredVf& vf : running.stored) unmatched_vfs_[vf.name] = &vf;
    for (const VfConfig& vf : running.vfs) {
      if (!vf.is_stored) file_vf_names_.insert(vf.policy.name);
    }
  }

  StoredChange read_change(const Value& root, bool prune) {
    for (const Value& table : get_vf_tables(root, path_, reader_).items) {
      if (check_is_table(table, "vf")) read_vf(expand_lists(table));
    }
    if (root.has("identity")) {
      for (const Value& table : root.at("identity").items) {
        if (check_is_table(table, "identity")) read_identity(table);
      }
    }
    for (const auto& [name, vf] : unmatched_vfs_) {
      if (prune && !vf->settings.contains("managed_by")) change_.removed.insert(name);
    }
    reader_.throw_if_errors();
    // Of two stored VFs that conflict, the earlier one runs.
    std::ranges::stable_partition(change_.written, [&](const StoredVf& vf) {
      return !change_.unvalidated.contains(vf.name);
    });
    return std::move(change_);
  }

 private:
  bool check_is_table(const Value& table, std::string_view kind) {
    if (table.kind == Value::Kind::table) return true;
    reader_.add_error(table, "{} must be inside a named table, such as [{}.NAME]",
                      quote_text(table.key), kind);
    return false;
  }

  // A managed VF may be changed only by a table with the same `managed_by`.
  bool check_manager(const Value& table, const StoredVf& existing, const std::string& manager) {
    const std::string existing_manager = get_setting(existing, "managed_by");
    if (existing_manager.empty() || existing_manager == manager) return true;
    reader_.add_error(table, "vf {} is managed by {}; expected another name, or managed_by = {}",
                      existing.name, existing_manager, quote_text(existing_manager));
    return false;
  }

  void read_identity(const Value& table) {
    const std::string name = escape_control_characters(table.key);
    if (const auto entry = unmatched_vfs_.find(name); entry != unmatched_vfs_.end())
      check_manager(table, *entry->second, "");
    reader_.parse_table(table, "identity " + name + ": ", get_identity_keys(),
                        change_.restored[name]);
  }

  void read_vf(const Value& table) {
    const std::string& name = table.key;
    StoredVf desired = make_stored_vf(table);
    const bool is_set_aside = get_setting(desired, "set_aside") == "true";
    if (is_set_aside) desired.settings.erase("set_aside");
    const auto node = unmatched_vfs_.extract(name);
    const StoredVf* const existing = node ? node.mapped() : nullptr;
    if (existing != nullptr) {
      if (!check_manager(table, *existing, get_setting(desired, "managed_by"))) return;
      desired.lease = existing->lease;
      // A file that was written when 0x7fff was the default keeps its meaning for that VF.
      if (existing->has_migrated_pkeys && !desired.settings.contains("gids")) {
        const std::string pkeys = get_setting(*existing, "pkeys");
        desired.has_migrated_pkeys =
            desired.settings.emplace("pkeys", pkeys).first->second == pkeys;
      }
      // An export also contains the invalid VFs. If their settings are the same, they are skipped.
      if (running_.invalid_vfs.contains(name) &&
          settings_to_json(*existing) == settings_to_json(desired)) {
        return;
      }
    }
    if (is_set_aside) {
      change_.unvalidated.insert(escape_control_characters(name));
      return change_.written.push_back(escape_stored_vf(desired));
    }
    if (file_vf_names_.contains(name)) {
      return reader_.add_error(table,
                               "vf {} is defined in {}; change it there and run madtun reload",
                               name, running_.path);
    }
    VfConfig vf;
    reader_.parse_table(table, "vf " + escape_control_characters(name) + ": ", get_vf_keys(), vf);
    if (existing != nullptr && is_guid_already_assigned(name, vf.policy)) {
      desired.settings.erase("guid");
      if (existing->settings.contains("guid"))
        desired.settings["guid"] = existing->settings.at("guid");
    }
    if (existing != nullptr && *existing == desired) return;
    change_.source_locations[name] = reader_.format_location(table);
    change_.written.push_back(std::move(desired));
  }

  bool is_guid_already_assigned(const std::string& name, const VfPolicy& desired) const {
    return guids_.contains(name) && guids_.at(name) == desired.guid && desired.gids.empty() &&
           !desired.has_function();
  }

  const std::string& path_;
  const Config& running_;
  const std::map<std::string_view, Guid> guids_;
  TableReader reader_;
  // Stored VFs that no table has matched yet.
  std::map<std::string, const StoredVf*> unmatched_vfs_;
  std::set<std::string> file_vf_names_;  // VFs defined in the configuration file.
  StoredChange change_;
};

// Returns one entry for each name. The identity in use has priority, then that of a stored VF.
Rows<ExportedIdentity> export_identities(const Config& running,
                                         const std::set<std::string_view>& managed_names) {
  std::map<std::string_view, const VfIdentity*> identities;
  for (const VfIdentity& identity : running.identities) {
    const VfIdentity*& selected = identities[identity.name];
    if (selected == nullptr || is_identity_in_use(identity, running) ||
        (identity.is_stored && selected->absent_since != 0)) {
      selected = &identity;
    }
  }
  Rows<ExportedIdentity> result;
  for (const auto& [name, identity] : identities) {
    const bool is_in_vf_table = identity->is_stored && is_identity_in_use(*identity, running);
    const bool needs_guid = identity->is_guid_assigned && identity->guid && !is_in_vf_table;
    if (managed_names.contains(name) || (!needs_guid && !identity->suspended)) continue;
    result.push_back({identity->name,
                      needs_guid ? OptionalText(to_string(identity->guid)) : std::nullopt,
                      identity->suspended, identity->owner, identity->pkeys_crc});
  }
  return result;
}

}  // namespace

VfExport export_vfs(const Config& running) {
  const auto guids = index_assigned_guids(running);
  std::map<std::string_view, const VfConfig*> running_vfs;
  for (const VfConfig& vf : running.vfs) running_vfs[vf.policy.name] = &vf;
  std::set<std::string_view> managed_names;
  VfExport result;
  for (const StoredVf& stored : running.stored) {
    const std::string& name = stored.name;
    if (stored.settings.contains("managed_by")) {
      managed_names.insert(name);
      continue;
    }
    ExportedVf& vf =
        result.vfs.emplace_back(ExportedVf{name, Json::object(), running.suspended.contains(name),
                                           running.invalid_vfs.contains(name)});
    if (vf.set_aside) {
      vf.keys = settings_to_json(stored);
      continue;
    }
    const Json effective_keys = keys_to_json(get_vf_keys(), *running_vfs.at(name));
    for (const auto& [key, value] : effective_keys.items()) {
      if (key == "guid" && guids.contains(name)) {
        vf.keys[key] = to_string(guids.at(name));
      } else if (stored.settings.contains(key) || (key == "port" && running.ports.size() > 1)) {
        vf.keys[key] = value;
      }
    }
  }
  // Stored VFs are ordered by last change. Sorting by name keeps a diff of two exports minimal.
  std::ranges::sort(result.vfs, {}, &ExportedVf::name);
  result.identities = export_identities(running, managed_names);
  return result;
}

StoredChange read_vf_file(std::string_view text, const std::string& path, bool prune,
                          const Config& running) {
  return VfFileReader(path, running).read_change(parse_toml(text, path), prune);
}

}  // namespace madtun
