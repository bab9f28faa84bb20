// Runs one scenario repeatedly, and cancels the router's Tasks after a different step each time.
// A step is an action of the scenario, or the arrival of one of the router's requests at the SA.
#include <gtest/gtest.h>

#include <algorithm>

#include "demux/sa/diagnostics/adapter_probe.hpp"
#include "demux/sa/diagnostics/reachability.hpp"
#include "tests/unit/demux/router_test_harness.hpp"
#include "tests/unit/sriov/functions.hpp"

namespace madtun {
namespace {

enum class Cancellation : uint8_t { sm_change, key_change, vf_removal, wire_closure, restart };

struct ScenarioOptions {
  bool is_hardened = false;  // If so, the service starts with no key.
  Cancellation cancellation{};
  size_t cancel_step = 0;  // Counted from 1; 0 for no cancellation.
  // If false, the SA serves the request of that step after the cancellation.
  bool is_request_lost = false;
};

class CancellationScenario {
 public:
  explicit CancellationScenario(const ScenarioOptions& options) : options_(options) {
    policies_[2].pci = kFunctionAddress;
    harness_.port_policy.sm_key = options.is_hardened ? 0 : 1;
    harness_.should_sa_ignore = [this](const Mad& request) {
      attributes_.insert(request.header().attr_id);
      if (count_step() && options_.is_request_lost) return true;
      return options_.is_hardened && request.view<SaHeader>().sm_key == 0 &&
             !is_allowed_untrusted(request);
    };
  }

  void run_actions() {
    const McMemberRecord membership{.mgid = Gid::make(0xff12ULL << 48, Guid(1)),
                                    .portgid = make_alias_gid(kBlueGuid),
                                    .pkey = kBlue,
                                    .scope_state = 1};
    Port port = make_test_port();
    port.gids = {{make_alias_gid(kPortGuid)}};
    harness_.set_port(port);
    harness_.configure(policies_);
    set_function();
    advance_clock(5s);

    send_to_sa(make_sa_request(UMAD_METHOD_SET, McMemberRecord::kToJoin, membership));
    send_to_sa(make_sa_request(UMAD_METHOD_SET, 0, InformInfo::make_wildcard(1, true)));
    start_reach_check();
    harness_.get_router().start_probe(harness_.now);
    advance_clock(3s);  // The probe waits for its alias to appear in the adapter.
    for (const Guid guid : harness_.sa_guids) port.gids.push_back({make_alias_gid(guid)});
    harness_.set_port(port);
    advance_clock(1s);
    probe_grh_ = harness_.get_router().get_probe_result().grh;

    std::fill(harness_.sa_guids.begin() + 1, harness_.sa_guids.end(), Guid());  // An SM restart.
    advance_clock(3s);
    send_to_sa(make_sa_request(UMAD_SA_METHOD_DELETE, McMemberRecord::kToJoin, membership));
    send_to_sa(make_sa_request(UMAD_METHOD_SET, McMemberRecord::kToJoin, membership));
    policies_[0].guid = kRedGuid;  // Leaves the group, and releases the previous alias.
    harness_.configure(policies_);
    advance_clock(1s);
  }

  void expect_recovery() {
    options_.cancel_step = 0;
    harness_.advance_clock(20s);
    const Router& router = harness_.get_router();
    for (const Vf* vf : router.get_vfs().get_all()) {
      EXPECT_EQ(vf->inactive_reason, InactiveReason::none) << vf->policy.name;
      EXPECT_EQ(std::ranges::count(harness_.sa_guids, vf->identity.guid), 1) << vf->policy.name;
    }
    EXPECT_EQ(count_aliases(), 2);
    EXPECT_EQ(router.get_sa_trust().is_hardened, options_.is_hardened);
    EXPECT_EQ(router.get_sa_trust().key == SaTrust::Key::accepted,
              harness_.port_policy.sm_key != 0);
    EXPECT_FALSE(router.get_probe_result().is_running);
    EXPECT_EQ(running_reach_count_, 0);
    EXPECT_TRUE(harness_.is_stored_state_current());

    harness_.configure({});
    harness_.advance_clock(10s);
    EXPECT_EQ(count_aliases(), 0);
    // Only the record of the GUID that the SM assigned remains, so that it is not used again.
    PersistentState state = router.save();
    std::erase_if(state.aliases, [](const PersistentState::Alias& alias) {
      return alias.slot == PersistentState::Alias::kUsedBefore;
    });
    EXPECT_EQ(state, PersistentState());
    EXPECT_EQ(router.get_transaction_count(), 0);
  }

  void expect_coverage() const {
    for (const uint16_t attribute : std::initializer_list<uint16_t>{
             GuidInfoRecord::kAttribute, PathRecord::kAttribute, McMemberRecord::kAttribute,
             InformInfo::kAttribute, UMAD_ATTR_CLASS_PORT_INFO}) {
      EXPECT_TRUE(attributes_.contains(attribute)) << attribute;
    }
    EXPECT_GT(probe_grh_, ProbeResult::Grh::timed_out);
  }

  size_t get_step_count() const { return step_count_; }

 private:
  // Applies the cancellation and returns true if this step is `options_.cancel_step`. The SA
  // processes requests in order, so it must not process a later request during this call.
  bool count_step() {
    if (++step_count_ != options_.cancel_step) return false;
    switch (options_.cancellation) {
      case Cancellation::sm_change:
        harness_.get_router().on_sm_changed(harness_.now);
        break;
      case Cancellation::key_change:
        ++harness_.port_policy.sm_key;
        break;
      case Cancellation::vf_removal:
        harness_.get_router().configure(harness_.port_policy, {}, harness_.now);
        break;
      case Cancellation::wire_closure:
        harness_.close_wire();
        break;
      case Cancellation::restart:
        harness_.is_sm_responding = false;
        harness_.restart(policies_);
        harness_.is_sm_responding = true;
        running_reach_count_ = 0;
    }
    harness_.get_router().configure(harness_.port_policy, policies_, harness_.now);
    set_function();
    return true;
  }

  void advance_clock(Duration duration) {
    for (const Time end = harness_.now + duration; harness_.now < end;) {
      count_step();
      harness_.advance_clock(1ms);  // The SA responds only when the clock is advanced.
      harness_.advance_clock(999ms);
    }
  }
  void set_function() {
    harness_.get_router().set_function(harness_.get_vf("function").id,
                                       make_infiniband_function(kFunctionGuid), false,
                                       harness_.now);
  }
  void send_to_sa(const Mad& request) {
    const RouterTestHarness::Guest guest = harness_.attach("blue");
    harness_.listen(guest, make_sa_request(UMAD_METHOD_REPORT, 0, Notice()));
    harness_.send(guest, make_lid_address(kSmLid), request);
    count_step();
    for (const RouterTestHarness::SentMad& packet : harness_.pop_sent_mads())
      harness_.respond_to(packet);
  }
  void start_reach_check() {
    ++running_reach_count_;
    const auto count_result = [this](const Vf*, const ReachResult&) { --running_reach_count_; };
    harness_.get_router().check_reach({harness_.get_vf("blue").id, kPeerLid, {}, count_result},
                                      harness_.now);
  }
  size_t count_aliases() const {
    return harness_.sa_guids.size() - 1 - std::ranges::count(harness_.sa_guids, Guid());
  }

  static constexpr Guid kFunctionGuid{0xf1};

  ScenarioOptions options_;
  std::vector<VfPolicy> policies_{make_vf_policy("blue", kBlueGuid, {kBlue}),
                                  {.name = "assigned", .guid_mode = GuidMode::assigned},
                                  make_vf_policy("function", kFunctionGuid, {kBlue, kRed})};
  size_t step_count_ = 0;
  int running_reach_count_ = 0;
  std::set<uint16_t> attributes_;  // Of the router's requests.
  ProbeResult::Grh probe_grh_{};
  RouterTestHarness harness_{{}};
};

class TaskCancellation : public testing::TestWithParam<std::tuple<Cancellation, bool>> {};

TEST_P(TaskCancellation, RouterRecoversFromCancellationAfterAnyStep) {
  const auto [cancellation, is_hardened] = GetParam();
  CancellationScenario baseline({is_hardened});
  baseline.run_actions();
  const size_t step_count = baseline.get_step_count();
  baseline.expect_coverage();
  baseline.expect_recovery();

  for (size_t step = 1; step <= step_count && !HasFailure(); ++step) {
    for (const bool is_request_lost : {false, true}) {
      SCOPED_TRACE(testing::Message() << "step " << step << ", lost " << is_request_lost);
      CancellationScenario scenario({is_hardened, cancellation, step, is_request_lost});
      scenario.run_actions();
      ASSERT_GE(scenario.get_step_count(), step);
      scenario.expect_recovery();
    }
  }
}

INSTANTIATE_TEST_SUITE_P(
    AllCauses, TaskCancellation,
    testing::Combine(testing::Values(Cancellation::sm_change, Cancellation::key_change,
                                     Cancellation::vf_removal, Cancellation::wire_closure,
                                     Cancellation::restart),
                     testing::Bool()));

}  // namespace
}  // namespace madtun
