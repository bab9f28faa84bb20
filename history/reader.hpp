// Reads the history while it is being written, in any thread or process.
#pragma once

#include <optional>
#include <span>

#include "history/format.hpp"
#include "os/mapping.hpp"

namespace madtun {

class HistoryReader {
 public:
  struct BlockInfo {
    uint64_t first_sequence, earlier_count;
    StreamLabel label;
  };

  explicit HistoryReader(std::span<const HistoryBlock> blocks) : blocks_(blocks) {}

  uint32_t get_block_count() const { return static_cast<uint32_t>(blocks_.size()); }
  // Returns nullopt if the block is unused, or is being reused.
  std::optional<BlockInfo> read_block_info(uint32_t block_index) const;
  // Returns zero if the record is not valid.
  uint64_t read_sequence(uint32_t record_index) const;
  // Returns false unless `entry` is now a complete copy of the record `sequence`.
  bool read_entry(uint32_t record_index, uint64_t sequence, HistoryEntry& entry) const;

 private:
  std::span<const HistoryBlock> blocks_;
};

// A read-only mapping of the history file.
class MappedHistory {
 public:
  // Returns nullopt if the file is missing, is not readable by this user, or has another version.
  static std::optional<MappedHistory> open_file(const std::string& path);

  HistoryReader get_reader() const;

 private:
  explicit MappedHistory(Mapping<HistoryHeader> mapping) : mapping_(std::move(mapping)) {}

  Mapping<HistoryHeader> mapping_;
};

}  // namespace madtun
