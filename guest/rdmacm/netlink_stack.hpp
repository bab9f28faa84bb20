// The NetworkStack of the calling thread's namespace, read by netlink and from /proc/sys.
//
// A lookup costs several system calls, so results are cached for up to kCacheLifetime. If the
// process may not use netlink, the namespace appears to have no address.
#pragma once

#include <map>
#include <optional>

#include "guest/rdmacm/ucma/network_stack.hpp"
#include "mad/time.hpp"
#include "os/fd.hpp"

namespace madtun::rdmacm {

class NetlinkStack : public NetworkStack {
 public:
  static constexpr Duration kCacheLifetime = 100ms;

  uint32_t find_interface(const Gid& address, uint32_t preferred) override;
  std::expected<Route, int> find_route(const RouteQuery& query) override;
  NetworkSettings get_settings() override;
  int add_membership(const IgmpMembership& membership) override;
  void drop_membership(const IgmpMembership& membership) override;

 private:
  struct Cache {
    Time expiry = Time::min();
    std::optional<std::multimap<Gid, uint32_t>> interfaces;  // By address.
    std::optional<NetworkSettings> settings;
    std::map<RouteQuery, Route> routes;
  };
  // One socket for each membership, because a socket is limited to 20 by default.
  struct MembershipSocket {
    Fd fd;
    size_t user_count = 0;
  };

  Cache& get_cache();

  Cache cache_;
  std::map<IgmpMembership, MembershipSocket> memberships_;
};

}  // namespace madtun::rdmacm
