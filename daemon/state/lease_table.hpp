// The leases of `madtun run`. A leased VF exists only as long as the process that requested it.
//
// The service that creates a lease watches that process through a pidfd. A later service cannot,
// since the PID may have been reused, and its sandbox hides /proc. So each lease also has a FIFO in
// runtime_dir, which a helper of the process keeps open until the process exits. A lease whose FIFO
// is missing or has no writer has expired. That is true of every lease after a reboot.
//
// Not thread-safe, and any call may block on the file system.
#pragma once

#include <sys/types.h>

#include <map>
#include <string>

#include "config/owner.hpp"
#include "config/stored_vfs.hpp"
#include "os/fd.hpp"

namespace madtun {

class LeaseTable {
 public:
  explicit LeaseTable(const std::string& runtime_dir) : directory_(runtime_dir + "/leases") {}

  // Readable from the expiry of a lease until retain_only() removes it. Any thread may poll it.
  int get_fd() const { return watched_set_.get_fd(); }

  // Returns the absolute path of the FIFO, which `operators` can open. `pid` is zero if the process
  // is not visible in this PID namespace.
  std::string create_lease(const std::string& lease, pid_t pid, const Owner& operators);
  // False for a VF with no lease. Starts to watch a lease that an earlier service created.
  bool has_expired(const StoredVf& vf);
  // Removes the leases that none of `vfs` has, with their FIFOs.
  void retain_only(const StoredVfs& vfs);

 private:
  Fd open_fifo(const std::string& lease) const;
  void watch_lease(const std::string& lease, Fd fd);

  std::string directory_;
  EpollSet watched_set_;
  std::map<std::string, Fd> watched_fds_;  // A pidfd or the FIFO, by lease name.
};

}  // namespace madtun
