// The transport for a guest on this host: two rings in a sealed memfd, one for each direction.
//
// Each ring is lock-free, with one writer and one reader. The writer fills slots and then publishes
// its write position; the reader copies slots out and then publishes its read position. The guest
// can overwrite this memory at any time, so each side keeps a private copy of its own position and
// never reads the shared one. A peer's position that is more than kSlotCount away terminates the
// tunnel.
//
// While both sides are busy there are no system calls. Before it sleeps, a side sets a flag in the
// ring and then checks the ring again. The peer checks that flag after it advances its position
// and, if it is set, clears it and sends a wake command on the channel. At least one side observes
// the other's store, so no wake-up is lost; see arm().
#pragma once

#include <atomic>

#include "os/mapping.hpp"
#include "tunnel/channel.hpp"
#include "tunnel/transport.hpp"

namespace madtun {

// Positions count fragments and wrap at 2^32, in the host's byte order.
struct Ring {
  static constexpr uint32_t kSlotCount = 256;

  alignas(64) std::atomic<uint32_t> write_position;
  alignas(64) std::atomic<uint32_t> read_position;
  alignas(64) std::atomic<uint32_t> reader_asleep;
  std::atomic<uint32_t> writer_asleep;
  alignas(64) std::array<Fragment, kSlotCount> slots;
};

struct Rings {
  Ring to_service;
  Ring to_guest;
};

class SharedMemoryTransport : public Transport {
 public:
  enum class Side : uint8_t { service, guest };

  // The memfd is sealed, because a guest that shrank it would kill the service with SIGBUS.
  static Fd create_memory();

  SharedMemoryTransport(const Fd& memory, Side side, Channel& channel);

  Fragment* post() override;
  void flush() override;
  size_t poll(std::span<Fragment> fragments) override;
  bool arm(bool wake_on_capacity) override;

 private:
  uint32_t get_readable_count() const;
  bool has_capacity();
  void wake_peer_if_asleep(std::atomic<uint32_t>& asleep);

  Channel& channel_;
  Mapping<Rings> rings_;
  Ring& tx_ring_;
  Ring& rx_ring_;
  uint32_t write_position_ = 0;  // Includes fragments that are posted but not yet flushed.
  uint32_t published_position_ = 0;
  uint32_t peer_read_position_ = 0;  // Cached; reloaded only when the ring appears full.
  uint32_t read_position_ = 0;
  // The positions that arm() last stored with sequential consistency.
  uint32_t fenced_write_position_ = 0;
  uint32_t fenced_read_position_ = 0;
};

}  // namespace madtun
