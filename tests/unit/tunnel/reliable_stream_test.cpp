// Two ReliableStreams, connected by a simulated network with loss, duplication and reordering.
#include "tunnel/verbs/reliable_stream.hpp"

#include <gtest/gtest.h>

#include <deque>
#include <random>

namespace madtun {
namespace {

constexpr uint32_t kWindowSize = ReliableStream::kWindowSize;

struct StreamPeer {
  struct SentDatagram {
    StreamPositions positions;
    std::optional<Fragment> fragment;
  };

  void post_up_to(uint32_t total_count) {
    while (posted_count < total_count && stream.has_capacity())
      stream.post()->header.offset = posted_count++;
  }
  bool transmit(Time now, bool has_capacity = true) {
    return stream.transmit(now, [&](const StreamPositions& positions, const Fragment* fragment) {
      if (has_capacity)
        sent_datagrams.push_back({positions, fragment ? std::optional(*fragment) : std::nullopt});
      return has_capacity;
    });
  }
  void receive(const SentDatagram& datagram) {
    stream.receive(datagram.positions, datagram.fragment ? &*datagram.fragment : nullptr);
  }
  void receive_all_from(StreamPeer& sender) {
    for (const SentDatagram& datagram : std::exchange(sender.sent_datagrams, {})) receive(datagram);
  }
  void consume_fragments(size_t max_count) {
    std::vector<Fragment> fragments(max_count);
    fragments.resize(stream.consume(fragments));
    for (const Fragment& fragment : fragments) ASSERT_EQ(fragment.header.offset, consumed_count++);
  }

  ReliableStream stream;
  std::deque<SentDatagram> sent_datagrams;
  uint32_t posted_count = 0;
  uint32_t consumed_count = 0;
};

class ReliableStreamTest : public testing::Test {
 protected:
  StreamPeer local, remote;
  Time now;
};

TEST_F(ReliableStreamTest, CreditIsGrantedOnConsumptionNotOnReception) {
  local.post_up_to(100);
  local.transmit(now);
  remote.receive_all_from(local);
  remote.transmit(now);
  local.receive_all_from(remote);
  EXPECT_EQ(local.posted_count, kWindowSize);
  EXPECT_EQ(local.stream.post(), nullptr);

  remote.consume_fragments(3);
  remote.transmit(now);
  local.receive_all_from(remote);
  local.post_up_to(100);
  EXPECT_EQ(local.posted_count, kWindowSize + 3);
}

TEST_F(ReliableStreamTest, RetransmissionBacksOffAndStopsOnAcknowledgement) {
  local.post_up_to(1);
  local.transmit(now);
  for (const Duration timeout : {100ms, 200ms, 400ms, 800ms, 1000ms, 1000ms}) {
    EXPECT_EQ(local.stream.get_next_deadline(), now += timeout);
    EXPECT_FALSE(local.transmit(now - 1ms));
    EXPECT_TRUE(local.transmit(now));
  }
  EXPECT_EQ(local.sent_datagrams.size(), 7);
  remote.receive_all_from(local);
  remote.consume_fragments(kWindowSize);
  remote.transmit(now);
  local.receive_all_from(remote);
  local.transmit(now);
  EXPECT_EQ(remote.consumed_count, 1);
  EXPECT_TRUE(local.stream.is_send_complete() && local.sent_datagrams.empty());
  EXPECT_EQ(local.stream.get_next_deadline(), kNever);
}

TEST_F(ReliableStreamTest, FragmentsBeyondCreditAndInvalidAcknowledgementsAreIgnored) {
  local.post_up_to(2);
  for (uint32_t sequence = 0; sequence < 3 * kWindowSize; ++sequence) {
    local.receive({{sequence, sequence + 3}, Fragment{{.offset = sequence}}});
  }
  local.consume_fragments(100);
  EXPECT_EQ(local.consumed_count, kWindowSize);
  local.transmit(now);
  EXPECT_EQ(local.sent_datagrams.size(), 2);
}

TEST_F(ReliableStreamTest, DatagramsInFlightNeverExceedReceiveBuffersWithoutLoss) {
  std::minstd_rand random(1);
  for (int step = 0; step < 100'000; ++step) {
    StreamPeer& peer = random() % 2 == 0 ? local : remote;
    if (random() % 40 == 0) peer.receive_all_from(&peer == &local ? remote : local);
    peer.post_up_to(peer.posted_count + 1);
    peer.consume_fragments(1);
    peer.transmit(now);
    ASSERT_LE(peer.sent_datagrams.size(), ReliableStream::kMaxInFlight);
  }
  EXPECT_GT(std::min(local.consumed_count, remote.consumed_count), 1000);
}

TEST(LossyReliableStreamTest, EachFragmentIsDeliveredOnceAndInOrder) {
  constexpr uint32_t kFragmentCount = 300;
  for (unsigned seed = 1; seed <= 30; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto occurs_with_percent = [&](unsigned percent) { return random() % 100 < percent; };
    StreamPeer local, remote;
    const auto is_done = [](const StreamPeer& peer) {
      return peer.consumed_count == kFragmentCount && peer.stream.is_send_complete();
    };
    for (Time now; !is_done(local) || !is_done(remote); now += 5ms) {
      ASSERT_LT(now, Time(1h));
      StreamPeer& peer = occurs_with_percent(50) ? local : remote;
      auto& inbound = (&peer == &local ? remote : local).sent_datagrams;
      if (occurs_with_percent(1)) inbound.clear();  // Simulates a QP reset.
      if (inbound.size() > 1 && occurs_with_percent(10)) std::swap(inbound.front(), inbound.back());
      while (!inbound.empty() && occurs_with_percent(90)) {
        if (!occurs_with_percent(seed)) peer.receive(inbound.front());
        if (!occurs_with_percent(10)) inbound.pop_front();
      }
      peer.post_up_to(kFragmentCount);
      peer.consume_fragments(random() % 8);
      peer.transmit(now, !occurs_with_percent(10));
    }
  }
}

}  // namespace
}  // namespace madtun
