#include "daemon/api/snapshot_reader.hpp"

#include <algorithm>

namespace madtun {
namespace {

// The position of a traversal on one port. A port's VFs are sorted by ID, and IDs are never reused,
// so an ID remains a valid position after its VF is removed.
struct PortCursor {
  PortName port_name;
  VfId last_id;
  VfId visited_id = VfId::none;
};

// Returns whether there is more to visit on this port.
bool visit_next(const PortService& port, PortCursor& cursor, const SnapshotReader::Visitor& visitor,
                const std::string& only_vf, const VfScope& scope) {
  if (cursor.visited_id == VfId::none && visitor.before_vfs) visitor.before_vfs(port);
  const std::vector<Vf*>& vfs = port.get_router().get_vfs().get_all();
  const auto next = std::ranges::upper_bound(vfs, cursor.visited_id, {}, &Vf::id);
  if (next == vfs.end() || (*next)->id > cursor.last_id) {
    if (visitor.after_vfs) visitor.after_vfs(port);
    return false;
  }
  const Vf& vf = **next;
  cursor.visited_id = vf.id;
  if (visitor.on_vf && (only_vf.empty() || vf.policy.name == only_vf) &&
      scope.contains(vf.policy.instance))
    visitor.on_vf(port, vf);
  return true;
}

}  // namespace

std::shared_ptr<const Config> SnapshotReader::get_config() const {
  return read_snapshot([](const Daemon& daemon) { return daemon.get_shared_config(); });
}

void SnapshotReader::visit_vfs(const Visitor& visitor, const std::string& only_vf) const {
  std::deque<PortCursor> cursors;
  worker_.run_on_loop([&] {
    if (!only_vf.empty()) daemon_.get_vf(only_vf, scope_);
    for (const auto& port : daemon_.get_ports()) {
      const std::vector<Vf*>& vfs = port->get_router().get_vfs().get_all();
      cursors.push_back({port->get_port_name(), vfs.empty() ? VfId::none : vfs.back()->id});
    }
  });
  worker_.run_in_slices([&] {
    if (cursors.empty()) return false;
    const auto& ports = daemon_.get_ports();
    const auto port =
        std::ranges::find(ports, cursors.front().port_name, &PortService::get_port_name);
    if (port == ports.end() || !visit_next(**port, cursors.front(), visitor, only_vf, scope_)) {
      cursors.pop_front();
    }
    return true;
  });
}

}  // namespace madtun
