// Microbenchmarks of the router. A run in which a MAD was not forwarded is an error.
#include <benchmark/benchmark.h>

#include "tests/bench/allocations.hpp"
#include "tests/bench/bare_router.hpp"

namespace madtun {
namespace {

constexpr size_t kBatch = 64;
constexpr Lid kSm = EchoFabric::kSmLid;

Mad make_node_query(uint8_t method, uint64_t comp_mask) {
  return make_sa_request(method, comp_mask, NodeRecord{.lid = EchoFabric::kPeerLid});
}

void expect_forwarded(benchmark::State& state, uint64_t forwarded_count, uint64_t expected) {
  if (forwarded_count != expected) state.SkipWithError("a MAD was not forwarded");
}

// A tenant's query for one node, and the response, which is filtered.
void route_sa_exchange(benchmark::State& state) {
  BareRouter router;
  Mad query = make_node_query(UMAD_METHOD_GET, NodeRecord::kLid);
  router.route_from_guest(kSm, query);
  Mad response = router.make_node_table(1);
  router.route_from_wire(kSm, response);
  router.forwarded_count = 0;
  Duration request_time{}, response_time{};
  for (std::array<Tid, kBatch> tids; state.KeepRunningBatch(kBatch);) {
    const Time start = Clock::now();
    for (size_t index = 0; index < kBatch; ++index) {
      query.header().tid = Tid(index);
      router.route_from_guest(kSm, query);
      tids[index] = router.on_wire.header().tid;
    }
    const Time middle = Clock::now();
    for (const Tid tid : tids) {
      response.header().tid = tid;
      router.route_from_wire(kSm, response);
    }
    request_time += middle - start;
    response_time += Clock::now() - middle;
  }
  expect_forwarded(
      state, router.delivered.header().get_status_code() == Status::ok ? router.forwarded_count : 0,
      2 * state.iterations());
  state.counters["request_ns"] = {static_cast<double>(request_time / 1ns),
                                  benchmark::Counter::kAvgIterations};
  state.counters["response_ns"] = {static_cast<double>(response_time / 1ns),
                                   benchmark::Counter::kAvgIterations};
}
BENCHMARK(route_sa_exchange);

// Messages of random connections, in batches of the second argument, alternating in direction.
void route_cm_message(benchmark::State& state) {
  BareRouter router;
  std::vector<std::pair<CommId, CommId>> ids;
  for (uint32_t id = 1; id <= state.range(0); ++id)
    ids.emplace_back(id, router.connect(CommId(id)));
  std::shuffle(ids.begin(), ids.end(), std::mt19937());
  router.forwarded_count = 0;
  std::vector<Mad> batch(state.range(1), make_cm_message(UMAD_CM_ATTR_APR, {}, {}));
  for (size_t batch_index = 0, next = 0; state.KeepRunningBatch(state.range(1)); ++batch_index) {
    const bool is_outbound = batch_index % 2 == 0;
    for (Mad& mad : batch) {
      const auto [id, wire_id] = ids[next];
      if (++next == ids.size()) next = 0;
      mad.view<CmIds>().local_comm_id = id;
      mad.view<CmIds>().remote_comm_id = is_outbound ? id : wire_id;
    }
    if (is_outbound) {
      router.route_guest_batch(EchoFabric::kPeerLid, batch);
    } else {
      router.route_wire_batch(EchoFabric::kPeerLid, batch);
    }
  }
  expect_forwarded(state, router.forwarded_count, state.iterations());
}
BENCHMARK(route_cm_message)->ArgsProduct({{1'000, 100'000}, {1, 32}});

void filter_node_table(benchmark::State& state) {
  const auto records = static_cast<size_t>(state.range(0));
  BareRouter router(records);
  const Mad query = make_node_query(UMAD_SA_METHOD_GET_TABLE, 0);
  router.route_from_guest(kSm, query);
  WirePacket table{{{.lid = kSm, .qp = kGsiQp}}, false, {}, router.make_node_table(records)};
  router.route_from_wire(table);
  router.advance_clock();
  allocations = {};
  while (state.KeepRunning()) {
    router.route_from_guest(kSm, query);
    table.mad.header().tid = router.on_wire.header().tid;
    router.route_from_wire(table);
  }
  expect_forwarded(state, SaRecords(router.delivered).size(), records / 2);
  state.counters["peak_bytes"] = static_cast<double>(allocations.peak_bytes);
}
BENCHMARK(filter_node_table)->Arg(5'000)->Arg(50'000);

}  // namespace
}  // namespace madtun
