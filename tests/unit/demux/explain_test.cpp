// The verdict that `explain` predicts equals the verdict of sending the MAD.
#include <gtest/gtest.h>

#include <random>

#include "tests/unit/demux/cm_test_support.hpp"

namespace madtun {
namespace {

class Explain : public testing::Test {
 protected:
  template <class T>
  T pick_random(std::initializer_list<T> choices) {
    return std::data(choices)[random_() % choices.size()];
  }

  VfPolicy make_random_policy() {
    VfPolicy vf = make_vf_policy(
        "blue", kBlueGuid, {pick_random({kBlue, Pkey(0x10)}), pick_random({kDefault, Pkey(9)})});
    if (pick_random({true, false, false, false}))
      vf = {.name = "blue", .guid_mode = GuidMode::shared};
    vf.sa_is_open = pick_random({true, false});
    vf.may_diagnose = pick_random({true, false});
    vf.max_connections = vf.max_groups = vf.max_subscriptions = pick_random({0U, 1U, 9U});
    return vf;
  }

  Mad make_random_sa_request() {
    const auto method =
        pick_random<uint8_t>({UMAD_METHOD_GET, UMAD_SA_METHOD_GET_TABLE, UMAD_METHOD_SET,
                              UMAD_SA_METHOD_DELETE, UMAD_METHOD_REPORT_RESP});
    const Gid gid = make_alias_gid(pick_random({kBlueGuid, kPeerGuid}));
    return pick_random(
        {make_sa_request(method, PathRecord::kDgid, PathRecord{.dgid = gid}),
         make_sa_request(method, 0, NodeRecord()), make_sa_request(method, 0, LinkRecord()),
         make_sa_request(method, 0, ServiceRecord{.gid = gid, .pkey = kBlue}),
         make_sa_request(method, McMemberRecord::kToJoin, McMemberRecord{gid, gid}),
         make_sa_request(method, 0, InformInfo::make_wildcard(1, pick_random({true, false})))});
  }

  Mad make_random_mad() {
    const auto method = pick_random<uint8_t>({UMAD_METHOD_GET, UMAD_METHOD_GET, UMAD_METHOD_SET,
                                              UMAD_METHOD_SEND, UMAD_METHOD_GET_RESP});
    const auto mgmt_class =
        pick_random<uint8_t>({UMAD_CLASS_SUBN_LID_ROUTED, UMAD_CLASS_SUBN_DIRECTED_ROUTE,
                              UMAD_CLASS_PERF_MGMT, UMAD_CLASS_DEVICE_MGMT, kVendorClass, 0x0a});
    const auto attribute = pick_random<uint16_t>({UMAD_SM_ATTR_NODE_INFO, UMAD_SM_ATTR_PKEY_TABLE,
                                                  UMAD_SM_ATTR_GUID_INFO, UMAD_SM_ATTR_SM_INFO});
    Mad req =
        make_cm_mad(pick_random<uint16_t>({UMAD_CM_ATTR_REQ, UMAD_CM_ATTR_REQ, UMAD_CM_ATTR_RTU}),
                    pick_random({0U, 1U, 2U}), 0);
    req.view<CmReq>().pkey = kBlue;
    req.view<CmReq>().primary = {kLocalLid, kPeerLid, make_alias_gid(kBlueGuid)};
    return pick_random(
        {make_random_sa_request(), Mad::make_request(mgmt_class, 1, method, attribute), req});
  }

 private:
  std::mt19937 random_{1};
};

// Responds to all SA requests on the wire. The only record is one path to the peer.
void respond_to_sa_requests(RouterTestHarness& harness) {
  while (!harness.wire.empty()) {
    for (RouterTestHarness::SentMad& sent : harness.pop_sent_mads()) {
      if (!is_sa(sent.mad.header())) continue;
      const bool is_group_query = sent.mad.header().method == UMAD_METHOD_GET &&
                                  sent.mad.header().attr_id == McMemberRecord::kAttribute;
      sent.mad.convert_to_response(is_group_query ? Status::sa_no_records : Status::ok);
      if (is_sa_table(sent.mad.header()) && sent.mad.header().attr_id == PathRecord::kAttribute) {
        sent.mad.append(to_bytes(PathRecord{.dgid = make_alias_gid(kPeerGuid),
                                            .sgid = make_alias_gid(kBlueGuid),
                                            .dlid = kPeerLid,
                                            .slid = kLocalLid,
                                            .pkey = kBlue}));
      }
      harness.inject_from_wire(sent.address, sent.mad);
    }
  }
}

TEST_F(Explain, VerdictEqualsActualVerdictInEveryClass) {
  std::set<std::pair<uint8_t, Action>> covered_cases;
  for (int round = 0; round < 60; ++round) {
    RouterTestHarness harness({});
    harness.port_policy.own_cm = pick_random({true, true, false});
    harness.configure({make_random_policy()});
    const RouterTestHarness::Guest guest = harness.attach("blue");
    for (uint64_t tid = 1; tid <= 100; ++tid) {
      Mad mad = make_random_mad();
      mad.header().tid = Tid(tid);
      const uint8_t mgmt_class = mad.header().mgmt_class;
      const GuestAddress to{
          {.lid = pick_random({is_sa(mad.header()) ? kSmLid : kLocalLid, kSmLid, kPeerLid}),
           .qp = get_class_qp(mgmt_class)},
          VirtualPkeyIndex(pick_random<uint16_t>({0, 0, 0, 1, 2}))};
      const Verdict predicted = harness.get_router().explain(guest.vf, {to, 1s, mad}).verdict;
      harness.outcomes.clear();
      harness.send(guest, to, mad);
      respond_to_sa_requests(harness);
      const auto actual = std::ranges::find(harness.outcomes, Direction::out,
                                            &RouterTestHarness::Outcome::direction);
      ASSERT_NE(actual, harness.outcomes.end());
      // `explain` does not predict whether the VF's rate delays a MAD.
      if (actual->action == Action::queue) actual->action = Action::forward;
      ASSERT_EQ(std::pair(predicted.action, predicted.reason),
                std::pair(actual->action, actual->reason))
          << "class " << +mgmt_class << ", attribute " << +mad.header().attr_id;
      covered_cases.emplace(mgmt_class, predicted.action);
    }
  }
  for (const uint8_t mgmt_class : std::to_array<uint8_t>({0x01, 0x03, 0x04, 0x06, 0x07, 0x32})) {
    EXPECT_TRUE(covered_cases.contains({mgmt_class, Action::forward})) << +mgmt_class;
    EXPECT_TRUE(covered_cases.contains({mgmt_class, Action::refuse})) << +mgmt_class;
  }
  EXPECT_TRUE(covered_cases.contains({UMAD_CLASS_SUBN_LID_ROUTED, Action::answer}));
  EXPECT_TRUE(covered_cases.contains({UMAD_CLASS_SUBN_ADM, Action::answer}));
}

}  // namespace
}  // namespace madtun
