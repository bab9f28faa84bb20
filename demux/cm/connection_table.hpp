// The connections and SIDR exchanges of a port's VFs.
//
// Guests allocate communication IDs independently, so each connection gets a random wire ID. An
// entry is indexed by its wire ID, by its guest's ID, and by the peer's ID and address.
//
// Limits: VfPolicy::max_connections and the VF's memory account. At either limit a closed entry is
// evicted, or else the oldest unconfirmed entry. An established connection lasts as long as its
// guest process; every other entry has a deadline and a timer.
#pragma once

#include <boost/intrusive/list.hpp>
#include <tsl/robin_map.h>

#include <functional>
#include <list>
#include <map>
#include <unordered_map>

#include "demux/cm/cm_state.hpp"
#include "demux/context.hpp"
#include "mad/lookup.hpp"
#include "mad/rdma_cm.hpp"

namespace madtun {

struct Connection {
  // The peer's address on one path of the connection. On RoCE, `lid` is zero.
  struct Endpoint {
    Lid lid;
    Gid gid;
  };

  VfId vf{};
  CmProcessId process;  // Zero for the VF's raw listener.
  Role role{};          // The guest's role.
  CmState state{};
  bool is_sidr = false;
  EndCause removal_cause = EndCause::replaced;  // Reported if it is removed before it is closed.
  CommId wire_id;
  CommId guest_id;  // Zero until a passive guest has sent a message.
  CommId peer_id;   // Zero until a passive peer has sent a message.

  Route route;
  Partition partition;
  Gid peer_gid;  // From the GRH, or from the REQ's primary path if there is no GRH.
  Endpoint alternate;
  Guid peer_ca_guid;
  uint32_t guest_qp = 0, peer_qp = 0;
  uint64_t service_id = 0;
  uint16_t src_port = 0;            // The active side's port. Zero if there was no RDMA-CM header.
  Gid local_address, peer_address;  // From that header, or zero.
  uint64_t request_digest = 0;  // Distinguishes a retransmission from a request that reuses the ID.

  uint8_t remaining_rep_count = 0;  // REPs that the guest can still send while it awaits the RTU.
  Duration timeout{};               // The maximum interval between two messages of the handshake.
  Time start_time;
  Time deadline = kNever;  // Modify it only through ConnectionTable::set_deadline().

  // Whether `other` leads to the peer, on the primary or the alternate path.
  bool matches_route(const Route& other) const;
};

class ConnectionTable {
 public:
  using Callback = std::move_only_function<void(Connection&)>;

  // `on_removed` is called before each removal, including an eviction. `on_expired` is called when
  // an entry's deadline has passed, and must remove the entry or set a new deadline.
  ConnectionTable(const Context& context, Callback on_removed, Callback on_expired)
      : context_(context), on_removed_(std::move(on_removed)), on_expired_(std::move(on_expired)) {}

  Reason check_capacity(const Vf& vf) const;
  // Evicts entries if the VF is at a limit. `connection.wire_id` must be unused.
  Connection& add(const Vf& vf, const Connection& connection);
  void remove(Connection& connection);
  // Removes any other entry with guest ID `id`: a guest reuses only the ID of a dead connection.
  void set_guest_id(Connection& connection, CommId id);
  void set_state(Connection& connection, CmState state);
  void set_deadline(Connection& connection, Time deadline);

  Connection* find_by_wire_id(CommId id) const { return get_or_default(by_wire_id_, id); }
  Connection* find_by_guest_id(VfId vf, CmProcessId process, CommId id) const {
    return get_or_default(by_guest_id_, make_guest_key(vf, process, id));
  }
  // Searches the passive entries. Peers can share a LID, so several entries can have the same
  // address and ID; `predicate` selects among them.
  Connection* find_by_peer(const Route& route, CommId id, auto predicate) const {
    for (Connection* const entry : find_values(by_peer_, make_peer_key(route, id))) {
      if (entry->peer_id == id && entry->matches_route(route) && predicate(*entry)) return entry;
    }
    return nullptr;
  }

  // Prefetches `connection` into the CPU cache. It may be null.
  static void prefetch(const Connection* connection);

  // In all three, `visit` may remove the entry that is passed to it.
  void for_each(auto visit) const {
    for (auto it = vfs_.begin(); it != vfs_.end();) for_each_in_vf((it++)->first, visit);
  }
  void for_each_in_vf(VfId vf, auto visit) const {
    if (!vfs_.contains(vf)) return;
    visit_all(vfs_.at(vf).by_process, [&](auto& process) { visit_all(process.second, visit); });
  }
  void for_each_in_process(VfId vf, CmProcessId process, auto visit) const {
    if (!vfs_.contains(vf) || !vfs_.at(vf).by_process.contains(process)) return;
    visit_all(vfs_.at(vf).by_process.at(process), visit);
  }

  size_t size() const { return by_wire_id_.size(); }
  size_t count_vf_connections(VfId vf) const { return vfs_.contains(vf) ? vfs_.at(vf).count : 0; }

 private:
  // The timer is set to Connection::deadline or earlier. The hook is for VfEntries::evictable.
  struct Entry final : Connection, Timer, boost::intrusive::list_base_hook<> {
    Entry(const Connection& connection, ConnectionTable& owner)
        : Connection(connection), Timer(owner.context_.timers), table(owner) {}
    void on_expired() override {
      if (deadline > table.context_.now) return set(deadline);
      deadline = kNever;  // The timer is not set now, so any new deadline must set it.
      table.on_expired_(*this);
    }

    ConnectionTable& table;
    std::list<Entry>::iterator position;  // In VfEntries::by_process.
  };
  struct VfEntries {
    std::map<CmProcessId, std::list<Entry>> by_process;
    size_t count = 0;
    boost::intrusive::list<Entry> evictable;  // In eviction order.
    MemoryLease lease;
  };
  using GuestKey = std::pair<uint64_t, uint64_t>;
  struct GuestKeyHash {
    ScatterHash hash;
    size_t operator()(const GuestKey& key) const { return hash(hash(key.first) ^ key.second); }
  };

  // The approximate memory use of an entry, of its index nodes, and of its stored copy.
  static constexpr size_t kEntryBytes = sizeof(Entry) + 136 + 320;

  static uint64_t make_peer_key(const Route& route, CommId id);
  static GuestKey make_guest_key(VfId vf, CmProcessId process, CommId id) {
    return {process.value(), uint64_t{static_cast<uint32_t>(vf)} << 32 | id.value()};
  }
  // Iterates by count, because `items` is destroyed when `visit` removes its last element.
  static void visit_all(auto& items, auto&& visit) {
    auto it = items.begin();
    for (size_t remaining = items.size(); remaining > 0; --remaining) visit(*it++);
  }

  const Context& context_;
  Callback on_removed_, on_expired_;
  tsl::robin_map<CommId, Connection*, IdHash> by_wire_id_;
  std::unordered_multimap<uint64_t, Connection*, ScatterHash> by_peer_{
      0, ScatterHash(context_.generate_secret())};
  tsl::robin_map<GuestKey, Connection*, GuestKeyHash> by_guest_id_{0, {by_peer_.hash_function()}};
  mutable std::unordered_map<VfId, VfEntries> vfs_;  // Mutable: visitors may modify entries.
};

}  // namespace madtun
