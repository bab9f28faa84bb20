#include "guest/rdmacm/ucma/ucma.hpp"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "guest/rdmacm/ucma/attributes.hpp"

namespace madtun::rdmacm {
namespace {

// The service ID of an AF_IB address selects among the port spaces that the id's space allows.
std::optional<PortSpace> select_ib_port_space(PortSpace id_space, const SocketAddress& address) {
  const uint64_t mask = address.service_id_mask & ~uint64_t{UINT16_MAX};
  for (const PortSpace space : {PortSpace::ib, PortSpace::tcp, PortSpace::udp}) {
    const bool is_allowed = id_space == PortSpace::ib || id_space == space;
    if (is_allowed && ((address.service_id ^ make_service_id(space, 0)) & mask) == 0) return space;
  }
  return std::nullopt;
}

}  // namespace

Device& Ucma::add_device(VfHost& vf) {
  ports_.add_vf(vf);
  return *devices_.emplace_back(std::make_unique<Device>(vf, host_, ids_, ports_, multicast_));
}

size_t Ucma::count_entries() {
  size_t count = ids_.count_entries() + ports_.count_entries() + multicast_.count_entries();
  for (const auto& device : devices_) count += device->count_entries();
  return count;
}

// As for a socket, an IPv6 wildcard also matches IPv4 unless AFONLY or bindv6only is set. As in the
// kernel, an AF_IB id matches every request for its service ID.
std::expected<ServiceClaim, int> Ucma::make_claim(const CmId& id, const SocketAddress& address) {
  if (address.family == AF_IB) {
    const auto space = select_ib_port_space(id.port_space, address);
    if (!space) return std::unexpected(EPROTONOSUPPORT);
    return ServiceClaim{make_service_id(*space, address.port), {}, kAllFamilies};
  }
  if (is_link_local(address.gid) && address.scope_id == 0) return std::unexpected(EINVAL);
  ServiceClaim claim =
      ServiceClaim::for_address(make_service_id(id.port_space, address.port), address.gid);
  if (!address.is_wildcard()) return claim;
  claim.address = {};
  const bool is_af_only_by_default =
      address.family == AF_INET || host_.get_network_stack().get_settings().is_bind_ipv6_only;
  if (!id.is_af_only.value_or(is_af_only_by_default)) claim.families = kAllFamilies;
  return claim;
}

void Ucma::release_resources(CmId& id) {
  if (id.connection != nullptr)
    id.device->get_bridge().get_cm().destroy(*std::exchange(id.connection, nullptr));
  if (id.binding) ports_.release(*std::exchange(id.binding, std::nullopt));
  multicast_.end_memberships(id);
  // An id has no device until its address is resolved.
  for (const auto& device : devices_) device->get_infiniband_driver().cancel_resolution(id);
}

void Ucma::on_device_removed(Device& device) {
  for (CmId& id : ids_.get_all()) {
    if (id.device != &device || id.stage == CmId::Stage::device_removed) continue;
    release_resources(id);
    id.stage = CmId::Stage::device_removed;
    ids_.post_event(id, EventType::device_removal);
  }
  device.get_roce_driver().on_device_removed();
  device.get_infiniband_driver().on_device_removed();
}

void Ucma::on_port_changed(Device& device, bool is_new_tunnel) {
  if (device.get_port().physical) ports_.claim_wildcards(device.get_vf());
  device.get_infiniband_driver().on_port_changed(is_new_tunnel);
}

int Ucma::bind(CmId& id, const SocketAddress& address, bool is_ephemeral) {
  if (id.stage != CmId::Stage::idle) return EINVAL;
  const auto claim = make_claim(id, address);
  if (!claim) return claim.error();
  Binding binding{*claim};
  Path path;
  std::optional<Source> owner;
  if (!address.is_wildcard()) {
    owner = find_owner(devices_, address);
    if (!owner) {
      const auto is_removed = [](const auto& device) { return device->get_port().is_removed; };
      if (address.family == AF_IB || std::ranges::any_of(devices_, is_removed)) return ENODEV;
      ports_.report_foreign_address(*claim);
      return get_foreign_address_error(devices_, host_.get_network_stack(), address);
    }
    const Port& port = owner->device->get_port();
    if (port.is_removed) return ENODEV;
    if (port.is_roce() && id.port_space == PortSpace::ipoib) return EINVAL;
    binding.vf = &owner->device->get_vf();
    path.local = port.is_roce() ? owner->address : get_infiniband_gid(port);
    if (!port.is_roce())
      path.pkey = address.family == AF_IB ? address.pkey : port.ip_interface.pkey;
  }
  const BindMode mode = id.reuses_address ? BindMode::reusable : BindMode::exclusive;
  if (const int error = ports_.bind(binding, is_ephemeral ? BindMode::ephemeral : mode))
    return error;
  id.stage = CmId::Stage::bound;
  id.binding = binding;
  id.source = address;
  id.source.port = get_service_port(binding.claim.service_id);
  if (address.family == AF_IB) {
    id.source.service_id = binding.claim.service_id;
    id.source.service_id_mask = UINT64_MAX;
  }
  id.destination = SocketAddress::make_wildcard(address.family);
  id.device = owner ? owner->device : nullptr;
  id.path = path;
  return 0;
}

// REUSEADDR and AFONLY affect the binding, and may be set after bind().
int Ucma::rebind(CmId& id) {
  if (id.stage != CmId::Stage::bound) return 0;
  ports_.release(*id.binding);
  id.binding.reset();
  id.stage = CmId::Stage::idle;
  const int error = bind(id, SocketAddress(id.source));
  if (error == 0) return 0;
  multicast_.end_memberships(id);
  id.path.local = {};
  id.device = nullptr;
  return error;
}

int Ucma::set_reuses_address(CmId& id, bool is_enabled) {
  if (is_enabled ? id.stage == CmId::Stage::listening : id.stage != CmId::Stage::idle)
    return EINVAL;
  if (id.reuses_address == is_enabled) return 0;
  id.reuses_address = is_enabled;
  return rebind(id);
}

int Ucma::set_af_only(CmId& id, bool is_af_only) {
  if (id.stage > CmId::Stage::bound) return EINVAL;
  id.is_af_only = is_af_only;
  return rebind(id);
}

int Ucma::listen(CmId& id, uint32_t backlog) {
  if (id.stage != CmId::Stage::bound) {
    if (const int error = bind(id, SocketAddress::make_wildcard(AF_INET))) return error;
  }
  if (const int error = ports_.listen(*id.binding, id.handle)) return error;
  id.stage = CmId::Stage::listening;
  id.backlog = backlog == 0 || backlog > kMaxBacklog ? kMaxBacklog : backlog;
  return 0;
}

int Ucma::resolve_address(CmId& id, const std::optional<SocketAddress>& source,
                          const SocketAddress& destination, Duration timeout) {
  if (id.stage != CmId::Stage::bound) {
    const auto address = source.value_or(SocketAddress::make_wildcard(destination.family));
    if (const int error = bind(id, address, address.port == 0)) return error;
  }
  if (id.source.family != destination.family) return EINVAL;
  if (id.has_device() && is_ipv4(id.source.gid) != is_ipv4(destination.gid)) return EINVAL;
  id.destination = destination;
  if (id.has_device()) {
    GidEntry address = id.path.local;
    address.gid = id.source.gid;
    return id.device->get_driver().resolve_address(id, address, timeout);
  }
  const auto selected = select_source(devices_, host_.get_network_stack(), destination);
  if (selected)
    return selected->device->get_driver().resolve_address(id, selected->address, timeout);
  // For IP, the kernel returns a routing error from the call, and a missing device as an event.
  if (selected.error() != ENODEV || destination.family == AF_IB) return selected.error();
  ids_.post_event(id, EventType::addr_error, -ENODEV);
  return 0;
}

int Ucma::resolve_route(CmId& id, Duration timeout) {
  if (id.stage != CmId::Stage::addr_resolved) return EINVAL;
  return id.device->get_driver().resolve_route(id, timeout);
}

int Ucma::set_path(CmId& id, const PathRecord& record) {
  if (id.stage != CmId::Stage::addr_resolved) return EINVAL;
  apply_path_record(id.device->get_vf(), record, id.path);
  id.stage = CmId::Stage::route_resolved;
  ids_.post_event(id, EventType::route_resolved);
  return 0;
}

std::expected<uint32_t, int> Ucma::join_multicast(CmId& id, const SocketAddress& group,
                                                  uint64_t uid, bool is_send_only) {
  const bool may_join = id.stage == CmId::Stage::bound || id.stage == CmId::Stage::addr_resolved;
  if (!may_join || !id.has_device() || !id.is_datagram) return std::unexpected(EINVAL);
  return multicast_.join(id, group, uid, is_send_only);
}

}  // namespace madtun::rdmacm
