#include "demux/flow/transaction_table.hpp"

namespace madtun {

// Most senders use sequential TIDs, so kGroupSize consecutive TIDs map to one cache line of
// buckets.
size_t TransactionTable::get_bucket_index(const Transaction::Key& key) const {
  constexpr size_t kGroupSize = 8;
  const uint64_t tid = key.tid.value();
  return (hash_(tid / kGroupSize + hash_(key.sender)) * kGroupSize + tid % kGroupSize) %
         kBucketCount;
}

Transaction& TransactionTable::open(const Transaction::Key& key) {
  if (free_entries_.empty()) free_entries_.push_back(&entries_.emplace_back(timers_, on_timer_));
  Transaction& transaction = *free_entries_.back();
  free_entries_.pop_back();

  do {
    ++last_id_;
  } while (last_id_ == 0 || by_id_[last_id_ % kIdSlotCount] != nullptr);
  transaction.id = last_id_;
  by_id_[last_id_ % kIdSlotCount] = &transaction;

  transaction.key = key;
  transaction.state = Transaction::State::idle;
  transaction.has_pending_retry = false;
  transaction.next_in_bucket_ = std::exchange(by_key_[get_bucket_index(key)], &transaction);
  return transaction;
}

void TransactionTable::unindex_key(Transaction& transaction) {
  Transaction** link = &by_key_[get_bucket_index(transaction.key)];
  while (*link != nullptr && *link != &transaction) link = &(*link)->next_in_bucket_;
  if (*link != nullptr) *link = transaction.next_in_bucket_;
}

void TransactionTable::close(Transaction& transaction) {
  unindex_key(transaction);
  by_id_[transaction.id % kIdSlotCount] = nullptr;
  transaction.id = 0;
  transaction.on_reply = nullptr;
  transaction.retry_policy = nullptr;
  transaction.request.resize(kMadSize);
  free_entries_.push_back(&transaction);
}

Transaction* TransactionTable::find(uint32_t id) const {
  Transaction* const transaction = by_id_[id % kIdSlotCount];
  return transaction != nullptr && transaction->id == id ? transaction : nullptr;
}

Transaction* TransactionTable::find(const Transaction::Key& key) const {
  Transaction* transaction = by_key_[get_bucket_index(key)];
  while (transaction != nullptr && transaction->key != key) {
    transaction = transaction->next_in_bucket_;
  }
  return transaction;
}

}  // namespace madtun
