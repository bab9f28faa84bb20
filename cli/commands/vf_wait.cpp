#include "cli/commands/vf_wait.hpp"

#include <algorithm>
#include <chrono>

namespace madtun {

std::vector<VfDetails> wait_until_active(const Invocation& invocation,
                                         const std::vector<std::string>& names, bool fail_fast) {
  const Time deadline = Clock::now() + invocation.get_value<Duration>("timeout");
  // The request is repeated only if a VF's state changes between the wait's end and the reply.
  for (;;) {
    const auto timeout =
        std::max(std::chrono::ceil<Milliseconds>(deadline - Clock::now()), Milliseconds::zero());
    const VfWaitRequest request{names, static_cast<uint32_t>(timeout.count()), fail_fast};
    const auto reply =
        parse_message<VfWaitReply>(invocation.start_request(request).read_result(timeout));
    const bool has_timed_out = Clock::now() >= deadline;
    std::string errors;
    for (const VfDetails& vf : reply.vfs) {
      if (vf.state == "active") continue;
      if (has_timed_out) {
        errors += "vf " + vf.name + " is still " + vf.format_state() + "\n";
      } else if (fail_fast && vf.reason != "registering") {
        errors += "vf " + vf.name + " is " + vf.format_state() + "\n";
      }
    }
    if (!errors.empty()) invocation.fail_with_result(reply, {Failure::kNotActive, errors});
    if (std::ranges::all_of(reply.vfs, [](const VfDetails& vf) { return vf.state == "active"; }))
      return reply.vfs;
  }
}

int run_vf_wait(const Invocation& invocation) {
  invocation.print_json_if_requested(
      VfWaitReply{wait_until_active(invocation, invocation.operands, /*fail_fast=*/false)});
  return 0;
}

}  // namespace madtun
