#include "daemon/port/trace_session.hpp"

#include <sys/socket.h>

#include "control/json.hpp"
#include "daemon/port/owner_view.hpp"
#include "history/entry.hpp"

namespace madtun {

TraceSession::TraceSession(const ControlConnectionPtr& client, Options options,
                           std::shared_ptr<const LiveIndex> index)
    : client_(client),
      socket_(client->duplicate_socket()),
      options_(std::move(options)),
      selector_(options_.request.filter, options_.scope,
                options_.scope.is_restricted() ? redact_for_owner : EntrySelector::Redaction()),
      index_(std::move(index)),
      next_sequence_(index_ ? index_->get_last_sequence() + 1 : 0) {
  const TraceFilter& filter = options_.request.filter;
  if (!filter.vf.empty() && !filter.with_context) {
    vf_hashes_.push_back(LiveIndex::hash_vf_name(filter.vf));
  } else {
    for (const std::string& name : options_.owned_vfs)
      vf_hashes_.push_back(LiveIndex::hash_vf_name(name));
  }
  std::ranges::sort(vf_hashes_);
}

// The records of a deleted VF stay in the history, so its name is valid for a past trace.
void TraceSession::start(const HistoryReader& reader) {
  const TraceRequest& request = options_.request;
  TraceStart result;
  if (index_) {
    index_->populate_memory(request.payload);
    if (options_.absence) result.absence = options_.absence->what();
  } else if (!query_.emplace(reader, selector_, request.last).has_filtered_vf() &&
             options_.absence) {
    output_ = make_error_line(*options_.absence);
    has_ended_ = true;
    return;
  }
  output_ = make_result_line(result);
}

void TraceSession::append_entry(const HistoryEntry& entry) {
  output_.append(reinterpret_cast<const char*>(&entry), sizeof entry);
}

void TraceSession::append_loss() {
  if (lost_count_ != 0)
    append_entry(make_loss_entry(RecordKind::overrun, std::exchange(lost_count_, 0)));
}

void TraceSession::append_end(const std::string& error_line) {
  HistoryEntry entry{.record = {.kind = RecordKind::end}};
  entry.record.set_payload(FixedText<kMadSize>(error_line));
  append_entry(entry);
  has_ended_ = true;
}

void TraceSession::read_past_records() {
  HistoryEntry entry;
  for (size_t count = 0; count < kBatchSize; ++count) {
    if (!query_->read_next(entry)) return append_end("");
    append_entry(entry);
  }
}

bool TraceSession::may_match(LiveIndex::Entry entry) const {
  static const uint32_t port_hash = LiveIndex::hash_vf_name("");
  const TraceFilter& filter = options_.request.filter;
  const auto kind = static_cast<StreamKind>(entry.stream_kind);
  if (filter.drops && !filter.with_context && kind != StreamKind::drops) return false;
  if (entry.vf_hash == port_hash && kind == StreamKind::events)
    return !options_.scope.is_restricted();
  return vf_hashes_.empty() || std::ranges::binary_search(vf_hashes_, uint32_t{entry.vf_hash});
}

// The pause limits the rate of the loss reports too.
bool TraceSession::try_charge_record(RateLimiter& owners_limiter) {
  if (!options_.scope.is_restricted()) return true;
  const Time now = Clock::now();
  if (now < pause_end_) return false;
  if (!limiter_.is_allowed(now) || !owners_limiter.is_allowed(now)) {
    pause_end_ = now + kOwnerPause;
    return false;
  }
  limiter_.charge(Duration(1s) / kRecordsPerSecondPerOwnerTrace, now);
  owners_limiter.charge(Duration(1s) / kRecordsPerSecondForAllOwners, now);
  return true;
}

// The entries are counted before the index overwrites them, so that the number of lost records
// omits those of other VFs.
void TraceSession::skip_backlog() {
  const uint64_t end = index_->get_last_sequence() + 1;
  if (end - next_sequence_ > LiveIndex::kEntryCount) {
    const uint64_t unknown_count = end - next_sequence_ - LiveIndex::kEntryCount;
    lost_count_ += options_.scope.is_restricted() ? 1 : unknown_count;
    next_sequence_ += unknown_count;
  }
  for (; end - next_sequence_ > LiveIndex::kEntryCount / 2; ++next_sequence_)
    lost_count_ += may_match(index_->get_entry(next_sequence_));
}

bool TraceSession::read_live_records(const HistoryReader& reader, RateLimiter& owners_limiter) {
  const uint64_t last_sequence = index_->get_last_sequence();
  const uint64_t end = std::min(last_sequence + 1, next_sequence_ + kMaxScanCount);
  HistoryEntry entry;
  for (; next_sequence_ < end && output_.size() < kBatchSize * sizeof entry; ++next_sequence_) {
    const LiveIndex::Entry location = index_->get_entry(next_sequence_);
    if (!may_match(location)) continue;
    // The file may have grown since `reader` was made.
    if (location.record_index / HistoryBlock::kRecordCount >= reader.get_block_count()) return true;
    bool is_complete = reader.read_entry(location.record_index, next_sequence_, entry);
    HistoryRecord& record = entry.record;
    if (is_complete && options_.request.payload && record.kind == RecordKind::mad &&
        record.get_payload<MadHeader>().mgmt_class == UMAD_CLASS_CM) {
      is_complete = index_->read_payload(next_sequence_, record.payload);
    }
    if (is_complete && !selector_.select_entry(entry)) continue;
    if (!is_complete || !try_charge_record(owners_limiter)) {
      ++lost_count_;
      continue;
    }
    append_loss();
    append_entry(entry);
  }
  if (next_sequence_ <= last_sequence) return true;
  if (Clock::now() >= pause_end_) append_loss();
  return false;
}

bool TraceSession::send_output() {
  const ssize_t size = send(socket_.get(), output_.data() + sent_size_, output_.size() - sent_size_,
                            MSG_NOSIGNAL | MSG_DONTWAIT);
  if (size < 0) return errno == EAGAIN;
  sent_size_ += size;
  if (sent_size_ == output_.size()) output_.erase(0, std::exchange(sent_size_, 0));
  return true;
}

TraceSession::State TraceSession::advance(const HistoryReader& reader,
                                          RateLimiter& owners_limiter) {
  if (client_.expired()) return State::finished;
  if (!std::exchange(has_started_, true)) start(reader);
  if (index_) skip_backlog();
  if (is_revoked_ && !has_ended_) {
    append_end(make_error_line(
        Failure(Failure::kNotFound, "the traced VFs were deleted, or have another owner")));
  }
  bool has_more = true;
  if (output_.empty() && !has_ended_) {
    if (index_) has_more = read_live_records(reader, owners_limiter);
    if (query_) read_past_records();
  }
  if (!output_.empty() && !send_output()) return State::finished;
  if (!output_.empty()) return is_revoked_ ? State::finished : State::blocked;
  return has_ended_ ? State::finished : has_more ? State::busy : State::idle;
}

}  // namespace madtun
