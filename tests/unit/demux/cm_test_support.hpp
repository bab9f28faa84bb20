// Builders of CM messages, RoCE ports and VF policies for the router's tests.
#pragma once

#include "demux/cm/connection_table.hpp"
#include "tests/unit/demux/router_test_harness.hpp"

namespace madtun {

Mad make_cm_mad(uint16_t message, uint32_t get_local_id, uint32_t get_remote_id);
Mad make_cm_req(uint32_t id, const Gid& from, Lid from_lid, const Gid& to, Pkey pkey = kBlue);
Mad make_cm_sidr_req(uint32_t id, Pkey pkey = kBlue);
// `request` is a REQ or a SIDR_REQ.
Mad add_rdma_cm_header(Mad request, uint64_t service_id, const RdmaCmHeader& header);

inline uint32_t get_local_id(const Mad& mad) { return mad.view<CmIds>().local_comm_id.value(); }
inline uint32_t get_remote_id(const Mad& mad) { return mad.view<CmIds>().remote_comm_id.value(); }
inline uint16_t get_attr_id(const Mad& mad) { return mad.header().attr_id; }

// Enables `own_cm` on the port, and attaches a raw CM listener to the VF named `vf`.
RouterTestHarness::Guest attach_cm_listener(RouterTestHarness& harness, const std::string& vf);

Gid parse_address(const char* text);
// An InfiniBand VF with one IP address. It shares the port's GUID if `guid` is zero.
VfPolicy make_address_policy(const std::string& name, Guid guid, Pkey pkey, const Gid& address);
Port make_roce_port(std::vector<GidEntry> gids);
VfPolicy make_roce_policy(const std::string& name, const char* ip,
                          std::vector<Vlan> vlans = {Vlan()});
// Returns the address that the kernel reports for a MAD from `peer` to the GID at `gid_index`.
WireAddress make_roce_address(const Gid& peer, uint8_t gid_index);

}  // namespace madtun
