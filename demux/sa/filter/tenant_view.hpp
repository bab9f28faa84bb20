// The part of the fabric that is visible to a tenant: what the SA would return to a physical port
// with its P_Keys. A pending result counts as not visible, so that the caller continues with its
// other records. DeferredQuery::is_pending() is then true, and the caller discards its output.
#pragma once

#include "demux/sa/filter/membership.hpp"

namespace madtun {

class TenantView {
 public:
  // For up to this many records, a probe for each is cheaper than the tables.
  static constexpr size_t kMaxProbedRecords = 4;

  // See Membership for `owner`.
  TenantView(const Context& context, DeferredQuery& deferred, VfId owner)
      : context_(context), vf_(deferred.get_vf()), membership_(context, deferred, owner) {}

  const Vf& get_vf() const { return vf_; }
  const Port& get_port() const { return context_.port; }
  Membership& get_membership() { return membership_; }

  bool is_visible(PortId port);
  // A switch's external port is in the partitions of its link peer.
  bool is_port_visible(Lid lid, uint8_t port_number, bool is_down);
  // For one end of a path in a partition of the VF. A remote alias may belong to any tenant, so it
  // is visible only if the query contains its GID (`is_named`).
  bool is_end_visible(PortId end, bool is_named, Pkey vf_key, bool is_reached_locally);
  // For a GUID of the local port.
  bool is_local_visible(Guid guid, Pkey vf_key, bool is_named) const;
  // Whether `vf_key` reaches every member that the local port's P_Key reaches.
  bool is_port_equivalent(Pkey vf_key) const {
    return vf_key.is_full() || !context_.tables.get_pkey(vf_key.partition()).is_full();
  }

 private:
  const Context& context_;
  const Vf& vf_;
  Membership membership_;
};

}  // namespace madtun
