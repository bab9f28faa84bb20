// Tests the ucma layer through its commands. The fixture routes MADs between two FakeProcesses.
#include <gtest/gtest.h>
#include <infiniband/verbs.h>

#include "tests/unit/rdmacm/ucma_helpers.hpp"

namespace madtun::rdmacm {
namespace {

struct UcmaTest : testing::Test {
  // Checks that no entry, claim or event remains after the test.
  void TearDown() override {
    client.ucma.close_channel(client.channel);
    server.ucma.close_channel(server.channel);
    route_packets();
    advance_clock(1min);
    for (FakeProcess* process : {&client, &server}) {
      EXPECT_EQ(process->ucma.count_entries(), 0);
      EXPECT_TRUE(process->claims.empty());
      EXPECT_TRUE(process->groups.empty());
      EXPECT_TRUE(process->network.memberships.empty());
      EXPECT_TRUE(process->readable_channels.empty());
    }
  }

  static void deliver_packets(FakeProcess& sender, FakeProcess& receiver) {
    for (GuestPacket& packet : std::exchange(sender.sent_packets, {})) {
      const Gid source = sender.vf.gids.at(packet.address.gid_index.value()).gid;
      packet.address.gid_index =
          find_virtual_gid_index(receiver.vf, {packet.address.peer.gid}).value();
      packet.address.peer.gid = source;
      receiver.device.receive(packet);
    }
  }
  void route_packets() {
    while (!client.sent_packets.empty() || !server.sent_packets.empty()) {
      deliver_packets(client, server);
      deliver_packets(server, client);
    }
  }
  void advance_clock(Duration duration) {
    for (const Time end = now + duration; now < end; route_packets()) {
      now = std::min({end, client.device.get_next_deadline(), server.device.get_next_deadline()});
      client.device.run_expired_timers();
      server.device.run_expired_timers();
    }
  }

  uint32_t create_listener(const char* ip = "0.0.0.0", PortSpace space = PortSpace::tcp,
                           uint32_t backlog = 0) {
    const uint32_t id = server.create_id(space, 77);
    EXPECT_EQ(server.bind(id, make_sockaddr(ip, 80)), 0);
    EXPECT_EQ(server.listen(id, backlog), 0);
    return id;
  }
  uint32_t create_routed_id(const char* ip = "192.0.2.2", PortSpace space = PortSpace::tcp) {
    return resolve_route_to(client.create_id(space), ip);
  }
  uint32_t resolve_route_to(uint32_t id, const char* ip) {
    EXPECT_EQ(client.resolve(id, make_sockaddr(ip, 80)), 0);
    expect_event(client, EventType::addr_resolved);
    EXPECT_EQ(client.resolve_route(id), 0);
    expect_event(client, EventType::route_resolved);
    return id;
  }
  uint32_t start_connection(const char* ip = "192.0.2.2") {
    const uint32_t id = create_routed_id(ip);
    EXPECT_EQ(client.connect(id, make_conn_param(id)), 0);
    route_packets();
    return id;
  }
  std::pair<uint32_t, uint32_t> establish_connection() {
    const uint32_t active = start_connection();
    const uint32_t passive = expect_event(server, EventType::connect_request).id;
    EXPECT_EQ(server.accept(passive, make_conn_param(passive)), 0);
    route_packets();
    expect_event(client, EventType::connect_response);
    EXPECT_EQ(client.confirm(active), 0);
    route_packets();
    expect_event(server, EventType::established);
    return {active, passive};
  }

  // Returns the source address that the client selects, or the status of its ADDR_ERROR.
  std::expected<Gid, int> resolve_source(const char* ip) {
    const uint32_t id = client.create_id();
    EXPECT_EQ(client.resolve(id, make_sockaddr(ip, 80)), 0);
    if (const int status = static_cast<int>(client.pop_event().value().status))
      return std::unexpected(status);
    return SocketAddress::from_sockaddr(client.query_route(id).src_addr).value().gid;
  }
  uint32_t create_multicast_id() {
    client.network.add_address("192.0.2.1", 7);
    const uint32_t id = client.create_id(PortSpace::udp);
    EXPECT_EQ(client.bind(id, make_sockaddr("192.0.2.1")), 0);
    return id;
  }
  void reply_to_join(const char* group, bool is_accepted) {
    client.device.get_roce_driver().on_join_reply(parse_gid(group).value(), is_accepted);
  }
  void complete_neighbor_lookups(int error) {
    for (const NeighborQuery& query : std::exchange(client.neighbor_queries, {}))
      client.device.get_roce_driver().on_neighbor_result(query, error);
  }

  Time now{1h};
  FakeProcess client{make_vf_port({"198.51.100.1", "192.0.2.1", "fd00::1"}), now, 1};
  FakeProcess server{make_vf_port({"192.0.2.2", "192.0.2.3", "fd00::2"}), now, 2};
};

TEST_F(UcmaTest, HandshakeExchangesParametersAndQpAttributesMatch) {
  create_listener();
  const uint32_t active = client.create_id();
  EXPECT_EQ(client.set_option(active, RDMA_OPTION_ID_TOS, uint8_t{96}), 0);
  EXPECT_EQ(client.set_option(active, RDMA_OPTION_ID_ACK_TIMEOUT, uint8_t{18}), 0);
  resolve_route_to(active, "192.0.2.3");
  EXPECT_EQ(query_qp_attr(client, active, IBV_QPS_INIT).qp_access_flags, 0);
  rdma_ucm_connect connect{make_conn_param(0x11, "hello"), active, 0, {0x15b3a1, 9}};
  connect.conn_param.responder_resources = 0;
  connect.conn_param.initiator_depth = 4;
  connect.conn_param.retry_count = 200;
  connect.conn_param.rnr_retry_count = 5;
  connect.conn_param.srq = 1;
  ASSERT_EQ(client.write(RDMA_USER_CM_CMD_CONNECT, connect), 0);
  EXPECT_EQ(client.sent_packets.at(0).address.gid_index, VirtualGidIndex(1));
  ib_uverbs_qp_attr unused_attributes{};
  EXPECT_EQ(query_qp_attr(client, active, IBV_QPS_RTR, unused_attributes), EINVAL);
  route_packets();

  const rdma_ucm_event_resp request = expect_event(server, EventType::connect_request);
  const rdma_ucm_conn_param& request_parameters = request.param.conn;
  EXPECT_EQ(request.uid, 77);
  EXPECT_STREQ(reinterpret_cast<const char*>(request_parameters.private_data), "hello");
  EXPECT_EQ(std::tuple(request_parameters.private_data_len, request_parameters.qp_num,
                       request_parameters.responder_resources, request_parameters.initiator_depth,
                       request_parameters.retry_count, request_parameters.rnr_retry_count,
                       request_parameters.srq),
            std::tuple(56, 0x11, 4, 0, 7, 5, 1));
  EXPECT_EQ(std::pair(request.ece.vendor_id, request.ece.attr_mod), std::pair(0x15b3a1U, 9U));
  const rdma_ucm_query_route_resp passive_route = server.query_route(request.id);
  EXPECT_EQ(format_address(passive_route.src_addr), format_address("192.0.2.3", 80));
  EXPECT_EQ(format_address(passive_route.dst_addr),
            format_address("192.0.2.1", get_local_port(client, active)));
  EXPECT_EQ(std::bit_cast<Guid>(passive_route.node_guid), FakeProcess::kAdapterGuid);
  EXPECT_EQ(std::tuple(passive_route.ibdev_index, passive_route.port_num, passive_route.num_paths),
            std::tuple(5, 2, 1));

  // librdmacm configures the QP before it accepts.
  EXPECT_NE(
      query_qp_attr(server, request.id, IBV_QPS_INIT).qp_access_flags & IBV_ACCESS_REMOTE_READ, 0);
  const ib_uverbs_qp_attr server_rtr = query_qp_attr(server, request.id, IBV_QPS_RTR);
  const ib_uverbs_qp_attr server_rts = query_qp_attr(server, request.id, IBV_QPS_RTS);
  rdma_ucm_accept accept{8, make_conn_param(0x22, "welcome"), request.id, 0, {0x15b3a1, 3}};
  accept.conn_param.responder_resources = 2;
  accept.conn_param.rnr_retry_count = 6;
  ASSERT_EQ(server.write(RDMA_USER_CM_CMD_ACCEPT, accept), 0);
  route_packets();

  const rdma_ucm_event_resp response = expect_event(client, EventType::connect_response);
  EXPECT_STREQ(reinterpret_cast<const char*>(response.param.conn.private_data), "welcome");
  EXPECT_EQ(response.param.conn.private_data_len, 196);
  EXPECT_EQ(std::pair(response.ece.vendor_id, response.ece.attr_mod), std::pair(0x15b3a1U, 3U));
  EXPECT_EQ(query_qp_attr(client, active, IBV_QPS_INIT).qp_access_flags, IBV_ACCESS_REMOTE_WRITE);
  const ib_uverbs_qp_attr client_rtr = query_qp_attr(client, active, IBV_QPS_RTR);
  const ib_uverbs_qp_attr client_rts = query_qp_attr(client, active, IBV_QPS_RTS);
  EXPECT_EQ(client_rts.sq_psn, server_rtr.rq_psn);
  EXPECT_EQ(server_rts.sq_psn, client_rtr.rq_psn);
  EXPECT_NE(client_rts.sq_psn, server_rts.sq_psn);
  for (const auto& [rtr, peer, qpn] :
       {std::tuple(client_rtr, "192.0.2.3", 0x22), std::tuple(server_rtr, "192.0.2.1", 0x11)}) {
    const ib_uverbs_global_route& grh = rtr.ah_attr.grh;
    EXPECT_EQ(std::bit_cast<Gid>(grh.dgid), parse_gid(peer));
    EXPECT_EQ(std::tuple(rtr.dest_qp_num, rtr.path_mtu, rtr.ah_attr.port_num, grh.sgid_index,
                         grh.traffic_class, grh.hop_limit),
              std::tuple(qpn, 3, 2, 11, 96, 64));
  }
  EXPECT_EQ(std::tuple(client_rts.retry_cnt, client_rts.rnr_retry, client_rts.max_rd_atomic,
                       client_rts.timeout),
            std::tuple(7, 6, 2, 18));
  EXPECT_EQ(std::tuple(server_rts.retry_cnt, server_rts.rnr_retry, server_rtr.max_dest_rd_atomic,
                       server_rts.timeout),
            std::tuple(7, 5, 4, 18));
  EXPECT_EQ(client.confirm(active), 0);
  route_packets();
  EXPECT_EQ(expect_event(server, EventType::established).uid, 8);
  EXPECT_EQ(client.claim_count, 0);
}

TEST_F(UcmaTest, DestroyCountsReadEventsAndChargesRequestToListener) {
  const uint32_t listener = create_listener();
  const auto [active, passive] = establish_connection();
  EXPECT_EQ(client.disconnect(active), 0);
  route_packets();
  expect_event(server, EventType::disconnected);
  EXPECT_EQ(server.disconnect(passive), 0);
  advance_clock(1min);
  expect_event(server, EventType::timewait_exit);
  EXPECT_EQ(server.disconnect(passive), 0);
  EXPECT_EQ(server.destroy_id(passive), 3);
  EXPECT_EQ(server.destroy_id(listener), 1);
  EXPECT_EQ(client.destroy_id(active), 3);  // Two more events were queued but not read.
  EXPECT_FALSE(client.pop_event());
}

TEST_F(UcmaTest, RejectCarriesPrivateDataAndReportsNoTimewaitExit) {
  create_listener();
  start_connection();
  rdma_ucm_reject reject{.id = expect_event(server, EventType::connect_request).id,
                         .private_data_len = 149,
                         .private_data = "no"};
  EXPECT_EQ(server.write(RDMA_USER_CM_CMD_REJECT, reject), EINVAL);
  reject.private_data_len = 148;
  reject.reason = 8;
  EXPECT_EQ(server.write(RDMA_USER_CM_CMD_REJECT, reject), EINVAL);
  reject.reason = 0;
  EXPECT_EQ(server.write(RDMA_USER_CM_CMD_REJECT, reject), 0);
  EXPECT_EQ(server.write(RDMA_USER_CM_CMD_REJECT, reject), EINVAL);
  route_packets();
  const rdma_ucm_event_resp event = expect_event(client, EventType::rejected, 28);
  EXPECT_STREQ(reinterpret_cast<const char*>(event.param.conn.private_data), "no");

  const uint32_t second = start_connection();
  server.accept(expect_event(server, EventType::connect_request).id, make_conn_param(1));
  route_packets();
  client.destroy_id(second);
  advance_clock(1min);
  expect_event(server, EventType::rejected, 28);
  EXPECT_FALSE(server.pop_event());
}

TEST_F(UcmaTest, PassiveIdBeforeAcceptReceivesNoEvents) {
  create_listener();
  client.destroy_id(start_connection());
  route_packets();
  const uint32_t passive = expect_event(server, EventType::connect_request).id;
  EXPECT_FALSE(server.pop_event());
  EXPECT_EQ(server.accept(passive, make_conn_param(1)), EINVAL);
}

TEST_F(UcmaTest, OversizedPrivateDataFailsWithEinval) {
  create_listener();
  const uint32_t active = create_routed_id();
  EXPECT_EQ(client.connect(active, make_conn_param(1, std::string(57, 'x'))), EINVAL);
  EXPECT_EQ(client.connect(active, make_conn_param(1, std::string(56, 'x'))), 0);
  route_packets();
  const rdma_ucm_event_resp request = expect_event(server, EventType::connect_request);
  EXPECT_EQ(request.param.conn.private_data[55], 'x');
  EXPECT_EQ(server.accept(request.id, make_conn_param(1, std::string(197, 'x'))), EINVAL);
  route_packets();
  expect_event(client, EventType::rejected, 28);
}

TEST_F(UcmaTest, RequestBeyondBacklogIsQueuedOnRetransmission) {
  const uint32_t listener = create_listener("0.0.0.0", PortSpace::tcp, 2);
  for (int count = 0; count < 3; ++count) start_connection();
  expect_event(server, EventType::connect_request);
  expect_event(server, EventType::connect_request);
  EXPECT_FALSE(server.pop_event());
  advance_clock(5s);
  EXPECT_TRUE(server.readable_channels.contains(server.channel));
  EXPECT_FALSE(client.pop_event());

  // Destroying the listener rejects its unreported request.
  EXPECT_EQ(server.destroy_id(listener), 2);
  route_packets();
  expect_event(client, EventType::rejected, 28);
  EXPECT_FALSE(client.pop_event());
}

TEST_F(UcmaTest, NotifyEstablishesConnectionWithoutRtu) {
  create_listener();
  start_connection();
  const rdma_ucm_notify notify{expect_event(server, EventType::connect_request).id,
                               IBV_EVENT_COMM_EST};
  EXPECT_EQ(server.write(RDMA_USER_CM_CMD_NOTIFY, notify), EINVAL);
  server.accept(notify.id, make_conn_param(1));
  EXPECT_EQ(server.write(RDMA_USER_CM_CMD_NOTIFY, notify), 0);
  expect_event(server, EventType::established);
  EXPECT_EQ(server.write(RDMA_USER_CM_CMD_NOTIFY, notify), EISCONN);
}

TEST_F(UcmaTest, UnresponsivePeerGivesEtimedoutEvents) {
  create_listener();
  const uint32_t established = establish_connection().first;
  client.connect(create_routed_id(), make_conn_param(99));
  client.disconnect(established);
  for (const Time end = now + 70s; now < end; now += 10ms) client.device.run_expired_timers();
  client.sent_packets.erase(client.sent_packets.begin(), client.sent_packets.end() - 2);
  expect_event(client, EventType::unreachable, -ETIMEDOUT);
  expect_event(client, EventType::disconnected, -ETIMEDOUT);
}

TEST_F(UcmaTest, ExitSendsPendingDreps) {
  create_listener();
  establish_connection();
  client.disconnect(establish_connection().first);
  route_packets();
  server.device.get_bridge().send_pending_dreps();
  route_packets();
  expect_event(client, EventType::disconnected);
  EXPECT_FALSE(client.pop_event());
}

TEST_F(UcmaTest, DatagramConnectReturnsAddressHandleAttributes) {
  create_listener("::", PortSpace::udp);
  const uint32_t active = create_routed_id("fd00::2", PortSpace::udp);
  EXPECT_EQ(query_qp_attr(client, active, IBV_QPS_INIT).qkey, kUdpQkey);
  EXPECT_EQ(client.set_option(active, RDMA_OPTION_ID_ACK_TIMEOUT, uint8_t{14}), EINVAL);
  EXPECT_EQ(client.connect(active, make_conn_param(1, std::string(181, 'x'))), EINVAL);
  client.connect(active, make_conn_param(1, "who"));
  route_packets();
  const rdma_ucm_event_resp request = expect_event(server, EventType::connect_request);
  EXPECT_STREQ(reinterpret_cast<const char*>(request.param.ud.private_data), "who");
  EXPECT_EQ(request.param.ud.private_data_len, 180);
  server.accept(request.id, make_conn_param(0x33, "me"));
  route_packets();
  const rdma_ucm_ud_param ud_parameters = expect_event(client, EventType::established).param.ud;
  EXPECT_STREQ(reinterpret_cast<const char*>(ud_parameters.private_data), "me");
  EXPECT_EQ(
      std::tuple(ud_parameters.qp_num, ud_parameters.qkey, ud_parameters.ah_attr.grh.sgid_index),
      std::tuple(0x33, kUdpQkey, 12));
  EXPECT_EQ(std::bit_cast<Gid>(ud_parameters.ah_attr.grh.dgid), parse_gid("fd00::2"));

  client.connect(create_routed_id("192.0.2.2", PortSpace::udp), make_conn_param(1));
  route_packets();
  server.destroy_id(expect_event(server, EventType::connect_request).id);
  route_packets();
  expect_event(client, EventType::unreachable, CmSidrRep::kRejected);
}

TEST_F(UcmaTest, RequestMatchesListenerByAddressAndFamily) {
  const uint32_t only_ipv6 = server.create_id(PortSpace::tcp, 6);
  server.bind(only_ipv6, make_sockaddr("::", 80));
  EXPECT_EQ(server.set_option(only_ipv6, RDMA_OPTION_ID_AFONLY, 1), 0);
  server.listen(only_ipv6);
  create_listener("192.0.2.3");
  start_connection("192.0.2.2");
  expect_event(client, EventType::rejected, 8);
  start_connection("192.0.2.3");
  EXPECT_EQ(expect_event(server, EventType::connect_request).uid, 77);
  start_connection("fd00::2");
  EXPECT_EQ(expect_event(server, EventType::connect_request).uid, 6);
}

TEST_F(UcmaTest, BindFailsOnLocalConflictOrRefusedClaim) {
  const uint32_t first = create_listener("192.0.2.2");
  const uint32_t id = server.create_id();
  for (const char* ip : {"192.0.2.2", "0.0.0.0", "::", "127.0.0.1"}) {
    EXPECT_EQ(server.bind(id, make_sockaddr(ip, 80)), EADDRINUSE) << ip;
  }
  EXPECT_EQ(server.claim_count, 1);
  EXPECT_EQ(server.bind(server.create_id(PortSpace::udp), make_sockaddr("192.0.2.2", 80)), 0);
  server.destroy_id(first);
  for (const auto& [result, error] :
       {std::pair(ClaimResult::in_use, EADDRINUSE), std::pair(ClaimResult::no_capacity, ENOMEM),
        std::pair(ClaimResult::not_allowed, EACCES), std::pair(ClaimResult::accepted, 0)}) {
    server.on_claim = [claim_result = result](const ServiceClaim&) { return claim_result; };
    EXPECT_EQ(server.bind(id, make_sockaddr("192.0.2.2", 80)), error);
  }
  EXPECT_EQ(server.bind(id, make_sockaddr("192.0.2.2", 81)), EINVAL);
}

TEST_F(UcmaTest, BindToPortZeroRetriesUntilClaimIsAccepted) {
  server.on_claim = [&](const ServiceClaim&) {
    return server.claim_count < 5 ? ClaimResult::in_use : ClaimResult::accepted;
  };
  const uint32_t id = server.create_id();
  EXPECT_EQ(server.listen(id), 0);
  EXPECT_EQ(server.claim_count, 5);
  EXPECT_EQ(get_service_port(server.claims.at(0).service_id), get_local_port(server, id));
  EXPECT_GE(get_local_port(server, id), 32768);
  EXPECT_EQ(server.listen(id), EINVAL);
  server.on_claim = [](const ServiceClaim&) { return ClaimResult::in_use; };
  EXPECT_EQ(server.listen(server.create_id()), EADDRNOTAVAIL);
}

TEST_F(UcmaTest, ReuseaddrSharesPortUntilListen) {
  const auto create_reuseaddr_id = [&] {
    const uint32_t id = server.create_id();
    EXPECT_EQ(server.set_option(id, RDMA_OPTION_ID_REUSEADDR, 1), 0);
    return id;
  };
  const uint32_t wildcard_id = create_reuseaddr_id(), specific_id = create_reuseaddr_id();
  EXPECT_EQ(server.bind(wildcard_id, make_sockaddr("0.0.0.0", 80)), 0);
  EXPECT_EQ(server.bind(specific_id, make_sockaddr("192.0.2.2", 80)), 0);
  EXPECT_EQ(server.bind(server.create_id(), make_sockaddr("0.0.0.0", 80)), EADDRINUSE);
  EXPECT_EQ(server.listen(wildcard_id), EADDRINUSE);
  EXPECT_EQ(server.claim_count, 0);
  server.destroy_id(specific_id);
  EXPECT_EQ(server.listen(wildcard_id), 0);
  EXPECT_EQ(server.claims.size(), 1);
  EXPECT_EQ(server.bind(create_reuseaddr_id(), make_sockaddr("0.0.0.0", 80)), EADDRINUSE);
}

TEST_F(UcmaTest, ConnectingIdsCanExceedEphemeralPortCount) {
  for (int count = 0; count < 30'000; ++count) {
    ASSERT_EQ(client.resolve(client.create_id(), make_sockaddr("192.0.2.2", 80)), 0);
  }
  EXPECT_EQ(client.claim_count, 0);
}

TEST_F(UcmaTest, ForeignAddressFailsAndIsReportedToRouter) {
  const uint32_t id = client.create_id();
  EXPECT_EQ(client.bind(id, make_sockaddr("192.0.2.9")), EADDRNOTAVAIL);
  EXPECT_EQ(client.resolve(id, make_sockaddr("192.0.2.2", 80), make_sockaddr("192.0.2.9")),
            EADDRNOTAVAIL);
  EXPECT_EQ(client.claim_count, 2);
  EXPECT_TRUE(client.claims.empty());
}

TEST_F(UcmaTest, LoopbackBindsNoDeviceAndResolvesToVfAddress) {
  const uint32_t id = client.create_id();
  EXPECT_EQ(client.bind(id, make_sockaddr("127.0.0.1")), 0);
  EXPECT_EQ(client.query_route(id).node_guid, 0);
  EXPECT_EQ(format_address(client.query_route(resolve_route_to(id, "192.0.2.2")).src_addr),
            format_address("192.0.2.1", get_local_port(client, id)));
  EXPECT_EQ(format_address(client.query_route(create_routed_id("::1")).dst_addr),
            format_address("fd00::1", 80));
}

TEST_F(UcmaTest, ResolveWithoutAddressOfFamilyGivesAddrError) {
  client.vf.gids.back() = {};
  const uint32_t id = client.create_id();
  EXPECT_EQ(client.resolve(id, make_sockaddr("fd00::2", 80)), ENETUNREACH);
  client.network.add_route("::", {.interface = 1});
  EXPECT_EQ(client.resolve(id, make_sockaddr("fd00::2", 80)), 0);
  expect_event(client, EventType::addr_error, -ENODEV);
  EXPECT_EQ(client.resolve_route(id), EINVAL);
  EXPECT_EQ(client.resolve(id, make_sockaddr("192.0.2.2", 80)), EINVAL);
}

TEST_F(UcmaTest, ConnectionKeepsAddressWhenGidTableChanges) {
  create_listener();
  const uint32_t active = establish_connection().first, unconnected_id = create_routed_id();
  std::swap(client.vf.gids[0], client.vf.gids[1]);
  client.disconnect(active);
  EXPECT_EQ(client.sent_packets.at(0).address.gid_index, VirtualGidIndex(0));
  route_packets();
  client.vf.gids[0] = {};
  EXPECT_EQ(client.connect(unconnected_id, make_conn_param(1)), EADDRNOTAVAIL);
  client.vf.physical.reset();
  ib_uverbs_qp_attr attributes{};
  EXPECT_EQ(query_qp_attr(client, unconnected_id, IBV_QPS_INIT, attributes), ENODEV);
  client.vf.gids[0] = {*parse_gid("192.0.2.1")};
}

TEST_F(UcmaTest, MigrateMovesOnlyTheListenersQueuedRequests) {
  const uint32_t listener = create_listener(), unrelated_id = server.create_id();
  start_connection();
  expect_event(server, EventType::connect_request);
  start_connection();
  server.resolve(unrelated_id, make_sockaddr("192.0.2.1", 80));
  const ChannelId old_channel = std::exchange(server.channel, server.ucma.get_ids().open_channel());
  EXPECT_EQ(server.listen(listener), EINVAL);

  rdma_ucm_migrate_resp migrate_response{};
  rdma_ucm_migrate_id migrate{.id = listener, .fd = 99};
  EXPECT_EQ(server.write_with_response(RDMA_USER_CM_CMD_MIGRATE_ID, migrate, migrate_response),
            EINVAL);
  migrate.fd = static_cast<uint32_t>(old_channel);
  EXPECT_EQ(server.write_with_response(RDMA_USER_CM_CMD_MIGRATE_ID, migrate, migrate_response), 0);
  EXPECT_EQ(migrate_response.events_reported, 1);
  EXPECT_EQ(server.readable_channels.size(), 2);
  server.ucma.close_channel(old_channel);
  EXPECT_EQ(server.accept(expect_event(server, EventType::connect_request).id, make_conn_param(1)),
            0);
  EXPECT_FALSE(server.pop_event());
}

TEST_F(UcmaTest, PathTakesInterfaceAttributesAndReachesPassiveEnd) {
  client.vf.address_attributes.assign(
      3,
      {.interface_mtu = 2144, .hop_limit = 9, .default_tos = 106, .service_levels = {1, 3, 6, 5}});
  create_listener();
  const uint32_t active = create_routed_id();
  const ib_user_path_rec path = client.query_route(active).ib_route[0];
  EXPECT_EQ(
      std::tuple(path.mtu, path.hop_limit, path.traffic_class, path.sl, path.packet_life_time),
      std::tuple(IBV_MTU_2048, 9, 106, 3, 16));
  EXPECT_EQ(ntohl(path.flow_label), (get_local_port(client, active) * 31U + 80) & 0xfffff);
  client.connect(active, make_conn_param(1));
  const Peer peer = client.sent_packets.at(0).address.peer;
  EXPECT_EQ(std::pair(+peer.sl, +peer.traffic_class), std::pair(3, 106));
  route_packets();
  const ib_uverbs_qp_attr rtr =
      query_qp_attr(server, expect_event(server, EventType::connect_request).id, IBV_QPS_RTR);
  EXPECT_EQ(std::tuple(rtr.path_mtu, rtr.ah_attr.sl, rtr.ah_attr.grh.traffic_class),
            std::tuple(IBV_MTU_2048, 3, 106));

  const uint32_t id_with_tos = client.create_id();
  client.set_option(id_with_tos, RDMA_OPTION_ID_TOS, uint8_t{0});
  client.vf.address_attributes[1].interface_mtu = 2143;
  const ib_user_path_rec other_path =
      client.query_route(resolve_route_to(id_with_tos, "192.0.2.2")).ib_route[0];
  EXPECT_EQ(std::tuple(other_path.mtu, other_path.traffic_class, other_path.sl),
            std::tuple(IBV_MTU_1024, 0, 1));
}

TEST_F(UcmaTest, SourceIsVfAddressOnInterfaceOfRoute) {
  client.network.add_address("198.51.100.1", 1);
  client.network.add_address("192.0.2.1", 2);
  client.network.add_address("203.0.113.5", 3);
  client.network.add_route("0.0.0.0", {.interface = 3, .has_gateway = true});
  client.network.add_route("0.0.0.0", {.interface = 2, .has_gateway = true});
  client.network.add_route("192.0.3.0", {.interface = 1, .prefix_length = 24, .hop_limit = 7});
  EXPECT_EQ(resolve_source("192.0.3.2"), *parse_gid("198.51.100.1"));
  EXPECT_EQ(client.query_route(create_routed_id("192.0.3.2")).ib_route[0].hop_limit, 7);
  EXPECT_EQ(resolve_source("203.0.113.5"), std::unexpected(-ENODEV));
  EXPECT_EQ(resolve_source("100.64.0.1"), std::unexpected(-ENODEV));
  EXPECT_EQ(client.bind(client.create_id(), make_sockaddr("203.0.113.5")), ENODEV);
  client.network.add_address("192.0.2.9", 2);
  EXPECT_EQ(client.bind(client.create_id(), make_sockaddr("192.0.2.9")), EADDRNOTAVAIL);
}

TEST_F(UcmaTest, VfInterfaceNeedsEquallySpecificRouteIfBestRouteUsesAnother) {
  client.network.add_address("198.51.100.1", 1);
  client.network.add_address("192.0.2.1", 2);
  for (const uint32_t interface : {3U, 2U})
    client.network.add_route("10.0.0.0", {interface, {}, 8, 0, false, true});
  client.network.add_route("10.1.0.0", {.interface = 3, .prefix_length = 16});
  client.network.add_address("10.2.0.1", 3);
  EXPECT_EQ(resolve_source("10.0.0.2"), *parse_gid("192.0.2.1"));
  EXPECT_EQ(resolve_source("10.1.0.2"), std::unexpected(-ENODEV));
  EXPECT_EQ(resolve_source("10.2.0.1"), std::unexpected(-ENODEV));
}

TEST_F(UcmaTest, NamespaceWithoutVfAddressIgnoresItsRoutes) {
  client.network.add_address("10.244.0.5", 1);
  client.network.add_route("0.0.0.0", {.interface = 1, .hop_limit = 7});
  EXPECT_EQ(resolve_source("198.51.7.2"), *parse_gid("198.51.100.1"));
  EXPECT_EQ(client.query_route(create_routed_id()).ib_route[0].hop_limit, 64);
  EXPECT_EQ(resolve_source("10.244.0.5"), std::unexpected(-ENODEV));
}

TEST_F(UcmaTest, NeighborLookupIsSharedAndRepeatedUntilTimeout) {
  client.are_neighbors_known = false;
  const uint32_t early_id = client.create_id(), late_id = client.create_id(),
                 destroyed_id = client.create_id();
  client.resolve(early_id, make_sockaddr("192.0.2.2", 80));
  client.resolve(destroyed_id, make_sockaddr("192.0.2.2", 80));
  client.destroy_id(destroyed_id);
  EXPECT_EQ(client.resolve_route(early_id), EINVAL);
  now += 1s;
  client.resolve(late_id, make_sockaddr("192.0.2.2", 80));
  EXPECT_EQ(client.neighbor_queries,
            (std::vector{NeighborQuery{PhysicalGidIndex(11), *parse_gid("192.0.2.2")}}));
  complete_neighbor_lookups(ETIMEDOUT);
  EXPECT_FALSE(client.pop_event());
  now += 1s;
  complete_neighbor_lookups(ETIMEDOUT);
  EXPECT_EQ(expect_event(client, EventType::addr_error, -ETIMEDOUT).id, early_id);
  EXPECT_EQ(client.query_route(early_id).node_guid, 0);
  complete_neighbor_lookups(0);
  EXPECT_EQ(expect_event(client, EventType::addr_resolved).id, late_id);
}

TEST_F(UcmaTest, BindFollowsSysctls) {
  server.network.settings = {
      .first_local_port = 9, .last_local_port = 9, .is_bind_ipv6_only = true};
  const uint32_t id = server.create_id();
  EXPECT_EQ(server.bind(id, make_sockaddr("::")), 0);
  EXPECT_EQ(get_local_port(server, id), 9);
  EXPECT_EQ(server.bind(server.create_id(), make_sockaddr("0.0.0.0", 9)), 0);
}

TEST_F(UcmaTest, RemovalEndsIdsWithDeviceAndKeepsWildcardListener) {
  create_listener();
  const uint32_t passive = establish_connection().second;
  const uint32_t multicast_id = create_multicast_id(), resolving_id = client.create_id();
  client.network.add_route("192.0.2.0", {.interface = 7, .prefix_length = 24});
  const uint32_t member = join_group(client, multicast_id, "239.1.2.3").value();
  reply_to_join("239.1.2.3", true);
  expect_event(client, EventType::multicast_join);
  client.are_neighbors_known = false;
  client.resolve(resolving_id, make_sockaddr("192.0.2.2", 80));
  client.are_neighbors_known = true;

  for (FakeProcess* process : {&client, &server, &server})
    process->ucma.on_device_removed(process->device);
  EXPECT_EQ(expect_event(server, EventType::device_removal).id, passive);
  expect_event(client, EventType::device_removal);
  expect_event(client, EventType::device_removal);
  EXPECT_EQ(expect_event(client, EventType::addr_error, -ENODEV).id, resolving_id);
  EXPECT_TRUE(client.claims.empty() && client.groups.empty() && client.network.memberships.empty());
  EXPECT_EQ(server.disconnect(passive), ENXIO);
  EXPECT_EQ(leave_group(client, member), std::unexpected(ENXIO));
  advance_clock(1min);
  EXPECT_FALSE(server.pop_event());
  EXPECT_EQ(server.destroy_id(passive), 2);
  establish_connection();
}

TEST_F(UcmaTest, JoinWaitsForServiceAndMembersShareGroup) {
  const uint32_t id = create_multicast_id();
  const uint32_t first = join_group(client, id, "239.1.2.3").value();
  EXPECT_FALSE(client.pop_event());
  EXPECT_TRUE(client.network.memberships.empty());
  reply_to_join("239.1.2.3", true);
  const rdma_ucm_event_resp event = expect_event(client, EventType::multicast_join);
  const rdma_ucm_ud_param& parameters = event.param.ud;
  EXPECT_EQ(std::tuple(event.uid, event.id, parameters.qp_num, parameters.qkey,
                       parameters.ah_attr.grh.sgid_index),
            std::tuple(99, first, 0xffffff, kUdpQkey, 11));
  EXPECT_EQ(std::bit_cast<Gid>(parameters.ah_attr.grh.dgid), parse_gid("239.1.2.3"));
  EXPECT_TRUE(client.network.memberships.contains({7, *parse_gid("239.1.2.3")}));
  reply_to_join("239.1.2.3", true);  // As after a restart of the service.
  EXPECT_FALSE(client.pop_event());

  const uint32_t second = join_group(client, id, "239.1.2.3").value();
  EXPECT_EQ(leave_group(client, first), 1U);
  EXPECT_EQ(client.groups.size(), 1);
  EXPECT_EQ(leave_group(client, second), 0U);  // Its event was not read.
  EXPECT_FALSE(client.pop_event());
  EXPECT_TRUE(client.groups.empty());
  EXPECT_EQ(leave_group(client, second), std::unexpected(ENOENT));
  EXPECT_EQ(client.destroy_id(id), 1);
}

TEST_F(UcmaTest, RefusedOrFailedJoinGivesMulticastError) {
  const uint32_t id = create_multicast_id();
  const uint32_t member = join_group(client, id, "239.1.2.3").value();
  reply_to_join("239.1.2.3", true);
  reply_to_join("239.1.2.3", false);
  expect_event(client, EventType::multicast_join);
  expect_event(client, EventType::multicast_error, -ENOMEM);
  EXPECT_TRUE(client.groups.empty() && client.network.memberships.empty());
  EXPECT_EQ(leave_group(client, member), 2U);

  client.network.membership_error = EMFILE;
  EXPECT_TRUE(join_group(client, id, "239.1.2.3"));
  reply_to_join("239.1.2.3", true);
  expect_event(client, EventType::multicast_error, -EMFILE);
  EXPECT_TRUE(client.groups.empty());
  EXPECT_EQ(join_group(client, id, "192.0.2.2"), std::unexpected(EINVAL));
}

TEST_F(UcmaTest, OnlySendOnlyJoinWorksOutsideNamespaceOfInterface) {
  const uint32_t id = client.create_id(PortSpace::udp);
  client.bind(id, make_sockaddr("192.0.2.1"));
  EXPECT_EQ(join_group(client, id, "239.1.2.3"), std::unexpected(ENODEV));
  rdma_ucm_join_mcast join{.id = id,
                           .addr_size = sizeof(sockaddr_in),
                           .join_flags = RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER};
  const sockaddr_in6 group = make_sockaddr("239.1.2.3");
  std::memcpy(&join.addr, &group, sizeof group);
  rdma_ucm_create_id_resp response{};
  EXPECT_EQ(client.write_with_response(RDMA_USER_CM_CMD_JOIN_MCAST, join, response), 0);
  reply_to_join("239.1.2.3", true);
  expect_event(client, EventType::multicast_join);
  EXPECT_TRUE(client.network.memberships.empty());
}

TEST_F(UcmaTest, UnsupportedCommandsFailImmediately) {
  const uint32_t id = create_routed_id("192.0.2.2", PortSpace::udp);
  EXPECT_EQ(client.write(RDMA_USER_CM_CMD_BIND, rdma_ucm_bind{.id = id}), EINVAL);
  EXPECT_EQ(client.write(RDMA_USER_CM_CMD_SET_OPTION,
                         rdma_ucm_set_option{0, id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH + 1}),
            ENOSYS);
  EXPECT_EQ(client.write(RDMA_USER_CM_CMD_JOIN_MCAST + 1, id), EINVAL);
  EXPECT_EQ(client.bind(client.create_id(), sockaddr_in6{AF_UNIX}), EINVAL);
  rdma_ucm_create_id_resp created{};
  EXPECT_EQ(client.write_with_response(
                RDMA_USER_CM_CMD_CREATE_ID,
                rdma_ucm_create_id{.ps = RDMA_PS_IB, .qp_type = IBV_QPT_XRC_SEND}, created),
            EINVAL);
}

TEST_F(UcmaTest, MalformedCommandFailsAndOlderLayoutSucceeds) {
  const uint32_t id = client.create_id();
  client.resolve(id, make_sockaddr("192.0.2.2", 80));
  rdma_ucm_event_resp event{.ece = {7, 7}};
  const rdma_ucm_get_event get_event{reinterpret_cast<uintptr_t>(&event)};
  const Octets<8> truncated_command{RDMA_USER_CM_CMD_LISTEN, 0, 0, 0, 8};
  EXPECT_EQ(execute_command(client.ucma, client.channel, Bytes(truncated_command).first(7), client),
            EINVAL);
  EXPECT_EQ(execute_command(client.ucma, client.channel, truncated_command, client), EINVAL);
  EXPECT_EQ(client.write(RDMA_USER_CM_CMD_GET_EVENT, id, sizeof event), EINVAL);
  EXPECT_EQ(client.write(RDMA_USER_CM_CMD_GET_EVENT, get_event, 8), ENOSPC);
  EXPECT_EQ(client.write(RDMA_USER_CM_CMD_GET_EVENT, rdma_ucm_get_event{}, sizeof event), EFAULT);
  EXPECT_EQ(client.set_option(id, RDMA_OPTION_ID_TOS, 0), EINVAL);
  EXPECT_EQ(client.listen(id + 1), ENOENT);
  EXPECT_EQ(client.disconnect(id), EINVAL);

  EXPECT_EQ(
      client.write(RDMA_USER_CM_CMD_GET_EVENT, get_event, offsetof(rdma_ucm_event_resp, reserved)),
      0);
  EXPECT_EQ(std::pair(event.id, event.ece.vendor_id), std::pair(id, 7U));
  client.resolve_route(id);
  const rdma_ucm_connect connect{make_conn_param(1), id};
  EXPECT_EQ(client.write_bytes(
                RDMA_USER_CM_CMD_CONNECT,
                {reinterpret_cast<const uint8_t*>(&connect), offsetof(rdma_ucm_connect, ece)}, 0),
            0);
}

}  // namespace
}  // namespace madtun::rdmacm
