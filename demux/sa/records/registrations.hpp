// Keeps the VFs' multicast memberships and service records registered with the SA.
//
// They belong to the VF, so a tool can join a group and exit. The exception is a process that runs
// its own CM: as with the kernel's RDMA-CM, it has its own reference to a membership, which ends
// with the process. The SA sees a leave only when it ends the last reference.
//
// Whenever a VF's state changes, its account is reconciled with a snapshot of the SA's records for
// its GID: missing records are restored, those that the policy forbids are deleted, and the others
// are adopted. That one step covers an SM restart, a lost response, a policy change and a restart
// of this service. A suspended VF's records are deleted from the SA, but stay in its account to be
// restored.
#pragma once

#include "demux/sa/client/sa_client.hpp"
#include "demux/sa/records/registration_account.hpp"
#include "demux/vf/service_registry.hpp"

namespace madtun {

class SaRegistrations : public Component {
 public:
  using Records = RegistrationAccount::Records;

  SaRegistrations(const Context& context, TransactionManager& transaction_manager, SaClient& client,
                  const ServiceRegistry& services)
      : Component(context),
        transaction_manager_(transaction_manager),
        client_(client),
        services_(services) {
    tasks_.start(reconcile_accounts());
  }

  // These three take an MCMemberRecord or ServiceRecord request with the VF's own GID. The first
  // returns the ID whose reference the request changes, and requires that the sender is attached.
  CmProcessId find_holder(const Outbound& out) const;
  Reason check_quota(const Outbound& out) const;
  Verdict forward_write(Outbound& out, CmProcessId holder);
  // Ends the memberships of `process` unless it is attached.
  void release_orphans(VfId vf, CmProcessId process);

  // Deletes all of the SA's records for `gid`, which must precede the release of an alias. The
  // result is false if a request timed out, if an earlier write is still outstanding, or if the SA
  // was busy or did not return the records.
  Task<bool> delete_all_records(Gid gid);
  // The SA keeps service records after it has dropped their alias, as it does when a link fails.
  // These two are for such records of a removed VF. The result is as for delete_all_records().
  bool has_orphaned_services(Guid guid) const;
  Task<bool> delete_orphaned_services(Gid gid);
  void on_alias_released(Guid guid) { orphaned_keys_.erase(guid); }

  void on_vf_changed(const VfPolicy& before, Vf& vf) override;
  void on_vf_removed(Vf& vf) override;
  void save(PersistentState& state) const override;
  void restore(const PersistentState& state) override;

  // Returns null if the VF has no account.
  const Records* find_records(VfId vf) const {
    return accounts_.contains(vf) ? &accounts_.at(vf).get_records() : nullptr;
  }

 private:
  using Keys = RegistrationAccount::Keys;
  using Snapshot = RegistrationAccount::Snapshot;

  RegistrationAccount& get_account(const Vf& vf);
  Task<> reconcile_accounts();
  // The result is empty if a query timed out or failed.
  Task<std::optional<Snapshot>> read_snapshot(Gid gid, VfId charged_vf, Keys possible_keys);
  // These two return false at a timeout or a busy status.
  Task<bool> send_write(Mad request);
  Task<bool> send_writes(std::vector<Mad> requests);  // One at a time, the last one first.
  // Returns null if the VF was removed or has another instance.
  RegistrationAccount* find_account(VfId vf_id, uint64_t instance);
  void on_write_finished(Guid guid);
  Verdict respond_to_leave(const Outbound& out, const SaRegistration& membership);
  void on_reattach_timeout();

  TransactionManager& transaction_manager_;
  SaClient& client_;
  const ServiceRegistry& services_;
  std::map<VfId, RegistrationAccount> accounts_;
  std::map<Guid, Keys> orphaned_keys_;  // Of removed VFs, until their aliases are released.
  std::set<VfId> due_vfs_;              // Their accounts wait for reconcile_accounts().
  Condition has_due_vf_{context_.timers};
  // The owner's GUID for each outstanding write. The SA may process a later query before it.
  std::multiset<Guid> writing_guids_;
  Condition has_finished_write_{context_.timers};
  std::set<std::pair<VfId, CmProcessId>> restored_processes_;  // Until reattach_timer_ expires.
  CallbackTimer reattach_timer_{context_.timers, [this] { on_reattach_timeout(); }};
  TaskGroup tasks_;  // Last, so that the tasks are destroyed before the members that they use.
};

}  // namespace madtun
