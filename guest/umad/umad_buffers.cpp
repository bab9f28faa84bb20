// The libibumad calls that only read and write a caller's buffer.
#include <infiniband/umad.h>

#include <cstdio>

#include "guest/umad/process.hpp"

namespace {

ib_user_mad& get_header(void* umad) { return *static_cast<ib_user_mad*>(umad); }

}  // namespace

MADTUN_EXPORT size_t umad_size() { return sizeof(ib_user_mad); }
MADTUN_EXPORT void* umad_get_mad(void* umad) { return static_cast<ib_user_mad*>(umad) + 1; }
MADTUN_EXPORT int umad_status(void* umad) { return static_cast<int>(get_header(umad).status); }
MADTUN_EXPORT ib_mad_addr_t* umad_get_mad_addr(void* umad) { return &get_header(umad).addr; }
MADTUN_EXPORT int umad_get_pkey(void* umad) { return get_header(umad).addr.pkey_index; }

MADTUN_EXPORT int umad_set_pkey(void* umad, int pkey_index) {
  get_header(umad).addr.pkey_index = static_cast<uint16_t>(pkey_index);
  return 0;
}

MADTUN_EXPORT int umad_set_addr_net(void* umad, __be16 dlid, __be32 dqp, int sl, __be32 qkey) {
  ib_mad_addr_t& address = get_header(umad).addr;
  address.lid = dlid;
  address.qpn = dqp;
  address.sl = static_cast<uint8_t>(sl);
  address.qkey = qkey;
  return 0;
}

MADTUN_EXPORT int umad_set_addr(void* umad, int dlid, int dqp, int sl, int qkey) {
  return umad_set_addr_net(umad, htobe16(static_cast<uint16_t>(dlid)), htobe32(dqp), sl,
                           htobe32(qkey));
}

// As in libibumad, gid_index is not modified.
MADTUN_EXPORT int umad_set_grh_net(void* umad, void* mad_addr) {
  ib_mad_addr_t& address = get_header(umad).addr;
  address.grh_present = mad_addr != nullptr;
  if (const auto* grh = static_cast<const ib_mad_addr_t*>(mad_addr)) {
    address.ib_gid = grh->ib_gid;
    address.flow_label = grh->flow_label;
    address.hop_limit = grh->hop_limit;
    address.traffic_class = grh->traffic_class;
  }
  return 0;
}

MADTUN_EXPORT int umad_set_grh(void* umad, void* mad_addr) {
  umad_set_grh_net(umad, mad_addr);
  ib_mad_addr_t& address = get_header(umad).addr;
  if (mad_addr != nullptr) address.flow_label = htobe32(address.flow_label);
  return 0;
}

MADTUN_EXPORT int umad_debug(int level) { return madtun::update_debug_level(level); }

MADTUN_EXPORT void umad_addr_dump(ib_mad_addr_t* addr) {
  char gid[INET6_ADDRSTRLEN];
  std::fprintf(stderr, "madtun: lid %u qp %u qkey 0x%x sl %u pkey index %u\n", be16toh(addr->lid),
               be32toh(addr->qpn), be32toh(addr->qkey), addr->sl, addr->pkey_index);
  if (addr->grh_present == 0) return;
  std::fprintf(stderr, "madtun: gid %s gid index %u hop limit %u class %u flow label 0x%x\n",
               inet_ntop(AF_INET6, addr->gid, gid, sizeof gid), addr->gid_index, addr->hop_limit,
               addr->traffic_class, be32toh(addr->flow_label));
}

MADTUN_EXPORT void umad_dump(void* umad) {
  std::fprintf(stderr, "madtun: agent %u status %u timeout %u ms\n", get_header(umad).agent_id,
               get_header(umad).status, get_header(umad).timeout_ms);
  umad_addr_dump(&get_header(umad).addr);
}
