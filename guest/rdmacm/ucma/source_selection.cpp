#include "guest/rdmacm/ucma/source_selection.hpp"

#include <algorithm>
#include <bit>
#include <cerrno>
#include <functional>
#include <vector>

#include "mad/rdma_cm.hpp"

namespace madtun::rdmacm {
namespace {

struct SourceCandidate : Source {
  int common_prefix_length;
  uint32_t interface = 0;  // Zero if the address is in another namespace.
};

int get_common_prefix_length(const Gid& first, const Gid& second) {
  const int high_bits = std::countl_zero(first.prefix.value() ^ second.prefix.value());
  return high_bits < 64 ? high_bits
                        : 64 + std::countl_zero(first.guid.value() ^ second.guid.value());
}

// Returns the VFs' addresses of the destination's family, with the longest common prefix first,
// and among equals those of active VFs first. A link-local address is last for any other
// destination.
std::vector<SourceCandidate> list_candidates(const Devices& devices, const Gid& destination) {
  const auto get_rank = [](const SourceCandidate& candidate) {
    return std::pair(candidate.common_prefix_length, candidate.device->get_port().is_active());
  };
  std::vector<SourceCandidate> candidates;
  for (const auto& device : devices) {
    if (!device->get_port().physical) continue;
    for (const GidEntry& entry : list_ip_addresses(device->get_port())) {
      if (!entry.gid || is_ipv4(entry.gid) != is_ipv4(destination)) continue;
      const bool is_out_of_scope = is_link_local(entry.gid) && !is_link_local(destination);
      const SourceCandidate candidate{
          {device.get(), entry},
          is_out_of_scope ? -1 : get_common_prefix_length(entry.gid, destination)};
      candidates.insert(
          std::ranges::upper_bound(candidates, get_rank(candidate), std::greater(), get_rank),
          candidate);
    }
  }
  return candidates;
}

bool is_on_subnet(const SourceCandidate& candidate) {
  const uint8_t prefix_length =
      get_address_attributes(candidate.device->get_port(), candidate.address).prefix_length;
  return prefix_length != 0 && candidate.common_prefix_length >= prefix_length;
}

// `best_entry` is the table entry that a lookup without a source matches.
bool has_equivalent_route(NetworkStack& network, const SourceCandidate& candidate,
                          const Gid& destination, const Route& best_entry) {
  RouteQuery query{destination, candidate.address.gid, candidate.interface};
  // With an IPv6 source, the query's interface is only a preference.
  const auto route = network.find_route(query);
  if (!route || route->interface != candidate.interface) return false;
  query.is_fib_match = true;
  const auto entry = network.find_route(query);
  if (!entry || entry->prefix_length == 0) return false;
  // A local route is always the most specific one, so the destination must be on the link instead.
  return best_entry.is_local ? !route->has_gateway
                             : entry->prefix_length >= best_entry.prefix_length;
}

std::expected<SourceCandidate, int> select_by_route(NetworkStack& network,
                                                    const std::vector<SourceCandidate>& candidates,
                                                    const SocketAddress& destination) {
  RouteQuery query{.destination = destination.gid, .interface = destination.get_scope()};
  const auto route = network.find_route(query);
  if (!route) return std::unexpected(route.error());
  const uint32_t interface =
      route->is_local ? network.find_interface(destination.gid, query.interface) : route->interface;

  const SourceCandidate* selected = nullptr;
  for (const SourceCandidate& candidate : candidates) {
    if (network.find_interface(candidate.address.gid, interface) != interface) continue;
    if (candidate.address.gid == route->preferred_source) return candidate;
    if (selected == nullptr) selected = &candidate;
  }
  if (selected != nullptr) return *selected;

  query.is_fib_match = true;
  const auto best_entry = network.find_route(query);
  // A scope names the interface, so no other one is equivalent.
  if (!best_entry || query.interface != 0) return std::unexpected(ENODEV);
  for (const SourceCandidate& candidate : candidates) {
    if (has_equivalent_route(network, candidate, destination.gid, *best_entry)) return candidate;
  }
  return std::unexpected(ENODEV);
}

bool has_specific_route(NetworkStack& network, const SocketAddress& destination) {
  const auto entry = network.find_route({destination.gid, {}, destination.get_scope(), true});
  return entry && entry->prefix_length != 0;
}

// A wildcard or loopback destination means a local address, preferably that of an active VF.
std::expected<Source, int> select_loopback_source(const std::vector<SourceCandidate>& candidates) {
  if (candidates.empty()) return std::unexpected(ENODEV);
  const auto active = std::ranges::find_if(
      candidates, [](const Source& source) { return source.device->get_port().is_active(); });
  return active != candidates.end() ? *active : candidates.front();
}

// As in the kernel, a VF must have the destination's P_Key, and its GID or its subnet prefix.
std::expected<Source, int> select_ib_source(const Devices& devices,
                                            const SocketAddress& destination) {
  std::expected<Source, int> selected = std::unexpected(ENODEV);
  for (const auto& device : devices) {
    const Port& port = device->get_port();
    const GidEntry entry = get_infiniband_gid(port);
    if (!port.physical || !entry.gid) continue;
    if (!destination.is_wildcard()) {
      if (!find_virtual_pkey_index(port, destination.pkey)) continue;
      if (entry.gid == destination.gid) return Source{device.get(), entry};
      if (entry.gid.prefix != destination.gid.prefix) continue;
    }
    if (!selected || (port.is_active() && !selected->device->get_port().is_active()))
      selected = Source{device.get(), entry};
  }
  return selected;
}

}  // namespace

std::expected<Source, int> select_source(const Devices& devices, NetworkStack& network,
                                         const SocketAddress& destination) {
  if (destination.family == AF_IB) return select_ib_source(devices, destination);
  if (std::ranges::none_of(
          devices, [](const auto& device) { return device->get_port().physical.has_value(); }))
    return std::unexpected(ENODEV);
  std::vector<SourceCandidate> candidates = list_candidates(devices, destination.gid);
  if (destination.is_wildcard()) return select_loopback_source(candidates);

  std::vector<SourceCandidate> local_candidates;
  for (SourceCandidate& candidate : candidates) {
    if (!candidate.device->get_port().is_roce()) continue;
    candidate.interface = network.find_interface(candidate.address.gid, 0);
    if (candidate.interface != 0) {
      local_candidates.push_back(candidate);
    } else if (is_on_subnet(candidate)) {
      return candidate;
    }
  }
  // The routes decide for a VF that has any address in the namespace. On RoCE, a destination in
  // the namespace is also unreachable from outside it.
  const auto closest = std::ranges::find_if(candidates, [&](const SourceCandidate& candidate) {
    return !std::ranges::contains(local_candidates, candidate.device, &Source::device) &&
           (!candidate.device->get_port().is_roce() ||
            network.find_interface(destination.gid, 0) == 0);
  });
  if (local_candidates.empty() && !candidates.empty()) {
    if (closest == candidates.end()) return std::unexpected(ENODEV);
    return *closest;
  }
  const auto routed = select_by_route(network, local_candidates, destination);
  if (closest == candidates.end()) return routed;
  const bool is_route_preferred =
      routed && (routed->common_prefix_length >= closest->common_prefix_length ||
                 has_specific_route(network, destination));
  return is_route_preferred ? *routed : *closest;
}

std::optional<Source> find_owner(const Devices& devices, const SocketAddress& address) {
  std::optional<Source> fallback;
  for (const auto& device : devices) {
    const Port& port = device->get_port();
    std::optional<GidEntry> entry;
    if (address.family != AF_IB) {
      entry = find_ip_address(port, address.gid);
    } else if (get_infiniband_gid(port).gid == address.gid) {
      entry = get_infiniband_gid(port);
    }
    if (!entry) continue;
    // The VFs that share a port's GUID differ only in their partitions.
    if (port.physical && (address.family != AF_IB || find_virtual_pkey_index(port, address.pkey)))
      return Source{device.get(), *entry};
    if (!fallback) fallback = {device.get(), *entry};
  }
  return fallback;
}

// UCX falls back to TCP only on ENODEV, the kernel's error for an interface with no RDMA device.
int get_foreign_address_error(const Devices& devices, NetworkStack& network,
                              const SocketAddress& address) {
  const uint32_t interface = network.find_interface(address.gid, 0);
  if (interface == 0) return EADDRNOTAVAIL;
  for (const auto& device : devices) {
    for (const GidEntry& entry : list_ip_addresses(device->get_port())) {
      if (network.find_interface(entry.gid, interface) == interface) return EADDRNOTAVAIL;
    }
  }
  return ENODEV;
}

}  // namespace madtun::rdmacm
