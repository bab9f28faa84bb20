#include "demux/sa/filter/deferred_query.hpp"

#include "demux/sa/client/round_robin.hpp"

namespace madtun {

constexpr size_t kBytesPerResult = 768;  // Includes the request while it is in flight.

static void erase_job_id(std::map<VfId, std::set<uint64_t>>& ids, VfId vf, uint64_t id) {
  const auto it = ids.find(vf);
  if (it != ids.end() && it->second.erase(id) != 0 && it->second.empty()) ids.erase(it);
}

struct DeferredQuery::Request {
  uint64_t serial;
  SaQuery query;
  Time request_time;
  Duration lifetime;
  VfId sender;
  std::set<uint64_t> waiters{};
};

DeferredQuery::DeferredQuery(DeferredQueries& owner, uint64_t id, Job job)
    : Timer(owner.context_.timers),
      owner_(&owner),
      id_(id),
      job_(std::move(job)),
      start_time_(owner.context_.now),
      results_(0, owner.cache_.get_hasher()) {}

void DeferredQuery::on_expired() { owner_->on_timeout(*this); }

const SaCostModel& DeferredQuery::get_cost_model() const {
  return owner_->transaction_manager_.get_cost_model();
}

size_t DeferredQuery::count_jobs_of_vf() const {
  const auto it = owner_->job_ids_.find(vf_->id);
  return it != owner_->job_ids_.end() ? it->second.size() : 0;
}

void DeferredQuery::replace_result(const SaQuery& query, SharedResult result) {
  if (SharedResult previous = std::exchange(results_[query], std::move(result)))
    replaced_results_.push_back(std::move(previous));
}

void DeferredQuery::wait_for(const std::shared_ptr<Request>& request) {
  replace_result(request->query, nullptr);
  request->waiters.insert(id_);
  in_flight_.push_back(request);
}

const SaResult* DeferredQuery::find_cached(const SaQuery& query, Duration max_age) {
  if (can_send()) {
    const auto it = results_.find(query);
    if (it != results_.end() && (!it->second || it->second->receive_time + max_age >= start_time_))
      return it->second.get();
  }
  const SharedResult* const result = owner_->cache_.find(query, max_age);
  if (result == nullptr) return nullptr;
  if (can_send()) replace_result(query, *result);
  return result->get();
}

QueryResult DeferredQuery::fetch(const SaQuery& query, Freshness freshness, bool as_guest) {
  if (const SaResult* result = find_cached(query, freshness.max_age)) return result;
  if (can_send()) {
    const auto it = results_.find(query);
    if (it != results_.end() && !it->second) return kPending;  // Already in flight.
  }
  ++pending_count_;
  if (can_send()) owner_->submit_request(*this, query, freshness.lifetime, as_guest);
  return kPending;
}

void DeferredQuery::prefetch(const SaQuery& query, Duration lifetime) {
  if (can_send()) owner_->send_prefetch(*this, query, lifetime);
}

QueryResult DeferredQuery::find_prefetched(const SaQuery& query, Duration max_age) {
  const SaResult* const result = find_cached(query, max_age);
  if (result != nullptr || !can_send() || results_.contains(query)) return result;
  const auto it = owner_->requests_.find(query);
  if (it == owner_->requests_.end()) return nullptr;
  wait_deadline_ = std::min(it->second->request_time + kMaxPrefetchWait, get_max_wait_time());
  if (wait_deadline_ <= owner_->context_.now) return nullptr;
  awaited_prefetch_ = it->second;
  wait_for(awaited_prefetch_);
  ++pending_count_;
  update_timer();
  return kPending;
}

bool DeferredQuery::try_suspend() {
  if (!can_send() || is_pending() || get_max_wait_time() <= owner_->context_.now) return false;
  is_suspended_ = true;
  owner_->suspended_ids_.insert(id_);
  ++pending_count_;
  wait_deadline_ = get_max_wait_time();
  update_timer();
  return true;
}

void DeferredQuery::invalidate(const SaQuery& query) {
  if (can_send()) return owner_->cache_.erase(query);
  ++pending_count_;  // Forces another run, with a query that can modify the cache.
}

bool DeferredQuery::is_invalidated(const SaQuery& query, const SaResult& table) const {
  return owner_->cache_.is_invalidated(query, table.request_time);
}

bool DeferredQuery::acquire_permit() {
  if (permit_ == Permit::none) {
    const bool is_allowed = vf_->flow.rate_limiter.is_allowed(owner_->context_.now) &&
                            !owner_->is_busy() && !owner_->throttled_.contains(vf_->id);
    permit_ = is_allowed ? Permit::granted : Permit::requested;
  }
  return permit_ == Permit::granted;
}

// `now` is constant during a batch of MADs, so `now` + 1 us defers other tables to the next batch.
bool DeferredQuery::charge_filtering(size_t bytes) {
  const uint64_t cost = get_filtering_cost(bytes);
  if (cost == 0) return true;
  if (!is_charged_ && !acquire_permit()) return false;
  if (is_dry_run_) return true;
  vf_->charge_rate(owner_->context_.now, cost);
  owner_->busy_until_ = owner_->context_.now + 1us;
  return true;
}

std::shared_ptr<DeferredQuery::Request> DeferredQueries::make_request(const DeferredQuery& deferred,
                                                                      const SaQuery& query,
                                                                      Duration lifetime) {
  return std::make_shared<Request>(
      Request{++last_id_, query, context_.now, lifetime, deferred.vf_->id});
}

void DeferredQueries::submit_request(DeferredQuery& deferred, const SaQuery& query,
                                     Duration lifetime, bool as_guest) {
  std::shared_ptr<Request>& slot = requests_[query];
  const bool is_new = !slot;
  if (is_new) slot = make_request(deferred, query, lifetime);
  const std::shared_ptr<Request> request = slot;
  deferred.request_count_ += is_new;
  deferred.wait_for(request);
  if (as_guest) {
    deferred.guest_request_ = request;
    const Verdict verdict = send_as_guest(deferred);
    if (verdict.action != Action::merge) deferred.verdict_ = verdict;
    deferred.is_charged_ |= verdict.action == Action::forward;
    deferred.failure_ = verdict.reason;
    if (verdict.is_failure() && is_new) requests_.erase(query);
  } else if (is_new) {
    deferred.is_charged_ = true;
    // An error status must not be treated as an empty table.
    const auto on_reply = [this, request](const Mad* response) {
      on_response(request, is_conclusive(response) ? response : nullptr, Reason::sa_silent);
    };
    // With the key, the table of all groups has a record for each member instead of each group.
    SaRequestOptions options;
    if (context_.sa_trust.is_hardened != true && query == SaQuery::make_table(0, McMemberRecord()))
      options.sm_key = 0;
    client_.enqueue_request({.mad = query.to_mad(),
                             .on_response = on_reply,
                             .charged_vf = deferred.vf_->id,
                             .is_needed = [request] { return !request->waiters.empty(); },
                             .is_shared = query.owner == VfId::none,
                             .options = options});
  }
}

Verdict DeferredQueries::forward_request(const std::shared_ptr<Request>& request, Outbound& out) {
  return transaction_manager_.forward_shared_request(
      out, request->serial, [this, request](const Mad* response) {
        on_response(request, response, Reason::no_response);
      });
}

// Sharing an in-flight request counts as a retransmission of it, so it is resent if it times out.
Verdict DeferredQueries::send_as_guest(DeferredQuery& deferred) {
  const DeferredQuery::Job& job = deferred.job_;
  const std::shared_ptr<Request> request = deferred.guest_request_;
  Mad mad = request->query.to_mad();
  Outbound out{*context_.vfs.find(job.from.vf), job.from, job.timeout, mad, job.route};
  const Verdict verdict = forward_request(request, out);
  if (deferred.event_ != nullptr) {
    deferred.event_->wire = out.event.wire;
    deferred.event_->is_queued = out.event.is_queued;
  }
  return verdict;
}

void DeferredQueries::send_prefetch(DeferredQuery& deferred, const SaQuery& query,
                                    Duration lifetime) {
  if (requests_.contains(query)) return;
  const std::shared_ptr<Request> request = make_request(deferred, query, lifetime);
  Mad mad = query.to_mad();
  if (context_.sa_trust.is_hardened == true) mad.view<SaHeader>().sm_key = context_.get_sa_key();
  Outbound out{*deferred.vf_, deferred.job_.from, DeferredQuery::kPrefetchTimeout, mad,
               deferred.job_.route};
  ++deferred.prefetch_count_;
  if (!forward_request(request, out).is_failure()) requests_.emplace(query, request);
}

// The result is charged to the first waiting VF whose memory budget allows it. If no job waits for
// it, it is charged to its sender, so that a late response still serves the next query.
SharedResult DeferredQueries::make_result(const Request& request, const Mad& response,
                                          const Vf*& charged_vf) {
  const size_t bytes = SaResult::estimate_bytes(response);
  const auto try_charge = [&](VfId vf) {
    charged_vf = context_.vfs.find(vf);
    return charged_vf != nullptr && charged_vf->memory->can_allocate(bytes);
  };
  const auto try_charge_job = [&](uint64_t id) { return try_charge(jobs_.at(id).job_.from.vf); };
  if (request.waiters.empty() ? !try_charge(request.sender)
                              : std::ranges::none_of(request.waiters, try_charge_job))
    return nullptr;
  return std::make_shared<SaResult>(request.query, response, request.request_time, context_.now,
                                    MemoryLease(charged_vf->memory, bytes));
}

void DeferredQueries::on_response(const std::shared_ptr<Request>& request, const Mad* response,
                                  Reason failure) {
  SharedResult result;
  const Vf* charged_vf = nullptr;
  if (response != nullptr) {
    result = make_result(*request, *response, charged_vf);
    failure = Reason::over_memory_budget;
  }
  for (const uint64_t id : std::exchange(request->waiters, {}))
    deliver_result(jobs_.at(id), *request, result, failure);

  const auto current = requests_.find(request->query);
  if (current == requests_.end() || current->second != request) return;  // Invalidated.
  requests_.erase(current);
  if (result && is_conclusive(response))
    cache_.insert(request->query, result, request->lifetime, *charged_vf);
}

void DeferredQueries::deliver_result(DeferredQuery& deferred, const Request& request,
                                     const SharedResult& result, Reason failure) {
  deferred.results_[request.query] = result;
  if (deferred.guest_request_.get() == &request) deferred.guest_request_.reset();
  if (deferred.awaited_prefetch_.get() == &request) {
    deferred.awaited_prefetch_.reset();
  } else if (!result) {
    deferred.failure_ = failure;
  }
  if (--deferred.pending_count_ == 0 || deferred.failure_ != Reason::none)
    ready_ids_.push_back(deferred.id_);
  schedule_wakeup(context_.now);
}

void DeferredQueries::end_suspension(DeferredQuery& deferred) {
  suspended_ids_.erase(deferred.id_);
  deferred.is_suspended_ = false;
  if (--deferred.pending_count_ == 0) ready_ids_.push_back(deferred.id_);
  schedule_wakeup(context_.now);
}

void DeferredQueries::resume_suspended_jobs() {
  while (!suspended_ids_.empty()) end_suspension(jobs_.at(*suspended_ids_.begin()));
}

void DeferredQueries::on_vf_removed(Vf& vf) {
  while (job_ids_.contains(vf.id))
    remove_job(*job_ids_.at(vf.id).begin()).on_failure(Reason::guest_gone);
}

// An in-flight response still reaches its waiting jobs, but is not shared further or cached.
void DeferredQueries::on_port_changed(PortChange /*change*/) {
  cache_.erase_if([](const SaQuery&) { return true; });
  requests_.clear();
}

void DeferredQueries::on_fabric_changed(Guid port) {
  cache_.erase_if([port](const SaQuery& query) {
    const bool is_probe = query.owner == VfId::none && query.method == UMAD_METHOD_GET &&
                          query.has_components(PathRecord::kSgid | PathRecord::kDgid);
    return !is_probe || !port || query.get_path().dgid.guid == port;
  });
  requests_.clear();
}

DeferredQuery& DeferredQueries::get_cache_only_query(Vf& vf, bool is_dry_run) {
  cache_only_.vf_ = &vf;
  cache_only_.pending_count_ = 0;
  cache_only_.permit_ = DeferredQuery::Permit::none;
  cache_only_.is_charged_ = false;
  cache_only_.is_dry_run_ = is_dry_run;
  return cache_only_;
}

bool DeferredQueries::merge_or_replace_query(const Outbound& out) {
  const auto it = by_guest_tid_.find({out.requester.attachment, out.requester.tid});
  if (it == by_guest_tid_.end()) return false;
  DeferredQuery& deferred = jobs_.at(it->second);
  if (!std::ranges::equal(out.mad.bytes(), deferred.job_.request.bytes())) {
    remove_job(it->second).on_failure(Reason::superseded);
    return false;
  }
  deferred.job_.timeout = out.timeout;
  extend_deadline(deferred);
  if (deferred.guest_request_) (void)send_as_guest(deferred);
  return true;
}

void DeferredQueries::extend_deadline(DeferredQuery& deferred) {
  deferred.deadline_ =
      context_.now + TransactionManager::get_transaction_lifetime(deferred.job_.timeout);
  deferred.update_timer();
}

Verdict DeferredQueries::start_job(Vf& vf, DeferredQuery::Job job, Event* event) {
  if (job_ids_.contains(vf.id) && job_ids_.at(vf.id).size() >= kMaxJobsPerVf)
    return refuse_busy_if(Reason::queue_full);
  job.bytes += 2 * sizeof(DeferredQuery);
  if (!vf.memory->can_allocate(job.bytes)) return refuse_busy_if(Reason::over_memory_budget);
  const uint64_t id = ++last_id_;
  job_ids_[vf.id].insert(id);
  if (job.from.attachment != AttachmentId::none)
    by_guest_tid_[{job.from.attachment, job.from.tid}] = id;
  DeferredQuery& deferred = jobs_.try_emplace(id, *this, id, std::move(job)).first->second;
  deferred.lease_ = {vf.memory, 0};
  deferred.event_ = event;
  deferred.is_charged_ = deferred.job_.is_charged;
  run_job(deferred, vf);
  deferred.event_ = nullptr;
  const Verdict verdict = deferred.is_pending() ? deferred.verdict_ : allow(Action::answer);
  if (deferred.is_pending() && !verdict.is_failure()) {
    extend_deadline(deferred);
  } else {
    remove_job(id);
  }
  return verdict;
}

void DeferredQueries::run_job(DeferredQuery& deferred, Vf& vf) {
  deferred.vf_ = &vf;
  deferred.in_flight_.clear();
  deferred.job_.run(deferred);
  deferred.replaced_results_.clear();
  deferred.lease_.resize(deferred.job_.bytes + deferred.results_.size() * kBytesPerResult);
  if (deferred.pending_count_ == 0 && deferred.is_pending()) {
    throttled_[vf.id].insert(deferred.id_);
    deferred.throttled_since_ = context_.now;
    schedule_wakeup(
        std::max({vf.flow.rate_limiter.get_next_allowed_time(), busy_until_, context_.now}));
  }
}

void DeferredQueries::resume_job(uint64_t id, DeferredQuery::Permit permit) {
  const auto it = jobs_.find(id);
  if (it == jobs_.end()) return;
  DeferredQuery& deferred = it->second;
  deferred.permit_ = permit;
  if (deferred.failure_ == Reason::none)
    run_job(deferred, *context_.vfs.find(deferred.job_.from.vf));
  if (const Reason failure = deferred.failure_; failure != Reason::none)
    return remove_job(id).on_failure(failure);
  if (!deferred.is_pending()) remove_job(id);
}

DeferredQuery::Job DeferredQueries::remove_job(uint64_t id) {
  auto node = jobs_.extract(id);
  for (const auto& request : node.mapped().in_flight_) request->waiters.erase(id);
  DeferredQuery::Job job = std::move(node.mapped().job_);
  const auto it = by_guest_tid_.find({job.from.attachment, job.from.tid});
  if (it != by_guest_tid_.end() && it->second == id) by_guest_tid_.erase(it);
  erase_job_id(job_ids_, job.from.vf, id);
  erase_job_id(throttled_, job.from.vf, id);
  suspended_ids_.erase(id);
  return job;
}

void DeferredQueries::on_timeout(DeferredQuery& deferred) {
  if (deferred.is_suspended_ && deferred.wait_deadline_ <= context_.now) end_suspension(deferred);
  if (deferred.awaited_prefetch_ && deferred.wait_deadline_ <= context_.now) {
    const std::shared_ptr<Request> request = deferred.awaited_prefetch_;
    request->waiters.erase(deferred.id_);
    deliver_result(deferred, *request, nullptr, Reason::none);
  }
  if (context_.now < deferred.deadline_) return deferred.update_timer();
  Reason reason = deferred.pending_count_ == 0 ? Reason::queue_full : Reason::sa_silent;
  if (deferred.guest_request_) reason = Reason::no_response;
  remove_job(deferred.id_).on_failure(reason);
}

// Resumes one job of each VF whose rate limit allows it, in round-robin order.
void DeferredQueries::resume_throttled_jobs() {
  VfId vf = last_resumed_vf_;
  for (size_t count = throttled_.size(); count > 0 && !throttled_.empty(); --count) {
    const auto queue = select_round_robin(throttled_, vf);
    vf = queue->first;
    const Time time =
        std::max(busy_until_, context_.vfs.find(vf)->flow.rate_limiter.get_next_allowed_time());
    schedule_wakeup(std::max(time, context_.now));
    if (time > context_.now) continue;
    last_resumed_vf_ = vf;
    const uint64_t id = *queue->second.begin();
    erase_job_id(throttled_, vf, id);
    context_.vfs.find(vf)->counters.record_queue_delay(jobs_.at(id).throttled_since_, context_.now);
    resume_job(id, DeferredQuery::Permit::granted);
  }
}

void DeferredQueries::on_deadline() {
  while (!ready_ids_.empty() && !is_busy()) {
    const uint64_t id = ready_ids_.front();
    ready_ids_.pop_front();
    resume_job(id, DeferredQuery::Permit::none);
  }
  if (!ready_ids_.empty()) schedule_wakeup(busy_until_);
  resume_throttled_jobs();
}

}  // namespace madtun
