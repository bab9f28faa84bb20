// Tests the ucma layer on InfiniBand. The fixture is the service, the SA and the fabric.
#include "guest/rdmacm/ucma/attributes.hpp"
#include "tests/unit/rdmacm/ucma_helpers.hpp"

namespace madtun::rdmacm {
namespace {

using PathMad = SaMad<PathRecord>;
using MemberMad = SaMad<McMemberRecord>;

constexpr uint64_t kTcpService = 0x0106'0050, kIbService = 0x013f'0050;  // Both are port 80.
constexpr uint64_t kCommonPathComponents = 0x380f;
constexpr Lid kMlid{0xc001};

struct InfinibandTest : testing::Test {
  // Checks that no entry, timer, claim or event remains after the test.
  void TearDown() override {
    for (FakeProcess* process : {&client, &server}) process->ucma.close_channel(process->channel);
    advance_clock(10min);
    for (FakeProcess* process : {&client, &server}) {
      EXPECT_EQ(process->ucma.count_entries(), 0);
      EXPECT_EQ(process->device.get_next_deadline(), kNever);
      EXPECT_TRUE(process->claims.empty() && process->readable_channels.empty());
    }
  }

  void advance_clock(Duration duration) {
    for (const Time end = now + duration; now < end;) {
      now = std::min({end, client.device.get_next_deadline(), server.device.get_next_deadline()});
      client.device.run_expired_timers();
      server.device.run_expired_timers();
    }
  }
  void send_address_reply(const char* ip, ResolveResult result, const char* gid = "fe80::b") {
    client.device.get_infiniband_driver().on_address_resolution({to_gid(ip), to_gid(gid), result});
  }
  void respond(GuestPacket request, Status status = Status::ok) {
    if (request.mad.header().attr_id == PathRecord::kAttribute) {
      PathRecord& record = request.mad.view<PathMad>().record;
      record = {.service_id = record.service_id,
                .dgid = record.dgid,
                .sgid = record.sgid,
                .dlid = server.vf.lid,
                .slid = source_lid,
                .flowlabel_hoplimit = flow_and_hop_limit,
                .tclass = 6,
                .pkey = record.pkey,
                .qosclass_sl = 5,
                .mtu = 0x84,
                .rate = 0x87,
                .packetlifetime = 0x92};
    } else {
      McMemberRecord& record = request.mad.view<MemberMad>().record;
      record.mlid = mlid;
      if (!record.mgid) record.mgid = to_gid("ff12:a01b::1");
    }
    request.mad.convert_to_response(status);
    client.device.receive(request);
  }
  // Delivers the sender's only packet, and returns it as sent.
  static GuestPacket deliver_packet(FakeProcess& sender, FakeProcess& receiver) {
    const GuestPacket sent = pop_packet(sender);
    GuestPacket received = sent;
    Peer& peer = received.address.peer;
    EXPECT_TRUE(receiver.vf.has_lid(peer.lid));
    peer.lid = Lid(sender.vf.lid.value() | std::exchange(peer.path_bits, 0));
    peer.gid = peer.has_grh != 0 ? sender.vf.gids.at(0).gid : Gid();
    receiver.device.receive(received);
    return sent;
  }

  uint32_t create_listener(const char* ip = "0.0.0.0", PortSpace space = PortSpace::tcp) {
    const uint32_t id = server.create_id(space);
    EXPECT_EQ(server.bind(id, make_sockaddr(ip, 80)), 0);
    EXPECT_EQ(server.listen(id), 0);
    return id;
  }
  uint32_t resolve_address(uint32_t id, const char* ip = "192.0.2.2", uint16_t port = 80) {
    EXPECT_EQ(client.resolve(id, make_sockaddr(ip, port)), 0);
    send_address_reply(ip, ResolveResult::resolved);
    expect_event(client, EventType::addr_resolved);
    return id;
  }
  uint32_t resolve_route(uint32_t id) {
    EXPECT_EQ(client.resolve_route(id), 0);
    if (!client.sent_packets.empty()) respond(pop_packet(client));
    expect_event(client, EventType::route_resolved);
    return id;
  }
  uint32_t create_routed_id(PortSpace space = PortSpace::tcp, const char* ip = "192.0.2.2") {
    return resolve_route(resolve_address(client.create_id(space), ip));
  }
  // Returns the passive id.
  uint32_t establish_connection(uint32_t active) {
    EXPECT_EQ(client.connect(active, make_conn_param(active)), 0);
    last_req = deliver_packet(client, server);
    const uint32_t passive = expect_event(server, EventType::connect_request).id;
    EXPECT_EQ(server.accept(passive, make_conn_param(passive)), 0);
    last_rep = deliver_packet(server, client);
    expect_event(client, EventType::connect_response);
    EXPECT_EQ(client.confirm(active), 0);
    deliver_packet(client, server);
    expect_event(server, EventType::established);
    return passive;
  }
  // Returns the source and the destination.
  static std::pair<SocketAddress, SocketAddress> query(FakeProcess& process, uint32_t id,
                                                       uint32_t option) {
    rdma_ucm_query_addr_resp response{};
    EXPECT_EQ(process.write_with_response(RDMA_USER_CM_CMD_QUERY,
                                          rdma_ucm_query{.id = id, .option = option}, response),
              0);
    return {SocketAddress::from_storage(&response.src_addr, response.src_size).value(),
            SocketAddress::from_storage(&response.dst_addr, response.dst_size).value()};
  }

  uint32_t create_multicast_id(PortSpace space = PortSpace::udp) {
    const uint32_t id = client.create_id(space);
    EXPECT_EQ(client.bind(id, make_sockaddr("192.0.2.1")), 0);
    return id;
  }
  std::expected<uint32_t, int> join(uint32_t id, const SocketAddress& group, uint16_t flags = 0) {
    rdma_ucm_join_mcast command{.id = id, .join_flags = flags};
    command.addr_size = group.write_storage(&command.addr);
    rdma_ucm_create_id_resp response{};
    if (const int error =
            client.write_with_response(RDMA_USER_CM_CMD_JOIN_MCAST, command, response))
      return std::unexpected(error);
    return response.id;
  }
  // Returns the member's handle.
  uint32_t complete_join(uint32_t id, const char* group = "239.1.2.3") {
    const uint32_t member = join_group(client, id, group).value();
    respond(pop_packet(client));
    expect_event(client, EventType::multicast_join);
    return member;
  }

  Time now{1h};
  FakeProcess client{make_infiniband_port(8, 0xa, {"192.0.2.1", "fd00::1"}), now, 1};
  FakeProcess server{make_infiniband_port(16, 0xb, {"192.0.2.2", "192.0.2.3", "fd00::2"}), now, 2};
  // The fields of the SA's responses.
  Lid source_lid{8};
  uint32_t flow_and_hop_limit = 0;
  Lid mlid = kMlid;
  GuestPacket last_req, last_rep;
};

TEST_F(InfinibandTest, ConnectionUsesPathRecordAndPhysicalIndexes) {
  create_listener();
  const uint32_t active = create_routed_id(), passive = establish_connection(active);
  const auto& req = last_req.mad.view<CmReq>();
  EXPECT_EQ(std::tuple(req.pkey, req.primary.local_lid, req.primary.remote_lid,
                       req.primary.local_gid, req.primary.remote_gid),
            std::tuple(Pkey(0x8010), Lid(8), Lid(16), to_gid("fe80::a"), to_gid("fe80::b")));
  EXPECT_EQ(CmPath::SubnetLocal::get(req.primary), 1);
  for (const GuestPacket* packet : {&last_req, &last_rep}) {
    const auto& [peer, pkey_index, gid_index] = packet->address;
    EXPECT_EQ(std::tuple(peer.sl, peer.has_grh, pkey_index.value()), std::tuple(5, 0, 1));
  }
  for (const auto& [process, id, dlid] : {std::tuple(&client, active, 16), {&server, passive, 8}}) {
    EXPECT_EQ(query_qp_attr(*process, id, IBV_QPS_INIT).pkey_index, 4);
    const ib_uverbs_qp_attr rtr = query_qp_attr(*process, id, IBV_QPS_RTR);
    EXPECT_EQ(std::tuple(rtr.path_mtu, rtr.ah_attr.dlid, rtr.ah_attr.sl, rtr.ah_attr.static_rate,
                         rtr.ah_attr.is_global),
              std::tuple(IBV_MTU_2048, dlid, 5, 7, 0));
    EXPECT_EQ(query_qp_attr(*process, id, IBV_QPS_RTS).timeout, 19);
  }
  const rdma_ucm_query_route_resp route = server.query_route(passive);
  EXPECT_EQ(format_address(route.src_addr), format_address("192.0.2.2", 80));
  EXPECT_EQ(format_address(route.dst_addr),
            format_address("192.0.2.1", get_local_port(client, active)));
}

TEST_F(InfinibandTest, HopLimitOrRequiredGrhAddsGrhWithPhysicalGidIndex) {
  create_listener();
  const auto expect_grh = [&](uint8_t hop_limit) {
    advance_clock(1s);
    const uint32_t active = create_routed_id(), passive = establish_connection(active);
    const ib_uverbs_ah_attr sender = query_qp_attr(client, active, IBV_QPS_RTR).ah_attr;
    EXPECT_EQ(std::tuple(sender.is_global, sender.grh.hop_limit, sender.grh.sgid_index,
                         sender.grh.traffic_class, sender.grh.flow_label),
              std::tuple(1, hop_limit, 3, 6, flow_and_hop_limit >> 8));
    const ib_uverbs_ah_attr receiver = query_qp_attr(server, passive, IBV_QPS_RTR).ah_attr;
    EXPECT_EQ(std::tuple(receiver.is_global, receiver.grh.hop_limit, receiver.dlid, receiver.sl,
                         std::bit_cast<Gid>(receiver.grh.dgid)),
              std::tuple(1, 255, 8, 5, to_gid("fe80::a")));
    EXPECT_EQ(last_req.mad.view<CmReq>().primary.local_lid,
              hop_limit > 1 ? kPermissiveLid : Lid(8));
  };
  client.adapter.is_grh_required = true;
  expect_grh(1);
  client.adapter.is_grh_required = false;
  flow_and_hop_limit = 0x12345'40;
  expect_grh(64);
}

TEST_F(InfinibandTest, SourceLidSelectsPathBits) {
  create_listener();
  client.vf.lmc = 2;
  source_lid = Lid(10);
  const uint32_t active = create_routed_id(), passive = establish_connection(active);
  EXPECT_EQ(query_qp_attr(client, active, IBV_QPS_RTR).ah_attr.src_path_bits, 2);
  EXPECT_EQ(query_qp_attr(server, passive, IBV_QPS_RTR).ah_attr.dlid, 10);
}

TEST_F(InfinibandTest, PathQueryHasComponentsOfKernel) {
  client.vf.ip_interface.pkey = client.vf.pkeys[1] = Pkey(0x0010);
  const uint32_t id = client.create_id();
  client.set_option(id, RDMA_OPTION_ID_TOS, uint8_t{0x21});
  resolve_address(id);
  const GuestPacket ipv4 = pop_packet(client);
  EXPECT_EQ(std::tuple(ipv4.address.peer.lid, ipv4.address.peer.sl), std::tuple(Lid(1), 1));
  const auto& [header, record] = ipv4.mad.view<PathMad>();
  EXPECT_EQ(header.comp_mask, kCommonPathComponents | 1 << 14);
  EXPECT_EQ(
      std::tuple(+record.service_id, record.sgid, record.dgid, record.pkey, +record.qosclass_sl,
                 record.reversible_numpath),
      std::tuple(kTcpService, to_gid("fe80::a"), to_gid("fe80::b"), Pkey(0x8010), 0x210, 0x81));

  sockaddr_in6 source = make_sockaddr("fd00::1");
  source.sin6_flowinfo = htonl(0x42 << 20);
  const uint32_t ipv6_id = client.create_id();
  client.bind(ipv6_id, source);
  resolve_address(ipv6_id, "fd00::2");
  const PathMad ipv6 = pop_packet(client).mad.view<PathMad>();
  EXPECT_EQ(std::pair(+ipv6.sa.comp_mask, ipv6.record.tclass),
            std::pair(kCommonPathComponents | 1 << 10, 0x42));
}

TEST_F(InfinibandTest, AddressRequestIsSharedAndRepeatedUntilTimeout) {
  const uint32_t first = client.create_id(), second = client.create_id();
  client.resolve(first, make_sockaddr("192.0.2.2"));
  advance_clock(1s);
  client.resolve(second, make_sockaddr("192.0.2.2"));
  for (const ResolveResult result :
       {ResolveResult::unavailable, ResolveResult::no_capacity, ResolveResult::no_response}) {
    EXPECT_EQ(std::exchange(client.address_requests, {}), std::vector{to_gid("192.0.2.2")});
    send_address_reply("192.0.2.2", result);
    EXPECT_TRUE(client.address_requests.empty());
    advance_clock(InfinibandDriver::kAddressRetryDelay);
  }
  client.ucma.on_port_changed(client.device, true);
  EXPECT_EQ(client.address_requests.size(), 2);
  advance_clock(699ms);
  EXPECT_FALSE(client.pop_event());
  advance_clock(1ms);
  EXPECT_EQ(expect_event(client, EventType::addr_error, -ETIMEDOUT).id, first);
  send_address_reply("192.0.2.2", ResolveResult::resolved);
  EXPECT_EQ(expect_event(client, EventType::addr_resolved).id, second);
  EXPECT_TRUE(client.sent_packets.empty());  // Port 0 has no prefetch.
  resolve_address(first);
}

TEST_F(InfinibandTest, CachedAddressAndPathCompleteInCallAndExpire) {
  create_routed_id();
  client.address_requests.clear();
  const uint32_t id = client.create_id();
  client.resolve(id, make_sockaddr("192.0.2.2", 80));
  client.resolve_route(id);
  expect_event(client, EventType::addr_resolved);
  expect_event(client, EventType::route_resolved);
  EXPECT_TRUE(client.address_requests.empty() && client.sent_packets.empty());

  advance_clock(250ms);
  server.vf.lid = Lid(32);
  EXPECT_EQ(ntohs(client.query_route(create_routed_id()).ib_route[0].dlid), 32);
  EXPECT_EQ(client.address_requests.size(), 1);
}

TEST_F(InfinibandTest, PrefetchPostsNoEventAndIsReplacedIfTosChanges) {
  const uint32_t id = resolve_address(client.create_id());
  respond(pop_packet(client));
  EXPECT_FALSE(client.pop_event());
  client.set_option(id, RDMA_OPTION_ID_TOS, uint8_t{1});
  client.resolve_route(id);
  EXPECT_FALSE(client.pop_event());
  EXPECT_EQ(pop_packet(client).mad.view<PathMad>().record.qosclass_sl, 0x10);
}

TEST_F(InfinibandTest, PathQueryIsRetriedOnTimeoutAndBusyButNotOnError) {
  const uint32_t id = resolve_address(client.create_id());
  client.resolve_route(id);
  EXPECT_EQ(client.resolve_route(id), EINVAL);
  const GuestPacket request = pop_packet(client);
  respond(request, Status::busy);
  EXPECT_TRUE(client.sent_packets.empty());
  advance_clock(10ms);
  EXPECT_EQ(pop_packet(client).mad.header().tid, request.mad.header().tid);
  advance_clock(1s);
  pop_packet(client);
  advance_clock(990ms);
  expect_event(client, EventType::route_error, -ETIMEDOUT);
  respond(request);
  advance_clock(1min);
  EXPECT_TRUE(!client.pop_event() && client.sent_packets.empty());

  client.resolve_route(id);
  respond(pop_packet(client), Status::sa_no_records);
  expect_event(client, EventType::route_error, -EINVAL);
  resolve_route(id);
}

TEST_F(InfinibandTest, PathQueryWaitsForActivePortAndUsesCurrentGid) {
  const uint32_t id = client.create_id();
  client.bind(id, make_sockaddr("192.0.2.1"));
  resolve_address(id, "192.0.2.2", 0);
  client.vf.state = LinkState::init;
  client.vf.gids = {{to_gid("fe80::c")}};
  client.resolve_route(id);
  EXPECT_TRUE(client.sent_packets.empty());
  client.vf.state = LinkState::active;
  client.vf.sm_lid = Lid(2);
  client.ucma.on_port_changed(client.device, false);
  const GuestPacket request = pop_packet(client);
  EXPECT_EQ(request.address.peer.lid, Lid(2));
  EXPECT_EQ(request.mad.view<PathMad>().record.sgid, to_gid("fe80::c"));
}

TEST_F(InfinibandTest, DestroyAndRemovalCancelPendingResolutions) {
  const uint32_t routing_id = resolve_address(client.create_id());
  client.resolve_route(routing_id);
  client.destroy_id(routing_id);
  const uint32_t id = client.create_id();
  client.resolve(id, make_sockaddr("192.0.2.3", 80));
  client.ucma.on_device_removed(client.device);
  EXPECT_EQ(expect_event(client, EventType::addr_error, -ENODEV).id, id);
  EXPECT_EQ(client.device.get_next_deadline(), kNever);
}

TEST_F(InfinibandTest, HostAddressIsValidDestinationButNotSource) {
  client.network.add_address("192.0.2.2", 3);
  client.network.add_route("0.0.0.0", {.interface = 1, .has_gateway = true});
  EXPECT_EQ(client.bind(client.create_id(), make_sockaddr("192.0.2.2")), ENODEV);
  EXPECT_EQ(client.bind(client.create_id(), make_sockaddr("192.0.2.9")), EADDRNOTAVAIL);
  create_routed_id();
}

TEST_F(InfinibandTest, LoopbackAndMulticastAddressesNeedNoService) {
  for (const auto& [ip, gid] :
       {std::pair("127.0.0.1", "fe80::a"), {"239.1.2.3", "ff12:401b:8010::f01:203"}}) {
    const uint32_t id = client.create_id();
    client.resolve(id, make_sockaddr(ip));
    expect_event(client, EventType::addr_resolved);
    EXPECT_EQ(query(client, id, RDMA_USER_CM_QUERY_GID).second.gid, to_gid(gid));
  }
  EXPECT_TRUE(client.address_requests.empty());
}

TEST_F(InfinibandTest, RequestMatchesListenerByHeaderAddressAndPartition) {
  create_listener("192.0.2.3");
  const auto expect_rejection = [&](const char* ip) {
    const uint32_t id = create_routed_id(PortSpace::tcp, ip);
    client.connect(id, make_conn_param(id));
    deliver_packet(client, server);
    deliver_packet(server, client);
    expect_event(client, EventType::rejected, CmRej::kNoSuchService);
  };
  expect_rejection("192.0.2.2");
  establish_connection(create_routed_id(PortSpace::tcp, "192.0.2.3"));
  client.vf.ip_interface.pkey = Pkey(0x8020);
  expect_rejection("192.0.2.3");
}

TEST_F(InfinibandTest, RejWithoutGrhFindsPassiveConnectionByLid) {
  create_listener();
  const uint32_t active = create_routed_id();
  client.connect(active, make_conn_param(1));
  deliver_packet(client, server);
  server.accept(expect_event(server, EventType::connect_request).id, make_conn_param(2));
  client.destroy_id(active);
  deliver_packet(client, server);
  expect_event(server, EventType::rejected, CmRej::kTimeout);
}

TEST_F(InfinibandTest, SidrReturnsQkeyOfPortSpaceAndPathAttributes) {
  for (const auto& [space, qkey] :
       {std::pair(PortSpace::udp, kUdpQkey), {PortSpace::ipoib, 0x0b1b}}) {
    create_listener("192.0.2.2", space);
    const uint32_t id = create_routed_id(space);
    const ib_uverbs_qp_attr init = query_qp_attr(client, id, IBV_QPS_INIT);
    EXPECT_EQ(std::pair(init.qkey, init.pkey_index), std::pair(qkey, 4));
    client.connect(id, make_conn_param(1));
    EXPECT_EQ(deliver_packet(client, server).mad.view<CmSidrReq>().pkey, Pkey(0x8010));
    server.accept(expect_event(server, EventType::connect_request).id, make_conn_param(9));
    EXPECT_EQ(deliver_packet(server, client).address.pkey_index, VirtualPkeyIndex(1));
    const rdma_ucm_ud_param result = expect_event(client, EventType::established).param.ud;
    EXPECT_EQ(std::tuple(result.qp_num, result.qkey, result.ah_attr.dlid, result.ah_attr.sl,
                         result.ah_attr.is_global),
              std::tuple(9, qkey, 16, 5, 0));
  }
}

TEST_F(InfinibandTest, SidrRepWithOtherQkeyGivesAddrError) {
  create_listener("192.0.2.2", PortSpace::ipoib);
  server.vf.ip_interface.broadcast_group.qkey = 1;
  const uint32_t id = create_routed_id(PortSpace::ipoib);
  query_qp_attr(client, id, IBV_QPS_INIT);
  client.connect(id, make_conn_param(1));
  deliver_packet(client, server);
  server.accept(expect_event(server, EventType::connect_request).id, make_conn_param(9));
  deliver_packet(server, client);
  expect_event(client, EventType::addr_error, -EINVAL);
}

TEST_F(InfinibandTest, PathOptionReplacesQueryAndIsReturnedByQueryPath) {
  const PathRecord record{.service_id = 0x0106'0000,
                          .dgid = to_gid("fe80::b"),
                          .sgid = to_gid("fe80::a"),
                          .dlid = Lid(17),
                          .slid = Lid(8),
                          .flowlabel_hoplimit = 0x12301,
                          .tclass = 2,
                          .reversible_numpath = 0x81,
                          .pkey = Pkey(0x8010),
                          .qosclass_sl = 3,
                          .mtu = 0x85,
                          .rate = 0x83,
                          .packetlifetime = 0x8a};
  std::array<ib_path_rec_data, 2> paths{
      {{.flags = IB_PATH_ALTERNATE}, {.flags = kPrimaryPathFlags}}};
  std::memcpy(paths[1].path_rec, &record, sizeof record);
  const uint32_t id = client.create_id();
  const auto set_path = [&](uint32_t size) {
    return client.write(RDMA_USER_CM_CMD_SET_OPTION,
                        rdma_ucm_set_option{reinterpret_cast<uintptr_t>(paths.data()), id,
                                            RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, size});
  };
  EXPECT_EQ(set_path(sizeof paths), EINVAL);
  resolve_address(id, "192.0.2.2", 0);
  EXPECT_EQ(set_path(sizeof paths[0]), EINVAL);
  EXPECT_EQ(set_path(sizeof paths - 1), EINVAL);
  EXPECT_EQ(set_path(sizeof paths), 0);
  expect_event(client, EventType::route_resolved);
  QueryPathResponse response{};
  EXPECT_EQ(client.write_with_response(RDMA_USER_CM_CMD_QUERY,
                                       rdma_ucm_query{.id = id, .option = RDMA_USER_CM_QUERY_PATH},
                                       response),
            0);
  EXPECT_EQ(response.num_paths, 1);
  EXPECT_EQ(std::memcmp(&response.path_data, &paths[1], sizeof paths[1]), 0);
  client.connect(id, make_conn_param(1));
  EXPECT_EQ(pop_packet(client).address.peer.lid, Lid(17));
}

TEST_F(InfinibandTest, AfIbConnectsWithoutAddressesOrHeader) {
  client.vf.ip_interface = server.vf.ip_interface = {};
  const uint32_t listener = server.create_id(PortSpace::tcp), active = client.create_id();
  EXPECT_EQ(server.bind(listener, make_ib_address("::", kTcpService)), 0);
  EXPECT_EQ(server.listen(listener), 0);
  EXPECT_EQ(client.resolve(active, make_ib_address("fe80::b", kTcpService, 0x8020)), 0);
  expect_event(client, EventType::addr_resolved);
  EXPECT_EQ(client.sent_packets.at(0).mad.view<PathMad>().record.pkey, Pkey(0x8020));
  resolve_route(active);
  EXPECT_EQ(query_qp_attr(client, active, IBV_QPS_INIT).pkey_index, 7);

  std::string data(sizeof CmReq::private_data, '\1');
  EXPECT_EQ(client.connect(active, make_conn_param(1, data)), 0);
  deliver_packet(client, server);
  const rdma_ucm_event_resp event = expect_event(server, EventType::connect_request);
  data[0] = 0;
  EXPECT_EQ(std::string(event.param.conn.private_data,
                        event.param.conn.private_data + event.param.conn.private_data_len),
            data);
  const auto [source, destination] = query(server, event.id, RDMA_USER_CM_QUERY_ADDR);
  EXPECT_EQ(std::tuple(source.family, source.gid, source.pkey, source.service_id, destination.gid),
            std::tuple(AF_IB, to_gid("fe80::b"), Pkey(0x8020), kTcpService, to_gid("fe80::a")));
  EXPECT_EQ(query(client, active, RDMA_USER_CM_QUERY_ADDR).first.gid, to_gid("fe80::a"));
  EXPECT_TRUE(client.address_requests.empty());
}

TEST_F(InfinibandTest, AfIbSidrReqHasGrhButAddressHandleDoesNot) {
  const SocketAddress address = make_ib_address("fe80::b", 0x0111'0050);
  const uint32_t listener = server.create_id(PortSpace::udp), id = client.create_id(PortSpace::udp);
  server.bind(listener, address);
  server.listen(listener);
  client.resolve(id, address);
  expect_event(client, EventType::addr_resolved);
  client.connect(resolve_route(id), make_conn_param(1));
  EXPECT_EQ(deliver_packet(client, server).address.peer.has_grh, 1);
  rdma_ucm_conn_param parameters = make_conn_param(2);
  parameters.qkey = 7;
  server.accept(expect_event(server, EventType::connect_request).id, parameters);
  deliver_packet(server, client);
  const rdma_ucm_ud_param result = expect_event(client, EventType::established).param.ud;
  EXPECT_EQ(std::pair(result.qkey, result.ah_attr.is_global), std::pair(7, 0));
}

TEST_F(InfinibandTest, AfIbRequestIsRejectedByIpListener) {
  create_listener();
  const uint32_t id = client.create_id();
  client.resolve(id, make_ib_address("fe80::b", kTcpService));
  expect_event(client, EventType::addr_resolved);
  client.connect(resolve_route(id), make_conn_param(1));
  deliver_packet(client, server);
  deliver_packet(server, client);
  expect_event(client, EventType::rejected, CmRej::kNoSuchService);
}

TEST_F(InfinibandTest, AfIbAddressMustMatchGidPartitionAndPortSpace) {
  const uint32_t id = client.create_id();
  EXPECT_EQ(client.bind(id, make_ib_address("fe80::b", kTcpService)), ENODEV);
  EXPECT_EQ(client.bind(id, make_ib_address("fe80::a", kIbService)), EPROTONOSUPPORT);
  EXPECT_EQ(client.resolve(id, make_ib_address("fe80::b", kTcpService, 0xffff)), ENODEV);
  EXPECT_EQ(client.resolve(id, make_ib_address("fec0::b", kTcpService)), ENODEV);
  EXPECT_EQ(client.resolve(id, SocketAddress::from_gid(to_gid("192.0.2.2"), 80)), EINVAL);

  rdma_ucm_create_id_resp created{};
  client.write_with_response(RDMA_USER_CM_CMD_CREATE_ID,
                             rdma_ucm_create_id{.ps = RDMA_PS_IB, .qp_type = IBV_QPT_RC}, created);
  SocketAddress address = make_ib_address("fe80::a", 0);
  address.service_id_mask = 0;
  EXPECT_EQ(client.bind(created.id, address), 0);
  const SocketAddress bound = query(client, created.id, RDMA_USER_CM_QUERY_ADDR).first;
  EXPECT_EQ(std::pair(bound.service_id >> 16, bound.service_id_mask),
            std::pair(RDMA_PS_IB, UINT64_MAX));
  EXPECT_EQ(client.claims.at(0).service_id, bound.service_id);
  EXPECT_NE(bound.port, 0);
}

TEST_F(InfinibandTest, JoinMapsGroupAndInheritsBroadcastParameters) {
  const uint32_t udp = create_multicast_id(), ipoib = create_multicast_id(PortSpace::ipoib);
  const auto to_address = [](const char* ip) { return SocketAddress::from_gid(to_gid(ip), 0); };
  for (const auto& [id, group, mgid] :
       {std::tuple(udp, to_address("239.1.2.3"), "ff12:4001:8010::f01:203"),
        {udp, to_address("ff05:1:2:3:4:5:6:7"), "ff12:6001:8010:3:4:5:6:7"},
        {udp, to_address("ff15:a01b::9"), "ff15:a01b::9"},
        {udp, make_ib_address("ff12:1::2", 0), "ff12:1::2"},
        {ipoib, to_address("239.1.2.3"), "ff12:401b:8010::f01:203"}}) {
    EXPECT_TRUE(join(id, group));
    const GuestPacket request = pop_packet(client);
    const auto& [header, record] = request.mad.view<MemberMad>();
    const uint32_t qkey = id == udp ? kUdpQkey : 0x0b1b;
    EXPECT_EQ(header.comp_mask, id == udp ? 0x130c7 : 0x173f7);
    EXPECT_EQ(std::tuple(record.mgid, record.portgid, record.pkey, +record.qkey, record.scope_state,
                         record.mtu),
              std::tuple(to_gid(mgid), to_gid("fe80::a"), Pkey(0x8010), qkey, 0x21, 0x84));
    respond(request);
    const rdma_ucm_ud_param result = expect_event(client, EventType::multicast_join).param.ud;
    const ib_uverbs_ah_attr& handle = result.ah_attr;
    EXPECT_EQ(std::tuple(result.qkey, handle.dlid, handle.sl, handle.static_rate, handle.is_global,
                         handle.grh.sgid_index, handle.grh.flow_label, handle.grh.hop_limit,
                         handle.grh.traffic_class),
              std::tuple(qkey, kMlid.value(), 3, 3, 1, 3, 0x123, 5, 9));
  }
  EXPECT_TRUE(client.groups.empty() && client.network.memberships.empty());
}

TEST_F(InfinibandTest, LastMemberOfEachJoinStateLeavesGroup) {
  const uint32_t id = create_multicast_id(), first = complete_join(id);
  const uint32_t second = join_group(client, id, "239.1.2.3").value();
  expect_event(client, EventType::multicast_join);
  join(id, SocketAddress::from_gid(to_gid("239.1.2.3"), 0), RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER)
      .value();
  EXPECT_EQ(pop_packet(client).mad.view<MemberMad>().record.get_join_state(), 8);
  EXPECT_TRUE(leave_group(client, first));
  EXPECT_TRUE(client.sent_packets.empty());
  EXPECT_TRUE(leave_group(client, second));
  const Mad request = pop_packet(client).mad;
  EXPECT_EQ(request.header().method, UMAD_SA_METHOD_DELETE);
  EXPECT_EQ(request.view<MemberMad>().record.get_join_state(), 1);
}

TEST_F(InfinibandTest, SetAndDeleteOfOneGroupAreSerialized) {
  const uint32_t id = create_multicast_id();
  EXPECT_TRUE(leave_group(client, join_group(client, id, "239.1.2.3").value()));
  EXPECT_TRUE(join_group(client, id, "239.1.2.3"));
  for (const int method :
       {int{UMAD_METHOD_SET}, int{UMAD_SA_METHOD_DELETE}, int{UMAD_METHOD_SET}}) {
    EXPECT_FALSE(client.pop_event());
    const GuestPacket request = pop_packet(client);
    EXPECT_EQ(request.mad.header().method, method);
    respond(request);
  }
  expect_event(client, EventType::multicast_join);
}

TEST_F(InfinibandTest, WildcardJoinUsesMgidThatSaAssigns) {
  const uint32_t id = create_multicast_id(), first = complete_join(id, "0.0.0.0");
  const uint32_t second = join_group(client, id, "ff12:a01b::1").value();
  expect_event(client, EventType::multicast_join);
  EXPECT_TRUE(leave_group(client, first) && leave_group(client, second));
  EXPECT_EQ(pop_packet(client).mad.view<MemberMad>().record.mgid, to_gid("ff12:a01b::1"));
}

TEST_F(InfinibandTest, FailedJoinGivesMulticastErrorAndOnlyTimeoutLeaves) {
  const uint32_t id = create_multicast_id();
  for (const auto& [status, error] :
       {std::pair(Status::sa_denied, EINVAL), {Status::sa_no_resources, ENOMEM}}) {
    EXPECT_TRUE(join_group(client, id, "239.1.2.3"));
    respond(pop_packet(client), status);
    expect_event(client, EventType::multicast_error, -error);
  }
  EXPECT_TRUE(join_group(client, id, "239.1.2.3"));
  advance_clock(SaMemberships::kRequestTimeout);
  expect_event(client, EventType::multicast_error, -ETIMEDOUT);
  EXPECT_EQ(client.sent_packets.back().mad.header().method, UMAD_SA_METHOD_DELETE);
}

TEST_F(InfinibandTest, OnlyAfIbJoinWorksWithoutBroadcastGroup) {
  client.vf.ip_interface.broadcast_group = {};
  EXPECT_EQ(join_group(client, create_multicast_id(), "239.1.2.3"), std::unexpected(EADDRNOTAVAIL));
  const uint32_t id = client.create_id(PortSpace::udp);
  EXPECT_EQ(client.bind(id, make_ib_address("fe80::a", 0x0111'0000, 0x8020)), 0);
  EXPECT_TRUE(join(id, make_ib_address("ff12:1::2", 0)));
  EXPECT_EQ(pop_packet(client).mad.view<MemberMad>().record.pkey, Pkey(0x8020));
}

TEST_F(InfinibandTest, NewTunnelRepeatsJoinAndNewMlidOrGidEndsMembership) {
  const uint32_t id = create_multicast_id();
  complete_join(id);
  client.ucma.on_port_changed(client.device, false);
  client.ucma.on_port_changed(client.device, true);
  respond(pop_packet(client));
  EXPECT_FALSE(client.pop_event());

  mlid = Lid(0xc002);
  client.ucma.on_port_changed(client.device, true);
  respond(pop_packet(client));
  expect_event(client, EventType::multicast_error, -ENETRESET);
  respond(pop_packet(client));

  complete_join(id);
  client.vf.gids = {{to_gid("fe80::c")}};
  client.ucma.on_port_changed(client.device, false);
  expect_event(client, EventType::multicast_error, -ENETRESET);
  EXPECT_TRUE(client.sent_packets.empty());
}

}  // namespace
}  // namespace madtun::rdmacm
