#include "daemon/api/requests.hpp"

namespace madtun {

void dispatch_request(Daemon& daemon, Worker& worker, const Json& json,
                      const ControlConnectionPtr& client) {
  const std::string command = parse_message<RequestHeader>(json).command;
  const auto dispatch_if_matching = [&]<class Request>(Request request) {
    if (Request::kCommand != command) return false;
    if (!is_allowed_for<Request>(client->role)) {
      throw Failure(Failure::kPermissionDenied,
                    "this role may not use the command \"" + command +
                        "\"; run it as root, or as a member of madtund's control_group");
    }
    request = parse_message<Request>(json);
    if constexpr (requires(const SnapshotReader& reader) { handle_query(reader, request); }) {
      const auto start_query = [&daemon, &worker, request](const ControlConnectionPtr& requester) {
        worker.post(requester,
                    [reader = SnapshotReader(daemon, worker, requester->scope), request] {
                      const typename Request::Reply reply = handle_query(reader, request);
                      return Json(reply);
                    });
      };
      if constexpr (requires { defer_query(daemon, request, client, start_query); }) {
        defer_query(daemon, request, client, start_query);
      } else {
        start_query(client);
      }
    } else {
      handle_command(daemon, request, client);
    }
    return true;
  };
  if (std::apply(
          [&](auto&&... requests) { return (dispatch_if_matching(std::move(requests)) || ...); },
          Requests()))
    return;
  throw Failure(Failure::kUnsupported,
                "madtund does not support the command \"" + command +
                    "\"; check that the versions of madtun and madtund match");
}

}  // namespace madtun
