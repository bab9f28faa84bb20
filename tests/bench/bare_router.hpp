// A router whose delegate only stores the last MAD of each direction, and so has negligible cost.
#pragma once

#include <deque>
#include <random>

#include "demux/router.hpp"
#include "mad/cm.hpp"
#include "tests/bench/echo_fabric.hpp"

namespace madtun {

class BareRouter : RouterDelegate {
 public:
  static constexpr AttachmentId kGuest{1};
  static constexpr Guid kGuid{0xb1};
  static constexpr Pkey kPkey{0x8001};

  // One tenant VF on a fabric of `nodes`, every other one of which is in its partition.
  explicit BareRouter(size_t node_count = 2) : node_count_(node_count) {
    router_.configure({.own_cm = true},
                      {{.name = "vf",
                        .guid_mode = GuidMode::configured,
                        .guid = kGuid,
                        .pkeys = {kPkey},
                        .rate = VfPolicy::kUnlimited,
                        .max_connections = 1'000'000}},
                      now_);
    respond_to_internal_requests();
    while (router_.get_next_deadline() <= now_) {
      router_.advance(now_);
      respond_to_internal_requests();
    }
    vf_ = router_.get_vfs().find("vf")->id;
    router_.add_listener(
        vf_,
        {kGuest,
         {AgentKey::from_mad(make_cm_message(0, {}, {})), Methods::from_method(UMAD_METHOD_SEND)}},
        now_);
  }

  void route_from_guest(Lid to, const Mad& mad) {
    outbound_.address.peer.lid = to;
    outbound_.mad.assign(mad.bytes());
    router_.route_from_guest(vf_, kGuest, outbound_, now_);
  }
  void route_from_wire(Lid from, const Mad& mad) {
    inbound_.address.peer.lid = from;
    inbound_.address.pkey_index = PhysicalPkeyIndex(is_sa(mad.header()) ? 0 : 1);
    inbound_.mad.assign(mad.bytes());
    route_from_wire(inbound_);
  }
  void route_from_wire(WirePacket& packet) {
    router_.route_from_wire(packet, now_);
    respond_to_internal_requests();
  }

  // These two route a batch as the service does: prefetch all, then route each.
  void route_guest_batch(Lid to, std::span<const Mad> batch) {
    for (const Mad& mad : batch) router_.prefetch_from_guest(vf_, kGuest, mad.bytes());
    for (const Mad& mad : batch) route_from_guest(to, mad);
  }
  void route_wire_batch(Lid from, std::span<const Mad> batch) {
    for (const Mad& mad : batch) router_.prefetch_from_wire(mad.bytes());
    for (const Mad& mad : batch) route_from_wire(from, mad);
  }

  // The router filters one table in each iteration of its event loop.
  void advance_clock() { router_.advance(now_ += 1ms); }

  // Returns the wire id of an established connection.
  CommId connect(CommId id) {
    Mad req = make_cm_message(UMAD_CM_ATTR_REQ, id, {});
    req.view<CmReq>().pkey = kPkey;
    req.view<CmReq>().primary = {EchoFabric::kOwnLid, EchoFabric::kPeerLid,
                                 fabric_.get_port().make_gid(kGuid)};
    route_from_guest(EchoFabric::kPeerLid, req);
    const CommId wire_id = on_wire.view<CmIds>().local_comm_id;
    route_from_wire(EchoFabric::kPeerLid, make_cm_message(UMAD_CM_ATTR_REP, id, wire_id));
    route_from_guest(EchoFabric::kPeerLid, make_cm_message(UMAD_CM_ATTR_RTU, id, id));
    return wire_id;
  }

  // Returns the SA's response to the NodeRecord query in `on_wire`.
  Mad make_node_table(size_t count) const {
    Mad table = on_wire;
    table.convert_to_response(Status::ok);
    for (size_t node = 0; node < count; ++node) {
      table.append(to_bytes(NodeRecord{.lid = get_node_lid(node)}));
      table.append(Octets<4>());
    }
    return table;
  }

  Mad on_wire;
  Mad delivered;
  uint64_t forwarded_count = 0;  // MADs forwarded in either direction.

 private:
  static Lid get_node_lid(size_t node) {
    return Lid(static_cast<uint16_t>(node + EchoFabric::kPeerLid.value()));
  }

  bool send_to_wire(const WireAddress& address, const Mad& mad, Milliseconds /*timeout*/,
                    VfId sender) override {
    if (sender == VfId::none)
      return internal_requests_.push_back({.address = address, .mad = mad}), true;
    on_wire.assign(mad.bytes());
    return ++forwarded_count, true;
  }
  Reason send_to_guest(AttachmentId /*to*/, const GuestAddress& /*address*/,
                       const Mad& mad) override {
    delivered.assign(mad.bytes());
    return ++forwarded_count, Reason::none;
  }
  bool register_methods(const Registration& /*registration*/) override { return true; }
  uint32_t generate_random() override { return static_cast<uint32_t>(random_()); }
  void record_event(const Event& /*event*/) override {}
  void on_vf_changed(const Vf& /*vf*/) override {}
  uint64_t store_record(const StoredRecord& /*record*/) override { return 0; }
  void erase_record(const StoredRecord& /*record*/) override {}

  void respond_to_internal_requests() {
    for (; !internal_requests_.empty(); internal_requests_.pop_front()) {
      WirePacket& packet = internal_requests_.front();
      fabric_.respond(packet.address, packet.mad);
      const MadHeader header = packet.mad.header();
      for (size_t node = 0;
           header.attr_id == PathRecord::kAttribute && is_sa_table(header) && node < node_count_;
           node += 2) {
        packet.mad.append(to_bytes(PathRecord{.dlid = get_node_lid(node)}));
      }
      router_.route_from_wire(packet, now_);
    }
  }

  size_t node_count_;
  Time now_{1h};
  EchoFabric fabric_;
  std::mt19937 random_;
  std::deque<WirePacket> internal_requests_;
  Router router_{*this, fabric_.get_port(), {}, now_};
  VfId vf_{};
  GuestPacket outbound_{{{.qp = kGsiQp}}, 1s};
  WirePacket inbound_{{{.qp = kGsiQp}}};
};

}  // namespace madtun
