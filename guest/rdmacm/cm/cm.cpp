#include "guest/rdmacm/cm/cm.hpp"

#include <algorithm>

#include "guest/rdmacm/cm/messages.hpp"
#include "mad/lookup.hpp"

namespace madtun::rdmacm {
namespace {

constexpr uint32_t kPsnMask = 0xffffff;

// These constants are exponents for decode_cm_time().
constexpr uint8_t kServiceTimeout = 24;     // 69 s: the service timeout in an MRA.
constexpr uint8_t kResponseRetention = 21;  // 9 s: longer than the peer's first retry.
// Bounds on the peer's timeouts, which could otherwise cause a busy loop or retain memory for days.
constexpr uint8_t kMinRetryTimeout = 12, kMaxRetryTimeout = 28;  // 17 ms and 18 minutes.
constexpr uint8_t kMinTimewait = 18, kMaxTimewait = 22;          // 1 s and 17 s.

// LAP and APR have no input, because RDMA-CM has no alternate paths.
constexpr std::pair<uint16_t, Input> kMessageInputs[] = {
    {UMAD_CM_ATTR_REJ, Input::rej},   {UMAD_CM_ATTR_REP, Input::rep},
    {UMAD_CM_ATTR_RTU, Input::rtu},   {UMAD_CM_ATTR_DREQ, Input::dreq},
    {UMAD_CM_ATTR_DREP, Input::drep}, {UMAD_CM_ATTR_SIDR_REP, Input::sidr_rep}};

bool is_well_formed(const Mad& mad) {
  const MadHeader& header = mad.header();
  return header.mgmt_class == UMAD_CLASS_CM && header.class_version == kCmVersion &&
         header.method == UMAD_METHOD_SEND;
}

}  // namespace

Cm::RemoteKey Cm::RemoteKey::make(const Connection& connection, Kind kind) {
  const Path& path = connection.path;
  RemoteKey key{.kind = kind,
                .vlan = path.local.vlan,
                .partition = path.pkey.partition(),
                .lid = path.remote_lid,
                .gid = path.remote_lid ? Gid() : path.remote};
  if (kind == Kind::comm_id || kind == Kind::request_id) {
    key.number = connection.remote_id.value();
    return key;
  }
  key.ca_guid = connection.remote.ca_guid;
  key.number = connection.remote.qpn;
  if (kind == Kind::qp_and_psn) key.number |= uint64_t{connection.remote.starting_psn} << 32;
  return key;
}

size_t Cm::RemoteHash::operator()(const RemoteKey& key) const noexcept {
  const ScatterHash& hash = *this;
  return hash(hash(hash(key.gid) + key.lid.value() + key.ca_guid.value()) + key.number);
}

Cm::Cm(Delegate& delegate)
    : delegate_(delegate), by_remote_(0, RemoteHash(delegate.generate_random())) {}

Connection& Cm::add_connection(const Connection& connection) {
  for (;;) {
    const CommId id(delegate_.generate_random());
    if (!id) continue;
    const auto [entry, is_new] = by_local_id_.try_emplace(id, *this, connection);
    if (!is_new) continue;
    entry->second.local_id = id;
    return entry->second;
  }
}

void Cm::erase_if_finished(Connection& connection) {
  if (connection.state != State::idle || connection.owner) return;
  by_local_id_.erase(auto(connection.local_id));  // Copied, since erase() destroys `connection`.
}

Connection* Cm::find_by_remote_key(const Connection& pattern, RemoteKey::Kind kind) const {
  return get_or_default(by_remote_, RemoteKey::make(pattern, kind));
}

// The state of a connection determines its keys in by_remote_.
void Cm::for_each_key(const Connection& connection, auto visitor) {
  using Kind = RemoteKey::Kind;
  if (has_remote_qp(connection.state)) visitor(RemoteKey::make(connection, Kind::qp));
  if (!connection.is_passive || connection.state == State::idle) return;
  if (connection.is_sidr) return visitor(RemoteKey::make(connection, Kind::request_id));
  visitor(RemoteKey::make(connection, Kind::comm_id));
  if (!has_remote_qp(connection.state)) visitor(RemoteKey::make(connection, Kind::qp_and_psn));
}

void Cm::set_state(Connection& connection, State state) {
  for_each_key(connection, [&](const RemoteKey& key) {
    // The key may now map to a newer connection.
    const auto it = by_remote_.find(key);
    if (it != by_remote_.end() && it->second == &connection) by_remote_.erase(it);
  });
  connection.state = state;
  connection.remaining_retries = connection.max_retries;
  connection.service_timeout.reset();
  start_timer(connection);
  for_each_key(connection, [&](const RemoteKey& key) { by_remote_[key] = &connection; });
}

void Cm::start_timer(Connection& connection) {
  Timer& timer = static_cast<Entry&>(connection);
  uint8_t exponent = 0;
  if (is_awaiting_response(connection.state)) {
    exponent = std::clamp(connection.service_timeout.value_or(connection.response_timeout),
                          kMinRetryTimeout, kMaxRetryTimeout);
  } else if (connection.state == State::timewait) {
    exponent = std::clamp(connection.path.ack_timeout, kMinTimewait, kMaxTimewait);
  } else if (connection.state == State::response_sent) {
    exponent = kResponseRetention;
  } else {
    return timer.cancel();
  }
  timer.set(delegate_.get_time() + decode_cm_time(exponent));
}

void Cm::on_timeout(Connection& connection) {
  if (is_awaiting_response(connection.state) && connection.remaining_retries > 0) {
    --connection.remaining_retries;
    start_timer(connection);
    delegate_.send(connection.path, connection.last_sent);
  } else {
    apply_input(connection, Input::timeout);
  }
}

Mad Cm::make_reply(const Connection& connection, Reply reply, const Mad* message) {
  switch (reply) {
    case Reply::none:
    case Reply::caller_message:
      break;
    case Reply::last_message: {
      Mad last_message = connection.last_sent;
      // A retransmitted request may have a different communication ID.
      if (!connection.is_sidr) {
        last_message.view<CmIds>().remote_comm_id = message->view<CmIds>().local_comm_id;
      }
      return last_message;
    }
    case Reply::mra:
      return make_mra(connection, kServiceTimeout);
    case Reply::rtu:
      return make_cm_message(UMAD_CM_ATTR_RTU, connection.local_id, connection.remote_id);
    case Reply::dreq:
      return make_cm_dreq(connection.local_id, connection.remote_id, connection.remote.qpn);
    case Reply::drep:
      return make_cm_message(UMAD_CM_ATTR_DREP, connection.local_id, connection.remote_id);
    case Reply::rej_timeout:
      return make_rej(connection, CmRej::kTimeout);
    case Reply::rej_consumer:
      return make_rej(connection, CmRej::kByConsumer);
    case Reply::rej_stale:
      return make_stateless_rej(*message, CmRej::kStaleConnection);
    case Reply::sidr_reject:
      return make_sidr_rep(connection, CmSidrRep::kRejected);
  }
  return *message;
}

// May erase `connection` if it has no owner.
bool Cm::apply_input(Connection& connection, Input input, const Mad* message) {
  const Transition* const transition = find_transition(connection.state, input);
  if (transition == nullptr) return false;
  const bool changes_state = transition->to != connection.state;
  if (transition->reply != Reply::none) {
    const Mad reply = make_reply(connection, transition->reply, message);
    if (changes_state) connection.last_sent = reply;
    delegate_.send(connection.path, reply);
  }
  if (changes_state) set_state(connection, transition->to);
  if (transition->event != CmEvent::none && connection.owner) {
    delegate_.on_event(connection, transition->event, message);
  }
  erase_if_finished(connection);
  return true;
}

Connection& Cm::send_request(Connection& connection, State state, const Mad& request) {
  connection.last_sent = request;
  set_state(connection, state);
  delegate_.send(connection.path, request);
  return connection;
}

Connection& Cm::connect(uint32_t owner, const Path& path, uint64_t service_id,
                        const QpParameters& local, Bytes private_data) {
  Connection& connection =
      add_connection({.owner = owner, .service_id = service_id, .path = path, .local = local});
  connection.local.starting_psn = delegate_.generate_random() & kPsnMask;
  return send_request(connection, State::req_sent, make_req(connection, private_data));
}

Connection& Cm::resolve_service(uint32_t owner, const Path& path, uint64_t service_id,
                                Bytes private_data) {
  Connection& connection =
      add_connection({.is_sidr = true, .owner = owner, .service_id = service_id, .path = path});
  return send_request(connection, State::sidr_req_sent, make_sidr_req(connection, private_data));
}

bool Cm::accept(Connection& connection, const QpParameters& local, Bytes private_data) {
  if (find_transition(connection.state, Input::accept) == nullptr) return false;
  // The PSN was generated when the REQ arrived, because the QP is configured before this call.
  const uint32_t starting_psn = connection.local.starting_psn;
  connection.local = local;
  connection.local.starting_psn = starting_psn;
  const Mad reply = connection.is_sidr
                        ? make_sidr_rep(connection, CmSidrRep::kSuccess, private_data)
                        : make_rep(connection, private_data);
  return apply_input(connection, Input::accept, &reply);
}

bool Cm::reject(Connection& connection, uint16_t reason, Bytes private_data) {
  const Mad reply = connection.is_sidr
                        ? make_sidr_rep(connection, CmSidrRep::kRejected, private_data)
                        : make_rej(connection, reason, private_data);
  return apply_input(connection, Input::reject, &reply);
}

void Cm::destroy(Connection& connection) {
  connection.owner.reset();
  if (!apply_input(connection, Input::destroy)) erase_if_finished(connection);
}

bool Cm::handle_duplicate_request(const Connection& incoming, const Mad& request) {
  using Kind = RemoteKey::Kind;
  Connection* existing =
      find_by_remote_key(incoming, incoming.is_sidr ? Kind::request_id : Kind::comm_id);
  const bool is_retransmission = existing != nullptr &&
                                 existing->service_id == incoming.service_id &&
                                 existing->remote.qpn == incoming.remote.qpn &&
                                 existing->remote.starting_psn == incoming.remote.starting_psn;
  if (!is_retransmission)
    existing = incoming.is_sidr ? nullptr : find_by_remote_key(incoming, Kind::qp_and_psn);
  if (existing != nullptr) apply_input(*existing, Input::repeated_request, &request);
  return existing != nullptr;
}

// If another connection uses the same remote QP, disconnects that connection and returns true.
bool Cm::disconnect_stale(const Connection& incoming) {
  Connection* const stale = find_by_remote_key(incoming, RemoteKey::Kind::qp);
  if (stale != nullptr) apply_input(*stale, Input::disconnect);
  return stale != nullptr;
}

void Cm::on_request(const Path& path, const Mad& request) {
  Connection incoming{.path = path};
  read_request(request, incoming);
  if (!incoming.remote_id || handle_duplicate_request(incoming, request)) return;
  if (!incoming.is_sidr) {
    if (CmReq::TransportServiceType::get(request.view<CmReq>()) != CmReq::kReliableConnection) {
      return delegate_.send(path, make_stateless_rej(request, CmRej::kInvalidTransportType));
    }
    if (disconnect_stale(incoming)) {
      return delegate_.send(path, make_stateless_rej(request, CmRej::kStaleConnection));
    }
    incoming.local.starting_psn = delegate_.generate_random() & kPsnMask;
  }

  Connection& connection = add_connection(incoming);
  const Admission admission = delegate_.on_request(connection, request);
  if (admission == Admission::accepted) {
    return set_state(connection, incoming.is_sidr ? State::sidr_req_rcvd : State::req_rcvd);
  }
  erase_if_finished(connection);
  if (admission == Admission::busy) return;
  delegate_.send(path, incoming.is_sidr ? make_sidr_rep(incoming, CmSidrRep::kNoSuchService)
                                        : make_stateless_rej(request, CmRej::kNoSuchService));
}

void Cm::on_first_rep(Connection& connection, const Mad& rep) {
  read_rep(rep.view<CmRep>(), connection);
  if (!disconnect_stale(connection)) {
    apply_input(connection, Input::rep, &rep);
    return;
  }
  // The owner receives the local REJ as if the peer had sent it.
  const Mad rej = make_stateless_rej(rep, CmRej::kStaleConnection);
  delegate_.send(connection.path, rej);
  apply_input(connection, Input::rej, &rej);
}

void Cm::on_mra(Connection& connection, const CmMra& mra) {
  const State acknowledged_state = mra.message == CmMra::kOfReq ? State::req_sent : State::rep_sent;
  if (connection.state != acknowledged_state || connection.service_timeout) return;
  connection.service_timeout =
      std::max(CmMra::ServiceTimeout::get(mra), connection.response_timeout);
  start_timer(connection);
}

Connection* Cm::find_connection(const Path& path, const Mad& mad) {
  const auto& ids = mad.view<CmIds>();
  // The peer aborted before it received the local communication ID.
  if (ids.header.attr_id == UMAD_CM_ATTR_REJ && !ids.remote_comm_id) {
    return find_by_remote_key({.remote_id = ids.local_comm_id, .path = path},
                              RemoteKey::Kind::comm_id);
  }
  const bool is_sidr = ids.header.attr_id == UMAD_CM_ATTR_SIDR_REP;
  const auto it = by_local_id_.find(is_sidr ? ids.local_comm_id : ids.remote_comm_id);
  if (it == by_local_id_.end()) return nullptr;
  Connection& connection = it->second;
  if (connection.state == State::idle || connection.is_sidr != is_sidr) return nullptr;
  if (ids.header.attr_id == UMAD_CM_ATTR_REP && connection.is_passive) return nullptr;
  // The sender's communication ID may be zero in a REJ.
  const bool is_from_other_peer = !is_sidr && ids.local_comm_id && connection.remote_id &&
                                  ids.local_comm_id != connection.remote_id;
  return is_from_other_peer ? nullptr : &connection;
}

// Without a response, the sender of a REP or a DREQ would retransmit it.
void Cm::respond_without_connection(const Path& path, const Mad& mad) {
  const auto& ids = mad.view<CmIds>();
  if (ids.header.attr_id == UMAD_CM_ATTR_REP) {
    delegate_.send(path, make_stateless_rej(mad, CmRej::kInvalidCommId));
  } else if (ids.header.attr_id == UMAD_CM_ATTR_DREQ) {
    delegate_.send(path, make_stateless_drep(ids));
  }
}

void Cm::receive(const Path& path, const Mad& mad) {
  if (!is_well_formed(mad)) return;
  const uint16_t message = mad.header().attr_id;
  if (is_connection_request(mad.header())) return on_request(path, mad);
  Connection* const connection = find_connection(path, mad);
  if (connection == nullptr) return respond_without_connection(path, mad);

  if (message == UMAD_CM_ATTR_MRA) return on_mra(*connection, mad.view<CmMra>());
  if (message == UMAD_CM_ATTR_REP && connection->state == State::req_sent) {
    return on_first_rep(*connection, mad);
  }
  // A DREQ proves that the REP arrived, even if the RTU was lost.
  if (message == UMAD_CM_ATTR_DREQ) establish(*connection);
  if (message == UMAD_CM_ATTR_SIDR_REP) read_sidr_rep(mad.view<CmSidrRep>(), *connection);
  for (const auto& [attribute, input] : kMessageInputs) {
    if (attribute == message) apply_input(*connection, input, &mad);
  }
}

}  // namespace madtun::rdmacm
