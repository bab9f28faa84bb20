// The steps of RDMA-CM that are specific to RoCE, which has no SA.
//
// An address is resolved once the route's next hop is a known neighbour. A route needs no request:
// its attributes are those of the source address's interface, which the port data contains. A join
// needs the service's consent, because the VF's groups count against its `max_groups`, and then an
// IGMP membership, so that switches forward the group's packets.
#pragma once

#include <map>
#include <vector>

#include "guest/rdmacm/ucma/multicast.hpp"

namespace madtun::rdmacm {

class RoceDriver : public LinkDriver {
 public:
  RoceDriver(Device& device, VfHost& vf, NetworkStack& network, IdTable& ids, Multicast& multicast)
      : device_(device), vf_(vf), network_(network), ids_(ids), multicast_(multicast) {}

  int resolve_address(CmId& id, const GidEntry& source, Duration timeout) override;
  int resolve_route(CmId& id, Duration timeout) override;
  Path make_return_path(const GuestAddress& sender) override;
  std::expected<JoinRequest, int> make_join_request(CmId& id, const SocketAddress& group,
                                                    bool is_send_only) override;
  void join_group(uint32_t group_handle, const JoinRequest& request) override;
  void leave_group(uint32_t group_handle) override;

  // The result of VfHost::resolve_neighbor(). `error` is zero or an errno.
  void on_neighbor_result(const NeighborQuery& query, int error);
  // The reply to VfHost::join_group(). After a restart, the service may refuse a joined group.
  void on_join_reply(const Gid& group, bool is_accepted);
  // Fails every pending resolution with ENODEV.
  void on_device_removed();
  size_t count_entries() const { return pending_.size() + groups_.size(); }

 private:
  struct Resolution {
    uint32_t handle;  // The id may have been destroyed since.
    GidEntry source;
    uint8_t hop_limit;
    Time deadline;
  };

  // Returns the ibv_mtu of a path from `source`, or zero if no RoCE packet fits its interface.
  uint8_t get_mtu(const GidEntry& source);
  void complete_resolution(const Resolution& resolution, int error);

  Device& device_;
  VfHost& vf_;
  NetworkStack& network_;
  IdTable& ids_;
  Multicast& multicast_;
  // Each key has one lookup in progress. A lookup is repeated until its last deadline has passed.
  std::map<NeighborQuery, std::vector<Resolution>> pending_;
  std::map<uint32_t, McMemberRecord> groups_;  // By handle.
};

}  // namespace madtun::rdmacm
