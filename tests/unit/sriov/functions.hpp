// The states of correctly configured functions.
#pragma once

#include "mad/pci_function.hpp"

namespace madtun {

inline constexpr const char* kFunctionAddress = "0000:03:00.2";

inline FunctionState make_infiniband_function(Guid guid) {
  return {.address = kFunctionAddress,
          .exists = true,
          .node_guid = guid,
          .port_guid = guid,
          .driver = "mlx5_core",
          .has_host_driver = true,
          .driver_guid = guid};
}

inline FunctionState make_ethernet_function(Vlan vlan) {
  return {.address = kFunctionAddress,
          .exists = true,
          .link_layer = LinkLayer::ethernet,
          .mac = {0x52, 0x54, 0, 0, 0, 1},  // As libvirt sets it.
          .vlan = vlan,
          .checks_spoofing = true};
}

inline FunctionState make_passed_through(FunctionState function) {
  function.driver = "vfio-pci";
  function.has_host_driver = false;
  function.driver_guid.reset();
  function.driver_mac.reset();
  function.is_in_use = true;
  return function;
}

}  // namespace madtun
