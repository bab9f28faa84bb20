// Conversions between madtun's address types and libibumad's ib_mad_addr_t.
#pragma once

#include <infiniband/umad.h>

#include "mad/packet.hpp"

namespace madtun {

template <class To>
To from_umad(const ib_mad_addr_t& from) {
  To to{.peer = {.lid = Lid(be16toh(from.lid)),
                 .qp = be32toh(from.qpn),
                 .sl = from.sl,
                 .path_bits = from.path_bits},
        .pkey_index = decltype(to.pkey_index)(from.pkey_index)};
  if (from.grh_present == 0) return to;  // The GRH fields may be uninitialised.
  to.peer.has_grh = 1;
  to.peer.hop_limit = from.hop_limit;
  to.peer.traffic_class = from.traffic_class;
  to.peer.flow_label = be32toh(from.flow_label);
  to.peer.gid = std::bit_cast<Gid>(from.gid);
  to.gid_index = decltype(to.gid_index)(from.gid_index);
  return to;
}

template <class From>
ib_mad_addr_t to_umad(const From& from) {
  ib_mad_addr_t to{};
  to.qpn = htobe32(from.peer.qp);
  to.lid = htobe16(from.peer.lid.value());
  to.sl = from.peer.sl;
  to.path_bits = from.peer.path_bits;
  to.grh_present = from.peer.has_grh;
  to.gid_index = from.gid_index.value();
  to.hop_limit = from.peer.hop_limit;
  to.traffic_class = from.peer.traffic_class;
  to.ib_gid = std::bit_cast<umad_gid>(from.peer.gid);
  to.flow_label = htobe32(from.peer.flow_label);
  to.pkey_index = from.pkey_index.value();
  return to;
}

}  // namespace madtun
