#include "demux/sa/aliases/alias_reconciler.hpp"

#include <algorithm>
#include <ranges>

#include "demux/sa/client/query.hpp"
#include "demux/sa/records/registrations.hpp"

namespace madtun {
namespace {

using Origin = PersistentState::Alias::Origin;

constexpr size_t kMaxGuids = 255;  // PortInfo's GUIDCap is one byte.

bool has_held_slot(const AliasGuid& alias) { return alias.record.guid && alias.record.slot != 0; }

// A GUID that the SM assigned is replaced if it is a duplicate, so it waits for no owner.
bool is_owned_elsewhere(const AliasGuid& alias) {
  return alias.error == InactiveReason::duplicate_guid && alias.record.origin != Origin::assigned;
}

// Nonzero GUIDs precede zero ones, or a restarted SM might assign one of them to another VF.
enum class Priority : uint8_t { held_slot, has_guid, needs_guid };

Priority get_priority(const AliasGuid& alias) {
  if (has_held_slot(alias)) return Priority::held_slot;
  return alias.record.guid ? Priority::has_guid : Priority::needs_guid;
}

void copy_guids(const Mad& response, std::vector<Guid>& table) {
  SaRecords(response).for_each<GuidInfoRecord>([&](const GuidInfoRecord& record) {
    for (size_t entry = 0; entry < kGuidsPerBlock; ++entry) {
      const size_t slot = record.block * kGuidsPerBlock + entry;
      if (slot < table.size()) table[slot] = record.guids[entry];
    }
  });
}

}  // namespace

Task<> AliasReconciler::run_reconciliation() {
  co_await SleepUntil(context_.timers, context_.now);  // Until the router has applied the change.
  for (;;) {
    update_grace_period();
    if (context_.now < next_audit_time_) {
      wakeup_time_ = next_audit_time_;
      if (!table_.empty() && !sm_monitor_.is_sm_silent()) {
        if (co_await release_next_guid()) continue;
        if (co_await register_next_alias()) continue;
      }
      co_await wakeup_.wait(wakeup_time_);
    } else if (capacity_ != 0 && context_.now < next_read_time_) {
      co_await audit_next_alias();
    } else if (context_.sa_trust.is_restricted()) {
      co_await read_table_untrusted();
    } else if (capacity_ == 0) {
      co_await read_capacity();
    } else {
      co_await read_table();
    }
  }
}

Task<SaResponse> AliasReconciler::send_request(Mad request) {
  SaResponse response = co_await sm_monitor_.send_request(std::move(request));
  if (!response) next_audit_time_ = next_read_time_ = context_.now;
  co_return response;
}

// Checks the aliases round-robin, or the port's own GUID if there are none.
Task<> AliasReconciler::audit_next_alias() {
  Guid source = context_.port.guid;
  for (size_t count = 0; count < table_.size() && source == context_.port.guid; ++count) {
    audited_slot_ = (audited_slot_ + 1) % table_.size();
    if (allocator_.is_allocated(table_[audited_slot_])) source = table_[audited_slot_];
  }
  const auto has_path = co_await sm_monitor_.check_path_to_sm(source);
  // The audit is repeated once the SM responds. Most stalls are not restarts, and a table read from
  // every host would prolong them.
  if (!has_path && has_path.error() == SaTimeout::sm_silent) co_return;
  if (!has_path.value_or(false)) next_read_time_ = context_.now;
  if (context_.now < next_read_time_) next_audit_time_ = get_periodic_time(kAuditInterval);
}

Task<> AliasReconciler::read_capacity() {
  const PortInfoRecord query{.lid = context_.port.lid};
  const SaResponse response =
      co_await send_request(make_sa_request(UMAD_SA_METHOD_GET_TABLE, PortInfoRecord::kLid, query));
  if (!response) co_return;
  SaRecords(*response).for_each<PortInfoRecord>([this](const PortInfoRecord& record) {
    capacity_ = std::max<size_t>(record.port.guid_cap, 1);
  });
  if (capacity_ == 0) postpone_discovery();
}

Task<> AliasReconciler::read_table() {
  const GuidInfoRecord query{.lid = context_.port.lid};
  const SaResponse response =
      co_await send_request(make_sa_request(UMAD_SA_METHOD_GET_TABLE, GuidInfoRecord::kLid, query));
  if (!response) co_return;
  if (!is_conclusive(&*response)) co_return postpone_discovery();
  next_audit_time_ = get_periodic_time(kAuditInterval);
  std::vector<Guid> guids(capacity_);
  copy_guids(*response, guids);
  accept_table(std::move(guids));
}

// GUIDCap is withheld too, so the first read continues until a block does not exist.
Task<> AliasReconciler::read_table_untrusted() {
  std::vector<Guid> guids;
  for (const size_t max_size = capacity_ != 0 ? capacity_ : kMaxGuids; guids.size() < max_size;) {
    const GuidInfoRecord query{.lid = context_.port.lid,
                               .block = static_cast<uint8_t>(guids.size() / kGuidsPerBlock)};
    const SaResponse response = co_await send_request(
        make_sa_request(UMAD_METHOD_SET, GuidInfoRecord::kLid | GuidInfoRecord::kBlock, query));
    if (!response && response.error() == SaTimeout::sm_silent) co_return;
    next_audit_time_ = get_periodic_time(kAuditInterval);
    if (response && response->header().get_status_code() == Status::busy)
      co_return postpone_discovery();
    if (!response || !is_conclusive(&*response)) co_return handle_withheld_table();
    if (response->header().get_status_code() != Status::ok) break;
    guids.resize(std::min(guids.size() + kGuidsPerBlock, max_size));
    copy_guids(*response, guids);
  }
  capacity_ = guids.size();
  if (capacity_ == 0) co_return postpone_discovery();
  accept_table(std::move(guids));
}

// The SA is busy, or the SM has yet to discover the port.
void AliasReconciler::postpone_discovery() {
  next_audit_time_ =
      context_.now + discovery_backoff_.next_delay(context_.delegate.generate_random());
}

void AliasReconciler::handle_withheld_table() {
  next_read_time_ = context_.get_jittered_time(AliasRetry::kMaxDelay);
  // If the last audit found the alias, the request may only have been lost.
  if (sm_monitor_.has_path_to_sm()) return;
  next_audit_time_ = next_read_time_;
  is_table_withheld_ = true;
  set_table({});
  notify_change();
}

void AliasReconciler::accept_table(std::vector<Guid> guids) {
  next_read_time_ = get_periodic_time(kReadInterval);
  is_table_withheld_ = false;
  discovery_backoff_.reset();
  if (guids != table_) {
    // The SM may have restarted with a different trust configuration.
    if (!table_.empty() && context_.policy.sm_key != 0) trust_detector_.request_check();
    notify_change();
  }
  set_table(std::move(guids));
  allocator_.retire_abandoned_slots(table_);
}

void AliasReconciler::update_table(const Mad& response) {
  copy_guids(response, table_);
  set_table(std::move(table_));
  notify_change();
}

void AliasReconciler::set_table(std::vector<Guid> guids) {
  table_ = std::move(guids);
  slots_.clear();
  for (size_t slot = 1; slot < table_.size(); ++slot) {
    if (table_[slot]) slots_.emplace(table_[slot], slot);
  }
}

size_t AliasReconciler::find_slot(Guid guid) const {
  const auto it = slots_.find(guid);
  return it == slots_.end() ? 0 : it->second;
}

Mad AliasReconciler::make_slot_request(uint8_t method, size_t slot, Guid guid) const {
  GuidInfoRecord record{.lid = context_.port.lid,
                        .block = static_cast<uint8_t>(slot / kGuidsPerBlock)};
  record.guids[slot % kGuidsPerBlock] = guid;
  return make_sa_request(method,
                         GuidInfoRecord::kLid | GuidInfoRecord::kBlock |
                             GuidInfoRecord::get_guid_component(slot % kGuidsPerBlock),
                         record);
}

// On a slow SA the audits are half as frequent, which kOwnerGracePeriod still covers.
Time AliasReconciler::get_periodic_time(Duration interval) const {
  const int load_factor = client_.get_first_timeout() > SaClient::kFirstTimeout ? 2 : 1;
  return context_.get_jittered_time(
      interval * (context_.has_sm_events() ? kEventIntervalFactor : load_factor));
}

bool AliasReconciler::check_due(Time due_time) {
  if (due_time > context_.now) wakeup_time_ = std::min(wakeup_time_, due_time);
  return due_time <= context_.now;
}

void AliasReconciler::update_grace_period() {
  const uint64_t outage_count = sm_monitor_.get_outage_count();
  if (std::exchange(seen_outage_count_, outage_count) == outage_count) return;
  for (auto& [vf_id, alias] : allocator_.get_aliases()) {
    if (!is_owned_elsewhere(alias)) continue;
    alias.may_be_free = false;
    grace_end_time_ =
        kOwnerGracePeriod +
        std::max(context_.now, sm_monitor_.get_last_silent_time() + TrustDetector::kMaxPingTimeout);
  }
}

Task<SaResponse> AliasReconciler::query_path_to(Guid guid) {
  const Port& port = context_.port;
  const PathRecord path{.dgid = port.make_gid(guid), .sgid = port.make_gid(port.guid)};
  return send_request(
      make_sa_request(UMAD_METHOD_GET, PathRecord::kDgid | PathRecord::kSgid, path));
}

// If there is a path to the GUID, another port has registered it, and owns its service records.
Task<> AliasReconciler::release_unregistered_guid(Guid guid) {
  const SaResponse response = co_await query_path_to(guid);
  if (!response || response->header().get_status_code() == Status::busy) co_return;
  if (response->header().get_status_code() != Status::ok) {
    const bool is_deleted =
        co_await registrations_.delete_orphaned_services(context_.port.make_gid(guid));
    if (!is_deleted) co_return;
  }
  registrations_.on_alias_released(guid);
}

Task<bool> AliasReconciler::release_next_guid() {
  auto& retired_guids = allocator_.get_retired_guids();
  std::erase_if(retired_guids, [this](const auto& entry) {
    if (find_slot(entry.first) != 0 || registrations_.has_orphaned_services(entry.first))
      return false;
    context_.delegate.erase_record(AliasAllocator::Record{.guid = entry.first});
    registrations_.on_alias_released(entry.first);
    notify_change();
    return true;
  });
  const auto it = std::ranges::find_if(
      retired_guids, [this](const auto& entry) { return check_due(entry.second.due_time); });
  if (it == retired_guids.end()) co_return false;
  const Guid guid = it->first;
  it->second.postpone(context_);  // In case the SA refuses the Delete.
  if (find_slot(guid) == 0) {
    co_await release_unregistered_guid(guid);
    co_return true;
  }

  // The SA keeps an alias that is still in a group, and service records would outlive the alias.
  const bool is_deregistered =
      co_await registrations_.delete_all_records(context_.port.make_gid(guid));
  if (!is_deregistered) co_return true;
  const SaResponse response =
      co_await send_request(make_slot_request(UMAD_SA_METHOD_DELETE, find_slot(guid), guid));
  if (response) update_table(*response);
  if (find_slot(guid) == 0) registrations_.on_alias_released(guid);
  co_return true;
}

// OpenSM caches the GUID that it assigned to a slot, and assigns it again. So an alias returns to
// its last slot, unless it was refused there, in which case it moves to the next.
size_t AliasReconciler::find_free_slot(const AliasGuid& alias, size_t claimed_count) const {
  // The SM may have assigned a GUID to the reserved slot in a response that was lost. Repeating the
  // request returns that GUID.
  const size_t reserved_slot = alias.record.guid ? 0 : alias.record.slot;
  if (reserved_slot != 0 && reserved_slot < table_.size() &&
      !allocator_.is_allocated(table_[reserved_slot])) {
    return reserved_slot;
  }
  if (slots_.size() + claimed_count + 1 >= table_.size()) return 0;
  const bool was_refused =
      alias.error == InactiveReason::duplicate_guid || alias.error == InactiveReason::guid_refused;
  const size_t last_slot = alias.last_slot != 0 ? alias.last_slot : alias.record.slot;
  for (size_t offset = was_refused ? 1 : 0, end = offset + table_.size(); offset < end; ++offset) {
    const size_t slot = (last_slot + offset) % table_.size();
    if (slot != 0 && !table_[slot]) return slot;
  }
  return 0;
}

size_t AliasReconciler::update_held_slots() {
  size_t claimed_count = 0;
  for (auto& [vf_id, alias] : allocator_.get_aliases()) {
    if (vf_id == AliasAllocator::kTemporaryId) continue;
    if (const size_t slot = find_slot(alias.record.guid)) {
      allocator_.record_held_slot(alias, static_cast<uint8_t>(slot));
    } else if (has_held_slot(alias)) {
      ++claimed_count;
    }
  }
  return claimed_count;
}

Task<bool> AliasReconciler::register_next_alias() {
  const size_t claimed_count = update_held_slots();
  for (const Priority priority : {Priority::held_slot, Priority::has_guid, Priority::needs_guid}) {
    const bool has_guid = priority != Priority::needs_guid;
    for (auto& [vf_id, alias] : allocator_.get_aliases()) {
      const Guid guid = alias.record.guid;
      if (get_priority(alias) != priority || find_slot(guid) != 0 || allocator_.is_retired(guid) ||
          !check_due(alias.retry.due_time))
        continue;
      if (is_owned_elsewhere(alias)) {
        if (!check_due(grace_end_time_)) continue;
        if (!alias.may_be_free) {
          co_await query_guid_owner(vf_id, alias);
          co_return true;
        }
      }
      const size_t slot = find_free_slot(alias, has_held_slot(alias) ? 0 : claimed_count);
      if (slot == 0) {
        allocator_.record_held_slot(alias, 0);
        if (alias.error != InactiveReason::guid_table_full) notify_change();
        alias.error = InactiveReason::guid_table_full;
        continue;
      }
      if (!has_guid) allocator_.reserve_slot(alias, static_cast<uint8_t>(slot));
      // A configured GUID is already in the configuration, so a full disk need not delay it.
      if (alias.record.origin != Origin::configured && alias.serial > stored_serial_) {
        if (has_guid) continue;
        co_return false;  // The next VF would select the same slot.
      }
      co_await register_alias(vf_id, alias, slot);
      co_return true;
    }
  }
  co_return false;
}

Task<> AliasReconciler::query_guid_owner(VfId vf_id, AliasGuid& alias) {
  if (is_handover_active(vf_id)) {
    --alias.handover_budget;
    alias.retry.due_time = context_.now + kHandoverInterval;
  } else {
    alias.retry.postpone(context_);
  }
  const SaResponse response = co_await query_path_to(alias.record.guid);
  AliasGuid* const current = allocator_.find_alias(vf_id);
  if (!response || response->header().get_status_code() == Status::ok || current == nullptr)
    co_return;
  current->may_be_free = true;
  current->retry.due_time = context_.now + (is_handover_active(vf_id) ? 0s : kOwnerGracePeriod);
}

Task<> AliasReconciler::register_alias(VfId vf_id, AliasGuid& alias, size_t slot) {
  using enum InactiveReason;
  const Guid guid = alias.record.guid;  // Zero requests that the SM assign one.
  alias.last_slot = slot;
  alias.may_be_free = false;
  const SaResponse response = co_await send_request(make_slot_request(UMAD_METHOD_SET, slot, guid));
  if (response) update_table(*response);
  AliasGuid* const current = allocator_.find_alias(vf_id);
  if (current == nullptr || (!response && response.error() == SaTimeout::sm_silent)) co_return;
  if (!response) {
    current->error = guid_ignored;
    current->retry.postpone(context_);
    co_return notify_change();
  }
  // The alias may have been reallocated while the request was outstanding.
  if (current->record.guid != guid || (!guid && current->record.slot != slot)) co_return;

  // The response to a duplicate has a success status, and zero in the slot.
  const bool is_ok = response->header().get_status_code() == Status::ok;
  const Guid slot_guid = is_ok && slot < table_.size() ? table_[slot] : Guid();
  if (guid ? slot_guid == guid : allocator_.accept_assigned_guid(vf_id, *current, slot_guid)) {
    *current = {.record = current->record, .serial = current->serial, .last_slot = slot};
    co_return;
  }
  current->error = is_ok && guid ? duplicate_guid : guid_refused;
  if (is_owned_elsewhere(*current)) allocator_.record_held_slot(*current, 0);
  current->retry.postpone(context_);
  if (is_handover_active(vf_id)) {
    current->handover_budget -= kHandoverSetCost;
    current->retry.due_time = context_.now + kHandoverInterval;
  }
  // A restarted SM may have permanently assigned this alias's GUID to another port.
  if (current->error == duplicate_guid && current->record.origin == Origin::assigned &&
      current->retry.backoff.get_last_delay() >= 4s) {
    const bool is_assigned = context_.vfs.find(vf_id)->policy.guid_mode == GuidMode::assigned;
    allocator_.allocate_guid(vf_id, *current, is_assigned ? Origin::assigned : Origin::generated);
  }
}

// Only a configured GUID can be the same on two hosts by design.
bool AliasReconciler::is_awaiting_handover(VfId vf_id) const {
  const AliasGuid* const alias = allocator_.find_alias(vf_id);
  const Vf* const vf = context_.vfs.find(vf_id);
  return alias != nullptr && vf != nullptr && vf->guests != GuestPresence::none &&
         alias->error == InactiveReason::duplicate_guid &&
         alias->record.origin == Origin::configured && alias->handover_budget > 0;
}

bool AliasReconciler::is_handover_active(VfId vf_id) const {
  return is_awaiting_handover(vf_id) && context_.vfs.find(vf_id)->guests == GuestPresence::running;
}

void AliasReconciler::on_guests_changed(VfId vf_id) {
  if (!is_handover_active(vf_id)) return;
  allocator_.find_alias(vf_id)->retry.due_time = context_.now;
  wakeup_.notify_all();
}

void AliasReconciler::notify_change() {
  wakeup_.notify_all();
  schedule_wakeup(context_.now);
}

void AliasReconciler::invalidate_table() {
  next_audit_time_ = next_read_time_ = context_.now;
  notify_change();
}

void AliasReconciler::on_stored(uint64_t serial) {
  if (allocator_.get_last_serial() > stored_serial_) wakeup_.notify_all();
  stored_serial_ = serial;
}

// The adapter's table shows at no cost that the SM has cleared an alias, or that the host has freed
// a slot. The SM programs it after the SA's response, so the service's own changes are in `table_`.
void AliasReconciler::check_adapter_table() {
  const std::vector<GidEntry> old_gids = std::exchange(adapter_gids_, context_.port.gids);
  for (const auto& [old_entry, entry, guid] : std::views::zip(old_gids, adapter_gids_, table_)) {
    if (entry.gid.guid != old_entry.gid.guid && entry.gid.guid != guid) return invalidate_table();
  }
}

void AliasReconciler::on_port_changed(PortChange change) {
  if (change == PortChange::attributes && context_.has_sa()) check_adapter_table();
  if (change != PortChange::sm && change != PortChange::sa_trust) return;
  task_ = {};
  discovery_backoff_.reset();
  capacity_ = 0;
  if (!context_.port.is_active()) set_table({});
  for (auto& [vf_id, alias] : allocator_.get_aliases()) alias.retry = {};
  invalidate_table();
  if (context_.has_sa()) (task_ = run_reconciliation()).start();
}

void AliasReconciler::on_stop() {
  const AliasGuid* const alias = allocator_.find_alias(AliasAllocator::kTemporaryId);
  if (const size_t slot = alias != nullptr ? find_slot(alias->record.guid) : 0)
    client_.send_without_waiting(
        make_slot_request(UMAD_SA_METHOD_DELETE, slot, alias->record.guid));
}

Identity AliasReconciler::get_identity(const AliasGuid& alias) const {
  using enum InactiveReason;
  const Guid guid = alias.record.guid;
  if (find_slot(guid) != 0 && !allocator_.is_retired(guid)) return {guid, true};
  const SaTrust& trust = context_.sa_trust;
  if (trust.is_restricted() && (is_table_withheld_ || alias.error == guid_ignored))
    return {guid, false, trust.key == SaTrust::Key::rejected ? sa_key_wrong : sa_key_missing};
  return {guid, false, alias.error};
}

Identity AliasReconciler::get_identity(const Vf& vf) const {
  using enum InactiveReason;
  Identity identity{context_.port.guid, true, has_read_result() ? none : registering};
  if (const AliasGuid* const alias = allocator_.find_alias(vf.id)) identity = get_identity(*alias);
  identity.is_sm_silent = sm_monitor_.is_sm_silent();
  if (identity.is_sm_silent && identity.inactive_reason != none) identity.inactive_reason = no_sm;
  return identity;
}

}  // namespace madtun
