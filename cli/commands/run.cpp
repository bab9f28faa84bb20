// `madtun run` leases VFs to its own process, and then replaces that process with the command.
// Signals, job control and the exit status therefore need no forwarding.
#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>

#include "cli/changes.hpp"
#include "cli/commands/vf_wait.hpp"
#include "cli/guest_process.hpp"
#include "config/value.hpp"
#include "os/pidfd.hpp"

namespace madtun {
namespace {

// Keeps only `fifo` open, until `pidfd` is readable. `fifo` must have the lower number.
[[noreturn]] void hold_lease(const Fd& fifo, const Fd& pidfd) {
  prctl(PR_SET_NAME, "madtun-lease");
  std::ignore = chdir("/");
  dup2(fifo.get(), 0);
  dup2(pidfd.get(), 1);
  closefrom(2);
  wait_for_events(1, POLLIN, kNever);
  _exit(0);
}

// Starts the process that keeps the lease's FIFO open; see daemon/state/lease_table.hpp. The
// command cannot do that itself: it may close its descriptors, or pass them to a process that
// outlives it. The holder is not a child of the command, and blocks all signals.
void start_lease_holder(const std::string& path) {
  const Fd fifo(open(path.c_str(), O_RDWR | O_CLOEXEC), "cannot open " + path);
  const Fd pidfd = open_pidfd(getpid());
  if (!pidfd) throw_errno("pidfd_open");
  const pid_t child = fork();
  if (child < 0) throw_errno("fork");
  if (child == 0) {
    sigset_t signals;
    sigfillset(&signals);
    pthread_sigmask(SIG_SETMASK, &signals, nullptr);
    setsid();
    const pid_t holder = fork();
    if (holder == 0) hold_lease(fifo, pidfd);
    _exit(holder < 0 ? 1 : 0);
  }
  int status = 0;  // It stays zero if SIGCHLD is ignored.
  waitpid(child, &status, 0);
  if (status != 0) throw std::runtime_error("cannot start the process that holds " + path);
}

}  // namespace

int run_run(const Invocation& invocation) {
  const VfLeaseRequest request{invocation.has_option("name")
                                   ? invocation.get_text("name")
                                   : std::format("run-{:08x}", generate_random_bits() & UINT32_MAX),
                               get_key_settings(invocation)};
  const VfLease lease = invocation.send_request(request);
  start_lease_holder(lease.fifo);
  const std::vector<VfDetails> vfs = wait_until_active(invocation, lease.vfs, /*fail_fast=*/true);
  std::ranges::for_each(lease.warnings, print_warning);
  setenv("MADTUN_VF_NAMES", join_strings(lease.vfs, ",").c_str(), 1);
  exec_as_guest(invocation, vfs, invocation.operands);
}

}  // namespace madtun
