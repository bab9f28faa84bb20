// Gives a worker read access to the running service.
//
// Only the routing thread may access the ports. Each callback therefore runs there, in Worker
// steps, and should only copy the data that it needs. VFs and ports can be removed between two
// steps, so a callback must not keep a pointer to one. A long list is not atomic: each row reflects
// the time at which it was copied.
#pragma once

#include "daemon/daemon.hpp"

namespace madtun {

class SnapshotReader {
 public:
  // Any of these may be empty.
  struct Visitor {
    std::function<void(const PortService&)> before_vfs;
    std::function<void(const PortService&, const Vf&)> on_vf;
    std::function<void(const PortService&)> after_vfs;
  };

  SnapshotReader(const Daemon& daemon, Worker& worker, VfScope scope)
      : daemon_(daemon), worker_(worker), scope_(std::move(scope)) {}

  // Only visit_vfs() applies it.
  const VfScope& get_scope() const { return scope_; }

  // Runs function(daemon) as one step, and returns its result.
  template <class Function>
  auto read_snapshot(Function function) const {
    return worker_.run_on_loop([&] { return function(daemon_); });
  }
  std::shared_ptr<const Config> get_config() const;

  // Calls visit(daemon, item) for each of the items.
  template <class Items, class Visit>
  void for_each(const Items& items, Visit visit) const {
    worker_.for_each_on_loop(items, [&](const auto& item) { visit(daemon_, item); });
  }
  // Visits each port and its VFs in the scope, or only the VF `only_vf` if that is not empty. A VF
  // that is added during the traversal is skipped, so that no name appears twice.
  void visit_vfs(const Visitor& visitor, const std::string& only_vf = "") const;

 private:
  const Daemon& daemon_;
  Worker& worker_;
  VfScope scope_;
};

}  // namespace madtun
