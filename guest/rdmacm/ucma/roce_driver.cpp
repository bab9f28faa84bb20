#include "guest/rdmacm/ucma/roce_driver.hpp"

#include <infiniband/verbs.h>

#include <algorithm>
#include <cerrno>
#include <utility>

namespace madtun::rdmacm {
namespace {

// GRH, UDP, BTH, XRCETH, AtomicETH and ICRC.
constexpr int kRoceHeaderBytes = 40 + 8 + 12 + 4 + 28 + 4;
constexpr uint32_t kFlowLabelMask = 0xfffff;
constexpr uint8_t kMulticastHopLimit = 64;
constexpr int kKernelEnotsupp = 524;  // The kernel's internal ENOTSUPP, which <cerrno> lacks.

// RoCE derives the UDP source port from the flow label, which distributes connections over paths.
uint32_t get_flow_label(const CmId& id) {
  const uint32_t requested = id.source.flow_info & kFlowLabelMask;
  return requested != 0 ? requested : (id.source.port * 31U + id.destination.port) & kFlowLabelMask;
}

}  // namespace

uint8_t RoceDriver::get_mtu(const GidEntry& source) {
  const int interface_mtu = get_address_attributes(vf_.get_port(), source).interface_mtu;
  if (interface_mtu == 0) return vf_.get_adapter_attributes().active_mtu;
  uint8_t mtu = IBV_MTU_4096;
  while (mtu != 0 && (128 << mtu) + kRoceHeaderBytes > interface_mtu) --mtu;
  return mtu;
}

int RoceDriver::resolve_address(CmId& id, const GidEntry& source, Duration timeout) {
  if (id.port_space == PortSpace::ipoib) {
    ids_.post_event(id, EventType::addr_error, -EINVAL);
    return 0;
  }
  const auto gid_index = find_physical_gid_index(vf_.get_port(), source);
  if (!gid_index) return EADDRNOTAVAIL;

  Resolution resolution{id.handle, source, get_address_attributes(vf_.get_port(), source).hop_limit,
                        vf_.get_time() + timeout};
  const uint32_t scope = id.has_device() ? id.source.get_scope() : id.destination.get_scope();
  const uint32_t interface = network_.find_interface(source.gid, scope);
  const bool is_loopback = id.destination.is_wildcard();
  if (interface != 0 && !is_loopback) {
    const auto route = network_.find_route({id.destination.gid, source.gid, interface});
    if (!route) return route.error();
    if (route->hop_limit != 0) resolution.hop_limit = route->hop_limit;
  }

  id.stage = CmId::Stage::addr_query;
  const NeighborQuery query{*gid_index, id.destination.gid};
  if (is_loopback || (!pending_.contains(query) && vf_.resolve_neighbor(query))) {
    complete_resolution(resolution, 0);
  } else {
    pending_[query].push_back(resolution);
  }
  return 0;
}

void RoceDriver::complete_resolution(const Resolution& resolution, int error) {
  CmId* const id = ids_.find(resolution.handle);
  if (id == nullptr || id->stage != CmId::Stage::addr_query) return;
  if (error != 0) {
    id->stage = CmId::Stage::bound;
    return ids_.post_event(*id, EventType::addr_error, -error);
  }
  id->set_address_resolved(device_, resolution.source.gid);
  id->path.local = resolution.source;
  id->path.remote = id->destination.gid;
  id->path.hop_limit = resolution.hop_limit;
  ids_.post_event(*id, EventType::addr_resolved);
}

void RoceDriver::on_neighbor_result(const NeighborQuery& query, int error) {
  auto entry = pending_.extract(query);
  if (!entry) return;
  std::vector<Resolution> unexpired;
  for (const Resolution& resolution : entry.mapped()) {
    if (error != ETIMEDOUT || vf_.get_time() >= resolution.deadline) {
      complete_resolution(resolution, error);
    } else if (ids_.find(resolution.handle) != nullptr) {
      unexpired.push_back(resolution);
    }
  }
  if (unexpired.empty()) return;
  pending_[query] = std::move(unexpired);
  if (vf_.resolve_neighbor(query)) on_neighbor_result(query, 0);
}

void RoceDriver::on_device_removed() {
  while (!pending_.empty()) on_neighbor_result(auto(pending_.begin()->first), ENODEV);
}

int RoceDriver::resolve_route(CmId& id, Duration /*timeout*/) {
  Path& path = id.path;
  if (!find_virtual_gid_index(vf_.get_port(), path.local)) return ENODEV;
  path.mtu = get_mtu(path.local);
  if (path.mtu == 0) return EINVAL;
  const AddressAttributes attributes = get_address_attributes(vf_.get_port(), path.local);
  path.traffic_class = id.tos.value_or(attributes.default_tos);
  path.service_level = attributes.get_service_level(path.traffic_class);
  path.flow_label = get_flow_label(id);
  // An ACK timeout of zero is infinite, and so gives no packet lifetime.
  if (id.ack_timeout.value_or(0) != 0) path.ack_timeout = *id.ack_timeout;
  id.stage = CmId::Stage::route_resolved;
  ids_.post_event(id, EventType::route_resolved);
  return 0;
}

// The response to a request without a path, such as a SIDR_REQ, uses the request's class.
Path RoceDriver::make_return_path(const GuestAddress& sender) {
  const Port& port = vf_.get_port();
  const size_t index = sender.gid_index.value();
  Path path{.local = index < port.gids.size() ? port.gids[index] : GidEntry(),
            .remote = sender.peer.gid,
            .traffic_class = sender.peer.traffic_class,
            .service_level = sender.peer.sl};
  if (index < port.address_attributes.size())
    path.hop_limit = port.address_attributes[index].hop_limit;
  return path;
}

std::expected<JoinRequest, int> RoceDriver::make_join_request(CmId& id, const SocketAddress& group,
                                                              bool is_send_only) {
  if (!group.gid || group.gid == kAnyIpv4) return std::unexpected(EINVAL);
  if (group.family != AF_INET) return std::unexpected(kKernelEnotsupp);
  if (!IN_MULTICAST(to_ipv4(group.gid)) || get_mtu(id.path.local) == 0)
    return std::unexpected(EINVAL);
  // The join state stays zero, because the service counts a group once.
  JoinRequest request{
      {.mgid = group.gid, .qkey = kUdpQkey, .pkey = kRocePkey, .sl_flow_hop = kMulticastHopLimit}};
  if (is_send_only) return request;
  // Only a process in the interface's namespace can add an IGMP membership.
  request.interface = network_.find_interface(id.path.local.gid, id.source.get_scope());
  if (request.interface == 0) return std::unexpected(ENODEV);
  return request;
}

void RoceDriver::join_group(uint32_t group_handle, const JoinRequest& request) {
  groups_.emplace(group_handle, request.record);
  vf_.join_group(request.record.mgid);
}

void RoceDriver::leave_group(uint32_t group_handle) {
  vf_.leave_group(groups_.extract(group_handle).mapped().mgid);
}

void RoceDriver::on_join_reply(const Gid& group, bool is_accepted) {
  const auto it =
      std::ranges::find(groups_, group, [](const auto& entry) { return entry.second.mgid; });
  if (it == groups_.end()) return;
  if (is_accepted) return multicast_.on_join_result(it->first, it->second);
  multicast_.on_join_result(it->first, std::unexpected(ENOMEM));
}

}  // namespace madtun::rdmacm
