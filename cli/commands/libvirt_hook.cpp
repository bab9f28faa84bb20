#include "cli/commands/libvirt_hook.hpp"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

namespace madtun {

void copy_suspension_to_domain(const Invocation& invocation) {
  // The hook sets the variable to an empty string, since a hook that calls libvirt deadlocks.
  const char* const configured_path = std::getenv("MADTUN_LIBVIRT_HOOK");
  std::string hook = configured_path ? configured_path : "/etc/libvirt/hooks/qemu.d/madtun";
  if (hook.empty() || (access(hook.c_str(), F_OK) < 0 && errno == ENOENT)) return;
  std::string name = invocation.operands.front();
  const VfDetails vf = invocation.send_request(VfShowRequest{.vf = name, .even_set_aside = true});
  if (!vf.managed_by.value_or("").starts_with("libvirt:")) return;

  setenv("MADTUN_RUNTIME_DIR", invocation.runtime_dir.c_str(), /*overwrite=*/1);
  std::string option = "--copy-suspension";
  const std::array<char*, 4> args{hook.data(), option.data(), name.data(), nullptr};
  pid_t pid = 0;
  int wait_status = 0;
  if (posix_spawn(&pid, hook.c_str(), nullptr, nullptr, args.data(), environ) != 0 ||
      waitpid(pid, &wait_status, 0) < 0 || wait_status != 0) {
    throw std::runtime_error(std::format(
        "vf {} is {} on this host, but {} could not record that in its domain, so a migration "
        "would undo it; repeat the command as root, on the host where the domain now runs",
        name, vf.suspended ? "suspended" : "resumed", hook));
  }
}

}  // namespace madtun
