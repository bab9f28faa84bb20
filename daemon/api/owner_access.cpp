#include "daemon/api/owner_access.hpp"

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "daemon/port/vf_socket.hpp"

namespace madtun {

OwnerAccess::Grant OwnerAccess::authorise_peer(const Config& config, const Fd& socket,
                                               const Credentials& peer) {
  std::vector<gid_t> groups = get_peer_groups(socket.get());
  groups.push_back(peer.gid);
  std::ranges::sort(groups);
  std::optional<OwnerId> owner;
  std::vector<uint64_t> instances;
  for (const VfConfig& vf : config.vfs) {
    if (vf.owner.user == peer.uid) {
      owner = {false, peer.uid};
    } else if (vf.owner.group && std::ranges::binary_search(groups, *vf.owner.group)) {
      if (!owner) owner = {true, *vf.owner.group};
    } else {
      continue;
    }
    instances.push_back(vf.policy.instance);
  }
  if (!owner) {
    throw Failure(Failure::kPermissionDenied,
                  "Permission denied: uid " + std::to_string(peer.uid) +
                      " owns no VF; run this as a VF's owner, as root, or as a member of madtund's "
                      "control_group, or of its monitor_group for status and counters");
  }
  charge_request(*owner);
  return {*owner, VfScope(std::move(instances))};
}

void OwnerAccess::charge_request(OwnerId owner) {
  constexpr Duration kBurst = 1s;
  const Time now = Clock::now();
  std::erase_if(limiters_,
                [&](const auto& entry) { return entry.second.is_allowed(now - kBurst); });
  RateLimiter& limiter = limiters_.try_emplace(owner, kBurst).first->second;
  if (!limiter.is_allowed(now)) {
    throw Failure(Failure::kBusy, "this owner exceeds the limit of " +
                                      std::to_string(kRequestsPerSecond) + " requests per second");
  }
  limiter.charge(Duration(1s) / kRequestsPerSecond, now);
}

}  // namespace madtun
