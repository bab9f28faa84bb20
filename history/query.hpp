// Selects the past records that a client has requested, and may see.
#pragma once

#include <functional>

#include "control/failure.hpp"
#include "control/messages.hpp"
#include "history/reader.hpp"

namespace madtun {

// A TraceFilter, combined with a client's permissions.
class EntrySelector {
 public:
  // Removes the fields that the client may not see. Returns false if it may see none.
  using Redaction = std::function<bool(HistoryEntry&)>;

  explicit EntrySelector(TraceFilter filter, VfScope scope = {}, Redaction redact = {})
      : matcher_(std::move(filter)), scope_(std::move(scope)), redact_(std::move(redact)) {}

  const TraceFilter& get_filter() const { return matcher_.get_filter(); }
  const VfScope& get_scope() const { return scope_; }
  // False if no record of the stream can match.
  bool may_match(const StreamLabel& label) const;
  // Call it in the order of the records. The filter is applied after the redaction, or it could
  // test the fields that are redacted.
  bool select_entry(HistoryEntry& entry);
  bool redact_entry(HistoryEntry& entry) const { return !redact_ || redact_(entry); }

 private:
  TraceMatcher matcher_;
  VfScope scope_;
  Redaction redact_;
  Mad mad_;
};

// Lists the matching records, oldest first. It holds only their indexes, so a record that is
// evicted before it is read is reported as lost.
class HistoryQuery {
 public:
  // `last_count` limits the result to that many of the latest MADs, unless it is zero.
  HistoryQuery(const HistoryReader& reader, EntrySelector selector, size_t last_count);

  // Whether the history has any stream of the filter's VF. True if the filter names none.
  bool has_filtered_vf() const { return has_filtered_vf_; }
  // Returns false after the last entry. An entry may be a RecordKind::eviction.
  bool read_next(HistoryEntry& entry);

 private:
  struct Position {
    uint64_t sequence;
    uint32_t record_index;
  };
  // The oldest block that remains of a stream.
  struct StreamStart {
    HistoryReader::BlockInfo info;
    uint32_t block_index;
  };

  std::vector<StreamStart> list_positions();
  // Returns whether the result has `last_count` records.
  bool apply_filter(size_t last_count);
  void count_evicted(const std::vector<StreamStart>& starts, bool is_full);

  HistoryReader reader_;
  EntrySelector selector_;
  std::vector<Position> positions_;
  size_t next_index_ = 0;
  uint64_t lost_count_ = 0;  // Not yet reported.
  bool has_filtered_vf_ = true;
};

inline Failure make_unrecorded_vf_failure(const std::string& vf) {
  return {Failure::kNotFound, "no VF is named \"" + vf + "\" in the history"};
}

// Returns the latest connections that have ended, oldest first. An empty `vf` selects all VFs.
ClosedConnectionList list_closed_connections(const HistoryReader& reader, const std::string& vf,
                                             const VfScope& scope = {});

}  // namespace madtun
