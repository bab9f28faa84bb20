// The physical port's P_Key and GID tables, searchable by value.
//
// The router stores only values, and converts them to physical indexes immediately before a send.
// So its state stays valid when the SM reorders a table.
#pragma once

#include <tsl/robin_map.h>

#include <optional>
#include <vector>

#include "mad/port.hpp"

namespace madtun {

class PortTables {
 public:
  void set_pkeys(std::vector<Pkey> pkeys);
  void set_gids(std::vector<GidEntry> gids);

  // Zero for an empty or absent slot.
  Pkey get_pkey_at(PhysicalPkeyIndex index) const {
    return index.value() < pkeys_.size() ? pkeys_[index.value()] : Pkey();
  }
  GidEntry get_gid_at(PhysicalGidIndex index) const {
    return index.value() < gids_.size() ? gids_[index.value()] : GidEntry();
  }

  // A limited key is satisfied by the port's full key, but not the reverse.
  std::optional<PhysicalPkeyIndex> find_index(Pkey pkey) const {
    for (const Pkey candidate : {pkey, Pkey::full(pkey.partition())}) {
      const uint16_t index = pkey_indexes_[candidate.value()];
      if (index != kAbsent) return PhysicalPkeyIndex(index);
    }
    return std::nullopt;
  }
  // The port's key for the partition, full if it has both; zero if it has neither.
  Pkey get_pkey(Partition partition) const {
    for (const Pkey candidate : {Pkey::full(partition), Pkey::limited(partition)}) {
      if (pkey_indexes_[candidate.value()] != kAbsent) return candidate;
    }
    return {};
  }

  // If the port has the address for both RoCE versions, returns the RoCE v2 index.
  std::optional<PhysicalGidIndex> find_index(const Gid& gid, Vlan vlan) const;
  bool has_gid(const Gid& gid) const { return gid_indexes_.contains(gid); }

 private:
  static constexpr uint16_t kAbsent = 0xffff;

  std::vector<Pkey> pkeys_;
  std::vector<uint16_t> pkey_indexes_ = std::vector<uint16_t>(0x10000, kAbsent);  // By value.
  std::vector<GidEntry> gids_;
  tsl::robin_map<Gid, std::vector<uint8_t>, ScatterHash> gid_indexes_;
};

}  // namespace madtun
