// Checks of the SR-IOV function that a VF represents.
//
// A failed check does not disable the VF's tunnel, which sends from the physical port, so the guest
// can still run diagnostics while the function is down.
#pragma once

#include "demux/vf/vf.hpp"

namespace madtun {

// `reason` is `none` if the check passed, and `registering` while its result is unknown.
struct FunctionVerdict : FunctionError {
  InactiveReason reason = InactiveReason::none;
};

// Checks `vf.function`, as read from the host's kernel. A VF with no function passes.
FunctionVerdict check_function_on_host(const Vf& vf, const Port& port);
// Checks the SA's records, which are queried only for an InfiniBand function that passes on the
// host.
FunctionVerdict check_function_in_sa(const Vf& vf, const Port& port);

}  // namespace madtun
