// Maps the process's file descriptors to channels.
//
// Every write() and close() of the program reads this table, from any thread and from signal
// handlers. So a lookup takes no lock, and the table is constant-initialized. Its pages are never
// freed.
#pragma once

#include <array>
#include <atomic>

#include "guest/rdmacm/ucma/host.hpp"

namespace madtun::rdmacm {

class DescriptorTable {
 public:
  ChannelId find(int fd) const {
    if (fd < 0 || fd >= get_fd_limit()) return ChannelId::none;
    const Page* const page = pages_[fd / kPageSize].load(std::memory_order_acquire);
    if (page == nullptr) return ChannelId::none;
    return (*page)[fd % kPageSize].load(std::memory_order_relaxed);
  }
  // Every channel descriptor is less than this value.
  int get_fd_limit() const { return fd_limit_.load(std::memory_order_relaxed); }

  // Not thread-safe. Throws EMFILE if `fd` exceeds the table's capacity.
  void set(int fd, ChannelId channel);

 private:
  static constexpr int kPageSize = 4096, kPageCount = 1024;
  using Page = std::array<std::atomic<ChannelId>, kPageSize>;

  std::array<std::atomic<Page*>, kPageCount> pages_{};
  std::atomic<int> fd_limit_ = 0;
};

}  // namespace madtun::rdmacm
