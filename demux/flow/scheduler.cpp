#include "demux/flow/scheduler.hpp"

namespace madtun {

Verdict Scheduler::send_message(Outbound& out) {
  Flow& flow = out.vf.flow;
  out.event.wire = {out.mad.header().tid, out.route.pkey};
  if (flow.queued_messages.empty() && flow.rate_limiter.is_allowed(context_.now)) {
    out.vf.charge_rate(context_.now);
    return refuse_busy_if(delivery_.transmit(out.route, out.mad, 0ms, out.vf.id));
  }
  if (flow.queued_messages.size() >= kMaxQueuedMessages) return drop(Reason::queue_full);
  const size_t bytes = sizeof(Flow::Message) + out.mad.get_heap_size();
  if (!out.vf.memory->can_allocate(bytes)) return drop(Reason::over_memory_budget);
  Event& event = out.event;
  flow.queued_messages.push_back({out.route, out.mad, MemoryLease(out.vf.memory, bytes),
                                  context_.now, event.attachment, event.guest, event.guest_id,
                                  event.wire_id});
  event.is_queued = true;
  schedule_vf(out.vf);
  return allow();
}

void Scheduler::send_queued_message(Vf& vf) {
  const Flow::Message& message = vf.flow.queued_messages.front();
  vf.counters.record_queue_delay(message.enqueue_time, context_.now);
  vf.charge_rate(context_.now);
  const Reason failure = delivery_.transmit(message.route, message.mad, 0ms, vf.id);
  record_verdict(vf, message, failure);
  vf.flow.queued_messages.pop_front();
}

void Scheduler::record_verdict(Vf& vf, const Flow::Message& message, Reason failure) {
  const Event::Side wire{message.mad.header().tid, message.route.pkey};
  context_.record_event({.direction = Direction::out,
                         .mad = &message.mad,
                         .vf = &vf,
                         .peer = message.route.peer,
                         .local = message.route.local,
                         .guest = message.guest,
                         .wire = failure == Reason::none ? std::optional(wire) : std::nullopt,
                         .verdict = drop_if(failure),
                         .attachment = message.attachment,
                         .guest_id = message.guest_id,
                         .wire_id = message.wire_id,
                         .queue_time = context_.now - message.enqueue_time});
}

void Scheduler::schedule_vf(Vf& vf) {
  if (!vf.flow.is_scheduled) scheduled_vfs_.push_back(vf.id);
  vf.flow.is_scheduled = true;
  if (!vf.flow.rate_limiter.is_allowed(context_.now))
    schedule_wakeup(vf.flow.rate_limiter.get_next_allowed_time());
  if (vf.flow.sa_busy_until > context_.now) schedule_wakeup(vf.flow.sa_busy_until);
}

void Scheduler::enter_window(Vf& vf, const Transaction& request) {
  ++in_flight_count_;
  ++vf.flow.in_flight_count;
  if (request.size == RequestSize::single) return;
  ++vf.flow.sa_search_count;
  const Duration lookup_delay = std::min(vf.get_send_duration(kLookupCost), kTableDelay);
  vf.flow.sa_busy_until =
      context_.now + (request.size == RequestSize::table ? kTableDelay : lookup_delay);
}

void Scheduler::leave_window(Vf* vf, const Transaction& request) {
  --in_flight_count_;
  if (!scheduled_vfs_.empty()) schedule_wakeup(context_.now);
  if (vf == nullptr) return;
  --vf->flow.in_flight_count;
  if (request.size != RequestSize::single && --vf->flow.sa_search_count == 0)
    vf->flow.sa_busy_until = {};
}

void Scheduler::on_vf_changed(const VfPolicy& previous, Vf& vf) {
  for (Flow::Message& message : std::exchange(vf.flow.queued_messages, {})) {
    Outbound out{vf, {vf.id}, 0ms, message.mad, message.route};
    if (const Verdict verdict = recheck_admission_(out); verdict.is_failure()) {
      record_verdict(vf, message, verdict.reason);
    } else {
      message.route = out.route;
      vf.flow.queued_messages.push_back(std::move(message));
    }
  }
  // Reset the rate limiter, so that a deficit from the previous rate does not delay sends.
  if (previous.rate != vf.policy.rate) vf.flow.rate_limiter.reset();
  if (vf.flow.is_scheduled) schedule_wakeup(context_.now);
}

void Scheduler::on_vf_removed(Vf& vf) {
  for (const auto& message : vf.flow.queued_messages)
    record_verdict(vf, message, Reason::guest_gone);
}

// Sends one MAD per scheduled VF, round-robin, until no VF can send.
void Scheduler::on_deadline() {
  for (size_t blocked_count = 0; blocked_count < scheduled_vfs_.size();) {
    Vf* const vf = context_.vfs.find(scheduled_vfs_.front());
    scheduled_vfs_.pop_front();
    if (vf == nullptr) continue;
    Flow& flow = vf->flow;
    flow.is_scheduled = false;
    const bool has_message =
        !flow.queued_messages.empty() && flow.rate_limiter.is_allowed(context_.now);
    const bool has_request = !flow.queued_requests.empty() && can_send_request(*vf);
    if (has_message) {
      send_queued_message(*vf);
    } else if (has_request) {
      send_queued_request_(*vf);
    }
    const bool has_backlog = !flow.queued_requests.empty() || !flow.queued_messages.empty();
    if (has_backlog) schedule_vf(*vf);
    blocked_count = has_message || has_request || !has_backlog ? 0 : blocked_count + 1;
  }
}

}  // namespace madtun
