// Allocates each VF's alias GUID, and stores the allocation. AliasReconciler registers it.
//
// A GUID that a VF no longer uses is retired: it stays stored until the SA has released it. A GUID
// that moves from one VF to another is retired too, and registered again only after its release, so
// that the new VF inherits none of the old one's groups and services.
//
// OpenSM caches the GUID that it assigned to each slot, and assigns it again after a release. So
// such GUIDs stay stored, and a VF that the SM offers one gets a generated GUID instead.
#pragma once

#include <map>
#include <set>

#include "async/backoff.hpp"
#include "demux/component.hpp"

namespace madtun {

// When the next attempt to register or release an alias is due.
struct AliasRetry {
  static constexpr Duration kMaxDelay = 8s;

  Time due_time{};
  ExponentialBackoff backoff{1s, kMaxDelay};

  void postpone(const Context& context) {
    due_time = context.now + backoff.next_delay(context.delegate.generate_random());
  }
};

struct AliasGuid {
  // In path queries: five minutes' worth. See AliasReconciler.
  static constexpr int kHandoverBudget = 1200;

  PersistentState::Alias record;
  uint64_t serial = 0;  // Of `record`, which must be on disk before the alias is registered.
  // Why the last registration failed, or `registering` if it did not. Only the GUID table
  // determines whether the alias is registered now, since an SM restart can clear it at any time.
  InactiveReason error = InactiveReason::registering;
  size_t last_slot = 0;  // Of the last registration; 0 if there was none.
  AliasRetry retry{};
  int handover_budget = kHandoverBudget;
  bool may_be_free = false;  // A path query found no owner, and no Set has been sent since.
};

class AliasAllocator : public Component {
 public:
  using Record = PersistentState::Alias;
  // The key of the temporary alias, which belongs to no VF.
  static constexpr VfId kTemporaryId = VfId::none;

  // `on_change` is called when an alias is added, replaced or removed.
  AliasAllocator(const Context& context, std::move_only_function<void()> on_change)
      : Component(context), on_change_(std::move(on_change)) {}

  std::map<VfId, AliasGuid>& get_aliases() { return aliases_; }
  std::map<Guid, AliasRetry>& get_retired_guids() { return retired_guids_; }
  AliasGuid* find_alias(VfId vf_id);
  bool is_allocated(Guid guid) const { return owners_.contains(guid); }
  bool is_retired(Guid guid) const { return retired_guids_.contains(guid); }
  bool empty() const {
    return aliases_.empty() && retired_guids_.empty() && abandoned_slots_.empty();
  }
  uint64_t get_last_serial() const { return last_serial_; }

  // Retires the alias's GUID. If `origin` is `assigned`, the new GUID is zero until the SM sets it.
  void allocate_guid(VfId vf_id, AliasGuid& alias, Record::Origin origin);
  // Stores the slot for which the SM will be requested to assign the alias's GUID.
  void reserve_slot(AliasGuid& alias, uint8_t slot);
  // Ends that reservation. Returns false if `guid` is zero or belongs to another VF. If a VF had it
  // before, the alias gets a generated GUID.
  bool accept_assigned_guid(VfId vf_id, AliasGuid& alias, Guid guid);
  // Retires each GUID that the SM has assigned to a slot whose reservation was abandoned.
  void retire_abandoned_slots(const std::vector<Guid>& guid_table);

  // Stores the slot that the alias's GUID holds, or 0 if it has lost its claim to one.
  void record_held_slot(AliasGuid& alias, uint8_t slot);

  // For AdapterProbe. If the service is killed, the next start releases the temporary alias.
  Guid add_temporary_alias();
  void remove_temporary_alias();

  void on_vf_changed(const VfPolicy& old_policy, Vf& vf) override;
  void on_vf_removed(Vf& vf) override;
  void save(PersistentState& state) const override;
  void restore(const PersistentState& state) override;

 private:
  void store_record(AliasGuid& alias, Record record);
  void replace_guid(VfId vf_id, AliasGuid& alias, Guid guid, Record::Origin origin);
  void retire_alias(AliasGuid& alias);
  void retire_guid(Guid guid);
  void abandon_slot(uint8_t slot);
  void mark_guid_used(Guid guid);

  std::move_only_function<void()> on_change_;
  std::map<VfId, AliasGuid> aliases_;
  std::map<Guid, VfId> owners_;
  std::map<Guid, AliasRetry> retired_guids_;
  // The SM may have assigned a GUID to each of these slots, for a VF that no longer needs it.
  std::set<uint8_t> abandoned_slots_;
  std::set<Guid> used_sm_guids_;
  // The last VfPolicy::assigned_guid of each VF. AliasReconciler may since have replaced the GUID.
  std::map<VfId, Guid> applied_guids_;
  uint64_t last_serial_ = 0;  // The highest AliasGuid::serial.
};

}  // namespace madtun
