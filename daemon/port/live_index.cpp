#include "daemon/port/live_index.hpp"

#include "daemon/port/history_file.hpp"

namespace madtun {

using PayloadWords = std::array<uint64_t, kMadSize / sizeof(uint64_t)>;

LiveIndex::LiveIndex(uint64_t last_sequence)
    : memory_(map_memory<Memory>(sizeof(Memory), MAP_PRIVATE | MAP_ANONYMOUS)),
      last_sequence_(last_sequence) {
  madvise(memory_.get(), sizeof(Memory), MADV_DONTDUMP);
}

void LiveIndex::populate_memory(bool with_payloads) const {
  populate_pages(memory_.get(), with_payloads ? sizeof(Memory) : sizeof(Memory::entries));
}

// A reader that sees a new word also sees the zero sequence number that was stored before it.
void LiveIndex::add_payload(uint64_t sequence, const Mad& mad) {
  Payload& payload = memory_->payloads[sequence % kPayloadCount];
  payload.sequence.store(0, std::memory_order_relaxed);
  const auto words = std::bit_cast<PayloadWords>(mad.view<Octets<kMadSize>>());
  for (size_t index = 0; index < words.size(); ++index)
    payload.words[index].store(words[index], std::memory_order_release);
  payload.sequence.store(sequence, std::memory_order_release);
}

bool LiveIndex::read_payload(uint64_t sequence, Octets<kMadSize>& output) const {
  const Payload& payload = memory_->payloads[sequence % kPayloadCount];
  PayloadWords words;
  for (size_t index = 0; index < words.size(); ++index)
    words[index] = payload.words[index].load(std::memory_order_acquire);
  output = std::bit_cast<Octets<kMadSize>>(words);
  return payload.sequence.load(std::memory_order_relaxed) == sequence;
}

}  // namespace madtun
