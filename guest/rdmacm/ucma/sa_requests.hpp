// A VF's outstanding SA requests. Each is retransmitted when it times out or the SA is busy, and is
// held while the VF is not active.
#pragma once

#include <expected>
#include <map>

#include "async/backoff.hpp"
#include "async/timer_queue.hpp"
#include "guest/rdmacm/ucma/host.hpp"

namespace madtun::rdmacm {

class SaRequests {
 public:
  // The error is ETIMEDOUT, ENOMEM if the SA or the VF's quota lacks resources, or else EINVAL, as
  // from the kernel. The request has ended when the callback runs.
  using Result = std::expected<Mad, int>;
  using Callback = std::move_only_function<void(const Result&)>;

  SaRequests(VfHost& vf, Host& host, TimerQueue& timers) : vf_(vf), host_(host), timers_(timers) {}

  // Returns the request's id. It is retransmitted at least once within `timeout`, and fails at
  // `deadline`, which may be kNever. `callback` runs after this has returned.
  uint32_t send(const Mad& mad, Duration timeout, Time deadline, Callback callback);
  void cancel(uint32_t request_id) { requests_.erase(request_id); }

  void on_response(const Mad& response);
  // Call when the tunnel, the SM or the VF's state may have changed.
  void retransmit_all();
  size_t count_entries() const { return requests_.size(); }

 private:
  struct Request final : Timer {
    Request(SaRequests& parent, Duration first_timeout);
    void on_expired() override { owner.on_timeout(*this); }

    SaRequests& owner;
    Mad mad;
    Time deadline;
    Callback callback;
    ExponentialBackoff attempt_timeouts;
    ExponentialBackoff busy_delays{10ms, 500ms};
  };

  void transmit(Request& request);
  void on_timeout(Request& request);
  void complete(Request& request, const Result& result);

  VfHost& vf_;
  Host& host_;
  TimerQueue& timers_;
  std::map<uint32_t, Request> requests_;  // By id, which is the TID.
  uint32_t last_request_id_ = 0;
};

}  // namespace madtun::rdmacm
