// Prints a VM's devices for its VFs: each one's channel, and its SR-IOV function if it has one.
#pragma once

#include "cli/command.hpp"

namespace madtun {

void print_qemu_devices(const Invocation& invocation, const std::vector<VfDetails>& vfs);
void print_libvirt_devices(const std::vector<VfDetails>& vfs);

}  // namespace madtun
