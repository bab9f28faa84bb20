#include "tunnel/shm/shared_memory.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

namespace madtun {
namespace {

Mapping<Rings> map_rings(const Fd& memory) {
  struct stat status{};
  if (fstat(memory.get(), &status) < 0 || static_cast<size_t>(status.st_size) < sizeof(Rings)) {
    throw TunnelError("the memfd is missing, or smaller than ", sizeof(Rings), " bytes");
  }
  return map_memory<Rings>(sizeof(Rings), MAP_SHARED, memory.get());
}

uint32_t get_checked_distance(uint32_t write_position, uint32_t read_position) {
  if (write_position - read_position > Ring::kSlotCount) {
    throw TunnelError("ring positions out of range: write ", write_position, ", read ",
                      read_position);
  }
  return write_position - read_position;
}

}  // namespace

Fd SharedMemoryTransport::create_memory() {
  Fd memory(memfd_create("madtun-tunnel", MFD_CLOEXEC | MFD_ALLOW_SEALING), "memfd_create");
  if (ftruncate(memory.get(), sizeof(Rings)) < 0 ||
      fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) < 0) {
    throw_errno("cannot size and seal the shared memory");
  }
  return memory;
}

SharedMemoryTransport::SharedMemoryTransport(const Fd& memory, Side side, Channel& channel)
    : channel_(channel),
      rings_(map_rings(memory)),
      tx_ring_(side == Side::service ? rings_->to_guest : rings_->to_service),
      rx_ring_(side == Side::service ? rings_->to_service : rings_->to_guest) {}

uint32_t SharedMemoryTransport::get_readable_count() const {
  return get_checked_distance(rx_ring_.write_position.load(), read_position_);
}

bool SharedMemoryTransport::has_capacity() {
  if (write_position_ - peer_read_position_ < Ring::kSlotCount) return true;
  peer_read_position_ = tx_ring_.read_position.load();
  return get_checked_distance(write_position_, peer_read_position_) < Ring::kSlotCount;
}

// Any byte on the channel wakes the peer. If the send buffer is not empty, flushing it suffices, so
// wake commands cannot accumulate for a peer that never reads.
void SharedMemoryTransport::wake_peer_if_asleep(std::atomic<uint32_t>& asleep) {
  if (asleep.load() == 0 || asleep.exchange(0) == 0) return;
  if (channel_.get_unsent_size() == 0) channel_.queue(TunnelCommand::wake, {});
  channel_.flush();
}

// The reader's core still caches each slot from the previous pass, and a write stalls until that
// copy is invalidated. Prefetching a later slot overlaps the invalidation with other work.
Fragment* SharedMemoryTransport::post() {
  constexpr uint32_t kPrefetchDistance = 4;
  if (!has_capacity()) return nullptr;
  const Bytes later_slot =
      to_bytes(tx_ring_.slots[(write_position_ + kPrefetchDistance) % Ring::kSlotCount]);
  for (size_t offset = 0; offset < later_slot.size(); offset += 64)
    __builtin_prefetch(&later_slot[offset], /*write=*/1);
  return &tx_ring_.slots[write_position_++ % Ring::kSlotCount];
}

void SharedMemoryTransport::flush() {
  if (published_position_ == write_position_) return;
  tx_ring_.write_position.store(published_position_ = write_position_, std::memory_order_release);
  wake_peer_if_asleep(tx_ring_.reader_asleep);
}

size_t SharedMemoryTransport::poll(std::span<Fragment> fragments) {
  const size_t count = std::min<size_t>(get_readable_count(), fragments.size());
  if (count == 0) return 0;
  for (Fragment& fragment : fragments.first(count))
    fragment = rx_ring_.slots[read_position_++ % Ring::kSlotCount];
  rx_ring_.read_position.store(read_position_, std::memory_order_release);
  wake_peer_if_asleep(rx_ring_.writer_asleep);
  return count;
}

// flush() and poll() read the peer's flag without a fence, because a fence would stall until every
// slot is written. They can therefore miss a peer that is about to sleep. Each side calls arm()
// before it sleeps, which repeats the position stores with sequential consistency and rereads the
// flags.
bool SharedMemoryTransport::arm(bool wake_on_capacity) {
  if (fenced_write_position_ != published_position_) {
    tx_ring_.write_position.store(fenced_write_position_ = published_position_);
    // The peer may have read every slot since flush() woke it, and be asleep again.
    if (tx_ring_.reader_asleep.load() != 0 && tx_ring_.read_position.load() != published_position_)
      wake_peer_if_asleep(tx_ring_.reader_asleep);
  }
  if (fenced_read_position_ != read_position_) {
    rx_ring_.read_position.store(fenced_read_position_ = read_position_);
    wake_peer_if_asleep(rx_ring_.writer_asleep);
  }
  rx_ring_.reader_asleep.store(1);
  if (wake_on_capacity) tx_ring_.writer_asleep.store(1);
  return get_readable_count() == 0 && !(wake_on_capacity && has_capacity());
}

}  // namespace madtun
