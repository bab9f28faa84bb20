#include "demux/sa/aliases/alias_allocator.hpp"

#include <utility>

namespace madtun {
namespace {

using Origin = PersistentState::Alias::Origin;

// Each SM restart can add one GUID for each slot.
constexpr size_t kMaxUsedSmGuids = 4096;

PersistentState::Alias make_used_guid_record(Guid guid) {
  return {.guid = guid, .origin = Origin::assigned, .slot = PersistentState::Alias::kUsedBefore};
}

bool has_guid_or_slot(const PersistentState::Alias& record) {
  return record.guid || record.slot != 0;
}

}  // namespace

AliasGuid* AliasAllocator::find_alias(VfId vf_id) {
  const auto it = aliases_.find(vf_id);
  return it != aliases_.end() ? &it->second : nullptr;
}

void AliasAllocator::store_record(AliasGuid& alias, Record record) {
  if (has_guid_or_slot(alias.record)) context_.delegate.erase_record(alias.record);
  alias.record = std::move(record);
  if (has_guid_or_slot(alias.record))
    alias.serial = last_serial_ = context_.delegate.store_record(alias.record);
}

void AliasAllocator::retire_guid(Guid guid) {
  if (retired_guids_.try_emplace(guid).second) context_.delegate.store_record(Record{.guid = guid});
}

void AliasAllocator::abandon_slot(uint8_t slot) {
  if (abandoned_slots_.insert(slot).second) context_.delegate.store_record(Record{.slot = slot});
}

void AliasAllocator::mark_guid_used(Guid guid) {
  if (used_sm_guids_.contains(guid)) return;
  if (used_sm_guids_.size() >= kMaxUsedSmGuids) {
    const Guid evicted_guid = used_sm_guids_.extract(used_sm_guids_.begin()).value();
    context_.delegate.erase_record(make_used_guid_record(evicted_guid));
  }
  used_sm_guids_.insert(guid);
  context_.delegate.store_record(make_used_guid_record(guid));
}

// Leaves `alias` with no GUID.
void AliasAllocator::retire_alias(AliasGuid& alias) {
  const Guid guid = alias.record.guid;
  if (guid && (alias.record.origin == Origin::assigned || is_opensm_guid(guid)))
    mark_guid_used(guid);
  if (owners_.erase(alias.record.guid) != 0) retire_guid(alias.record.guid);
  if (!alias.record.guid && alias.record.slot != 0) abandon_slot(alias.record.slot);
  store_record(alias, {.vf = alias.record.vf, .origin = alias.record.origin});
  alias = {.record = alias.record, .last_slot = alias.last_slot};
  on_change_();
}

void AliasAllocator::allocate_guid(VfId vf_id, AliasGuid& alias, Origin origin) {
  const Guid guid = origin == Origin::generated ? make_random_guid(context_.generate_secret())
                                                : context_.vfs.find(vf_id)->policy.guid;
  replace_guid(vf_id, alias, guid, origin);
}

void AliasAllocator::replace_guid(VfId vf_id, AliasGuid& alias, Guid guid, Origin origin) {
  retire_alias(alias);
  // One change may move a GUID between two VFs, in either order.
  if (const auto it = owners_.find(guid); it != owners_.end())
    retire_alias(aliases_.at(it->second));
  if (guid) owners_[guid] = vf_id;
  store_record(alias, {context_.vfs.find(vf_id)->policy.name, guid, origin});
}

// The GUID itself is unchanged, so its registration need not wait for this record to be on disk.
void AliasAllocator::record_held_slot(AliasGuid& alias, uint8_t slot) {
  if (!alias.record.guid || alias.record.slot == slot) return;
  context_.delegate.erase_record(alias.record);
  alias.record.slot = slot;
  context_.delegate.store_record(alias.record);
}

void AliasAllocator::reserve_slot(AliasGuid& alias, uint8_t slot) {
  if (alias.record.slot != slot)
    store_record(alias, {alias.record.vf, {}, alias.record.origin, slot});
}

bool AliasAllocator::accept_assigned_guid(VfId vf_id, AliasGuid& alias, Guid guid) {
  if (used_sm_guids_.contains(guid) && !is_allocated(guid)) {
    retire_guid(guid);
    store_record(alias, {.vf = alias.record.vf});  // Ends the reservation of the slot.
    allocate_guid(vf_id, alias, Origin::generated);
    return true;
  }
  // The SM may assign a GUID that belongs to another VF and has yet to be registered again.
  const bool is_accepted = guid && owners_.emplace(guid, vf_id).second;
  store_record(alias, {alias.record.vf, is_accepted ? guid : Guid(), alias.record.origin});
  return is_accepted;
}

void AliasAllocator::retire_abandoned_slots(const std::vector<Guid>& guid_table) {
  for (const uint8_t slot : std::exchange(abandoned_slots_, {})) {
    const Guid guid = slot < guid_table.size() ? guid_table[slot] : Guid();
    if (slot != 0 && guid && !is_allocated(guid)) retire_guid(guid);
    context_.delegate.erase_record(Record{.slot = slot});
  }
}

void AliasAllocator::on_vf_changed(const VfPolicy& old_policy, Vf& vf) {
  const VfPolicy& policy = vf.policy;
  if (vf.shares_guid() || context_.port.is_roce() || !policy.gids.empty()) return on_vf_removed(vf);
  AliasGuid& alias = aliases_[vf.id];
  const Record old = alias.record;
  // A new instance must not inherit the SA's records, even if it keeps the GUID.
  if (old.guid && old_policy.instance != policy.instance) {
    retire_guid(old.guid);
    on_change_();
  }
  const Guid guid = policy.get_guid();
  const bool is_new_request = std::exchange(applied_guids_[vf.id], guid) != guid;
  const auto get_origin = [&](Guid selected_guid) {
    if (policy.guid) return Origin::configured;
    return is_opensm_guid(selected_guid) ? Origin::assigned : Origin::generated;
  };
  if (guid && guid != old.guid && (policy.guid || is_new_request)) {
    replace_guid(vf.id, alias, guid, get_origin(guid));
  } else if (!old.guid) {
    if (!context_.port.guid) return;  // The adapter is absent, and may have stored a GUID.
    const bool is_assigned = policy.guid_mode == GuidMode::assigned;
    if (!is_assigned || old.origin != Origin::assigned)
      allocate_guid(vf.id, alias, is_assigned ? Origin::assigned : Origin::generated);
  } else if ((old.origin == Origin::configured) != bool{policy.guid}) {
    store_record(alias, {old.vf, old.guid, get_origin(old.guid), old.slot});
  }
}

void AliasAllocator::on_vf_removed(Vf& vf) {
  applied_guids_.erase(vf.id);
  if (auto node = aliases_.extract(vf.id)) retire_alias(node.mapped());
}

Guid AliasAllocator::add_temporary_alias() {
  const Guid guid = make_random_guid(context_.generate_secret());
  owners_[guid] = kTemporaryId;
  store_record(aliases_[kTemporaryId], {.guid = guid, .origin = Origin::generated});
  on_change_();
  return guid;
}

void AliasAllocator::remove_temporary_alias() {
  AliasGuid alias = aliases_.extract(kTemporaryId).mapped();
  if (alias.last_slot == 0) owners_.erase(alias.record.guid);  // It was never sent to the SA.
  retire_alias(alias);
}

void AliasAllocator::save(PersistentState& state) const {
  for (const auto& [vf_id, alias] : aliases_) {
    if (has_guid_or_slot(alias.record)) state.aliases.push_back(alias.record);
  }
  for (const auto& [guid, retry] : retired_guids_) state.aliases.push_back({.guid = guid});
  for (const uint8_t slot : abandoned_slots_) state.aliases.push_back({.slot = slot});
  for (const Guid guid : used_sm_guids_) state.aliases.push_back(make_used_guid_record(guid));
}

void AliasAllocator::restore(const PersistentState& state) {
  for (const Record& record : state.aliases) {
    const Vf* const vf = context_.vfs.find(record.vf);
    if (record.guid && record.slot == Record::kUsedBefore) {
      used_sm_guids_.insert(record.guid);
    } else if (vf != nullptr && !aliases_.contains(vf->id) && !is_allocated(record.guid)) {
      aliases_[vf->id] = {record};
      if (record.guid) owners_[record.guid] = vf->id;
    } else if (record.guid) {
      if (record.origin == Origin::assigned) mark_guid_used(record.guid);
      retire_guid(record.guid);
    } else {
      abandon_slot(record.slot);
    }
  }
}

}  // namespace madtun
