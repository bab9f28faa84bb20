// Multicast memberships that several processes of one VF hold.
#include <gtest/gtest.h>

#include "demux/sa/records/registrations.hpp"
#include "tests/unit/demux/router_test_harness.hpp"

namespace madtun {
namespace {

struct MembershipReferences : testing::Test {
  using Guest = RouterTestHarness::Guest;
  static constexpr uint8_t kFull = 1, kSendOnly = 8, kJoin = UMAD_METHOD_SET,
                           kLeave = UMAD_SA_METHOD_DELETE;
  static constexpr McMemberRecord kMember{.mgid = Gid::make(0xff12'0000'0000'0000, Guid(1)),
                                          .portgid = make_alias_gid(kBlueGuid),
                                          .pkey = kBlue};

  MembershipReferences() {
    harness.sa_request_handler = [this](Mad& mad) { return handle_sa_request(mad); };
  }

  // Like OpenSM, it hides JoinState in the response to a query.
  bool handle_sa_request(Mad& mad) {
    if (mad.header().attr_id != McMemberRecord::kAttribute) return false;
    const uint8_t method = mad.header().method;
    McMemberRecord& record = mad.view<SaMad<McMemberRecord>>().record;
    const uint8_t bits = record.get_join_state();
    const bool is_invalid = method == kLeave && (sa_join_state & bits) == 0;
    if (method == kJoin) sa_join_state |= bits;
    if (method == kLeave) sa_join_state &= ~bits;
    record = kMember;
    if (method == kJoin) record.set_join_state(sa_join_state);
    mad.convert_to_response(is_invalid ? Status::sa_invalid : Status::ok);
    if (method == UMAD_SA_METHOD_GET_TABLE && sa_join_state != 0) {
      mad.append(to_bytes(kMember));
      mad.append(Octets<4>());
    }
    return true;
  }
  void respond_to_one_request() {
    RouterTestHarness::SentMad request = harness.pop_sent_mads().at(0);
    handle_sa_request(request.mad);
    harness.inject_from_wire(request.address, request.mad);
  }
  void start_request(Guest guest, uint8_t method, uint8_t join_state = kFull) {
    McMemberRecord record = kMember;
    record.set_join_state(join_state);
    Mad request = make_sa_request(method, McMemberRecord::kToJoin, record);
    request.header().tid = Tid(++last_tid);
    harness.send(guest, make_lid_address(kSmLid), request);
  }
  void send_request(Guest guest, uint8_t method, uint8_t join_state = kFull) {
    start_request(guest, method, join_state);
    while (!harness.wire.empty()) respond_to_one_request();
    const MadHeader response = harness.pop_delivered_mads(guest).at(0).mad.header();
    EXPECT_EQ(std::tuple(response.method, +response.status, response.tid),
              std::tuple(method == kJoin ? 0x81 : 0x95, 0, Tid(last_tid)));
    EXPECT_TRUE(harness.is_stored_state_current());
  }
  Guest attach_process(uint64_t id) {
    const Guest guest = harness.attach("blue");
    harness.get_router().attach_cm(guest.vf, guest.attachment, CmProcessId(id));
    return guest;
  }
  void detach_process(Guest guest) {
    harness.get_router().detach(guest.vf, guest.attachment, harness.now);
    harness.advance_clock(1ms);
  }
  void expect_no_membership() {
    harness.advance_clock(5s);
    EXPECT_EQ(sa_join_state, 0);
    EXPECT_TRUE(harness.get_router().get_registrations().find_records(first.vf)->empty());
    EXPECT_TRUE(harness.is_stored_state_current());
  }

  const VfPolicy blue = make_vf_policy("blue", kBlueGuid, {kBlue});
  RouterTestHarness harness{{blue}};
  Guest first = attach_process(1), second = attach_process(2);
  uint8_t sa_join_state = 0;
  uint64_t last_tid = 0;
};

TEST_F(MembershipReferences, OnlyTheLastLeaveReachesTheSa) {
  send_request(first, kJoin);
  send_request(second, kJoin);
  send_request(first, kLeave);
  send_request(first, kLeave);
  send_request(harness.attach("blue"), kLeave);
  EXPECT_EQ(sa_join_state, kFull);
  send_request(second, kLeave);
  expect_no_membership();
}

TEST_F(MembershipReferences, LeaveAndExitClearOnlyTheBitsThatNoOtherProcessHolds) {
  send_request(first, kJoin, kFull | kSendOnly);
  send_request(second, kJoin, kSendOnly);
  send_request(first, kLeave, kFull | kSendOnly);
  EXPECT_EQ(sa_join_state, kSendOnly);
  send_request(first, kJoin, kFull | kSendOnly);
  detach_process(first);
  EXPECT_EQ(sa_join_state, kSendOnly);
  detach_process(second);
  expect_no_membership();
}

TEST_F(MembershipReferences, MembershipOfToolOutlastsItAndEveryProcess) {
  const Guest tool = harness.attach("blue");
  send_request(first, kJoin);
  send_request(tool, kJoin);
  detach_process(tool);
  detach_process(first);
  harness.restart({blue});
  harness.advance_clock(5min);
  EXPECT_EQ(sa_join_state, kFull);
  send_request(harness.attach("blue"), kLeave);
  expect_no_membership();
}

TEST_F(MembershipReferences, ProcessHas60SecondsToReattachAfterARestart) {
  send_request(first, kJoin, kFull);
  send_request(second, kJoin, kSendOnly);
  harness.restart({blue});
  harness.advance_clock(59s);
  EXPECT_EQ(sa_join_state, kFull | kSendOnly);
  second = attach_process(2);
  harness.advance_clock(2s);
  EXPECT_EQ(sa_join_state, kSendOnly);
  detach_process(second);
  expect_no_membership();
}

TEST_F(MembershipReferences, JoinThatCompletesAfterItsProcessExitsIsUndone) {
  start_request(first, kJoin);
  detach_process(first);
  while (!harness.wire.empty()) respond_to_one_request();
  expect_no_membership();
}

TEST_F(MembershipReferences, LostResponseOrLeaveLeavesNoMembershipBehind) {
  start_request(first, kJoin);
  respond_to_one_request();
  handle_sa_request(harness.pop_sent_mads().at(0).mad);
  EXPECT_EQ(sa_join_state, kFull);
  expect_no_membership();

  send_request(first, kJoin);
  start_request(first, kLeave);
  harness.pop_sent_mads();
  expect_no_membership();
}

TEST_F(MembershipReferences, ExitIsCompletedOnceTheSaRespondsAndSparesANewJoin) {
  send_request(first, kJoin);
  harness.should_sa_ignore = [](const Mad& mad) { return mad.header().method == kLeave; };
  detach_process(first);
  harness.advance_clock(10s);
  send_request(second, kJoin);
  harness.should_sa_ignore = nullptr;
  harness.advance_clock(1min);
  EXPECT_EQ(sa_join_state, kFull);
  harness.should_sa_ignore = [](const Mad& mad) { return mad.header().method == kLeave; };
  detach_process(second);
  harness.advance_clock(10s);
  harness.should_sa_ignore = nullptr;
  harness.advance_clock(1min);
  expect_no_membership();
}

TEST_F(MembershipReferences, JoinThatTheSaProcessedBeforeASiblingsLeaveIsRestored) {
  send_request(first, kJoin);
  start_request(first, kLeave);
  const std::vector<RouterTestHarness::SentMad> delayed_leave = harness.pop_sent_mads();
  send_request(second, kJoin);
  harness.wire = delayed_leave;
  respond_to_one_request();
  harness.advance_clock(2s);
  EXPECT_EQ(sa_join_state, kFull);
}

}  // namespace
}  // namespace madtun
