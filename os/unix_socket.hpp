// Stream sockets in the file system. All are non-blocking, and the path may be of any length.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <string>

#include "os/fd.hpp"

namespace madtun {

// Replaces an existing socket at `path`. The caller holds the lock on its directory.
Fd listen_on(const std::string& path, mode_t mode);

Fd connect_to(const std::string& path);

// A listening socket and its file, which is removed with it.
//
// A client that cannot be accepted keeps the socket readable, so polling it would spin. After
// accept() returns no client, do not poll get_fd() before get_resume_time().
class UnixListener {
 public:
  UnixListener(std::string path, mode_t mode) : path_(std::move(path)), mode_(mode) {
    recreate_socket();
  }
  ~UnixListener();

  // Recreates the file after its deletion, with a new socket. Returns the old socket.
  Fd recreate_socket();

  int get_fd() const { return socket_.get(); }
  // Returns an empty Fd if `has_capacity` is false or the process is out of descriptors.
  Fd accept(bool has_capacity = true);
  std::chrono::steady_clock::time_point get_resume_time() const { return resume_time_; }
  // Releases ownership of the socket, so that an AsyncCloser can close it.
  Fd release() { return std::move(socket_); }

 private:
  std::string path_;
  mode_t mode_;
  ino_t inode_ = 0;
  Fd socket_;
  std::chrono::steady_clock::time_point resume_time_;
};

}  // namespace madtun
