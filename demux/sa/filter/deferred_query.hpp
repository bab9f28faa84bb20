// Jobs that need SA responses before they can finish, such as filtering a tenant's query.
//
// Re-execution. A job is a plain function, Job::run, and is never suspended. It obtains each SA
// result from its DeferredQuery. On a cache miss the call sends the request and returns kPending.
// The function may continue with its other records, so that one run sends all requests that do not
// depend on each other. It then returns without side effects, and runs again FROM THE START when
// all responses have arrived. A result stays fixed until the job ends, so each run gets further
// than the previous one. The first run in which nothing is pending sends the response to the guest.
//
// A job is therefore correct only if:
//  - it has no side effects while DeferredQuery::is_pending() is true;
//  - it reads the VF's policy in each run, so that the current policy decides the response;
//  - it keeps no SaResult pointer from one run to the next.
//
// A caller first runs the function on get_cache_only_query(), which sends and stores nothing. If
// that run completes, the cache hit has allocated nothing; a coroutine would have allocated its
// frame. Otherwise it passes the function to start_job(). Jobs with an equal SaQuery share one
// request. A job lasts until the guest's timeout, which each retransmission restarts.
//
// Filtering a table takes router time even if the table is cached. So it is rate-limited and
// charged to the VF, and the router serves other guests between two tables.
//
// Bounds: kMaxJobsPerVf jobs for each VF, within its memory budget.
#pragma once

#include <expected>
#include <set>

#include "demux/sa/client/query_cache.hpp"
#include "demux/sa/client/sa_client.hpp"

namespace madtun {

// The value depends on an SA response, or on the VF's rate limit, and the job will run again.
struct Pending {};
inline constexpr std::unexpected<Pending> kPending{Pending{}};
template <class T>
using MaybePending = std::expected<T, Pending>;
using QueryResult = MaybePending<const SaResult*>;  // Never null, except from find_prefetched().

// The age up to which a cached result is accepted, and how long a new one stays in the cache.
struct Freshness {
  template <class Rep, class Period>
  explicit(false) Freshness(std::chrono::duration<Rep, Period> both)
      : max_age(both), lifetime(both) {}
  Freshness(Duration accepted_age, Duration cache_lifetime)
      : max_age(accepted_age), lifetime(cache_lifetime) {}

  Duration max_age, lifetime;
};

class DeferredQueries;

// One job's access to the SA. Each result stays fixed until the job ends, unless a call requires a
// newer one: `max_age` applies to a result's age at the start of the job.
class DeferredQuery final : Timer {
 public:
  struct Job {
    // A retransmission is merged with the job. Any other request with the same TID replaces it.
    Requester from;
    Mad request{};
    Route route{};
    Milliseconds timeout{};
    std::function<void(DeferredQuery&)> run;
    // Called if the job cannot complete. The reason is no_response if a fetch_as_guest() timed out;
    // TransactionManager has then recorded a verdict for that request.
    std::function<void(Reason)> on_failure;
    size_t bytes = 0;         // The heap memory of `run` and `on_failure`.
    bool is_charged = false;  // It continues a request that passed the VF's rate limit.
  };

  static constexpr Duration kMaxPrefetchWait = 500ms;
  // The kernel discards a response after the wire timeout. OpenSM's queue is at most this long.
  static constexpr Milliseconds kPrefetchTimeout = 10s;

  DeferredQuery(DeferredQueries& owner, uint64_t id, Job job);

  Vf& get_vf() const { return *vf_; }
  const Job& get_job() const { return job_; }
  bool can_send() const { return id_ != 0; }
  const SaCostModel& get_cost_model() const;
  size_t count_jobs_of_vf() const;

  // Returns null on a cache miss, and sends no request.
  const SaResult* find_cached(const SaQuery& query, Duration max_age);
  // On a cache miss, sends the service's own request; any response other than a list of records
  // then fails the job. With `as_guest` it is sent as the guest's request, under the VF's rate
  // limit and window, and any response is returned. At most one such request can be in flight.
  QueryResult fetch(const SaQuery& query, Freshness freshness, bool as_guest = false);
  QueryResult fetch_as_guest(const SaQuery& query, Duration lifetime) {
    return fetch(query, lifetime, true);
  }
  // Sends `query` as the guest's request, to fill the cache. The job does not wait for it. The
  // guest never receives this response, so a hardened SA is sent the service's key.
  void prefetch(const SaQuery& query, Duration lifetime);
  // find_cached() that waits for a request in flight, for at most half of the guest's timeout and
  // until the request is kMaxPrefetchWait old. At most one such call can be pending.
  QueryResult find_prefetched(const SaQuery& query, Duration max_age);
  // Makes the job wait for DeferredQueries::resume_suspended_jobs(), within the same half of the
  // guest's timeout. Returns false if that has passed, or if anything is pending.
  bool try_suspend();
  // Erases the cache entry.
  void invalidate(const SaQuery& query);
  // Whether the path that `query` selects from `table` may have changed since the table was
  // fetched.
  bool is_invalidated(const SaQuery& query, const SaResult& table) const;

  // If either returns false, the job runs again when the VF's rate limit allows it.
  bool acquire_permit();
  bool charge_filtering(size_t bytes);

  bool is_charged() const { return is_charged_; }
  // The requests that this job has sent, without those that it shares with an earlier job.
  size_t get_request_count() const { return request_count_; }
  size_t get_prefetch_count() const { return prefetch_count_; }
  size_t get_pending_count() const { return pending_count_; }
  // If true, the job must return without side effects.
  bool is_pending() const { return pending_count_ != 0 || permit_ == Permit::requested; }

 private:
  friend class DeferredQueries;
  struct Request;
  enum class Permit : uint8_t { none, requested, granted };

  Time get_max_wait_time() const {
    return start_time_ + TransactionManager::get_wire_timeout(job_.timeout) / 2;
  }
  void update_timer() {
    set(std::min(deadline_, awaited_prefetch_ || is_suspended_ ? wait_deadline_ : kNever));
  }
  void replace_result(const SaQuery& query, SharedResult result);
  void wait_for(const std::shared_ptr<Request>& request);
  void on_expired() override;

  DeferredQueries* owner_;
  uint64_t id_;  // Zero for the cache-only query.
  Job job_;
  Vf* vf_ = nullptr;  // Valid during a run.
  Time start_time_;
  Time deadline_ = kNever;
  Time wait_deadline_;  // Of find_prefetched() or try_suspend().
  Time throttled_since_;
  MemoryLease lease_;
  BySaQuery<SharedResult> results_;             // Null while in flight, or if a prefetch failed.
  std::vector<SharedResult> replaced_results_;  // The current run may still point to them.
  std::vector<std::shared_ptr<Request>> in_flight_;
  std::shared_ptr<Request> guest_request_;     // The one from fetch_as_guest(), if any.
  std::shared_ptr<Request> awaited_prefetch_;  // The one from find_prefetched(), if any.
  size_t pending_count_ = 0;
  size_t request_count_ = 0;
  size_t prefetch_count_ = 0;
  Permit permit_ = Permit::none;
  bool is_charged_ = false;  // The VF is charged for a request of this job.
  bool is_suspended_ = false;
  bool is_dry_run_ = false;  // For `explain`.
  Reason failure_ = Reason::none;
  Event* event_ = nullptr;  // Of the guest's MAD, during the first run only.
  Verdict verdict_ = allow(Action::merge);
};

class DeferredQueries : public Component {
 public:
  static constexpr size_t kMaxJobsPerVf = 2048;

  DeferredQueries(const Context& context, TransactionManager& transaction_manager, SaClient& client,
                  SaQueryCache& cache)
      : Component(context),
        transaction_manager_(transaction_manager),
        client_(client),
        cache_(cache) {}

  // Returns `answer` if the first run completes. Otherwise returns `forward` if the job sent a
  // guest request, `merge` if not, or a refusal, after which neither function of `job` is called.
  Verdict start_job(Vf& vf, DeferredQuery::Job job, Event* event = nullptr);
  // Returns a query that reads the cache and sends nothing. A function that completes with it needs
  // no Job, and so no allocation.
  DeferredQuery& get_cache_only_query(Vf& vf, bool is_dry_run = false);
  // Returns true if `out` is a retransmission for a job, and restarts that job's timeout. Any other
  // job with the same TID fails as superseded.
  bool merge_retransmission(const Outbound& out) {
    return !by_guest_tid_.empty() && merge_or_replace_query(out);
  }

  void resume_suspended_jobs();

  // `port` went in or out of service. Erases all cache entries except the probes to other GUIDs. A
  // zero GUID erases those too.
  void on_fabric_changed(Guid port);
  void on_vf_removed(Vf& vf) override;
  void on_port_changed(PortChange change) override;

 private:
  friend class DeferredQuery;
  using Request = DeferredQuery::Request;
  using JobIdsByVf = std::map<VfId, std::set<uint64_t>>;  // No set is empty.

  bool merge_or_replace_query(const Outbound& out);
  void submit_request(DeferredQuery& deferred, const SaQuery& query, Duration lifetime,
                      bool as_guest);
  std::shared_ptr<Request> make_request(const DeferredQuery& deferred, const SaQuery& query,
                                        Duration lifetime);
  Verdict forward_request(const std::shared_ptr<Request>& request, Outbound& out);
  Verdict send_as_guest(DeferredQuery& deferred);
  void send_prefetch(DeferredQuery& deferred, const SaQuery& query, Duration lifetime);
  SharedResult make_result(const Request& request, const Mad& response, const Vf*& charged_vf);
  void on_response(const std::shared_ptr<Request>& request, const Mad* response, Reason failure);
  void deliver_result(DeferredQuery& deferred, const Request& request, const SharedResult& result,
                      Reason failure);
  void end_suspension(DeferredQuery& deferred);
  void extend_deadline(DeferredQuery& deferred);
  void run_job(DeferredQuery& deferred, Vf& vf);
  void resume_job(uint64_t id, DeferredQuery::Permit permit);
  DeferredQuery::Job remove_job(uint64_t id);
  void on_timeout(DeferredQuery& deferred);
  void resume_throttled_jobs();
  void on_deadline() override;
  bool is_busy() const { return busy_until_ > context_.now; }

  TransactionManager& transaction_manager_;
  SaClient& client_;
  SaQueryCache& cache_;
  DeferredQuery cache_only_{*this, 0, {}};
  uint64_t last_id_ = 0;
  std::unordered_map<uint64_t, DeferredQuery> jobs_;
  std::map<std::pair<AttachmentId, Tid>, uint64_t> by_guest_tid_;
  JobIdsByVf job_ids_;
  BySaQuery<std::shared_ptr<Request>> requests_{0, cache_.get_hasher()};  // In flight.
  std::deque<uint64_t> ready_ids_;
  std::set<uint64_t> suspended_ids_;
  JobIdsByVf throttled_;  // The jobs that wait for their VF's rate limit.
  VfId last_resumed_vf_{};
  Time busy_until_;
};

}  // namespace madtun
