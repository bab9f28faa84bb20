// Duplicate address detection and announcement for one address of a VF, after RFC 5227.
//
// The service probes for the address, and takes it if no port responds. It then announces it, so
// that peers with a cached entry follow a move. The port that had the address first keeps it: a
// claim that meets a conflict during its first kTentativePeriod withdraws and probes again, until
// the other port has gone. After that period it announces the address again and reports the other
// port, so no member of the partition can take an address from a running VF.
//
// RFC 5227's intervals total over 5 s, to allow for Ethernet's spanning tree. These are shorter.
#pragma once

#include "async/backoff.hpp"
#include "async/wait.hpp"
#include "demux/ipoib/ipoib_link.hpp"

namespace madtun {

class AddressClaim {
 public:
  static constexpr int kProbeCount = 3;
  static constexpr Duration kProbeInterval = 100ms, kAnnouncementInterval = 1s,
                            kTentativePeriod = 3s;

  // `gid` is the VF's. `on_change` is called when a getter's result has changed.
  AddressClaim(const Context& context, IpoibLink& link, const Gid& address, const Gid& gid,
               std::move_only_function<void()> on_change);

  // Whether the service responds to solicitations for the address.
  bool is_held() const { return is_held_; }
  // The GID of another port that has the address, or zero.
  const Gid& get_conflicting_gid() const { return conflicting_gid_; }

  // Call when another QP has stated that the address is at `link_address`.
  void on_conflict(const LinkAddress& link_address);

 private:
  Task<> maintain_address();
  // Returns the GID of a port that responded, or zero.
  Task<Gid> probe_address();
  Task<Gid> wait_for_conflict(Time deadline);
  Task<> announce_address();
  Task<> defend_address();
  void set_state(bool is_held, const Gid& conflicting_gid);

  const Context& context_;
  IpoibLink& link_;
  const Gid address_, gid_;
  std::move_only_function<void()> on_change_;
  bool is_held_ = false;
  Gid conflicting_gid_;
  LinkAddress last_conflict_{};
  bool has_new_conflict_ = false;  // From on_conflict(), until wait_for_conflict() returns it.
  Condition wakeup_{context_.timers};
  Task<> task_;  // Last, so that it is destroyed before the members that it uses.
};

}  // namespace madtun
