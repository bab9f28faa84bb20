#include "daemon/runtime/audit.hpp"

#include <fmt/format.h>

#include "config/owner.hpp"
#include "control/messages.hpp"
#include "daemon/runtime/log.hpp"

namespace madtun {
namespace {

// Identifies the originator of an entry, in the message text and in the journal fields.
struct Attribution {
  std::string text;
  std::vector<std::string> fields;
  std::string user_name;  // Empty if the uid has no name.
};

Attribution make_attribution(const char* event, const Credentials& process) {
  const std::string user = get_user_name(process.uid);
  Attribution result{
      fmt::format("by {} (uid {}, pid {})", user.empty() ? "a user with no name" : user,
                  process.uid, process.pid),
      {fmt::format("MADTUN_EVENT={}", event), fmt::format("MADTUN_UID={}", process.uid),
       fmt::format("MADTUN_PID={}", process.pid)},
      user};
  if (!user.empty()) result.fields.push_back("MADTUN_USER=" + user);
  return result;
}

void write_change(const Change& change, const std::string& action, const Attribution& attribution) {
  std::string line =
      fmt::format("{} {}: {} {}", change.kind, change.name, action, attribution.text);
  std::vector<std::string> fields = attribution.fields;
  fields.push_back("MADTUN_CHANGE=" + action);
  if (change.kind.ends_with("vf")) {
    fields.push_back("MADTUN_VF=" + change.name);
  } else {
    fields.push_back(change.kind == "port" ? "MADTUN_PORT=" + change.name
                                           : "MADTUN_KEY=" + change.kind);
  }
  for (const KeyChange& value : change.values) {
    line += (&value == &change.values.front() ? ": " : ", ") + value.to_text();
    fields.push_back("MADTUN_KEY=" + value.key);
  }
  log_synchronously(line, std::move(fields));
}

}  // namespace

void audit_changes(const std::vector<Change>& changes, const Author& author) {
  if (changes.empty()) return;
  const Attribution attribution = author.process
                                      ? make_attribution("change", *author.process)
                                      : Attribution{author.cause, {"MADTUN_EVENT=change"}};
  for (const Change& change : changes) write_change(change, change.change, attribution);
}

void audit_start(const std::vector<Change>& changes) {
  for (const Change& change : changes) {
    if (change.kind != "vf") continue;
    write_change(change, change.change == "added" ? "defined" : change.change,
                 {"at the start", {"MADTUN_EVENT=start"}});
  }
}

void Audit::log_attachment(const std::string& vf, const Credentials& process) {
  post_entry([vf, process] {
    Attribution attribution = make_attribution("attach", process);
    attribution.fields.push_back("MADTUN_VF=" + vf);
    const std::string user =
        attribution.user_name.empty() ? "" : "user " + attribution.user_name + ", ";
    log_synchronously(fmt::format("vf {}: process attached ({}uid {}, pid {})", vf, user,
                                  process.uid, process.pid),
                      attribution.fields);
  });
}

void Audit::log_suppressed_attachments(const std::string& vf, size_t attachment_count,
                                       const std::set<uid_t>& uids) {
  post_entry([vf, attachment_count, uids] {
    std::vector<std::string> fields{"MADTUN_EVENT=attach", "MADTUN_VF=" + vf};
    for (const uid_t user : uids) fields.push_back(fmt::format("MADTUN_UID={}", user));
    log_synchronously(
        fmt::format("vf {}: process attached {} more times within a minute, by uid {}{}", vf,
                    attachment_count, fmt::join(uids, ", "),
                    uids.size() == AttachmentLog::kMaxUsers ? ", ..." : ""),
        fields);
  });
}

void Audit::post_entry(JobThread::Job write_entry) {
  if (thread_.count_queued() < kMaxQueuedEntries) return thread_.post(std::move(write_entry));
  if (lost_count_++ != 0) return;
  thread_.post([this] {
    log_synchronously(
        fmt::format("{} entries about attachments were lost: the audit queue was full",
                    lost_count_.exchange(0)),
        {"MADTUN_EVENT=attach"});
  });
}

void AttachmentLog::log_attachment(const Credentials& process) {
  // `madtun exec` connects to the socket before it executes the tool. Both count as one attachment.
  if (attachment_count_ != 0 && process.pid != 0 && process == last_process_) return;
  last_process_ = process;
  if (++attachment_count_ == 1) {
    timer_ = loop_.add_timer([this] { end_interval(); });
    timer_.set_deadline(Clock::now() + 1min);
  }
  if (attachment_count_ <= kMaxEntriesPerMinute) return audit_.log_attachment(vf_, process);
  if (suppressed_uids_.size() < kMaxUsers) suppressed_uids_.insert(process.uid);
}

void AttachmentLog::end_interval() {
  if (attachment_count_ > kMaxEntriesPerMinute) {
    audit_.log_suppressed_attachments(vf_, attachment_count_ - kMaxEntriesPerMinute,
                                      suppressed_uids_);
  }
  attachment_count_ = 0;
  suppressed_uids_.clear();
}

}  // namespace madtun
