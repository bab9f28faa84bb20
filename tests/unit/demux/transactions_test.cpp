// TIDs, retries, late responses and pacing.
#include <gtest/gtest.h>
#include <rapidcheck.h>

#include "demux/flow/transaction_manager.hpp"
#include "demux/vf/listeners.hpp"
#include "tests/unit/demux/router_test_harness.hpp"

namespace madtun {
namespace {

Mad make_get(uint64_t tid, uint32_t attr_mod = 0) {
  Mad mad = make_vendor_mad(UMAD_METHOD_GET, tid);
  mad.header().attr_mod = attr_mod;
  return mad;
}

struct Transactions : testing::Test {
  RouterTestHarness harness{
      {make_vf_policy("blue", kBlueGuid, {kBlue}), make_vf_policy("red", kRedGuid, {kRed})}};
  RouterTestHarness::Guest blue = harness.attach("blue");
  RouterTestHarness::Guest red = harness.attach("red");

  void limit_blue(uint32_t rate, uint32_t window) {
    VfPolicy limited = harness.get_vf("blue").policy;
    limited.rate = rate;
    limited.window = window;
    harness.configure({limited, harness.get_vf("red").policy});
  }
};

TEST_F(Transactions, RetransmissionIsSentOnlyAfterWireTimeout) {
  harness.send(blue, kToPeer, make_get(1));
  harness.advance_clock(999ms);
  harness.send(blue, kToPeer, make_get(1));
  EXPECT_EQ(harness.outcomes.back().action, Action::merge);
  EXPECT_EQ(harness.wire.size(), 1);
  harness.advance_clock(1ms);
  EXPECT_EQ(harness.wire.size(), 2);
  harness.advance_clock(1100ms);
  harness.send(blue, kToPeer, make_get(1));  // This retry is just after the wire timeout.

  const auto sent = harness.pop_sent_mads();
  ASSERT_EQ(sent.size(), 3);
  EXPECT_EQ(sent[2].mad.header().tid, sent[0].mad.header().tid);
  EXPECT_EQ(harness.respond_to(sent[0]), Reason::none);
  EXPECT_EQ(harness.respond_to(sent[1]), Reason::unsolicited_response);
  EXPECT_EQ(harness.pop_delivered_mads(blue).size(), 1);
}

TEST_F(Transactions, LateResponseIsDroppedAfterTidReuseOrVfReplacement) {
  harness.send(blue, kToPeer, make_get(1, 100));
  harness.send(blue, kToPeer, make_get(1, 200));  // The same TID with a different payload.
  harness.send(red, kToPeer, make_get(1));
  const auto sent = harness.pop_sent_mads();
  EXPECT_EQ(harness.respond_to(sent.at(0)), Reason::guest_gone);
  harness.respond_to(sent.at(1));
  EXPECT_EQ(+harness.pop_delivered_mads(blue).at(0).mad.header().attr_mod, 200);

  const VfPolicy red_policy = harness.get_vf("red").policy;
  harness.configure({});
  harness.configure({red_policy});
  EXPECT_EQ(harness.respond_to(sent.at(2)), Reason::guest_gone);
  EXPECT_TRUE(harness.pop_delivered_mads(red).empty());
}

TEST_F(Transactions, ResponseFromWrongAddressOrPartitionIsDropped) {
  harness.send(blue, make_gid_address(kPeerLid, make_alias_gid(kPeerGuid)), make_get(1));
  const RouterTestHarness::SentMad sent = harness.pop_sent_mads().at(0);
  RouterTestHarness::SentMad other_lid = sent, other_gid = sent, other_partition = sent;
  other_lid.address.peer.lid = Lid(5);
  other_gid.address.peer.gid = make_alias_gid(Guid(5));
  other_partition.address.pkey_index = PhysicalPkeyIndex(2);
  EXPECT_EQ(harness.respond_to(other_lid), Reason::wrong_sender);
  EXPECT_EQ(harness.respond_to(other_gid), Reason::wrong_sender);
  EXPECT_EQ(harness.respond_to(other_partition), Reason::foreign_partition);
  EXPECT_TRUE(harness.pop_delivered_mads(blue).empty());
}

TEST_F(Transactions, TimeoutRecordsNoResponseAndClosesTransaction) {
  harness.send(blue, kToPeer, make_get(1), 100ms);
  harness.send(blue, kToPeer, make_get(2), Milliseconds(UINT32_MAX));
  harness.advance_clock(1s);
  EXPECT_EQ(harness.outcomes.back().reason, Reason::no_response);
  EXPECT_EQ(harness.get_router().get_transaction_count(), 1);
  harness.advance_clock(TransactionManager::kMaxTimeout);
  EXPECT_EQ(harness.get_router().get_transaction_count(), 0);
}

TEST_F(Transactions, RecycledEntryExpiresAtItsOwnDeadline) {
  for (const Milliseconds timeout : {100ms, 9000ms}) {
    // Leaves a free entry whose timer is set 1250 ms ahead.
    harness.send(blue, kToPeer, make_get(1), 1s);
    harness.respond_to(harness.pop_sent_mads().back());
    harness.send(blue, kToPeer, make_get(2), timeout);
    const Vf& vf = harness.get_vf("blue");
    harness.advance_clock(TransactionManager::get_transaction_lifetime(timeout) - 1us);
    EXPECT_EQ(vf.flow.request_count, 1);
    harness.advance_clock(1us);
    EXPECT_EQ(vf.flow.request_count, 0);
    harness.advance_clock(1min);
  }
}

TEST_F(Transactions, FailedSendReturnsBusyStatus) {
  harness.is_wire_up = false;
  EXPECT_EQ(harness.send(blue, kToPeer, make_get(1)), Reason::send_failed);
  EXPECT_EQ(harness.pop_delivered_mads(blue).at(0).mad.header().get_status_code(), Status::busy);
  EXPECT_EQ(harness.get_router().get_transaction_count(), 0);
}

TEST_F(Transactions, FailedSendIsChargedToRateLimit) {
  limit_blue(10, 64);
  harness.is_wire_up = false;
  for (uint32_t tid = 0; tid < 50; ++tid) harness.send(blue, kToPeer, make_get(tid), 9s);
  harness.advance_clock(950ms);
  EXPECT_EQ(std::ranges::count(harness.outcomes, Reason::send_failed,
                               &RouterTestHarness::Outcome::reason),
            10);
}

TEST_F(Transactions, FullWindowQueuesRequestsOfThatVfOnly) {
  limit_blue(VfPolicy::kUnlimited, 4);
  for (uint32_t tid = 0; tid < TransactionManager::kMaxRequests; ++tid) {
    ASSERT_EQ(harness.send(blue, kToPeer, make_get(tid, tid)), Reason::none);
  }
  EXPECT_EQ(harness.send(blue, kToPeer, make_get(1 << 20)), Reason::queue_full);
  const auto first = harness.pop_sent_mads();
  ASSERT_EQ(first.size(), 4);
  harness.send(red, kToPeer, make_get(1));
  EXPECT_EQ(harness.pop_sent_mads().size(), 1);
  harness.respond_to(first[2]);
  ASSERT_EQ(harness.wire.size(), 1);
  EXPECT_EQ(+harness.wire[0].mad.header().attr_mod, 4);
}

TEST_F(Transactions, RetryOfQueuedLoopbackRequestIsNotQueuedTwice) {
  VfPolicy limited = harness.get_vf("blue").policy;
  limited.rate = 1;
  harness.configure({limited, make_vf_policy("red", kRedGuid, {kBlue})});
  ASSERT_EQ(harness.listen(red, make_get(0)), Reason::none);
  for (const uint64_t tid : {1, 2, 2})
    harness.send(blue, make_gid_address(kLocalLid, make_alias_gid(kRedGuid)), make_get(tid));
  EXPECT_EQ(harness.get_vf("blue").flow.queued_requests.size(), 1);
  harness.advance_clock(1min);
  EXPECT_EQ(harness.pop_delivered_mads(red).size(), 2);
  EXPECT_EQ(harness.get_router().get_transaction_count(), 0);
}

TEST_F(Transactions, RetryIsNotSentWithRemovedPkey) {
  harness.send(blue, kToPeer, make_get(1));
  harness.pop_sent_mads();
  harness.configure({make_vf_policy("blue", kBlueGuid, {kRed})});
  harness.send(blue, kToPeer, make_get(1));
  harness.advance_clock(5s);
  ASSERT_EQ(harness.wire.size(), 1);
  EXPECT_EQ(harness.wire[0].address.pkey_index, PhysicalPkeyIndex(2));
}

TEST_F(Transactions, RetryIsSentImmediatelyAfterWireWasClosed) {
  harness.send(blue, kToPeer, make_get(1));
  harness.close_wire();
  harness.send(blue, kToPeer, make_get(1));
  EXPECT_EQ(harness.wire.size(), 2);
}

TEST_F(Transactions, FirstAndInternalRequestsBypassFullPortWindow) {
  limit_blue(VfPolicy::kUnlimited, Scheduler::kPortWindow);
  for (uint32_t tid = 0; tid < TransactionManager::kMaxRequests; ++tid)
    harness.send(blue, kToPeer, make_get(tid), 9s);
  EXPECT_EQ(harness.pop_sent_mads().size(), Scheduler::kPortWindow);
  for (const uint32_t tid : {1, 2}) harness.send(red, kToPeer, make_get(tid), 9s);
  harness.internal_requests.clear();
  harness.advance_clock(3s);
  EXPECT_EQ(harness.wire.size(), 1);
  EXPECT_FALSE(harness.internal_requests.empty());
}

TEST_F(Transactions, ListenerCountAndChangeRateAreLimited) {
  for (uint8_t method = 1; method <= Listeners::kMaxPerVf; ++method)
    ASSERT_EQ(harness.listen(blue, make_vendor_mad(method, 0)), Reason::none);
  EXPECT_EQ(harness.listen(blue, make_vendor_mad(0x20, 0)), Reason::too_many_listeners);
  harness.get_router().detach(blue.vf, blue.attachment, harness.now);
  for (int count = 0; count < Flow::kChangeBurstSize; ++count) {
    ASSERT_EQ(harness.listen(red, make_get(0)), Reason::none);
    harness.get_router().detach(red.vf, red.attachment, harness.now);
  }
  EXPECT_EQ(harness.listen(red, make_get(0)), Reason::too_many_changes);
  EXPECT_EQ(harness.listen(blue, make_get(0)), Reason::none);
  harness.advance_clock(50ms);
  EXPECT_EQ(harness.listen(red, make_get(0)), Reason::none);
}

TEST(Listeners, OuiSlotsAreLimitedPerVfAndPerPort) {
  std::vector<VfPolicy> vfs;
  for (uint64_t number = 0; number < 7; ++number) {
    vfs.push_back(make_vf_policy(std::to_string(number), Guid(0xc0 + number), {kBlue}));
  }
  RouterTestHarness harness(vfs);
  std::vector<int> granted_counts;
  Mad example = make_get(0);
  for (const VfPolicy& vf : vfs) {
    int& count = granted_counts.emplace_back();
    for (int attempt = 0; attempt < 8; ++attempt) {
      example.view<VendorMad>().reserved_and_oui = example.get_oui() + 1;
      count += harness.listen(harness.attach(vf.name), example) == Reason::none;
    }
  }
  EXPECT_EQ(granted_counts, (std::vector{2, 2, 1, 1, 1, 0, 0}));
  example.view<VendorMad>().reserved_and_oui =
      make_get(0).get_oui() + 1;  // This OUI already has a slot.
  EXPECT_EQ(harness.listen(harness.attach("6"), example), Reason::none);
}

TEST_F(Transactions, BurstIsPacedByRateLimit) {
  limit_blue(100, 64);
  for (uint32_t tid = 0; tid < 50; ++tid)
    harness.send(blue, kToPeer, make_vendor_mad(UMAD_METHOD_SEND, tid));
  EXPECT_EQ(harness.wire.size(), 1);
  harness.advance_clock(200ms);
  EXPECT_EQ(harness.wire.size(), 21);
  harness.advance_clock(1s);
  EXPECT_EQ(harness.wire.size(), 50);
}

TEST_F(Transactions, QueuedMadsAreRetainedAfterUnrelatedPolicyChange) {
  limit_blue(10, 64);
  for (uint32_t tid = 0; tid < 10; ++tid) {
    harness.send(blue, kToPeer,
                 tid % 2 == 0 ? make_get(tid) : make_vendor_mad(UMAD_METHOD_SEND, tid), 9s);
  }
  VfPolicy changed = harness.get_vf("blue").policy;
  changed.max_groups = 1;
  harness.configure({changed});
  EXPECT_EQ(harness.wire.size(), 1);
  harness.advance_clock(1s);
  EXPECT_EQ(harness.wire.size(), 10);
}

TEST_F(Transactions, QueuedMadsForbiddenByNewPolicyGetFailureVerdict) {
  const std::pair<std::function<void(VfPolicy&)>, Reason> changes[] = {
      {[](VfPolicy& vf) { vf.pkeys = {kRed}; }, Reason::foreign_partition},
      {[](VfPolicy& vf) { vf.classes.reset(); }, Reason::class_not_allowed},
      {[](VfPolicy& vf) { vf.guid = Guid(0xb7); }, Reason::vf_not_active},
      {[](VfPolicy& vf) { vf.name = "another"; }, Reason::guest_gone}};
  for (const auto& [change, reason] : changes) {
    VfPolicy vf = make_vf_policy("blue", kBlueGuid, {kBlue});
    vf.rate = 1;
    RouterTestHarness vf_harness({vf});
    const RouterTestHarness::Guest guest = vf_harness.attach("blue");
    for (const uint8_t method : {UMAD_METHOD_SEND, UMAD_METHOD_SEND, UMAD_METHOD_GET}) {
      vf_harness.send(guest, kToPeer, make_vendor_mad(method, 1), 9s);
    }
    change(vf);
    vf_harness.configure({vf});
    vf_harness.advance_clock(5s);
    EXPECT_EQ(vf_harness.wire.size(), 1);
    EXPECT_EQ(std::ranges::count(vf_harness.outcomes, reason, &RouterTestHarness::Outcome::reason),
              2);
    EXPECT_EQ(vf_harness.pop_delivered_mads(guest).size(), reason == Reason::guest_gone ? 0 : 1);
  }
}

TEST_F(Transactions, QueuedRequestIsSentWithCurrentMembership) {
  Port port = make_test_port();
  port.pkeys.push_back(Pkey::limited(kBlue.partition()));
  harness.set_port(port);
  limit_blue(1, 64);
  for (const uint32_t tid : {1, 2}) harness.send(blue, kToPeer, make_get(tid), 9s);
  VfPolicy limited = harness.get_vf("blue").policy;
  limited.pkeys = {port.pkeys.back()};
  harness.configure({limited});
  harness.advance_clock(2s);
  EXPECT_EQ(harness.wire.at(1).address.pkey_index, PhysicalPkeyIndex(3));
}

TEST_F(Transactions, RateIncreaseAppliesImmediately) {
  limit_blue(1, 64);
  for (const uint32_t tid : {1, 2, 3}) harness.send(blue, kToPeer, make_get(tid), 9s);
  limit_blue(VfPolicy::kUnlimited, 64);
  EXPECT_EQ(harness.wire.size(), 3);
}

TEST(TransactionsProperty, ResponsesInAnyOrderAreDeliveredToTheirRequesters) {
  EXPECT_TRUE(rc::check([](const std::vector<std::array<uint8_t, 3>>& steps) {
    VfPolicy small_window = make_vf_policy("red", kRedGuid, {kBlue});
    small_window.window = 2;
    RouterTestHarness harness({make_vf_policy("blue", kBlueGuid, {kBlue}), small_window});
    const std::array guests{harness.attach("blue"), harness.attach("blue"), harness.attach("red")};
    // The first response to a request within its first timeout must be delivered immediately. Every
    // delivered response must match a request of the receiving guest.
    std::map<Tid, Time> send_times;
    for (const auto& [operation, selector, tid] : steps) {
      const uint32_t requester = selector % guests.size();
      const size_t previous_count = harness.wire.size();
      const Time start = harness.now;
      if (operation % 8 < 4)
        harness.send(guests[requester], kToPeer, make_get(tid % 4, requester << 8 | tid % 4));
      if (operation % 8 == 4) harness.advance_clock(Milliseconds(tid * 5));
      if (operation % 8 > 4 && !harness.wire.empty()) {
        const RouterTestHarness::SentMad request = harness.wire[selector % harness.wire.size()];
        const auto send_time = send_times.extract(request.mad.header().tid);
        harness.respond_to(request);
        const uint32_t attr_mod = request.mad.header().attr_mod;
        const std::vector<GuestPacket> replies = harness.pop_delivered_mads(guests[attr_mod >> 8]);
        if (send_time && harness.now < send_time.mapped() + 1s) RC_ASSERT(replies.size() == 1U);
        for (const GuestPacket& reply : replies) {
          RC_ASSERT(reply.mad.header().attr_mod == attr_mod);
          RC_ASSERT(reply.mad.header().tid.value() == (attr_mod & 0xff));
        }
      }
      for (const RouterTestHarness::SentMad& sent :
           std::span(harness.wire).subspan(previous_count)) {
        send_times.emplace(sent.mad.header().tid, start);
      }
    }
    harness.advance_clock(1min);
    for (const RouterTestHarness::Guest& guest : guests)
      RC_ASSERT(harness.pop_delivered_mads(guest).empty());
    RC_ASSERT(harness.get_router().get_transaction_count() == 0U);
    RC_ASSERT(harness.get_vf("red").flow.in_flight_count +
                  harness.get_vf("red").flow.request_count ==
              0U);
  }));
}

}  // namespace
}  // namespace madtun
