// Audit entries: which user changed the configuration, and which process attached to which VF.
//
// The log's queue discards lines when it is full, so audit entries bypass it. A change is logged
// synchronously on the change worker before it is acknowledged, so no guest can displace its entry.
// An attachment occurs on the routing thread, which must not block, so its entry is queued for the
// audit thread.
//
// Bounds: kMaxQueuedEntries attachment entries. AttachmentLog limits the entries of each VF.
#pragma once

#include <atomic>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "daemon/runtime/event_loop.hpp"
#include "daemon/runtime/job_thread.hpp"
#include "os/credentials.hpp"

namespace madtun {

struct Change;

struct Author {
  std::optional<Credentials> process;  // The process that requested the change.
  const char* cause = "by SIGHUP";     // Logged if there is none.
};

// These two block until the entries are written. audit_start() records the initial VFs, because the
// files may have been edited while the service was stopped.
void audit_changes(const std::vector<Change>& changes, const Author& author);
void audit_start(const std::vector<Change>& changes);

class Audit {
 public:
  static constexpr size_t kMaxQueuedEntries =
      16384;  // After a restart, every guest attaches at once.

  // Neither function blocks.
  void log_attachment(const std::string& vf, const Credentials& process);
  void log_suppressed_attachments(const std::string& vf, size_t attachment_count,
                                  const std::set<uid_t>& uids);

 private:
  void post_entry(JobThread::Job write_entry);

  std::atomic<size_t> lost_count_ = 0;  // Entries discarded since the last report of a loss.
  JobThread thread_{"audit"};           // Its destructor writes the queued entries.
};

// Limits the audit entries of one VF: its first kMaxEntriesPerMinute attachments in a minute are
// logged individually, and the others as a count with their uids. A guest that attaches repeatedly
// therefore cannot suppress the entries of another VF, or hide another user.
class AttachmentLog {
 public:
  static constexpr size_t kMaxEntriesPerMinute = 10;
  static constexpr size_t kMaxUsers = 8;

  AttachmentLog(EventLoop& loop, Audit& audit, std::string vf)
      : loop_(loop), audit_(audit), vf_(std::move(vf)) {}
  ~AttachmentLog() { end_interval(); }

  void log_attachment(const Credentials& process);

 private:
  void end_interval();

  EventLoop& loop_;
  Audit& audit_;
  std::string vf_;
  EventLoop::Source timer_;
  // These refer to the current one-minute interval, which starts with an attachment.
  size_t attachment_count_ = 0;
  Credentials last_process_;
  std::set<uid_t> suppressed_uids_;
};

}  // namespace madtun
