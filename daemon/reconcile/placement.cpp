#include "daemon/reconcile/placement.hpp"

#include <algorithm>
#include <tuple>

#include "mad/text.hpp"

namespace madtun {
namespace {

LinkLayer get_required_link_layer(const VfConfig& vf) {
  return vf.policy.is_for_ethernet() ? LinkLayer::ethernet : LinkLayer::infiniband;
}

Placement retain_placement(const Placement& previous, const PortConfig& table) {
  Placement placement{
      .table = table.name, .config = table, .port = previous.port, .service = previous.service};
  if (previous.is_placeholder()) placement.last_host_ports = previous.last_host_ports;
  return placement;
}

// A reload that replaces a port in use by an absent one is most likely a typo in `device`. Applying
// it would disconnect the VFs, and remove their groups and service records from the SA.
void reject_moves_to_placeholders(const Config& config, const std::vector<Placement>& placements,
                                  const std::vector<Placement>& applied) {
  for (const Placement& previous : applied) {
    const auto uses_port = [&](const Placement& other) {
      return other.port.name == previous.port.name;
    };
    if (previous.is_placeholder() || std::ranges::any_of(placements, uses_port)) continue;
    const bool was_removed = !std::ranges::contains(placements, previous.table, &Placement::table);
    for (const Placement& placement : placements) {
      const auto has_vf = [&](const VfConfig& vf) { return placement.has_vf(vf); };
      const bool is_new = placement.service == nullptr;
      if (placement.is_placeholder() && is_new && !placement.config.hardware.device.empty() &&
          (was_removed || placement.table == previous.table) &&
          std::ranges::any_of(config.vfs, has_vf)) {
        throw ConfigError(config.path + ": port " + placement.table + ": " +
                          placement.port.error_message + "; its VFs stay on " +
                          previous.port.name.to_string());
      }
    }
  }
}

// Returns nullopt if `port` supports `vf`.
std::optional<std::string> find_support_error(const VfConfig& vf, const HostPort& port) {
  if (!port.is_mlx4_master || get_required_link_layer(vf) != LinkLayer::infiniband ||
      vf.policy.guid_mode == GuidMode::shared) {
    return std::nullopt;
  }
  if (vf.policy.has_function()) {
    return "vf " + vf.policy.name + ": pci: " + port.name.device +
           " is an mlx4 adapter, whose functions are set up only through its iov/ files";
  }
  return "vf " + vf.policy.name + ": guid: " + port.name.device +
         " is an mlx4 adapter with SR-IOV on, whose driver counts the host and all these VFs as "
         "one multicast member, so a VF's leave could end the host's IPoIB; expected \"shared\"";
}

void reject_unsupported_vfs(Config& config, const std::vector<Placement>& placements,
                            const std::set<std::string>& changed_vfs) {
  std::erase_if(config.vfs, [&](const VfConfig& vf) {
    const auto placement = std::ranges::find_if(
        placements, [&](const Placement& candidate) { return candidate.has_vf(vf); });
    const auto error = find_support_error(vf, placement->port);
    if (!error) return false;
    if (!vf.is_stored) throw ConfigError(config.path + ": " + *error);
    if (changed_vfs.contains(vf.policy.name)) throw ConfigError(*error);
    config.invalid_vfs[vf.policy.name] = *error;
    config.warnings.push_back("a stored VF is set aside: " + *error);
    return true;
  });
}

}  // namespace

std::string format_host_ports(const std::vector<HostPort>& ports) {
  std::string port_list;
  for (const HostPort& port : ports) {
    port_list += (port_list.empty() ? "" : ", ") + port.name.to_string() +
                 (port.pci_address.empty() ? "" : " at " + port.pci_address) +
                 (port.node_guid ? " (node GUID " + to_string(port.node_guid) + ")" : "") +
                 (port.error_message.empty() ? "" : " (unusable)");
  }
  return port_list.empty() ? "no RDMA device, or its driver is not loaded" : port_list;
}

bool Placement::has_vf(const VfConfig& vf) const {
  return vf.port == table && (!is_split || get_required_link_layer(vf) == port.link_layer);
}

const std::vector<HostPort>& Placer::get_host_ports() {
  if (!host_ports_) host_ports_ = list_ports_();
  return *host_ports_;
}

const StoredPort* Placer::find_stored_state(const HostPort& port) {
  const auto get_rank = [&](const StoredPort& candidate) {
    return std::tuple(get_match_score(candidate.identity, port), candidate.has_records);
  };
  const StoredPort* best = nullptr;
  for (const StoredPort& candidate : stored_ports_) {
    const HostPort* const current = find_stored_port(candidate.identity, get_host_ports());
    if (current == nullptr || current->name != port.name) continue;
    if (best == nullptr || get_rank(candidate) > get_rank(*best)) best = &candidate;
  }
  return best;
}

// The result is a placeholder if `port` is unusable.
Placement Placer::make_placement(const HostPort& port, const PortConfig& table) {
  Placement placement{.table = table.name, .config = table, .port = port};
  if (placement.is_placeholder()) placement.last_host_ports = format_host_ports(get_host_ports());
  return placement;
}

Placement Placer::make_placeholder(const PortConfig& table, const Config& config,
                                   const std::string& reason) {
  HostPort port{{table.hardware}};
  port.error_message = reason + "; this host has " + format_host_ports(get_host_ports());
  const auto first_vf = std::ranges::find(config.vfs, table.name, &VfConfig::port);
  if (first_vf != config.vfs.end()) port.link_layer = get_required_link_layer(*first_vf);
  return make_placement(port, table);
}

// The kernel numbers adapters in order of appearance, so while the adapter of `table` is absent,
// that of another table may have its name.
bool Placer::has_inherited_name(const HostPort& port, const PortConfig& table, const Config& config,
                                const std::vector<Placement>& applied) {
  const auto matches_node_guid = [&](const PortIdentity& identity) {
    return get_match_score(identity, port) == MatchScore::node_guid;
  };
  const auto was_another_adapter = [&](const StoredPort& stored) {
    return stored.identity.name == table.hardware && !matches_node_guid(stored.identity);
  };
  const auto is_used_by = [&](const PortConfig& other) {
    if (other.hardware == table.hardware || other.hardware.device.empty()) return false;
    const auto previous = std::ranges::find_if(applied, [&](const Placement& placement) {
      return placement.config.hardware == other.hardware;
    });
    if (previous != applied.end()) return matches_node_guid(previous->port);
    if (const HostPort* const named = find_port_by_name(other.hardware, get_host_ports()))
      return named == &port;
    return std::ranges::any_of(stored_ports_, [&](const StoredPort& stored) {
      return stored.identity.name == other.hardware && matches_node_guid(stored.identity);
    });
  };
  return std::ranges::any_of(stored_ports_, was_another_adapter) &&
         std::ranges::any_of(config.ports, is_used_by);
}

Placement Placer::select_by_device(const PortConfig& table, const Config& config,
                                   const std::vector<Placement>& applied) {
  for (const Placement& previous : applied) {
    if (previous.config.hardware == table.hardware) return retain_placement(previous, table);
  }
  if (const HostPort* const port = find_port_by_name(table.hardware, get_host_ports());
      port != nullptr && !has_inherited_name(*port, table, config, applied)) {
    return make_placement(*port, table);
  }
  for (const StoredPort& candidate : stored_ports_) {
    if (candidate.identity.name != table.hardware) continue;
    if (const HostPort* const port = find_open_port(candidate.identity, get_host_ports())) {
      Placement placement = make_placement(*port, table);
      placement.old_name = table.hardware;
      return placement;
    }
  }
  const bool is_name_in_use = find_port_by_name(table.hardware, get_host_ports()) != nullptr;
  return make_placeholder(
      table, config,
      (is_name_in_use ? "the adapter is absent, and another has its name: " : "no such port: ") +
          table.hardware.to_string());
}

// A link in the Init state is only waiting for an SM, which is normal at boot. If records are
// stored for that port, it ranks above a port that is already active.
const HostPort* Placer::select_best_port(std::optional<LinkLayer> link_layer,
                                         const std::vector<Placement>& in_use) {
  const auto get_rank = [&](const HostPort& port) {
    const StoredPort* const stored = find_stored_state(port);
    const bool is_free = std::ranges::none_of(in_use, [&](const Placement& other) {
      return find_open_port(other.port, get_host_ports()) == &port;
    });
    return std::tuple(port.error_message.empty(), is_free, port.state != LinkState::down,
                      stored != nullptr && stored->has_records, port.state == LinkState::active);
  };
  const HostPort* best = nullptr;
  for (const HostPort& port : get_host_ports()) {
    if (link_layer && port.link_layer != link_layer) continue;
    if (best == nullptr || get_rank(port) > get_rank(*best)) best = &port;
  }
  return best;
}

std::vector<Placement> Placer::select_by_link_layer(const PortConfig& table, const Config& config,
                                                    const std::vector<Placement>& applied,
                                                    const std::vector<Placement>& in_use) {
  for (const Placement& previous : applied) {
    if (previous.is_placeholder() && previous.port.name.device.empty())
      return {retain_placement(previous, table)};
  }
  std::vector<Placement> selected;
  bool lacks_link_layer = false;
  for (const LinkLayer link_layer : {LinkLayer::infiniband, LinkLayer::ethernet}) {
    const auto requires_link_layer = [&](const VfConfig& vf) {
      return vf.port == table.name && get_required_link_layer(vf) == link_layer;
    };
    if (std::ranges::none_of(config.vfs, requires_link_layer)) continue;
    const auto previous = std::ranges::find_if(applied, [&](const Placement& candidate) {
      return candidate.is_selected_by_link_layer && candidate.port.link_layer == link_layer;
    });
    if (previous != applied.end()) {
      selected.emplace_back(retain_placement(*previous, table)).is_selected_by_link_layer = true;
    } else if (const HostPort* const port = select_best_port(link_layer, in_use)) {
      selected.emplace_back(make_placement(*port, table)).is_selected_by_link_layer = true;
    } else {
      lacks_link_layer = true;
    }
  }
  if (selected.size() == 2) {
    for (Placement& placement : selected) {
      placement.is_split = true;
      placement.config.policy.max_memory /= 2;
    }
    selected.back().config.name += "+roce";
  }
  if (selected.empty()) selected.push_back(select_any_port(table, config, applied, in_use));
  if (lacks_link_layer && !selected.front().is_waiting())
    selected.front().last_host_ports = format_host_ports(get_host_ports());
  return selected;
}

// For a table that has no VFs, or whose VFs' link layer no port has. They are then listed as
// pending.
Placement Placer::select_any_port(const PortConfig& table, const Config& config,
                                  const std::vector<Placement>& applied,
                                  const std::vector<Placement>& in_use) {
  for (const Placement& previous : applied) {
    if (previous.config.hardware.device.empty()) return retain_placement(previous, table);
  }
  if (const HostPort* const port = select_best_port(std::nullopt, in_use))
    return make_placement(*port, table);
  return make_placeholder(table, config, "no RDMA port to use");
}

std::vector<Placement> Placer::compute_placements(Config& config,
                                                  const std::vector<Placement>& applied,
                                                  const std::set<std::string>& changed_vfs) {
  std::vector<Placement> retained = applied;
  std::erase_if(retained, [](const Placement& previous) {
    return previous.is_placeholder() && previous.should_retry;
  });
  std::vector<Placement> placements;
  for (const PortConfig& table : config.ports) {
    if (!table.hardware.device.empty())
      placements.push_back(select_by_device(table, config, retained));
  }
  // At most one table has no device. It is handled last, so that it selects among the unused ports.
  const auto unnamed = std::ranges::find(config.ports, PortName(), &PortConfig::hardware);
  if (unnamed != config.ports.end()) {
    const std::vector<Placement> selected =
        select_by_link_layer(*unnamed, config, retained, placements);
    placements.insert(placements.begin() + (unnamed - config.ports.begin()), selected.begin(),
                      selected.end());
  }
  for (Placement& placement : placements) {
    if (!placement.is_placeholder()) continue;
    // After a retry that found no adapter, the guests stay attached to the same placeholder.
    for (const Placement& previous : applied) {
      if (previous.is_placeholder() && previous.table == placement.table &&
          previous.port.name == placement.port.name)
        placement.service = previous.service;
    }
    const std::string warning =
        "port " + placement.config.name + " is down: " + placement.port.error_message;
    if (!std::ranges::contains(config.warnings, warning)) config.warnings.push_back(warning);
  }
  reject_moves_to_placeholders(config, placements, applied);
  for (const Placement& placement : placements) {
    if (placement.old_name.device.empty()) continue;
    config.warnings.push_back("port " + placement.table + ": " + placement.old_name.device +
                              " is now called " + placement.port.name.device +
                              "; a PCI address or a GUID as device is unaffected by a rename");
  }
  reject_unsupported_vfs(config, placements, changed_vfs);
  return placements;
}

}  // namespace madtun
