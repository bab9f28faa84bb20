#include "pkey/port_tables.hpp"

#include <algorithm>

namespace madtun {

void PortTables::set_pkeys(std::vector<Pkey> pkeys) {
  for (const Pkey old : pkeys_) pkey_indexes_[old.value()] = kAbsent;
  pkeys_ = std::move(pkeys);
  for (size_t index = std::min<size_t>(pkeys_.size(), kAbsent); index-- > 0;) {
    if (pkeys_[index]) pkey_indexes_[pkeys_[index].value()] = static_cast<uint16_t>(index);
  }
}

void PortTables::set_gids(std::vector<GidEntry> gids) {
  gids_ = std::move(gids);
  gids_.resize(std::min<size_t>(gids_.size(), 256));  // libibumad's GID index is one byte.
  gid_indexes_.clear();
  for (const bool roce_v1 : {false, true}) {
    for (size_t index = 0; index < gids_.size(); ++index) {
      const GidEntry& entry = gids_[index];
      if (entry.gid && (entry.is_roce_v1 != 0) == roce_v1) {
        gid_indexes_[entry.gid].push_back(static_cast<uint8_t>(index));
      }
    }
  }
}

std::optional<PhysicalGidIndex> PortTables::find_index(const Gid& gid, Vlan vlan) const {
  const auto it = gid_indexes_.find(gid);
  if (it == gid_indexes_.end()) return std::nullopt;
  for (const uint8_t index : it->second) {
    if (gids_[index].vlan == vlan) return PhysicalGidIndex(index);
  }
  return std::nullopt;
}

}  // namespace madtun
