// Checks the IP addresses in the RDMA-CM header of a REQ or SIDR_REQ, from which a server takes its
// client's address.
//
// On RoCE they must be the packet's GIDs. On InfiniBand the VF's end must be one of its
// `addresses`, in their partition; the other end cannot be verified. A request with no such header
// is identified by its GIDs, so a VF that shares the port's GID cannot send or receive one.
#pragma once

#include "demux/context.hpp"
#include "demux/routed_mad.hpp"
#include "mad/rdma_cm.hpp"

namespace madtun {

// The P_Key in the payload, which may differ from the packet's.
inline Pkey get_requested_pkey(const Mad& request) {
  return is_sidr(request.header()) ? request.view<CmSidrReq>().pkey : request.view<CmReq>().pkey;
}

// Returns the InfiniBand VF that may currently use `address` in `partition`, or null.
Vf* find_address_owner(const Context& context, Partition partition, const Gid& address);

Reason check_outbound_addresses(const Port& port, const Outbound& out);
Reason check_inbound_addresses(const Port& port, const Vf& vf, const Inbound& in);

// Whether a process of `vf` may bind to `address`, which is an IP address or, for AF_IB, a GID. It
// does not depend on the VF's state, so a process keeps its claims when it reattaches.
bool can_bind_to_address(const Port& port, const Vf& vf, const Gid& address);

}  // namespace madtun
