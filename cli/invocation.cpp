#include <unistd.h>

#include <filesystem>
#include <system_error>

#include "cli/command.hpp"
#include "tunnel/guest_end.hpp"

namespace madtun {
namespace {

struct PrintedFailure : Failure {
  explicit PrintedFailure(const Failure& failure) : Failure(failure) {}
};

// A VF's owner may have access only to the VF's socket, which is sufficient for a guest.
VfDetails query_vf_socket(const std::string& runtime_dir, const std::string& name) {
  VfDetails vf;
  vf.name = name;
  vf.socket = get_vf_socket_path(std::filesystem::absolute(runtime_dir), name);
  try {
    GuestEnd guest_end(*vf.socket, TransportKind::stream);
    guest_end.wait_until_ready(Clock::now() + 5s);
    const Port& port = guest_end.get_port();
    vf.state = port.is_active() ? "active" : port.state == LinkState::down ? "down" : "pending";
    if (!port.is_active()) vf.detail = "the host's operator can see why with madtun status";
    vf.rdma_cm = port.physical.has_value();
    return vf;
  } catch (const std::system_error& error) {
    if (error.code() == std::errc::connection_refused) throw make_not_running_error(runtime_dir);
    if (error.code() == std::errc::no_such_file_or_directory) {
      throw Failure(Failure::kNotFound, "no VF is named \"" + name + "\"");
    }
    if (error.code() != std::errc::permission_denied) throw;
    throw Failure(Failure::kPermissionDenied,
                  error.what() + ("; run this as the owner of vf " + name + ", or as root"));
  }
}

}  // namespace

std::string get_default_runtime_dir() {
  const char* const directory = std::getenv("MADTUN_RUNTIME_DIR");
  return directory != nullptr ? directory : kDefaultRuntimeDir;
}

void print_failure_as_json(const std::exception& error) {
  if (dynamic_cast<const PrintedFailure*>(&error) != nullptr) return;
  const bool is_usage = dynamic_cast<const UsageError*>(&error) != nullptr;
  // One line, so that it is also valid at the end of a trace's JSON lines.
  std::print("{}", is_usage ? make_error_line(Failure(Failure::kUsage, error.what()))
                            : make_error_line(error));
}

void Invocation::fail_with_result(Json result, const Failure& failure) const {
  result.update(make_error_object(failure));
  print_json_if_requested(result);
  throw PrintedFailure(failure);
}

void print_warning(const std::string& message) {
  std::println(stderr, "madtun: warning: {}", message);
}

void flush_stdout() {
  if (std::fflush(stdout) != 0) throw_errno("cannot write to standard output");
}

std::string read_input(const std::string& path, size_t max_size) {
  const std::string error_prefix = "cannot read " + (path == "-" ? "standard input" : path);
  const std::unique_ptr<FILE, int (*)(FILE*)> file(
      path == "-" ? fdopen(dup(STDIN_FILENO), "r") : std::fopen(path.c_str(), "re"), std::fclose);
  if (!file) throw_errno(error_prefix);
  std::string content(max_size, '\0');
  content.resize(std::fread(content.data(), 1, max_size, file.get()));
  if (std::ferror(file.get()) != 0) throw_errno(error_prefix);
  return content;
}

void warn_unless_active(const VfDetails& vf) {
  if (vf.state != "active") print_warning("vf " + vf.name + " is " + vf.format_state());
}

VfDetails Invocation::get_running_vf() const {
  VfDetails vf;
  try {
    vf = send_request(VfShowRequest{operands.front()});
  } catch (const Failure& failure) {
    if (failure.code != Failure::kPermissionDenied) throw;
    return query_vf_socket(runtime_dir, operands.front());
  }
  if (!vf.socket) throw std::runtime_error("madtund reported no socket for vf " + operands.front());
  return vf;
}

bool Invocation::print_json_if_requested(const Json& result) const {
  if (has_option("json"))
    std::println("{}", result.dump(2, ' ', false, Json::error_handler_t::replace));
  return has_option("json");
}

}  // namespace madtun
