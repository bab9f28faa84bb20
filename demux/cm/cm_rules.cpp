#include "demux/cm/cm_rules.hpp"

#include <algorithm>

#include "demux/cm/connection_codec.hpp"
#include "demux/cm/request_addresses.hpp"

namespace madtun {
namespace {

Verdict refuse_cm(Reason reason) { return refuse(reason, Status::unsupported); }

void set_connection_ids(Event& event, const Connection& connection) {
  event.guest_id = connection.guest_id;
  event.wire_id = connection.wire_id;
}

bool is_cm_message(const MadHeader& header) {
  return header.method == UMAD_METHOD_SEND && header.class_version == kCmVersion &&
         header.attr_id >= UMAD_CM_ATTR_REQ && header.attr_id <= UMAD_CM_ATTR_APR;
}

// Whether `request` repeats the REQ or SIDR_REQ that opened `connection`.
bool is_repeated_request(const Connection& connection, const Mad& request) {
  return connection.is_sidr == is_sidr(request.header()) &&
         connection.request_digest == compute_request_digest(request);
}

// Whether the local LID and GID of `path` belong to the sending VF.
bool is_local_path(const Port& port, const Outbound& out, const CmPath& path) {
  return (port.is_roce() || path.local_lid == kPermissiveLid || port.has_lid(path.local_lid)) &&
         out.vf.gids.find_index(path.local_gid, out.route.local.vlan);
}

void overwrite_ca_guid(Mad& mad, const Vf& vf) {
  const uint16_t attr_id = mad.header().attr_id;
  if (attr_id == UMAD_CM_ATTR_REQ) mad.view<CmReq>().ca_guid = get_ca_guid(vf);
  if (attr_id == UMAD_CM_ATTR_REP) mad.view<CmRep>().ca_guid = get_ca_guid(vf);
  if (attr_id == UMAD_CM_ATTR_REJ) mad.view<CmRej>().set_ca_guid_if_timeout(get_ca_guid(vf));
}

uint16_t to_reject_code(Reason reason) {
  // These share one code, so that a REJ reveals nothing about a VF that the sender cannot reach.
  using enum Reason;
  constexpr Reason kUnreachableReasons[] = {no_listener,       no_such_gid,        wrong_vlan,
                                            foreign_partition, limited_membership, vf_not_active,
                                            ambiguous,         no_such_address};
  if (std::ranges::contains(kUnreachableReasons, reason)) return CmRej::kNoSuchService;
  if (reason == too_many_connections || reason == over_memory_budget) return CmRej::kNoResources;
  return reason == send_failed ? CmRej::kRemoteGidRejected : CmRej::kUnsupported;
}

// Whether the VF accepts the request. It needs no raw listener, as a process may claim the service.
bool is_accepted_by_vf(const Recipient& recipient) {
  const Verdict verdict = recipient.verdict;
  return recipient.vf != nullptr &&
         (!verdict.is_failure() || verdict.reason == Reason::no_listener);
}

// Like a fabric, the router silently drops a request in the wrong partition. The drop becomes a
// refusal if the sender is a VF of this port, or if the reason is wrong_vlan.
Verdict reject_request(const Inbound& in, Verdict verdict) {
  const bool needs_reject = in.route.is_loopback || verdict.reason == Reason::wrong_vlan;
  return needs_reject ? refuse_cm(verdict.reason) : verdict;
}

// Whether `mad` is the response to a REQ from a port that may no longer have the REQ's GID. Linux
// looks up the service before the GID, so it sends either code.
bool is_unreachable_rej(const Mad& mad) {
  const auto& rej = mad.view<CmRej>();
  return rej.ids.header.attr_id == UMAD_CM_ATTR_REJ &&
         (rej.reason == CmRej::kNoSuchService || rej.reason == CmRej::kRemoteGidRejected);
}

bool is_permitted(const VfPolicy& policy, const Port& port, const Connection& connection) {
  if (connection.process && !policy.rdma_cm) return false;
  if (port.is_roce() || !connection.local_address)
    return std::ranges::contains(policy.pkeys, connection.partition, &Pkey::partition);
  return connection.partition == policy.get_address_partition() &&
         std::ranges::contains(policy.addresses, connection.local_address);
}

}  // namespace

Reason CmRules::check_listener(const Vf& vf, const Registration& /*registration*/) const {
  if (!vf.policy.classes[UMAD_CLASS_CM]) return Reason::class_not_allowed;
  return vf.shares_guid() && vf.policy.addresses.empty() ? Reason::needs_alias : Reason::none;
}

Reason CmRules::check_rdma_cm_allowed(const Vf& vf) const {
  return vf.policy.rdma_cm ? check_listener(vf, {}) : Reason::rdma_cm_off;
}

Verdict CmRules::check_permission(const Vf& vf, const Mad& mad) const {
  if (const Reason reason = check_listener(vf, {}); reason != Reason::none)
    return refuse_cm(reason);
  return is_cm_message(mad.header()) ? allow() : refuse_cm(Reason::unknown_message);
}

Verdict CmRules::check_connection_request(Outbound& out) const {
  const auto& req = out.mad.view<CmReq>();
  if (!req.ids.local_comm_id) return refuse_cm(Reason::malformed);
  // The request is sent in the partition of its payload, with the VF's actual membership.
  out.route.pkey = out.vf.pkeys.get_pkey(get_requested_pkey(out.mad).partition());
  if (!out.route.pkey) return refuse_cm(Reason::foreign_partition);
  if (!is_sidr(req.ids.header) &&
      (!is_local_path(context_.port, out, req.primary) ||
       (req.alternate.local_gid && !is_local_path(context_.port, out, req.alternate)))) {
    return refuse_cm(Reason::foreign_gid);
  }
  if (const Reason reason = check_outbound_addresses(context_.port, out); reason != Reason::none)
    return refuse_cm(reason);
  // A retransmission keeps its entry and its wire ID. Any other request that reuses an ID replaces
  // that entry. Neither needs additional capacity.
  Connection* const existing = tracker_.find_by_local_id(out);
  const bool is_repeated =
      existing != nullptr && existing->role == Role::active && existing->state != CmState::closed &&
      existing->matches_route(out.route) && is_repeated_request(*existing, out.mad);
  out.connection = is_repeated ? existing : nullptr;
  const Reason failure =
      existing != nullptr ? Reason::none : get_connections().check_capacity(out.vf);
  return failure == Reason::none ? allow() : refuse_cm(failure);
}

bool CmRules::is_addressed_to_host(const Outbound& out) const {
  const Port& port = context_.port;
  const Peer& peer = out.route.peer;
  if (port.is_roce()) {
    const bool is_vf_address = context_.vfs.find_by_gid(peer.gid) != nullptr &&
                               !std::ranges::contains(port.host_addresses, peer.gid);
    return !is_vf_address && context_.tables.find_index(peer.gid, out.route.local.vlan);
  }
  // On InfiniBand the host and the VFs have the same LID, and a shared VF also has the host's GID.
  const RdmaCmHeader* const header = find_rdma_cm_header(out.mad);
  const Partition partition = get_requested_pkey(out.mad).partition();
  if (header != nullptr &&
      find_address_owner(context_, partition, header->get_destination()) != nullptr) {
    return false;
  }
  if (!is_sidr(out.mad.header())) return out.mad.view<CmReq>().primary.remote_gid.guid == port.guid;
  if (peer.has_grh != 0) return peer.gid.guid == port.guid;
  return get_port_space(out.mad.view<CmSidrReq>().service_id).has_value();
}

Verdict CmRules::check_payload(Outbound& out) const {
  const auto& ids = out.mad.view<CmIds>();
  out.route.is_loopback = is_addressed_to_port(context_, out.route.peer);
  // Only the adapter can deliver a MAD to the host's ib_cm.
  const bool may_be_for_host = out.route.is_loopback && get_ownership() == CmOwnership::shared;
  if (may_be_for_host && is_connection_request(ids.header))
    out.route.is_loopback = !is_addressed_to_host(out);
  if (!out.vf.policy.rdma_cm && services_.find_process(out.requester.attachment)) {
    return refuse_cm(Reason::rdma_cm_off);
  }
  if (!out.route.is_loopback && !agent_.can_receive()) return refuse_cm(Reason::cm_not_owned);
  if (is_connection_request(ids.header)) return check_connection_request(out);

  out.connection = tracker_.match_outbound(out);
  // The host may connect from a VF's address, so only the table identifies a connection's peer.
  if (out.connection == nullptr && may_be_for_host) {
    out.route.is_loopback = false;
    out.connection = tracker_.match_outbound(out);
  }
  const Connection* const connection = out.connection;
  if (connection == nullptr) return refuse_cm(Reason::unknown_connection);
  set_connection_ids(out.event, *connection);
  if (!get_next_state(connection->state, connection->role, ids.header.attr_id)) {
    return drop(Reason::unexpected_message);
  }
  if (!ids.local_comm_id && ids.header.attr_id == UMAD_CM_ATTR_REP) return drop(Reason::malformed);
  if (ids.header.attr_id == UMAD_CM_ATTR_LAP &&
      !is_local_path(context_.port, out, out.mad.view<CmLap>().alternate)) {
    return drop(Reason::foreign_gid);
  }
  out.route.pkey = out.vf.pkeys.get_pkey(connection->route.pkey.partition());
  return out.route.pkey ? allow() : drop(Reason::foreign_partition);
}

Verdict CmRules::send(Outbound& out) {
  ConnectionTable& table = tracker_.get_table();
  auto& ids = out.mad.view<CmIds>();
  Connection* connection = out.connection;
  if (connection == nullptr) {
    if (Connection* const replaced = tracker_.find_by_local_id(out)) table.remove(*replaced);
    const CmProcessId process = services_.find_process(out.requester.attachment);
    connection = &tracker_.open_connection(out.vf, process, Role::active, out.route, out.mad);
  } else if (ids.header.attr_id == UMAD_CM_ATTR_REQ) {
    report_unreachable_peer(*connection);  // The first REQ got no response.
  }
  const bool has_guest_id = ids.header.attr_id != UMAD_CM_ATTR_SIDR_REP;
  if (has_guest_id && !connection->guest_id) table.set_guest_id(*connection, ids.local_comm_id);
  set_connection_ids(out.event, *connection);
  tracker_.apply_message(*connection, connection->role, out.mad);
  if (has_guest_id && ids.local_comm_id) ids.local_comm_id = connection->wire_id;
  overwrite_ca_guid(out.mad, out.vf);
  // The kernel rejects a TID that is in use by another message, and peers cannot depend on the TID.
  ids.header.tid = tracker_.allocate_tid();
  const Verdict verdict = transaction_manager_.get_scheduler().send_message(out);
  if (!verdict.is_failure()) return verdict;
  // The peer has no state for a new connection, and the guest will retransmit.
  if (out.connection == nullptr) tracker_.remove_connection(*connection, EndCause::send_failed);
  return drop(verdict.reason);
}

void CmRules::report_unreachable_peer(const Connection& connection) {
  if (connection.state == CmState::requested && connection.route.peer.lid &&
      !connection.route.is_loopback) {
    on_peer_unreachable_(connection.partition, connection.peer_gid.guid);
  }
}

Recipient CmRules::find_roce_recipient(const Inbound& in) const {
  const Recipient recipient = listeners_.find_recipient(in);
  const bool has_foreign_gid = is_accepted_by_vf(recipient) && !is_sidr(in.mad.header()) &&
                               in.mad.view<CmReq>().primary.remote_gid != in.route.local.gid;
  return has_foreign_gid ? Recipient{drop(Reason::foreign_gid), recipient.vf} : recipient;
}

// An address is looked up in the packet's partition and not the payload's, so that the response
// reveals nothing about the addresses in another partition.
Recipient CmRules::find_infiniband_recipient(Inbound& in) const {
  const RdmaCmHeader* const header = find_rdma_cm_header(in.mad);
  const bool is_req = !is_sidr(in.mad.header()), has_grh = in.route.peer.has_grh != 0;
  if (header == nullptr && !is_req && !has_grh) return find_only_server(in);
  const Gid dgid = is_req ? in.mad.view<CmReq>().primary.remote_gid : in.route.local.gid;
  Vf* owner = nullptr;
  if (header != nullptr)
    owner = find_address_owner(context_, in.route.pkey.partition(), header->get_destination());
  if (owner == nullptr) owner = context_.vfs.find_by_gid(dgid);
  if (owner != nullptr) {
    if (has_grh && dgid == owner->get_gid()) in.route.local.gid = dgid;
    return Listeners::check_recipient(*owner, in);
  }
  const bool is_for_port = (!is_req && !has_grh) || dgid.guid == context_.port.guid;
  if (header != nullptr && is_for_port) return {refuse_cm(Reason::no_such_address)};
  return Listeners::reject_unknown_gid(in);
}

Recipient CmRules::find_only_server(const Inbound& in) const {
  return listeners_.find_only_recipient(in, [&](const Vf& vf) {
    return !vf.shares_guid() && find_server(vf, in) != AttachmentId::none;
  });
}

AttachmentId CmRules::find_server(const Vf& vf, const Inbound& in) const {
  const RdmaCmHeader* const header = find_rdma_cm_header(in.mad);
  const Gid gid = context_.port.is_roce() ? in.route.local.gid : vf.get_gid();
  const auto service = ServiceClaim::for_address(
      in.mad.view<CmReq>().service_id, header != nullptr ? header->get_destination() : gid);
  const AttachmentId owner = services_.find_claim_owner(vf.id, service);
  const bool is_claimed = owner != AttachmentId::none && check_rdma_cm_allowed(vf) == Reason::none;
  return is_claimed ? owner : services_.find_attachment(vf, {});
}

Verdict CmRules::on_connection_request(Inbound& in) {
  ConnectionTable& table = tracker_.get_table();
  const auto& ids = in.mad.view<CmIds>();
  if (!ids.local_comm_id) return drop(Reason::malformed);
  const Recipient recipient =
      context_.port.is_roce() ? find_roce_recipient(in) : find_infiniband_recipient(in);
  in.event.vf = recipient.vf;
  if (!is_accepted_by_vf(recipient)) return reject_request(in, recipient.verdict);
  Vf& vf = *recipient.vf;

  // The packet's P_Key has been checked, but the payload may specify another partition.
  const Pkey requested_pkey = get_requested_pkey(in.mad);
  const Pkey vf_pkey = vf.pkeys.get_pkey(requested_pkey.partition());
  if (!vf_pkey) return reject_request(in, drop(Reason::foreign_partition));
  if (!requested_pkey.can_communicate_with(vf_pkey))
    return reject_request(in, drop(Reason::limited_membership));
  if (const Reason reason = check_inbound_addresses(context_.port, vf, in); reason != Reason::none)
    return refuse_cm(reason);

  Connection* connection = table.find_by_peer(in.route, ids.local_comm_id, [&](Connection& entry) {
    return entry.vf == vf.id && is_repeated_request(entry, in.mad);
  });
  // The guest has no state for a connection that it closed, so it treats this request as new.
  if (connection != nullptr && connection->state == CmState::closed) {
    table.remove(*std::exchange(connection, nullptr));
  }
  // A retransmission is delivered to the original server, even if that has stopped listening.
  const bool is_new = connection == nullptr;
  const AttachmentId server =
      is_new ? find_server(vf, in) : services_.find_attachment(vf, connection->process);
  if (server == AttachmentId::none)
    return is_new ? refuse_cm(Reason::no_listener) : drop(Reason::no_listener);
  if (is_new) {
    if (const Verdict verdict = refuse_busy_if(table.check_capacity(vf)); verdict.is_failure())
      return verdict;
    Route return_route = in.route;
    return_route.pkey = vf.pkeys.get_pkey(in.route.pkey.partition());
    const CmProcessId process = services_.find_process(server);
    connection = &tracker_.open_connection(vf, process, Role::passive, return_route, in.mad);
    steering_.add_remote_id(*connection);
  }
  set_connection_ids(in.event, *connection);
  tracker_.apply_message(*connection, Role::active, in.mad);
  return transaction_manager_.deliver(vf, server, in);
}

Verdict CmRules::on_request(Inbound& in) {
  auto& ids = in.mad.view<CmIds>();
  if (!is_cm_message(ids.header)) return refuse_cm(Reason::unknown_message);
  if (is_connection_request(ids.header)) return on_connection_request(in);
  if (probe_.consume_message(in)) {
    in.event.is_internal = true;
    return allow(Action::consume);
  }

  Connection* const connection = tracker_.match_inbound(in);
  if (connection == nullptr && tracker_.consume_teardown_response(in)) {
    in.event.is_internal = true;
    in.event.wire_id = ids.remote_comm_id;
    return allow(Action::consume);
  }
  if (connection == nullptr || connection->is_sidr != is_sidr(ids.header)) {
    return refuse_cm(Reason::unknown_connection);
  }
  Vf& vf = *context_.vfs.find(connection->vf);
  in.event.vf = &vf;
  set_connection_ids(in.event, *connection);
  if (in.route.local.vlan != connection->route.local.vlan) return drop(Reason::wrong_vlan);
  if (!connection->matches_route(in.route)) return drop(Reason::wrong_sender);
  // In a REJ of a REQ, the sender's communication ID may be zero.
  const bool has_peer_id = !connection->is_sidr && ids.local_comm_id;
  if (has_peer_id && connection->peer_id && ids.local_comm_id != connection->peer_id)
    return drop(Reason::wrong_sender);
  const Role sender = get_opposite_role(connection->role);
  if (!get_next_state(connection->state, sender, ids.header.attr_id))
    return drop(Reason::unexpected_message);
  const AttachmentId attachment = services_.find_attachment(vf, connection->process);
  if (attachment == AttachmentId::none) return drop(Reason::no_listener);

  if (connection->is_sidr) {
    ids.local_comm_id = connection->guest_id;
  } else if (ids.remote_comm_id) {
    ids.remote_comm_id = connection->guest_id;
  }
  const Verdict verdict = transaction_manager_.deliver(vf, attachment, in);
  if (verdict.is_failure()) return verdict;
  if (connection->role == Role::active && is_unreachable_rej(in.mad))
    report_unreachable_peer(*connection);
  // A passive entry is indexed by peer_id, which it received in the REQ.
  if (has_peer_id && connection->role == Role::active) connection->peer_id = ids.local_comm_id;
  tracker_.apply_message(*connection, sender, in.mad);
  return verdict;
}

// CM has no error status. A request is refused with a REJ or a SIDR_REP. A DREQ for an unknown
// connection gets a DREP, so that its sender stops retransmitting.
std::optional<Mad> CmRules::make_refusal(const Mad& mad, Verdict verdict) const {
  const auto& ids = mad.view<CmIds>();
  if (!is_cm_message(ids.header)) return ClassRules::make_refusal(mad, verdict);
  std::optional<Mad> refusal;
  const uint16_t attr_id = ids.header.attr_id, code = to_reject_code(verdict.reason);
  if (attr_id == UMAD_CM_ATTR_REQ) {
    refusal = make_stateless_rej(mad, code);
  } else if (attr_id == UMAD_CM_ATTR_SIDR_REQ) {
    refusal = make_cm_sidr_rep(
        ids.local_comm_id, mad.view<CmSidrReq>().service_id,
        code == CmRej::kNoSuchService ? CmSidrRep::kNoSuchService : CmSidrRep::kRejected);
  } else if (attr_id == UMAD_CM_ATTR_DREQ && verdict.reason == Reason::unknown_connection) {
    refusal = make_stateless_drep(ids);
  }
  if (refusal) refusal->header().tid = ids.header.tid;
  return refusal;
}

// A claim has no MAD, so a refused claim is traced as a REQ with its service ID and address.
ClaimResult CmRules::claim_service(Vf& vf, AttachmentId attachment, const ServiceClaim& claim) {
  const auto refuse_claim = [&](ClaimResult result, Reason reason) {
    Mad request = make_cm_message(UMAD_CM_ATTR_REQ, {}, {});
    request.view<CmReq>().service_id = claim.service_id;
    request.view<CmReq>().primary.local_gid = claim.address;
    context_.record_event({.direction = Direction::out,
                           .mad = &request,
                           .vf = &vf,
                           .peer = {.has_grh = 1},
                           .local = {claim.address},
                           .verdict = refuse_cm(reason),
                           .attachment = attachment});
    return result;
  };
  const Reason failure = check_rdma_cm_allowed(vf);
  if (failure != Reason::none) return refuse_claim(ClaimResult::not_allowed, failure);
  if (claim.address && !can_bind_to_address(context_.port, vf, claim.address)) {
    return refuse_claim(ClaimResult::foreign_address, Reason::foreign_address);
  }
  const ClaimResult result = services_.claim_service(vf, attachment, claim);
  return result == ClaimResult::no_capacity ? refuse_claim(result, Reason::too_many_listeners)
                                            : result;
}

// On RoCE a send fails if neighbour resolution fails. The kernel's CM reports that before it sends
// the REQ, so the process gets a rejection immediately and not after all of its retries.
void CmRules::on_send_failed(const Mad& mad) {
  if (!is_cm_message(mad.header()) || !is_connection_request(mad.header())) return;
  Connection* const connection = get_connections().find_by_wire_id(mad.view<CmIds>().local_comm_id);
  if (connection == nullptr || !connection->process || connection->peer_id) return;
  Mad request = mad;
  request.view<CmIds>().local_comm_id = connection->guest_id;
  tracker_.notify_process(*connection, *make_refusal(request, drop(Reason::send_failed)));
  tracker_.remove_connection(*connection, EndCause::send_failed);
}

void CmRules::on_vf_changed(const VfPolicy& previous, Vf& vf) {
  steering_.update_vf(vf);
  const VfPolicy& policy = vf.policy;
  const bool is_revoked = policy.suspended || policy.instance != previous.instance ||
                          !policy.has_same_identity(previous) ||
                          check_listener(vf, {}) != Reason::none;
  const bool was_restored = restored_vfs_.erase(vf.id) != 0;
  if (!is_revoked && !was_restored && policy == previous) return;
  get_connections().for_each_in_vf(vf.id, [&](Connection& connection) {
    if (is_revoked || !is_permitted(policy, context_.port, connection))
      tracker_.terminate_connection(connection, EndCause::vf_changed);
  });
}

void CmRules::on_vf_removed(Vf& vf) {
  services_.remove_vf(vf.id);
  steering_.remove_vf(vf);
  get_connections().for_each_in_vf(vf.id, [&](Connection& entry) {
    tracker_.terminate_connection(entry, EndCause::vf_removed);
  });
}

void CmRules::on_port_changed(PortChange change) {
  if (change == PortChange::attributes) tracker_.on_port_changed();
  // Before the first configuration there are no VFs, so their stored rules would be pruned.
  is_configured_ |= change == PortChange::policy;
  if (!is_configured_) return;
  CmSteering* const module = context_.delegate.get_cm_steering();
  if (change == PortChange::policy || change == PortChange::wire ||
      (module != nullptr) != agent_.uses_steering()) {
    agent_.update_registration(context_);
  }
  steering_.update_port(get_ownership() == CmOwnership::shared ? module : nullptr);
}

void CmRules::save(PersistentState& state) const {
  get_connections().for_each([&](const Connection& connection) {
    if (!is_persistent(connection)) return;
    state.connections.push_back(encode_connection(*context_.vfs.find(connection.vf), connection));
  });
}

void CmRules::restore(const PersistentState& state) {
  for (const PersistentState::Connection& record : state.connections) {
    const Vf* const vf = context_.vfs.find(record.vf);
    const auto connection = vf != nullptr ? decode_connection(vf->id, record) : std::nullopt;
    if (!connection) continue;
    tracker_.restore_connection(*vf, *connection);
    restored_vfs_.insert(vf->id);
  }
}

}  // namespace madtun
