// The router is a set of components that share one Context. This file constructs them, dispatches
// each MAD to the rules of its management class, and notifies every component of every change.
#include "demux/router.hpp"

#include <unordered_set>

#include "demux/admission.hpp"
#include "demux/cm/cm_rules.hpp"
#include "demux/ipoib/address_service.hpp"
#include "demux/sa/aliases/alias_reconciler.hpp"
#include "demux/sa/diagnostics/adapter_probe.hpp"
#include "demux/sa/diagnostics/pci_function_monitor.hpp"
#include "demux/sa/diagnostics/reachability.hpp"
#include "demux/sa/sa_rules.hpp"
#include "demux/smp/diagnostic_rules.hpp"
#include "demux/vendor/vendor_rules.hpp"
#include "demux/vf/derive.hpp"

namespace madtun {
namespace {

// Bounds the time that one call spends in timers, when many expire together.
constexpr size_t kMaxTimersPerPass = 1024;

// Returns the refusal MAD for `verdict`, or null. If the protocol cannot express the refusal,
// `verdict` becomes a drop. The result is a pointer because GCC zeroes all of an empty optional,
// which would slow every MAD.
std::unique_ptr<Mad> resolve_refusal(const ClassRules& rules, const Mad& mad, Verdict& verdict) {
  if (verdict.action != Action::refuse) return nullptr;
  if (auto refusal = rules.make_refusal(mad, verdict)) return std::make_unique<Mad>(*refusal);
  verdict = drop(verdict.reason);
  return nullptr;
}

Outbound make_outbound(Vf& vf, AttachmentId attachment, GuestPacket& packet) {
  const MadHeader& header = packet.mad.header();
  return {vf,
          {vf.id, attachment, header.tid, packet.address, header.method},
          packet.timeout,
          packet.mad};
}

// The SM programs the adapter from the same table, so a slot in it is also a GID index.
std::vector<GidEntry> make_infiniband_gids(const Port& port, const std::vector<Guid>& guids) {
  std::vector<GidEntry> gids(std::max<size_t>(guids.size(), 1));
  gids[0].gid = port.make_gid(port.guid);
  for (size_t slot = 1; slot < guids.size(); ++slot) {
    if (guids[slot]) gids[slot].gid = port.make_gid(guids[slot]);
  }
  return gids;
}

}  // namespace

struct Router::Impl {
  Impl(RouterDelegate& delegate, const Port& port, PersistentState state, Time now)
      : context{delegate, unowned_counters, timers, now, port}, initial_state(std::move(state)) {}

  ClassRules& get_class_rules(uint8_t mgmt_class);
  void route_outbound(Vf& vf, AttachmentId attachment, GuestPacket& packet);
  void route_inbound(Inbound& inbound);
  void change_vf(const VfPolicy& old_policy, Vf& vf);
  void update_derived_state(Vf& vf);
  void change_port(PortChange change);
  void change_trust(const SaTrust& new_trust);
  Reason check_listener(const Vf& vf, const Listener& listener) {
    const Registration& registration = listener.registration;
    return get_class_rules(registration.agent_key.mgmt_class).check_listener(vf, registration);
  }
  void remove_listeners(Vf& vf, const std::function<bool(const Listener&)>& should_remove);

  // Called at the end of every entry point that can start work, so that no component runs inside
  // another component's call.
  void process_pending_events() {
    if (timers.get_next_deadline() <= context.now ||
        !transaction_manager.get_loopback_queue().empty())
      run_pending_events();
  }
  void run_pending_events();

  // Members are destroyed in reverse order, so each Task is destroyed before the timer queue and
  // before the components that its local variables refer to.
  Counters unowned_counters;
  TimerQueue timers;
  Context context;
  TransactionManager transaction_manager{
      context, [this](Outbound& outbound) {
        return recheck_admission(get_class_rules(outbound.mad.header().mgmt_class), outbound);
      }};
  Listeners listeners{context};
  ServiceRegistry services;
  // These two refer to each other, and neither constructor uses the reference.
  TrustDetector trust_detector{context, sa_client,
                               [this](const SaTrust& trust) { change_trust(trust); }};
  SaClient sa_client{context, transaction_manager, trust_detector};
  SaQueryCache query_cache{context};
  DeferredQueries deferred_queries{context, transaction_manager, sa_client, query_cache};
  SaRegistrations registrations{context, transaction_manager, sa_client, services};
  ReportFilter report_filter{context, deferred_queries};
  Subscriptions subscriptions{context, transaction_manager, sa_client, deferred_queries,
                              report_filter};
  SmMonitor sm_monitor{context, sa_client, trust_detector,
                       [this] { alias_reconciler.notify_change(); }};
  AliasAllocator alias_allocator{context, [this] { alias_reconciler.invalidate_table(); }};
  AliasReconciler alias_reconciler{
      context, alias_allocator, sa_client, sm_monitor, trust_detector, registrations, [this] {
        change_port(PortChange::aliases);
      }};
  AdapterProbe probe{context, sa_client, trust_detector, alias_allocator, alias_reconciler};
  PciFunctionMonitor function_monitor{context, sa_client,
                                      [this](Vf& vf) { update_derived_state(vf); }};
  AddressService address_service{context, sa_client, [this](Vf& vf) { update_derived_state(vf); },
                                 std::bind_front(&SaQueryCache::invalidate_paths, &query_cache)};
  SaRules sa_rules{context, transaction_manager, deferred_queries, registrations, subscriptions};
  DiagnosticRules diagnostic_rules{context, transaction_manager};
  CmRules cm_rules{context, transaction_manager, listeners, services,
                   std::bind_front(&SaQueryCache::invalidate_paths, &query_cache)};
  VendorRules vendor_rules{context, transaction_manager, listeners};
  // The stateful components, in notification order.
  const std::vector<Component*> components{&trust_detector,
                                           &transaction_manager,
                                           &transaction_manager.get_scheduler(),
                                           &sm_monitor,
                                           &alias_allocator,
                                           &alias_reconciler,
                                           &probe,
                                           &function_monitor,
                                           &address_service,
                                           &cm_rules,
                                           &registrations,
                                           &subscriptions,
                                           &report_filter,
                                           &deferred_queries,
                                           &sa_client,
                                           &query_cache,
                                           &sa_rules};
  TaskGroup reach_checks;
  std::optional<PersistentState> initial_state;  // Empty after the first change_vfs().
};

ClassRules& Router::Impl::get_class_rules(uint8_t mgmt_class) {
  switch (mgmt_class) {
    case UMAD_CLASS_SUBN_ADM:
      return sa_rules;
    case UMAD_CLASS_SUBN_LID_ROUTED:
    case UMAD_CLASS_SUBN_DIRECTED_ROUTE:
    case UMAD_CLASS_PERF_MGMT:
      return diagnostic_rules;
    case UMAD_CLASS_CM:
      return cm_rules;
    default:
      return vendor_rules;
  }
}

void Router::Impl::route_outbound(Vf& vf, AttachmentId attachment, GuestPacket& packet) {
  Mad& mad = packet.mad;
  Outbound outbound = make_outbound(vf, attachment, packet);
  outbound.event.direction = Direction::out;
  outbound.event.mad = &mad;
  outbound.event.vf = &vf;
  outbound.event.attachment = attachment;
  outbound.event.guest = {outbound.requester.tid, vf.pkeys.at(packet.address.pkey_index)};

  ClassRules& rules = get_class_rules(mad.header().mgmt_class);
  Verdict verdict = check_admission(context, rules, outbound);
  if (should_send(verdict)) verdict = rules.send(outbound);

  outbound.event.peer = outbound.event.wire ? outbound.route.peer : packet.address.peer;
  outbound.event.local = outbound.route.local;
  const auto refusal = resolve_refusal(rules, mad, verdict);
  outbound.event.verdict = verdict;
  context.record_event(outbound.event);
  if (refusal) (void)transaction_manager.deliver_response(outbound.requester, *refusal);
}

void Router::Impl::route_inbound(Inbound& inbound) {
  inbound.event.direction = Direction::in;
  inbound.event.mad = &inbound.mad;
  inbound.event.peer = inbound.route.peer;
  inbound.event.local = inbound.route.local;
  inbound.event.wire = {inbound.mad.header().tid, inbound.route.pkey};

  Transaction* transaction = nullptr;
  Verdict verdict = drop(Reason::malformed);
  ClassRules& rules = get_class_rules(inbound.mad.header().mgmt_class);
  if (is_well_formed(inbound.mad)) {
    verdict = inbound.mad.header().is_response()
                  ? transaction_manager.match_response(inbound, transaction)
                  : rules.on_request(inbound);
    if (transaction != nullptr) {
      if (inbound.event.is_internal) probe.on_internal_response(inbound);
      verdict = inbound.event.is_internal            ? allow(Action::consume)
                : inbound.event.vf == nullptr        ? drop(Reason::guest_gone)
                : inbound.event.vf->policy.suspended ? drop(Reason::vf_not_active)
                                                     : rules.on_response(*transaction, inbound);
    }
  }
  const auto refusal = resolve_refusal(rules, inbound.mad, verdict);
  inbound.event.verdict = verdict;
  context.record_event(inbound.event);
  if (transaction != nullptr) transaction_manager.finish_transaction(*transaction, &inbound.mad);
  if (refusal) transaction_manager.send_internal(inbound.route, *refusal);
}

void Router::Impl::remove_listeners(Vf& vf,
                                    const std::function<bool(const Listener&)>& should_remove) {
  for (const Listener& listener : std::vector(vf.listeners)) {
    if (!should_remove(listener)) continue;
    listeners.remove(vf, listener);
    get_class_rules(listener.registration.agent_key.mgmt_class).on_listener_removed(vf);
  }
}

void Router::Impl::change_vf(const VfPolicy& old_policy, Vf& vf) {
  if (old_policy.instance != vf.policy.instance) vf.counters = {};
  remove_listeners(
      vf, [&](const Listener& candidate) { return check_listener(vf, candidate) != Reason::none; });
  for (Component* component : components) component->on_vf_changed(old_policy, vf);
  update_derived_state(vf);
}

void Router::Impl::update_derived_state(Vf& vf) {
  vf.identity = alias_reconciler.get_identity(vf);
  const Gid old_gid = vf.get_gid();
  const bool has_changed = derive_state(vf, context.port, context.policy.number, context.tables);
  if (vf.get_gid() != old_gid) vf.gid_change_time = context.now;
  context.vfs.index_gids(vf);
  if (!has_changed) return;
  for (Component* component : components) component->on_vf_changed(vf.policy, vf);
  context.delegate.on_vf_changed(vf);
}

void Router::Impl::change_port(PortChange change) {
  for (Component* component : components) component->on_port_changed(change);
  if (change != PortChange::attributes && change != PortChange::aliases) return;
  const Port& port = context.port;
  context.tables.set_pkeys(port.pkeys);
  context.tables.set_gids(
      port.is_roce() ? port.gids : make_infiniband_gids(port, alias_reconciler.get_table()));
  for (Vf* vf : context.vfs.get_all()) {
    if (change == PortChange::attributes || alias_reconciler.get_identity(*vf) != vf->identity)
      update_derived_state(*vf);
  }
}

void Router::Impl::change_trust(const SaTrust& new_trust) {
  const SaTrust old_trust = std::exchange(context.sa_trust, new_trust);
  if (new_trust.has_key() != old_trust.has_key() ||
      new_trust.is_restricted() != old_trust.is_restricted())
    change_port(PortChange::sa_trust);
}

void Router::Impl::run_pending_events() {
  auto& looped = transaction_manager.get_loopback_queue();
  // The second pass is for the timers that looped-back MADs have set. A timer that is still due
  // afterwards keeps get_next_deadline() in the past.
  for (int pass_index = 0; pass_index < 2; ++pass_index) {
    timers.run_expired(context.now, kMaxTimersPerPass);
    if (looped.empty()) return;
    for (; !looped.empty(); looped.pop_front()) {
      Inbound inbound{looped.front().route, looped.front().mad, looped.front().sender};
      route_inbound(inbound);
    }
  }
}

Router::Router(RouterDelegate& delegate, const Port& port, PersistentState state, Time now)
    : impl_(std::make_unique<Impl>(delegate, port, std::move(state), now)) {
  impl_->change_port(PortChange::sm);
  impl_->change_port(PortChange::attributes);
}

Router::~Router() = default;

void Router::configure(const PortPolicy& port, const std::vector<VfPolicy>& policies, Time now) {
  std::unordered_set<std::string_view> names;
  for (const VfPolicy& policy : policies) names.insert(policy.name);
  std::vector<VfId> removed;
  for (const Vf* vf : get_vfs().get_all()) {
    if (!names.contains(vf->policy.name)) removed.push_back(vf->id);
  }
  change_vfs(port, removed, policies, now);
}

void Router::change_vfs(const PortPolicy& port, std::span<const VfId> removed,
                        std::span<const VfPolicy> policies, Time now) {
  Impl& impl = *impl_;
  VfTable& vfs = impl.context.vfs;
  impl.context.now = now;
  impl.context.policy = port;
  vfs.set_memory_limit(port.max_memory);
  impl.change_port(PortChange::policy);

  const auto remove_if_listed = [&](Vf& vf) {
    if (!std::ranges::binary_search(removed, vf.id)) return false;
    impl.remove_listeners(vf, [](const Listener&) { return true; });
    for (Component* component : impl.components) component->on_vf_removed(vf);
    return true;
  };
  if (!removed.empty()) vfs.remove_if(remove_if_listed);
  std::vector<Vf*> added_vfs;
  for (const VfPolicy& policy : policies) {
    Vf* const vf = vfs.find(policy.name);
    if (vf == nullptr) {
      added_vfs.push_back(&vfs.add(policy));
    } else if (vf->policy != policy) {
      impl.change_vf(std::exchange(vf->policy, policy), *vf);
    }
  }
  if (const auto state = std::exchange(impl.initial_state, std::nullopt)) {
    for (Component* component : impl.components) component->restore(*state);
  }
  for (Vf* vf : added_vfs) impl.change_vf(vf->policy, *vf);
  impl.process_pending_events();
}

void Router::set_port(const Port& port, Time now) {
  impl_->context.now = now;
  const Port old_port = std::exchange(impl_->context.port, port);
  if (port.state != old_port.state || port.lid != old_port.lid || port.sm_lid != old_port.sm_lid) {
    impl_->change_port(PortChange::sm);
  }
  impl_->change_port(PortChange::attributes);
  impl_->process_pending_events();
}

void Router::set_function(VfId vf_id, const FunctionState& function, bool should_recheck,
                          Time now) {
  impl_->context.now = now;
  Vf& vf = *get_vfs().find(vf_id);
  const bool needs_recheck =
      should_recheck && vf.function_sa_status && !vf.function_sa_status->is_healthy();
  if (vf.function == function && !needs_recheck) return;
  vf.function = function;
  impl_->function_monitor.restart_checks(vf);
  impl_->update_derived_state(vf);
  impl_->process_pending_events();
}

void Router::on_sm_changed(Time now) {
  impl_->context.now = now;
  impl_->change_port(PortChange::sm);
  impl_->process_pending_events();
}

void Router::on_wire_changed(bool was_closed, Time now) {
  impl_->context.now = now;
  if (was_closed) impl_->change_port(PortChange::wire_closed);
  impl_->change_port(PortChange::wire);
  impl_->process_pending_events();
}

void Router::on_stored(uint64_t serial, Time now) {
  impl_->context.now = now;
  impl_->alias_reconciler.on_stored(serial);
  impl_->process_pending_events();
}

void Router::start_probe(Time now) {
  impl_->context.now = now;
  impl_->probe.start_probe();
  impl_->cm_rules.start_probe();
  impl_->process_pending_events();
}

void Router::check_reach(ReachQuery query, Time now) {
  impl_->context.now = now;
  const auto resolve = [&service = impl_->address_service](Vf& vf, const Gid& address) {
    return service.resolve_address(vf, AttachmentId::none, address);
  };
  impl_->reach_checks.start(
      check_reachability(impl_->context, impl_->sa_client, resolve, std::move(query)));
  impl_->process_pending_events();
}

void Router::stop() {
  for (Component* component : impl_->components) component->on_stop();
}

Reason Router::add_listener(VfId vf_id, const Listener& listener, Time now) {
  impl_->context.now = now;
  Vf& vf = *get_vfs().find(vf_id);
  const Reason refusal = impl_->check_listener(vf, listener);
  return refusal != Reason::none ? refusal : impl_->listeners.add(vf, listener);
}

void Router::remove_listener(VfId vf, const Listener& listener, Time now) {
  impl_->context.now = now;
  impl_->remove_listeners(*get_vfs().find(vf),
                          [&](const Listener& candidate) { return candidate == listener; });
  impl_->process_pending_events();
}

void Router::attach_cm(VfId vf, AttachmentId attachment, CmProcessId process) {
  impl_->services.add_process(*get_vfs().find(vf), attachment, process);
}

ClaimResult Router::claim_service(VfId vf, AttachmentId attachment, const ServiceClaim& claim,
                                  Time now) {
  impl_->context.now = now;
  return impl_->cm_rules.claim_service(*get_vfs().find(vf), attachment, claim);
}

void Router::release_service(VfId vf, AttachmentId attachment, const ServiceClaim& claim) {
  impl_->services.release_service(vf, attachment, claim);
}

void Router::detach(VfId vf, AttachmentId attachment, Time now) {
  impl_->context.now = now;
  impl_->remove_listeners(*get_vfs().find(vf), [&](const Listener& candidate) {
    return candidate.attachment == attachment;
  });
  if (const CmProcessId process = impl_->services.find_process(attachment)) {
    impl_->services.remove_process(vf, attachment);
    impl_->cm_rules.on_process_ended(*get_vfs().find(vf), process);
    impl_->registrations.release_orphans(vf, process);
  }
  impl_->process_pending_events();
}

void Router::set_guests(VfId vf, GuestPresence guests, Time now) {
  impl_->context.now = now;
  get_vfs().find(vf)->guests = guests;
  impl_->alias_reconciler.on_guests_changed(vf);
  impl_->process_pending_events();
}

std::optional<AddressResolution> Router::resolve_address(VfId vf, AttachmentId attachment,
                                                         const Gid& address, Time now) {
  impl_->context.now = now;
  return impl_->address_service.resolve_address(*get_vfs().find(vf), attachment, address);
}

void Router::on_neighbor_packet(const NeighborPacket& packet, Time now) {
  impl_->context.now = now;
  impl_->address_service.on_packet(packet);
}

void Router::on_ipoib_qp_changed(Partition partition, const IpoibQpResult& result, Time now) {
  impl_->context.now = now;
  impl_->address_service.on_qp_changed(partition, result);
}

void Router::route_from_guest(VfId vf, AttachmentId attachment, GuestPacket& packet, Time now) {
  impl_->context.now = now;
  impl_->route_outbound(*get_vfs().find(vf), attachment, packet);
  impl_->process_pending_events();
}

void Router::prefetch_from_guest(VfId vf, AttachmentId attachment, Bytes mad) const {
  if (const CmIds* ids = impl_->cm_rules.get_ids_to_prefetch(mad))
    impl_->cm_rules.prefetch(vf, attachment, *ids);
}

void Router::prefetch_from_wire(Bytes mad) const {
  if (const CmIds* ids = impl_->cm_rules.get_ids_to_prefetch(mad)) impl_->cm_rules.prefetch(*ids);
}

Explanation Router::explain(VfId vf, GuestPacket packet) const {
  Outbound outbound = make_outbound(*get_vfs().find(vf), AttachmentId::none, packet);
  const ClassRules& rules = impl_->get_class_rules(packet.mad.header().mgmt_class);
  Explanation explanation = explain_admission(impl_->context, rules, outbound);
  resolve_refusal(rules, packet.mad, explanation.verdict);
  return explanation;
}

void Router::route_from_wire(WirePacket& packet, Time now) {
  Context& context = impl_->context;
  context.now = now;
  if (packet.unsent_by) {
    Vf* const sender = context.vfs.find(VfId(*packet.unsent_by));
    context.record_event({.direction = Direction::out,
                          .mad = &packet.mad,
                          .vf = sender,
                          .peer = packet.address.peer,
                          .local = context.tables.get_gid_at(packet.address.gid_index),
                          .is_internal = VfId(*packet.unsent_by) == VfId::none,
                          .verdict = drop(Reason::send_failed)});
    impl_->cm_rules.on_send_failed(packet.mad);
  }
  if (packet.timed_out) {
    impl_->transaction_manager.on_wire_timeout(packet.mad);
  } else if (!packet.unsent_by) {
    Inbound inbound{{.peer = packet.address.peer}, packet.mad};
    if (!is_smp_class(packet.mad.header().mgmt_class)) {
      inbound.route.pkey = context.tables.get_pkey_at(packet.address.pkey_index);
    }
    if (inbound.route.peer.has_grh != 0)
      inbound.route.local = context.tables.get_gid_at(packet.address.gid_index);
    if (context.port.is_roce()) inbound.route.peer.lid = {};
    impl_->route_inbound(inbound);
  }
  impl_->process_pending_events();
}

void Router::advance(Time now) {
  impl_->context.now = now;
  impl_->process_pending_events();
}

Time Router::get_next_deadline() const { return impl_->timers.get_next_deadline(); }

const Port& Router::get_port() const { return impl_->context.port; }
const VfTable& Router::get_vfs() const { return impl_->context.vfs; }
const Counters& Router::get_unowned_counters() const { return impl_->unowned_counters; }
const std::vector<Guid>& Router::get_guid_table() const {
  return impl_->alias_reconciler.get_table();
}
const SaTrust& Router::get_sa_trust() const { return impl_->context.sa_trust; }
bool Router::is_sa_responding() const {
  return !is_sm_silent() && impl_->alias_reconciler.has_read_result();
}
bool Router::is_sm_silent() const { return impl_->sm_monitor.is_sm_silent(); }
const ProbeResult& Router::get_probe_result() const { return impl_->probe.get_result(); }
SteeringProbeResult Router::get_steering_probe_result() const {
  return impl_->cm_rules.get_probe_result();
}
bool Router::has_aliases() const { return !impl_->alias_allocator.empty(); }
bool Router::is_awaiting_handover(const Vf& vf) const {
  return impl_->alias_reconciler.is_awaiting_handover(vf.id);
}
bool Router::is_releasing(Guid alias) const { return impl_->alias_allocator.is_retired(alias); }
const MemoryBudget& Router::get_memory_budget() const { return get_vfs().get_memory_budget(); }
size_t Router::get_transaction_count() const {
  return impl_->transaction_manager.get_transaction_count();
}
CmOwnership Router::get_cm_ownership() const { return impl_->cm_rules.get_ownership(); }
bool Router::has_teardowns() const { return impl_->cm_rules.has_teardowns(); }
const ConnectionTable& Router::get_connections() const { return impl_->cm_rules.get_connections(); }
std::vector<ServiceClaim> Router::get_service_claims(VfId vf) const {
  return impl_->services.get_claims(vf);
}
const SaRegistrations& Router::get_registrations() const { return impl_->registrations; }
size_t Router::count_subscriptions(VfId vf) const {
  return impl_->subscriptions.count_subscriptions(vf);
}

PersistentState Router::save() const {
  if (impl_->initial_state) return *impl_->initial_state;
  PersistentState state;
  for (const Component* component : impl_->components) component->save(state);
  return state;
}

}  // namespace madtun
