#include "guest/mad_layer.hpp"

#include <gtest/gtest.h>

#include "tests/unit/guest/mad_constants.hpp"

namespace madtun {
namespace {

class MadLayerTest : public testing::Test, public Link {
 protected:
  MadLayerTest() { layer.set_link(*this); }

  Adapter get_adapter() override { return {}; }
  bool listen(const Registration& registration) override {
    if (should_accept_listen) registrations.push_back(registration);
    return should_accept_listen;
  }
  void stop_listening(const Registration& registration) override {
    std::erase(registrations, registration);
  }
  int send(const GuestPacket& packet) override {
    sent_packets.push_back(packet);
    return send_error;
  }
  bool has_unsent() override { return false; }
  int get_fd() const override { return -1; }
  void poll(Receiver&, bool) override {}
  bool arm() override { return true; }

  int add_agent(Methods methods = {}, bool uses_rmpp = false) {
    return layer.add_agent(file, {{kSa, 2}, methods}, uses_rmpp);
  }
  static GuestPacket make_request(uint64_t tid, Milliseconds timeout = 100ms,
                                  uint8_t method = kGet) {
    GuestPacket packet{.timeout = timeout, .mad = Mad::make_request(kSa, 2, method, 0x11)};
    packet.mad.header().tid = Tid(tid);
    return packet;
  }
  int send_from_agent(int agent, GuestPacket packet, uint32_t retries = 0) {
    return layer.send(file, agent, packet, retries, start_time);
  }
  GuestPacket make_response(size_t index) {
    GuestPacket packet = sent_packets.at(index);
    packet.mad.convert_to_response(Status::ok);
    return packet;
  }
  void inject_packet(GuestPacket packet) { layer.on_receive(packet); }
  uint64_t get_sent_tid(size_t index) { return sent_packets.at(index).mad.header().tid.value(); }

  const Time start_time = Time() + 1h;
  MadLayer layer;
  MadLayer::File file;
  std::vector<GuestPacket> sent_packets;
  std::vector<Registration> registrations;
  bool should_accept_listen = true;
  int send_error = 0;
};

TEST_F(MadLayerTest, PortAllows32AgentsAndReusesFreedIds) {
  for (int agent = 0; agent < 32; ++agent) EXPECT_EQ(add_agent(), agent);
  EXPECT_EQ(add_agent(), -ENOMEM);
  EXPECT_EQ(layer.remove_agent(file, 5), 0);
  EXPECT_EQ(layer.remove_agent(file, 5), -EINVAL);
  EXPECT_EQ(layer.remove_agent(file, 32), -EINVAL);
  EXPECT_EQ(send_from_agent(5, make_request(1)), -EIO);
  EXPECT_EQ(add_agent(), 5);
  EXPECT_TRUE(registrations.empty());
}

TEST_F(MadLayerTest, InvalidRegistrationFailsWithEinval) {
  EXPECT_EQ(layer.add_agent(file, {{0x50, 1}}, false), -EINVAL);
  EXPECT_EQ(layer.add_agent(file, {{kSa, 0x83}}, false), -EINVAL);
  EXPECT_EQ(layer.add_agent(file, {{0x32, 1}}, false), -EINVAL);  // No OUI.
  EXPECT_EQ(layer.add_agent(file, {{UMAD_CLASS_PERF_MGMT, 1}}, true), -EINVAL);
  should_accept_listen = false;
  EXPECT_EQ(add_agent(Methods::from_method(kGet)), -EINVAL);
}

TEST_F(MadLayerTest, MethodHasAtMostOneAgentAcrossPorts) {
  MadLayer::File other_file;
  ASSERT_EQ(add_agent(Methods::from_method(kGet)), 0);
  EXPECT_EQ(layer.add_agent(other_file, {{kSa, 2}, Methods::from_method(kGet)}, false), -EINVAL);
  ASSERT_EQ(add_agent(Methods::from_method(kSet) | Methods::from_method(100)), 1);
  for (const uint8_t method : {kSet, kGet, uint8_t{100}})
    inject_packet(make_request(1, 0ms, method));
  ASSERT_EQ(file.queue.size(), 3U);
  EXPECT_EQ(file.queue[0].agent, 1U);
  EXPECT_EQ(file.queue[1].agent, 0U);
  EXPECT_EQ(file.queue[2].agent, 1U);
  layer.close(file);
  EXPECT_TRUE(registrations.empty());
}

TEST_F(MadLayerTest, GetWithoutAgentIsUnsupportedAndSendIsDropped) {
  inject_packet(make_request(1, 0ms, UMAD_METHOD_SEND));
  inject_packet(make_request(2));
  ASSERT_EQ(sent_packets.size(), 1U);
  EXPECT_EQ(sent_packets[0].mad.header().method, UMAD_METHOD_GET_RESP);
  EXPECT_EQ(sent_packets[0].mad.header().get_status_code(), Status::unsupported);
}

TEST_F(MadLayerTest, UpperHalfOfRequestTidIdentifiesAgent) {
  const int first = add_agent(), second = add_agent();
  ASSERT_EQ(send_from_agent(first, make_request(0xffff'ffff'0000'0007)), 0);
  ASSERT_EQ(send_from_agent(second, make_request(0xffff'ffff'0000'0007)), 0);
  EXPECT_NE(get_sent_tid(0), get_sent_tid(1));
  EXPECT_EQ(get_sent_tid(0) & UINT32_MAX, 7U);
  inject_packet(make_response(1));
  EXPECT_EQ(file.queue.at(0).agent, 1U);
  ASSERT_EQ(send_from_agent(first, make_request(0xffff'ffff'0000'0007, 0ms, UMAD_METHOD_GET_RESP)),
            0);
  EXPECT_EQ(get_sent_tid(2), 0xffff'ffff'0000'0007);
}

TEST_F(MadLayerTest, TidIsReservedUntilFirstResponse) {
  ASSERT_EQ(send_from_agent(add_agent(), make_request(1)), 0);
  EXPECT_EQ(send_from_agent(0, make_request(1)), -EINVAL);
  inject_packet(make_response(0));
  inject_packet(make_response(0));
  layer.run_expired_timers(start_time + 1h);
  ASSERT_EQ(file.queue.size(), 1U);
  EXPECT_EQ(file.queue[0].status, 0);
  EXPECT_EQ(send_from_agent(0, make_request(1)), 0);
}

TEST_F(MadLayerTest, ResponseWithoutMatchingRequestIsDropped) {
  send_from_agent(add_agent(), make_request(1));
  send_from_agent(0, make_request(2, 0ms));
  GuestPacket other_class = make_response(0), with_grh = make_response(0);
  other_class.mad.header().mgmt_class = UMAD_CLASS_PERF_MGMT;
  with_grh.address.peer.has_grh = 1;
  for (const GuestPacket& packet : {other_class, with_grh, make_response(1)}) inject_packet(packet);
  EXPECT_TRUE(file.queue.empty());
}

TEST_F(MadLayerTest, RequestAfterLastRetryIsDeliveredAsHeader) {
  send_from_agent(add_agent(), make_request(1), 2);
  for (size_t attempt = 1; attempt <= 3; ++attempt) {
    const Time deadline = start_time + 100ms * static_cast<int>(attempt);
    EXPECT_TRUE(layer.get_next_deadline() == deadline);
    layer.run_expired_timers(deadline - 1ns);
    EXPECT_EQ(sent_packets.size(), attempt);
    EXPECT_TRUE(file.queue.empty());
    layer.run_expired_timers(deadline);
  }
  EXPECT_EQ(sent_packets.size(), 3U);
  EXPECT_EQ(get_sent_tid(2), get_sent_tid(0));
  inject_packet(make_response(0));
  ASSERT_EQ(file.queue.size(), 1U);
  EXPECT_EQ(file.queue[0].status, ETIMEDOUT);
  EXPECT_EQ(file.queue[0].packet.mad.size(), sizeof(MadHeader));
  EXPECT_TRUE(layer.get_next_deadline() == kNever);
}

TEST_F(MadLayerTest, TimeoutsAreDeliveredInDeadlineOrder) {
  add_agent();
  for (const int timeout_ms : {30, 10, 20})
    send_from_agent(0, make_request(timeout_ms, Milliseconds(timeout_ms)));
  layer.run_expired_timers(start_time + 1s);
  for (size_t index = 0; index < 3; ++index) {
    EXPECT_EQ(get_low_half(file.queue.at(index).packet.mad.header().tid), 10 * (index + 1));
  }
}

TEST_F(MadLayerTest, AgentWithReusedIdReceivesNoStaleResponse) {
  send_from_agent(add_agent(), make_request(1), 3);
  layer.remove_agent(file, 0);
  send_from_agent(add_agent(), make_request(1, 1h));
  inject_packet(make_response(0));
  layer.run_expired_timers(start_time + 1s);
  EXPECT_TRUE(file.queue.empty());
  EXPECT_EQ(sent_packets.size(), 2U);
}

TEST_F(MadLayerTest, FailedSendLeavesNoPendingRequest) {
  send_error = ENOMEM;
  EXPECT_EQ(send_from_agent(add_agent(), make_request(1)), -ENOMEM);
  layer.run_expired_timers(start_time + 1s);
  EXPECT_TRUE(file.queue.empty());
}

TEST_F(MadLayerTest, MultiSegmentMessageRequiresRmppAgent) {
  const int non_rmpp_agent = add_agent(), rmpp_agent = add_agent({}, true);
  const auto make_multi_segment = [](GuestPacket packet) {
    packet.mad.resize(1000);
    packet.mad.write_rmpp_header();
    return packet;
  };
  EXPECT_EQ(send_from_agent(non_rmpp_agent, make_multi_segment(make_request(1))), -EINVAL);
  ASSERT_EQ(send_from_agent(non_rmpp_agent, make_request(1)), 0);
  ASSERT_EQ(send_from_agent(rmpp_agent, make_multi_segment(make_request(1))), 0);
  EXPECT_EQ(sent_packets[1].mad.size(), 1000U);
  inject_packet(make_multi_segment(make_response(0)));
  inject_packet(make_multi_segment(make_response(1)));
  EXPECT_EQ(file.queue.at(0).packet.mad.size(), kMadSize);
  EXPECT_EQ(file.queue.at(1).packet.mad.size(), 1000U);
}

}  // namespace
}  // namespace madtun
