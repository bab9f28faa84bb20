// Tests the ucma layer in a process with two VFs on RoCE and two on InfiniBand.
#include "tests/unit/rdmacm/ucma_helpers.hpp"

namespace madtun::rdmacm {
namespace {

struct MultiVfTest : testing::Test {
  MultiVfTest() {
    for (size_t index = 0; index < vfs.size(); ++index) {
      vfs[index]->vf.physical->number = static_cast<uint8_t>(index + 1);
      if (index != 0) devices[index] = &process.ucma.add_device(*vfs[index]);
    }
  }
  void TearDown() override {
    process.ucma.close_channel(process.channel);
    for (const FakeVf* vf : vfs) EXPECT_TRUE(vf->claims.empty() && vf->groups.empty());
  }

  // Returns the index of the id's VF, or -1.
  int get_vf_index(uint32_t id) { return process.query_route(id).port_num - 1; }
  int resolve_vf_index(const char* ip, uint32_t id) {
    EXPECT_EQ(process.resolve(id, make_sockaddr(ip, 80)), 0);
    for (Device* device : devices)
      device->get_infiniband_driver().on_address_resolution({to_gid(ip), to_gid("fe80::f")});
    expect_event(process, EventType::addr_resolved);
    return get_vf_index(id);
  }
  int resolve_vf_index(const char* ip) { return resolve_vf_index(ip, process.create_id()); }
  int bind(const char* ip, uint16_t port = 80) {
    return process.bind(process.create_id(), make_sockaddr(ip, port));
  }
  std::vector<size_t> count_claims() const {
    std::vector<size_t> counts;
    for (const FakeVf* vf : vfs) counts.push_back(vf->claims.size());
    return counts;
  }
  // Every such REQ has the same communication ID and QP.
  void receive_req(size_t index, const char* ip) {
    Mad mad = make_cm_message(UMAD_CM_ATTR_REQ, CommId(1), {});
    auto& req = mad.view<CmReq>();
    req.service_id = make_service_id(PortSpace::tcp, 80);
    req.pkey = Pkey(0x8010);
    const auto header = RdmaCmHeader::make(to_gid("10.9.0.1"), 1, to_gid(ip));
    std::ranges::copy(to_bytes(header), req.private_data.begin());
    const Peer peer{.lid = Lid(5), .has_grh = 1, .gid = to_gid("10.9.0.1")};
    devices[index]->receive({.address = {peer, VirtualPkeyIndex(1)}, .mad = mad});
  }

  Time now{1h};
  FakeProcess process{make_vf_port({"10.1.0.1"}), now, 1};
  std::array<FakeVf, 3> other_vfs{{{make_vf_port({"10.2.0.1"}), now},
                                   {make_infiniband_port(8, 0xa, {"10.3.0.1"}), now},
                                   {make_infiniband_port(9, 0xb, {"10.4.0.1"}), now}}};
  std::array<FakeVf*, 4> vfs{&process, other_vfs.data(), &other_vfs[1], &other_vfs[2]};
  std::array<Device*, 4> devices{&process.device};
};

TEST_F(MultiVfTest, SourceAddressOrLongestPrefixSelectsVf) {
  EXPECT_EQ(resolve_vf_index("10.1.0.2"), 0);
  EXPECT_EQ(resolve_vf_index("10.2.0.2"), 1);
  EXPECT_EQ(resolve_vf_index("10.3.0.2"), 2);
  EXPECT_EQ(resolve_vf_index("10.4.0.2"), 3);
  EXPECT_EQ(vfs[3]->address_requests, std::vector{to_gid("10.4.0.2")});
  const uint32_t id = process.create_id();
  EXPECT_EQ(process.bind(id, make_sockaddr("10.3.0.1")), 0);
  EXPECT_EQ(count_claims(), (std::vector<size_t>{0, 0, 1, 0}));
  EXPECT_EQ(resolve_vf_index("10.1.0.2", id), 2);
}

TEST_F(MultiVfTest, SpecificRoutePrecedesLongestPrefixButDefaultRouteDoesNot) {
  process.network.add_address("10.1.0.1", 1);
  process.network.add_address("10.2.0.1", 2);
  process.network.add_route("10.4.7.0", {.interface = 2, .prefix_length = 24, .has_gateway = true});
  EXPECT_EQ(resolve_vf_index("10.4.0.2"), 3);
  process.network.add_route("0.0.0.0", {.interface = 1, .has_gateway = true});
  EXPECT_EQ(resolve_vf_index("10.4.7.2"), 1);
  EXPECT_EQ(resolve_vf_index("10.4.0.2"), 3);
  EXPECT_EQ(resolve_vf_index("10.1.7.2"), 0);
}

TEST_F(MultiVfTest, SelectionSkipsVfWithoutRdmaCmAndPrefersActiveVf) {
  vfs[3]->vf.ip_interface.addresses = {to_gid("10.3.0.2")};
  EXPECT_EQ(resolve_vf_index("10.3.0.9"), 2);
  vfs[2]->vf.state = LinkState::down;
  EXPECT_EQ(resolve_vf_index("10.3.0.9"), 3);
  vfs[1]->vf.physical.reset();
  EXPECT_NE(resolve_vf_index("10.2.0.2"), 1);
}

TEST_F(MultiVfTest, PartitionSelectsAmongVfsThatShareGid) {
  vfs[3]->vf.gids = vfs[2]->vf.gids;
  vfs[3]->vf.pkeys = {Pkey(0x8030)};
  const uint32_t bound_id = process.create_id(), resolved_id = process.create_id();
  EXPECT_EQ(process.bind(bound_id, make_ib_address("fe80::a", 0x0106'0050, 0x8030)), 0);
  EXPECT_EQ(process.resolve(resolved_id, make_ib_address("fe80::f", 0x0106'0050, 0x8030)), 0);
  EXPECT_EQ(std::pair(get_vf_index(bound_id), get_vf_index(resolved_id)), std::pair(3, 3));
}

TEST_F(MultiVfTest, WildcardListenerAcceptsOnEachVf) {
  EXPECT_EQ(process.listen(process.create_id()), 0);
  const uint32_t listener = process.create_id();
  EXPECT_EQ(process.bind(listener, make_sockaddr("0.0.0.0", 80)), 0);
  EXPECT_EQ(process.listen(listener), 0);
  EXPECT_EQ(count_claims(), (std::vector<size_t>{2, 2, 2, 2}));
  int index = 0;
  for (const char* ip : {"10.1.0.1", "10.2.0.1", "10.3.0.1", "10.4.0.1"}) {
    receive_req(index, ip);
    const uint32_t id = expect_event(process, EventType::connect_request).id;
    EXPECT_EQ(get_vf_index(id), index);
    EXPECT_EQ(process.accept(id, make_conn_param(1)), 0);
    EXPECT_EQ(pop_packet(*vfs[index++]).mad.header().attr_id, UMAD_CM_ATTR_REP);
  }
}

TEST_F(MultiVfTest, EachVfHasOwnPortsAndWildcardNeedsAll) {
  EXPECT_EQ(bind("10.1.0.1"), 0);
  EXPECT_EQ(bind("10.3.0.1"), 0);
  EXPECT_EQ(bind("0.0.0.0"), EADDRINUSE);
  vfs[3]->on_claim = [](const ServiceClaim&) { return ClaimResult::in_use; };
  EXPECT_EQ(bind("0.0.0.0", 81), EADDRINUSE);
  EXPECT_EQ(count_claims(), (std::vector<size_t>{1, 0, 1, 0}));
}

TEST_F(MultiVfTest, WildcardIsClaimedWhenVfGainsRdmaCm) {
  vfs[0]->on_claim = [](const ServiceClaim&) { return ClaimResult::not_allowed; };
  EXPECT_EQ(bind("0.0.0.0"), 0);
  EXPECT_EQ(count_claims(), (std::vector<size_t>{0, 1, 1, 1}));
  vfs[0]->on_claim = {};
  for (Device* device : devices) process.ucma.on_port_changed(*device, false);
  EXPECT_EQ(count_claims(), (std::vector<size_t>{1, 1, 1, 1}));
}

TEST_F(MultiVfTest, RemovalAffectsOnlyIdsOfThatVf) {
  const uint32_t removed_id = process.create_id(), remaining_id = process.create_id();
  resolve_vf_index("10.1.0.2", removed_id);
  resolve_vf_index("10.2.0.2", remaining_id);
  process.ucma.on_device_removed(*devices[0]);
  EXPECT_EQ(expect_event(process, EventType::device_removal).id, removed_id);
  EXPECT_EQ(process.resolve_route(remaining_id), 0);
  expect_event(process, EventType::route_resolved);
}

TEST_F(MultiVfTest, EachVfJoinsGroupSeparately) {
  for (const char* ip : {"10.3.0.1", "10.4.0.1"}) {
    const uint32_t id = process.create_id(PortSpace::udp);
    process.bind(id, make_sockaddr(ip));
    EXPECT_TRUE(join_group(process, id, "239.1.2.3"));
  }
  for (FakeVf* vf : {vfs[2], vfs[3]})
    EXPECT_EQ(pop_packet(*vf).mad.view<SaMad<McMemberRecord>>().record.portgid, vf->vf.gids[0].gid);
}

}  // namespace
}  // namespace madtun::rdmacm
