#include "daemon/state/lease_table.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <set>
#include <utility>

#include "os/files.hpp"
#include "os/pidfd.hpp"

namespace madtun {

// `lease` may come from an edited vfs.json.
Fd LeaseTable::open_fifo(const std::string& lease) const {
  if (lease.contains('/')) return {};
  const std::string path = directory_ + "/" + lease;
  return Fd(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC));
}

void LeaseTable::watch_lease(const std::string& lease, Fd fd) {
  watched_set_.add(fd.get());
  watched_fds_[lease] = std::move(fd);
}

std::string LeaseTable::create_lease(const std::string& lease, pid_t pid, const Owner& operators) {
  const std::string path = directory_ + "/" + lease;
  make_directories(directory_, 0711);
  if (mkfifo(path.c_str(), 0600) < 0) throw_errno("cannot create " + path);
  set_socket_owner(path, operators);
  Fd fd = open_pidfd(pid);
  // A FIFO reports no hang-up before it has had a writer.
  if (!fd && errno != ESRCH) fd = open_fifo(lease);
  if (!fd) throw_errno("cannot watch process " + std::to_string(pid));
  watch_lease(lease, std::move(fd));
  return path;
}

bool LeaseTable::has_expired(const StoredVf& vf) {
  if (vf.lease.empty()) return false;
  if (const auto it = watched_fds_.find(vf.lease); it != watched_fds_.end()) {
    pollfd request{it->second.get(), POLLIN, 0};
    return poll(&request, 1, 0) > 0;
  }
  // An empty FIFO gives EAGAIN if it has a writer, and end-of-file otherwise.
  Fd fifo = open_fifo(vf.lease);
  char byte = 0;
  if (!fifo || read(fifo.get(), &byte, 1) >= 0 || errno != EAGAIN) return true;
  watch_lease(vf.lease, std::move(fifo));
  return false;
}

void LeaseTable::retain_only(const StoredVfs& vfs) {
  std::set<std::string> leases;
  for (const StoredVf& vf : vfs) leases.insert(vf.lease);
  std::erase_if(watched_fds_, [&](const auto& entry) {
    if (leases.contains(entry.first)) return false;
    watched_set_.remove(entry.second.get());
    return true;
  });
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(directory_, ignored)) {
    if (!leases.contains(entry.path().filename())) unlink(entry.path().c_str());
  }
}

}  // namespace madtun
