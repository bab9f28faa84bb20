#include "cli/guest_process.hpp"

namespace madtun {

int run_exec(const Invocation& invocation) {
  const std::vector<VfDetails> vfs = get_running_vfs(invocation, invocation.operands.front());
  std::ranges::for_each(vfs, warn_unless_active);
  exec_as_guest(invocation, vfs, {invocation.operands.begin() + 1, invocation.operands.end()});
}

}  // namespace madtun
