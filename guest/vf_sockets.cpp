#include "guest/vf_sockets.hpp"

#include <fcntl.h>
#include <sys/auxv.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <stdexcept>

#include "os/fd.hpp"

namespace madtun {
namespace {

std::vector<std::string> read_socket_list_file() {
  const Fd file(open(kSocketListFile, O_RDONLY | O_CLOEXEC));
  std::string text;
  std::array<char, 1024> buffer{};
  for (ssize_t size = 0; file && (size = read(file.get(), buffer.data(), buffer.size())) > 0;) {
    text.append(buffer.data(), size);
  }
  if (text.ends_with('\n')) text.pop_back();
  return parse_socket_list(text);
}

}  // namespace

std::string format_socket_list(const std::vector<std::string>& sockets) {
  std::string text;
  for (const std::string& socket : sockets) text += (text.empty() ? "" : ":") + socket;
  if (parse_socket_list(text) == sockets) return text;
  throw std::runtime_error("\"" + text + "\" is not valid as " + kSocketVariable +
                           "; expected absolute paths that do not contain \":/\"");
}

std::vector<std::string> parse_socket_list(std::string_view text) {
  std::vector<std::string> sockets;
  while (!text.empty()) {
    const std::string socket(text.substr(0, text.find(":/")));
    if (!socket.empty() && !std::ranges::contains(sockets, socket)) sockets.push_back(socket);
    text.remove_prefix(std::min(socket.size() + 1, text.size()));
  }
  return sockets;
}

std::vector<std::string> list_vf_sockets() {
  // The library also reaches set-user-ID programs, whose caller must not choose the socket.
  const char* const variable = getauxval(AT_SECURE) == 0 ? std::getenv(kSocketVariable) : nullptr;
  std::vector<std::string> from_variable = parse_socket_list(variable != nullptr ? variable : "");
  std::vector<std::string> from_file = read_socket_list_file();
  const auto is_in_file = [&](const std::string& socket) {
    return std::ranges::contains(from_file, socket);
  };
  if (!std::ranges::all_of(from_variable, is_in_file)) return from_variable;
  if (from_file.empty()) throw std::runtime_error("no VF is selected: MADTUN_SOCKET is not set");
  return from_file;
}

}  // namespace madtun
