// Detects whether the SA is hardened, and whether it accepts the service's key.
//
// The SA silently drops a request with a wrong key and, if it is hardened, most requests with no
// key. Both are indistinguishable from an absent SM. But every SA responds to a ClassPortInfo Get
// with no key, called a ping here. So after a successful ping, three requests are sent together:
// one that a hardened SA ignores, one with the key, and a second ping. If that ping succeeds at its
// first attempt and another request times out twice, the SA has dropped that request deliberately.
//
// With no key and an SA that is not hardened, the responses to the service's other requests give
// the result, and none of these is sent. Otherwise the check is repeated periodically.
//
// A housekeeping request that times out causes a ping, and the other requests follow only if the SA
// responds to the ping and not to that request. A ping is repeated until it succeeds, with a
// timeout that doubles up to kMaxPingTimeout. So that is all that a silent SA gets from this port.
#pragma once

#include <functional>

#include "async/wait.hpp"
#include "demux/flow/transaction_manager.hpp"

namespace madtun {

class SaClient;

// Whether a hardened SA may respond to `request` if it has no key, according to the list in
// NVIDIA's enhanced trust model.
bool is_allowed_untrusted(const Mad& request);

class TrustDetector : public Component {
 public:
  static constexpr Duration kCheckInterval = 1min, kMaxPingTimeout = 8s;
  // If the SA accepts the key, and the adapter reports an SM restart.
  static constexpr Duration kKeyedCheckInterval = 10min;

  TrustDetector(const Context& context, SaClient& client,
                std::move_only_function<void(const SaTrust&)> on_change)
      : Component(context), client_(client), on_change_(std::move(on_change)) {}

  void request_check() { schedule_check(context_.now); }
  void request_ping();
  // Requests a ping, and waits until one succeeds.
  Task<> wait_for_ping_response();
  // Runs a check. The result is empty if none has completed by `deadline`.
  Task<std::optional<SaTrust>> detect_trust(Time deadline);
  // Call when the SA has responded to a request that a hardened SA would drop.
  void mark_not_hardened();
  // Whether a ping sent at or after `time` has succeeded. The SA serves requests in order, so an
  // earlier request that still has no response was dropped, not delayed.
  bool has_ping_response_since(Time time) const { return last_ping_send_time_ >= time; }

  void on_port_changed(PortChange change) override;

 private:
  void on_deadline() override { publish_trust(); }
  void publish_trust();
  void schedule_check(Time time);
  bool needs_periodic_checks() const { return sm_key_ != 0 || trust_.is_hardened == true; }
  Future<std::optional<Mad>> send_ping(Duration min_timeout = {});
  Task<> run_pings();
  Task<> compare_responses();

  SaClient& client_;
  std::move_only_function<void(const SaTrust&)> on_change_;
  SaTrust trust_;
  uint64_t sm_key_ = 0;  // The key that `trust_` describes; 0 if none is configured.
  Time next_check_time_ = kNever;
  bool is_ping_requested_ = false;
  Time last_ping_send_time_ = Time::min();  // Of the last successful ping.
  Condition check_scheduled_{context_.timers};
  Condition ping_succeeded_{context_.timers};
  Condition check_completed_{context_.timers};
  // Separate Tasks, because a comparison can take two seconds and must not delay a ping.
  Task<> ping_task_, comparison_task_;
};

}  // namespace madtun
