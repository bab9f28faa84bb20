// The rules of the Subnet Administration class. The SA identifies a requester by its LID, which all
// VFs share, and would grant each VF the whole port's access. These rules restrict a tenant to the
// access of a physical port with its P_Keys.
#pragma once

#include "demux/class_rules.hpp"
#include "demux/sa/filter/paths.hpp"
#include "demux/sa/records/registrations.hpp"
#include "demux/sa/records/subscriptions.hpp"

namespace madtun {

class SaRules : public ClassRules {
 public:
  SaRules(const Context& context, TransactionManager& transaction_manager, DeferredQueries& queries,
          SaClient& client, SaRegistrations& registrations, Subscriptions& subscriptions)
      : ClassRules(context, transaction_manager),
        queries_(queries),
        registrations_(registrations),
        subscriptions_(subscriptions),
        prefetcher_(context, client, queries, transaction_manager.get_cost_model()) {}

  Verdict check_permission(const Vf& vf, const Mad& mad) const override;
  Verdict check_payload(Outbound& out) const override;
  Verdict send(Outbound& out) override;
  void explain(const Outbound& out, Explanation& explanation) const override;
  Verdict on_response(const Transaction& transaction, Inbound& in) override;
  Verdict on_request(Inbound& in) override;
  // Clients such as osmtest register for every method, although they receive only Reports.
  Reason check_listener(const Vf& /*vf*/, const Registration& /*registration*/) const override {
    return Reason::none;
  }
  void on_vf_removed(Vf& vf) override { prefetcher_.remove_vf(vf.id); }

 private:
  Verdict check_write(const Outbound& out) const;
  Verdict forward_query(Outbound& out);
  // For a query whose response is assembled from several SA responses.
  Verdict respond_or_defer(Outbound& out);
  Verdict check_and_join(Outbound& out);
  Verdict filter_response(const Transaction& transaction, Inbound& in);
  // These two return false if a result is pending, and then have no side effects.
  bool try_respond(DeferredQuery& deferred, const Requester& requester, const Mad& query);
  bool try_filter(DeferredQuery& deferred, const Requester& requester, const Mad& query,
                  const Mad& response, Event& event);
  // Records the verdict of a deferred MAD.
  void record_verdict(Event event, VfId vf, const Mad& mad, Verdict verdict);

  DeferredQueries& queries_;
  SaRegistrations& registrations_;
  Subscriptions& subscriptions_;
  mutable PathPrefetcher prefetcher_;  // explain() reads it, but counts no miss.
};

}  // namespace madtun
