// A guest CM at each end and the router between them. Each tunnel drops, duplicates and delays
// MADs.
#include <gtest/gtest.h>

#include <map>
#include <unordered_map>

#include "tests/unit/demux/cm_test_support.hpp"
#include "tests/unit/rdmacm/fake_process.hpp"

namespace madtun::rdmacm {
namespace {

constexpr uint32_t kConnectionCount = 100'000, kConnectionsPerTick = 20;
constexpr Duration kTick = 10ms;
constexpr uint32_t kMaxDelayTicks = 50;

// How a connection is closed, once it is established at the closing end.
enum class CloseMode : uint8_t {
  client_disconnects,
  server_disconnects,
  both_disconnect,
  client_destroys,
  server_destroys,
};

CloseMode get_close_mode(uint32_t connection_index) {
  return static_cast<CloseMode>(connection_index % 5);
}

class LossySimulation {
 public:
  struct Endpoint {
    Endpoint(RouterTestHarness& harness, const std::string& vf, unsigned seed)
        : guest(harness.attach(vf)), process(harness.get_vf(vf).view, harness.now, seed) {
      harness.get_router().attach_cm(guest.vf, guest.attachment, CmProcessId(seed));
      process.on_claim = [this, &harness](const ServiceClaim& claim) {
        return harness.get_router().claim_service(guest.vf, guest.attachment, claim, harness.now);
      };
    }

    RouterTestHarness::Guest guest;
    FakeProcess process;
    // Of the open connections, by id handle.
    std::unordered_map<uint32_t, uint32_t> connection_indexes;
    std::vector<uint8_t> established_counts = std::vector<uint8_t>(kConnectionCount);
  };

  LossySimulation() {
    const uint32_t listener = server.process.create_id();
    EXPECT_EQ(server.process.bind(listener, make_sockaddr("0.0.0.0", 80)), 0);
    EXPECT_EQ(server.process.listen(listener), 0);
  }

  void start_connection(uint32_t connection_index) {
    const uint32_t id = client.process.create_id();
    client.connection_indexes[id] = connection_index;
    count_if_error(client.process.resolve(id, destination_));
  }

  void run_tick() {
    harness.advance_clock(kTick);
    harness.outcomes.clear();
    client.process.device.run_expired_timers();
    server.process.device.run_expired_timers();
    do {
      while (!in_flight_.empty() && in_flight_.begin()->first <= harness.now) {
        deliver_packet(in_flight_.extract(in_flight_.begin()).mapped());
      }
      for (Endpoint* endpoint : {&client, &server}) {
        while (const auto event = endpoint->process.pop_event()) on_event(*endpoint, *event);
        for (const GuestPacket& packet : endpoint->process.sent_packets)
          transmit_packet({endpoint, true, packet});
        endpoint->process.sent_packets.clear();
        for (const GuestPacket& packet : harness.pop_delivered_mads(endpoint->guest))
          transmit_packet({endpoint, false, packet});
      }
    } while (!in_flight_.empty() && in_flight_.begin()->first <= harness.now);
  }

  RouterTestHarness harness{make_policies(), make_roce_port({{parse_address("192.0.2.10")},
                                                             {parse_address("192.0.2.11")}})};
  Endpoint client{harness, "client", 1}, server{harness, "server", 2};
  size_t failure_count = 0, mad_count = 0, lost_count = 0, duplicated_count = 0, delayed_count = 0;

 private:
  struct InFlightPacket {
    Endpoint* endpoint;
    bool is_to_router;
    GuestPacket packet;
  };

  static std::vector<VfPolicy> make_policies() {
    std::vector policies{make_roce_policy("client", "192.0.2.10"),
                         make_roce_policy("server", "192.0.2.11")};
    for (VfPolicy& policy : policies) policy.rdma_cm = true;
    return policies;
  }

  void count_if_error(int error) { failure_count += error != 0 ? 1 : 0; }

  // Each MAD crosses two tunnels. In each, the probability of a fault is 1/20.
  void transmit_packet(const InFlightPacket& in_flight) {
    ++mad_count;
    const uint64_t random_value = random_() % 60;
    if (random_value > 2) {
      in_flight_.emplace(harness.now, in_flight);
    } else if (random_value == 0) {
      ++lost_count;
    } else {
      in_flight_.emplace(harness.now + kTick * (1 + random_() % kMaxDelayTicks), in_flight);
      if (random_value == 1) in_flight_.emplace(harness.now, in_flight);
      ++(random_value == 1 ? duplicated_count : delayed_count);
    }
  }

  void deliver_packet(const InFlightPacket& in_flight) {
    if (!in_flight.is_to_router)
      return in_flight.endpoint->process.device.receive(in_flight.packet);
    harness.send(in_flight.endpoint->guest, in_flight.packet.address, in_flight.packet.mad, 0ms);
  }

  void on_established(Endpoint& endpoint, uint32_t id) {
    const uint32_t connection_index = endpoint.connection_indexes.at(id);
    ++endpoint.established_counts.at(connection_index);
    const bool is_client = &endpoint == &client;
    const CloseMode close_mode = get_close_mode(connection_index);
    if (close_mode == (is_client ? CloseMode::client_destroys : CloseMode::server_destroys)) {
      endpoint.process.destroy_id(id);
      endpoint.connection_indexes.erase(id);
    } else if (close_mode == CloseMode::both_disconnect ||
               close_mode ==
                   (is_client ? CloseMode::client_disconnects : CloseMode::server_disconnects)) {
      count_if_error(endpoint.process.disconnect(id));
    }
  }

  // Each end's QP number is the connection's index, so each end can verify its peer.
  void on_event(Endpoint& endpoint, const rdma_ucm_event_resp& event) {
    FakeProcess& process = endpoint.process;
    const uint32_t id = event.id, peer_index = event.param.conn.qp_num;
    count_if_error(static_cast<int>(event.status));
    switch (static_cast<EventType>(event.event)) {
      case EventType::addr_resolved:
        return count_if_error(process.resolve_route(id));
      case EventType::route_resolved:
        return count_if_error(
            process.connect(id, make_conn_param(endpoint.connection_indexes.at(id))));
      case EventType::connect_request:
        endpoint.connection_indexes[id] = peer_index;
        return count_if_error(process.accept(id, make_conn_param(peer_index)));
      case EventType::connect_response:
        count_if_error(peer_index == endpoint.connection_indexes.at(id) ? process.confirm(id)
                                                                        : EPROTO);
        return on_established(endpoint, id);
      case EventType::established:
        return on_established(endpoint, id);
      case EventType::disconnected:
        count_if_error(process.disconnect(id));
        process.destroy_id(id);
        endpoint.connection_indexes.erase(id);
        return;
      default:
        ++failure_count;
    }
  }

  const sockaddr_in6 destination_ = make_sockaddr("192.0.2.11", 80);
  std::mt19937 random_{1};
  std::multimap<Time, InFlightPacket> in_flight_;
};

TEST(LossyTunnels, HundredThousandConnectionsCompleteWithoutFailureOrLeak) {
  LossySimulation simulation;
  for (uint32_t connection_index = 0; connection_index < kConnectionCount; ++connection_index) {
    simulation.start_connection(connection_index);
    if (connection_index % kConnectionsPerTick == 0) simulation.run_tick();
  }
  // Five minutes cover every retry, and the expiry of an incomplete handshake in the router.
  for (const Time end = simulation.harness.now + 5min; simulation.harness.now < end;)
    simulation.run_tick();

  EXPECT_EQ(simulation.failure_count, 0);
  for (const size_t fault_count :
       {simulation.lost_count, simulation.duplicated_count, simulation.delayed_count}) {
    EXPECT_NEAR(static_cast<double>(fault_count) / static_cast<double>(simulation.mad_count),
                0.05 / 3, 0.001);
  }
  EXPECT_EQ(simulation.harness.get_router().get_connections().size(), 0);
  EXPECT_TRUE(simulation.harness.get_router().save().connections.empty());
  EXPECT_TRUE(simulation.harness.is_stored_state_current());
  for (LossySimulation::Endpoint* endpoint : {&simulation.client, &simulation.server}) {
    EXPECT_EQ(std::ranges::count(endpoint->established_counts, 1), kConnectionCount);
    EXPECT_EQ(endpoint->connection_indexes.size(), 0);
  }
  // Only the channels, the listener and its port remain.
  EXPECT_EQ(simulation.client.process.ucma.count_entries(), 1);
  EXPECT_EQ(simulation.server.process.ucma.count_entries(), 3);
}

}  // namespace
}  // namespace madtun::rdmacm
