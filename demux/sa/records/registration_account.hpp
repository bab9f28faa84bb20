// The desired memberships and service records of one VF, and its writes whose result is unknown.
// It computes the requests that bring the SA to that state, and sends none itself.
//
// Bounds: `max_groups` and `max_services`, which also count in-flight and unconfirmed writes. A
// service record is erased when its lease ends.
#pragma once

#include <map>
#include <set>

#include "async/backoff.hpp"
#include "demux/context.hpp"
#include "demux/sa/records/registration.hpp"

namespace madtun {

// Returns the P_Key for a tenant's service record that has none: the VF's first key outside the
// default partition, which tenants may share, or else its default key. Zero if it has no key.
Pkey get_default_service_pkey(const VfPolicy& policy);

class RegistrationAccount {
 public:
  using Keys = std::set<SaRegistration::Key>;
  using Records = std::map<SaRegistration::Key, SaRegistration>;
  // The records that the SA has for one GID.
  struct Snapshot {
    Records records;
    bool is_complete = true;  // If false, it has only the records that were queried by key.
  };

  // `on_due` is called from a timer when the account has to be reconciled. `vf` must outlive it.
  RegistrationAccount(const Context& context, const Vf& vf, std::move_only_function<void()> on_due)
      : context_(context),
        vf_(vf),
        lease_(vf.memory, 0),
        timer_(context.timers, std::move(on_due)) {}

  const Gid& get_gid() const { return gid_; }
  const Records& get_records() const { return records_; }
  Keys get_possible_keys() const;  // Of every record that the SA may have.
  bool has_open_writes() const { return !writes_.empty(); }
  Reason check_quota(const SaRegistration::Key& key, CmProcessId process) const;

  // The steps of a guest's Set or Delete, which adds or removes a reference of `process`.
  // prepare_write() returns `has_removed`: whether it is a Delete of an existing reference.
  bool prepare_write(uint8_t method, const SaRegistration& registration, CmProcessId process);
  void on_write_sent(const SaRegistration::Key& key) {
    writes_.emplace(WriteState::in_flight, key);
  }
  void on_write_completed(const Mad& request, CmProcessId process, bool has_removed,
                          const Mad* response);
  // For a Set whose result is unknown, or a Delete that the SA may not have applied.
  void on_write_failed(const SaRegistration& registration, CmProcessId process);
  // Removes the references of `process`, and leaves the groups that have no other.
  void remove_process(CmProcessId process);

  // Call begin_snapshot() before querying the SA, and reconcile() with the result, which is empty
  // if a query failed. It returns the requests to send, the last one first.
  void begin_snapshot();
  std::vector<Mad> reconcile(const std::optional<Snapshot>& snapshot);

  void on_vf_changed();
  void restore(const Mad& request);
  void save(PersistentState& state) const;
  // Also erases the stored copies.
  void erase_if(const std::function<bool(const SaRegistration&)>& predicate);

 private:
  // A write that times out, or a Delete that fails, is unconfirmed until the next snapshot.
  enum class WriteState : uint8_t { in_flight, unconfirmed };

  // Only this and erase_if() add or remove records, so that the stored copies stay consistent.
  void insert(const SaRegistration& registration);
  void on_record_removed(const SaRegistration& registration);
  void add_reference(SaRegistration membership, CmProcessId process, uint8_t join_state);
  // Applies a Delete. Returns false if `process` has no reference to the record.
  bool remove_reference(const SaRegistration::Key& key, CmProcessId process, uint8_t join_state);
  void mark_unconfirmed(const SaRegistration::Key& key);
  // Appends the Deletes for `released_bits_`, and erases the entries that need no further one.
  void append_release_requests(const Records& actual, bool is_final, std::vector<Mad>& requests);
  // Moves the public service records of a tenant to its own partition.
  void move_public_services();
  bool is_writing() const {
    return !writes_.empty() && writes_.begin()->first == WriteState::in_flight;
  }
  void schedule_reconcile(Duration delay) { timer_.set_if_earlier(context_.now + delay); }

  const Context& context_;
  const Vf& vf_;
  MemoryLease lease_;
  CallbackTimer timer_;
  Gid gid_;
  Records records_;
  size_t reference_count_ = 0;  // Of all records.
  // The JoinState bits that a process has given up, and that the SA may still have. Such a
  // membership is deleted and not adopted. Each key also has an unconfirmed write.
  std::map<SaRegistration::Key, uint8_t> released_bits_;
  std::multiset<std::pair<WriteState, SaRegistration::Key>> writes_;
  std::vector<Mad> old_prefix_deletes_;  // For service records under a previous subnet prefix.
  bool is_snapshot_stale_ = true;  // The guest wrote, or the VF changed, since begin_snapshot().
  ExponentialBackoff backoff_{125ms, 30s};
};

}  // namespace madtun
