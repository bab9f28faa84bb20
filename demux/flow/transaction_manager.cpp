#include "demux/flow/transaction_manager.hpp"

#include <algorithm>

#include "mad/sa.hpp"

namespace madtun {
namespace {

using Kind = Transaction::Kind;
using State = Transaction::State;

// Also compares the routes, since the guest's indexes may now map to other P_Keys and GIDs.
bool is_retransmission(const Transaction& previous, const Outbound& out) {
  Mad retry = out.mad;
  retry.header().tid = previous.request.header().tid;
  const Route& route = previous.route;
  return out.requester.method == previous.requester.method && out.route.pkey == route.pkey &&
         out.route.local == route.local && out.route.is_loopback == route.is_loopback &&
         std::ranges::equal(retry.bytes(), previous.request.bytes()) &&
         std::ranges::equal(to_bytes(out.requester.address), to_bytes(previous.requester.address));
}

// Ignores the partition: stock servers respond on P_Key index 0 regardless of the request's P_Key.
bool is_expected_sender(const Transaction& transaction, const Inbound& in) {
  const Route& request_route = transaction.route;
  const Route& response_route = in.route;
  const MadHeader& header = in.mad.header();
  if (request_route.is_loopback != response_route.is_loopback) return false;
  if (header.mgmt_class == UMAD_CLASS_SUBN_DIRECTED_ROUTE) return true;  // No source address.
  if (request_route.is_loopback) return true;
  // A request to the SA's well-known GID gets a response from the GID of the SA's port.
  const bool must_match_gid = request_route.peer.has_grh != 0 && !is_sa(header);
  return request_route.peer.lid == response_route.peer.lid &&
         (!must_match_gid || (request_route.peer.gid == response_route.peer.gid &&
                              request_route.local.vlan == response_route.local.vlan));
}

}  // namespace

Transaction& TransactionManager::open_transaction(const Transaction::Key& key,
                                                  const Requester& requester, const Route& route) {
  Transaction& transaction = table_.open(key);
  transaction.requester = requester;
  transaction.route = route;
  transaction.start_time = transaction.deadline = context_.now;
  return transaction;
}

Reason TransactionManager::check_capacity(const Vf& vf, uint32_t used_count, uint32_t quota,
                                          size_t bytes) const {
  if (!table_.has_capacity(used_count, quota)) return Reason::queue_full;
  return vf.memory->can_allocate(bytes) ? Reason::none : Reason::over_memory_budget;
}

Verdict TransactionManager::forward_request(Outbound& out, ReplyHandler on_reply) {
  const Transaction::Key key{static_cast<uint64_t>(out.requester.attachment), out.requester.tid,
                             out.mad.header().mgmt_class, Kind::guest};
  return start_request(out, key, std::move(on_reply));
}

Verdict TransactionManager::forward_shared_request(Outbound& out, uint64_t serial,
                                                   ReplyHandler on_reply) {
  return start_request(
      out, {Transaction::kSharedSender, Tid(serial), out.mad.header().mgmt_class, Kind::guest},
      std::move(on_reply));
}

Verdict TransactionManager::start_request(Outbound& out, const Transaction::Key& key,
                                          ReplyHandler on_reply) {
  // The kernel discards a late response, so a short timeout would let the VF avoid its cost.
  const RequestSize size = get_request_size(out.mad);
  const Milliseconds timeout =
      std::max<Milliseconds>(get_wire_timeout(out.timeout), size == RequestSize::single ? 0s : 1s);
  if (Transaction* previous = table_.find(key)) {
    if (previous->is_shared() || is_retransmission(*previous, out)) {
      out.event.wire = {Tid(previous->id), out.route.pkey};
      return merge_retry(out.vf, *previous, timeout);
    }
    // The guest has reused the TID, so a response to the previous request must not be delivered.
    table_.unindex_key(*previous);
    previous->requester.attachment = AttachmentId::none;
  }
  // The owner of `on_reply` holds state of about the size of a Transaction.
  const size_t bytes = (on_reply ? 2 : 1) * sizeof(Transaction) + out.mad.get_heap_size();
  Reason failure = check_capacity(out.vf, out.vf.flow.request_count, kMaxRequests, bytes);
  if (failure != Reason::none) return refuse_busy_if(failure);

  Transaction& transaction = open_transaction(key, out.requester, out.route);
  ++out.vf.flow.request_count;
  out.vf.memory->charge(transaction.charged_bytes = bytes);
  transaction.size = size;
  transaction.was_sent = false;
  transaction.timeout = timeout;
  transaction.request = out.mad;
  transaction.request.header().tid = Tid(transaction.id);
  transaction.extend_deadline(context_.now + get_transaction_lifetime(timeout));
  out.event.wire = {Tid(transaction.id), out.route.pkey};

  failure = send_or_enqueue(out.vf, transaction);
  out.event.is_queued = transaction.state == State::queued;
  if (failure == Reason::none) transaction.on_reply = std::move(on_reply);
  if (failure != Reason::none) finish_transaction(transaction, nullptr);
  return refuse_busy_if(failure);
}

Verdict TransactionManager::merge_retry(Vf& vf, Transaction& transaction, Milliseconds timeout) {
  transaction.timeout = timeout;
  transaction.extend_deadline(context_.now + get_transaction_lifetime(timeout));
  // A loopback request has no kernel timeout, so the retry ends the previous attempt.
  if (transaction.route.is_loopback && transaction.state == State::in_flight) {
    set_state(&vf, transaction, State::idle);
  }
  if (transaction.state == State::in_flight) transaction.has_pending_retry = true;
  if (transaction.state != State::idle) return allow(Action::merge);
  return refuse_busy_if(send_or_enqueue(vf, transaction), Action::merge);
}

Reason TransactionManager::send_or_enqueue(Vf& vf, Transaction& transaction) {
  if (vf.flow.queued_requests.empty() && scheduler_.can_send_request(vf)) {
    return send_attempt(&vf, transaction);
  }
  set_state(&vf, transaction, State::queued);
  return Reason::none;
}

Reason TransactionManager::send_attempt(Vf* vf, Transaction& transaction) {
  const Reason failure = transmit(transaction.route, transaction.request, transaction.timeout,
                                  transaction.requester.vf);
  transaction.send_time = context_.now;
  transaction.was_sent = true;
  set_state(vf, transaction, failure == Reason::none ? State::in_flight : State::idle);
  if (vf != nullptr) vf->charge_rate(context_.now);  // A failed send also costs kernel time.
  if (failure == Reason::none)
    transaction.extend_deadline(context_.now + get_transaction_lifetime(transaction.timeout));
  return failure;
}

void TransactionManager::send_queued_request(Vf& vf) {
  Transaction& transaction = *table_.find(vf.flow.queued_requests.front());
  const bool is_first_attempt = !transaction.was_sent;  // A retry has the verdict `merge`.
  const Reason failure = send_attempt(&vf, transaction);
  if (failure != Reason::none || is_first_attempt)
    record_request_verdict(transaction, drop_if(failure), /*was_queued=*/true);
  if (failure != Reason::none) finish_transaction(transaction, nullptr);
}

// If `vf` may no longer send the request, fails the transaction, delivers a refusal to the guest
// and returns false.
bool TransactionManager::revalidate_request(Vf& vf, Transaction& transaction) {
  Outbound out{vf, transaction.requester, transaction.timeout, transaction.request,
               transaction.route};
  Verdict verdict = recheck_admission_(out);
  transaction.route = out.route;
  if (!verdict.is_failure()) return true;
  if (verdict.action == Action::refuse && !transaction.is_shared()) {
    Mad refusal = transaction.request;
    refusal.header().method = transaction.requester.method;
    refusal.convert_to_response(verdict.status);
    (void)deliver_response(transaction.requester, refusal);
  } else {
    verdict = drop(verdict.reason);
  }
  fail_transaction(transaction, verdict);
  return false;
}

// All state changes pass through here, which keeps the VF's queue and window consistent with them.
void TransactionManager::set_state(Vf* vf, Transaction& transaction, State state) {
  const State previous_state = std::exchange(transaction.state, state);
  if (transaction.key.kind != Kind::guest) return;
  if (previous_state == State::in_flight) scheduler_.leave_window(vf, transaction);
  if (vf == nullptr) return;
  std::deque<uint32_t>& queue = vf->flow.queued_requests;
  if (previous_state == State::queued) {
    queue.erase(std::ranges::find(queue, transaction.id));
    vf->counters.record_queue_delay(transaction.enqueue_time, context_.now);
    transaction.start_time += context_.now - transaction.enqueue_time;
  }
  if (state == State::in_flight) scheduler_.enter_window(*vf, transaction);
  if (state != State::queued) return;
  transaction.enqueue_time = context_.now;
  queue.push_back(transaction.id);
  scheduler_.schedule_vf(*vf);
}

Transaction* TransactionManager::find_inbound_request(const Outbound& response) const {
  const MadHeader& header = response.mad.header();
  Transaction* const transaction = table_.find(get_low_half(header.tid));
  const bool is_match = transaction != nullptr && transaction->key.kind == Kind::inbound &&
                        transaction->requester.vf == response.vf.id &&
                        transaction->key.mgmt_class == header.mgmt_class;
  return is_match ? transaction : nullptr;
}

// The response is sent to the source of the request. The guest's destination address is ignored.
Verdict TransactionManager::forward_response(Outbound& out) {
  Transaction& transaction = *find_inbound_request(out);
  out.route = transaction.route;
  out.mad.header().tid = transaction.requester.tid;
  out.event.response_time = context_.now - transaction.start_time;
  finish_transaction(transaction, nullptr);
  return scheduler_.send_message(out);
}

void TransactionManager::send_sa_request(const InternalRequest& request, Milliseconds timeout,
                                         RetryPolicy retry_policy, ReplyHandler on_reply) {
  const Port& port = context_.port;
  const Route route{.peer = {.lid = port.sm_lid,
                             .qp = kGsiQp,
                             .sl = port.sm_sl,
                             .has_grh = bool{request.sgid},
                             .gid = request.dgid},
                    .pkey = context_.tables.get_pkey(kDefaultPartition),
                    .local = {request.sgid}};
  Transaction& transaction = open_transaction(
      {++internal_request_count_, {}, UMAD_CLASS_SUBN_ADM, Kind::internal}, {}, route);
  transaction.size = get_request_size(request.mad);
  transaction.timeout = timeout;
  transaction.retry_policy = std::move(retry_policy);
  transaction.on_reply = std::move(on_reply);
  transaction.request = request.mad;
  transaction.request.header().tid = Tid(transaction.id);
  transaction.request.view<SaHeader>().sm_key = request.key;
  // If the send fails, the request times out, so `on_reply` never runs inside this call.
  transaction.extend_deadline(context_.now + timeout);
  record_internal_send(route, transaction.request, send_attempt(nullptr, transaction));
}

Verdict TransactionManager::deliver_request(Vf& vf, AttachmentId attachment, Inbound& in) {
  MadHeader& header = in.mad.header();
  if (!header.expects_response()) return deliver(vf, attachment, in);

  const Peer& peer = in.route.peer;
  const uint64_t sender = IdHash()(peer.gid) ^ uint64_t { peer.lid.value() } << 48 ^
                          static_cast<uint64_t>(vf.id) << 16 ^ in.route.pkey.value();
  const Transaction::Key key{sender, header.tid, header.mgmt_class, Kind::inbound};
  Transaction* transaction = table_.find(key);
  if (transaction == nullptr || transaction->requester.vf != vf.id) {
    const size_t bytes = sizeof(Transaction);
    const Reason failure = check_capacity(vf, vf.flow.inbound_count, kMaxInboundRequests, bytes);
    if (failure != Reason::none) return refuse_busy_if(failure);
    transaction = &open_transaction(key, {.vf = vf.id, .tid = header.tid}, in.route);
    transaction->route.pkey = vf.pkeys.get_pkey(in.route.pkey.partition());
    ++vf.flow.inbound_count;
    vf.memory->charge(transaction->charged_bytes = bytes);
  }
  transaction->extend_deadline(context_.now + kInboundRequestTimeout);
  header.tid = Tid(transaction->id);
  return deliver(vf, attachment, in);
}

Verdict TransactionManager::match_response(Inbound& in, Transaction*& transaction) {
  const MadHeader& header = in.mad.header();
  Transaction* const match = table_.find(get_low_half(header.tid));
  if (match == nullptr || match->key.kind == Kind::inbound ||
      match->key.mgmt_class != header.mgmt_class) {
    return drop(Reason::unsolicited_response);
  }
  in.event.vf = context_.vfs.find(match->requester.vf);
  in.event.recipient = match->requester.attachment;
  in.event.is_internal = match->key.kind == Kind::internal;
  if (!is_expected_sender(*match, in)) {
    // The kernel has completed the request, so a retry needs a new send.
    if (match->state == State::in_flight && !match->route.is_loopback)
      set_state(in.event.vf, *match, State::idle);
    return drop(Reason::wrong_sender);
  }
  in.event.response_time = context_.now - match->start_time;
  transaction = match;
  return allow();
}

void TransactionManager::finish_transaction(Transaction& transaction, const Mad* response) {
  Vf* const vf = context_.vfs.find(transaction.requester.vf);
  if (vf != nullptr) {
    --(transaction.key.kind == Kind::inbound ? vf->flow.inbound_count : vf->flow.request_count);
    vf->memory->release(transaction.charged_bytes);
  }
  if (response != nullptr && is_sa(response->header())) {
    const Duration response_time = context_.now - transaction.send_time;
    cost_model_.record_response(transaction.size, *response, response_time);
    if (vf != nullptr) {
      const uint64_t cost =
          cost_model_.get_response_cost(transaction.size, *response, response_time);
      vf->charge_rate(context_.now, cost);
      vf->counters.sa_cost += 1 + cost;
    }
  }
  set_state(vf, transaction, State::idle);
  const ReplyHandler on_reply = std::move(transaction.on_reply);
  table_.close(transaction);
  if (on_reply) on_reply(response);
}

void TransactionManager::on_port_changed(PortChange change) {
  if (change != PortChange::wire_closed) return;
  table_.for_each([this](Transaction& transaction) {
    if (!transaction.route.is_loopback) on_wire_timeout(transaction.request);
  });
}

void TransactionManager::on_wire_timeout(const Mad& request) {
  Transaction* const transaction = table_.find(get_low_half(request.header().tid));
  if (transaction == nullptr || transaction->state != State::in_flight) return;
  Vf* const vf = context_.vfs.find(transaction->requester.vf);
  set_state(vf, *transaction, State::idle);
  Reason failure = Reason::none;
  if (transaction->key.kind == Kind::internal) {
    transaction->timeout = transaction->retry_policy(transaction->timeout);
    failure =
        transaction->timeout > 0ms ? send_attempt(nullptr, *transaction) : Reason::no_response;
  } else if (std::exchange(transaction->has_pending_retry, false) && vf != nullptr &&
             revalidate_request(*vf, *transaction)) {
    failure = send_or_enqueue(*vf, *transaction);
  }
  if (failure != Reason::none) fail_transaction(*transaction, drop(failure));
}

// Unless `was_queued`, the request already has a verdict, and this one is for the missing response.
void TransactionManager::record_request_verdict(const Transaction& transaction, Verdict verdict,
                                                bool was_queued) {
  Event event{.direction = was_queued ? Direction::out : Direction::in,
              .mad = &transaction.request,
              .vf = context_.vfs.find(transaction.requester.vf),
              .peer = transaction.route.peer,
              .local = transaction.route.local,
              .is_internal = transaction.key.kind == Kind::internal,
              .verdict = verdict,
              .attachment = transaction.requester.attachment};
  if (!was_queued || !verdict.is_failure())
    event.wire = {Tid(transaction.id), transaction.route.pkey};
  if (was_queued) event.queue_time = context_.now - transaction.enqueue_time;
  if (event.vf != nullptr) {
    event.guest = {transaction.requester.tid,
                   event.vf->pkeys.at(transaction.requester.address.pkey_index)};
  }
  context_.record_event(event);
}

void TransactionManager::fail_transaction(Transaction& transaction, Verdict verdict) {
  if (transaction.key.kind != Kind::inbound)
    record_request_verdict(transaction, verdict, transaction.state == State::queued);
  finish_transaction(transaction, nullptr);
}

void TransactionManager::on_timer_expired(Transaction& transaction) {
  if (transaction.deadline > context_.now) return transaction.set(transaction.deadline);
  const bool is_queued = transaction.state == State::queued;
  fail_transaction(transaction, drop(is_queued ? Reason::throttled : Reason::no_response));
}

void TransactionManager::on_vf_changed(const VfPolicy& /*previous*/, Vf& vf) {
  for (const uint32_t id : auto(vf.flow.queued_requests)) revalidate_request(vf, *table_.find(id));
}

// A request in flight stays open until its response or timeout, as it does in the kernel.
void TransactionManager::on_vf_removed(Vf& vf) {
  while (!vf.flow.queued_requests.empty()) {
    fail_transaction(*table_.find(vf.flow.queued_requests.front()), drop(Reason::guest_gone));
  }
}

}  // namespace madtun
