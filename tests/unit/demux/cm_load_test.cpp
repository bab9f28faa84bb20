// Many concurrent connections between simulated CMs, with packet loss and reordering.
#include <gtest/gtest.h>
#include <rapidcheck.h>

#include "tests/unit/demux/cm_test_support.hpp"

namespace madtun {
namespace {

// Hosts with an index below `vf_count` are guests, and the others are remote ports. Each allocates
// IDs from 1, so IDs collide. Each message has its intended recipient in bytes that the router
// ignores.
class Network {
 public:
  enum class State { requested, replied, established, closing, closed };

  struct ModelConnection {
    size_t peer;
    uint32_t peer_id = 0;
    uint32_t serial = 0;
    State state = State::requested;
    bool was_established = false;
    Mad last_message;
  };

  Network(size_t vf_count, size_t peer_count)
      : vf_count_(vf_count), models_(vf_count + peer_count), harness_({}) {
    std::vector<VfPolicy> policies;
    for (size_t vf = 0; vf < vf_count; ++vf)
      policies.push_back(make_vf_policy(std::to_string(vf), get_guid(vf), {kBlue}));
    harness_.sa_guids.resize(32);
    harness_.get_router().on_sm_changed(harness_.now);
    harness_.configure(policies);
    for (const VfPolicy& vf : policies) guests_.push_back(attach_cm_listener(harness_, vf.name));
  }

  void connect(size_t from, size_t to) {
    models_[from].push_back({.peer = to, .serial = ++last_serial_});
    const auto id = static_cast<uint32_t>(models_[from].size());
    Mad req = make_cm_req(id, make_alias_gid(get_guid(from)), get_lid(from),
                          make_alias_gid(get_guid(to)));
    req.view<CmReq>().retries_and_flags = 15 << 4;
    send_message(from, models_[from].back(), req);
  }

  void disconnect(size_t host, size_t index) {
    ModelConnection& model = models_[host].at(index);
    if (model.state != State::established) return;
    model.state = State::closing;
    send_message(host, model,
                 make_cm_mad(UMAD_CM_ATTR_DREQ, static_cast<uint32_t>(index + 1), model.peer_id));
  }

  // Simulates the CMs' retransmission timers. Returns false if no message awaits a response.
  bool retransmit_messages() {
    harness_.advance_clock(4s);
    for (size_t host = 0; host < models_.size(); ++host) {
      for (const ModelConnection& model : models_[host]) {
        if (model.state != State::established && model.state != State::closed)
          in_flight.push_back({host, model.peer, model.last_message, false});
      }
    }
    return !in_flight.empty();
  }

  struct Message {
    size_t from;
    size_t to;
    Mad mad;
    bool has_passed_router;
  };

  void deliver_message(const Message& message) {
    if (message.has_passed_router) return receive_message(message.to, message.mad);
    if (message.from < vf_count_) {
      harness_.send(guests_[message.from], make_lid_address(get_lid(message.to)), message.mad);
    } else {
      harness_.inject_from_wire(
          {{.lid = get_lid(message.from), .qp = kGsiQp}, PhysicalPkeyIndex(1)}, message.mad);
    }
    collect_output();
  }

  void kill_guest(size_t vf) {
    harness_.get_router().detach(guests_[vf].vf, guests_[vf].attachment, harness_.now);
    guests_[vf] = attach_cm_listener(harness_, std::to_string(vf));
    for (ModelConnection& model : models_[vf]) model.state = State::closed;
    collect_output();
  }

  RouterTestHarness& get_harness() { return harness_; }
  const std::vector<std::vector<ModelConnection>>& get_models() const { return models_; }

  std::deque<Message> in_flight;
  size_t misrouted_count = 0;

 private:
  struct TaggedMad {
    Octets<kMadSize - 12> message;
    Be32 from;
    Be32 to;
    Be32 serial;  // Zero in messages that the router generates.
  };

  static Guid get_guid(size_t host) { return Guid(0x1000 + host); }
  Lid get_lid(size_t host) const {
    return host < vf_count_ ? kLocalLid : Lid(static_cast<uint16_t>(100 + host));
  }

  void collect_output() {
    for (const RouterTestHarness::SentMad& sent : harness_.pop_sent_mads()) {
      in_flight.push_back({0, sent.address.peer.lid.value() - size_t{100}, sent.mad, true});
    }
    for (size_t vf = 0; vf < vf_count_; ++vf) {
      for (const GuestPacket& packet : harness_.pop_delivered_mads(guests_[vf]))
        in_flight.push_back({0, vf, packet.mad, true});
    }
  }

  void send_message(size_t host, ModelConnection& model, Mad mad) {
    auto& tagged = mad.view<TaggedMad>();
    tagged = {tagged.message, static_cast<uint32_t>(host), static_cast<uint32_t>(model.peer),
              model.serial};
    model.last_message = mad;
    in_flight.push_back({host, model.peer, mad, false});
  }

  void receive_message(size_t host, const Mad& mad) {
    const auto& tag = mad.view<TaggedMad>();
    if (tag.serial != 0 && tag.to != host) ++misrouted_count;
    std::vector<ModelConnection>& models = models_[host];
    if (get_attr_id(mad) == UMAD_CM_ATTR_REQ) {
      if (!accepted_.insert({host, tag.serial}).second) return;
      ModelConnection& model = models.emplace_back(
          ModelConnection{tag.from, get_local_id(mad), tag.serial, State::replied});
      return send_message(
          host, model,
          make_cm_mad(UMAD_CM_ATTR_REP, static_cast<uint32_t>(models.size()), model.peer_id));
    }
    const uint32_t id = get_remote_id(mad);
    if (id == 0) return;
    ModelConnection& model = models.at(id - 1);
    if (tag.serial != 0 && tag.serial != model.serial) ++misrouted_count;
    const bool becomes_established =
        model.state <= State::replied &&
        (get_attr_id(mad) == UMAD_CM_ATTR_REP || get_attr_id(mad) == UMAD_CM_ATTR_RTU);
    if (becomes_established) model.state = State::established;
    model.was_established |= becomes_established;
    if (get_attr_id(mad) == UMAD_CM_ATTR_REP && model.state == State::established) {
      model.peer_id = get_local_id(mad);
      send_message(host, model, make_cm_mad(UMAD_CM_ATTR_RTU, id, model.peer_id));
    } else if (get_attr_id(mad) != UMAD_CM_ATTR_REP && get_attr_id(mad) != UMAD_CM_ATTR_RTU) {
      model.state = State::closed;
      if (get_attr_id(mad) == UMAD_CM_ATTR_DREQ)
        send_message(host, model, make_cm_mad(UMAD_CM_ATTR_DREP, id, get_local_id(mad)));
    }
  }

  size_t vf_count_;
  std::vector<std::vector<ModelConnection>> models_;
  RouterTestHarness harness_;
  std::vector<RouterTestHarness::Guest> guests_;
  std::set<std::pair<size_t, uint32_t>> accepted_;
  uint32_t last_serial_ = 0;
};

TEST(CmLoad, FourteenThousandConnectionsOpenAndCloseUnderPacketLoss) {
  constexpr size_t kVfCount = 18, kPeerCount = 4, kConnectionsPerVf = 800;
  Network network(kVfCount, kPeerCount);
  std::mt19937 random(1);
  size_t lost_count = 0;
  const auto run_until_idle = [&] {
    do {
      for (; !network.in_flight.empty(); network.in_flight.pop_front()) {
        random() % 100 == 0 ? void(++lost_count)
                            : network.deliver_message(network.in_flight.front());
      }
    } while (network.retransmit_messages());
  };

  for (size_t count = 0; count < kVfCount * kConnectionsPerVf; ++count) {
    const size_t vf = count % kVfCount, peer = kVfCount + random() % kPeerCount;
    random() % 2 == 0 ? network.connect(vf, peer) : network.connect(peer, vf);
  }
  run_until_idle();
  size_t established_count = 0;
  network.get_harness().get_router().get_connections().for_each([&](const Connection& connection) {
    established_count += connection.state == CmState::established;
  });
  EXPECT_EQ(established_count, 14'400);

  for (size_t host = 0; host < kVfCount + kPeerCount; ++host) {
    for (size_t index = 0; index < network.get_models()[host].size(); ++index) {
      const Network::ModelConnection& model = network.get_models()[host][index];
      ASSERT_TRUE(model.was_established);
      if (model.serial % 3 != (host < kVfCount ? 0 : 1))
        network.disconnect(host, index);  // For one third, both sides send a DREQ.
    }
  }
  run_until_idle();
  network.get_harness().advance_clock(2min);
  EXPECT_GT(lost_count, 1000);
  EXPECT_EQ(network.misrouted_count, 0);
  EXPECT_EQ(network.get_harness().get_router().get_connections().size(), 0);
}

TEST(CmLoad, RandomInterleavingsMisrouteNoMessage) {
  EXPECT_TRUE(rc::check([](uint32_t seed) {
    constexpr size_t kVfCount = 3, kHostCount = 5;
    Network network(kVfCount, kHostCount - kVfCount);
    std::mt19937 random(seed);
    for (int step = 0; step < 400; ++step) {
      const size_t choice = random() % 100, vf = random() % kVfCount, host = random() % kHostCount;
      auto& in_flight = network.in_flight;
      if (choice < 10 && host != vf)
        choice % 2 == 0 ? network.connect(vf, host) : network.connect(host, vf);
      if (choice >= 10 && choice < 18 && !network.get_models()[host].empty()) {
        network.disconnect(host, random() % network.get_models()[host].size());
      }
      if (choice == 18) network.retransmit_messages();
      if (choice == 19) network.kill_guest(vf);
      if (choice < 20 || in_flight.empty()) continue;
      const auto selected = in_flight.begin() + static_cast<ptrdiff_t>(random() % in_flight.size());
      // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): erase() invalidates it.
      const Network::Message message = *selected;
      if (choice >= 25) in_flight.erase(selected);        // Otherwise it is duplicated.
      if (choice < 95) network.deliver_message(message);  // Otherwise it is lost.
    }
    RC_ASSERT(network.misrouted_count == 0U);
    for (size_t vf = 0; vf < kVfCount; ++vf) network.kill_guest(vf);
    RC_ASSERT(network.get_harness().get_router().get_connections().size() == 0U);
  }));
}

}  // namespace
}  // namespace madtun
