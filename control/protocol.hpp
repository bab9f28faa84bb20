// The protocol between madtund and madtun: lines of JSON on the control socket.
//
// The client sends one request, {"command": NAME, ...}. The service replies {"result": ...} or
// {"error": TEXT, "code": CODE} and closes, except that a trace goes on with binary records. A
// request with "body_size" is followed by that many bytes, such as a file's, which are not JSON.
//
// Both programs use the plain structs of messages.hpp, and only json.hpp converts them. `madtun`
// requires a service of its own version (see kVersionSuffix). madtun-dra is deployed separately and
// accepts any version, and captures and claim records outlive a release. A reader therefore ignores
// an unknown field, and leaves a missing or null one at its default. In those files, and in the
// requests `status`, `vf add`, `vf set`, `vf show` and `vf del`, a field may be added but never
// changed.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <deque>
#include <exception>
#include <optional>
#include <string>
#include <tuple>

// Declares a message, whose JSON has these members under their names and in this order. A member
// named after a keyword ends in an underscore, which the JSON omits. A derived message declares its
// base as `Base`, and lists only its own members. The struct must be directly in namespace madtun,
// where ADL finds the conversions.
#define MADTUN_FIELDS(...)                                      \
  static constexpr std::string_view kFieldNames = #__VA_ARGS__; \
  auto fields() { return std::tie(__VA_ARGS__); }               \
  auto fields() const { return std::tie(__VA_ARGS__); }

// Declares the request for `command`, whose reply has the type `Result`.
#define MADTUN_REQUEST(command, Result, ...)            \
  static constexpr std::string_view kCommand = command; \
  using Reply = Result;                                 \
  MADTUN_FIELDS(__VA_ARGS__)

namespace madtun {

using Json = nlohmann::ordered_json;
using OptionalText = std::optional<std::string>;

inline constexpr const char* kDefaultRuntimeDir = "/run/madtun";

inline constexpr size_t kMaxRequestBody = size_t{16} << 20;

// A client's permissions. Each role has a separate socket. File permissions enforce the first two
// roles, and the service checks an owner's credentials.
enum class ClientRole : uint8_t { control, monitor, owner };
inline constexpr ClientRole kClientRoles[] = {ClientRole::control, ClientRole::monitor,
                                              ClientRole::owner};

// A request requires ClientRole::control unless it has this macro. Such a request must not change
// state, send MADs or expose a tenant's MADs.
#define MADTUN_OPEN_TO_MONITORS static constexpr bool kIsOpenToMonitors = true;
// The handler of such a request must confine its reply and its errors to the client's VfScope.
#define MADTUN_OPEN_TO_OWNERS static constexpr bool kIsOpenToOwners = true;

template <class Request>
constexpr bool is_allowed_for(ClientRole role) {
  if (role == ClientRole::owner) return requires { requires Request::kIsOpenToOwners; };
  return role == ClientRole::control || requires { requires Request::kIsOpenToMonitors; };
}

inline std::string get_control_socket_path(const std::string& runtime_dir,
                                           ClientRole role = ClientRole::control) {
  constexpr const char* kFileNames[] = {"/control.sock", "/monitor.sock", "/owner.sock"};
  return runtime_dir + kFileNames[static_cast<size_t>(role)];
}

// Each VF has a separate directory, so that a container can mount one VF and still find the new
// socket after a restart of the service.
inline std::string get_vf_socket_path(const std::string& runtime_dir, const std::string& vf) {
  return runtime_dir + "/vf/" + vf + "/madtun.sock";
}

// Never throws: invalid UTF-8 is replaced.
std::string to_json_line(const Json& message);
std::string make_result_line(const Json& result);
Json make_error_object(const std::exception& error);
std::string make_error_line(const std::exception& error);

// A potentially long list in a message. A deque never reallocates, which would delay routing.
template <class Row>
using Rows = std::deque<Row>;

// An empty string, or an identifier that is zero, is null in a message.
inline OptionalText to_optional_text(std::string_view text) {
  return text.empty() ? OptionalText() : OptionalText(text);
}
template <class Id>
std::optional<Id> to_optional_id(const Id& id) {
  return id ? std::optional(id) : std::nullopt;
}

}  // namespace madtun
