#include "demux/cm/request_addresses.hpp"

#include <algorithm>

namespace madtun {
namespace {

bool can_use_address(const Vf& vf, Partition partition, const Gid& address) {
  return partition == vf.policy.get_address_partition() &&
         std::ranges::contains(vf.view.ip_interface.addresses, address);
}

Reason check_roce_addresses(const RdmaCmHeader* header, const Gid& sgid, const Gid& dgid) {
  const bool is_valid =
      header == nullptr || (header->get_source() == sgid && header->get_destination() == dgid);
  return is_valid ? Reason::none : Reason::foreign_address;
}

}  // namespace

Vf* find_address_owner(const Context& context, Partition partition, const Gid& address) {
  Vf* const vf = context.vfs.find_by_address(partition, address);
  return vf != nullptr && can_use_address(*vf, partition, address) ? vf : nullptr;
}

Reason check_outbound_addresses(const Port& port, const Outbound& out) {
  const RdmaCmHeader* const header = find_rdma_cm_header(out.mad);
  if (port.is_roce()) return check_roce_addresses(header, out.route.local.gid, out.route.peer.gid);
  if (header == nullptr) return out.vf.shares_guid() ? Reason::needs_alias : Reason::none;
  return can_use_address(out.vf, get_requested_pkey(out.mad).partition(), header->get_source())
             ? Reason::none
             : Reason::foreign_address;
}

Reason check_inbound_addresses(const Port& port, const Vf& vf, const Inbound& in) {
  const RdmaCmHeader* const header = find_rdma_cm_header(in.mad);
  if (port.is_roce()) return check_roce_addresses(header, in.route.peer.gid, in.route.local.gid);
  if (header == nullptr) return Reason::none;
  if (!can_use_address(vf, get_requested_pkey(in.mad).partition(), header->get_destination()))
    return Reason::foreign_address;
  // The guest takes its QP's source GID from the REQ. A SIDR_REQ has a GID only in its GRH.
  const Gid& dgid =
      is_sidr(in.mad.header()) ? in.route.local.gid : in.mad.view<CmReq>().primary.remote_gid;
  const bool has_dgid = !is_sidr(in.mad.header()) || in.route.peer.has_grh != 0;
  return !has_dgid || dgid == vf.get_gid() ? Reason::none : Reason::foreign_gid;
}

bool can_bind_to_address(const Port& port, const Vf& vf, const Gid& address) {
  if (port.is_roce()) return std::ranges::contains(vf.policy.gids, address);
  return std::ranges::contains(vf.policy.addresses, address) ||
         (!vf.shares_guid() && vf.view.guid && address == port.make_gid(vf.view.guid));
}

}  // namespace madtun
