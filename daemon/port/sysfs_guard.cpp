#include "daemon/port/sysfs_guard.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <filesystem>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "control/protocol.hpp"
#include "guest/sysfs/device_tree.hpp"
#include "os/thread.hpp"

namespace madtun {
namespace {

// `flags` are added to LOCK_EX. Returns an empty Fd on failure.
Fd lock_sysfs_files(const std::string& runtime_dir, int flags) {
  const std::string path = runtime_dir + "/sysfs.lock";
  Fd file(open(path.c_str(), O_RDONLY | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0600));
  return file && flock(file.get(), LOCK_EX | flags) == 0 ? std::move(file) : Fd();
}

void mark_ports_down(const std::string& runtime_dir, int lock_flags) {
  const Fd lock = lock_sysfs_files(runtime_dir, lock_flags);
  if (!lock) return;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(runtime_dir + "/vf", error), end; entry != end;
       entry.increment(error)) {
    const VfTree tree(get_vf_socket_path(runtime_dir, entry->path().filename()));
    try {
      tree.mark_port_down();
    } catch (const std::runtime_error&) {
      tree.remove();  // The file system may be full. A missing device is not reported as active.
    }
  }
}

// The child inherits no descriptor but the pipe, so it holds neither a lock nor a socket. It has a
// separate session and name, so that a signal to the service's process group or name spares it.
[[noreturn]] void run_guard_process(const std::string& runtime_dir, int pipe_fd) noexcept {
  setsid();
  prctl(PR_SET_NAME, "madtun-sysfs");
  dup2(pipe_fd, STDIN_FILENO);
  closefrom(STDOUT_FILENO);
  wait_for_events(STDIN_FILENO, POLLIN, std::chrono::steady_clock::time_point::max());
  mark_ports_down(runtime_dir, 0);
  _exit(0);
}

}  // namespace

SysfsGuard::SysfsGuard(std::string runtime_dir)
    : runtime_dir_(std::move(runtime_dir)), lock_(lock_sysfs_files(runtime_dir_, 0)) {
  if (!lock_) throw_errno("cannot lock " + runtime_dir_ + "/sysfs.lock");
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) < 0) throw_errno("cannot create a pipe");
  const Fd read_end(ends[0]);
  pipe_ = Fd(ends[1]);
  const BlockedSignals blocked_signals;  // systemd sends SIGTERM once the service has died.
  child_ = fork();
  if (child_ < 0) throw_errno("cannot start the process madtun-sysfs");
  if (child_ == 0) run_guard_process(runtime_dir_, read_end.get());
}

SysfsGuard::~SysfsGuard() {
  kill(child_, SIGKILL);
  waitpid(child_, nullptr, 0);
  lock_ = Fd();
  // If runtime_dir_ was replaced, another service may hold the lock at that path.
  mark_ports_down(runtime_dir_, LOCK_NB);
}

}  // namespace madtun
