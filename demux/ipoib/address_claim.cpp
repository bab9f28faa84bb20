#include "demux/ipoib/address_claim.hpp"

namespace madtun {

AddressClaim::AddressClaim(const Context& context, IpoibLink& link, const Gid& address,
                           const Gid& gid, std::move_only_function<void()> on_change)
    : context_(context),
      link_(link),
      address_(address),
      gid_(gid),
      on_change_(std::move(on_change)),
      task_(maintain_address()) {
  task_.start();
}

void AddressClaim::on_conflict(const LinkAddress& link_address) {
  last_conflict_ = link_address;
  has_new_conflict_ = true;
  wakeup_.notify_all();
}

void AddressClaim::set_state(bool is_held, const Gid& conflicting_gid) {
  if (is_held_ == is_held && conflicting_gid_ == conflicting_gid) return;
  is_held_ = is_held;
  conflicting_gid_ = conflicting_gid;
  on_change_();
}

Task<Gid> AddressClaim::wait_for_conflict(Time deadline) {
  if (!has_new_conflict_) co_await wakeup_.wait(deadline);
  co_return std::exchange(has_new_conflict_, false) ? last_conflict_.gid : Gid();
}

Task<Gid> AddressClaim::probe_address() {
  has_new_conflict_ = false;
  for (int probe_index = 0; probe_index < kProbeCount; ++probe_index) {
    co_await SleepUntil(context_.timers, link_.reserve_send_time());
    link_.send_solicitation(address_);
    if (const Gid gid = co_await wait_for_conflict(context_.now + kProbeInterval)) co_return gid;
  }
  co_return {};
}

Task<> AddressClaim::announce_address() {
  co_await SleepUntil(context_.timers, link_.reserve_send_time());
  link_.send_announcement(address_, {link_.get_qpn(), gid_});
}

Task<> AddressClaim::maintain_address() {
  ExponentialBackoff backoff(250ms, 1s);
  for (;;) {
    Gid gid = co_await probe_address();
    const Time tentative_end = context_.now + kTentativePeriod;
    if (!gid) {
      set_state(true, {});
      co_await announce_address();
      gid = co_await wait_for_conflict(context_.now + kAnnouncementInterval);
    }
    if (!gid) {
      co_await announce_address();
      gid = co_await wait_for_conflict(tentative_end);
    }
    if (!gid) break;
    // A late response means that the announcement was wrong, so the peers' entries are restored.
    if (is_held_) link_.send_announcement(address_, last_conflict_);
    set_state(false, gid);
    co_await SleepUntil(context_.timers,
                        context_.now + backoff.next_delay(context_.delegate.generate_random()));
  }
  for (;;) co_await defend_address();
}

// Ends when the other port no longer responds. A service on that port withdraws at the first
// announcement, but a kernel does not.
Task<> AddressClaim::defend_address() {
  co_await wait_for_conflict(kNever);
  ExponentialBackoff backoff(kAnnouncementInterval, 10s);
  do {
    co_await announce_address();
    co_await SleepUntil(context_.timers,
                        context_.now + backoff.next_delay(context_.delegate.generate_random()));
    set_state(true, co_await probe_address());
  } while (conflicting_gid_);
}

}  // namespace madtun
