// Sends every request that the service itself makes to the SA.
//
// Each request is charged to the VF that it is made for, or to VfId::none for housekeeping. Each of
// these has a queue, and the queues are served round-robin. A VF has at most kVfWindow requests
// outstanding, or a single table query, and each is charged to its rate limiter. These requests are
// not delayed by that limiter, since they serve a guest query that has already passed it; the VF's
// next query is delayed instead.
//
// A request that times out is retransmitted with the same TID, so a late response still matches.
// Housekeeping makes two attempts. Its first timeout starts the TrustDetector, whose result at the
// second timeout distinguishes a silent SM from an SA that ignores the request.
//
// The SA serves even the requests that have timed out, so a fleet whose timeout is shorter than the
// SA's queue keeps that queue long. The first timeout is therefore twice the latency of the last
// response, and at least kFirstTimeout.
#pragma once

#include <deque>
#include <map>

#include "async/wait.hpp"
#include "demux/sa/client/trust_detector.hpp"

namespace madtun {

struct SaRequestOptions {
  // Replaces Context::get_sa_key(). A timeout of such a request does not start the TrustDetector.
  std::optional<uint64_t> sm_key{};
  int retry_count = 1;
  Milliseconds min_timeout{};
  Gid sgid{}, dgid{};  // If these are nonzero, the request has a GRH.
};

class SaClient : public Component {
 public:
  static constexpr size_t kPortWindow = 16, kVfWindow = 4;
  static constexpr Milliseconds kFirstTimeout = 1s, kMaxTimeout = 10s;

  struct Request {
    Mad mad;
    ReplyHandler on_response;  // Called at most once, and never inside enqueue_request().
    VfId charged_vf{};
    // If set, it replaces options.retry_count: the request is retransmitted, with a doubling
    // timeout, for as long as it returns true.
    std::function<bool()> is_needed{};
    bool is_shared = false;  // Other VFs may depend on it, so it goes to the front of its queue.
    // Once it returns true, nothing more is transmitted, and `on_reply` may not be called.
    std::function<bool()> is_cancelled{};
    SaRequestOptions options{};
  };

  SaClient(const Context& context, TransactionManager& transaction_manager,
           TrustDetector& trust_detector)
      : Component(context),
        transaction_manager_(transaction_manager),
        trust_detector_(trust_detector) {}

  // The result is empty if every attempt timed out. Destroying the Future cancels the request.
  Future<std::optional<Mad>> send_request(const Mad& mad, VfId charged_vf = VfId::none,
                                          const SaRequestOptions& options = {});
  // For a caller that is not a Task.
  void enqueue_request(Request request);
  void enqueue_request(const Mad& mad, ReplyHandler on_reply) {
    enqueue_request({mad, std::move(on_reply)});
  }
  // For Component::on_stop(): transmits `mad` at once, and discards the response.
  void send_without_waiting(const Mad& mad);

  Milliseconds get_first_timeout() const { return first_timeout_; }
  // Whether a housekeeping request has timed out once, and still has no response.
  bool has_overdue_request() const { return overdue_count_ != 0; }

 private:
  struct Queue {
    std::deque<Request> unsent;
    size_t outstanding_count = 0;
    bool has_outstanding_table = false;
  };

  void on_deadline() override;
  bool can_send(VfId charged_vf, const Queue& queue) const;
  void transmit_request(Queue& queue, Request request);

  TransactionManager& transaction_manager_;
  TrustDetector& trust_detector_;
  std::map<VfId, Queue> queues_;  // Only those with an unsent or outstanding request.
  VfId last_served_vf_{};
  size_t outstanding_count_ = 0;
  size_t overdue_count_ = 0;
  Milliseconds first_timeout_ = kFirstTimeout;
};

}  // namespace madtun
