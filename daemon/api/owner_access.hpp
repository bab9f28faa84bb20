// Authorises the clients of owner.sock, to which every user can connect, and limits their rate.
#pragma once

#include <compare>
#include <cstdint>
#include <map>

#include "config/config.hpp"
#include "control/vf_scope.hpp"
#include "demux/vf/rate_limiter.hpp"
#include "os/credentials.hpp"

namespace madtun {

// The user or group whose limits apply to a client. All members of a group that owns a VF share its
// limits, since one user may have many subordinate UIDs.
struct OwnerId {
  bool is_group = false;
  uint32_t id = 0;

  auto operator<=>(const OwnerId&) const = default;
};

class OwnerAccess {
 public:
  static constexpr int kRequestsPerSecond = 100;  // For each OwnerId.

  struct Grant {
    OwnerId owner;
    VfScope scope;
  };

  // Throws a Failure if the peer of `socket` owns no VF of `config`, or exceeds its rate.
  Grant authorise_peer(const Config& config, const Fd& socket, const Credentials& peer);

 private:
  void charge_request(OwnerId owner);

  std::map<OwnerId, RateLimiter> limiters_;  // Only for the owners that are not idle.
};

}  // namespace madtun
