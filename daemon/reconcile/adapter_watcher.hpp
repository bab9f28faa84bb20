// While a [port] table waits for an adapter, polls the host's ports. When they change, it applies
// the active configuration again, which moves the table's VFs to the adapter as a start would.
//
// Only this class ends the wait of a placeholder, one table at a time. An adapter that appears and
// cannot be used therefore delays neither another adapter nor a command such as `vf suspend`.
#pragma once

#include "daemon/reconcile/placement.hpp"
#include "daemon/runtime/worker.hpp"

namespace madtun {

class Reconciler;

class AdapterWatcher {
 public:
  static constexpr Duration kPollInterval = 1s;

  // `worker` and `placements` are the reconciler's.
  AdapterWatcher(EventLoop& loop, Worker& worker, Reconciler& reconciler,
                 Placer::ListPorts list_ports, std::vector<Placement>& placements);

  // Call in a Worker step, after the placements have changed.
  void on_placements_changed();

 private:
  void on_timer();
  void retry_waiting_tables();
  void retry_table(const std::string& table);

  Worker& worker_;
  Reconciler& reconciler_;
  Placer::ListPorts list_ports_;
  std::vector<Placement>& placements_;
  bool is_poll_queued_ = false;
  EventLoop::Source timer_;
};

}  // namespace madtun
