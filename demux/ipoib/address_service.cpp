#include "demux/ipoib/address_service.hpp"

namespace madtun {
namespace {

// Returns zero if the VF cannot be served now.
Partition get_served_partition(const Vf& vf) {
  return vf.is_usable ? vf.view.ip_interface.pkey.partition() : Partition();
}

std::set<Gid> list_required_mgids(const VfPolicy& policy) {
  const Partition partition = policy.get_address_partition();
  std::set<Gid> mgids{make_broadcast_mgid(partition)};
  for (const Gid& address : policy.addresses) {
    if (!is_ipv4(address)) mgids.insert(make_solicited_node_mgid(partition, address));
  }
  return mgids;
}

bool is_ipoib_address(const Port& port, const Vf& vf, const Gid& address) {
  return std::ranges::contains(port.ipoib_addresses,
                               std::pair(vf.policy.get_address_partition(), address));
}

}  // namespace

AddressService::AddressService(const Context& context, SaClient& client,
                               std::move_only_function<void(Vf&)> on_status_changed,
                               std::move_only_function<void(Partition, Guid)> on_announced)
    : Component(context),
      delegate_(context.delegate.get_ipoib_delegate()),
      on_status_changed_(std::move(on_status_changed)),
      on_announced_(std::move(on_announced)),
      memberships_(context, client, [this](const Gid& mgid, const GroupMemberships::Group& group) {
        mark_partition(get_mgid_partition(mgid));
        mark_vfs(group.users);
      }) {}

void AddressService::mark_vfs(const std::set<VfId>& vfs) {
  marked_vfs_.insert_range(vfs);
  schedule_wakeup(context_.now);
}

void AddressService::mark_partition(Partition partition) {
  marked_partitions_.insert(partition);
  schedule_wakeup(context_.now);
}

void AddressService::on_vf_changed(const VfPolicy& old_policy, Vf& vf) {
  const bool is_served = served_vfs_.contains(vf.id);
  if (delegate_ == nullptr || (vf.policy.addresses.empty() && old_policy.addresses.empty())) return;
  // The VF must not be reported as active before on_deadline() has checked its addresses.
  if (!is_served || vf.policy.addresses != old_policy.addresses ||
      vf.policy.get_address_partition() != old_policy.get_address_partition()) {
    vf.address_status.is_pending = !vf.policy.addresses.empty();
  }
  if (vf.policy.get_address_partition() != old_policy.get_address_partition())
    vf.address_status.duplicates.clear();
  mark_vfs({vf.id});
}

void AddressService::on_port_changed(PortChange change) {
  memberships_.on_port_changed(change);
  if (change != PortChange::attributes) return;
  for (const auto& [partition, subnet] : subnets_) mark_partition(partition);
  if (delegate_ == nullptr || ipoib_addresses_ == context_.port.ipoib_addresses) return;
  ipoib_addresses_ = context_.port.ipoib_addresses;
  for (const Vf* const vf : context_.vfs.get_all()) {
    if (!vf->policy.addresses.empty()) mark_vfs({vf->id});
  }
}

void AddressService::on_qp_changed(Partition partition, const IpoibQpResult& result) {
  const auto subnet = subnets_.find(partition);
  if (subnet != subnets_.end() && subnet->second.link.set_qp_result(result))
    mark_vfs(subnet->second.vfs);
}

void AddressService::on_deadline() {
  for (const Partition partition : std::exchange(marked_partitions_, {})) update_subnet(partition);
  for (size_t count = 0; count < kMaxVfsPerPass && !marked_vfs_.empty(); ++count) {
    if (Vf* const vf = context_.vfs.find(marked_vfs_.extract(marked_vfs_.begin()).value()))
      update_vf(*vf);
  }
  if (!marked_vfs_.empty()) schedule_wakeup(context_.now);
}

void AddressService::update_subnet(Partition partition) {
  const auto it = subnets_.find(partition);
  if (it == subnets_.end()) return;
  Subnet& subnet = it->second;
  if (subnet.vfs.empty()) {
    subnet.link.close();
    subnets_.erase(it);
    return;
  }
  subnet.link.configure(memberships_.find_record(make_broadcast_mgid(partition)),
                        memberships_.list_joined_groups(partition));
}

void AddressService::update_vf(Vf& vf) {
  const Partition partition = get_served_partition(vf);
  const auto it = served_vfs_.find(vf.id);
  if (it != served_vfs_.end() &&
      (it->second.partition != partition || it->second.gid != vf.get_gid())) {
    stop_serving(vf.id);
  }
  if (partition) {
    subnets_.try_emplace(partition, context_, *delegate_, partition)
        .first->second.vfs.insert(vf.id);
    ServedVf& served_vf = served_vfs_.try_emplace(vf.id, partition, vf.get_gid()).first->second;
    update_groups(vf, served_vf);
    update_claims(vf, served_vf);
  }
  const AddressStatus status = make_status(vf);
  if (std::exchange(vf.address_status, status) != status) on_status_changed_(vf);
}

void AddressService::update_groups(const Vf& vf, ServedVf& served_vf) {
  const std::set<Gid> old_mgids = std::exchange(served_vf.mgids, list_required_mgids(vf.policy));
  if (old_mgids == served_vf.mgids) return;
  for (const Gid& mgid : served_vf.mgids) memberships_.add_user(mgid, vf.id);
  for (const Gid& mgid : old_mgids) {
    if (!served_vf.mgids.contains(mgid)) memberships_.remove_user(mgid, vf.id);
  }
  mark_partition(served_vf.partition);
}

// With a new QP every claim starts again, since peers must learn the new number, and another port
// may have taken the address meanwhile.
void AddressService::update_claims(const Vf& vf, ServedVf& served_vf) {
  IpoibLink& link = subnets_.at(served_vf.partition).link;
  const bool is_new_qp = std::exchange(served_vf.qpn, link.get_qpn()) != link.get_qpn();
  std::erase_if(served_vf.claims, [&](const auto& entry) {
    return is_new_qp || !std::ranges::contains(vf.policy.addresses, entry.first) ||
           is_ipoib_address(context_.port, vf, entry.first);
  });
  if (!link.is_ready()) return;
  for (const Gid& address : vf.policy.addresses) {
    if (is_ipoib_address(context_.port, vf, address)) continue;
    served_vf.claims.try_emplace(address, context_, link, address, served_vf.gid,
                                 [this, id = vf.id] { mark_vfs({id}); });
  }
}

void AddressService::stop_serving(VfId vf) {
  const auto node = served_vfs_.extract(vf);
  if (node.empty()) return;
  const ServedVf& served_vf = node.mapped();
  for (const Gid& mgid : served_vf.mgids) memberships_.remove_user(mgid, vf);
  Subnet& subnet = subnets_.at(served_vf.partition);
  subnet.neighbors.remove_vf(vf);
  subnet.vfs.erase(vf);
  mark_partition(served_vf.partition);
}

// An address that was withheld stays so until a probe finds it free, even while the VF has no
// claim. Its owner may be an IPoIB interface of this port in another network namespace.
std::vector<AddressStatus::Duplicate> AddressService::list_duplicates(const Vf& vf) {
  const std::vector<AddressStatus::Duplicate>& previous = vf.address_status.duplicates;
  const Port& port = context_.port;
  std::vector<AddressStatus::Duplicate> duplicates;
  for (const Gid& address : vf.policy.addresses) {
    const AddressClaim* const claim = find_claim(&vf, vf.policy.get_address_partition(), address);
    if (is_ipoib_address(port, vf, address)) {
      duplicates.push_back({address, port.make_gid(port.guid), false});
    } else if (claim != nullptr && claim->get_conflicting_gid()) {
      duplicates.push_back({address, claim->get_conflicting_gid(), claim->is_held()});
    } else if (claim == nullptr || !claim->is_held()) {
      const auto it = std::ranges::find(previous, address, &AddressStatus::Duplicate::address);
      if (it != previous.end() && !it->is_retained) duplicates.push_back(*it);
    }
  }
  return duplicates;
}

AddressStatus AddressService::make_status(const Vf& vf) {
  const auto it = served_vfs_.find(vf.id);
  if (it == served_vfs_.end())
    return {.is_pending = !vf.policy.addresses.empty(), .duplicates = list_duplicates(vf)};
  const ServedVf& served_vf = it->second;
  const IpoibLink& link = subnets_.at(served_vf.partition).link;
  AddressStatus status{.broadcast_group = link.get_broadcast_group(),
                       .is_pending = !link.is_ready(),
                       .qp_error = link.get_qp_error(),
                       .duplicates = list_duplicates(vf)};
  for (const Gid& mgid : served_vf.mgids) {
    status.is_pending |= memberships_.find_record(mgid) == nullptr;
    if (!status.refused_mgid && memberships_.has_failed(mgid)) status.refused_mgid = mgid;
  }
  for (const auto& [address, claim] : served_vf.claims)
    status.is_pending |= !claim.get_conflicting_gid() && !claim.is_held();
  return status;
}

AddressClaim* AddressService::find_claim(const Vf* vf, Partition partition, const Gid& address) {
  const auto served_vf = vf != nullptr ? served_vfs_.find(vf->id) : served_vfs_.end();
  if (served_vf == served_vfs_.end() || served_vf->second.partition != partition) return nullptr;
  const auto claim = served_vf->second.claims.find(address);
  return claim != served_vf->second.claims.end() ? &claim->second : nullptr;
}

std::optional<AddressResolution> AddressService::resolve_address(Vf& vf, AttachmentId attachment,
                                                                 const Gid& address) {
  const auto fail = [&](Reason reason) {
    record_resolution_failure(context_, vf, attachment, address, reason);
    return AddressResolution{address, {}, ResolveResult::unavailable};
  };
  if (vf.policy.addresses.empty()) return fail(Reason::foreign_address);
  if (!address || address == kAnyIpv4 || address.is_multicast())
    return fail(Reason::bad_destination);
  const auto served_vf = served_vfs_.find(vf.id);
  if (served_vf == served_vfs_.end()) return fail(Reason::vf_not_active);

  // A limited member cannot reach another, so that address is treated like one that nobody has.
  const Partition partition = served_vf->second.partition;
  const Vf* const owner = context_.vfs.find_by_address(partition, address);
  if (owner != nullptr && get_served_partition(*owner) == partition &&
      std::ranges::contains(owner->view.ip_interface.addresses, address) &&
      (owner == &vf ||
       owner->view.ip_interface.pkey.can_communicate_with(vf.view.ip_interface.pkey))) {
    return {{address, owner->get_gid(), ResolveResult::resolved}};
  }
  Subnet& subnet = subnets_.at(partition);
  if (!subnet.link.is_ready()) return fail(Reason::vf_not_active);
  return subnet.neighbors.resolve_address(vf, attachment, address);
}

void AddressService::on_packet(const NeighborPacket& packet) {
  const auto& [partition, peer, message] = packet;
  const auto it = subnets_.find(partition);
  if (it == subnets_.end() || it->second.link.is_own_packet(packet)) return;
  Subnet& subnet = it->second;

  const Gid& gid = message.link_address.gid;
  if (message.has_address() && gid && !gid.is_multicast()) {
    subnet.neighbors.update_entries(message.address, gid);
    if (message.type == NeighborMessage::Type::announcement) on_announced_(partition, gid.guid);
    const Vf* const owner = context_.vfs.find_by_address(partition, message.address);
    AddressClaim* const claim = find_claim(owner, partition, message.address);
    // A message with the VF's own alias is from the host that it has just left. The port's GID,
    // however, is also that of the host's IPoIB.
    if (claim != nullptr && (gid != owner->get_gid() || owner->shares_guid()))
      claim->on_conflict(message.link_address);
  }
  if (message.type != NeighborMessage::Type::solicitation) return;
  const Vf* const owner = context_.vfs.find_by_address(partition, message.target);
  const AddressClaim* const claim = find_claim(owner, partition, message.target);
  if (claim != nullptr && claim->is_held() && owner->is_usable)
    subnet.link.send_response(packet, owner->get_gid());
}

}  // namespace madtun
