// Reads a RoCE port's GID table, with the VLAN and the attributes of each entry's interface.
//
// The table has the addresses of every network namespace, and names an interface only by its
// ifindex in its own namespace. So an entry counts as local only if the local interface with that
// ifindex is above the port and has the address. The steering module describes the other entries.
// An entry whose VLAN remains unknown is omitted, so that no MAD is sent or received through it.
#pragma once

#include <span>

#include "sqp/cma_probe.hpp"
#include "sqp/interfaces.hpp"

struct ibv_context;
struct ibv_gid_entry;

namespace madtun {

std::vector<GidEntry> read_infiniband_gids(ibv_context& verbs, int port_number);

class GidTableReader {
 public:
  // Sets the GID table and the fields that describe it. `port` must have its node_guid and
  // device_index. Can block.
  void read(ibv_context& verbs, int port_number, Port& port);
  // Clears the cached defaults of the kernel's RDMA-CM.
  void clear_cache() { cma_defaults_.clear(); }

 private:
  struct EntryInfo {
    Vlan vlan;
    AddressAttributes attributes;
  };

  void update_interfaces(uint32_t device_index, int port_number);
  bool is_local(const ibv_gid_entry& entry, std::span<const ibv_gid_entry> table) const;
  void update_cma_defaults(const ibv_gid_entry& entry, Guid node_guid);
  std::expected<EntryInfo, std::string> describe_local(const ibv_gid_entry& entry) const;
  static std::optional<std::expected<EntryInfo, std::string>> query_module(
      uint32_t device_index, const ibv_gid_entry& entry);

  Interfaces interfaces_;
  uint32_t port_ifindex_ = 0;
  uint8_t default_ttl_ = 0;
  std::map<uint32_t, CmaDefaults> cma_defaults_;  // By ifindex.
};

}  // namespace madtun
