// A VF's virtual P_Key table: its configured keys, except those that the port does not have.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "pkey/port_tables.hpp"

namespace madtun {

class PkeyMap {
 public:
  PkeyMap() = default;
  PkeyMap(std::span<const Pkey> configured_pkeys, const PortTables& port) {
    for (const Pkey pkey : configured_pkeys)
      table_.push_back(port.find_index(pkey) ? pkey : Pkey());
    if (table_.empty()) table_.emplace_back();  // Stock tools send SA requests with index 0.
    for (const Pkey pkey : table_) {
      if (pkey) preferred_keys_.push_back(get_pkey(pkey.partition()));
    }
    // OpenSM sorts keys as they are on the wire, which on most hosts puts the low byte first.
    std::ranges::sort(preferred_keys_, {},
                      [](Pkey key) { return std::byteswap(key.partition().value()); });
    preferred_keys_.erase(std::unique(preferred_keys_.begin(), preferred_keys_.end()),
                          preferred_keys_.end());
  }

  // In the guest's index order. A key that the port lacks is zero, as an empty slot would be.
  const std::vector<Pkey>& get_table() const { return table_; }

  Pkey at(VirtualPkeyIndex index) const {
    return index.value() < table_.size() ? table_[index.value()] : Pkey();
  }
  // Returns the index of the first full key of `partition`, or else of the first limited key.
  std::optional<VirtualPkeyIndex> find_index(Partition partition) const {
    std::optional<VirtualPkeyIndex> limited;
    for (size_t position = 0; partition && position < table_.size(); ++position) {
      if (table_[position].partition() != partition) continue;
      const VirtualPkeyIndex index(static_cast<uint16_t>(position));
      if (table_[position].is_full()) return index;
      if (!limited) limited = index;
    }
    return limited;
  }
  // Returns the VF's key for `partition`, preferring the full one, or zero if it has none.
  Pkey get_pkey(Partition partition) const {
    const auto index = find_index(partition);
    return index ? at(*index) : Pkey();
  }
  // One key for each partition, in the order in which OpenSM would try them.
  const std::vector<Pkey>& get_preferred_keys() const { return preferred_keys_; }
  bool has_partition(Partition partition) const { return find_index(partition).has_value(); }

 private:
  std::vector<Pkey> table_;
  std::vector<Pkey> preferred_keys_;
};

}  // namespace madtun
