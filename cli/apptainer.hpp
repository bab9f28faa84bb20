// The variables that pass a guest's VFs on to the Apptainer containers that it starts.
#pragma once

#include "cli/guest_process.hpp"
#include "guest/sysfs/expose_vfs.hpp"

namespace madtun {

// A container gets what a CDI device gives it. It also gets each of `host_paths` at the same path.
void add_apptainer_variables(Environment& environment, const std::vector<GuestVf>& vfs,
                             bool has_rdma_cm, const std::vector<std::string>& host_paths);

}  // namespace madtun
