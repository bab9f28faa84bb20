#include "demux/flow/delivery.hpp"

namespace madtun {

void MadDelivery::send_internal(const Route& route, const Mad& mad, VfId on_behalf_of,
                                CommId wire_id) {
  record_internal_send(route, mad, transmit(route, mad, 0ms, on_behalf_of), wire_id);
}

void MadDelivery::record_internal_send(const Route& route, const Mad& mad, Reason failure,
                                       CommId wire_id) {
  context_.record_event({.direction = Direction::out,
                         .mad = &mad,
                         .peer = route.peer,
                         .local = route.local,
                         .wire = {{mad.header().tid, route.pkey}},
                         .is_internal = true,
                         .verdict = drop_if(failure),
                         .wire_id = wire_id});
}

Verdict MadDelivery::deliver(Vf& vf, AttachmentId attachment, Inbound& in) {
  in.event.recipient = attachment;
  const auto pkey_index = vf.pkeys.find_index(in.route.pkey.partition());
  if (!pkey_index) return drop(Reason::foreign_partition);
  GuestAddress address{.peer = in.route.peer, .pkey_index = *pkey_index};
  if (in.route.peer.has_grh != 0) {
    const auto gid_index = vf.gids.find_index(in.route.local.gid, in.route.local.vlan);
    if (!gid_index) return drop(Reason::no_such_gid);
    address.gid_index = *gid_index;
  }
  in.event.guest = {in.mad.header().tid, vf.pkeys.at(*pkey_index)};
  return drop_if(context_.delegate.send_to_guest(attachment, address, in.mad));
}

Verdict MadDelivery::deliver_response(const Requester& requester, Mad& response, Event* event,
                                      Action action) {
  const Vf* const vf = context_.vfs.find(requester.vf);
  if (vf == nullptr) return drop(Reason::guest_gone);
  response.header().tid = requester.tid;
  if (event != nullptr) event->guest = {requester.tid, vf->pkeys.at(requester.address.pkey_index)};
  return drop_if(context_.delegate.send_to_guest(requester.attachment, requester.address, response),
                 action);
}

Reason MadDelivery::transmit(const Route& route, const Mad& mad, Milliseconds timeout,
                             VfId sender) {
  if (route.is_loopback) {
    enqueue_loopback(route, mad, sender);
    return Reason::none;
  }
  WireAddress address{.peer = route.peer};
  if (!is_smp_class(mad.header().mgmt_class)) {
    const auto pkey_index = context_.tables.find_index(route.pkey);
    if (!pkey_index) return Reason::pkey_missing;
    address.pkey_index = *pkey_index;
  }
  if (route.peer.has_grh != 0) {
    const auto gid_index = context_.tables.find_index(route.local.gid, route.local.vlan);
    if (!gid_index) return Reason::bad_gid_index;
    address.gid_index = *gid_index;
  }
  return context_.delegate.send_to_wire(address, mad, timeout, sender) ? Reason::none
                                                                       : Reason::send_failed;
}

// Reverses the addresses as the adapter would, but keeps the sender's P_Key, so that traffic
// between two limited members can be detected.
void MadDelivery::enqueue_loopback(const Route& route, const Mad& mad, VfId sender) {
  const Port& port = context_.port;
  Route return_route = route;
  return_route.peer.lid = Lid(port.lid.value() | route.peer.path_bits);
  return_route.peer.path_bits =
      static_cast<uint8_t>(route.peer.lid.value() & ((1 << port.lmc) - 1));
  std::swap(return_route.peer.gid, return_route.local.gid);
  loopback_queue_.push_back({return_route, mad, sender});
}

}  // namespace madtun
