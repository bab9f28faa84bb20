// The port's MAD agent for the CM class. With the steering module it receives the MADs that match
// the rules. Without it, either madtun or the kernel's ib_cm receives all of them.
#pragma once

#include <optional>

#include "demux/context.hpp"
#include "mad/cm_steering.hpp"

namespace madtun {

class CmAgent {
 public:
  CmOwnership get_ownership() const { return ownership_; }
  bool uses_steering() const { return key_ == kSteeredCmAgent; }
  bool can_receive() const {
    return ownership_ == CmOwnership::owned || ownership_ == CmOwnership::shared;
  }

  // The module takes precedence over PortPolicy::own_cm. The agent is registered even if no guest
  // listens, since ib_cm would otherwise take it immediately and permanently. Registering again
  // verifies that an earlier registration is still in effect.
  void update_registration(const Context& context) {
    RouterDelegate& delegate = context.delegate;
    std::optional<AgentKey> key;
    if (context.policy.own_cm) key = AgentKey{UMAD_CLASS_CM, kCmVersion};
    if (delegate.get_cm_steering() != nullptr) key = kSteeredCmAgent;
    if (key_ && key_ != key) delegate.register_methods({*key_, Methods()});
    key_ = key;
    if (!key) {
      ownership_ = CmOwnership::off;
    } else if (!delegate.register_methods({*key, Methods::from_method(UMAD_METHOD_SEND)})) {
      ownership_ = CmOwnership::taken;
    } else {
      ownership_ = uses_steering() ? CmOwnership::shared : CmOwnership::owned;
    }
  }

 private:
  std::optional<AgentKey> key_;
  CmOwnership ownership_ = CmOwnership::off;
};

}  // namespace madtun
