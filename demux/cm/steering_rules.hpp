// Keeps the steering module's rules equal to the port's VFs and connections.
//
// A request is steered by its destination, so each VF has a rule for each of its addresses, and for
// its alias. A later message is steered by its recipient's ID, so each connection has a rule for
// its wire ID. The host can therefore connect from a VF's address, which routing may select for it.
//
// The module keeps its rules while the service is stopped, and loses them when it is reloaded. A
// synchronisation handles both with no interval in which a valid rule is absent: it marks all rules
// as stale, adds the current ones, and prunes the rest. It runs in small batches.
#pragma once

#include <map>
#include <set>
#include <unordered_map>
#include <vector>

#include "async/wait.hpp"
#include "demux/cm/connection_table.hpp"
#include "demux/cm/teardown_sender.hpp"
#include "mad/cm_steering.hpp"

namespace madtun {

class SteeringRules {
 public:
  // The constructor does not use `connections` or `teardowns`.
  SteeringRules(const Context& context, const ConnectionTable& connections,
                const TeardownSender& teardowns)
      : context_(context), connections_(connections), teardowns_(teardowns) {}

  // Call after each change of the port. `steering` is null unless the port's CM is shared, and the
  // other methods then change no rule.
  void update_port(CmSteering* steering);
  void update_vf(const Vf& vf) { set_vf_rules(vf.id, list_vf_rules(vf)); }
  void remove_vf(const Vf& vf) { set_vf_rules(vf.id, {}); }

  // Returns a candidate for a wire ID, and adds its rule.
  CommId allocate_wire_id();
  void release_wire_id(CommId id);
  // Call for a passive connection, whose peer may send a REJ before it knows the wire ID.
  void add_remote_id(const Connection& connection);
  void remove_connection(const Connection& connection);

 private:
  bool update_host_addresses();
  std::vector<SteeringRule> list_vf_rules(const Vf& vf) const;
  bool needs_remote_id(const Connection& connection) const;
  void set_vf_rules(VfId vf, const std::vector<SteeringRule>& rules);
  void add_connection(const Connection& connection);
  void add_rule(const SteeringRule& rule);
  void remove_rule(const SteeringRule& rule);
  void schedule_retry();
  void restart_synchronization();
  Task<> synchronize_rules();
  Task<> pause_after_batch();

  const Context& context_;
  const ConnectionTable& connections_;
  const TeardownSender& teardowns_;
  CmSteering* steering_ = nullptr;
  uint64_t generation_ = 0;  // Zero while `steering_` is null.
  // Unlike Port::host_addresses, it keeps an address while the port lacks it, as during a reset.
  std::set<Gid> host_addresses_;
  std::unordered_map<VfId, std::vector<SteeringRule>> vf_rules_;
  std::map<SteeringRule, size_t> reference_counts_;  // Of the elements of vf_rules_.
  size_t step_count_ = 0;
  CallbackTimer retry_timer_{context_.timers, [this] { restart_synchronization(); }};
  Task<> task_;
};

}  // namespace madtun
