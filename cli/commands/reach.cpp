#include "control/reach.hpp"

#include "cli/command.hpp"
#include "cli/table.hpp"

namespace madtun {
namespace {

void print_path(const PathStatus& path) {
  std::println("from: {}, LID {}\nto:   {}, LID {}\npath: P_Key {}, SL {}, MTU {}, {} Gb/s",
               to_string(path.sgid), path.slid.value(), to_string(path.dgid), path.dlid.value(),
               to_string(path.pkey), path.sl, format_cell(path.mtu),
               path.rate_gbps ? std::format("{:g}", *path.rate_gbps) : "-");
}

void print_reach(const ReachReply& reply, const std::string& peer) {
  if (reply.reachable) {
    std::println("{} can reach {}", reply.vf, peer);
  } else if (reply.result == ReachReason::kUnknown) {
    std::println("it is unknown whether {} can reach {}", reply.vf, peer);
  } else if (reply.path) {
    std::println("{} has a path to {}, but cannot connect to it", reply.vf, peer);
  } else {
    std::println("{} cannot reach {}", reply.vf, peer);
  }
  if (reply.path) print_path(*reply.path);
  for (const ReachReason& reason : reply.reasons)
    std::println("reason: {}: {}\nremedy: {}", reason.reason, reason.detail, reason.remedy);
}

}  // namespace

int run_reach(const Invocation& invocation) {
  const std::string& peer = invocation.operands.back();
  const auto reply = invocation.send_request(
      ReachRequest{invocation.operands.front(), parse_peer_argument("PEER", peer)});
  if (!invocation.print_json_if_requested(reply)) print_reach(reply, peer);
  return reply.reachable ? 0 : 1;
}

}  // namespace madtun
