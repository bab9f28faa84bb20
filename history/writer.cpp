#include "history/writer.hpp"

#ifndef __clang__
#pragma GCC diagnostic ignored "-Wtsan"  // See copy_words() in reader.cpp.
#endif

namespace madtun {

HistoryWriter::HistoryWriter(std::span<HistoryBlock> blocks,
                             const std::atomic<size_t>& usable_count)
    : blocks_(blocks), usable_count_(usable_count), next_blocks_(blocks.size()) {
  load_blocks();
}

void HistoryWriter::load_blocks() {
  std::vector<std::pair<uint64_t, uint32_t>> valid_blocks;
  for (uint32_t index = 0; index < usable_count_; ++index) {
    if (blocks_[index].first_sequence == 0) continue;
    valid_blocks.emplace_back(blocks_[index].first_sequence, index);
    while (used_count_ < index) invalid_blocks_.push_back(static_cast<uint32_t>(used_count_++));
    used_count_ = index + 1;
  }
  std::ranges::sort(valid_blocks);
  for (const auto& [first_sequence, index] : valid_blocks) {
    const HistoryBlock& block = blocks_[index];
    Stream& stream = streams_[block.label];
    stream.label_ = block.label;
    stream.last_block_sequence_ = first_sequence;
    stream.record_count_ = block.earlier_count;
    last_sequence_ = std::max(last_sequence_, first_sequence);
    stream.next_record_ = blocks_[index].records.data();
    stream.free_record_count_ = HistoryBlock::kRecordCount;
    while (stream.free_record_count_ != 0 && stream.next_record_->sequence >= first_sequence) {
      last_sequence_ = std::max(last_sequence_, stream.next_record_++->sequence);
      --stream.free_record_count_;
    }
    stream.record_count_ += HistoryBlock::kRecordCount;
    push_block(stream, index);
    ++stream.block_count_;
  }
  for (auto& [label, stream] : streams_) add_to_rankings(stream);
}

void HistoryWriter::add_to_rankings(Stream& stream) {
  if (stream.open_count_ != 0) {
    open_by_size_.emplace(stream.block_count_, &stream);
  } else if (stream.block_count_ != 0) {
    closed_by_size_.emplace(stream.block_count_, &stream);
    closed_by_age_.emplace(stream.last_block_sequence_, &stream);
    closed_block_count_ += stream.block_count_;
  } else {
    streams_.erase(auto(stream.label_));
  }
}

void HistoryWriter::remove_from_rankings(Stream& stream) {
  if (stream.open_count_ != 0) {
    open_by_size_.erase({stream.block_count_, &stream});
    return;
  }
  closed_by_size_.erase({stream.block_count_, &stream});
  closed_by_age_.erase({stream.last_block_sequence_, &stream});
  closed_block_count_ -= stream.block_count_;
}

HistoryWriter::Stream& HistoryWriter::open_stream(const StreamLabel& label) {
  Stream& stream = streams_[label];
  stream.label_ = label;
  remove_from_rankings(stream);
  ++stream.open_count_;
  add_to_rankings(stream);
  return stream;
}

void HistoryWriter::close_stream(Stream& stream) {
  remove_from_rankings(stream);
  --stream.open_count_;
  add_to_rankings(stream);
}

// Reuses the node, so that recording allocates no memory.
void HistoryWriter::set_open_block_count(Stream& stream, uint32_t block_count) {
  auto node = open_by_size_.extract({stream.block_count_, &stream});
  node.value().first = stream.block_count_ = block_count;
  open_by_size_.insert(std::move(node));
}

HistoryWriter::Stream& HistoryWriter::select_victim() const {
  const size_t closed_limit = used_count_ / kClosedShare;
  if (closed_block_count_ <= closed_limit) return *open_by_size_.rbegin()->second;
  // A closed stream that was a flood shrinks before the older ones are evicted.
  const auto& [block_count, largest] = *closed_by_size_.rbegin();
  return block_count > closed_limit / kClosedShare ? *largest : *closed_by_age_.begin()->second;
}

// Neither this nor push_block() changes the stream's block count.
uint32_t HistoryWriter::pop_oldest_block(Stream& stream) {
  if (stream.block_count_ == 1) {  // The unused records of that block are not counted.
    stream.record_count_ -= std::exchange(stream.free_record_count_, 0);
  }
  return std::exchange(stream.oldest_block_, next_blocks_[stream.oldest_block_]);
}

void HistoryWriter::push_block(Stream& stream, uint32_t index) {
  (stream.block_count_ == 0 ? stream.oldest_block_ : next_blocks_[stream.newest_block_]) = index;
  stream.newest_block_ = index;
}

uint32_t HistoryWriter::acquire_block(Stream& stream) {
  uint32_t index = 0;
  if (!invalid_blocks_.empty()) {
    index = invalid_blocks_.back();
    invalid_blocks_.pop_back();
  } else if (used_count_ < usable_count_.load(std::memory_order_acquire)) {
    index = static_cast<uint32_t>(used_count_++);
  } else {
    Stream& victim = select_victim();
    index = pop_oldest_block(victim);
    if (&victim == &stream && stream.block_count_ > 1) {  // A flood changes no ranking.
      push_block(stream, index);
      return index;
    }
    if (victim.open_count_ != 0) {
      set_open_block_count(victim, victim.block_count_ - 1);
    } else {
      remove_from_rankings(victim);
      --victim.block_count_;
      add_to_rankings(victim);
    }
  }
  push_block(stream, index);
  set_open_block_count(stream, stream.block_count_ + 1);
  return index;
}

void HistoryWriter::allocate_block(Stream& stream) {
  HistoryBlock& block = blocks_[acquire_block(stream)];
  std::atomic_ref first_sequence(block.first_sequence);
  first_sequence.store(0, std::memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_release);
  block.earlier_count = stream.record_count_;
  block.label = stream.label_;
  first_sequence.store(stream.last_block_sequence_ = last_sequence_ + 1, std::memory_order_release);
  stream.next_record_ = block.records.data();
  stream.record_count_ += stream.free_record_count_ = HistoryBlock::kRecordCount;
}

}  // namespace madtun
