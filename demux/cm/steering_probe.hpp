// Tests the steering module on the running kernel, for `madtun doctor --probe`.
//
// The module assumes that its tracepoint precedes the selection of an agent, and that the network
// header precedes the MAD. Its build can check neither. So the probe sends a REJ through the
// adapter to the port itself, and waits for it at the service's agent. ib_cm ignores a REJ for an
// unknown connection, so a failed probe has no effect on the host.
#pragma once

#include <optional>

#include "async/wait.hpp"
#include "demux/cm/steering_rules.hpp"
#include "demux/flow/delivery.hpp"

namespace madtun {

enum class SteeringProbeResult : uint8_t {
  not_tested,
  running,
  no_route,  // The port cannot send to itself.
  timed_out,
  passed,
};

class SteeringProbe {
 public:
  SteeringProbe(const Context& context, MadDelivery& delivery, SteeringRules& rules)
      : context_(context), delivery_(delivery), rules_(rules) {}

  // Does nothing while a probe is running.
  void start_probe(bool is_cm_shared);
  // Returns whether `inbound` is the probe's message.
  bool consume_message(const Inbound& inbound);
  SteeringProbeResult get_result() const { return result_; }

 private:
  std::optional<GidEntry> find_vf_address() const;
  std::optional<Route> find_route() const;
  Task<> run_probe(Route route);
  // If `has_recipient_id` is false, the REJ can match only the rule of its destination.
  Task<bool> test_rule(Route route, bool has_recipient_id);

  const Context& context_;
  MadDelivery& delivery_;
  SteeringRules& rules_;
  SteeringProbeResult result_ = SteeringProbeResult::not_tested;
  CommId nonce_;  // The sender's ID in the awaited REJ. Zero if none is awaited.
  Condition received_{context_.timers};
  Task<> task_;
};

}  // namespace madtun
