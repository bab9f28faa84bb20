// The interface of the rules of a management class. Checking is separate from sending, so that a
// MAD can be explained without being sent. By default, listeners and inbound requests are rejected.
#pragma once

#include "demux/explanation.hpp"
#include "demux/flow/transaction_manager.hpp"

namespace madtun {

class ClassRules : public Component {
 public:
  ClassRules(const Context& context, TransactionManager& transaction_manager)
      : Component(context), transaction_manager_(transaction_manager) {}

  // Checks whether `vf` may use the class and method of `mad`, independently of the route.
  virtual Verdict check_permission(const Vf& vf, const Mad& mad) const = 0;
  // The last check, which runs after the route is computed. It may modify only `out`.
  // Action::answer means that send() generates the response locally.
  virtual Verdict check_payload(Outbound& out) const = 0;
  virtual Verdict send(Outbound& out) = 0;
  // For an admitted MAD, adds the effect of send() and the later decisions to `explanation`.
  virtual void explain(const Outbound& out, Explanation& explanation) const {
    explanation.later_decisions.emplace_back(
        out.route.is_loopback ? "The MAD is looped back: a VF in its partition must listen for it."
                              : "The fabric and the destination must accept the MAD's P_Key.");
  }

  virtual Verdict on_response(const Transaction& transaction, Inbound& in) {
    return transaction_manager_.deliver_response(transaction.requester, in.mad, &in.event);
  }
  virtual Verdict on_request(Inbound& /*in*/) { return drop(Reason::no_listener); }
  // Builds the MAD that reports `verdict` to the sender, or std::nullopt if the protocol has none.
  virtual std::optional<Mad> make_refusal(const Mad& mad, Verdict verdict) const {
    if (mad.size() < sizeof(MadHeader) || !mad.header().expects_response()) return std::nullopt;
    Mad response(mad.view<Octets<kMadSize>>());
    response.convert_to_response(verdict.status);
    return response;
  }
  virtual Reason check_listener(const Vf& /*vf*/, const Registration& /*registration*/) const {
    return Reason::class_not_allowed;
  }
  // Called after a listener of `vf` for this class was removed.
  virtual void on_listener_removed(const Vf& /*vf*/) {}

 protected:
  TransactionManager& transaction_manager_;
};

}  // namespace madtun
