// The request of `madtun pci list` and `madtun pci apply`.
#pragma once

#include <vector>

#include "control/protocol.hpp"
#include "mad/ids.hpp"

namespace madtun {

struct FunctionStatus {
  std::string vf, address;
  // The configured values.
  std::optional<Guid> wanted_guid;
  std::optional<Vlan> wanted_vlan;
  // The kernel's state. If `fault` is set, the fields after it are null.
  OptionalText fault, interface;
  std::optional<uint32_t> index;
  OptionalText driver;
  std::optional<bool> in_use;
  std::optional<Guid> guid;
  std::optional<Vlan> vlan;
  std::optional<bool> link_enabled;
  OptionalText mac;
  MADTUN_FIELDS(vf, address, wanted_guid, wanted_vlan, fault, interface, index, driver, in_use,
                guid, vlan, link_enabled, mac)
};

struct FunctionList {
  std::vector<FunctionStatus> functions;
  MADTUN_FIELDS(functions)
};

// The service rereads the functions, so the VF states are current when it replies.
struct PciListRequest {
  MADTUN_REQUEST("pci list", FunctionList)
};

}  // namespace madtun
