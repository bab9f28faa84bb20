// Gives the VFs of an InfiniBand port IP addresses for RDMA-CM, with no IP interface.
//
// RDMA-CM uses IPoIB only to find the GID of an address. So the service does that part of IPoIB for
// its VFs: it responds to ARP and IPv6 neighbor solicitations for their addresses, and resolves
// their guests' peers. It carries no IP data.
//
// A VF is served while it is usable and the port has the P_Key of its addresses. It then needs, in
// this order, the groups of GroupMemberships, its partition's IpoibLink, and an AddressClaim for
// each address. Any change only marks the VF or the partition, and on_deadline() then derives what
// each needs from the current state. So there is no separate code for recovery from an SM restart,
// an adapter reset or a new P_Key table.
//
// Every port of a partition can send to its QP. A received message costs two lookups, creates no
// state, and causes at most one rate-limited packet.
#pragma once

#include "demux/ipoib/address_claim.hpp"
#include "demux/ipoib/group_memberships.hpp"
#include "demux/ipoib/neighbor_cache.hpp"

namespace madtun {

class AddressService : public Component {
 public:
  // `on_status_changed` is called when Vf::address_status has changed, and `on_announced` when
  // another port announces an address, as it does for a VF that has moved there.
  AddressService(const Context& context, SaClient& client,
                 std::move_only_function<void(Vf&)> on_status_changed,
                 std::move_only_function<void(Partition, Guid)> on_announced);

  // See NeighborCache::resolve_address().
  std::optional<AddressResolution> resolve_address(Vf& vf, AttachmentId attachment,
                                                   const Gid& address);
  void on_packet(const NeighborPacket& packet);
  void on_qp_changed(Partition partition, const IpoibQpResult& result);

  void on_vf_changed(const VfPolicy& old_policy, Vf& vf) override;
  void on_vf_removed(Vf& vf) override { stop_serving(vf.id); }
  void on_port_changed(PortChange change) override;

 private:
  static constexpr size_t kMaxVfsPerPass = 64;  // Bounds the time of one on_deadline().

  struct Subnet {
    Subnet(const Context& context, IpoibDelegate& delegate, Partition partition)
        : link(context, delegate, partition), neighbors(context, delegate, link) {}

    IpoibLink link;
    NeighborCache neighbors;
    std::set<VfId> vfs;
  };
  struct ServedVf {
    Partition partition;
    Gid gid;
    std::set<Gid> mgids{};
    uint32_t qpn = 0;  // Of the link when `claims` were made.
    std::map<Gid, AddressClaim> claims{};
  };

  void on_deadline() override;
  void mark_vfs(const std::set<VfId>& vfs);
  void mark_partition(Partition partition);
  void update_subnet(Partition partition);
  void update_vf(Vf& vf);
  void update_groups(const Vf& vf, ServedVf& served_vf);
  void update_claims(const Vf& vf, ServedVf& served_vf);
  void stop_serving(VfId vf);
  std::vector<AddressStatus::Duplicate> list_duplicates(const Vf& vf);
  AddressStatus make_status(const Vf& vf);
  AddressClaim* find_claim(const Vf* vf, Partition partition, const Gid& address);

  IpoibDelegate* const delegate_;  // If null, no VF is served.
  std::move_only_function<void(Vf&)> on_status_changed_;
  std::move_only_function<void(Partition, Guid)> on_announced_;
  GroupMemberships memberships_;
  std::map<Partition, Subnet> subnets_;
  std::map<VfId, ServedVf> served_vfs_;  // After subnets_, since the claims refer to the links.
  std::vector<std::pair<Partition, Gid>> ipoib_addresses_;  // The last value in the Port.
  std::set<Partition> marked_partitions_;
  std::set<VfId> marked_vfs_;
};

}  // namespace madtun
