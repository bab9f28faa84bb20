// Finds the addresses of a RoCE port that are the host's own.
//
// An interface's primary address in a subnet is the first that it was given there. A /32 or /128
// address has no subnet, and so is never primary.
#pragma once

#include <sys/socket.h>

#include <span>
#include <vector>

#include "mad/port.hpp"

namespace madtun {

// `address` must be AF_INET or AF_INET6.
Gid convert_socket_address(const sockaddr& address);

class PrimaryAddressReader {
 public:
  // Returns those of `gids` that are primary on an interface of this network namespace. It can
  // block. If the interfaces cannot be listed, it uses the previous list.
  std::vector<Gid> find_primary_addresses(std::span<const GidEntry> gids);

 private:
  void read_addresses();

  std::vector<Gid> addresses_;
};

}  // namespace madtun
