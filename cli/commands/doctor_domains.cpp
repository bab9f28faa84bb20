// Checks that the QEMU of each running libvirt domain can connect to its VF.
//
// When a domain starts, libvirt chowns the socket to QEMU's user, so a VF works with any `owner`.
// But the service recreates the socket at each start, and then only `owner` applies. The PIDs come
// from libvirt's files, since any user could start a process that resembles QEMU, and the suggested
// fix would then give that user the VF.
#include <boost/algorithm/string/replace.hpp>
#include <sys/stat.h>

#include <filesystem>
#include <fstream>
#include <iterator>
#include <set>
#include <sstream>

#include "cli/commands/doctor.hpp"
#include "config/owner.hpp"
#include "os/printable.hpp"

namespace madtun {
namespace {

// Returns the numbers on the line of /proc/PID/status with `label`, such as "Groups:".
std::set<uint32_t> read_process_ids(const std::filesystem::path& process, std::string_view label) {
  std::ifstream status(process / "status");
  for (std::string line; std::getline(status, line);) {
    if (!line.starts_with(label)) continue;
    std::istringstream numbers(line.substr(label.size()));
    return {std::istream_iterator<uint32_t>(numbers), {}};
  }
  return {};
}

// Returns the process's chardev paths that have the file name of a VF socket.
std::vector<std::filesystem::path> find_vf_sockets(const std::filesystem::path& process) {
  constexpr std::string_view kPathPrefix = ",path=";
  const std::string suffix =
      "/" + std::filesystem::path(get_vf_socket_path("", "")).filename().string();
  std::vector<std::filesystem::path> sockets;
  std::ifstream arguments(process / "cmdline");
  for (std::string argument; std::getline(arguments, argument, '\0');) {
    const size_t start = argument.find(kPathPrefix), end = argument.find(suffix, start);
    if (!argument.starts_with("socket,") || end == std::string::npos) continue;
    const size_t first = start + kPathPrefix.size();
    sockets.emplace_back(boost::replace_all_copy(argument.substr(first, end - first), ",,", ",") +
                         suffix);
  }
  return sockets;
}

std::optional<CheckResult> check_owner(const VfDetails& vf, const std::string& domain,
                                       const std::filesystem::path& process) {
  struct stat socket{}, directory{};  // The directory belongs to the service's user.
  const std::set<uint32_t> users = read_process_ids(process, "Uid:");
  if (users.empty() || stat(vf.socket->c_str(), &socket) < 0 ||
      stat(std::filesystem::path(*vf.socket).parent_path().c_str(), &directory) < 0) {
    return std::nullopt;
  }
  std::set<uint32_t> groups = read_process_ids(process, "Groups:");
  groups.merge(read_process_ids(process, "Gid:"));
  const uid_t user = *users.rbegin();
  const Owner owner = vf.asked.contains("owner") ? resolve_owner(vf.asked.at("owner")) : Owner();
  if (user == 0 || user == owner.user.value_or(directory.st_uid) ||
      (owner.group && groups.contains(*owner.group))) {
    return std::nullopt;
  }
  const std::string name = to_optional_text(get_user_name(user)).value_or(std::to_string(user));
  const bool is_disconnected = socket.st_uid != user;
  return CheckResult{
      "vf " + vf.name, "owner", is_disconnected ? CheckResult::kProblem : CheckResult::kWarning,
      std::format("the QEMU of domain {} runs as {}, who {}",
                  madtun::escape_control_characters(domain), name,
                  is_disconnected
                      ? "may not open the VF's socket"
                      : "is not the VF's owner, and will be disconnected when madtund restarts"),
      vf.origin == "stored"
          ? std::format("madtun vf set {} --owner {}", vf.name, name)
          : std::format("set owner = \"{}\" in {}, and run madtun reload", name, vf.defined_in)};
}

}  // namespace

CheckResults check_domains(const Invocation& invocation) {
  const std::filesystem::path root = get_host_root(invocation);
  CheckResults results;
  std::error_code ignored;
  for (const auto& file : std::filesystem::directory_iterator(root / "run/libvirt/qemu", ignored)) {
    if (file.path().extension() != ".pid") continue;
    const std::filesystem::path process = root / "proc" / read_first_line(file);
    for (const std::filesystem::path& socket : find_vf_sockets(process)) {
      try {
        const VfDetails vf =
            invocation.send_request(VfShowRequest{socket.parent_path().filename()});
        // The directories are compared, since equivalent() fails for sockets.
        const auto directory = std::filesystem::path(vf.socket.value_or("")).parent_path();
        if (!std::filesystem::equivalent(directory, socket.parent_path(), ignored)) continue;
        if (auto result = check_owner(vf, file.path().stem(), process))
          results.push_back(std::move(*result));
        // The VF belongs to another service, or was just deleted.
      } catch (const std::runtime_error&) {
      }
    }
  }
  return results;
}

}  // namespace madtun
