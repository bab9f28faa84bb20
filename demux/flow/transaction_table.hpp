// The outstanding requests of both directions.
//
// The kernel overwrites the upper half of a TID, so each request is sent with a 32-bit ID from this
// table. IDs are sequential and wrap after 2^32 requests, so a late response matches no entry.
//
// Limits: kCapacity in total, and a quota per VF. Nothing is evicted: an entry is closed by its
// response or at its deadline. Entries are recycled, so a steady load allocates nothing.
#pragma once

#include <deque>
#include <functional>
#include <utility>

#include "demux/context.hpp"
#include "demux/flow/cost.hpp"
#include "demux/routed_mad.hpp"

namespace madtun {

// The argument is the response, or null if none was received.
using ReplyHandler = std::function<void(const Mad*)>;
// Maps the timeout of the last attempt to the timeout of the next. Zero means no further attempt.
using RetryPolicy = std::function<Milliseconds(Milliseconds)>;

// The timer of an open transaction is set to `deadline` or earlier. Neither closing a transaction
// nor extending its deadline changes the timer, so a steady load rarely modifies the timer heap.
struct Transaction final : Timer {
  using TimerCallback = std::move_only_function<void(Transaction&)>;
  enum class Kind : uint8_t { guest, internal, inbound };
  enum class State : uint8_t {
    queued,     // In Flow::queued_requests.
    in_flight,  // On the wire.
    idle,       // Neither. After a wire timeout, the guest can still retry with the same ID.
  };

  // The fields that a retransmission shares with the original request.
  struct Key {
    uint64_t sender = 0;
    Tid tid;
    uint8_t mgmt_class = 0;
    Kind kind{};
    bool operator==(const Key&) const = default;
  };
  // The value of Key::sender for a request that several guests wait for.
  static constexpr uint64_t kSharedSender = UINT64_MAX;

  Transaction(TimerQueue& timers, TimerCallback& on_timer) : Timer(timers), on_timer_(on_timer) {}

  bool is_shared() const { return key.kind == Kind::guest && key.sender == kSharedSender; }
  void extend_deadline(Time time) { set_if_earlier(deadline = std::max(deadline, time)); }

  uint32_t id = 0;  // Zero while the entry is free.
  Key key;
  State state{};
  bool has_pending_retry = false;  // The guest has retried. It is sent at the next wire timeout.
  bool was_sent = false;
  RequestSize size{};
  Requester requester;  // For Kind::inbound, only `vf` and the peer's `tid` are set.
  Route route;
  Milliseconds timeout{};
  Time start_time;  // Advanced by the queueing delay, which is not part of the response time.
  Time send_time;   // The send time of the last attempt.
  Time enqueue_time, deadline;
  size_t charged_bytes = 0;  // Charged to the VF's memory account.
  RetryPolicy retry_policy;  // Only for Kind::internal.
  ReplyHandler on_reply;
  Mad request;

 private:
  friend class TransactionTable;
  void on_expired() override {
    if (id != 0) on_timer_(*this);
  }

  TimerCallback& on_timer_;
  Transaction* next_in_bucket_ = nullptr;
};

class TransactionTable {
 public:
  static constexpr size_t kCapacity = 49152;

  // `on_timer` is called when the timer of an open transaction expires, which can be before its
  // deadline. The first ID is random, so that a restarted service does not reuse recent IDs.
  TransactionTable(const Context& context, Transaction::TimerCallback on_timer)
      : timers_(context.timers),
        on_timer_(std::move(on_timer)),
        last_id_(context.delegate.generate_random()),
        hash_(context.generate_secret()) {}

  // The second half of the table is reserved for VFs with fewer than kMinQuota entries, and the
  // last 4096 entries for the service. `used_count` is the number of entries that the VF has.
  bool has_capacity(uint32_t used_count, uint32_t quota) const {
    constexpr uint32_t kMinQuota = 4;
    return size() < kCapacity - 4096 && used_count < (size() < kCapacity / 2 ? quota : kMinQuota);
  }
  // The reference is valid until close().
  Transaction& open(const Transaction::Key& key);
  void close(Transaction& transaction);
  // Removes `transaction` from the key index only, so that no retransmission matches it.
  void unindex_key(Transaction& transaction);

  Transaction* find(uint32_t id) const;
  Transaction* find(const Transaction::Key& key) const;
  size_t size() const { return entries_.size() - free_entries_.size(); }

  // `visit` may open and close entries.
  void for_each(auto visit) {
    for (size_t index = 0, end = entries_.size(); index < end; ++index) {
      if (entries_[index].id != 0) visit(entries_[index]);
    }
  }

 private:
  static constexpr size_t kIdSlotCount = 65536, kBucketCount = 4096;

  size_t get_bucket_index(const Transaction::Key& key) const;

  TimerQueue& timers_;
  Transaction::TimerCallback on_timer_;
  uint32_t last_id_;
  ScatterHash hash_;
  std::deque<Transaction> entries_;
  std::vector<Transaction*> free_entries_;
  std::vector<Transaction*> by_id_ = std::vector<Transaction*>(kIdSlotCount);
  std::vector<Transaction*> by_key_ = std::vector<Transaction*>(kBucketCount);
};

}  // namespace madtun
