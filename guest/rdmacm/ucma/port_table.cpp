#include "guest/rdmacm/ucma/port_table.hpp"

#include <algorithm>
#include <cerrno>
#include <ranges>
#include <utility>

#include "mad/lookup.hpp"

namespace madtun::rdmacm {
namespace {

constexpr int kMaxBindAttempts = 256;
// After this many attempts, a connecting id may share a port, as in the kernel.
constexpr int kUnusedPortAttempts = 8;

int to_errno(ClaimResult result) {
  switch (result) {
    case ClaimResult::accepted:
      return 0;
    case ClaimResult::in_use:
      return EADDRINUSE;
    case ClaimResult::foreign_address:
      return EADDRNOTAVAIL;
    case ClaimResult::no_capacity:
      return ENOMEM;
    case ClaimResult::not_allowed:
      break;
  }
  return EACCES;
}

}  // namespace

PortTable::Entries::iterator PortTable::find(const Binding& binding) {
  for (auto [entry, end] = entries_.equal_range(binding.claim.service_id); entry != end; ++entry) {
    if (entry->second.binding == binding) return entry;
  }
  return entries_.end();
}

// A VF that may not use RDMA-CM is skipped, unless no VF may.
int PortTable::claim(Entry& entry) {
  for (VfHost* const vf : vfs_) {
    if (entry.binding.vf != nullptr && entry.binding.vf != vf) continue;
    const ClaimResult result = vf->claim(entry.binding.claim);
    if (result == ClaimResult::accepted) {
      entry.claiming_vfs.push_back(vf);
    } else if (result != ClaimResult::not_allowed) {
      release_claims(entry);
      return to_errno(result);
    }
  }
  return entry.claiming_vfs.empty() ? to_errno(ClaimResult::not_allowed) : 0;
}

void PortTable::release_claims(Entry& entry) {
  for (VfHost* const vf : std::exchange(entry.claiming_vfs, {})) vf->release(entry.binding.claim);
}

int PortTable::add(const Binding& binding, bool is_shared, bool must_claim) {
  for (const Entry& other : find_values(entries_, binding.claim.service_id)) {
    if (other.binding.overlaps(binding) && !(is_shared && other.is_shared)) return EADDRINUSE;
  }
  if (const auto existing = find(binding); existing != entries_.end()) {
    ++existing->second.user_count;
    return 0;
  }
  Entry entry{binding, is_shared};
  if (const int error = must_claim ? claim(entry) : 0) return error;
  entries_.emplace(binding.claim.service_id, std::move(entry));
  return 0;
}

int PortTable::bind_free_port(Binding& binding, BindMode mode) {
  const bool is_ephemeral = mode == BindMode::ephemeral;
  const NetworkSettings settings = host_.get_network_stack().get_settings();
  const uint32_t port_count = settings.last_local_port - settings.first_local_port + 1U;
  for (int attempt = 0; attempt < kMaxBindAttempts; ++attempt) {
    Binding candidate = binding;
    candidate.claim.service_id =
        binding.claim.service_id + settings.first_local_port + host_.generate_random() % port_count;
    const bool may_share = is_ephemeral && attempt >= kUnusedPortAttempts;
    if (!may_share && entries_.contains(candidate.claim.service_id)) continue;
    const int error = add(candidate, mode != BindMode::exclusive, !is_ephemeral);
    if (error == 0) binding = candidate;
    if (error != EADDRINUSE) return error;
  }
  return EADDRNOTAVAIL;
}

int PortTable::bind(Binding& binding, BindMode mode) {
  if (get_service_port(binding.claim.service_id) == 0) return bind_free_port(binding, mode);
  return add(binding, mode != BindMode::exclusive, mode == BindMode::exclusive);
}

int PortTable::listen(const Binding& binding, uint32_t listener) {
  size_t user_count = 0;
  for (const Entry& other : find_values(entries_, binding.claim.service_id)) {
    if (other.binding.overlaps(binding)) user_count += other.user_count;
  }
  if (user_count > 1) return EADDRINUSE;
  Entry& entry = find(binding)->second;
  if (const int error = entry.claiming_vfs.empty() ? claim(entry) : 0) return error;
  entry.is_shared = false;
  entry.listener = listener;
  return 0;
}

void PortTable::release(const Binding& binding) {
  const auto entry = find(binding);
  if (--entry->second.user_count > 0) return;
  release_claims(entry->second);
  entries_.erase(entry);
}

void PortTable::claim_wildcards(VfHost& vf) {
  for (Entry& entry : std::views::values(entries_)) {
    if (entry.binding.vf != nullptr || entry.claiming_vfs.empty()) continue;
    if (std::ranges::contains(entry.claiming_vfs, &vf)) continue;
    if (vf.claim(entry.binding.claim) == ClaimResult::accepted) entry.claiming_vfs.push_back(&vf);
  }
}

void PortTable::report_foreign_address(const ServiceClaim& claim) {
  // While the tunnel is disconnected, every claim is accepted without a check.
  for (VfHost* const vf : vfs_) {
    if (vf->claim(claim) == ClaimResult::accepted) vf->release(claim);
  }
}

std::optional<uint32_t> PortTable::find_listener(const Binding& requested) const {
  for (const Entry& entry : find_values(entries_, requested.claim.service_id)) {
    if (entry.binding.overlaps(requested)) return entry.listener;
  }
  return std::nullopt;
}

}  // namespace madtun::rdmacm
