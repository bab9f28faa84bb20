// The life cycle of connections: matches each CM message to its entry, applies state transitions,
// keeps the stored copy current, and expires or terminates entries. CmRules decides the verdicts.
#pragma once

#include <optional>
#include <set>

#include "demux/cm/connection_table.hpp"
#include "demux/cm/steering_rules.hpp"
#include "demux/cm/teardown_sender.hpp"
#include "demux/flow/delivery.hpp"
#include "demux/vf/service_registry.hpp"

namespace madtun {

// The CA GUID in the CM messages of `vf`. A peer treats a connection as stale when a second one has
// the same CA GUID and QP number, so a VF that had the host's or another VF's could close their
// connections. A VF that shares the port's GUID therefore gets one that is derived from its name.
Guid get_ca_guid(const Vf& vf);

class ConnectionTracker {
 public:
  static constexpr Duration kMinTimeout = 60s, kMaxTimeout = 1h, kUnconfirmedLifetime = 24h;

  ConnectionTracker(const Context& context, MadDelivery& delivery, const ServiceRegistry& services,
                    SteeringRules& steering)
      : context_(context), delivery_(delivery), services_(services), steering_(steering) {}

  auto& get_table(this auto& self) { return self.table_; }
  const TeardownSender& get_teardowns() const { return teardowns_; }
  Tid allocate_tid() { return Tid(++last_tid_); }

  // These two match any message except a REQ or SIDR_REQ. They return null if no entry matches.
  Connection* match_outbound(const Outbound& out) const;
  Connection* match_inbound(const Inbound& in) const;
  // Returns the entry of the sending process that has the message's Local Communication ID.
  Connection* find_by_local_id(const Outbound& out) const;

  // Adds an entry for `request`, a REQ or SIDR_REQ. `role` is the guest's role.
  Connection& open_connection(const Vf& vf, CmProcessId process, Role role, const Route& route,
                              const Mad& request);
  // Applies `mad`, which must be valid in the current state. Every message renews the deadline.
  void apply_message(Connection& connection, Role sender, const Mad& mad);
  // Delivers a message that the router generated to the process that owns `connection`.
  void notify_process(const Connection& connection, Mad mad);
  // Sends a DREQ or REJ to both sides, and removes the entry. The peer's is retransmitted.
  void terminate_connection(Connection& connection, EndCause cause);
  // Removes the entry, and sends nothing.
  void remove_connection(Connection& connection, EndCause cause);
  // Returns true if `in` is the peer's DREP, DREQ or REJ for a terminated connection. It sends the
  // DREP for a DREQ.
  bool consume_teardown_response(const Inbound& in);
  // Removes every entry if the adapter was removed, since that has destroyed the guests' QPs.
  void on_port_changed();
  // Terminates the connections of `process` unless it is attached.
  void terminate_orphans(const Vf& vf, CmProcessId process);
  // The connection is terminated unless its process reattaches in time.
  void restore_connection(const Vf& vf, Connection connection);

 private:
  Mad make_peer_teardown(const Connection& connection);
  void remove_and_retry(Connection& connection, const Mad& teardown, EndCause cause);
  void report_ending(const Connection& connection, ConnectionEnding ending);
  void report_closed_connections();
  void on_connection_removed(const Connection& connection);
  // Called once for each connection, when its wire ID is no longer in use. Its VF may be gone.
  void on_connection_released(const Connection& connection);
  void renew_deadline(Connection& connection);
  void store_connection(const Connection& connection);
  void erase_stored_connection(const Connection& connection);
  void on_connection_expired(Connection& connection);
  void on_reattach_timeout();

  const Context& context_;
  MadDelivery& delivery_;
  const ServiceRegistry& services_;
  SteeringRules& steering_;
  TeardownSender teardowns_{context_, delivery_,
                            [this](const Connection& entry) { on_connection_released(entry); }};
  ConnectionTable table_{context_, [this](Connection& entry) { on_connection_removed(entry); },
                         [this](Connection& entry) { on_connection_expired(entry); }};
  uint32_t last_tid_ = 0;
  std::optional<uint32_t> device_index_;                       // The last one that the port had.
  std::set<std::pair<VfId, CmProcessId>> restored_processes_;  // Until reattach_timer_ expires.
  // A connection that a message has closed is reported after the verdict of that message.
  std::vector<std::pair<Connection, ConnectionEnding>> unreported_endings_;
  CallbackTimer report_timer_{context_.timers, [this] { report_closed_connections(); }};
  CallbackTimer reattach_timer_{context_.timers, [this] { on_reattach_timeout(); }};
};

}  // namespace madtun
