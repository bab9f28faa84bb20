// The address of a remote port, from the command line.
#pragma once

#include "control/protocol.hpp"
#include "mad/ids.hpp"

namespace madtun {

// Exactly one field is set.
struct PeerAddress {
  std::optional<Lid> lid;
  std::optional<Guid> guid;
  std::optional<Gid> gid;
  MADTUN_FIELDS(lid, guid, gid)

  bool matches_port(Lid port_lid, const Gid& port_gid) const {
    return lid == port_lid || guid == port_gid.guid || gid == port_gid;
  }
};

}  // namespace madtun
