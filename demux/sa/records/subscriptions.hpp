// The VFs' event subscriptions. The SA has one subscriber for each port, so the service stores them
// itself and subscribes through a TrapSubscriber. It acknowledges each Report, and passes it to the
// ReportFilter for every VF that has a subscription.
//
// Bounds: `max_subscriptions` for each VF.
#pragma once

#include "demux/sa/records/report_filter.hpp"
#include "demux/sa/records/trap_subscriber.hpp"

namespace madtun {

class Subscriptions : public Component {
 public:
  Subscriptions(const Context& context, TransactionManager& transaction_manager, SaClient& client,
                DeferredQueries& queries, ReportFilter& filter)
      : Component(context),
        transaction_manager_(transaction_manager),
        queries_(queries),
        filter_(filter),
        subscriber_(context, client) {}

  // These two take a guest's Set of InformInfo.
  Verdict check_request(const Vf& vf, const Mad& request) const;
  Verdict handle_request(Outbound& out);
  Verdict on_report(Inbound& in);
  void on_path_cache_used() { subscriber_.on_path_cache_used(); }
  size_t count_subscriptions(VfId vf) const {
    return by_vf_.contains(vf) ? by_vf_.at(vf).size() : 0;
  }

  void on_vf_changed(const VfPolicy& old_policy, Vf& vf) override {
    if (old_policy.instance != vf.policy.instance) on_vf_removed(vf);
  }
  void on_vf_removed(Vf& vf) override;
  // The SM may have lost the service's subscriptions. Each alias is a change of its own, so the
  // delay merges their renewals.
  void on_port_changed(PortChange change) override {
    subscriber_.schedule_renewal(change == PortChange::aliases ? 500ms : 0ms);
  }
  void on_stop() override { subscriber_.unsubscribe_all(); }
  void save(PersistentState& state) const override;
  void restore(const PersistentState& state) override;

 private:
  // Returns the VF's subscription that is equivalent to `inform_info`, or null.
  const InformInfo* find_subscription(VfId vf, const InformInfo& inform_info) const;
  void add_subscription(Vf& vf, const InformInfo& inform_info);
  void remove_subscription(Vf& vf, InformInfo inform_info);
  void update_tracking(Vf& vf);

  TransactionManager& transaction_manager_;
  DeferredQueries& queries_;
  ReportFilter& filter_;
  std::map<VfId, std::vector<InformInfo>> by_vf_;
  TrapSubscriber subscriber_;
};

}  // namespace madtun
