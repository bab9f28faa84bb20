#include "demux/vf/listeners.hpp"

#include <algorithm>
#include <ranges>
#include <set>

namespace madtun {

bool needs_agent_registration(const AgentKey& agent_key) {
  return agent_key.mgmt_class != UMAD_CLASS_CM && agent_key.mgmt_class != UMAD_CLASS_SUBN_ADM;
}

bool is_addressed_to_port(const Context& context, const Peer& peer) {
  return context.port.has_lid(peer.lid) || (peer.has_grh != 0 && context.tables.has_gid(peer.gid));
}

Reason Listeners::add(Vf& vf, const Listener& listener) {
  for (const Listener& other : vf.listeners) {
    if (other.registration.overlaps(listener.registration)) return Reason::method_in_use;
  }
  if (vf.listeners.size() >= kMaxPerVf) return Reason::too_many_listeners;
  if (!has_oui_slot(vf, listener.registration.agent_key)) return Reason::too_many_listeners;
  if (!vf.try_charge_change(context_.now)) return Reason::too_many_changes;
  adjust_listener_counts(listener.registration, +1);
  if (!update_registration(listener.registration.agent_key)) {
    adjust_listener_counts(listener.registration, -1);
    return Reason::method_in_use;
  }
  vf.listeners.push_back(listener);
  return Reason::none;
}

// The kernel has 8 OUI slots per vendor class and port. One is reserved for the host, and a VF gets
// a second slot only while fewer than 4 are in use.
bool Listeners::has_oui_slot(const Vf& vf, const AgentKey& agent_key) const {
  const auto uses_other_slot = [&](const AgentKey& other) {
    return other.mgmt_class == agent_key.mgmt_class &&
           other.class_version == agent_key.class_version && other.oui != agent_key.oui;
  };
  if (registered_methods_.contains(agent_key)) return true;
  const auto used_count =
      std::ranges::count_if(registered_methods_ | std::views::keys, uses_other_slot);
  std::set<AgentKey> vf_agents;
  for (const Listener& listener : vf.listeners) {
    if (uses_other_slot(listener.registration.agent_key))
      vf_agents.insert(listener.registration.agent_key);
  }
  return vf_agents.empty() ? used_count < 7 : vf_agents.size() == 1 && used_count < 4;
}

void Listeners::remove(Vf& vf, const Listener& listener) {
  if (std::erase(vf.listeners, listener) != 0) adjust_listener_counts(listener.registration, -1);
  update_registration(listener.registration.agent_key);
}

void Listeners::adjust_listener_counts(const Registration& registration, int delta) {
  auto& counts = listener_counts_[registration.agent_key];
  for (size_t method = 0; method < counts.size(); ++method) {
    if (registration.methods.has(static_cast<uint8_t>(method))) counts[method] += delta;
  }
  if (std::ranges::max(counts) == 0) listener_counts_.erase(registration.agent_key);
}

bool Listeners::update_registration(const AgentKey& agent_key) {
  if (!needs_agent_registration(agent_key)) return true;
  Methods methods{};
  if (const auto it = listener_counts_.find(agent_key); it != listener_counts_.end()) {
    for (size_t method = 0; method < it->second.size(); ++method) {
      if (it->second[method] != 0)
        methods = methods | Methods::from_method(static_cast<uint8_t>(method));
    }
  }
  Methods& registered = registered_methods_[agent_key];
  const bool succeeded =
      registered == methods || context_.delegate.register_methods({agent_key, methods});
  if (succeeded) registered = methods;
  if (!registered) registered_methods_.erase(agent_key);
  return succeeded;
}

bool Listeners::is_loopback_request(const Route& route, const Mad& request) const {
  if (!is_addressed_to_port(context_, route.peer)) return false;
  const auto it = registered_methods_.find(AgentKey::from_mad(request));
  return it != registered_methods_.end() && it->second.has(request.header().method);
}

Recipient Listeners::check_recipient(Vf& vf, const Inbound& in) {
  const Pkey pkey = vf.pkeys.get_pkey(in.route.pkey.partition());
  if (!vf.is_usable) return {drop(Reason::vf_not_active), &vf};
  if (!pkey) return {drop(Reason::foreign_partition), &vf};
  // For a MAD from the wire, the sender's membership is unknown, and the adapter has checked it.
  if (in.route.is_loopback && !in.route.pkey.can_communicate_with(pkey))
    return {drop(Reason::limited_membership), &vf};
  const AttachmentId listener = vf.find_listener(in.mad);
  if (listener == AttachmentId::none)
    return {refuse(Reason::no_listener, Status::unsupported), &vf};
  return {allow(), &vf, listener};
}

// Another VF of the port must not be able to distinguish an unused GID from one in another
// partition.
Recipient Listeners::reject_unknown_gid(const Inbound& in) {
  return {in.route.is_loopback ? drop(Reason::no_such_gid)
                               : refuse(Reason::no_such_gid, Status::unsupported)};
}

Recipient Listeners::find_recipient(const Inbound& in) const {
  if (in.route.peer.has_grh != 0) {
    Vf* const owner = context_.vfs.find_by_gid(in.route.local.gid, in.route.local.vlan);
    if (owner == nullptr) return reject_unknown_gid(in);
    if (!std::ranges::contains(owner->policy.vlans, in.route.local.vlan))
      return {drop(Reason::wrong_vlan), owner};
    return check_recipient(*owner, in);
  }
  return find_only_recipient(
      in, [&](const Vf& vf) { return vf.find_listener(in.mad) != AttachmentId::none; });
}

Recipient Listeners::find_only_recipient(const Inbound& in,
                                         const std::function<bool(const Vf&)>& is_listening) const {
  Vf* recipient = nullptr;
  Vf* sender = nullptr;  // The sender is the recipient only if no other VF matches.
  for (Vf* vf : context_.vfs.get_all()) {
    if (!vf->pkeys.has_partition(in.route.pkey.partition()) || !is_listening(*vf)) continue;
    if (vf->id != in.loopback_sender && recipient != nullptr) return {drop(Reason::ambiguous)};
    (vf->id == in.loopback_sender ? sender : recipient) = vf;
  }
  if (recipient == nullptr) recipient = sender;
  if (recipient == nullptr) return {refuse(Reason::no_listener, Status::unsupported)};
  return check_recipient(*recipient, in);
}

}  // namespace madtun
