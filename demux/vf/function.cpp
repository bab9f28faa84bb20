#include "demux/vf/function.hpp"

#include "mad/text.hpp"

namespace madtun {
namespace {

std::string format_vlan(Vlan vlan) {
  return vlan ? "VLAN " + std::to_string(vlan.value()) : "no VLAN";
}

// The checks are in the order in which `madtun pci apply` corrects the settings.
FunctionVerdict check_settings(const FunctionState& function, const FunctionSettings& expected) {
  using enum InactiveReason;
  const auto make_verdict = [&](InactiveReason reason, const std::string& description) {
    std::string fix =
        find_configuration_error(function, expected) ? "stop the guest that uses it, and " : "";
    fix += "run as root: madtun pci apply";
    return FunctionVerdict{{function.address + " " + description, fix}, reason};
  };
  const std::string cause = ": the function is not configured yet, or another tool changed it";
  if (function.is_ethernet()) {
    if (function.vlan != expected.vlan) {
      return make_verdict(function_vlan_changed, "has " + format_vlan(function.vlan) +
                                                     ", and the VF " + format_vlan(expected.vlan) +
                                                     cause);
    }
    if (function.mac != select_mac(function, expected)) {
      return make_verdict(
          function_mac_missing,
          function.mac == MacAddress()
              ? "has no MAC address, so spoof checking drops all that it sends"
              : "has the MAC address " + format_mac(function.mac) + " of another VF");
    }
    if (!function.checks_spoofing)
      return make_verdict(function_spoof_check_off, "has spoof checking off");
  } else if (function.has_no_guid()) {
    return make_verdict(function_guid_zero, "has no GUID, which is the default for a new function");
  } else if (!function.has_guid(expected.guid)) {
    const bool is_port_guid_wrong = function.port_guid != expected.guid;
    return make_verdict(function_guid_changed,
                        (is_port_guid_wrong ? "has port GUID " + to_string(function.port_guid)
                                            : "has node GUID " + to_string(function.node_guid)) +
                            ", and the VF " + to_string(expected.guid) + cause);
  }
  if (function.is_link_disabled)
    return make_verdict(function_link_disabled, "has its link disabled");
  if (function.has_stale_driver()) {
    const std::string description =
        function.is_ethernet()
            ? "MAC address, but its driver uses " + format_mac(*function.driver_mac)
            : "GUID, but its driver still uses " + to_string(*function.driver_guid);
    return make_verdict(function_needs_rebind,
                        "has its " + description + " until it is bound again");
  }
  return {};
}

}  // namespace

FunctionVerdict check_function_on_host(const Vf& vf, const Port& port) {
  using enum InactiveReason;
  const FunctionState& function = vf.function;
  if (!vf.policy.has_function()) return {};
  if (function.address != vf.policy.pci) return {{}, registering};
  if (const auto error = find_compatibility_error(function, vf.policy.get_function_settings())) {
    return {*error, function.exists ? function_unusable : function_missing};
  }
  if (function.link_layer != port.link_layer) {
    return {{function.address + " and the VF's port have different link layers",
             "assign the VF to a [port] whose device is " + function.physical_function},
            function_unusable};
  }
  return check_settings(function, vf.policy.get_function_settings());
}

FunctionVerdict check_function_in_sa(const Vf& vf, const Port& port) {
  using enum InactiveReason;
  if (!vf.policy.has_function() || port.is_roce()) return {};
  if (!vf.function_sa_status) return {{}, registering};
  const std::string guid = to_string(vf.policy.guid);
  if (!vf.function_sa_status->is_known) {
    const bool has_no_driver = !vf.function.has_host_driver && !vf.function.is_in_use;
    return {
        {"the SM has no record of the function's GUID " + guid,
         std::string(has_no_driver ? "start its guest, since no driver is active yet; and " : "") +
             "use an SM that activates virtual ports, such as NVIDIA's with virt_enabled 2, "
             "which upstream OpenSM does not"},
        function_guid_unknown};
  }
  std::string pkey_list;
  for (const Pkey pkey : vf.function_sa_status->missing_pkeys) {
    pkey_list += (pkey_list.empty() ? "" : ", ") + to_string(pkey);
  }
  if (pkey_list.empty()) return {};
  return {{"the SM has not given the function P_Key " + pkey_list,
           "add " + guid + " to the partition in the SM, with the line that madtun doctor prints"},
          function_pkey_missing};
}

}  // namespace madtun
