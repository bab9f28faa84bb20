// Computes the ordered steps that configure a function. It does no I/O.
#pragma once

#include <string>
#include <vector>

#include "mad/pci_function.hpp"

namespace madtun {

struct FunctionStep {
  enum class Kind : uint8_t {
    disable_link,
    set_guid,
    set_mac,
    set_vlan,
    check_spoofing,
    enable_link,
    rebind
  };

  Kind kind;
  // The values of set_guid, set_mac and set_vlan.
  Guid guid;
  MacAddress mac{};
  Vlan vlan;

  bool operator==(const FunctionStep&) const = default;
};
using FunctionSteps = std::vector<FunctionStep>;

// Requires that find_configuration_error() returns nullopt. The link is enabled last, so a run that
// fails midway never enables a function with another tenant's identity.
FunctionSteps plan_configuration(const FunctionState& function, const FunctionSettings& settings);
// For a function that no longer belongs to a VF. If it is in use, only its link is disabled.
FunctionSteps plan_reset(const FunctionState& function);

// Returns a description, such as "set VLAN 100".
std::string to_string(const FunctionStep& step);

}  // namespace madtun
