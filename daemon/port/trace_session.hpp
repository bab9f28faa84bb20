// One client's `madtun trace`: sends it the matching records of the history, past or live. It runs
// on the trace thread, and never blocks.
//
// The history is a live trace's only buffer. A client that reads too slowly loses the records that
// are evicted meanwhile, and receives their number at their position in the stream. So does a VF's
// owner whose records exceed one of two rates, since an owner must not be able to occupy the
// thread.
#pragma once

#include <memory>

#include "control/control_connection.hpp"
#include "control/failure.hpp"
#include "daemon/port/live_index.hpp"
#include "demux/vf/rate_limiter.hpp"
#include "history/query.hpp"

namespace madtun {

class TraceSession {
 public:
  static constexpr int kRecordsPerSecondPerOwnerTrace = 1000, kRecordsPerSecondForAllOwners = 5000;
  static constexpr Duration kOwnerBurst = 1s;

  struct Options {
    TraceRequest request;
    VfScope scope;
    std::vector<std::string> owned_vfs;  // The names of the VFs in a restricted scope.
    std::optional<Failure> absence;      // Set if the filter's VF is not running.
  };
  enum class State : uint8_t { busy, idle, blocked, finished };

  // Call it on the routing thread. `index` is null for a past trace, and otherwise every later
  // record is traced.
  TraceSession(const ControlConnectionPtr& client, Options options,
               std::shared_ptr<const LiveIndex> index);

  // Ends the trace with an error, because its scope has no VF left. Thread-safe.
  void revoke() { is_revoked_ = true; }

  // Does a bounded amount of work. `blocked` means that the socket is not writable.
  State advance(const HistoryReader& reader, RateLimiter& owners_limiter);
  int get_fd() const { return socket_.get(); }
  Fd release_socket() { return std::move(socket_); }

 private:
  static constexpr size_t kBatchSize = 256, kMaxScanCount = 16384;
  static constexpr Duration kOwnerPause = 100ms;

  void start(const HistoryReader& reader);
  void read_past_records();
  // Returns false if no record remains.
  bool read_live_records(const HistoryReader& reader, RateLimiter& owners_limiter);
  void skip_backlog();
  bool may_match(LiveIndex::Entry entry) const;
  bool try_charge_record(RateLimiter& owners_limiter);
  void append_entry(const HistoryEntry& entry);
  void append_loss();
  void append_end(const std::string& error_line);
  // Returns false if the client has disconnected.
  bool send_output();

  std::weak_ptr<ControlConnection> client_;
  Fd socket_;
  Options options_;
  EntrySelector selector_;
  std::optional<HistoryQuery> query_;
  std::shared_ptr<const LiveIndex> index_;
  std::vector<uint32_t> vf_hashes_;  // Sorted. Empty matches all VFs.
  uint64_t next_sequence_ = 0, lost_count_ = 0;
  RateLimiter limiter_{kOwnerBurst};
  Time pause_end_;
  std::string output_;
  size_t sent_size_ = 0;
  bool has_started_ = false, has_ended_ = false;
  std::atomic<bool> is_revoked_ = false;
};

}  // namespace madtun
