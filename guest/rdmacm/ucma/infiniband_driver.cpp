#include "guest/rdmacm/ucma/infiniband_driver.hpp"

#include <cerrno>
#include <utility>

#include "guest/rdmacm/ucma/attributes.hpp"

namespace madtun::rdmacm {
namespace {

// The kernel resolves a known neighbour with any timeout, but here that takes a round trip.
constexpr Duration kMinAddressTimeout = 1s;
constexpr Duration kPrefetchTimeout = 2s;

// Maps an IP multicast address as in RFC 4391. The scope and P_Key are those of `broadcast_mgid`.
// RDMA_PS_UDP has a signature of its own, so that its groups are not IPoIB's.
Gid map_ip_group(const Gid& address, const Gid& broadcast_mgid, bool is_udp) {
  const uint64_t signature = (is_ipv4(address) ? 0x4000 : 0x6000) | (is_udp ? 0x01 : 0x1b);
  const uint64_t prefix = 0xff10'0000'0000'0000 | signature << 32 |
                          (broadcast_mgid.prefix.value() & 0x000f'0000'ffff'0000);
  if (is_ipv4(address)) return Gid::make(prefix, Guid(to_ipv4(address) & 0x0fff'ffff));
  return Gid::make(prefix | (address.prefix.value() & 0xffff), address.guid);
}

// Returns zero for a wildcard, which asks the SA to assign an MGID.
Gid get_mgid(const SocketAddress& group, const Gid& broadcast_mgid, PortSpace port_space) {
  if (group.is_wildcard()) return {};
  const bool is_assigned_by_sa = (group.gid.prefix.value() >> 32 & 0xfff0'ffff) == 0xff10'a01b;
  if (group.family == AF_IB || is_assigned_by_sa) return group.gid;
  return map_ip_group(group.gid, broadcast_mgid, port_space == PortSpace::udp);
}

bool is_ip_multicast(const Gid& address) {
  return is_ipv4(address) ? IN_MULTICAST(to_ipv4(address)) : address.is_multicast();
}

}  // namespace

Mad InfinibandDriver::PathQuery::make_request() const {
  constexpr uint64_t kServiceId = get_component_bit(0) | get_component_bit(1),
                     kTrafficClass = get_component_bit(10), kReversible = get_component_bit(11),
                     kQosClass = get_component_bit(14);
  PathRecord record{.service_id = service_id,
                    .dgid = destination,
                    .sgid = source,
                    .reversible_numpath = kOneReversiblePath,
                    .pkey = Pkey(pkey)};
  if (has_qos_class) {
    record.qosclass_sl = static_cast<uint16_t>(service_class << 4);
  } else {
    record.tclass = service_class;
  }
  return make_sa_request(UMAD_METHOD_GET,
                         kServiceId | PathRecord::kDgid | PathRecord::kSgid | kReversible |
                             PathRecord::kPathCount | PathRecord::kPkey |
                             (has_qos_class ? kQosClass : kTrafficClass),
                         record);
}

// An IP address stays valid when the VF's GID changes. The GID is briefly zero after a restart.
void InfinibandDriver::update_local_gid(CmId& id) {
  const Port& port = vf_.get_port();
  if (id.source.family == AF_IB) return;
  if (const GidEntry entry = get_infiniband_gid(port); entry.gid) id.path.local = entry;
  // An IPoIB interface names its partition by the full member's P_Key.
  if (port.ip_interface.pkey) id.path.pkey = Pkey::full(port.ip_interface.pkey.partition());
}

int InfinibandDriver::resolve_address(CmId& id, const GidEntry& source, Duration timeout) {
  const Port& port = vf_.get_port();
  const Gid& address = id.destination.gid;
  if (id.destination.is_wildcard()) {
    complete_address(id, source.gid, get_infiniband_gid(port).gid);
  } else if (id.destination.family == AF_IB) {
    complete_address(id, source.gid, address);
  } else if (is_ip_multicast(address)) {
    const Gid& broadcast_mgid = port.ip_interface.broadcast_group.mgid;
    complete_address(id, source.gid, map_ip_group(address, broadcast_mgid, false));
  } else {
    id.stage = CmId::Stage::addr_query;
    const auto on_result = [this, &id, source](const std::expected<Gid, int>& gid) {
      if (gid) return complete_address(id, source.gid, *gid);
      id.stage = CmId::Stage::bound;
      ids_.post_event(id, EventType::addr_error, -gid.error());
    };
    if (addresses_.wait(id.handle, address, vf_.get_time(), std::max(timeout, kMinAddressTimeout),
                        on_result)) {
      vf_.resolve_address(address);
    }
  }
  return 0;
}

void InfinibandDriver::complete_address(CmId& id, const Gid& source, const Gid& remote_gid) {
  if (id.source.family == AF_IB && !id.has_device()) {
    // As in the kernel, loopback uses the first P_Key, and any other destination has its own.
    const std::vector<Pkey>& pkeys = vf_.get_port().pkeys;
    const bool is_loopback = id.destination.is_wildcard() && !pkeys.empty();
    id.source.pkey = id.path.pkey = is_loopback ? pkeys.front() : id.destination.pkey;
    id.path.local = {source};
  }
  update_local_gid(id);
  id.path.remote = remote_gid;
  id.set_address_resolved(device_, source);
  ids_.post_event(id, EventType::addr_resolved);
  // rdma_resolve_route() follows, unless the program only probes the address or joins a group.
  if (id.destination.port != 0 && id.path.local.gid && !remote_gid.is_multicast())
    wait_for_path(id, kPrefetchTimeout);
}

void InfinibandDriver::on_address_resolution(const AddressResolution& resolution) {
  if (resolution.result == ResolveResult::resolved)
    return addresses_.complete(resolution.address, resolution.gid, vf_.get_time());
  if (!addresses_.is_pending(resolution.address)) return;
  failed_addresses_.insert(resolution.address);
  address_retry_timer_.set_if_earlier(vf_.get_time() + kAddressRetryDelay);
}

void InfinibandDriver::repeat_address_requests() {
  for (const Gid& address : std::exchange(failed_addresses_, {})) {
    if (addresses_.is_pending(address)) vf_.resolve_address(address);
  }
}

int InfinibandDriver::resolve_route(CmId& id, Duration timeout) {
  update_local_gid(id);
  if (!id.path.local.gid) return ENODEV;
  id.stage = CmId::Stage::route_query;
  wait_for_path(id, timeout);
  return 0;
}

void InfinibandDriver::wait_for_path(const CmId& id, Duration timeout) {
  const bool is_ipv4_id = id.source.family == AF_INET;
  const PathQuery query{.source = id.path.local.gid,
                        .destination = id.path.remote,
                        .service_id = id.get_service_id(id.destination),
                        .pkey = id.path.pkey.value(),
                        .has_qos_class = is_ipv4_id,
                        .service_class = is_ipv4_id
                                             ? id.tos.value_or(0)
                                             : static_cast<uint8_t>(id.source.flow_info >> 20)};
  const auto on_result = [this, handle = id.handle](const auto& record) {
    complete_route(ids_.at(handle), record);
  };
  if (!paths_.wait(id.handle, query, vf_.get_time(), timeout, on_result)) return;
  path_request_ids_[query] = requests_.send(
      query.make_request(), timeout, kNever, [this, query](const SaRequests::Result& response) {
        path_request_ids_.erase(query);
        const auto get_record = [](const Mad& mad) { return mad.view<SaMad<PathRecord>>().record; };
        paths_.complete(query, response.transform(get_record), vf_.get_time());
      });
}

void InfinibandDriver::complete_route(CmId& id, const std::expected<PathRecord, int>& record) {
  if (id.stage != CmId::Stage::route_query) return;  // The result of a prefetch is only cached.
  if (!record) {
    id.stage = CmId::Stage::addr_resolved;
    return ids_.post_event(id, EventType::route_error, -record.error());
  }
  apply_path_record(vf_, *record, id.path);
  id.stage = CmId::Stage::route_resolved;
  ids_.post_event(id, EventType::route_resolved);
}

Path InfinibandDriver::make_return_path(const GuestAddress& sender) {
  const Port& port = vf_.get_port();
  const Peer& peer = sender.peer;
  const size_t pkey_index = sender.pkey_index.value();
  Path path{.local = get_infiniband_gid(port),
            .hop_limit = 0,
            .service_level = peer.sl,
            .pkey = pkey_index < port.pkeys.size() ? port.pkeys[pkey_index] : Pkey(),
            .local_lid = Lid(port.lid.value() | peer.path_bits),
            .remote_lid = peer.lid};
  if (peer.has_grh == 0) return path;
  path.remote = peer.gid;
  path.flow_label = peer.flow_label;
  path.traffic_class = peer.traffic_class;
  path.hop_limit = UINT8_MAX;
  return path;
}

std::expected<JoinRequest, int> InfinibandDriver::make_join_request(CmId& id,
                                                                    const SocketAddress& group,
                                                                    bool is_send_only) {
  update_local_gid(id);
  const IpInterface& interface = vf_.get_port().ip_interface;
  const BroadcastGroup broadcast = interface.pkey.partition() == id.path.pkey.partition()
                                       ? interface.broadcast_group
                                       : BroadcastGroup();
  // An AF_IB id may be in a partition without IP addresses, and needs no mapping for an MGID.
  const bool needs_broadcast_group = id.source.family != AF_IB || group.family != AF_IB;
  if ((needs_broadcast_group && !broadcast.mgid) || !id.path.local.gid)
    return std::unexpected(EADDRNOTAVAIL);
  if (id.qkey == 0) id.qkey = get_default_qkey(vf_.get_port(), id);

  const uint8_t scope = broadcast.mgid.prefix.value() >> 48 & 0xf;
  const uint8_t join_state = is_send_only ? UMAD_SA_MCM_JOIN_STATE_SEND_ONLY_FULL_MEMBER
                                          : UMAD_SA_MCM_JOIN_STATE_FULL_MEMBER;
  JoinRequest request{.record = {.mgid = get_mgid(group, broadcast.mgid, id.port_space),
                                 .portgid = id.path.local.gid,
                                 .qkey = id.qkey,
                                 .mtu = broadcast.mtu,
                                 .tclass = broadcast.tclass,
                                 .pkey = id.path.pkey,
                                 .rate = broadcast.rate,
                                 .pkt_life = broadcast.pkt_life,
                                 .sl_flow_hop = broadcast.sl_flow_hop,
                                 .scope_state = static_cast<uint8_t>(scope << 4 | join_state)},
                      .comp_mask = McMemberRecord::kToJoin | McMemberRecord::kPkey |
                                   UMAD_SA_MCM_COMP_MASK_QKEY | UMAD_SA_MCM_COMP_MASK_SL |
                                   UMAD_SA_MCM_COMP_MASK_FLOW_LABEL | UMAD_SA_MCM_COMP_MASK_TCLASS};
  if (id.port_space == PortSpace::ipoib) {
    request.comp_mask |= McMemberRecord::kToCreate | UMAD_SA_MCM_COMP_MASK_HOP_LIMIT;
    request.record.require_exact_mtu_and_rate();
  }
  return request;
}

void InfinibandDriver::on_port_changed(bool is_new_tunnel) {
  addresses_.clear_cache();
  paths_.clear_cache();
  if (is_new_tunnel) {
    failed_addresses_.clear();
    for (const Gid& address : addresses_.get_pending_keys()) vf_.resolve_address(address);
  }
  requests_.retransmit_all();
  memberships_.on_port_changed(is_new_tunnel);
}

void InfinibandDriver::on_device_removed() {
  addresses_.fail_all(ENODEV);
  paths_.fail_all(ENODEV);
}

void InfinibandDriver::cancel_resolution(const CmId& id) {
  addresses_.cancel(id.handle);
  paths_.cancel(id.handle);
}

size_t InfinibandDriver::count_entries() const {
  return addresses_.count_entries() + failed_addresses_.size() + paths_.count_entries() +
         path_request_ids_.size() + requests_.count_entries() + memberships_.count_entries();
}

}  // namespace madtun::rdmacm
