// The client side of the control socket. Every failure is an exception with a one-line message.
#pragma once

#include <functional>
#include <optional>
#include <stdexcept>
#include <vector>

#include "control/failure.hpp"
#include "control/messages.hpp"
#include "mad/time.hpp"
#include "os/fd.hpp"

namespace madtun {

// The request timed out, or the service stopped before it replied.
struct NoReplyError : Failure {
  explicit NoReplyError(const std::string& message) : Failure(kNoAnswer, message) {}
};

Failure make_not_running_error(const std::string& runtime_dir);

class ControlClient {
 public:
  // Sends the request in this user's most privileged role that allows it. A stopped or unresponsive
  // service is reported within seconds. `version_suffix` is kVersionSuffix, or empty to accept any
  // version.
  template <class Request>
  ControlClient(std::string runtime_dir, const Request& request, const std::string& body = "",
                std::string_view version_suffix = "")
      : runtime_dir_(std::move(runtime_dir)) {
    std::vector<ClientRole> roles(std::from_range, kClientRoles);
    std::erase_if(roles, std::not_fn(is_allowed_for<Request>));
    socket_ = connect_with_first_role(roles);
    send_request(std::string(Request::kCommand).append(version_suffix), request, body);
  }

  // Waits for the reply, and returns its result. Throws a Failure if it is an error.
  // `wait_time` is the time for which the request asks the service to wait.
  Json read_result(Duration wait_time = {});
  // Appends the data that follows the result to `output`, waiting for some until `deadline`.
  // Returns false once the service has closed the socket.
  bool read_data(std::string& output, Time deadline);
  [[noreturn]] void throw_timeout() const;

 private:
  std::optional<Json> read_message(Time deadline);
  bool receive_data(std::string& output, Time deadline) const;
  void send_request(std::string_view command, const Json& fields, const std::string& body);
  Fd connect_with_first_role(const std::vector<ClientRole>& roles) const;

  std::string runtime_dir_;
  Duration timeout_ = 4s;
  Fd socket_;
  std::string receive_buffer_;
};

}  // namespace madtun
