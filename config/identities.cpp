#include "config/identities.hpp"

#include <boost/crc.hpp>

#include <algorithm>
#include <format>
#include <map>
#include <ranges>
#include <utility>
#include <vector>

#include "mad/text.hpp"

namespace madtun {
namespace {

std::string format_owner_ids(const Owner& owner) {
  return (owner.user ? std::to_string(*owner.user) : "") + ":" +
         (owner.group ? std::to_string(*owner.group) : "");
}

// The order of the keys is ignored.
uint32_t compute_pkeys_crc(const VfPolicy& policy) {
  boost::crc_32_type crc;
  std::set<uint16_t> values;
  for (const Pkey pkey : policy.pkeys) values.insert(pkey.value());
  for (const uint16_t value : values) crc.process_bytes(&value, sizeof value);
  return crc.checksum();
}

// Returns the identity among `candidates`, which have the VF's name, that belongs to `vf`.
auto find_matching_identity(std::vector<VfIdentity>& candidates, const VfConfig& vf) {
  const auto current = std::ranges::find_if(candidates, [&](const VfIdentity& identity) {
    return identity.absent_since == 0 && identity.is_stored == vf.is_stored;
  });
  const auto previous = std::ranges::find_if(candidates, [&](const VfIdentity& identity) {
    if (identity.owner.empty()) return !identity.is_stored;  // Its owner and keys are unknown.
    return identity.owner == format_owner_ids(vf.owner) &&
           identity.pkeys_crc == compute_pkeys_crc(vf.policy);
  });
  return current != candidates.end() ? current : previous;
}

VfIdentity update_identity(std::vector<VfIdentity>& candidates, VfConfig& vf,
                           const std::function<uint64_t()>& generate_random) {
  VfPolicy& policy = vf.policy;
  VfIdentity identity{.name = policy.name};
  const auto match = find_matching_identity(candidates, vf);
  const bool is_new = match == candidates.end();
  if (!is_new) {
    identity = std::move(*match);
    candidates.erase(match);
  } else {
    // The guests of a VF that this one replaces may stay attached, so its suspension continues.
    identity.suspended = std::ranges::any_of(candidates, [](const VfIdentity& other) {
      return other.suspended && other.absent_since == 0;
    });
  }
  // A router allocates a GUID that is left zero here, or retains the one that it has for this name.
  // The latter is correct for a migrated identity, but not if the name had another identity.
  const bool is_migrated = !is_new && identity.instance == 0;
  const bool must_generate =
      policy.guid_mode == GuidMode::generated ? !is_migrated : is_new && !candidates.empty();
  identity.is_guid_assigned = policy.has_assigned_guid();
  if (!identity.is_guid_assigned) {
    identity.guid = policy.guid;
  } else if (!identity.guid && must_generate) {
    identity.guid = make_random_guid(generate_random());
  }
  const std::string owner = format_owner_ids(vf.owner);
  if (identity.instance == 0 || identity.owner != owner) identity.instance = generate_random() | 1;
  identity.is_stored = vf.is_stored;
  identity.owner = owner;
  identity.pkeys_crc = compute_pkeys_crc(policy);
  identity.absent_since = 0;
  if (std::exchange(identity.port, vf.port) != vf.port) identity.device.clear();

  policy.instance = identity.instance;
  policy.assigned_guid = identity.is_guid_assigned ? identity.guid : Guid();
  policy.suspended = identity.suspended;
  return identity;
}

bool has_identity_expired(const VfIdentity& identity, int64_t unix_time) {
  return identity.absent_since != 0 &&
         identity.absent_since < unix_time - kIdentityRetention.count();
}

// Appends the identities that no running VF uses, except those of deleted stored VFs.
void retain_unused_identities(Config& config, std::vector<VfIdentity> unused, int64_t unix_time) {
  std::erase_if(unused, [&](const VfIdentity& identity) {
    return identity.is_stored && !config.invalid_vfs.contains(identity.name);
  });
  for (VfIdentity& identity : unused) {
    if (!identity.is_stored && identity.absent_since == 0) identity.absent_since = unix_time;
    // The operator may give an explicit GUID to another VF. It stays in the VF's own settings.
    if (!identity.is_guid_assigned) identity.guid = {};
  }
  // Above the limit, the identities that have been absent longest are dropped.
  std::ranges::stable_sort(unused, std::greater(), &VfIdentity::absent_since);
  size_t absent_count = 0;
  for (VfIdentity& identity : unused) {
    if (identity.is_stored || ++absent_count <= kMaxVfs)
      config.identities.push_back(std::move(identity));
  }
}

void reject_reserved_guids(Config& config, const std::set<std::string>& changed_vfs) {
  std::multimap<Guid, const VfIdentity*> owners;
  for (const VfIdentity& identity : config.identities) {
    if (identity.is_guid_assigned && identity.guid) owners.emplace(identity.guid, &identity);
  }
  std::erase_if(config.vfs, [&](const VfConfig& vf) {
    const std::string& name = vf.policy.name;
    const auto [first, last] = owners.equal_range(vf.policy.get_guid());
    const auto entry =
        std::find_if(first, last, [&](const auto& other) { return other.second->name != name; });
    if (entry == last) return false;
    const VfIdentity& owner = *entry->second;
    std::string error =
        std::format("vf {}: guid: {} is a duplicate of vf {}'s; expected a unique GUID", name,
                    to_string(owner.guid), owner.name);
    if (owner.absent_since != 0) {
      error += std::format(". That VF has left the file; madtun vf del {} releases its GUID",
                           owner.name);
    }
    if (!vf.is_stored) throw ConfigError(config.path + ": " + error);
    if (changed_vfs.contains(name) || !vf.policy.guid) throw ConfigError(error);
    config.invalid_vfs[name] = error;
    config.warnings.push_back("a stored VF is set aside: " + error);
    return true;
  });
}

}  // namespace

void assign_identities(Config& config, const std::set<std::string>& changed_vfs, int64_t unix_time,
                       const std::function<uint64_t()>& generate_random) {
  std::map<std::string, std::vector<VfIdentity>> candidates;
  for (VfIdentity& identity : std::exchange(config.identities, {})) {
    if (!has_identity_expired(identity, unix_time))
      candidates[identity.name].push_back(std::move(identity));
  }
  for (VfConfig& vf : config.vfs)
    config.identities.push_back(update_identity(candidates[vf.policy.name], vf, generate_random));
  retain_unused_identities(
      config, {std::from_range, candidates | std::views::values | std::views::join}, unix_time);
  reject_reserved_guids(config, changed_vfs);

  config.suspended.clear();
  for (const VfConfig& vf : config.vfs) {
    if (vf.policy.suspended) config.suspended.insert(vf.policy.name);
  }
  for (const VfIdentity& identity : config.identities) {
    if (identity.suspended && identity.is_stored && config.invalid_vfs.contains(identity.name) &&
        config.find_vf(identity.name) == nullptr) {
      config.suspended.insert(identity.name);
    }
  }
}

VfIdentity& get_or_add_identity(Config& config, const std::string& name) {
  const VfConfig* const vf = config.find_vf(name);
  const bool is_stored = vf != nullptr ? vf->is_stored : config.invalid_vfs.contains(name);
  const bool exists = vf != nullptr || is_stored;
  const auto it = std::ranges::find_if(config.identities, [&](const VfIdentity& identity) {
    return identity.name == name && identity.is_stored == is_stored &&
           (identity.absent_since == 0 || !exists);
  });
  if (it != config.identities.end()) return *it;
  return config.identities.emplace_back(VfIdentity{.name = name, .is_stored = is_stored});
}

}  // namespace madtun
