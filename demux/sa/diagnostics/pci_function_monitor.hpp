// Queries the SA for whether the SM has discovered the GUID of each VF's InfiniBand function, and
// has given it the VF's partitions. The host can neither set nor read a function's P_Keys.
//
// Only Gets of one path are used, which a hardened SA also serves. A port has a path to itself only
// in a partition of which it is a full member, and a path from the local port if either is a full
// member. Two limited members have no path, so such a P_Key is not checked.
//
// The SA returns "no records" both for an unknown GUID and for one that shares no partition with
// the local port. So if there was no path at all, a path from that GUID at the SM's LID is queried.
// OpenSM rejects that request as invalid if the GUID exists at another LID.
//
// A correctly configured function is checked every kCheckInterval, and any other with a back-off
// from 1 s up to that. One request is outstanding at a time, and the port's rate is limited.
#pragma once

#include <functional>
#include <map>
#include <optional>

#include "async/backoff.hpp"
#include "demux/sa/client/sa_client.hpp"

namespace madtun {

class PciFunctionMonitor : public Component {
 public:
  static constexpr Duration kCheckInterval = 1min;
  static constexpr Duration kRequestCost = 250ms;
  static constexpr int kMaxBurstCount = 256;

  // `on_change` is called when the SA's result for a VF has changed. It runs inside the Task, so it
  // must not remove the VF or call restart_checks().
  PciFunctionMonitor(const Context& context, SaClient& client,
                     std::move_only_function<void(Vf&)> on_change)
      : Component(context), client_(client), on_change_(std::move(on_change)) {}

  // Checks the VF's function before any other, or stops checking it if it fails the host's checks.
  void restart_checks(Vf& vf);

  void on_vf_changed(const VfPolicy& old_policy, Vf& vf) override;
  void on_vf_removed(Vf& vf) override;
  void on_port_changed(PortChange change) override;

 private:
  struct Schedule {
    Time due_time{};
    ExponentialBackoff backoff{1s, kCheckInterval};
  };

  void restart_task() { (task_ = run_checks()).start(); }
  Task<> run_checks();
  // The result of these two is empty if the SA gave no conclusive response.
  Task<std::optional<FunctionSaStatus>> check_function(const Vf& vf);
  Task<std::optional<bool>> query_function(Guid guid, Pkey pkey);

  SaClient& client_;
  std::move_only_function<void(Vf&)> on_change_;
  std::map<VfId, Schedule> schedules_;
  RateLimiter rate_limiter_{(kMaxBurstCount - 1) * kRequestCost};
  VfId checked_vf_{};  // The VF that `task_` refers to; none between checks.
  Task<> task_;
};

}  // namespace madtun
