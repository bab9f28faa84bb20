#include "demux/sa/client/sa_client.hpp"

#include "demux/sa/client/round_robin.hpp"

namespace madtun {

void SaClient::enqueue_request(Request request) {
  std::deque<Request>& unsent = queues_[request.charged_vf].unsent;
  unsent.insert(request.is_shared ? unsent.begin() : unsent.end(), std::move(request));
  schedule_wakeup(context_.now);
}

Future<std::optional<Mad>> SaClient::send_request(const Mad& mad, VfId charged_vf,
                                                  const SaRequestOptions& options) {
  Future<std::optional<Mad>> future(context_.timers);
  const auto promise = future.get_promise();
  const auto set_result = [promise](const Mad* response) {
    promise.set_value(response != nullptr ? std::optional(*response) : std::nullopt);
  };
  enqueue_request({.mad = mad,
                   .on_response = set_result,
                   .charged_vf = charged_vf,
                   .is_cancelled = [promise] { return promise.is_cancelled(); },
                   .options = options});
  return future;
}

void SaClient::send_without_waiting(const Mad& mad) {
  transaction_manager_.send_sa_request({mad, context_.get_sa_key()}, kFirstTimeout,
                                       [](Milliseconds) { return 0ms; }, {});
}

// The windows do not apply to housekeeping, whose Tasks bound their own outstanding requests.
bool SaClient::can_send(VfId charged_vf, const Queue& queue) const {
  if (queue.unsent.empty()) return false;
  return charged_vf == VfId::none ||
         (outstanding_count_ < kPortWindow && queue.outstanding_count < kVfWindow &&
          !queue.has_outstanding_table);
}

// Sends one request from each queue, round-robin, until no queue can send.
void SaClient::on_deadline() {
  std::erase_if(queues_, [](const auto& entry) {
    return entry.second.unsent.empty() && entry.second.outstanding_count == 0;
  });
  VfId vf_id = last_served_vf_;
  for (size_t skipped_count = 0; skipped_count++ < queues_.size();) {
    auto& [next_vf_id, queue] = *select_round_robin(queues_, vf_id);
    vf_id = next_vf_id;
    if (!can_send(vf_id, queue)) continue;
    Request request = std::move(queue.unsent.front());
    queue.unsent.pop_front();
    transmit_request(queue, std::move(request));
    last_served_vf_ = vf_id;
    skipped_count = 0;
  }
}

void SaClient::transmit_request(Queue& queue, Request request) {
  if (request.is_needed && !request.is_needed()) return request.on_response(nullptr);
  if (!request.is_cancelled) request.is_cancelled = [] { return false; };
  if (request.is_cancelled()) return;
  const SaRequestOptions& options = request.options;
  const RequestSize size = get_request_size(request.mad);
  ++outstanding_count_;
  ++queue.outstanding_count;
  queue.has_outstanding_table |= size == RequestSize::table;

  const auto is_overdue = std::make_shared<bool>();
  const auto get_next_timeout =
      [this, is_overdue, is_housekeeping = request.charged_vf == VfId::none && !options.sm_key,
       is_needed = std::move(request.is_needed), is_cancelled = request.is_cancelled,
       retry_count = options.retry_count](Milliseconds last_timeout) mutable -> Milliseconds {
    if (is_cancelled()) return 0ms;
    if (is_housekeeping && retry_count > 0 && !std::exchange(*is_overdue, true)) {
      ++overdue_count_;
      trust_detector_.request_ping();
    }
    if (!is_needed) return retry_count-- > 0 ? last_timeout : 0ms;
    const Duration timeout =
        apply_jitter(std::min(2 * last_timeout, kMaxTimeout), context_.delegate.generate_random());
    return is_needed() ? std::chrono::ceil<Milliseconds>(timeout) : 0ms;
  };
  const uint64_t sm_key = options.sm_key.value_or(context_.get_sa_key());
  const auto complete_request = [this, &queue, size, is_overdue, vf_id = request.charged_vf,
                                 send_time = context_.now, is_cancelled = request.is_cancelled,
                                 is_untrusted = sm_key == 0 && !is_allowed_untrusted(request.mad),
                                 handler = std::move(request.on_response)](const Mad* response) {
    --outstanding_count_;
    --queue.outstanding_count;
    if (size == RequestSize::table) queue.has_outstanding_table = false;
    if (*is_overdue) --overdue_count_;
    const Duration latency = context_.now - send_time;
    // A table's latency is mostly its own cost.
    if (response != nullptr && size != RequestSize::table) {
      first_timeout_ =
          std::clamp(std::chrono::ceil<Milliseconds>(2 * latency), kFirstTimeout, kMaxTimeout);
    }
    if (Vf* const vf = context_.vfs.find(vf_id)) {
      const SaCostModel& model = transaction_manager_.get_cost_model();
      const uint64_t cost =
          1 + (response != nullptr ? model.get_response_cost(size, *response, latency) : 0);
      vf->charge_rate(context_.now, cost);
      vf->counters.sa_cost += cost;
    }
    // The response to a cancelled request may be from the previous SM.
    if (response != nullptr && is_untrusted && !is_cancelled()) trust_detector_.mark_not_hardened();
    schedule_wakeup(context_.now);
    handler(response);
  };
  transaction_manager_.send_sa_request({request.mad, sm_key, options.sgid, options.dgid},
                                       std::max(first_timeout_, options.min_timeout),
                                       get_next_timeout, complete_request);
}

}  // namespace madtun
