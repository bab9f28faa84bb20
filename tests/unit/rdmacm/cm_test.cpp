// Tests two Cm instances. Each test delivers or drops the messages between them.
#include "guest/rdmacm/cm/cm.hpp"

#include <gtest/gtest.h>

#include <deque>
#include <map>
#include <random>

#include "guest/rdmacm/cm/messages.hpp"
#include "tests/unit/vectors.hpp"

namespace madtun::rdmacm {
namespace {

using Events = std::vector<CmEvent>;
using Messages = std::vector<uint16_t>;

constexpr uint16_t kReq = UMAD_CM_ATTR_REQ, kMra = UMAD_CM_ATTR_MRA, kRej = UMAD_CM_ATTR_REJ,
                   kRep = UMAD_CM_ATTR_REP, kRtu = UMAD_CM_ATTR_RTU, kDreq = UMAD_CM_ATTR_DREQ,
                   kDrep = UMAD_CM_ATTR_DREP, kSidrReq = UMAD_CM_ATTR_SIDR_REQ,
                   kSidrRep = UMAD_CM_ATTR_SIDR_REP;
constexpr Duration kRetryTimeout = decode_cm_time(20), kTimewait = decode_cm_time(18);
constexpr uint64_t kServiceId = 0x0106'0050;

struct Endpoint : Cm::Delegate {
  Endpoint(const Time& time, const char* local_address, const char* peer)
      : clock(time),
        path{{parse_gid(local_address).value()}, parse_gid(peer).value()},
        generator(static_cast<unsigned>(path.local.gid.guid.value())) {}

  Time get_time() override { return clock; }
  uint32_t generate_random() override {
    if (preset_randoms.empty()) return static_cast<uint32_t>(generator());
    const uint32_t next = preset_randoms.front();
    preset_randoms.pop_front();
    return next;
  }
  void send(const Path& /*path*/, const Mad& mad) override { sent.push_back(mad); }
  Cm::Admission on_request(Connection& connection, const Mad& /*request*/) override {
    if (admission != Cm::Admission::accepted) return admission;
    connection.owner = 1;
    requests.push_back(&connection);
    return admission;
  }
  void on_event(const Connection& /*connection*/, CmEvent event, const Mad* cause) override {
    events.push_back(event);
    if (event == CmEvent::rejected) rej = cause->view<CmRej>();
  }

  void receive(const Mad& mad) { cm.receive(path, mad); }
  Events pop_events() { return std::exchange(events, {}); }
  // Discards the sent messages, and returns their attribute IDs.
  Messages drop_sent() {
    Messages messages;
    for (const Mad& mad : std::exchange(sent, {})) messages.push_back(mad.header().attr_id);
    return messages;
  }
  Messages deliver_to(Endpoint& peer) {
    for (const Mad& mad : sent) peer.receive(mad);
    return drop_sent();
  }

  const Time& clock;
  Path path;
  std::mt19937 generator;
  std::deque<uint32_t> preset_randoms;  // generate_random() returns these first.
  Cm::Admission admission = Cm::Admission::accepted;
  std::vector<Mad> sent;
  std::vector<Connection*> requests;
  Events events;
  CmRej rej{};
  Cm cm{*this};
};

struct CmTest : testing::Test {
  void advance_clock(Duration time) {
    for (const Time end = now + time; now < end;) {
      now = std::min({end, client.cm.get_next_deadline(), server.cm.get_next_deadline()});
      client.cm.run_expired_timers();
      server.cm.run_expired_timers();
    }
  }
  void send_request(uint32_t qpn = 7) {
    active = &client.cm.connect(1, client.path, kServiceId, {.qpn = qpn}, {});
    req = client.sent.back();
    client.deliver_to(server);
    passive = server.requests.back();
  }
  void accept_request(uint32_t qpn = 8) {
    ASSERT_TRUE(server.cm.accept(*passive, {.qpn = qpn}, {}));
    server.deliver_to(client);
  }
  void establish_connection(uint32_t client_qpn = 7, uint32_t server_qpn = 8) {
    send_request(client_qpn);
    accept_request(server_qpn);
    ASSERT_TRUE(client.cm.confirm(*active));
    client.deliver_to(server);
    ASSERT_EQ(client.pop_events(), Events{CmEvent::rep_received});
    ASSERT_EQ(server.pop_events(), Events{CmEvent::established});
  }
  void close_connection() {
    client.cm.disconnect(*active);
    client.deliver_to(server);
    server.cm.disconnect(*passive);
    server.deliver_to(client);
    ASSERT_EQ(client.pop_events(), Events{CmEvent::disconnected});
    ASSERT_EQ(server.pop_events(), Events{CmEvent::disconnected});
  }

  Time now{1h};
  Endpoint client{now, "192.0.2.1", "192.0.2.2"}, server{now, "192.0.2.2", "192.0.2.1"};
  Connection* active = nullptr;
  Connection* passive = nullptr;
  Mad req;
};

TEST_F(CmTest, ClosedConnectionIsErasedAfterTimewait) {
  establish_connection();
  EXPECT_EQ(client.cm.get_next_deadline(), kNever);
  EXPECT_EQ(server.cm.get_next_deadline(), kNever);
  close_connection();
  advance_clock(kTimewait - 1ns);
  EXPECT_EQ(client.pop_events(), Events{});
  advance_clock(1ns);
  EXPECT_EQ(client.pop_events(), Events{CmEvent::timewait_exit});
  EXPECT_EQ(server.pop_events(), Events{CmEvent::timewait_exit});
  client.cm.destroy(*active);
  server.cm.destroy(*passive);
  EXPECT_EQ(client.cm.count_entries() + server.cm.count_entries(), 0);
  EXPECT_EQ(client.drop_sent(), Messages{});
}

TEST_F(CmTest, ReqWithoutResponseIsSentSixteenTimesThenRejected) {
  client.cm.connect(1, client.path, kServiceId, {}, {});
  advance_clock(16 * kRetryTimeout - 1ns);
  EXPECT_EQ(client.drop_sent(), Messages(16, kReq));
  advance_clock(1ns);
  EXPECT_EQ(+client.sent.at(0).view<CmRej>().reason, CmRej::kTimeout);
  EXPECT_EQ(client.pop_events(), Events{CmEvent::unreachable});
}

TEST_F(CmTest, RepRetransmissionUsesReqTimeoutAndRetries) {
  client.cm.connect(1, client.path, kServiceId, {}, {});
  CmReq::MaxCmRetries::set(client.sent[0].view<CmReq>(), 2);
  CmReq::LocalCmResponseTimeout::set(client.sent[0].view<CmReq>(), 16);
  client.deliver_to(server);
  server.cm.accept(*server.requests.at(0), {}, {});
  advance_clock(3 * decode_cm_time(16));
  EXPECT_EQ(server.drop_sent(), (Messages{kRep, kRep, kRep, kRej}));
  EXPECT_EQ(server.pop_events(), Events{CmEvent::unreachable});
}

TEST_F(CmTest, TimewaitIsCappedForLargePeerAckTimeout) {
  client.cm.connect(1, client.path, kServiceId, {}, {});
  CmPath::LocalAckTimeout::set(client.sent[0].view<CmReq>().primary, 31);
  client.deliver_to(server);
  server.cm.accept(*server.requests.at(0), {}, {});
  server.cm.destroy(*server.requests.at(0));
  advance_clock(18s);
  EXPECT_EQ(server.cm.count_entries(), 0);
}

TEST_F(CmTest, LostRtuIsRetransmittedOnDuplicateRep) {
  send_request();
  accept_request();
  client.cm.confirm(*active);
  client.drop_sent();
  advance_clock(kRetryTimeout);
  EXPECT_EQ(server.deliver_to(client), Messages{kRep});
  EXPECT_EQ(client.deliver_to(server), Messages{kRtu});
  EXPECT_EQ(server.pop_events(), Events{CmEvent::established});
  EXPECT_EQ(client.pop_events(), Events{CmEvent::rep_received});
}

TEST_F(CmTest, DreqAfterLostRtuEstablishesThenDisconnects) {
  send_request();
  accept_request();
  client.cm.confirm(*active);
  client.drop_sent();
  client.cm.disconnect(*active);
  client.deliver_to(server);
  EXPECT_EQ(server.pop_events(), (Events{CmEvent::established, CmEvent::disconnected}));
}

TEST_F(CmTest, DelayedAcceptSendsMraAndExtendsTimeout) {
  send_request();
  for (int round = 0; round < 4; ++round) {
    advance_clock(client.cm.get_next_deadline() - now);
    EXPECT_EQ(client.deliver_to(server), Messages{kReq});
    EXPECT_EQ(server.deliver_to(client), Messages{kMra});
    EXPECT_EQ(client.cm.get_next_deadline(), now + decode_cm_time(24));
  }
  EXPECT_EQ(server.requests.size(), 1);
  accept_request();
  EXPECT_EQ(client.pop_events(), Events{CmEvent::rep_received});
}

TEST_F(CmTest, DelayedConfirmSendsMra) {
  send_request();
  accept_request();
  advance_clock(kRetryTimeout);
  server.deliver_to(client);
  EXPECT_EQ(client.deliver_to(server), Messages{kMra});
  EXPECT_EQ(server.cm.get_next_deadline(), now + decode_cm_time(24));
}

TEST_F(CmTest, LostRejIsRetransmittedWithPrivateDataToAnyCommId) {
  send_request();
  server.cm.reject(*passive, CmRej::kByConsumer, Octets<2>{4, 2});
  server.cm.destroy(*passive);
  server.drop_sent();
  advance_clock(kRetryTimeout);
  client.deliver_to(server);
  server.deliver_to(client);
  EXPECT_EQ(client.pop_events(), Events{CmEvent::rejected});
  EXPECT_EQ(client.rej.private_data[1], 2);

  req.view<CmIds>().local_comm_id = CommId(99);
  server.receive(req);
  EXPECT_EQ(server.sent.at(0).view<CmIds>().remote_comm_id, CommId(99));
  EXPECT_EQ(server.sent.at(0).view<CmRej>().private_data[1], 2);
  EXPECT_EQ(server.requests.size(), 1);
}

TEST_F(CmTest, SimultaneousDreqsDisconnectEachSideOnce) {
  establish_connection();
  client.cm.disconnect(*active);
  server.cm.disconnect(*passive);
  client.deliver_to(server);
  EXPECT_EQ(server.deliver_to(client), (Messages{kDreq, kDrep}));
  EXPECT_EQ(client.deliver_to(server), Messages{kDrep});
  advance_clock(1min);
  EXPECT_EQ(client.pop_events(), (Events{CmEvent::disconnected, CmEvent::timewait_exit}));
  EXPECT_EQ(server.pop_events(), (Events{CmEvent::disconnected, CmEvent::timewait_exit}));
}

TEST_F(CmTest, DreqDuringAndAfterTimewaitGetsDrep) {
  establish_connection();
  client.cm.disconnect(*active);
  const Mad dreq = client.sent.at(0);
  client.deliver_to(server);
  server.cm.destroy(*passive);
  server.receive(dreq);
  EXPECT_EQ(server.drop_sent(), (Messages{kDrep, kDrep}));
  advance_clock(kRetryTimeout);
  ASSERT_EQ(server.cm.count_entries(), 0);
  client.deliver_to(server);
  server.deliver_to(client);
  EXPECT_EQ(client.pop_events(), Events{CmEvent::disconnected});
}

TEST_F(CmTest, DestroyedConnectionRetransmitsDreqUntilRetryLimit) {
  establish_connection();
  client.cm.destroy(*active);
  server.cm.disconnect(*passive);
  advance_clock(16 * kRetryTimeout + kTimewait);
  EXPECT_EQ(client.drop_sent(), Messages(16, kDreq));
  EXPECT_EQ(client.pop_events(), Events{});
  EXPECT_EQ(client.cm.count_entries(), 0);
  EXPECT_EQ(server.pop_events(), (Events{CmEvent::dreq_timed_out, CmEvent::timewait_exit}));
}

TEST_F(CmTest, DestroyDuringHandshakeSendsRej) {
  send_request(1);
  client.cm.destroy(*active);
  EXPECT_FALSE(client.sent.at(0).view<CmIds>().remote_comm_id);
  client.deliver_to(server);
  EXPECT_EQ(+server.rej.reason, CmRej::kTimeout);
  EXPECT_FALSE(server.cm.accept(*passive, {}, {}));

  send_request(2);
  server.cm.destroy(*passive);
  server.deliver_to(client);
  EXPECT_EQ(std::pair(client.rej.message, +client.rej.reason),
            std::pair(CmRej::kOfReq, +CmRej::kByConsumer));

  send_request(3);
  accept_request();
  client.cm.destroy(*active);
  client.deliver_to(server);
  EXPECT_EQ(std::pair(server.rej.message, +server.rej.reason),
            std::pair(CmRej::kOfRep, +CmRej::kByConsumer));
}

TEST_F(CmTest, RepForDestroyedConnectionIsRejected) {
  send_request();
  client.cm.destroy(*active);
  client.drop_sent();
  accept_request();
  client.deliver_to(server);
  EXPECT_EQ(+server.rej.reason, CmRej::kInvalidCommId);
}

TEST_F(CmTest, TimewaitRejectsDuplicateReqAndAllowsQpReuse) {
  establish_connection();
  server.receive(req);
  EXPECT_EQ(server.drop_sent(), Messages{});
  close_connection();
  server.cm.destroy(*passive);
  Mad late_req = req;
  establish_connection();
  for (const uint32_t id : {late_req.view<CmIds>().local_comm_id.value(), 99U}) {
    late_req.view<CmIds>().local_comm_id = CommId(id);
    server.receive(late_req);
    EXPECT_EQ(+server.sent.at(0).view<CmRej>().reason, CmRej::kStaleConnection);
    EXPECT_EQ(server.drop_sent(), Messages{kRej});
  }
  EXPECT_EQ(server.requests.size(), 2);
  EXPECT_EQ(passive->state, State::established);
}

TEST_F(CmTest, ReqFromConnectedQpDisconnectsStaleConnection) {
  establish_connection();
  Endpoint rebooted(now, "192.0.2.1", "192.0.2.2");
  rebooted.preset_randoms = {1, 2, 3, 4};
  rebooted.cm.connect(1, rebooted.path, kServiceId, {.qpn = 7}, {});
  rebooted.deliver_to(server);
  EXPECT_EQ(server.deliver_to(rebooted), (Messages{kDreq, kRej}));
  EXPECT_EQ(+rebooted.rej.reason, CmRej::kStaleConnection);
  rebooted.deliver_to(server);
  EXPECT_EQ(server.pop_events(), Events{CmEvent::disconnected});

  rebooted.cm.connect(1, rebooted.path, kServiceId, {.qpn = 7}, {});
  rebooted.deliver_to(server);
  EXPECT_EQ(server.requests.size(), 2);
}

TEST_F(CmTest, RepFromConnectedQpDisconnectsStaleConnection) {
  establish_connection(7, 8);
  Connection* const stale = active;
  send_request(9);
  accept_request(8);
  EXPECT_EQ(client.drop_sent(), (Messages{kDreq, kRej}));
  EXPECT_EQ(client.pop_events(), Events{CmEvent::rejected});
  EXPECT_EQ(+client.rej.reason, CmRej::kStaleConnection);
  EXPECT_EQ(stale->state, State::dreq_sent);
}

TEST_F(CmTest, ReqFromOtherAddressOrVlanLeavesConnectionEstablished) {
  establish_connection();
  Path other_address = server.path, other_vlan = server.path;
  other_address.remote = parse_gid("192.0.2.3").value();
  other_vlan.local.vlan = Vlan(100);
  server.cm.receive(other_address, req);
  server.cm.receive(other_vlan, req);
  EXPECT_EQ(server.requests.size(), 3);
  EXPECT_EQ(server.drop_sent(), Messages{});
}

TEST_F(CmTest, MessageWithWrongRemoteCommIdLeavesStateUnchanged) {
  establish_connection();
  for (const uint16_t message : {kRej, kDreq, kDrep, kRep, kSidrRep}) {
    server.receive(make_cm_message(message, CommId(99), passive->local_id));
  }
  EXPECT_EQ(passive->state, State::established);
  EXPECT_EQ(server.pop_events(), Events{});
}

TEST_F(CmTest, FullBacklogDropsReqAndUnsupportedTransportGetsRej) {
  client.cm.connect(1, client.path, kServiceId, {}, {});
  Mad request = client.sent.at(0);
  server.admission = Cm::Admission::busy;
  server.receive(request);
  EXPECT_EQ(server.drop_sent(), Messages{});
  CmReq::TransportServiceType::set(request.view<CmReq>(), 1);
  server.receive(request);
  EXPECT_EQ(+server.sent.at(0).view<CmRej>().reason, CmRej::kInvalidTransportType);
  EXPECT_EQ(server.cm.count_entries(), 0);
}

TEST_F(CmTest, RetransmittedSidrIsReportedOnce) {
  active = &client.cm.resolve_service(1, client.path, kServiceId, {});
  client.deliver_to(server);
  advance_clock(kRetryTimeout);
  EXPECT_EQ(client.deliver_to(server), Messages{kSidrReq});
  server.cm.accept(*server.requests.at(0), {.qpn = 5, .qkey = 6}, {});
  server.cm.destroy(*server.requests.at(0));
  EXPECT_EQ(server.drop_sent(), Messages{kSidrRep});
  advance_clock(kRetryTimeout);
  client.deliver_to(server);
  server.deliver_to(client);
  EXPECT_EQ(server.requests.size(), 1);
  EXPECT_EQ(client.pop_events(), Events{CmEvent::sidr_rep_received});
  EXPECT_EQ(std::pair(active->remote.qpn, active->remote.qkey), std::pair(5U, 6U));
  client.cm.destroy(*active);
  advance_clock(10s);
  EXPECT_EQ(client.cm.count_entries() + server.cm.count_entries(), 0);
}

// Replays one end of a captured exchange of the kernel's CM, and compares the sent messages.
class CaptureReplay {
 public:
  CaptureReplay(const std::vector<Vector>& capture, const std::string& local_address,
                const std::string& peer)
      : endpoint_(now_, local_address.c_str(), peer.c_str()) {
    // The random IDs and PSNs must equal those in the capture.
    for (const auto& [labels, mad] : capture) {
      if (labels[1] != local_address) continue;
      const uint32_t id = mad.view<CmIds>().local_comm_id.value();
      const uint16_t message = mad.header().attr_id;
      if (message == kReq)
        endpoint_.preset_randoms = {id, CmReq::StartingPsn::get(mad.view<CmReq>())};
      if (message == kRep)
        endpoint_.preset_randoms = {CmRep::StartingPsn::get(mad.view<CmRep>()), id};
      if (message == kRej) endpoint_.preset_randoms = {0, id};
      if (message == kSidrReq) endpoint_.preset_randoms = {id};
      if (labels[0].find("no-listener") != std::string::npos) {
        endpoint_.admission = Cm::Admission::no_listener;
      }
    }
    for (const auto& [labels, mad] : capture) {
      SCOPED_TRACE(labels[0] + " as " + local_address);
      if (labels[1] != local_address) {
        endpoint_.receive(mad);
        if (!endpoint_.requests.empty()) connection_ = endpoint_.requests.at(0);
        continue;
      }
      if (endpoint_.sent.empty()) trigger_message(mad);
      Mad sent = endpoint_.sent.at(0);
      sent.header().tid = mad.header().tid;
      EXPECT_EQ(to_hex(sent.bytes()), to_hex(mad.bytes()));
      EXPECT_EQ(endpoint_.drop_sent().size(), 1);
    }
  }

 private:
  void trigger_message(const Mad& mad) {
    Connection decoded{.path = endpoint_.path};
    Cm& cm = endpoint_.cm;
    switch (mad.header().attr_id) {
      case kReq:
        if (connection_ != nullptr) {
          now_ += kRetryTimeout;
          return cm.run_expired_timers();
        }
        read_request(mad, decoded);
        connection_ = &cm.connect(1, decoded.path, decoded.service_id, decoded.remote,
                                  mad.view<CmReq>().private_data);
        return;
      case kSidrReq:
        cm.resolve_service(1, endpoint_.path, mad.view<CmSidrReq>().service_id,
                           mad.view<CmSidrReq>().private_data);
        return;
      case kRep:
        read_rep(mad.view<CmRep>(), decoded);
        cm.accept(*connection_, decoded.remote, mad.view<CmRep>().private_data);
        return;
      case kSidrRep:
        read_sidr_rep(mad.view<CmSidrRep>(), decoded);
        cm.accept(*connection_, decoded.remote, {});
        return;
      case kRej:
        cm.reject(*connection_, CmRej::kByConsumer, mad.view<CmRej>().private_data);
        return;
      case kRtu:
        cm.confirm(*connection_);
        return;
      default:
        cm.disconnect(*connection_);
    }
  }

  Time now_{1h};
  Endpoint endpoint_;
  Connection* connection_ = nullptr;
};

TEST(KernelCapture, MessagesEqualCapturedBytesInBothRoles) {
  std::map<std::string, std::vector<Vector>> captures;
  for (const Vector& vector : read_vectors("real-cm-mads.txt")) {
    const std::string& label = vector.labels[0];
    captures[label.substr(0, label.find('/'))].push_back(vector);
  }
  EXPECT_EQ(captures.size(), 8);
  for (const auto& [name, capture] : captures) {
    const std::vector<std::string>& first = capture[0].labels;
    const CaptureReplay as_client(capture, first[1], first[2]);
    const CaptureReplay as_server(capture, first[2], first[1]);
  }
}

// CaptureReplay cannot detect two fields that are swapped in both encoding and decoding.
TEST(KernelCapture, DecodedFieldsEqualRpingParameters) {
  const std::vector<Vector> vectors = read_vectors("real-cm-mads.txt");
  Connection connection;
  read_request(vectors.at(0).mad, connection);
  EXPECT_EQ(connection.remote.qpn, 0x11);
  EXPECT_EQ(connection.remote.starting_psn, 0x281786);
  EXPECT_EQ(connection.remote.retry_count, 7);
  EXPECT_EQ(connection.remote.rnr_retry_count, 7);
  EXPECT_EQ(connection.path.mtu, 3);
  EXPECT_EQ(connection.path.flow_label, 0x8557a);
  EXPECT_EQ(connection.path.ack_timeout, 19);
  read_rep(vectors.at(1).mad.view<CmRep>(), connection);
  EXPECT_EQ(connection.remote.starting_psn, 0xe26ef6);
  EXPECT_EQ(connection.remote.ack_delay, 15);
  EXPECT_EQ(connection.remote.rnr_retry_count, 7);
}

}  // namespace
}  // namespace madtun::rdmacm
