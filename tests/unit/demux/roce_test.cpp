#include <gtest/gtest.h>

#include "tests/unit/demux/cm_test_support.hpp"
#include "tests/unit/vectors.hpp"

namespace madtun {
namespace {

const Gid kPeer = parse_address("192.0.2.2"), kAddress = parse_address("192.0.2.10");
const Mad kRoceSend = make_vendor_mad(UMAD_METHOD_SEND, 1);
const Port kPort = make_roce_port(
    {{kAddress, Vlan()}, {kAddress, Vlan(100)}, {kAddress, Vlan(200)}, {kAddress, Vlan(300)}});

TEST(Roce, ImposedVlanIsUsedOutboundAndHiddenInbound) {
  VfPolicy web = make_roce_policy("web", "192.0.2.10", {Vlan(100)});
  web.vlan_is_imposed = true;
  RouterTestHarness harness({web}, kPort);
  const RouterTestHarness::Guest guest = harness.attach("web");
  harness.listen(guest, kRoceSend);
  EXPECT_EQ(harness.get_vf("web").view.gids, (std::vector<GidEntry>{{kAddress, Vlan()}}));
  harness.send(guest, make_gid_address({}, kPeer), kRoceSend);
  EXPECT_EQ(harness.pop_sent_mads().at(0).address.gid_index, PhysicalGidIndex(1));
  EXPECT_EQ(harness.inject_from_wire(make_roce_address(kPeer, 0), kRoceSend), Reason::wrong_vlan);
  EXPECT_EQ(harness.inject_from_wire(make_roce_address(kPeer, 2), kRoceSend), Reason::wrong_vlan);
  EXPECT_EQ(harness.inject_from_wire(make_roce_address(kPeer, 1), kRoceSend), Reason::none);
  EXPECT_EQ(harness.pop_delivered_mads(guest).at(0).address.gid_index, VirtualGidIndex(0));
}

TEST(Roce, SharedAddressIsRoutedByVlanInBothDirections) {
  RouterTestHarness harness({make_roce_policy("a", "192.0.2.10", {Vlan(300), Vlan(100)}),
                             make_roce_policy("b", "192.0.2.10", {Vlan(200)})},
                            kPort);
  const RouterTestHarness::Guest a = harness.attach("a"), b = harness.attach("b");
  harness.listen(a, kRoceSend);
  harness.listen(b, kRoceSend);
  GuestAddress to = make_gid_address({}, kPeer);
  to.gid_index = VirtualGidIndex(1);
  harness.send(a, to, kRoceSend);
  EXPECT_EQ(harness.pop_sent_mads().at(0).address.gid_index, PhysicalGidIndex(1));
  to.gid_index = VirtualGidIndex(2);
  EXPECT_EQ(harness.send(a, to, kRoceSend), Reason::bad_gid_index);
  for (const auto& [index, owner] : {std::pair<uint8_t, const char*>{1, "a"}, {2, "b"}, {3, "a"}}) {
    EXPECT_EQ(harness.inject_from_wire(make_roce_address(kPeer, index), kRoceSend), Reason::none);
    EXPECT_EQ(harness.outcomes.back().vf, owner);
  }
}

TEST(Roce, RequestOverIpv4IsRefusedUnlessResponseIsPossibleOrNotExpected) {
  const Gid other = parse_address("192.0.2.11");
  RouterTestHarness harness({make_roce_policy("a", "192.0.2.10"),
                             make_roce_policy("b", "192.0.2.11"), make_roce_policy("c", "fd00::1")},
                            make_roce_port({{kAddress}, {other}, {parse_address("fd00::1")}}));
  const RouterTestHarness::Guest guest = harness.attach("a");
  const Mad get = make_vendor_mad(UMAD_METHOD_GET, 1);
  EXPECT_EQ(harness.send(guest, make_gid_address({}, kPeer), get), Reason::ipv4_request);
  EXPECT_TRUE(harness.pop_sent_mads().empty());
  EXPECT_NE(harness.pop_delivered_mads(guest).at(0).mad.header().get_status_code(), Status::ok);

  harness.listen(harness.attach("b"), get);
  EXPECT_EQ(harness.send(guest, make_gid_address({}, other), get), Reason::none);
  EXPECT_EQ(
      harness.send(guest, make_gid_address({}, kPeer), make_vendor_mad(UMAD_METHOD_SET, 2), 0ms),
      Reason::none);
  EXPECT_EQ(harness.send(harness.attach("c"), make_gid_address({}, parse_address("fd00::2")), get),
            Reason::none);
}

TEST(Roce, AddressAttributesFollowVfTableAndTosKeyOverridesPort) {
  Port port = kPort;
  port.device_index = 3;
  port.address_attributes = {{9000}, {.interface_mtu = 1500, .default_tos = 106}, {}, {}};
  VfPolicy web = make_roce_policy("web", "192.0.2.10", {Vlan(100)});
  web.vlan_is_imposed = true;
  RouterTestHarness harness({web}, port);
  EXPECT_TRUE(harness.get_vf("web").view.address_attributes.empty());

  web.rdma_cm = true;
  harness.configure({web});
  EXPECT_EQ(harness.get_vf("web").view.address_attributes, std::vector{port.address_attributes[1]});
  EXPECT_EQ(harness.get_vf("web").view.device_index, 3U);
  web.tos = 0;
  harness.configure({web});
  EXPECT_EQ(harness.get_vf("web").view.address_attributes.at(0).default_tos, 0);
}

TEST(Roce, LoopbackBetweenDifferentVlansIsDropped) {
  const Gid other = parse_address("192.0.2.11");
  RouterTestHarness harness({make_roce_policy("a", "192.0.2.10", {Vlan(100)}),
                             make_roce_policy("b", "192.0.2.11", {Vlan(200)})},
                            make_roce_port({{kAddress, Vlan(100)}, {other, Vlan(200)}}));
  harness.listen(harness.attach("b"), kRoceSend);
  EXPECT_EQ(harness.send(harness.attach("a"), make_gid_address({}, other), kRoceSend),
            Reason::wrong_vlan);
}

TEST(Roce, VfBecomesActiveWhenItsAddressIsAdded) {
  RouterTestHarness harness({make_roce_policy("web", "192.0.2.10")},
                            make_roce_port({{kAddress, Vlan(100)}}));
  const RouterTestHarness::Guest guest = harness.attach("web");
  EXPECT_EQ(harness.get_vf("web").inactive_reason, InactiveReason::address_missing);
  EXPECT_EQ(harness.send(guest, make_gid_address({}, kPeer), kRoceSend), Reason::vf_not_active);
  harness.set_port(make_roce_port({{}, {}, {kAddress, Vlan()}}));
  EXPECT_EQ(harness.get_vf("web").inactive_reason, InactiveReason::none);
  harness.send(guest, make_gid_address({}, kPeer), kRoceSend);
  EXPECT_EQ(harness.pop_sent_mads().at(0).address.gid_index, PhysicalGidIndex(2));
  EXPECT_TRUE(harness.internal_requests.empty());
}

TEST(Roce, SaRequestsSmpsAndLidAddressesAreRefused) {
  RouterTestHarness harness(
      {make_roce_policy("web", "192.0.2.10"), make_vf_policy("ib", kBlueGuid, {kDefault})}, kPort);
  const RouterTestHarness::Guest guest = harness.attach("web");
  EXPECT_EQ(harness.send(guest, make_lid_address({}), get_captured_mad("sa-path-table", "req")),
            Reason::not_on_roce);
  EXPECT_EQ(harness.send(guest, make_lid_address({}), get_captured_mad("smp-nodeinfo", "req")),
            Reason::not_on_roce);
  EXPECT_EQ(harness.send(guest, make_lid_address(kPeerLid), kRoceSend), Reason::bad_destination);
  EXPECT_EQ(harness.get_vf("ib").inactive_reason, InactiveReason::wrong_link_layer);
}

// Replays the side at `local_address` as a guest, and the other side from the wire.
void replay_exchange(const std::vector<Vector>& exchange, const std::string& local_address) {
  VfPolicy vf_policy = make_roce_policy("own", local_address.c_str());
  const bool is_client = exchange[0].labels[1] == local_address;
  vf_policy.guid = Guid(is_client ? 0x0000'00ff'fe00'0001 : 0x0000'00ff'fe00'0002);
  RouterTestHarness harness({vf_policy}, make_roce_port({{vf_policy.gids[0], Vlan()}}));
  const RouterTestHarness::Guest guest = attach_cm_listener(harness, "own");
  std::map<uint32_t, uint32_t> wire_ids;
  for (const auto& [tokens, mad] : exchange) {
    SCOPED_TRACE(tokens[0] + " as " + local_address);
    const bool is_sidr_rep = get_attr_id(mad) == UMAD_CM_ATTR_SIDR_REP;
    Mad rewritten = mad;
    auto& ids = rewritten.view<CmIds>();
    if (tokens[1] == local_address) {
      ASSERT_EQ(harness.send(guest, make_gid_address({}, parse_address(tokens[2].c_str())), mad),
                Reason::none);
      const Mad sent = harness.pop_sent_mads().at(0).mad;
      if (ids.local_comm_id && !is_sidr_rep) {
        ids.local_comm_id =
            CommId(wire_ids.emplace(get_local_id(mad), get_local_id(sent)).first->second);
        EXPECT_NE(get_local_id(sent), get_local_id(mad));
      }
      ids.header.tid = sent.header().tid;
      EXPECT_EQ(to_hex(sent.bytes()), to_hex(rewritten.bytes()));
    } else {
      CommId& local_side_id = is_sidr_rep ? ids.local_comm_id : ids.remote_comm_id;
      if (wire_ids.contains(local_side_id.value()))
        local_side_id = CommId(wire_ids[local_side_id.value()]);
      ASSERT_EQ(harness.inject_from_wire(make_roce_address(parse_address(tokens[1].c_str()), 0),
                                         rewritten),
                Reason::none);
      EXPECT_EQ(to_hex(harness.pop_delivered_mads(guest).at(0).mad.bytes()), to_hex(mad.bytes()));
    }
  }
  harness.advance_clock(62s);
  EXPECT_EQ(harness.get_router().get_connections().size(), 0);
}

TEST(Roce, CapturedKernelExchangesReplayInBothRoles) {
  std::map<std::string, std::vector<Vector>> exchanges;
  for (const Vector& vector : read_vectors("real-cm-mads.txt")) {
    exchanges[vector.labels[0].substr(0, vector.labels[0].find('/'))].push_back(vector);
  }
  ASSERT_EQ(exchanges.size(), 8);
  for (const auto& [name, exchange] : exchanges) {
    replay_exchange(exchange, exchange[0].labels[1]);
    replay_exchange(exchange, exchange[0].labels[2]);
  }
}

}  // namespace
}  // namespace madtun
