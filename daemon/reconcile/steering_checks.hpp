// The parts of a reconciliation that concern the CM steering module.
#pragma once

#include <span>

#include "daemon/port/port_set.hpp"
#include "daemon/reconcile/placement.hpp"
#include "daemon/runtime/worker.hpp"

namespace madtun {

// Throws ConfigError if `config` gives a VF one of the host addresses of an open port. A VF that
// already has such an address is only pending, so that it prevents no other change.
void reject_host_addresses(const Config& config, std::span<const Placement> placements,
                           const PortSet& ports, Worker& worker);

// Removes the rules of the ports that left the configuration while the service was stopped.
void remove_stored_steering_rules(std::span<const StoredPort> stored_ports,
                                  std::span<const Placement> placements);

}  // namespace madtun
