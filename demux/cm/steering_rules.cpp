#include "demux/cm/steering_rules.hpp"

#include <algorithm>
#include <utility>

namespace madtun {
namespace {

// A step is a few system calls, of some microseconds each.
constexpr size_t kStepsPerBatch = 32;
constexpr Duration kBatchInterval = 1ms;
constexpr Duration kSteeringRetryDelay = 5s;

}  // namespace

void SteeringRules::update_port(CmSteering* steering) {
  const uint64_t generation = steering != nullptr ? steering->get_generation() : 0;
  const bool has_new_addresses = update_host_addresses();
  if (std::exchange(generation_, generation) == generation && !has_new_addresses) return;
  steering_ = steering;
  restart_synchronization();
}

// Returns whether they have changed.
bool SteeringRules::update_host_addresses() {
  const Port& port = context_.port;
  std::set<Gid> addresses(port.host_addresses.begin(), port.host_addresses.end());
  for (const Gid& address : host_addresses_) {
    if (!std::ranges::contains(port.gids, address, &GidEntry::gid)) addresses.insert(address);
  }
  return std::exchange(host_addresses_, addresses) != addresses;
}

// The rules do not depend on the VF's state, so that the host never gets an inactive VF's requests.
std::vector<SteeringRule> SteeringRules::list_vf_rules(const Vf& vf) const {
  std::vector<SteeringRule> rules;
  if (steering_ == nullptr) return rules;
  // An address that another port holds has no rule, since that port may be the host's own IPoIB.
  for (const Gid& address : vf.view.ip_interface.addresses)
    rules.push_back(SteeringRule::for_ip_address(vf.policy.get_address_partition(), address));
  if (vf.shares_guid()) return rules;
  if (context_.port.is_roce()) {
    for (const Gid& gid : vf.policy.gids) {
      if (!host_addresses_.contains(gid)) rules.push_back(SteeringRule::for_roce_gid(gid));
    }
  } else if (const Guid alias = vf.identity.guid; alias && alias != context_.port.guid) {
    rules.push_back(SteeringRule::for_alias(alias));
    // A SIDR_REQ has no GID. The kernel serves only RDMA-CM's service IDs, so any other is a VF's.
    for (const Pkey pkey : vf.policy.pkeys)
      rules.push_back(SteeringRule::for_ip_address(pkey.partition(), {}));
  }
  return rules;
}

void SteeringRules::set_vf_rules(VfId vf, const std::vector<SteeringRule>& rules) {
  const std::vector<SteeringRule> old_rules = std::exchange(vf_rules_[vf], rules);
  if (rules.empty()) vf_rules_.erase(vf);
  for (const SteeringRule& rule : rules) {
    if (++reference_counts_[rule] == 1) add_rule(rule);
  }
  for (const SteeringRule& rule : old_rules) {
    if (--reference_counts_[rule] != 0) continue;
    reference_counts_.erase(rule);
    remove_rule(rule);
  }
}

// A reservation fails while the adapter is absent.
CommId SteeringRules::allocate_wire_id() {
  if (const CommId id = steering_ != nullptr ? steering_->reserve_comm_id() : CommId()) return id;
  const CommId id(context_.delegate.generate_random());
  add_rule(SteeringRule::for_local_id(id));
  return id;
}

void SteeringRules::release_wire_id(CommId id) { remove_rule(SteeringRule::for_local_id(id)); }

// On RoCE such a REJ matches the rule of its destination address.
bool SteeringRules::needs_remote_id(const Connection& connection) const {
  return connection.role == Role::passive && !connection.is_sidr && !connection.route.is_loopback &&
         !context_.port.is_roce();
}

void SteeringRules::add_remote_id(const Connection& connection) {
  if (needs_remote_id(connection))
    add_rule(SteeringRule::for_remote_id(connection.peer_ca_guid, connection.peer_id));
}

void SteeringRules::add_connection(const Connection& connection) {
  add_rule(SteeringRule::for_local_id(connection.wire_id));
  add_remote_id(connection);
}

void SteeringRules::remove_connection(const Connection& connection) {
  release_wire_id(connection.wire_id);
  if (needs_remote_id(connection))
    remove_rule(SteeringRule::for_remote_id(connection.peer_ca_guid, connection.peer_id));
}

void SteeringRules::add_rule(const SteeringRule& rule) {
  if (steering_ != nullptr && !steering_->add_rule(rule)) schedule_retry();
}

void SteeringRules::remove_rule(const SteeringRule& rule) {
  if (steering_ != nullptr && !steering_->remove_rule(rule)) schedule_retry();
}

void SteeringRules::schedule_retry() {
  retry_timer_.set_if_earlier(context_.now + kSteeringRetryDelay);
}

void SteeringRules::restart_synchronization() {
  task_ = {};
  retry_timer_.cancel();
  vf_rules_.clear();
  reference_counts_.clear();
  if (steering_ == nullptr) return;
  if (!steering_->mark_rules_stale()) schedule_retry();
  (task_ = synchronize_rules()).start();
}

Task<> SteeringRules::pause_after_batch() {
  if (++step_count_ % kStepsPerBatch == 0)
    co_await SleepUntil(context_.timers, context_.now + kBatchInterval);
}

// The rules of a VF or connection that is added while this task runs are installed immediately, so
// a snapshot of the IDs is sufficient.
Task<> SteeringRules::synchronize_rules() {
  // The first configuration adds its VFs and restores their connections before this resumes.
  co_await SleepUntil(context_.timers, context_.now);
  std::vector<VfId> vf_ids;
  for (const Vf* vf : context_.vfs.get_all()) vf_ids.push_back(vf->id);
  for (const VfId id : vf_ids) {
    if (const Vf* const vf = context_.vfs.find(id)) update_vf(*vf);
    co_await pause_after_batch();
  }
  for (const VfId id : vf_ids) {
    std::vector<CommId> wire_ids;
    connections_.for_each_in_vf(id, [&](Connection& entry) { wire_ids.push_back(entry.wire_id); });
    for (const CommId wire_id : wire_ids) {
      if (const Connection* const connection = connections_.find_by_wire_id(wire_id))
        add_connection(*connection);
      co_await pause_after_batch();
    }
  }
  // Teardowns come last, because a connection may have become one during the loop above.
  for (CommId wire_id; const Connection* const connection = teardowns_.find_next(wire_id);) {
    wire_id = connection->wire_id;
    add_connection(*connection);
    co_await pause_after_batch();
  }
  while (steering_->prune_stale_rules())
    co_await SleepUntil(context_.timers, context_.now + kBatchInterval);
}

}  // namespace madtun
