#include "demux/sa/records/trap_subscriber.hpp"

namespace madtun {

static Mad make_inform_request(TrapSubscriber::Trap trap, bool subscribe) {
  InformInfo inform_info = InformInfo::make_wildcard(trap.first ? 1 : 0, subscribe);
  inform_info.trap = trap.second;
  return make_sa_request(UMAD_METHOD_SET, 0, inform_info);
}

std::set<TrapSubscriber::Trap> TrapSubscriber::compute_required_traps() const {
  std::set<Trap> traps;
  for (const auto& [trap, count] : reference_counts_) {
    // The SA rejects an untrusted subscription to a security trap by its number.
    const bool needs_wildcard =
        reference_counts_.size() > kMaxTraps || is_security_trap(trap.first, trap.second);
    traps.emplace(trap.first, needs_wildcard ? InformInfo::kAny : trap.second);
  }
  if (context_.now < path_cache_expiry_) traps.emplace(true, kPortOutOfServiceTrap);
  // ReportFilter decides a removal trap by what it recorded at the corresponding creation trap.
  if (traps.contains({true, kPortOutOfServiceTrap})) traps.emplace(true, kPortInServiceTrap);
  if (traps.contains({true, kGroupDeletedTrap})) traps.emplace(true, kGroupCreatedTrap);
  // The SA sends a Report for each matching subscription, so a wildcard replaces the others.
  for (const bool is_generic : {false, true}) {
    const auto wildcard = traps.find({is_generic, InformInfo::kAny});
    if (wildcard != traps.end()) traps.erase(traps.lower_bound({is_generic, 0}), wildcard);
  }
  return traps;
}

void TrapSubscriber::claim_reports(bool is_required) {
  if (is_required == has_claim_) return;
  const AgentKey agent{UMAD_CLASS_SUBN_ADM, UMAD_SA_CLASS_VERSION};
  const Methods methods = is_required ? Methods::from_method(UMAD_METHOD_REPORT) : Methods();
  has_claim_ = context_.delegate.register_methods({agent, methods}) && is_required;
}

void TrapSubscriber::update_subscriptions(bool is_renewal) {
  required_traps_ = compute_required_traps();
  claim_reports(!required_traps_.empty());
  const bool is_stable =
      context_.has_sm_events() && has_claim_ && path_cache_expiry_ <= context_.now;
  if (!required_traps_.empty())
    schedule_renewal(is_stable ? kLongRenewalInterval : kRenewalInterval);
  if (!has_claim_) required_traps_.clear();
  for (auto& [trap, wakeup] : subscriptions_) {
    if (is_renewal || !required_traps_.contains(trap)) wakeup.notify_all();
  }
  for (const Trap& trap : required_traps_) {
    if (subscriptions_.size() < 3 * kMaxTraps) start_subscription(trap);
  }
}

void TrapSubscriber::start_subscription(Trap trap) {
  const auto [entry, is_new] = subscriptions_.try_emplace(trap, context_.timers);
  if (is_new) tasks_.start(maintain_subscription(trap, entry->second));
}

// A repeated subscription has no effect, and an SM restart can go undetected, so it is renewed.
Task<> TrapSubscriber::maintain_subscription(Trap trap, Condition& wakeup) {
  ExponentialBackoff backoff(2s, kRenewalInterval);
  while (required_traps_.contains(trap)) {
    const auto response = co_await client_.send_request(make_inform_request(trap, true));
    Time retry_time = kNever;
    if (response && response->header().get_status_code() == Status::ok) {
      backoff.reset();
    } else {
      retry_time = context_.now + backoff.next_delay(context_.delegate.generate_random());
    }
    if (required_traps_.contains(trap)) co_await wakeup.wait(retry_time);
  }
  co_await client_.send_request(make_inform_request(trap, false));
  subscriptions_.erase(trap);
  if (has_claim_) update_subscriptions();  // This trap, or another, may be required by now.
}

// If the claim fails, it is retried at the next renewal and not at each query.
void TrapSubscriber::on_path_cache_used() {
  const bool had_expired = path_cache_expiry_ <= context_.now;
  path_cache_expiry_ =
      context_.now + std::max<Duration>(kRenewalInterval, context_.policy.path_cache);
  if (had_expired) update_subscriptions();
}

// A Report that matches no subscription is due to one that a previous run of the service left at
// the SA. The Task for a trap that is not required only unsubscribes.
void TrapSubscriber::on_report(Trap trap) {
  const Trap wildcard{trap.first, InformInfo::kAny};
  if (subscriptions_.contains(trap) || subscriptions_.contains(wildcard)) return;
  update_subscriptions();
  start_subscription(trap);
  start_subscription(wildcard);
}

// Otherwise the SA keeps sending Reports, and logs an error for each unacknowledged one.
void TrapSubscriber::unsubscribe_all() {
  for (const auto& entry : subscriptions_)
    client_.send_without_waiting(make_inform_request(entry.first, false));
}

}  // namespace madtun
