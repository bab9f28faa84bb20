#include <gtest/gtest.h>

#include "tests/bench/allocations.hpp"
#include "tests/bench/bare_router.hpp"

namespace madtun {
namespace {

TEST(Allocation, CommonPathDoesNotAllocateAfterWarmUp) {
  BareRouter router;
  const CommId id(1), wire_id = router.connect(id);
  const Mad query =
      make_sa_request(UMAD_METHOD_GET, NodeRecord::kLid, NodeRecord{.lid = EchoFabric::kPeerLid});
  const auto run_exchange = [&] {
    router.route_from_guest(EchoFabric::kSmLid, query);
    router.route_from_wire(EchoFabric::kSmLid, router.make_node_table(1));
    const size_t record_count = SaRecords(router.delivered).size();
    router.route_from_guest(EchoFabric::kPeerLid, make_cm_message(UMAD_CM_ATTR_APR, id, id));
    router.route_from_wire(EchoFabric::kPeerLid, make_cm_message(UMAD_CM_ATTR_APR, id, wire_id));
    return record_count;
  };
  run_exchange();
  EXPECT_GT(allocations.count, 0);

  allocations = {};
  router.forwarded_count = 0;
  size_t record_count = 0;
  for (int count = 0; count < 1000; ++count) record_count += run_exchange();
  EXPECT_EQ(allocations.count, 0);
  EXPECT_EQ(router.forwarded_count, 4000);
  EXPECT_EQ(record_count, 1000);
}

}  // namespace
}  // namespace madtun
