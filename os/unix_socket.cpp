#include "os/unix_socket.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>

namespace madtun {
namespace {

// Calls bind() or connect(). sun_path holds 107 bytes, so a longer path is reached through its
// directory's descriptor. So is a bound path if /proc is mounted, because every user can read it in
// /proc/net/unix, and it may contain the name of a VF.
int call_with_path(decltype(&connect) call, const Fd& socket, std::string path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  Fd directory;
  const size_t slash = path.rfind('/');
  const bool should_hide = call == &bind && access("/proc/self/fd", X_OK) == 0;
  if ((should_hide || path.size() >= sizeof address.sun_path) && slash != std::string::npos) {
    directory = Fd(open(path.substr(0, slash + 1).c_str(), O_PATH | O_CLOEXEC));
    if (!directory) return -1;
    path = "/proc/self/fd/" + std::to_string(directory.get()) + path.substr(slash);
  }
  if (path.size() >= sizeof address.sun_path) {
    errno = ENAMETOOLONG;
    throw_errno(path);
  }
  path.copy(address.sun_path, path.size());
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address);
}

ino_t get_inode(const std::string& path) {
  struct stat file{};
  return lstat(path.c_str(), &file) == 0 ? file.st_ino : 0;
}

Fd create_stream_socket() {
  return {socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "socket"};
}

}  // namespace

Fd listen_on(const std::string& path, mode_t mode) {
  struct stat old{};
  if (lstat(path.c_str(), &old) == 0 && S_ISSOCK(old.st_mode)) unlink(path.c_str());
  Fd socket = create_stream_socket();
  // No client can connect before listen(), so chmod() does not race with one.
  if (call_with_path(bind, socket, path) < 0 || chmod(path.c_str(), mode) < 0 ||
      listen(socket.get(), SOMAXCONN) < 0) {
    throw_errno("cannot listen on " + path);
  }
  return socket;
}

Fd connect_to(const std::string& path) {
  Fd socket = create_stream_socket();
  if (call_with_path(connect, socket, path) < 0) throw_errno(path);
  return socket;
}

// If the directory was deleted, the file at path_ may now belong to another service.
UnixListener::~UnixListener() {
  if (get_inode(path_) == inode_) unlink(path_.c_str());
}

Fd UnixListener::recreate_socket() {
  Fd old = std::exchange(socket_, listen_on(path_, mode_));
  inode_ = get_inode(path_);
  return old;
}

Fd UnixListener::accept(bool has_capacity) {
  constexpr std::chrono::milliseconds kPause{100};
  Fd client(has_capacity ? accept4(get_fd(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC) : -1);
  if (!client) resume_time_ = std::chrono::steady_clock::now() + kPause;
  return client;
}

}  // namespace madtun
