// Sets the port state in every VF's sysfs files to DOWN when the service ends, even by SIGKILL.
//
// A child process waits for the end of a pipe that only the service has open. The files are written
// only under a lock, which the service holds while it runs, so the child never overwrites the
// states of the next service.
#pragma once

#include <sys/types.h>

#include <string>

#include "os/fd.hpp"

namespace madtun {

class SysfsGuard {
 public:
  // Blocks while the child of the previous service is writing.
  explicit SysfsGuard(std::string runtime_dir);
  SysfsGuard(const SysfsGuard&) = delete;
  SysfsGuard& operator=(const SysfsGuard&) = delete;
  // Terminates the child, and sets the states itself.
  ~SysfsGuard();

 private:
  std::string runtime_dir_;
  Fd lock_, pipe_;
  pid_t child_ = -1;
};

}  // namespace madtun
