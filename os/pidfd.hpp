#pragma once

#include <sys/syscall.h>
#include <sys/types.h>
#include <unistd.h>

#include "os/fd.hpp"

namespace madtun {

// Returns a descriptor that is readable once the process has exited, or an empty Fd with errno set.
// It needs no permission, and no access to the process in /proc.
inline Fd open_pidfd(pid_t pid) { return Fd(static_cast<int>(syscall(SYS_pidfd_open, pid, 0))); }

}  // namespace madtun
