// Notifies the libvirt hook of a change that must follow a domain to another host.
#pragma once

#include "cli/command.hpp"

namespace madtun {

// Has the hook copy the suspension state of the VF named by the first operand to its running
// domain. Does nothing unless the hook is installed and manages the VF. Throws if the hook fails.
void copy_suspension_to_domain(const Invocation& invocation);

}  // namespace madtun
