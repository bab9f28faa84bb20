#include "tests/unit/demux/ipoib_host.hpp"

#include "mad/text.hpp"

namespace madtun {

Gid parse_address(const std::string& text) { return parse_gid(text).value(); }

VfPolicy make_address_policy(const std::string& name, Guid guid, Pkey pkey,
                             const std::vector<std::string>& addresses) {
  VfPolicy policy = make_vf_policy(name, guid, {pkey});
  if (!guid) policy.guid_mode = GuidMode::shared;
  policy.rdma_cm = true;
  for (const std::string& address : addresses) policy.addresses.push_back(parse_address(address));
  return policy;
}

IpoibHost::IpoibHost() {
  harness.ipoib_delegate = this;
  harness.sa_request_handler = [this](Mad& mad) { return handle_member_request(mad); };
  harness.restart({});
}

bool IpoibHost::handle_member_request(Mad& mad) {
  if (mad.header().attr_id != McMemberRecord::kAttribute || !is_sa_write(mad.header()))
    return false;
  auto& request = mad.view<SaMad<McMemberRecord>>();
  McMemberRecord& record = request.record;
  const Partition partition = get_mgid_partition(record.mgid);
  const bool is_broadcast = record.mgid == make_broadcast_mgid(partition);
  const uint8_t bits = record.get_join_state();
  uint8_t& join_state = join_states[record.mgid];
  bool is_valid = record.portgid == make_alias_gid(kPortGuid);
  if (mad.header().method == UMAD_SA_METHOD_DELETE) {
    is_valid &= (join_state & bits) == bits;
    if (is_valid) join_state &= static_cast<uint8_t>(~bits);
  } else {
    ++join_count;
    is_valid &= is_broadcast ? ipoib_partitions.contains(partition)
                             : request.has_components(McMemberRecord::kToCreate) &&
                                   record.qkey == kBroadcastQkey;
    if (is_valid) join_state |= bits;
    record.qkey = kBroadcastQkey;
    record.sl_flow_hop = uint32_t{kBroadcastSl} << 28;
    record.mlid = Lid(static_cast<uint16_t>(first_mlid + (record.mgid.guid.value() & 0xff)));
  }
  if (join_state == 0) join_states.erase(record.mgid);
  mad.convert_to_response(is_valid ? Status::ok : Status::sa_denied);
  return true;
}

void IpoibHost::configure_qp(Partition partition, const IpoibQpConfig& config) {
  Qp& qp = qps[partition];
  const bool is_new = qp.number == 0 || qp.config.identity != config.identity;
  qp = {config, is_new ? ++last_qpn_ : qp.number};
}

void IpoibHost::send_packet(const NeighborPacket& packet) {
  sent_packets.push_back(packet);
  unhandled_packets_.push_back(packet);
}

void IpoibHost::advance_clock(Duration duration) {
  Router& router = harness.get_router();
  for (const Time end = harness.now + duration; harness.now < end;) {
    for (auto& [partition, qp] : qps) {
      if (qp.is_reported) continue;
      qp.is_reported = qp_error.empty();
      router.on_ipoib_qp_changed(
          partition, qp.is_reported ? IpoibQpResult(qp.number) : std::unexpected(qp_error),
          harness.now);
    }
    for (const NeighborPacket& packet : std::exchange(unhandled_packets_, {})) {
      const auto qp = qps.find(packet.partition);
      // The adapter returns a multicast packet to its sender.
      if (qp != qps.end() && packet.peer.gid.is_multicast()) {
        const Peer source{.lid = kLocalLid, .qp = qp->second.number};
        router.on_neighbor_packet({packet.partition, source, packet.message}, harness.now);
      }
      if (on_packet) on_packet(packet);
    }
    harness.advance_clock(std::min<Duration>(10ms, end - harness.now));
  }
}

void IpoibHost::start_vfs(const std::vector<VfPolicy>& vfs) {
  harness.configure(vfs);
  advance_clock(5s);
}

void IpoibHost::receive(Pkey pkey, const NeighborMessage& message, Lid source_lid) {
  harness.get_router().on_neighbor_packet(
      {pkey.partition(), {.lid = source_lid, .qp = kPeerQpn}, message}, harness.now);
}

std::optional<AddressResolution> IpoibHost::resolve(RouterTestHarness::Guest guest,
                                                    const Gid& address) {
  return harness.get_router().resolve_address(guest.vf, guest.attachment, address, harness.now);
}

}  // namespace madtun
