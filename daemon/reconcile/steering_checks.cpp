#include "daemon/reconcile/steering_checks.hpp"

#include <algorithm>

#include "demux/vf/vf_state.hpp"
#include "sqp/steering_module.hpp"

namespace madtun {

void reject_host_addresses(const Config& config, std::span<const Placement> placements,
                           const PortSet& ports, Worker& worker) {
  for (const Placement& placement : placements) {
    if (placement.service == nullptr || placement.port.link_layer != LinkLayer::ethernet) continue;
    const std::vector<Gid> host_addresses = worker.run_on_loop(
        [&] { return placement.service->get_router().get_port().host_addresses; });
    for (const VfConfig& vf : config.vfs) {
      if (!placement.has_vf(vf)) continue;
      for (const Gid& gid : vf.policy.gids) {
        const auto is_new_address = [&] {
          const auto location = ports.find_vf(vf.policy.name);
          return !location || !std::ranges::contains(location->vf.policy.gids, gid);
        };
        if (std::ranges::contains(host_addresses, gid) && worker.run_on_loop(is_new_address))
          throw ConfigError("vf " + vf.policy.name + ": gids: " + describe_host_address(gid));
      }
    }
  }
}

// A placeholder may be waiting for any of the stored ports.
void remove_stored_steering_rules(std::span<const StoredPort> stored_ports,
                                  std::span<const Placement> placements) {
  if (std::ranges::any_of(placements, &Placement::is_placeholder)) return;
  for (const StoredPort& stored : stored_ports) {
    if (stored.identity.node_guid) remove_unused_steering_rules(stored.identity);
  }
}

}  // namespace madtun
