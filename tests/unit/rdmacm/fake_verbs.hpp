// A fake adapter that can be enumerated and opened, but has no QPs. That is sufficient for
// librdmacm to connect.
#pragma once

#include "mad/rdma_cm.hpp"

namespace madtun::rdmacm {

inline constexpr Guid kFakeAdapterGuid{0x0102'0304'0506'0708};
inline constexpr Gid kAbsentNeighbor = make_ipv4_gid(0xc0000263);

}  // namespace madtun::rdmacm
