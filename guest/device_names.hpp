// The names of a guest's VFs. The library, sysfs and the agent all derive them here, so they agree.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "guest/link.hpp"

namespace madtun {

// A guest's VFs, in order. An entry is empty if nothing is known of that VF.
using AdapterList = std::vector<std::optional<Adapter>>;

inline std::string make_default_device_name(size_t index) {
  return "madtun" + std::to_string(index);
}

// Gives each result of make_vf_adapter() a unique pair of name and port number, using the first
// that applies:
//
// 1. Its `device_name`, unless that is the default.
// 2. With `rdma_cm`, those of its physical port. Only then can two VFs be ports of one device.
// 3. The default name for its index, or the next one that is free.
//
// A `device_name` is not used if it is in `reserved_names`, belongs to an earlier VF, or is the
// name of another VF's adapter. Returns a description of the first such conflict, or "".
std::string assign_device_names(AdapterList& adapters, std::set<std::string> reserved_names = {});

}  // namespace madtun
