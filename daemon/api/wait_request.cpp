// The wait of `madtun vf wait` and `madtun run`.
#include "daemon/api/requests.hpp"

namespace madtun {

// Returns whether the reply is due. It is at once for an unknown name, which is an error.
static bool is_wait_over(const Daemon& daemon, const VfWaitRequest& request) {
  bool are_all_active = true;
  for (const std::string& name : request.vfs) {
    const auto location = daemon.find_vf(name);
    if (location && location->vf.inactive_reason == InactiveReason::none) continue;
    are_all_active = false;
    if (location) {
      if (request.fail_fast && location->vf.inactive_reason != InactiveReason::registering)
        return true;
    } else if (daemon.get_config().invalid_vfs.contains(name)) {
      if (request.fail_fast) return true;
    } else if (daemon.get_config().find_vf(name) == nullptr) {
      return true;
    }
  }
  return are_all_active;
}

void defer_query(Daemon& daemon, const VfWaitRequest& request, const ControlConnectionPtr& client,
                 WaitingClients::Handler start_query) {
  daemon.get_waiting_clients().add_waiter(
      client, [&daemon, request] { return is_wait_over(daemon, request); },
      Clock::now() + Milliseconds(request.timeout_ms), std::move(start_query));
}

VfWaitReply handle_query(const SnapshotReader& reader, const VfWaitRequest& request) {
  VfWaitReply reply;
  for (const std::string& name : request.vfs)
    reply.vfs.push_back(handle_query(reader, VfShowRequest{.vf = name, .even_set_aside = true}));
  return reply;
}

}  // namespace madtun
