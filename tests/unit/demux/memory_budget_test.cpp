// The router's memory use on behalf of guests stays within the budget, and is fully released.
#include <gtest/gtest.h>

#include "tests/unit/demux/cm_test_support.hpp"

namespace madtun {
namespace {

TEST(MemoryBudget, EveryVfGetsItsShareWhenAllAllocateToTheLimit) {
  constexpr size_t kLimit = 1 << 20, kVfCount = 64;
  const auto budget = std::make_shared<MemoryBudget>(MemoryBudget{kLimit, kVfCount});
  std::deque<MemoryAccount> accounts;
  for (size_t vf = 0; vf < kVfCount; ++vf) {
    MemoryAccount& account = accounts.emplace_back(budget);
    while (account.can_allocate(64)) account.charge(64);
    EXPECT_GE(account.get_used_bytes(), kLimit / 2 / kVfCount);
    EXPECT_LE(account.get_used_bytes(), kLimit / 4);
  }
  EXPECT_EQ(accounts.front().get_used_bytes(), kLimit / 4);
  EXPECT_LE(budget->used_bytes, kLimit);
  accounts.clear();
  EXPECT_EQ(budget->used_bytes, 0);
}

TEST(MemoryBudget, EachMadKindIsRefusedAtLimitAndItsMemoryIsReleased) {
  const auto make_large_mad = [](uint8_t method, uint32_t index) {
    Mad mad = make_vendor_mad(method, index);
    mad.resize(size_t{64} << 10);
    mad.write_rmpp_header();
    return std::pair(kPeerLid, mad);
  };
  const std::function<std::pair<Lid, Mad>(uint32_t)> mad_factories[] = {
      [&](uint32_t index) { return make_large_mad(UMAD_METHOD_GET, index); },
      [&](uint32_t index) { return make_large_mad(UMAD_METHOD_SEND, index); },
      [](uint32_t index) {
        return std::pair(kPeerLid, make_cm_req(index, make_alias_gid(kBlueGuid), kLocalLid,
                                               make_alias_gid(kPeerGuid)));
      },
      [](uint32_t index) {
        Mad query = make_sa_request(UMAD_METHOD_GET, PathRecord::kDgid,
                                    PathRecord{.dgid = make_alias_gid(kPeerGuid)});
        query.header().tid = Tid(index);
        return std::pair(kSmLid, query);
      }};
  for (const auto& make_mad : mad_factories) {
    VfPolicy limited_policy = make_vf_policy("blue", kBlueGuid, {kBlue});
    limited_policy.rate = 100;
    RouterTestHarness harness({limited_policy, make_vf_policy("red", kRedGuid, {kRed})});
    harness.port_policy.max_memory = 1 << 20;
    const RouterTestHarness::Guest blue = attach_cm_listener(harness, "blue"),
                                   red = harness.attach("red");
    Reason last_reason = Reason::none;
    for (uint32_t index = 1; index < 2000 && last_reason == Reason::none; ++index) {
      const auto [lid, mad] = make_mad(index);
      last_reason = harness.send(blue, make_lid_address(lid), mad);
    }
    EXPECT_EQ(last_reason, Reason::over_memory_budget);
    EXPECT_LE(harness.get_router().get_memory_budget().used_bytes,
              harness.port_policy.max_memory / 3);
    EXPECT_EQ(harness.send(red, kToPeer, make_large_mad(UMAD_METHOD_GET, 1).second), Reason::none);
    harness.get_router().detach(blue.vf, blue.attachment, harness.now);
    harness.advance_clock(1min);
    EXPECT_EQ(harness.get_router().get_memory_budget().used_bytes, 0);
  }
}

}  // namespace
}  // namespace madtun
