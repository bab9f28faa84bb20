#include "demux/cm/connection_table.hpp"

#include <algorithm>

namespace madtun {

bool Connection::matches_route(const Route& other) const {
  const auto matches_endpoint = [&](const Endpoint& end) {
    return other.peer.lid == end.lid &&
           (other.peer.has_grh == 0 ? bool{end.lid} : other.peer.gid == end.gid || !end.gid);
  };
  return other.is_loopback == route.is_loopback && other.local.vlan == route.local.vlan &&
         (matches_endpoint({route.peer.lid, peer_gid}) ||
          (alternate.gid && matches_endpoint(alternate)));
}

// On InfiniBand the GRH is optional in each message, so the key uses the LID and not the GID.
uint64_t ConnectionTable::make_peer_key(const Route& route, CommId id) {
  return (route.peer.lid ? route.peer.lid.value() : IdHash()(route.peer.gid)) << 32 | id.value();
}

Reason ConnectionTable::check_capacity(const Vf& vf) const {
  const size_t evictable = vfs_.contains(vf.id) ? vfs_.at(vf.id).evictable.size() : 0;
  if (count_vf_connections(vf.id) - evictable >= vf.policy.max_connections)
    return Reason::too_many_connections;
  const bool has_memory = evictable != 0 || vf.memory->can_allocate(kEntryBytes);
  return has_memory ? Reason::none : Reason::over_memory_budget;
}

Connection& ConnectionTable::add(const Vf& vf, const Connection& connection) {
  const auto can_evict = [&] { return vfs_.contains(vf.id) && !vfs_.at(vf.id).evictable.empty(); };
  const auto evict_entry = [&] { remove(vfs_.at(vf.id).evictable.front()); };
  if (!vf.memory->can_allocate(kEntryBytes) && can_evict()) evict_entry();
  while (count_vf_connections(vf.id) >= vf.policy.max_connections && can_evict()) evict_entry();

  auto& [by_process, count, evictable, lease] = vfs_[vf.id];
  if (count == 0) lease = {vf.memory, 0};
  lease.resize(++count * kEntryBytes);
  std::list<Entry>& entries = by_process[connection.process];
  Entry& entry = entries.emplace_back(connection, *this);
  entry.position = std::prev(entries.end());
  by_wire_id_[entry.wire_id] = &entry;
  set_guest_id(entry, entry.guest_id);
  set_state(entry, entry.state);
  if (entry.role == Role::passive)
    by_peer_.emplace(make_peer_key(entry.route, entry.peer_id), &entry);
  return entry;
}

void ConnectionTable::remove(Connection& connection) {
  auto& entry = static_cast<Entry&>(connection);
  on_removed_(entry);
  if (find_by_guest_id(entry.vf, entry.process, entry.guest_id) == &entry) {
    by_guest_id_.erase(make_guest_key(entry.vf, entry.process, entry.guest_id));
  }
  const auto [first, end] = by_peer_.equal_range(make_peer_key(entry.route, entry.peer_id));
  const auto it = std::find_if(first, end, [&](const auto& node) { return node.second == &entry; });
  if (it != end) by_peer_.erase(it);
  by_wire_id_.erase(entry.wire_id);
  const auto vf_entries = vfs_.find(entry.vf);
  auto& [by_process, count, evictable, lease] = vf_entries->second;
  if (entry.is_linked()) evictable.erase(evictable.iterator_to(entry));
  const auto process_entries = by_process.find(entry.process);
  process_entries->second.erase(entry.position);
  if (process_entries->second.empty()) by_process.erase(process_entries);
  lease.resize(--count * kEntryBytes);
  if (count == 0) vfs_.erase(vf_entries);
}

void ConnectionTable::set_guest_id(Connection& connection, CommId id) {
  if (!id) return;
  Connection* const existing = find_by_guest_id(connection.vf, connection.process, id);
  if (existing != nullptr && existing != &connection) remove(*existing);
  connection.guest_id = id;
  by_guest_id_[make_guest_key(connection.vf, connection.process, id)] = &connection;
}

void ConnectionTable::set_state(Connection& connection, CmState state) {
  auto& entry = static_cast<Entry&>(connection);
  auto& evictable = vfs_.at(entry.vf).evictable;
  if (entry.is_linked()) evictable.erase(evictable.iterator_to(entry));
  entry.state = state;
  // A closed entry is evicted before an unconfirmed one, which may be in use.
  if (state == CmState::closed) evictable.push_front(entry);
  if (state == CmState::unconfirmed) evictable.push_back(entry);
}

// A later deadline leaves the timer unchanged, and the timer is set again when it expires. kNever
// cancels it, so an established connection is not in the heap, and its messages access no timer.
void ConnectionTable::set_deadline(Connection& connection, Time deadline) {
  const Time previous = std::exchange(connection.deadline, deadline);
  if (deadline < previous || (deadline == kNever && previous != kNever)) {
    static_cast<Entry&>(connection).set(deadline);
  }
}

void ConnectionTable::prefetch(const Connection* connection) {
  constexpr size_t kCacheLineSize = 64;
  if (connection == nullptr) return;
  const auto* const bytes = reinterpret_cast<const char*>(connection);
  for (size_t i = 0; i < sizeof(Connection); i += kCacheLineSize) __builtin_prefetch(bytes + i);
  __builtin_prefetch(bytes + sizeof(Connection) - 1);
  asm volatile("");  // Without a side effect, GCC eliminates the calls to this function.
}

}  // namespace madtun
