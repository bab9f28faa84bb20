// Selects a host port for each [port] table, and rejects the VFs that the port does not support.
//
// A table with no device gets a port of the link layer that its VFs require, or one of each if they
// require both. A port stays selected while any VF requires its link layer, even if a better port
// has come up, because a VF that moves loses its guests and its GUID.
//
// A table whose adapter is absent or unusable gets a placeholder, so that the other ports still
// run. AdapterWatcher replaces it when the adapter appears.
#pragma once

#include <functional>
#include <optional>
#include <set>

#include "config/config.hpp"
#include "sqp/host_ports.hpp"

namespace madtun {

class PortService;

struct Placement {
  std::string table;
  // The table's settings. If `is_split`, the name and memory limit are adjusted.
  PortConfig config;
  bool is_split = false;  // The table has both an InfiniBand and a RoCE port.
  bool is_selected_by_link_layer = false;
  HostPort port;      // For a placeholder, its error_message has the reason.
  PortName old_name;  // Set if the table names the port by a name that it no longer has.
  PortService* service = nullptr;  // Null for a new placement, until its port is opened.
  // While the table waits for an adapter: format_host_ports() at the last selection.
  std::optional<std::string> last_host_ports;
  bool should_retry = false;  // Without this, the next placements retain a placeholder.
  std::string retry_error;    // Why the last retry failed, or empty.

  bool has_vf(const VfConfig& vf) const;
  bool is_placeholder() const { return !port.error_message.empty(); }
  bool is_waiting() const { return last_host_ports.has_value(); }
};

// Lists the ports for the operator.
std::string format_host_ports(const std::vector<HostPort>& ports);

// A port for which an earlier run stored state.
struct StoredPort {
  std::string storage_key;
  PortIdentity identity;
  bool has_records = false;
};

// Computes the placements of one configuration. It may block, so it must not run on the routing
// thread.
class Placer {
 public:
  using ListPorts = std::function<std::vector<HostPort>()>;

  Placer(ListPorts list_ports, std::vector<StoredPort> stored_ports)
      : list_ports_(std::move(list_ports)), stored_ports_(std::move(stored_ports)) {}

  // Throws if VFs would move from a port in use to a placeholder, or if the file defines a VF that
  // its port does not support. Such a stored VF is set aside instead, unless it is in
  // `changed_vfs`, the VFs that the current command writes.
  std::vector<Placement> compute_placements(Config& config, const std::vector<Placement>& applied,
                                            const std::set<std::string>& changed_vfs = {});

  // The first call lists the ports. A change that moves no placement never calls it.
  const std::vector<HostPort>& get_host_ports();
  // Returns null if no state is stored for `port`.
  const StoredPort* find_stored_state(const HostPort& port);

 private:
  bool has_inherited_name(const HostPort& port, const PortConfig& table, const Config& config,
                          const std::vector<Placement>& applied);
  Placement select_by_device(const PortConfig& table, const Config& config,
                             const std::vector<Placement>& applied);
  std::vector<Placement> select_by_link_layer(const PortConfig& table, const Config& config,
                                              const std::vector<Placement>& applied,
                                              const std::vector<Placement>& in_use);
  Placement select_any_port(const PortConfig& table, const Config& config,
                            const std::vector<Placement>& applied,
                            const std::vector<Placement>& in_use);
  const HostPort* select_best_port(std::optional<LinkLayer> link_layer,
                                   const std::vector<Placement>& in_use);
  Placement make_placement(const HostPort& port, const PortConfig& table);
  Placement make_placeholder(const PortConfig& table, const Config& config,
                             const std::string& reason);

  ListPorts list_ports_;
  std::vector<StoredPort> stored_ports_;
  std::optional<std::vector<HostPort>> host_ports_;
};

}  // namespace madtun
