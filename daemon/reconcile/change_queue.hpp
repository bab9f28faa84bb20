// The commands that change the configuration: reloads, changes to stored VFs, and suspensions.
//
// They run one at a time on a Worker, because disks and name services can block. A change is
// validated, stored, applied, audited and acknowledged, in that order, and a failed one has no
// effect. A suspension and a reload are applied before they are stored, so that a full disk cannot
// block them; a failed write is then retried every kSyncInterval.
//
// The VFs of an expired lease are deleted at once, and before any later change. That too is applied
// before it is stored.
//
// If a directory, socket or vfs.json was deleted, the next change first recreates it from the
// active configuration.
#pragma once

#include <expected>

#include "control/usage.hpp"
#include "daemon/reconcile/reconciler.hpp"
#include "daemon/state/lease_table.hpp"
#include "daemon/state/vf_store.hpp"

namespace madtun {

// Returns the failure for a `name` that is not a running VF of `config`.
Failure make_missing_vf_failure(const Config& config, const std::string& name);

// Call the public functions on the routing thread.
class ChangeQueue {
 public:
  static constexpr Duration kSyncInterval = 1s;

  // Runs on the worker, with the active configuration.
  using MakeChange = std::move_only_function<StoredChange(const Config&) const>;

  // `worker` must be the reconciler's.
  ChangeQueue(EventLoop& loop, Worker& worker, Reconciler& reconciler, const PortSet& ports,
              DirectoryLock& runtime_lock, VfStore& store, LeaseTable& leases)
      : worker_(worker),
        reconciler_(reconciler),
        ports_(ports),
        runtime_lock_(runtime_lock),
        store_(store),
        leases_(leases),
        sync_timer_(loop.add_timer([this] { post_sync(/*must_write=*/false); })),
        lease_source_(loop.add_io_source(leases.get_fd(), [this] { post_lease_check(); })),
        lease_timer_(loop.add_timer([this] { lease_source_.set_enabled(true); })) {}

  // `handler` is called on the routing thread to recreate a deleted control socket.
  void set_control_socket_handler(std::function<void(ClientRole)> handler) {
    recreate_control_socket_ = std::move(handler);
  }
  // Waits for the current change, then ensures that the VFs' records are on disk.
  void stop();
  // Copies the GUIDs that the SM assigned into the VFs' records, and stores those. Call it in a job
  // of the worker, or before the loop runs.
  void sync_identities();
  // Posts a job that does so, and thereby recreates a deleted vfs.json.
  void restore_state_files() { post_sync(/*must_write=*/true); }
  // Empty before the first reload.
  const std::optional<ReloadResult>& get_last_reload() const { return last_reload_; }

  // Each returns at once, and responds to `client` later. `client` is null for SIGHUP.
  void reload(const ControlConnectionPtr& client, bool is_dry_run = false);
  void change_vfs(MakeChange make_change, const ControlConnectionPtr& client,
                  bool is_dry_run = false);
  // The change must write VFs that have the same new lease, which is given to `client`.
  void lease_vfs(MakeChange make_change, const ControlConnectionPtr& client);
  void set_suspended(const std::string& name, bool is_suspended,
                     const ControlConnectionPtr& client);

 private:
  const Config& get_config() const { return *reconciler_.get_config(); }
  void restore_sockets();
  Config read_reloaded_config(std::optional<VfRecords> changed_records);
  Changes apply_reload(const Author& author);
  void refresh_identities();
  void assign_new_identities(Config& config, const std::set<std::string>& changed_vfs = {});
  std::expected<void, std::string> store_records();
  void post_sync(bool must_write);
  void schedule_sync();
  bool remove_expired_vfs();
  void post_lease_check();
  Changes apply_change(const StoredChange& change, bool is_dry_run, const Author& author);
  Changes store_and_apply(Config config, const std::set<std::string>& names, const Author& author);

  Worker& worker_;
  Reconciler& reconciler_;
  const PortSet& ports_;
  DirectoryLock& runtime_lock_;
  VfStore& store_;
  LeaseTable& leases_;
  EventLoop::Source sync_timer_;
  EventLoop::Source lease_source_, lease_timer_;  // The timer enables the source again.
  bool is_write_pending_ = true;  // vfs.json may differ from the active configuration.
  bool is_write_failing_ = false;
  bool is_stopping_ = false;
  std::function<void(ClientRole)> recreate_control_socket_;
  std::optional<ReloadResult> last_reload_;
};

}  // namespace madtun
