// The steps of RDMA-CM that depend on a VF's link layer.
#pragma once

#include <expected>

#include "guest/rdmacm/ucma/cm_id.hpp"
#include "mad/sa_records.hpp"

namespace madtun::rdmacm {

// As in the kernel, an MCMemberRecord describes a group on both link layers.
struct JoinRequest {
  McMemberRecord record;
  uint64_t comp_mask = 0;  // Zero on RoCE.
  uint32_t interface = 0;  // Of the member's IGMP membership, or zero if it needs none.
};

class LinkDriver {
 public:
  virtual ~LinkDriver() = default;

  // Resolves `id.destination` from the VF's address `source`. Returns an errno, or zero if
  // ADDR_RESOLVED or ADDR_ERROR will follow.
  virtual int resolve_address(CmId& id, const GidEntry& source, Duration timeout) = 0;
  // Returns an errno, or zero if ROUTE_RESOLVED or ROUTE_ERROR will follow.
  virtual int resolve_route(CmId& id, Duration timeout) = 0;
  // Returns the path back to the sender of a CM message.
  virtual Path make_return_path(const GuestAddress& sender) = 0;

  // The error is an errno.
  virtual std::expected<JoinRequest, int> make_join_request(CmId& id, const SocketAddress& group,
                                                            bool is_send_only) = 0;
  // Multicast::on_join_result() is called later, and again after each restart of the service.
  virtual void join_group(uint32_t group_handle, const JoinRequest& request) = 0;
  // Call once for each join_group(), whatever its result.
  virtual void leave_group(uint32_t group_handle) = 0;
};

}  // namespace madtun::rdmacm
