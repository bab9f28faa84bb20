// Limits the file descriptors that the guests of all ports can make the service hold.
//
// The budget is RLIMIT_NOFILE minus a reserve for control clients, stored state, reloads, ports and
// the VFs' listening sockets. It is divided by the same rule as memory, and so uses MemoryBudget,
// except that one descriptor is reserved for the first process of each VF.
#pragma once

#include "demux/vf/memory_budget.hpp"

namespace madtun {

struct Config;

class DescriptorBudget {
 public:
  // The limits on the connections to owner.sock, which are part of the reserve.
  static constexpr size_t kMaxOwnerClients = 256, kMaxClientsPerOwner = 16;

  static size_t compute_reserve(const Config& config);
  void set_reserve(size_t reserve, size_t vf_count);

  std::shared_ptr<MemoryAccount> open_account() const;
  // Whether `account` may use one more descriptor. The limit is read on every call, because prlimit
  // can change it.
  bool can_allocate(const MemoryAccount& account) const;

 private:
  size_t reserve_ = 0;
  std::shared_ptr<MemoryBudget> budget_ = std::make_shared<MemoryBudget>();
};

}  // namespace madtun
