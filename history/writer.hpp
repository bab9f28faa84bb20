// Appends records to the history, and decides which ones to evict. For one thread only.
//
// Once no block is free, a stream that needs one takes the oldest block of the stream that has the
// most. A flood therefore evicts its own records, and a stream loses none while it has less than an
// equal share. Closed streams, such as those of deleted VFs, together keep 1/kClosedShare of the
// blocks, so that they cannot reduce that share without limit.
#pragma once

#include <atomic>
#include <map>
#include <set>
#include <vector>

#include "history/format.hpp"

namespace madtun {

class HistoryWriter {
 public:
  static constexpr size_t kClosedShare = 4;

  class Stream {
   public:
    const StreamLabel& get_label() const { return label_; }

   private:
    friend class HistoryWriter;

    HistoryRecord* next_record_ = nullptr;
    uint32_t free_record_count_ = 0;  // In the newest block.
    uint32_t block_count_ = 0;
    uint32_t oldest_block_ = 0, newest_block_ = 0;
    uint32_t open_count_ = 0;
    uint64_t record_count_ = 0;  // Includes the evicted records and the free ones.
    uint64_t last_block_sequence_ = 0;
    StreamLabel label_;
  };

  // `blocks` is the address range that the history may ever use, and `usable_count` the part of it
  // that exists, which may increase. The streams that are already there are initially closed.
  HistoryWriter(std::span<HistoryBlock> blocks, const std::atomic<size_t>& usable_count);

  // Continues the stream if it exists. The reference is valid until the matching close_stream().
  Stream& open_stream(const StreamLabel& label);
  void close_stream(Stream& stream);

  // The caller sets every field of the result except `sequence`, and then calls commit_record().
  HistoryRecord& begin_record(Stream& stream) {
    if (stream.free_record_count_ == 0) allocate_block(stream);
    return *stream.next_record_;
  }
  // Returns the record's index, for HistoryReader::read_entry().
  uint32_t commit_record(Stream& stream) {
    std::atomic_ref(stream.next_record_++->sequence)
        .store(++last_sequence_, std::memory_order_release);
    return (stream.newest_block_ + 1) * HistoryBlock::kRecordCount - stream.free_record_count_--;
  }

  uint64_t get_last_sequence() const { return last_sequence_; }
  size_t get_used_block_count() const { return used_count_; }

 private:
  using Ranking = std::set<std::pair<uint64_t, Stream*>>;

  void load_blocks();
  void allocate_block(Stream& stream);
  uint32_t acquire_block(Stream& stream);
  Stream& select_victim() const;
  uint32_t pop_oldest_block(Stream& stream);
  void push_block(Stream& stream, uint32_t index);
  // A stream must be out of the rankings while its keys in them change.
  void add_to_rankings(Stream& stream);
  void remove_from_rankings(Stream& stream);
  void set_open_block_count(Stream& stream, uint32_t block_count);

  std::span<HistoryBlock> blocks_;
  const std::atomic<size_t>& usable_count_;
  uint64_t last_sequence_ = 0;
  size_t used_count_ = 0;                 // No block from this index on has been used.
  std::vector<uint32_t> invalid_blocks_;  // Free blocks below that index.
  std::vector<uint32_t> next_blocks_;     // For each block, the next one of its stream.
  std::map<StreamLabel, Stream> streams_;
  Ranking open_by_size_, closed_by_size_, closed_by_age_;
  size_t closed_block_count_ = 0;
};

}  // namespace madtun
