#include "control/client.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <system_error>

#include "os/unix_socket.hpp"

namespace madtun {

Failure make_not_running_error(const std::string& runtime_dir) {
  return {
      Failure::kNotRunning,
      "madtund is not running in " + runtime_dir +
          "; start it (systemctl start madtund), or specify its directory with --runtime-dir or "
          "$MADTUN_RUNTIME_DIR; if it runs and its socket was deleted, send it SIGHUP"};
}

Fd ControlClient::connect_with_first_role(const std::vector<ClientRole>& roles) const {
  for (const ClientRole role : roles) {
    try {
      return connect_to(get_control_socket_path(runtime_dir_, role));
    } catch (const std::system_error& error) {
      const int error_number = error.code().value();
      if (error_number == EAGAIN) throw_timeout();
      // The service of an earlier release has no socket for owners.
      if (role == ClientRole::owner && error_number == ENOENT) break;
      if (error_number != EACCES) throw make_not_running_error(runtime_dir_);
    }
  }
  throw Failure(Failure::kPermissionDenied,
                get_control_socket_path(runtime_dir_) +
                    ": Permission denied; run this as root, or as a member of madtund's "
                    "control_group" +
                    (std::ranges::contains(roles, ClientRole::monitor)
                         ? ", or of its monitor_group for read-only access"
                         : ""));
}

void ControlClient::send_request(std::string_view command, const Json& fields,
                                 const std::string& body) {
  constexpr size_t kBodyBytesPerSecond = 16 << 10;  // Processing time is proportional to body size.
  timeout_ += 1s * static_cast<int64_t>(body.size() / kBodyBytesPerSecond);
  Json request = {{"command", command}};
  request.update(fields);
  if (!body.empty()) request["body_size"] = body.size();
  const Time deadline = Clock::now() + timeout_;
  for (std::string line = to_json_line(request) + body; !line.empty();) {
    if (!wait_for_events(socket_.get(), POLLOUT, deadline)) throw_timeout();
    const ssize_t sent_size = send(socket_.get(), line.data(), line.size(), MSG_NOSIGNAL);
    if (sent_size < 0 && errno != EAGAIN) break;  // The service closed; its reply has the error.
    line.erase(0, std::max<ssize_t>(sent_size, 0));
  }
}

void ControlClient::throw_timeout() const {
  throw NoReplyError("madtund in " + runtime_dir_ +
                     " does not respond; see its log (journalctl -u madtund), or restart it");
}

std::optional<Json> ControlClient::read_message(Time deadline) {
  for (size_t search_offset = 0;;) {
    if (const size_t end = receive_buffer_.find('\n', search_offset); end != std::string::npos) {
      Json message = Json::parse(receive_buffer_.substr(0, end));
      receive_buffer_.erase(0, end + 1);
      return message;
    }
    search_offset = receive_buffer_.size();
    if (!receive_data(receive_buffer_, deadline)) return std::nullopt;
    if (receive_buffer_.size() == search_offset && Clock::now() >= deadline) throw_timeout();
  }
}

bool ControlClient::receive_data(std::string& output, Time deadline) const {
  constexpr size_t kMaxReadSize = size_t{256} << 10;
  if (!wait_for_events(socket_.get(), POLLIN, deadline)) return true;
  const size_t old_size = output.size();
  bool is_open = true;
  output.resize_and_overwrite(old_size + kMaxReadSize, [&](char* data, size_t /*capacity*/) {
    const ssize_t size = recv(socket_.get(), data + old_size, kMaxReadSize, 0);
    is_open = size > 0 || (size < 0 && errno == EAGAIN);
    return old_size + std::max<ssize_t>(size, 0);
  });
  return is_open;
}

bool ControlClient::read_data(std::string& output, Time deadline) {
  if (receive_buffer_.empty()) return receive_data(output, deadline);
  output += std::exchange(receive_buffer_, {});
  return true;
}

Json ControlClient::read_result(Duration wait_time) {
  std::optional<Json> reply = read_message(Clock::now() + timeout_ + wait_time);
  if (!reply) throw NoReplyError("madtund stopped before it replied; see its log");
  const auto error = parse_message<OptionalText>((*reply)["error"]);
  const auto code = parse_message<OptionalText>((*reply)["code"]);
  if (code == Failure::kUnsupported) {
    throw Failure(*code, "version mismatch: madtund in " + runtime_dir_ +
                             " is not this program's version, " MADTUN_VERSION
                             "; restart the service (systemctl restart madtund)");
  }
  if (error) throw Failure(code.value_or(Failure::kFailed), *error);
  return std::move((*reply)["result"]);
}

}  // namespace madtun
