#include "tests/unit/demux/cm_test_support.hpp"

#include "mad/text.hpp"

namespace madtun {

Mad make_cm_mad(uint16_t message, uint32_t local_id, uint32_t remote_id) {
  return make_cm_message(message, CommId(local_id), CommId(remote_id));
}

Mad make_cm_req(uint32_t id, const Gid& from, Lid from_lid, const Gid& to, Pkey pkey) {
  Mad mad = make_cm_mad(UMAD_CM_ATTR_REQ, id, 0);
  auto& req = mad.view<CmReq>();
  req.ca_guid = from.guid;
  req.qp_and_resources = 0x77 << 8;
  req.pkey = pkey;
  req.retries_and_flags = 2 << 4;
  req.primary = {.local_lid = from_lid, .local_gid = from, .remote_gid = to};
  return mad;
}

Mad make_cm_sidr_req(uint32_t id, Pkey pkey) {
  Mad mad = make_cm_mad(UMAD_CM_ATTR_SIDR_REQ, id, 0);
  mad.view<CmSidrReq>().pkey = pkey;
  return mad;
}

Mad add_rdma_cm_header(Mad request, uint64_t service_id, const RdmaCmHeader& header) {
  request.view<CmReq>().service_id = service_id;
  std::ranges::copy(to_bytes(header), get_attr_id(request) == UMAD_CM_ATTR_REQ
                                          ? request.view<CmReq>().private_data.data()
                                          : request.view<CmSidrReq>().private_data.data());
  return request;
}

RouterTestHarness::Guest attach_cm_listener(RouterTestHarness& harness, const std::string& vf) {
  std::vector<VfPolicy> policies;
  for (const Vf* existing : harness.get_router().get_vfs().get_all())
    policies.push_back(existing->policy);
  harness.port_policy.own_cm = true;
  harness.configure(policies);
  const RouterTestHarness::Guest guest = harness.attach(vf);
  harness.listen(guest, make_cm_mad(UMAD_CM_ATTR_REQ, 0, 0));
  return guest;
}

Gid parse_address(const char* text) { return parse_gid(text).value(); }

VfPolicy make_address_policy(const std::string& name, Guid guid, Pkey pkey, const Gid& address) {
  VfPolicy result = make_vf_policy(name, guid, {pkey});
  if (!guid) result.guid_mode = GuidMode::shared;
  result.rdma_cm = true;
  result.addresses = {address};
  return result;
}

Port make_roce_port(std::vector<GidEntry> gids) {
  return {{.link_layer = LinkLayer::ethernet, .state = LinkState::active},
          {Pkey(0xffff)},
          std::move(gids)};
}

VfPolicy make_roce_policy(const std::string& name, const char* ip, std::vector<Vlan> vlans) {
  VfPolicy result = make_vf_policy(name, {}, {Pkey(0xffff)});
  result.gids = {parse_address(ip)};
  result.vlans = std::move(vlans);
  return result;
}

WireAddress make_roce_address(const Gid& peer, uint8_t gid_index) {
  return {{.qp = kGsiQp, .has_grh = 1, .gid = peer}, {}, PhysicalGidIndex(gid_index)};
}

}  // namespace madtun
