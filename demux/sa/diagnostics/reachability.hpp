// Determines whether a VF has a path to a peer and, if it has none, the reason, for `madtun reach`.
//
// The SA reports only that there is no path, so the reason is derived from the peer's P_Keys. These
// come from its P_Key table if the service has the SA's key, and otherwise from path queries, as in
// membership.hpp. A hardened SA also serves all of these requests.
//
// An operator's requests are not charged to the VF, so a VF that is throttled can be examined. The
// query cache is neither read nor written.
#pragma once

#include "demux/sa/client/query.hpp"
#include "demux/sa/client/sa_client.hpp"

namespace madtun {

struct ReachResult {
  // In the order in which they are checked.
  enum class UnreachableReason : uint8_t {
    none,
    no_partition,
    vf_not_active,
    not_on_roce,
    no_address,
    no_neighbor,
    sa_silent,
    unknown_peer,
    peer_not_active,
    both_limited,
    no_common_partition,
    no_route,
  };

  enum class PeerKind : uint8_t {
    remote_port,     // Also any remote peer to which there is no path.
    possible_alias,  // The SA has only the P_Keys of an alias's port, and not those of its VF.
    local_port,
    sibling,
  };

  UnreachableReason unreachable_reason = UnreachableReason::none;
  PeerKind peer_kind = PeerKind::remote_port;
  PathRecord path{};
  Pkey pkey;  // The VF's P_Key for the partition of `path`, or for the one that has no path.
  std::vector<Pkey> peer_pkeys;
  // If false, the peer may also be in partitions that this port cannot query.
  bool has_all_peer_pkeys = false;
  bool is_ip_address = false;   // The peer is specified by an IP address on InfiniBand.
  const Vf* sibling = nullptr;  // The peer, if it is a VF of this port.
};

struct ReachQuery {
  VfId vf;
  Lid lid;  // Either `lid` or `gid` identifies the peer.
  Gid gid;  // It may also be an IP address.
  // Called once, possibly inside Router::check_reach(), unless the router is destroyed first. The
  // VF is null if it has been removed.
  std::function<void(const Vf*, const ReachResult&)> on_result;
  // The check waits for the VF's rate limiter, and is charged to it. It does not determine why
  // there is no path, since even the number of those queries would describe other tenants' ports.
  // The caller must not start it while Vf::has_owner_reach_check is set.
  bool is_for_owner = false;
};

// Starts to resolve an IP address, and returns the result if it is known.
using AddressResolver = std::function<std::optional<AddressResolution>(Vf&, const Gid&)>;

Task<> check_reachability(const Context& context, SaClient& client, AddressResolver resolver,
                          ReachQuery query);

}  // namespace madtun
