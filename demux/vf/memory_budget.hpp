// One budget for all the memory that the service allocates on behalf of a port's guests.
//
// Half of the budget is divided evenly among the VFs, and each VF's share is guaranteed. The other
// half is allocated on demand, but a VF may not use more than remains free of that half. So the
// first VF with unbounded demand gets 1/4 of the budget, the next 1/8, and every VF at least its
// share.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <utility>

namespace madtun {

struct MemoryBudget {
  size_t limit = 0;
  size_t vf_count = 0;
  size_t used_bytes = 0;
};

// The memory use of one VF. Leases share ownership of the account, so it can outlive the VF.
class MemoryAccount {
 public:
  explicit MemoryAccount(std::shared_ptr<MemoryBudget> budget) : budget_(std::move(budget)) {}
  MemoryAccount(const MemoryAccount&) = delete;
  MemoryAccount& operator=(const MemoryAccount&) = delete;
  ~MemoryAccount() { budget_->used_bytes -= used_bytes_; }

  size_t get_used_bytes() const { return used_bytes_; }
  bool can_allocate(size_t bytes) const {
    const size_t used = used_bytes_ + bytes, total = budget_->used_bytes + bytes,
                 half = budget_->limit / 2;
    return used + total <= half || (used * budget_->vf_count <= half && total <= budget_->limit);
  }
  // Returns the maximum use that can_allocate() permits, given the current use of the other VFs.
  size_t get_limit() const {
    const size_t other_use = budget_->used_bytes - used_bytes_, half = budget_->limit / 2;
    const auto get_free = [other_use](size_t total) { return total - std::min(total, other_use); };
    return std::max(get_free(half) / 2,
                    std::min(half / budget_->vf_count, get_free(budget_->limit)));
  }
  // Does not check the limit.
  void charge(size_t bytes) {
    used_bytes_ += bytes;
    budget_->used_bytes += bytes;
  }
  void release(size_t bytes) {
    used_bytes_ -= bytes;
    budget_->used_bytes -= bytes;
  }

 private:
  std::shared_ptr<MemoryBudget> budget_;
  size_t used_bytes_ = 0;
};

// An amount that is charged to an account until the lease is destroyed.
class MemoryLease {
 public:
  MemoryLease() = default;
  MemoryLease(std::shared_ptr<MemoryAccount> account, size_t get_bytes)
      : account_(std::move(account)) {
    resize(get_bytes);
  }
  MemoryLease(MemoryLease&& other) noexcept { *this = std::move(other); }
  MemoryLease& operator=(MemoryLease&& other) noexcept {
    std::swap(account_, other.account_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~MemoryLease() { resize(0); }

  size_t get_bytes() const { return bytes_; }
  // Like the constructor, this does not check the account's limit.
  void resize(size_t bytes) {
    if (!account_) return;
    account_->release(std::exchange(bytes_, bytes));
    account_->charge(bytes);
  }

 private:
  std::shared_ptr<MemoryAccount> account_;
  size_t bytes_ = 0;
};

}  // namespace madtun
