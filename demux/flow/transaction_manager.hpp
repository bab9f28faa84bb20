// Extends MadDelivery with requests and responses. It assigns each request a wire TID, matches
// responses to requests, and times transactions out. A transaction is a request from a guest, from
// the service, or to a guest.
//
// madtun does not retry on behalf of a guest. If a guest retries while the previous attempt is in
// flight, the retry is sent with the same TID when that attempt times out. A slow peer therefore
// receives no more attempts than it would from the guest directly.
//
// A request can be queued after its admission. It is checked again whenever its VF changes: if it
// passes it keeps its queue position, and otherwise it gets a failure verdict.
#pragma once

#include "demux/flow/scheduler.hpp"

namespace madtun {

class TransactionManager : public MadDelivery {
 public:
  // Both limits are per VF.
  static constexpr uint32_t kMaxRequests = 2048, kMaxInboundRequests = 256;
  static constexpr Milliseconds kMaxTimeout = 30s;
  static constexpr Duration kInboundRequestTimeout = 20s;

  // A request from the service to the SA.
  struct InternalRequest {
    const Mad& mad;
    uint64_t key = 0;
    Gid sgid{}, dgid{};  // The request has a GRH if `sgid` is not zero.
  };

  // Returns the wire timeout of one attempt for the timeout that a guest requested. A request with
  // a zero timeout is tracked too, since it may change state at the responder.
  static Milliseconds get_wire_timeout(Milliseconds requested) {
    return requested > 0ms ? std::min(requested, kMaxTimeout) : 1s;
  }
  // Returns how long the transaction remains open for a retry from the guest.
  static Duration get_transaction_lifetime(Milliseconds requested) {
    return get_wire_timeout(requested) + 250ms;
  }

  TransactionManager(const Context& context, AdmissionCheck recheck_admission)
      : MadDelivery(context), recheck_admission_(std::move(recheck_admission)) {}

  // If the verdict is `forward`, `on_reply` is called exactly once, and never inside this call.
  Verdict forward_request(Outbound& out, ReplyHandler on_reply = {});
  // The VF is charged for the request, and later calls with the same `serial` merge with it. The
  // response is passed only to `on_reply`.
  Verdict forward_shared_request(Outbound& out, uint64_t serial, ReplyHandler on_reply);
  void send_sa_request(const InternalRequest& request, Milliseconds timeout,
                       RetryPolicy retry_policy, ReplyHandler on_reply);
  // Finds the transaction of the response `in`. Call finish_transaction() after handling it.
  Verdict match_response(Inbound& in, Transaction*& transaction);
  void finish_transaction(Transaction& transaction, const Mad* response);
  void on_wire_timeout(const Mad& request);

  // These three handle a request to a guest, and the guest's response.
  Verdict deliver_request(Vf& vf, AttachmentId attachment, Inbound& in);
  Transaction* find_inbound_request(const Outbound& response) const;
  Verdict forward_response(Outbound& out);

  void on_vf_changed(const VfPolicy& previous, Vf& vf) override;
  void on_vf_removed(Vf& vf) override;
  void on_port_changed(PortChange change) override;

  Scheduler& get_scheduler() { return scheduler_; }
  SaCostModel& get_cost_model() { return cost_model_; }
  size_t get_transaction_count() const { return table_.size(); }

 private:
  Transaction& open_transaction(const Transaction::Key& key, const Requester& requester,
                                const Route& route);
  Reason check_capacity(const Vf& vf, uint32_t used_count, uint32_t quota, size_t bytes) const;
  Verdict start_request(Outbound& out, const Transaction::Key& key, ReplyHandler on_reply);
  Verdict merge_retry(Vf& vf, Transaction& transaction, Milliseconds timeout);
  Reason send_or_enqueue(Vf& vf, Transaction& transaction);
  Reason send_attempt(Vf* vf, Transaction& transaction);
  void send_queued_request(Vf& vf);
  bool revalidate_request(Vf& vf, Transaction& transaction);
  void set_state(Vf* vf, Transaction& transaction, Transaction::State state);
  void record_request_verdict(const Transaction& transaction, Verdict verdict, bool was_queued);
  void fail_transaction(Transaction& transaction, Verdict verdict);
  void on_timer_expired(Transaction& transaction);

  AdmissionCheck recheck_admission_;
  TransactionTable table_{context_, [this](Transaction& entry) { on_timer_expired(entry); }};
  Scheduler scheduler_{context_, *this, recheck_admission_,
                       [this](Vf& vf) { send_queued_request(vf); }};
  SaCostModel cost_model_;
  uint64_t internal_request_count_ = 0;
};

}  // namespace madtun
