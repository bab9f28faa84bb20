// Decides whether the subject of a Report is visible to a tenant, and delivers the Report.
//
// Most subjects are checked on arrival, with one or two probes. But a port that is out of service
// (trap 65) or a deleted group (trap 67) is no longer in the SA's tables. So for a tenant that
// subscribes to those traps, the visible ports and groups are tracked: read at subscription and
// every kRefreshInterval, and extended by traps 64 and 66. If a hardened SA does not return tables,
// only those traps add entries, and a refresh probes each entry again.
//
// A VF's Reports are filtered one at a time, so that they are delivered in order.
//
// Bounds: kMaxUndelivered Reports for each VF, within its memory budget.
#pragma once

#include <deque>

#include "demux/sa/filter/tenant_view.hpp"
#include "demux/sa/records/traps.hpp"

namespace madtun {

class ReportFilter : public Component {
 public:
  static constexpr size_t kMaxUndelivered = 1024;
  static constexpr Duration kRefreshInterval = 5min;

  // The kinds of subject that are tracked for a VF.
  struct TrackedKinds {
    bool ports = false;
    bool groups = false;
    bool operator==(const TrackedKinds&) const = default;
  };

  ReportFilter(const Context& context, DeferredQueries& queries)
      : Component(context), queries_(queries) {}

  void set_tracked_kinds(Vf& vf, TrackedKinds kinds);
  // If `is_subscribed` is false, the Report only updates the tracked subjects.
  void on_report(Vf& vf, const Inbound& in, bool is_subscribed);

  void on_vf_changed(const VfPolicy& before, Vf& vf) override;
  void on_vf_removed(Vf& vf) override { trackers_.erase(vf.id); }

 private:
  enum class Activity : uint8_t { idle, filtering, refreshing };

  struct Report {
    Route route;
    Mad mad;
    bool is_subscribed = true;
    bool was_visible = false;  // Its subject was in `visible_gids` on arrival.

    const Notice& get_notice() const { return mad.view<SaMad<Notice>>().record; }
  };
  struct Tracker {
    Tracker(ReportFilter& filter, Vf& vf);

    MemoryLease lease;
    CallbackTimer timer;  // Calls process_vf().
    TrackedKinds kinds{};
    std::vector<Pkey> keys{};         // The VF's P_Keys when `visible_gids` was read.
    std::vector<Gid> visible_gids{};  // Sorted.
    std::deque<Report> reports{};
    Activity activity = Activity::idle;
    bool is_outdated = false;
    Time refresh_time = kNever;
  };

  Tracker& get_tracker(Vf& vf) { return trackers_.try_emplace(vf.id, *this, vf).first->second; }
  void process_vf(Vf& vf, Tracker& tracker);
  void start_next_job(Vf& vf, Tracker& tracker);
  bool is_report_visible(DeferredQuery& deferred, const Tracker& tracker,
                         const Report& report) const;
  bool is_port_visible(TenantView& tenant, const Gid& gid, bool was_visible) const;
  bool is_group_visible(DeferredQuery& deferred, const Gid& mgid) const;
  std::vector<Gid> list_visible_gids(DeferredQuery& deferred, const Tracker& tracker) const;
  void finish_report(Vf& vf, Tracker& tracker, Reason failure);
  void deliver_report(Vf& vf, Report report, Reason failure);

  DeferredQueries& queries_;
  std::map<VfId, Tracker> trackers_;
};

}  // namespace madtun
