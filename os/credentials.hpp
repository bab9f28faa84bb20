// The credentials of a Unix socket's peer.
#pragma once

#include <sys/socket.h>
#include <sys/types.h>

#include "os/fd.hpp"

namespace madtun {

// The kernel records these at connect(), so the peer cannot forge them.
struct Credentials {
  pid_t pid = 0;  // Zero if the process is not visible in this PID namespace.
  uid_t uid = 0;
  gid_t gid = 0;

  bool operator==(const Credentials&) const = default;
};

// If `socket` is not a socket or has no peer, the uid and gid are -1.
inline Credentials get_peer_credentials(const Fd& socket) {
  ucred peer{0, static_cast<uid_t>(-1), static_cast<gid_t>(-1)};
  socklen_t size = sizeof peer;
  getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return {peer.pid, peer.uid, peer.gid};
}

}  // namespace madtun
