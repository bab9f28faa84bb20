#include "demux/cm/connection_tracker.hpp"

#include <algorithm>
#include <bit>

#include "demux/cm/connection_codec.hpp"

namespace madtun {
namespace {

Duration compute_handshake_timeout(Duration announced) {
  return std::min(ConnectionTracker::kMinTimeout + 2 * announced, ConnectionTracker::kMaxTimeout);
}

Connection::Endpoint get_peer_endpoint(const CmPath& path, bool is_from_guest, const Port& port) {
  const Lid lid = is_from_guest ? path.remote_lid : path.local_lid;
  return {port.is_roce() ? Lid() : lid, is_from_guest ? path.remote_gid : path.local_gid};
}

// The identifiers of one side of a connection, as they appear in CM messages.
struct ConnectionSide {
  Role role;
  CommId id;
  uint32_t qp;
  Guid ca_guid;
};

ConnectionSide get_peer_side(const Connection& connection) {
  return {get_opposite_role(connection.role), connection.peer_id, connection.peer_qp,
          connection.peer_ca_guid};
}

// Before the REP, the peer's own retransmissions end the handshake. A closing connection is
// included, since its guest can no longer retransmit a lost DREQ, or receive the DREP.
bool awaits_final_message(const Connection& connection) {
  return connection.state >= CmState::replied && connection.state <= CmState::closing;
}

// `mad` closes `connection`, and is a REJ, a DREP or a SIDR_REP.
ConnectionEnding make_ending(const Connection& connection, const Mad& mad, bool is_outbound) {
  const uint16_t attr_id = mad.header().attr_id;
  if (attr_id == UMAD_CM_ATTR_DREP)
    return {EndCause::disconnected, connection.state, is_outbound ? EndedBy::peer : EndedBy::guest};
  const bool is_rej = attr_id == UMAD_CM_ATTR_REJ;
  const uint16_t code = is_rej ? uint16_t{mad.view<CmRej>().reason} : mad.view<CmSidrRep>().status;
  return {is_rej || code != CmSidrRep::kSuccess ? EndCause::rejected : EndCause::resolved,
          connection.state, is_outbound ? EndedBy::guest : EndedBy::peer, code};
}

// Builds the DREQ or REJ that the kernel's CM sends for a process that exits in `state`.
Mad make_teardown(CmState state, const ConnectionSide& source, const ConnectionSide& target) {
  if (state >= CmState::unconfirmed) return make_cm_dreq(source.id, target.id, target.qp);
  const bool is_active = source.role == Role::active, is_requested = state == CmState::requested;
  if (is_active && is_requested)
    return make_cm_rej(source.id, target.id, CmRej::kOfOther, CmRej::kTimeout, source.ca_guid);
  const uint8_t passive_code = is_requested ? CmRej::kOfReq : CmRej::kOfOther;
  return make_cm_rej(source.id, target.id, is_active ? CmRej::kOfRep : passive_code,
                     CmRej::kByConsumer);
}

}  // namespace

// The result must not depend on the compiler, since connections outlive an upgrade.
Guid get_ca_guid(const Vf& vf) {
  if (!vf.shares_guid()) return vf.view.node_guid;
  constexpr uint64_t kMultiplier = 0x9e37'79b9'7f4a'7c15;
  uint64_t hash = vf.view.node_guid.value() * kMultiplier;
  for (const char character : vf.policy.name)
    hash = (std::rotr(hash, 32) ^ static_cast<uint8_t>(character)) * kMultiplier;
  return make_random_guid(hash);
}

Connection* ConnectionTracker::find_by_local_id(const Outbound& out) const {
  return table_.find_by_guest_id(out.vf.id, services_.find_process(out.requester.attachment),
                                 out.mad.view<CmIds>().local_comm_id);
}

Connection* ConnectionTracker::match_outbound(const Outbound& out) const {
  const auto& ids = out.mad.view<CmIds>();
  const auto lacks_guest_id = [&](const Connection& entry) {
    return entry.vf == out.vf.id && entry.is_sidr == is_sidr(ids.header) && !entry.guest_id &&
           entry.process == services_.find_process(out.requester.attachment);
  };
  // A SIDR exchange has only one ID, which is the requester's.
  if (is_sidr(ids.header)) return table_.find_by_peer(out.route, ids.local_comm_id, lacks_guest_id);

  Connection* const existing = find_by_local_id(out);
  if (existing != nullptr && !existing->is_sidr && existing->matches_route(out.route) &&
      (!ids.remote_comm_id || ids.remote_comm_id == existing->peer_id)) {
    return existing;
  }
  // The guest's ID is unknown until its first response to the REQ.
  const auto is_pending = [&](const Connection& entry) {
    return lacks_guest_id(entry) && entry.state == CmState::requested;
  };
  Connection* const pending = table_.find_by_peer(out.route, ids.remote_comm_id, is_pending);
  if (pending != nullptr || ids.local_comm_id) return pending;
  // The remaining case is a retransmitted REJ.
  return table_.find_by_peer(out.route, ids.remote_comm_id, lacks_guest_id);
}

Connection* ConnectionTracker::match_inbound(const Inbound& in) const {
  const auto& rej = in.mad.view<CmRej>();
  const CmIds& ids = rej.ids;
  if (is_sidr(ids.header)) return table_.find_by_wire_id(ids.local_comm_id);
  if (ids.remote_comm_id || ids.header.attr_id != UMAD_CM_ATTR_REJ)
    return table_.find_by_wire_id(ids.remote_comm_id);
  // The peer sent a REJ before it received the wire ID. The CA GUID distinguishes peers that share
  // a LID.
  Connection* const match = table_.find_by_peer(
      in.route, ids.local_comm_id,
      [&](Connection& entry) { return !entry.is_sidr && entry.peer_ca_guid == rej.ca_guid; });
  if (match != nullptr || (rej.reason == CmRej::kTimeout && rej.ca_guid)) return match;
  return table_.find_by_peer(in.route, ids.local_comm_id, std::not_fn(&Connection::is_sidr));
}

Connection& ConnectionTracker::open_connection(const Vf& vf, CmProcessId process, Role role,
                                               const Route& route, const Mad& request) {
  const bool is_active = role == Role::active;
  Connection entry{.vf = vf.id,
                   .process = process,
                   .role = role,
                   .is_sidr = is_sidr(request.header()),
                   .route = route,
                   .peer_gid = route.peer.gid,
                   .request_digest = compute_request_digest(request),
                   .timeout = kMinTimeout,
                   .start_time = context_.now};
  while (!entry.wire_id || table_.find_by_wire_id(entry.wire_id) != nullptr) {
    entry.wire_id = steering_.allocate_wire_id();
  }
  (is_active ? entry.guest_id : entry.peer_id) = request.view<CmIds>().local_comm_id;
  if (const RdmaCmHeader* const header = find_rdma_cm_header(request)) {
    entry.src_port = header->src_port;
    (is_active ? entry.local_address : entry.peer_address) = header->get_source();
    (is_active ? entry.peer_address : entry.local_address) = header->get_destination();
  }

  if (entry.is_sidr) {
    entry.state = CmState::resolving;
    entry.partition = request.view<CmSidrReq>().pkey.partition();
    entry.service_id = request.view<CmSidrReq>().service_id;
    return table_.add(vf, entry);
  }
  const auto& req = request.view<CmReq>();
  entry.state = CmState::requested;
  entry.partition = req.pkey.partition();
  entry.service_id = req.service_id;
  entry.remaining_rep_count = CmReq::MaxCmRetries::get(req) + 1;
  entry.timeout = compute_handshake_timeout(req.get_max_response_timeout());
  entry.alternate = get_peer_endpoint(req.alternate, is_active, context_.port);
  if (route.peer.has_grh == 0)
    entry.peer_gid = get_peer_endpoint(req.primary, is_active, context_.port).gid;
  (is_active ? entry.guest_qp : entry.peer_qp) = req.get_qpn();
  if (!is_active) entry.peer_ca_guid = req.ca_guid;
  return table_.add(vf, entry);
}

void ConnectionTracker::apply_message(Connection& connection, Role sender, const Mad& mad) {
  const uint16_t attr_id = mad.header().attr_id;
  const bool is_outbound = sender == connection.role;
  const CmState state = *get_next_state(connection.state, sender, attr_id);
  const bool is_transition = state != connection.state;
  if (state == CmState::closed) erase_stored_connection(connection);
  if (state == CmState::closed && is_transition) {
    unreported_endings_.emplace_back(connection, make_ending(connection, mad, is_outbound));
    report_timer_.set_if_earlier(context_.now);
  }
  if (is_transition) table_.set_state(connection, state);

  if (attr_id == UMAD_CM_ATTR_MRA) {
    const Duration service_timeout = decode_cm_time(CmMra::ServiceTimeout::get(mad.view<CmMra>()));
    connection.timeout = std::max(connection.timeout, compute_handshake_timeout(service_timeout));
  } else if (attr_id == UMAD_CM_ATTR_LAP) {
    const CmPath& path = mad.view<CmLap>().alternate;
    connection.alternate = get_peer_endpoint(path, is_outbound, context_.port);
  } else if (attr_id == UMAD_CM_ATTR_REP && !is_outbound) {
    connection.peer_ca_guid = mad.view<CmRep>().ca_guid;
    connection.peer_qp = mad.view<CmRep>().get_qpn();
  } else if (attr_id == UMAD_CM_ATTR_REP) {
    connection.guest_qp = mad.view<CmRep>().get_qpn();
    if (connection.remaining_rep_count > 0) --connection.remaining_rep_count;
  }
  renew_deadline(connection);
  if (is_transition || attr_id != UMAD_CM_ATTR_APR) store_connection(connection);
}

void ConnectionTracker::renew_deadline(Connection& connection) {
  Time deadline = context_.now + connection.timeout;
  if (connection.state == CmState::closed) deadline = context_.now + kMinTimeout;
  if (connection.state == CmState::unconfirmed) deadline = context_.now + kUnconfirmedLifetime;
  table_.set_deadline(connection, connection.state == CmState::established ? kNever : deadline);
}

// A passive guest that receives no RTU retransmits its REP up to the REQ's Max CM Retries, and one
// that aborts sends a REJ. If it did neither, a data packet has established the connection.
void ConnectionTracker::on_connection_expired(Connection& connection) {
  const bool is_established = connection.role == Role::passive &&
                              connection.state == CmState::replied &&
                              connection.remaining_rep_count > 0;
  if (!is_established) return remove_connection(connection, EndCause::timed_out);
  table_.set_state(connection, CmState::unconfirmed);
  store_connection(connection);
  renew_deadline(connection);
}

// A raw listener is not notified, since it may not handle a message that no peer sent.
void ConnectionTracker::notify_process(const Connection& connection, Mad mad) {
  Vf& vf = *context_.vfs.find(connection.vf);
  const AttachmentId attachment = services_.find_attachment(vf, connection.process);
  if (!connection.process || attachment == AttachmentId::none) return;
  Inbound in{connection.route, mad};
  (void)delivery_.deliver(vf, attachment, in);
}

Mad ConnectionTracker::make_peer_teardown(const Connection& connection) {
  const ConnectionSide guest{connection.role, connection.wire_id, connection.guest_qp,
                             get_ca_guid(*context_.vfs.find(connection.vf))};
  Mad teardown = make_teardown(connection.state, guest, get_peer_side(connection));
  teardown.header().tid = allocate_tid();
  return teardown;
}

void ConnectionTracker::remove_connection(Connection& connection, EndCause cause) {
  connection.removal_cause = cause;
  table_.remove(connection);
}

void ConnectionTracker::remove_and_retry(Connection& connection, const Mad& teardown,
                                         EndCause cause) {
  if (awaits_final_message(connection))
    teardowns_.schedule_retries(*context_.vfs.find(connection.vf), connection, teardown);
  remove_connection(connection, cause);
}

void ConnectionTracker::report_ending(const Connection& connection, ConnectionEnding ending) {
  const Vf* const vf = context_.vfs.find(connection.vf);
  if (vf == nullptr) return;
  context_.delegate.on_connection_ended(*vf, connection,
                                        services_.find_attachment(*vf, connection.process), ending);
}

void ConnectionTracker::report_closed_connections() {
  for (const auto& [connection, ending] : unreported_endings_) report_ending(connection, ending);
  unreported_endings_.clear();
}

void ConnectionTracker::terminate_connection(Connection& connection, EndCause cause) {
  const Mad teardown = make_peer_teardown(connection);
  if (!connection.is_sidr && connection.state < CmState::closing) {
    const ConnectionSide guest{connection.role, connection.guest_id, connection.guest_qp,
                               get_ca_guid(*context_.vfs.find(connection.vf))};
    notify_process(connection, make_teardown(connection.state, get_peer_side(connection), guest));
    teardowns_.send(connection, teardown);
  }
  remove_and_retry(connection, teardown, cause);
}

bool ConnectionTracker::consume_teardown_response(const Inbound& in) {
  if (!teardowns_.acknowledge(in)) return false;
  const auto& ids = in.mad.view<CmIds>();
  if (ids.header.attr_id != UMAD_CM_ATTR_DREQ) return true;
  Mad drep = make_stateless_drep(ids);
  drep.header().tid = ids.header.tid;
  delivery_.send_internal(in.route, drep, VfId::none, ids.remote_comm_id);
  return true;
}

// The guests learn of the removal from the port data. A peer gets its teardown if the adapter
// returns in time.
void ConnectionTracker::on_port_changed() {
  const Port& port = context_.port;
  const bool was_replaced =
      device_index_ && port.device_index && port.device_index != device_index_;
  if (port.device_index) device_index_ = port.device_index;
  if (!port.is_removed && !was_replaced) return;
  table_.for_each([&](Connection& entry) {
    remove_and_retry(entry, make_peer_teardown(entry), EndCause::adapter_removed);
  });
}

void ConnectionTracker::on_connection_removed(const Connection& connection) {
  erase_stored_connection(connection);
  if (connection.state != CmState::closed)
    report_ending(connection, {connection.removal_cause, connection.state});
  if (!teardowns_.contains(connection.wire_id)) on_connection_released(connection);
}

void ConnectionTracker::on_connection_released(const Connection& connection) {
  steering_.remove_connection(connection);
}

void ConnectionTracker::terminate_orphans(const Vf& vf, CmProcessId process) {
  if (services_.find_attachment(vf, process) != AttachmentId::none) return;
  table_.for_each_in_process(vf.id, process, [&](Connection& entry) {
    terminate_connection(entry, EndCause::process_exited);
  });
}

void ConnectionTracker::store_connection(const Connection& connection) {
  if (!is_persistent(connection)) return;
  context_.delegate.store_record(encode_connection(*context_.vfs.find(connection.vf), connection));
}

void ConnectionTracker::erase_stored_connection(const Connection& connection) {
  if (!is_persistent(connection)) return;
  context_.delegate.erase_record(encode_connection(*context_.vfs.find(connection.vf), connection));
}

void ConnectionTracker::restore_connection(const Vf& vf, Connection connection) {
  if (table_.find_by_wire_id(connection.wire_id) != nullptr) return;
  if (table_.count_vf_connections(vf.id) >= vf.policy.max_connections) return;
  connection.timeout = std::min(connection.timeout, kMaxTimeout);
  connection.start_time = context_.now;
  // Set first, so that an orphan is terminated before an equal deadline removes it silently.
  reattach_timer_.set_if_earlier(context_.now + ServiceRegistry::kReattachTimeout);
  restored_processes_.emplace(vf.id, connection.process);
  renew_deadline(table_.add(vf, connection));
}

void ConnectionTracker::on_reattach_timeout() {
  for (const auto& [vf_id, process] : std::exchange(restored_processes_, {})) {
    if (const Vf* vf = context_.vfs.find(vf_id)) terminate_orphans(*vf, process);
  }
}

}  // namespace madtun
