#include "demux/ipoib/ipoib_link.hpp"

namespace madtun {

constexpr uint32_t kMulticastQpn = 0xff'ffff;

IpoibLink::IpoibLink(const Context& context, IpoibDelegate& delegate, Partition partition)
    : context_(context),
      delegate_(delegate),
      partition_(partition),
      link_local_address_(
          Gid::make(kDefaultSubnetPrefix, make_random_guid(context.generate_secret()))) {}

void IpoibLink::configure(const McMemberRecord* broadcast, std::map<Gid, Lid> groups) {
  const auto pkey_index = context_.tables.find_index(context_.tables.get_pkey(partition_));
  if (broadcast == nullptr || !pkey_index) {
    if (std::exchange(qp_config_, std::nullopt)) delegate_.close_qp(partition_);
    qp_result_ = 0;
    broadcast_group_ = {};
    return;
  }
  broadcast_group_ = {broadcast->mgid, broadcast->qkey,   broadcast->sl_flow_hop, broadcast->mtu,
                      broadcast->rate, broadcast->tclass, broadcast->pkt_life};
  broadcast_peer_ = {.lid = broadcast->mlid,
                     .qp = kMulticastQpn,
                     .sl = static_cast<uint8_t>(broadcast->sl_flow_hop >> 28),
                     .has_grh = 1,
                     .hop_limit = static_cast<uint8_t>(broadcast->sl_flow_hop),
                     .traffic_class = broadcast->tclass,
                     .flow_label = broadcast->sl_flow_hop >> 8 & 0xf'ffff,
                     .gid = broadcast->mgid};
  const Port& port = context_.port;
  IpoibQpConfig config{
      {port.node_guid, port.device_index, context_.policy.number, *pkey_index, broadcast->qkey},
      std::move(groups)};
  if (config == qp_config_) return;
  qp_config_ = std::move(config);
  delegate_.configure_qp(partition_, *qp_config_);
}

bool IpoibLink::set_qp_result(const IpoibQpResult& result) {
  return qp_config_ && std::exchange(qp_result_, result) != result;
}

bool IpoibLink::is_own_packet(const NeighborPacket& packet) const {
  return packet.peer.qp == get_qpn() && context_.port.has_lid(packet.peer.lid);
}

void IpoibLink::send_message(const Peer& destination, const NeighborMessage& message) {
  if (is_ready()) delegate_.send_packet({partition_, destination, message});
}

// The link address has the port's GID. A peer's IPoIB keeps its path to a GID until an SM event, so
// after a VF's move it would send a response for the alias to the old LID. The IP address is then
// not a VF's, or the peer would associate that address with the port's GID.
void IpoibLink::send_solicitation(const Gid& target) {
  send_message(broadcast_peer_, {NeighborMessage::Type::solicitation,
                                 is_ipv4(target) ? kAnyIpv4 : link_local_address_,
                                 {get_qpn(), context_.port.make_gid(context_.port.guid)},
                                 target});
}

void IpoibLink::send_announcement(const Gid& address, const LinkAddress& link_address) {
  send_message(broadcast_peer_, {NeighborMessage::Type::announcement, address, link_address});
}

void IpoibLink::send_response(const NeighborPacket& solicitation, const Gid& gid) {
  const auto& [partition, peer, message] = solicitation;
  RateLimiter& limiter = response_limiters_[peer.lid.value() % response_limiters_.size()];
  if (!is_unicast(peer.lid) || !limiter.is_allowed(context_.now)) return;
  limiter.charge(Duration(1s) / kResponseRate, context_.now);
  // IPv6 duplicate address detection has no source address to respond to.
  if (!message.address) return send_announcement(message.target, {get_qpn(), gid});
  send_message(peer, {NeighborMessage::Type::response,
                      message.target,
                      {get_qpn(), gid},
                      message.address,
                      message.link_address});
}

}  // namespace madtun
