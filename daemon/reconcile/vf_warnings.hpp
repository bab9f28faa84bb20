// Detects the VFs that a command has stored, but that cannot carry traffic as configured.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "daemon/port/port_set.hpp"
#include "daemon/runtime/worker.hpp"

namespace madtun {

// Returns a warning for each VF in `names` that has no P_Key, has one that its port lacks, or will
// get no slot in the port's GUID table. It does not wait for the SA. Call it in a job of `worker`.
std::vector<std::string> collect_vf_warnings(const std::set<std::string>& names,
                                             const PortSet& ports, Worker& worker);

}  // namespace madtun
