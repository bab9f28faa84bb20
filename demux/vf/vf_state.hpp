// The reasons why a VF can be inactive, and their descriptions in `madtun status`.
#pragma once

#include <string>
#include <string_view>

#include "mad/port.hpp"

namespace madtun {

inline constexpr std::string_view kGuidTableFullFix =
    "remove a VF that has an alias, or use another port; or set guid = \"shared\", with addresses "
    "and rdma_cm = true if it must connect; a shared VF has no GID of its own, and so no "
    "multicast, AF_IB, service records or listeners other than RDMA-CM's";

// Each has a row in vf_state.cpp, in this order. The names are public and must not change.
enum class InactiveReason : uint8_t {
  none,
  link_down,
  no_sm,
  registering,
  duplicate_guid,
  guid_table_full,
  guid_refused,
  pkey_missing,
  address_missing,
  host_address,
  duplicate_address,
  ipoib_group_refused,
  ipoib_qp_failed,
  wrong_link_layer,
  guid_ignored,
  sa_key_missing,
  sa_key_wrong,
  suspended,
  function_missing,
  function_unusable,
  function_guid_zero,
  function_guid_changed,
  function_vlan_changed,
  function_mac_missing,
  function_spoof_check_off,
  function_link_disabled,
  function_needs_rebind,
  function_guid_unknown,
  function_pkey_missing,
};

struct Vf;

struct VfStateInfo {
  std::string_view state;   // "active", "pending" or "down".
  std::string_view reason;  // If empty, so is the result of format_detail().
  std::string_view cause{}, suggested_fix{};
  // If not null, formats the detail, because the cause or the fix depends on the VF or the port.
  std::string (*formatter)(const Vf& vf, const Port& port) = nullptr;

  std::string format_detail(const Vf& vf, const Port& port) const;
};

inline constexpr std::string_view kWrongKeyFix =
    "put the SM's sa_key in that file, and reload madtund";
inline constexpr std::string_view kRocePkeyFix =
    "RoCE has only the default partition; remove the key from pkeys";

const VfStateInfo& get_vf_state_info(InactiveReason reason);
// Also has a reason and a detail for a VF that is active, but in no partition.
const VfStateInfo& get_vf_state_info(const Vf& vf, const Port& port);

// Explains why a VF cannot have `address`, which is in Port::host_addresses.
std::string describe_host_address(const Gid& address);

// Formats the VF's state as one line, with the cause and the suggested fix if it has a reason.
std::string describe_vf_state(const Vf& vf, const Port& port);

}  // namespace madtun
