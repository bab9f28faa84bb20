// Builds the MAD for `madtun explain`, from operands and options or from its bytes.
#pragma once

#include "cli/command.hpp"
#include "mad/packet.hpp"

namespace madtun {

// The values that a guest program would fill in.
struct Sender {
  bool is_roce = false;
  Lid lid;
  Lid sm_lid;
  Gid gid;
  std::vector<Pkey> pkeys;
  std::vector<Gid> addresses;  // On InfiniBand.
  Pkey address_pkey;
  std::vector<Gid> gids_on_port;  // The first GID of each VF on the port.
};

// Builds the MAD that the operands describe. With a default Sender, this only checks the usage.
Mad build_mad(const Invocation& invocation, const Sender& sender);
// Reads the MAD from --hex or --file.
Mad read_mad(const Invocation& invocation);
GuestAddress make_guest_address(const Invocation& invocation, const Sender& sender, const Mad& mad);

// Maps "path", "PathRecord" and "path_record" to the same string.
std::string normalize_name(std::string_view name);

}  // namespace madtun
