// The routers' persistent state. A dedicated thread writes it, so a slow or full disk never delays
// routing.
//
// The routing thread collects changes in a private batch, with one entry per record. A timer
// submits the batch when the writer is idle, and the writer commits it as one transaction. A timer
// never fires during a call to a router, so the changes of one call are never split.
//
// A batch that changes an alias is submitted immediately and synced, because a VF is waiting for
// it. Other batches are submitted at most once per kBatchInterval and are not synced: they survive
// the process, and a power failure ends the connections and memberships that they describe.
//
// Bounds: a record that is added and erased within a batch leaves no entry. However long the disk
// blocks, a batch has at most one entry for each record that existed before it or exists now.
#pragma once

#include <expected>
#include <mutex>
#include <set>

#include "daemon/runtime/event_loop.hpp"
#include "daemon/runtime/job_thread.hpp"
#include "daemon/state/state_files.hpp"
#include "os/files.hpp"

namespace madtun {

class StateStore {
 public:
  static constexpr Duration kBatchInterval = 40ms;
  // The interval between retries of a failed write, and between checks that state.db is intact.
  static constexpr Duration kCheckInterval = 1s;

  // Throws if a file is unreadable, so that it is never overwritten. Nothing is written until a
  // port is opened, so a startup that fails earlier leaves the directory unchanged.
  StateStore(EventLoop& loop, const std::string& directory, DirectoryLock& lock);
  // Writes the remaining changes.
  ~StateStore();

  // The state that was loaded at startup, for each port that has not been opened since.
  const State& get_unopened() const { return unopened_; }
  // Replaces the port's records with `state`. `on_stored` is called on the routing thread with the
  // highest serial that is synced to disk.
  void open_port(const std::string& port, const PersistentState& state,
                 std::function<void(uint64_t)> on_stored);
  void close_port(const std::string& port) { open_ports_.erase(port); }

  // Dissociates the VFs `names` from the records of the ports that are not open, so that a later VF
  // of the same name does not inherit them. Opening such a port then removes them from the SA.
  void orphan_unopened_records(const std::set<std::string>& names);

  // These implement the router's storage interface. They have no effect on a port that is not open.
  uint64_t store_record(const std::string& port, const StoredRecord& record);
  void erase_record(const std::string& port, const StoredRecord& record);

  // `handler` is called on the routing thread after a deleted or overwritten state.db is recreated.
  void set_recreated_handler(std::function<void()> handler) { on_recreated_ = std::move(handler); }
  size_t count_pending_changes() const;

 private:
  struct OpenPort {
    std::function<void(uint64_t)> on_stored;
    std::set<std::string> keys;  // The keys of the port's current records.
  };
  struct Batch {
    std::map<std::string, PortChanges> ports;
    uint64_t serial_to_sync = 0;  // Zero if the batch needs no sync.
  };

  void on_change(bool must_sync);
  void schedule_batch();
  void submit_batch();
  void on_progress();
  void apply_batch(Batch batch);
  // `has_batch` is false for the periodic check.
  void write_and_report(bool has_batch);
  std::expected<bool, std::string> write_files();

  // Accessed only on the routing thread.
  State unopened_;
  std::map<std::string, OpenPort> open_ports_;
  Batch current_batch_;
  uint64_t serial_ = 0;
  uint64_t confirmed_serial_ = 0;
  bool is_writer_busy_ = false;
  Time next_batch_time_;
  std::function<void()> on_recreated_;

  // Accessed only on the writer thread while that runs.
  DirectoryLock& directory_lock_;
  StateFiles files_;
  uint64_t requested_serial_ = 0;  // The highest serial to sync. Zero until a port is opened.
  uint64_t written_serial_ = 0;    // The highest serial that is synced.
  bool is_failing_ = false;        // The last write failed.

  // Guarded by mutex_, which is never held during I/O.
  std::mutex mutex_;

  uint64_t synced_serial_ = 0;
  bool is_batch_finished_ = false;
  bool was_recreated_ = false;
  EventFd progress_event_;

  EventLoop::Source timer_, progress_source_;
  JobThread writer_;
};

}  // namespace madtun
