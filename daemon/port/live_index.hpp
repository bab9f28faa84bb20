// The order of the latest records in the history, from which live traces find them.
//
// The routing thread writes it and the trace thread reads it. It also holds the complete CM
// messages for `trace --payload`, since those must not be in the file.
#pragma once

#include <atomic>

#include "history/format.hpp"
#include "os/mapping.hpp"

namespace madtun {

class LiveIndex {
 public:
  static constexpr size_t kEntryCount = size_t{1} << 20, kPayloadCount = size_t{1} << 14;

  struct Entry {
    uint32_t record_index;
    // A reader can skip the record, or count it as lost, without reading the history.
    uint32_t vf_hash : 30;
    uint32_t stream_kind : 2;
  };

  static uint32_t hash_vf_name(std::string_view name) { return hash_name(name) >> 2; }

  // `last_sequence` is that of the last record that is not in the index.
  explicit LiveIndex(uint64_t last_sequence);

  // These two are for the routing thread. A record's payload is added before its entry.
  void add_entry(uint64_t sequence, Entry entry) {
    std::atomic_ref(memory_->entries[sequence % kEntryCount])
        .store(std::bit_cast<uint64_t>(entry), std::memory_order_relaxed);
    last_sequence_.store(sequence, std::memory_order_release);
  }
  void add_payload(uint64_t sequence, const Mad& mad);

  uint64_t get_last_sequence() const { return last_sequence_.load(std::memory_order_acquire); }
  // The result belongs to a later record if `sequence` is not among the last kEntryCount.
  Entry get_entry(uint64_t sequence) const {
    return std::bit_cast<Entry>(
        std::atomic_ref(memory_->entries[sequence % kEntryCount]).load(std::memory_order_relaxed));
  }
  // Returns false if the payload has been overwritten.
  bool read_payload(uint64_t sequence, Octets<kMadSize>& output) const;
  // Takes the page faults that the routing thread would otherwise have. It lasts milliseconds.
  void populate_memory(bool with_payloads) const;

 private:
  struct Payload {
    std::atomic<uint64_t> sequence;  // Zero during a write.
    std::array<std::atomic<uint64_t>, kMadSize / sizeof(uint64_t)> words;
  };
  struct Memory {
    std::array<uint64_t, kEntryCount> entries;
    std::array<Payload, kPayloadCount> payloads;
  };

  Mapping<Memory> memory_;
  alignas(64) std::atomic<uint64_t> last_sequence_;
};

}  // namespace madtun
