#include "sriov/plan.hpp"

#include "mad/text.hpp"

namespace madtun {

FunctionSteps plan_configuration(const FunctionState& function, const FunctionSettings& settings) {
  using enum FunctionStep::Kind;
  FunctionSteps steps;
  const MacAddress mac = select_mac(function, settings);
  const bool is_new =
      function.is_ethernet() ? function.mac != mac : !function.has_guid(settings.guid);
  if (function.is_ethernet()) {
    if (function.vlan != settings.vlan) steps.push_back({.kind = set_vlan, .vlan = settings.vlan});
    if (is_new) steps.push_back({.kind = set_mac, .mac = mac});
    if (!function.checks_spoofing) steps.push_back({check_spoofing});
    if (function.is_link_disabled) steps.push_back({enable_link});
  } else {
    // The SM reads a function's GUID when its link comes up.
    if (is_new && !function.is_link_disabled) steps.push_back({disable_link});
    if (is_new) steps.push_back({set_guid, settings.guid});
    if (is_new || function.is_link_disabled) steps.push_back({enable_link});
  }
  if (function.has_host_driver && (is_new || function.has_stale_driver())) {
    steps.push_back({rebind});
  }
  return steps;
}

FunctionSteps plan_reset(const FunctionState& function) {
  using enum FunctionStep::Kind;
  FunctionSteps steps;
  if (!function.is_link_disabled) steps.push_back({disable_link});
  if (function.is_in_use) return steps;
  if (function.vlan) steps.push_back({set_vlan});
  if (!function.has_no_guid()) steps.push_back({set_guid, kUnsetGuid});
  return steps;
}

std::string to_string(const FunctionStep& step) {
  const auto& [kind, guid, mac, vlan] = step;
  switch (kind) {
    case FunctionStep::Kind::disable_link:
      return "disable the link";
    case FunctionStep::Kind::set_guid:
      return guid == kUnsetGuid ? "clear the GUID" : "set GUID " + to_string(guid);
    case FunctionStep::Kind::set_mac:
      return "set MAC address " + format_mac(mac);
    case FunctionStep::Kind::set_vlan:
      return vlan ? "set VLAN " + std::to_string(vlan.value()) : "clear the VLAN";
    case FunctionStep::Kind::check_spoofing:
      return "turn on spoof checking";
    case FunctionStep::Kind::enable_link:
      return "enable the link";
    case FunctionStep::Kind::rebind:
      break;
  }
  return "bind the driver again";
}

}  // namespace madtun
