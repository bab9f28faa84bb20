// The checks that `madtun doctor`, `doctor --probe` and `status` share.
#pragma once

#include <map>
#include <set>

#include "control/check_result.hpp"
#include "demux/router.hpp"

namespace madtun {

// Appends the check results for one port or VF.
struct CheckReporter {
  CheckResults& results;
  std::string subject;

  void add(const char* check, const std::string& result, std::string detail,
           std::string_view suggested_fix = {}) const {
    results.push_back({subject, check, result, std::move(detail), to_optional_text(suggested_fix)});
  }
};

// In sa.cpp.

inline constexpr const char* kAdapterFix =
    "see the SM's log for a failed GUIDInfo Set; if the adapter has no alias GUIDs, use "
    "guid = \"shared\"";

void check_sa_trust(const SaTrust& trust, const CheckReporter& reporter);
void check_guid_capacity(size_t free_slot_count, size_t slot_count, const CheckReporter& reporter);
void check_adapter(std::optional<bool> holds_alias, const CheckReporter& reporter);

// In pci.cpp. Reports nothing for a VF that has no function.
void check_function(const PortIdentity& adapter, const Port& port, const Vf& vf,
                    const CheckReporter& reporter);

// Returns the instructions for adding the port `guid` to the partition of `pkey`. IP addresses
// need the partition's broadcast group, which OpenSM creates only for the flag `ipoib`.
std::string format_partition_fix(Guid guid, Pkey pkey, bool has_addresses = false);

// In aliases.cpp.
void check_unowned_aliases(const Router& router, const CheckReporter& reporter);

// In partitions.cpp. All VFs of a port share its membership type, so the suggested fix for one VF
// depends on the P_Keys of the others.
class PartitionChecks {
 public:
  // Call for each port, before check_vf() for its VFs.
  void check_port(const Router& router, const CheckReporter& reporter);
  void check_vf(const Port& port, const Vf& vf, const CheckReporter& reporter) const;

 private:
  void check_key(const Port& port, const Vf& vf, Pkey pkey, const CheckReporter& reporter) const;
  void check_monitor(const Port& port, const Vf& vf, const CheckReporter& reporter) const;
  std::string format_membership_fix(const Port& port, Pkey pkey) const;
  std::string format_port_fix(const Port& port, Pkey pkey) const;

  // For each P_Key, the first VF that is configured with it.
  std::map<uint16_t, std::string> requesters_;
  std::set<Partition> address_partitions_;
};

}  // namespace madtun
