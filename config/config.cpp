// Builds a Config from the file's tables and from stored VFs.
//
// Each value is parsed by its Key (keys.hpp). The checks here involve several keys or tables: a
// VF's port must exist, and names, GUIDs and IP addresses must be unique. An error in the file
// rejects the whole file. A stored VF is converted to the same kind of table and has the same
// checks, but an error disables only that VF.
#include "config/config.hpp"

#include <boost/algorithm/string/classification.hpp>
#include <boost/algorithm/string/replace.hpp>
#include <boost/algorithm/string/trim.hpp>

#include <algorithm>
#include <filesystem>
#include <format>
#include <map>
#include <set>

#include "config/identities.hpp"
#include "config/table_reader.hpp"
#include "config/toml_file.hpp"
#include "mad/text.hpp"
#include "os/files.hpp"

namespace madtun {
namespace {

constexpr size_t kMaxSmKeyFileSize = 1024;
constexpr std::array kFirmwareClasses{0x09, 0x0a, 0x21};

// Returns whether the table's name is safe as a directory name, and reports an error if not.
bool check_name(std::string_view kind, const Value& table, TableReader& reader) {
  const auto is_safe = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '-' || c == '.';
  };
  const std::string& name = table.key;
  const bool is_valid = !name.empty() && name.size() <= kMaxNameLength && name.front() != '.' &&
                        name.front() != '-' && std::ranges::all_of(name, is_safe);
  if (is_valid) return true;
  reader.add_error(
      table,
      "{} name {} is not valid; expected up to {} letters, digits, '_', '-' and '.', not "
      "starting with '-' or '.'",
      kind, quote_text(name), kMaxNameLength);
  return false;
}

// Returns the [kind.NAME] tables that have a valid name, in file order.
std::vector<const Value*> get_named_tables(const Value& root, std::string_view kind,
                                           TableReader& reader) {
  const Value& parent = root.at(kind);
  if (!root.has(kind) || parent.kind != Value::Kind::table) return {};
  if (parent.items.size() > kMaxVfs) {
    reader.add_error(parent, "{} [{}] tables; the limit is {}", parent.items.size(), kind, kMaxVfs);
    return {};
  }
  std::vector<const Value*> tables;
  for (const Value& table : parent.items) {
    if (table.kind != Value::Kind::table) {
      reader.add_error(table, "{} must be inside a named table, such as [{}.NAME]",
                       quote_text(table.key), kind);
    } else if (check_name(kind, table, reader)) {
      tables.push_back(&table);
    }
  }
  return tables;
}

Value make_table(const StoredVf& vf) {
  Value table{vf.name, Value::Kind::table};
  for (const auto& [key, text] : vf.settings) {
    Value& value = table.items.emplace_back(Value{.key = key, .text = text});
    if (!is_list_key(key)) continue;
    value = {key, Value::Kind::list, "[...]"};
    for (const std::string& item : split_list(text)) value.items.push_back({.text = item});
  }
  return table;
}

std::string read_required_file(const std::string& path, size_t max_size) {
  if (auto text = read_file(path, max_size)) return std::move(*text);
  throw ConfigError("cannot read " + path + ": no such file");
}

// Resolves a relative path against the directory of the configuration file.
std::filesystem::path resolve_path(const Config& config, const std::string& path) {
  return std::filesystem::absolute(config.path).parent_path() / path;
}

// The error omits the content, which may be the secret key with one wrong character.
uint64_t read_sm_key(const std::string& path) {
  const std::string text = read_required_file(path, kMaxSmKeyFileSize);
  const auto is_space_or_bom = boost::is_space() || boost::is_any_of("\ufeff");
  if (auto key = parse_number(boost::trim_copy_if(text, is_space_or_bom))) return *key;
  throw ConfigError(
      path + " contains no key; expected one number, decimal or 0x and hex digits, in UTF-8");
}

void add_port(const Value& table, Config& config, TableReader& reader) {
  PortConfig port{.name = table.key};
  reader.parse_table(table, "port " + port.name + ": ", get_port_keys(), port);
  if (table.has("number") && !table.has("device")) {
    reader.add_error(table, "port {}: number requires device", port.name);
  }
  try {
    if (!port.sa_key_file.empty())
      port.policy.sm_key = read_sm_key(resolve_path(config, port.sa_key_file));
  } catch (const std::runtime_error& error) {
    reader.add_error(table.at("sa_key_file"), "port {}: sa_key_file: {}", port.name, error.what());
  }
  const auto duplicate_port = std::ranges::find(config.ports, port.hardware, &PortConfig::hardware);
  if (duplicate_port != config.ports.end())
    reader.add_error(table, "port {}: duplicate of port {}", port.name, duplicate_port->name);
  config.ports.push_back(port);
}

// Reports the errors that involve several keys of one VF.
struct VfErrorReporter {
  const Value& table;
  TableReader& reader;

  void operator()(const char* key, std::string_view description,
                  std::string_view expected_form) const {
    reader.add_error(table.at(key), "vf {}: {}: {}; expected {}", table.key, key, description,
                     expected_form);
  }
};

// Checks `addresses`, `address_pkey`, `rdma_cm` and `tos` against the VF's other keys.
void check_rdma_cm_keys(const VfPolicy& policy, const VfErrorReporter& add_error) {
  const Value& table = add_error.table;
  const bool is_roce = table.has("gids");
  if (policy.rdma_cm && !policy.classes[UMAD_CLASS_CM])
    add_error("rdma_cm", "classes does not include CM", R"("cm" among the classes)");
  if (policy.tos && !is_roce) {
    add_error("tos", "a ToS requires RoCE; on InfiniBand the SM selects the service level",
              "gids to be set, or no tos");
  }
  // An invalid item has its own error, so the key counts unless it is an empty list.
  const Value& addresses = table.at("addresses");
  if (!table.has("addresses") || (addresses.kind == Value::Kind::list && addresses.items.empty())) {
    if (policy.address_pkey)
      add_error("address_pkey", "the VF has no addresses", "addresses, or no address_pkey");
    if (!policy.rdma_cm || is_roce) return;
    if (table.has("pci")) {
      add_error("rdma_cm", "the guest of a PCI function uses its own kernel's RDMA-CM",
                "no rdma_cm, or no pci");
    } else if (policy.guid_mode == GuidMode::shared) {
      add_error("rdma_cm", R"(a VF with guid "shared" connects only from its IP addresses)",
                "addresses to be set");
    }
    return;
  }
  if (is_roce) {
    return add_error("addresses", "this key is for InfiniBand, and gids makes this a RoCE VF",
                     "its IP addresses in gids only");
  }
  if (table.has("pci")) {
    return add_error("addresses", "the guest of a PCI function configures its own IP addresses",
                     "no addresses, or no pci");
  }
  if (!policy.rdma_cm) add_error("addresses", "only RDMA-CM uses them", "rdma_cm = true");
  if (policy.pkeys.empty()) {
    add_error("addresses", "the VF is in no partition", "pkeys to be set");
  } else if (policy.address_pkey &&
             !std::ranges::contains(policy.pkeys, policy.address_pkey.partition(),
                                    &Pkey::partition)) {
    add_error("address_pkey", to_string(policy.address_pkey) + " is not in pkeys",
              "the key of one of the VF's partitions");
  }
}

// Adds VFs to a Config, and tracks the names, GUIDs and addresses in use.
class VfListBuilder {
 public:
  explicit VfListBuilder(Config& config) : config_(config) {
    for (const PortConfig& port : config.ports) ports_.push_back(port.name);
    for (const VfConfig& vf : config.vfs) record_identities(vf);
    for (const VfIdentity& identity : config.identities) {
      if (identity.is_stored) stored_identities_[identity.name] = &identity;
    }
  }

  void add_from_file(const Value& table, TableReader& reader) {
    add_vf(parse_vf(table, reader), table, reader);
  }

  // If this throws, the Config is unchanged.
  void add_stored(const Value& table) {
    TableReader reader;
    if (check_name("vf", table, reader) && names_.contains(table.key)) {
      reader.add_error(
          table, "vf {0}: {1} has a VF of this name; madtun vf del {0} deletes the stored one",
          table.key, config_.path);
    }
    reader.throw_if_errors();
    if (config_.vfs.size() >= kMaxVfs) {
      reader.add_error(table, "vf {}: the VF count is at its limit of {}", table.key, kMaxVfs);
    }
    VfConfig vf = parse_vf(table, reader);
    vf.is_stored = true;
    if (const auto result = check_can_chown(vf.owner); !result)
      reader.add_error(table, "vf {}: owner: {}", table.key, result.error());
    reader.throw_if_errors();
    add_vf(vf, table, reader);
  }

 private:
  VfConfig parse_vf(const Value& table, TableReader& reader) const {
    const VfErrorReporter add_error{table, reader};
    VfConfig vf{.policy = {.name = table.key}};
    VfPolicy& policy = vf.policy;
    reader.parse_table(table, "vf " + table.key + ": ", get_vf_keys(), vf);
    const bool is_roce = table.has("gids");
    if (is_roce && !table.has("pkeys")) policy.pkeys = {Pkey::full(kDefaultPartition)};

    const bool has_invalid_port = vf.port.empty() && table.has("port");
    if (vf.port.empty() && ports_.size() == 1) vf.port = ports_.front();
    if (vf.port.empty() && !table.has("port")) vf.port = find_previous_port(table.key);
    if (!has_invalid_port && std::ranges::find(ports_, vf.port) == ports_.end()) {
      add_error("port",
                vf.port.empty() ? "no port is specified" : quote_text(vf.port) + " is not a [port]",
                std::format("one of {}", join_strings(ports_, ", ")));
    }
    if (const auto owner = guid_owners_.find(policy.guid); owner != guid_owners_.end()) {
      add_error("guid", describe_duplicate(policy.guid, owner->second), "a unique GUID");
    }
    if (table.has("vlan") && table.has("vlans")) {
      add_error("vlans", "vlan is also set",
                "either vlan (forced by the host) or vlans (selected by the guest)");
    }
    for (const char* key : {"vlan", "vlans"}) {
      if (table.has(key) && !is_roce && !table.has("pci"))
        add_error(key, "a VLAN requires RoCE", "gids to be set");
    }
    if (const auto owner = function_owners_.find(policy.pci); owner != function_owners_.end()) {
      add_error("pci", policy.pci + " belongs to vf " + owner->second, "an unused PCI function");
    }
    if (table.has("pci") && table.has("vlans")) {
      add_error("vlans", "a PCI function cannot be restricted to a list of VLANs",
                "vlan, or no pci");
    }
    if (table.has("pci") &&
        (policy.guid_mode == GuidMode::shared || policy.guid_mode == GuidMode::assigned)) {
      add_error("guid", "a PCI function requires an explicit GUID", "16 hex digits, or no pci");
    }
    check_rdma_cm_keys(policy, add_error);
    if (is_roce && policy.guid_mode == GuidMode::shared) {
      add_error("guid", "\"shared\" requires InfiniBand", "gids to be unset");
    }
    for (const Gid& gid : policy.gids) {
      for (const Vlan vlan : policy.vlans) {
        const auto owner = gid_owners_.find({vf.port, gid, vlan});
        if (owner == gid_owners_.end()) continue;
        add_error("gids", describe_duplicate(gid, owner->second),
                  "a unique pair of address and VLAN");
        break;
      }
    }
    const Partition partition = policy.get_address_partition();
    for (const Gid& address : policy.addresses) {
      const auto owner = address_owners_.find({partition, address});
      if (!partition || owner == address_owners_.end()) continue;
      add_error("addresses", describe_duplicate(address, owner->second),
                "an address that is unique in partition " + format_hex(partition.value(), 4));
    }
    return vf;
  }

  // Returns the [port] table of a stored VF's identity, or an empty string. The device finds a
  // table that was renamed, or written for the port that the service selected by default.
  std::string find_previous_port(const std::string& name) const {
    const auto entry = stored_identities_.find(name);
    if (entry == stored_identities_.end()) return "";
    const VfIdentity& identity = *entry->second;
    if (std::ranges::contains(ports_, identity.port)) return identity.port;
    const auto port = std::ranges::find_if(config_.ports, [&](const PortConfig& candidate) {
      return candidate.hardware.to_string() == identity.device;
    });
    return port != config_.ports.end() ? port->name : "";
  }

  static std::string describe_duplicate(const auto& id, const std::string& owner) {
    return to_string(id) + " is a duplicate of vf " + owner + "'s";
  }

  void add_vf(const VfConfig& vf, const Value& table, const TableReader& reader) {
    for (const int id : kFirmwareClasses) {
      if (!vf.policy.classes[id]) continue;
      config_.warnings.push_back(
          std::format("{}vf {}: class {} reaches adapter and switch firmware",
                      reader.format_location(table.at("classes")), table.key, format_hex(id, 2)));
    }
    record_identities(vf);
    config_.vfs.push_back(vf);
  }

  void record_identities(const VfConfig& vf) {
    const VfPolicy& policy = vf.policy;
    names_.insert(policy.name);
    if (policy.guid) guid_owners_.emplace(policy.guid, policy.name);
    if (policy.has_function()) function_owners_.emplace(policy.pci, policy.name);
    for (const Gid& gid : policy.gids) {
      for (const Vlan vlan : policy.vlans) gid_owners_[{vf.port, gid, vlan}] = policy.name;
    }
    for (const Gid& address : policy.addresses)
      address_owners_.emplace(std::pair(policy.get_address_partition(), address), policy.name);
  }

  Config& config_;
  std::vector<std::string_view> ports_;
  std::set<std::string> names_;
  std::map<std::string_view, const VfIdentity*> stored_identities_;
  std::map<Guid, std::string> guid_owners_;
  std::map<std::string, std::string> function_owners_;
  std::map<std::tuple<std::string, Gid, Vlan>, std::string> gid_owners_;
  // The key has no port, because the ports of a host are usually in one subnet.
  std::map<std::pair<Partition, Gid>, std::string> address_owners_;
};

}  // namespace

Config parse_config(std::string_view text, const std::string& path) {
  const Value root = parse_toml(text, path);
  TableReader reader(path);
  Config config{.path = path, .is_file_empty = root.items.empty()};
  reader.parse_table(root, "", get_service_keys(), config);
  for (std::string* setting : {&config.runtime_dir, &config.state_dir, &config.cdi_file}) {
    if (!setting->empty()) *setting = resolve_path(config, *setting).lexically_normal();
    if (setting->size() > 1 && setting->ends_with('/')) setting->pop_back();
  }
  for (const Value* table : get_named_tables(root, "port", reader))
    add_port(*table, config, reader);
  if (config.ports.empty()) config.ports.push_back({.name = "default"});
  for (PortConfig& port : config.ports) {
    port.policy.max_memory = (size_t{config.max_memory_mib} << 20) / config.ports.size();
  }
  VfListBuilder builder(config);
  for (const Value* table : get_named_tables(root, "vf", reader))
    builder.add_from_file(*table, reader);
  reader.throw_if_errors();
  return config;
}

Config read_config(const std::string& path) {
  return parse_config(read_required_file(path, kMaxConfigSize), path);
}

Config add_stored_vfs(Config config, const StoredVfs& stored) {
  VfListBuilder builder(config);
  for (const StoredVf& vf : stored) {
    try {
      builder.add_stored(make_table(vf));
    } catch (const ConfigError& error) {
      config.invalid_vfs[vf.name] = error.what();
      config.warnings.push_back("a stored VF is set aside: " + join_error_lines(error.what()));
    }
    config.stored.push_back(vf);
  }
  return config;
}

std::set<std::string> StoredChange::get_validated_names() const {
  std::set<std::string> names;
  for (const StoredVf& vf : written) {
    if (!unvalidated.contains(vf.name)) names.insert(vf.name);
  }
  return names;
}

Config change_stored_vfs(Config config, const StoredChange& change) {
  std::set<std::string> removed_names = change.removed;
  for (const StoredVf& vf : change.written) removed_names.insert(vf.name);
  std::erase_if(config.vfs, [&](const VfConfig& existing) {
    return existing.is_stored && removed_names.contains(existing.policy.name);
  });
  std::erase_if(config.stored,
                [&](const StoredVf& existing) { return removed_names.contains(existing.name); });
  for (const std::string& name : removed_names) config.invalid_vfs.erase(name);
  std::erase_if(config.identities, [&](const VfIdentity& identity) {
    return change.removed.contains(identity.name) &&
           (identity.is_stored || identity.absent_since != 0);
  });
  config.warnings.clear();
  config = add_stored_vfs(std::move(config), change.written);

  constexpr size_t kMaxErrorCount = 100;
  std::vector<std::string> errors;
  for (const StoredVf& vf : change.written) {
    if (change.unvalidated.contains(vf.name)) continue;
    if (!config.invalid_vfs.contains(vf.name) || errors.size() == kMaxErrorCount) continue;
    const auto location = change.source_locations.find(vf.name);
    errors.push_back((location != change.source_locations.end() ? location->second : "") +
                     config.invalid_vfs.at(vf.name));
  }
  if (!errors.empty()) throw ConfigError(join_strings(errors, "\n"));
  for (const auto& [name, restored] : change.restored) {
    VfIdentity& identity = get_or_add_identity(config, name);
    if (restored.guid) identity.guid = restored.guid;
    if (identity.instance == 0) {
      identity.owner = restored.owner_ids;
      identity.pkeys_crc = restored.pkeys_crc;
    }
    identity.is_guid_assigned |= bool{restored.guid};
    identity.suspended = restored.suspended.value_or(identity.suspended);
  }
  return config;
}

std::string join_error_lines(const std::string& errors) {
  return boost::replace_all_copy(errors, "\n", "; ");
}

const VfConfig* Config::find_vf(const std::string& name) const {
  const auto entry =
      std::ranges::find_if(vfs, [&](const VfConfig& vf) { return vf.policy.name == name; });
  return entry == vfs.end() ? nullptr : &*entry;
}

const StoredVf* Config::find_stored_vf(const std::string& name) const {
  const auto entry = std::ranges::find(stored, name, &StoredVf::name);
  return entry == stored.end() ? nullptr : &*entry;
}

}  // namespace madtun
