#include "daemon/port/descriptor_budget.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <map>
#include <set>

#include "config/config.hpp"

namespace madtun {

size_t DescriptorBudget::compute_reserve(const Config& config) {
  constexpr size_t kPerService = 64, kPerPort = 16;
  constexpr size_t kPerSocket = 1;
  constexpr size_t kPerSendWorker = 2;  // The umad device and an eventfd.
  // The verbs device, its async events and the completion channel.
  constexpr size_t kPerQp = 3;
  constexpr size_t kPerIpoibWorker = 2;                              // Its eventfds.
  std::map<std::string_view, std::set<Partition>> ipoib_partitions;  // Of each port.
  size_t reserve = kPerService + kPerPort * config.ports.size();
  size_t owner_client_count = 0;
  for (const VfConfig& vf : config.vfs) {
    owner_client_count +=
        kMaxClientsPerOwner * ((vf.owner.user ? 1 : 0) + (vf.owner.group ? 1 : 0));
    const bool has_worker = !vf.policy.gids.empty() || vf.policy.may_diagnose;
    reserve += kPerSocket + (has_worker ? kPerSendWorker : 0) + (vf.policy.verbs ? kPerQp : 0);
    if (!vf.policy.addresses.empty())
      ipoib_partitions[vf.port].insert(vf.policy.get_address_partition());
  }
  for (const auto& [port, partitions] : ipoib_partitions)
    reserve += kPerIpoibWorker + kPerQp * partitions.size();
  for (const StoredVf& vf : config.stored) reserve += vf.lease.empty() ? 0 : 1;
  return reserve + std::min(owner_client_count, kMaxOwnerClients);
}

void DescriptorBudget::set_reserve(size_t reserve, size_t vf_count) {
  reserve_ = reserve;
  budget_->vf_count = vf_count;
}

std::shared_ptr<MemoryAccount> DescriptorBudget::open_account() const {
  return std::make_shared<MemoryAccount>(budget_);
}

bool DescriptorBudget::can_allocate(const MemoryAccount& account) const {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  budget_->limit = limit.rlim_cur - std::min<size_t>(limit.rlim_cur, reserve_);
  if (account.get_used_bytes() == 0) return budget_->used_bytes < budget_->limit;
  return account.can_allocate(1) && budget_->used_bytes + budget_->vf_count < budget_->limit;
}

}  // namespace madtun
