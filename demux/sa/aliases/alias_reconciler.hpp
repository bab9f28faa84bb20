// Keeps the SA's table of the port's alias GUIDs equal to AliasAllocator's allocation.
//
// Each step is derived only from the port's GUIDInfoRecords: first release the retired GUIDs, then
// register the missing ones. A slot with any other GUID belongs to the host, and is not modified.
// One request is outstanding at a time. A change of SM or of trust restarts the Task.
//
// An SM restart clears the aliases without changing PortInfo. So every kAuditInterval a path from
// one of them is queried, which costs the SA an eighth of a table read. The table is read again if
// there is no such path, after any change, and every kReadInterval. An adapter that has events
// reports the restart itself, so both intervals are then kEventIntervalFactor times as long.
//
// A hardened SA returns the table only to a request with its key. But it may allow an untrusted
// Set, whose response has the whole block. So without the key, each block is read by a Set whose
// component mask selects no GUID.
//
// An identity is stored before it is used, so that a kill leaks no slot. A generated GUID is
// registered only once it is on disk, and the SM is requested to assign one only once the slot is.
//
// A migrating guest's GUID is a duplicate until its previous host releases it, and the SA sends no
// trap for that. So while such a guest runs here, a path to the GUID is queried every
// kHandoverInterval, and the GUID is registered as soon as there is none. A refused Set would give
// the same information, but takes the SA's write lock and adds a line to its log. A true duplicate
// is indistinguishable, and a whole fabric may be configured with one, so each alias has a budget
// for these queries.
//
// An SM restart frees a duplicate GUID too, until its owner's audit registers it again. So a
// duplicate is not registered for kOwnerGracePeriod after any sign of a restart. A short restart
// may give no sign, so unless a guest runs here, the same delay follows a query that finds no path.
// After a silence the delay also covers the owner's back-off.
//
// A VF that has held a slot has priority over one that has not, and its slot is stored. So on a
// full table, the same VFs are active after an SM restart or a reboot.
#pragma once

#include <unordered_map>

#include "demux/sa/aliases/alias_allocator.hpp"
#include "demux/sa/client/sm_monitor.hpp"

namespace madtun {

class SaRegistrations;

class AliasReconciler : public Component {
 public:
  static constexpr Duration kAuditInterval = 2s;
  static constexpr Duration kReadInterval = 1min;
  static constexpr int kEventIntervalFactor = 10;
  static constexpr Duration kHandoverInterval = 250ms;
  // Longer than the owner takes to detect an SM restart and register its aliases again.
  static constexpr Duration kOwnerGracePeriod = 3 * kAuditInterval;
  // In path queries. A Set follows each query if this port has no path to the GUID's owner.
  static constexpr int kHandoverSetCost = 20;

  // `on_change` is called from a timer when the table or a VF's identity may have changed.
  AliasReconciler(const Context& context, AliasAllocator& allocator, SaClient& client,
                  SmMonitor& sm_monitor, TrustDetector& trust_detector,
                  SaRegistrations& registrations, std::move_only_function<void()> on_change)
      : Component(context),
        allocator_(allocator),
        client_(client),
        sm_monitor_(sm_monitor),
        trust_detector_(trust_detector),
        registrations_(registrations),
        on_change_(std::move(on_change)) {}

  Identity get_identity(const Vf& vf) const;
  Identity get_identity(const AliasGuid& alias) const;
  // The port's GUID table as last read from the SA; empty while unknown.
  const std::vector<Guid>& get_table() const { return table_; }
  // Whether a table read has completed, or shown that the SA withholds the table.
  bool has_read_result() const { return !table_.empty() || is_table_withheld_; }
  bool is_awaiting_handover(VfId vf_id) const;

  // Schedules `on_change`, and another step of the Task.
  void notify_change();
  // Also makes that step a table read, so that a slot is selected from current data.
  void invalidate_table();
  void on_guests_changed(VfId vf_id);
  void on_stored(uint64_t serial);
  void on_port_changed(PortChange change) override;
  void on_stop() override;

 private:
  void on_deadline() override { on_change_(); }

  Task<> run_reconciliation();
  Task<SaResponse> send_request(Mad request);
  Task<> audit_next_alias();
  Task<> read_capacity();
  Task<> read_table();
  Task<> read_table_untrusted();
  // These two return whether they sent a request.
  Task<bool> release_next_guid();
  Task<bool> register_next_alias();
  Task<> release_unregistered_guid(Guid guid);
  Task<SaResponse> query_path_to(Guid guid);
  // These two do not use `alias` after they suspend, since its VF may be removed meanwhile.
  Task<> query_guid_owner(VfId vf_id, AliasGuid& alias);
  Task<> register_alias(VfId vf_id, AliasGuid& alias, size_t slot);

  Time get_periodic_time(Duration interval) const;
  // If it returns false, it lowers wakeup_time_ to the due time.
  bool check_due(Time due_time);
  // Starts the grace period if an SM restart is suspected while any alias is a duplicate.
  void update_grace_period();
  // Stores the slot of each registered alias. Returns how many others have a claim to a slot.
  size_t update_held_slots();
  bool is_handover_active(VfId vf_id) const;
  void check_adapter_table();
  void postpone_discovery();
  void handle_withheld_table();
  void accept_table(std::vector<Guid> guids);
  void update_table(const Mad& response);
  void set_table(std::vector<Guid> guids);
  // These two return 0, the slot of the port's own GUID, if there is none.
  size_t find_slot(Guid guid) const;
  // Leaves `claimed_count` slots free for other aliases.
  size_t find_free_slot(const AliasGuid& alias, size_t claimed_count) const;
  Mad make_slot_request(uint8_t method, size_t slot, Guid guid) const;

  AliasAllocator& allocator_;
  SaClient& client_;
  SmMonitor& sm_monitor_;
  TrustDetector& trust_detector_;
  SaRegistrations& registrations_;
  std::move_only_function<void()> on_change_;
  std::vector<Guid> table_;
  std::unordered_map<Guid, size_t, IdHash> slots_;  // The index of each alias in `table_`.
  size_t capacity_ = 0;                             // PortInfo's GUIDCap; 0 while unknown.
  ExponentialBackoff discovery_backoff_{200ms, AliasRetry::kMaxDelay};
  std::vector<GidEntry> adapter_gids_;  // The last value of Port::gids.
  size_t audited_slot_ = 0;
  uint64_t stored_serial_ = 0;      // The highest serial that is on disk.
  bool is_table_withheld_ = false;  // A hardened SA does not return it even for a Set.
  Time next_audit_time_;
  Time next_read_time_;  // From this time on, an audit is replaced by a table read.
  Time grace_end_time_;  // No duplicate is registered before this time.
  uint64_t seen_outage_count_ = 0;
  Time wakeup_time_;
  Condition wakeup_{context_.timers};
  Task<> task_;
};

}  // namespace madtun
