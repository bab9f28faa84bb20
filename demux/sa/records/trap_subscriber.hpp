// The service's own InformInfo subscriptions at the SA, for the traps that the VFs and the path
// cache require. Each subscription is a Task, and has at most one request in flight.
//
// Bounds: kMaxTraps subscriptions by trap number. Beyond that it subscribes to all traps.
#pragma once

#include <set>

#include "demux/sa/client/sa_client.hpp"
#include "demux/sa/records/traps.hpp"

namespace madtun {

class TrapSubscriber {
 public:
  // IsGeneric, and the trap number or InformInfo::kAny.
  using Trap = std::pair<bool, uint16_t>;
  static constexpr size_t kMaxTraps = 16;
  static constexpr Duration kRenewalInterval = 30s;
  // If the adapter reports an SM restart, and the path cache is not in use.
  static constexpr Duration kLongRenewalInterval = 10min;

  TrapSubscriber(const Context& context, SaClient& client) : context_(context), client_(client) {}

  // These two take effect at the next update_subscriptions().
  void add_reference(Trap trap) { ++reference_counts_[trap]; }
  void remove_reference(Trap trap) {
    if (--reference_counts_[trap] == 0) reference_counts_.erase(trap);
  }
  void update_subscriptions(bool is_renewal = false);
  void schedule_renewal(Duration delay) {
    renewal_timer_.set_if_earlier(context_.get_jittered_time(delay));
  }
  // Claims or releases the SA's Report method. The claim fails if the host has the method.
  void claim_reports(bool is_required);
  bool has_claim() const { return has_claim_; }

  // The path cache requires traps 64 and 65 for as long as it may contain a path.
  void on_path_cache_used();
  void on_report(Trap trap);
  void unsubscribe_all();

 private:
  std::set<Trap> compute_required_traps() const;
  void start_subscription(Trap trap);
  Task<> maintain_subscription(Trap trap, Condition& wakeup);

  const Context& context_;
  SaClient& client_;
  std::map<Trap, size_t> reference_counts_;  // The number of VF subscriptions for each trap.
  std::set<Trap> required_traps_;
  // An entry for each running Task. Its Condition is notified to renew or end the subscription.
  std::map<Trap, Condition> subscriptions_;
  bool has_claim_ = false;
  Time path_cache_expiry_;
  CallbackTimer renewal_timer_{context_.timers, [this] {
                                 if (context_.port.is_active()) update_subscriptions(true);
                               }};
  TaskGroup tasks_;  // Last, so that the tasks are destroyed before the members that they use.
};

}  // namespace madtun
