#include "history/reader.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <atomic>

#ifndef __clang__
#pragma GCC diagnostic ignored "-Wtsan"  // See copy_words().
#endif

namespace madtun {
namespace {

uint64_t load_sequence(const uint64_t& sequence) {
  return __atomic_load_n(&sequence, __ATOMIC_ACQUIRE);
}

// The writer may modify `source` during the copy, which the caller detects afterwards. That is a
// data race to ThreadSanitizer, which does not model fences.
template <class T>
[[gnu::no_sanitize("thread")]] void copy_words(const T& source, T& destination) {
  static_assert(alignof(T) == sizeof(uint64_t) || std::same_as<T, uint64_t>);
  const auto* const input = reinterpret_cast<const volatile uint64_t*>(&source);
  auto* const output = reinterpret_cast<uint64_t*>(&destination);
  for (size_t index = 0; index < sizeof(T) / sizeof(uint64_t); ++index)
    output[index] = input[index];
}

bool is_unchanged(const HistoryBlock& block, uint64_t first_sequence) {
  std::atomic_thread_fence(std::memory_order_acquire);
  return load_sequence(block.first_sequence) == first_sequence;
}

}  // namespace

std::optional<HistoryReader::BlockInfo> HistoryReader::read_block_info(uint32_t block_index) const {
  const HistoryBlock& block = blocks_[block_index];
  BlockInfo info{load_sequence(block.first_sequence)};
  if (info.first_sequence == 0) return std::nullopt;
  copy_words(block.earlier_count, info.earlier_count);
  copy_words(block.label, info.label);
  return is_unchanged(block, info.first_sequence) ? std::optional(info) : std::nullopt;
}

uint64_t HistoryReader::read_sequence(uint32_t record_index) const {
  const HistoryBlock& block = blocks_[record_index / HistoryBlock::kRecordCount];
  const uint64_t first_sequence = load_sequence(block.first_sequence);
  const uint64_t sequence =
      load_sequence(block.records[record_index % HistoryBlock::kRecordCount].sequence);
  return first_sequence != 0 && sequence >= first_sequence ? sequence : 0;
}

bool HistoryReader::read_entry(uint32_t record_index, uint64_t sequence,
                               HistoryEntry& entry) const {
  const HistoryBlock& block = blocks_[record_index / HistoryBlock::kRecordCount];
  const HistoryRecord& record = block.records[record_index % HistoryBlock::kRecordCount];
  const uint64_t first_sequence = load_sequence(block.first_sequence);
  if (first_sequence == 0 || first_sequence > sequence ||
      load_sequence(record.sequence) != sequence) {
    return false;
  }
  copy_words(block.label, entry.label);
  copy_words(record, entry.record);
  return is_unchanged(block, first_sequence);
}

std::optional<MappedHistory> MappedHistory::open_file(const std::string& path) {
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
  struct stat status{};
  if (fstat(file.get(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  const auto size = static_cast<size_t>(status.st_size);
  constexpr size_t kMaxFileSize = size_t{4096} << 20;  // The maximum of history_mib.
  if (count_history_blocks(size) == 0 || size > kMaxFileSize) return std::nullopt;
  void* const address = mmap(nullptr, size, PROT_READ, MAP_SHARED, file.get(), 0);
  if (address == MAP_FAILED) throw_errno("cannot map " + path);
  Mapping<HistoryHeader> mapping(static_cast<HistoryHeader*>(address), Unmap{size});
  if (*mapping != HistoryHeader()) return std::nullopt;
  return MappedHistory(std::move(mapping));
}

HistoryReader MappedHistory::get_reader() const {
  return HistoryReader({reinterpret_cast<const HistoryBlock*>(mapping_.get() + 1),
                        count_history_blocks(mapping_.get_deleter().size)});
}

}  // namespace madtun
