#include "demux/vf/vf_state.hpp"

#include <algorithm>

#include "demux/vf/function.hpp"
#include "demux/vf/vf.hpp"
#include "mad/text.hpp"

namespace madtun {
namespace {

std::string format_ip_command(const Gid& gid, Vlan vlan, const Port& port) {
  const auto find_interface = [&](Vlan id) {
    const auto it = std::ranges::find(port.interfaces, id, &std::pair<Vlan, std::string>::first);
    return it == port.interfaces.end() ? "" : it->second;
  };
  const std::string parent = find_interface(Vlan()).empty() ? "DEVICE" : find_interface(Vlan());
  std::string interface = vlan ? find_interface(vlan) : parent;
  std::string command;
  if (interface.empty()) {
    const std::string id = std::to_string(vlan.value());
    interface = parent + "." + id;
    command = "ip link add link " + parent + " name " + interface + " up type vlan id " + id + "; ";
  }
  return command + "ip address add " + to_string(gid) + " dev " + interface;
}

std::string describe_missing_address(const Vf& vf, const Port& port) {
  const auto& table = vf.gids.get_table();
  const Gid& gid = vf.policy.gids.at(std::ranges::find(table, GidEntry()) - table.begin());
  const Vlan vlan = vf.policy.vlans.front();
  const auto unusable = std::ranges::find(port.unusable_addresses, gid, &UnusableAddress::gid);
  if (unusable != port.unusable_addresses.end())
    return "the VLAN of the address " + to_string(gid) + " is unknown: " + unusable->reason;
  return "the port lacks the address " + to_string(gid) +
         (vlan ? " on VLAN " + std::to_string(vlan.value()) : "") +
         "; run: " + format_ip_command(gid, vlan, port);
}

std::string describe_vf_host_address(const Vf& vf, const Port& port) {
  const auto it = std::ranges::find_first_of(vf.policy.gids, port.host_addresses);
  return it != vf.policy.gids.end() ? describe_host_address(*it) : "";
}

std::string describe_registration(const Vf& vf, const Port& /*port*/) {
  return vf.identity.inactive_reason == InactiveReason::none && vf.address_status.is_pending
             ? "joining the partition's IPoIB groups, and checking that the addresses are free"
             : "waiting for the SA to confirm the GUID";
}

std::string describe_duplicate_address(const Vf& vf, const Port& port) {
  const AddressStatus::Duplicate& duplicate = vf.address_status.duplicates.at(0);
  return "the address " + to_string(duplicate.address) + " is also in use by " +
         (duplicate.gid == port.make_gid(port.guid) ? "this host's IPoIB"
                                                    : "the GID " + to_string(duplicate.gid)) +
         (duplicate.is_retained
              ? ", so peers may reach either; remove it there"
              : "; choose another address, or remove it there, and the VF takes it automatically");
}

std::string describe_refused_group(const Vf& vf, const Port& /*port*/) {
  const AddressStatus& status = vf.address_status;
  if (status.broadcast_group.mgid && status.broadcast_group.mgid != status.refused_mgid) {
    return "the SA refuses the group " + to_string(status.refused_mgid) +
           ", which an IPv6 address needs; see the SM's log, since it may have no free MLID";
  }
  return "the SA refuses the IPoIB broadcast group " + to_string(status.refused_mgid) +
         "; give partition " + to_string(Pkey::limited(vf.policy.get_address_partition())) +
         " the flag ipoib in the SM, with an MTU and a rate that this port supports";
}

std::string describe_qp_error(const Vf& vf, const Port& /*port*/) {
  return "the service has no UD QP for the VF's addresses: " + vf.address_status.qp_error;
}

std::string describe_missing_pkeys(const Vf& vf, const Port& port) {
  std::string absent_pkeys, limited_pkeys;
  for (const Pkey pkey : vf.policy.pkeys) {
    if (std::ranges::contains(vf.pkeys.get_table(), pkey)) continue;
    const bool is_limited = std::ranges::contains(port.pkeys, Pkey::limited(pkey.partition()));
    std::string& pkey_list = is_limited ? limited_pkeys : absent_pkeys;
    pkey_list += (pkey_list.empty() ? "" : ", ") + to_string(pkey);
  }
  std::string text;
  if (!absent_pkeys.empty()) {
    text = "P_Key " + absent_pkeys + " is missing from the port; " +
           (port.is_roce()
                ? std::string(kRocePkeyFix)
                : "add port " + to_string(port.guid) +
                      " to the partition in the SM, with the line that madtun doctor prints");
  }
  if (!limited_pkeys.empty()) {
    text += (text.empty() ? "P_Key " : "; P_Key ") + limited_pkeys +
            " requires full membership, and the port is a limited member; make port " +
            to_string(port.guid) +
            " a full member in the SM, with the line that madtun doctor prints, or clear bit "
            "0x8000 in pkeys";
  }
  return text;
}

std::string describe_no_partition(const Vf& vf, const Port& port) {
  if (vf.policy.has_function() && !port.is_roce()) {
    return "the VF has no pkeys, so the function's partitions are not checked; set pkeys to the "
           "P_Keys that the SM gives the function";
  }
  return std::string("the VF is in no partition, so it reaches no other port; set pkeys to ") +
         (port.is_roce() ? "0xffff" : "its tenant's P_Keys");
}

std::string describe_link_down(const Vf& /*vf*/, const Port& port) {
  return port.is_removed ? "the port's link is down, because the adapter was removed"
                         : "the port's link is down";
}

std::string describe_missing_sm(const Vf& /*vf*/, const Port& port) {
  return port.is_active() ? "no SM responds at LID " + std::to_string(port.sm_lid.value())
                          : "no SM has activated the port; check that an SM is running";
}

std::string describe_link_layer_mismatch(const Vf& /*vf*/, const Port& port) {
  return port.is_roce() ? "gids is required for a VF on a RoCE port"
                        : "gids is valid only on RoCE, and this port is InfiniBand";
}

std::string describe_host_fault(const Vf& vf, const Port& port) {
  return check_function_on_host(vf, port).to_string();
}

std::string describe_sa_fault(const Vf& vf, const Port& port) {
  return check_function_in_sa(vf, port).to_string();
}

constexpr std::string_view kEnableAliasesFix =
    "enable alias GUIDs in the SM (see its log), or use guid = \"shared\"";

constexpr VfStateInfo kVfStates[] = {
    {"active", ""},
    {.state = "down", .reason = "link_down", .formatter = describe_link_down},
    {.state = "pending", .reason = "no_sm", .formatter = describe_missing_sm},
    {.state = "pending", .reason = "registering", .formatter = describe_registration},
    {"pending", "duplicate_guid", "the SA refuses the GUID as a duplicate",
     "unless its guest is migrating to this host, choose another guid; or remove it from the port "
     "that holds it, and the VF becomes active automatically"},
    {"pending", "guid_table_full", "the port's GUID table is full", kGuidTableFullFix},
    {"pending", "guid_refused", "the SA refuses to register an alias GUID", kEnableAliasesFix},
    {.state = "pending", .reason = "pkey_missing", .formatter = describe_missing_pkeys},
    {.state = "pending", .reason = "address_missing", .formatter = describe_missing_address},
    {.state = "pending", .reason = "host_address", .formatter = describe_vf_host_address},
    {.state = "pending", .reason = "duplicate_address", .formatter = describe_duplicate_address},
    {.state = "pending", .reason = "ipoib_group_refused", .formatter = describe_refused_group},
    {.state = "pending", .reason = "ipoib_qp_failed", .formatter = describe_qp_error},
    {.state = "pending", .reason = "wrong_link_layer", .formatter = describe_link_layer_mismatch},
    {"pending", "guid_ignored", "the SA answers queries, but ignores alias requests",
     kEnableAliasesFix},
    {"pending", "sa_key_missing", "the SA is hardened, and allows alias GUIDs only with its key",
     "set the port's sa_key_file to a file that has the SM's sa_key; or set "
     "sa_etm_allow_untrusted_guidinfo_rec in the SM; or use guid = \"shared\""},
    {"pending", "sa_key_wrong",
     "the SA allows alias GUIDs only with its key, and rejects the one in sa_key_file",
     kWrongKeyFix},
    {"down", "suspended", "the VF is suspended", "run madtun vf resume"},
    {.state = "down", .reason = "function_missing", .formatter = describe_host_fault},
    {.state = "down", .reason = "function_unusable", .formatter = describe_host_fault},
    {.state = "down", .reason = "function_guid_zero", .formatter = describe_host_fault},
    {.state = "down", .reason = "function_guid_changed", .formatter = describe_host_fault},
    {.state = "down", .reason = "function_vlan_changed", .formatter = describe_host_fault},
    {.state = "down", .reason = "function_mac_missing", .formatter = describe_host_fault},
    {.state = "down", .reason = "function_spoof_check_off", .formatter = describe_host_fault},
    {.state = "down", .reason = "function_link_disabled", .formatter = describe_host_fault},
    {.state = "down", .reason = "function_needs_rebind", .formatter = describe_host_fault},
    {.state = "pending", .reason = "function_guid_unknown", .formatter = describe_sa_fault},
    {.state = "pending", .reason = "function_pkey_missing", .formatter = describe_sa_fault},
};
static_assert(std::size(kVfStates) ==
              static_cast<size_t>(InactiveReason::function_pkey_missing) + 1);

}  // namespace

std::string VfStateInfo::format_detail(const Vf& vf, const Port& port) const {
  if (formatter != nullptr) return formatter(vf, port);
  return suggested_fix.empty() ? std::string(cause)
                               : std::string(cause) + "; " + std::string(suggested_fix);
}

const VfStateInfo& get_vf_state_info(InactiveReason reason) {
  return kVfStates[static_cast<size_t>(reason)];
}

const VfStateInfo& get_vf_state_info(const Vf& vf, const Port& port) {
  static constexpr VfStateInfo kNoPartition{
      .state = "active", .reason = "no_partition", .formatter = describe_no_partition};
  // An Ethernet PCI function is isolated by its VLAN, and does not use `pkeys`.
  const bool needs_pkeys = !port.is_roce() || !vf.policy.gids.empty();
  if (vf.inactive_reason == InactiveReason::none && needs_pkeys && vf.policy.pkeys.empty())
    return kNoPartition;
  return get_vf_state_info(vf.inactive_reason);
}

std::string describe_host_address(const Gid& address) {
  return to_string(address) +
         " is the host's primary address in its subnet, and the host's servers would lose their "
         "connection requests; give the VF another address, or, if the host does not use this "
         "one, assign it as /32 or /128 and add a route to the subnet";
}

std::string describe_vf_state(const Vf& vf, const Port& port) {
  const VfStateInfo& state_info = get_vf_state_info(vf, port);
  std::string text(state_info.state);
  if (vf.inactive_reason == InactiveReason::none)
    text += " as " + (vf.policy.has_function() ? vf.policy.pci : to_string(vf.get_gid()));
  return state_info.reason.empty() ? text : text + ": " + state_info.format_detail(vf, port);
}

}  // namespace madtun
