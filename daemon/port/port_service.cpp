#include "daemon/port/port_service.hpp"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <set>

#include "daemon/runtime/log.hpp"
#include "daemon/runtime/waiting_clients.hpp"
#include "demux/sa/diagnostics/reachability.hpp"

namespace madtun {
namespace {

PersistentState get_stored_state(const StateStore& store, const std::string& port) {
  const auto it = store.get_unopened().find(port);
  return it == store.get_unopened().end() ? PersistentState() : it->second;
}

// A placeholder cannot identify its stored port. It shows the GUID of each VF that has
// exactly one.
PersistentState get_placeholder_state(const StateStore& store) {
  std::map<std::string_view, std::vector<PersistentState::Alias>> aliases_by_vf;
  for (const auto& [key, state] : store.get_unopened()) {
    for (const auto& alias : state.aliases) aliases_by_vf[alias.vf].push_back(alias);
  }
  PersistentState state;
  for (const auto& [name, aliases] : aliases_by_vf) {
    if (!name.empty() && aliases.size() == 1) state.aliases.push_back(aliases.front());
  }
  return state;
}

}  // namespace

PortService::PortService(const PortDependencies& dependencies, PortIdentity identity,
                         Storage storage, std::unique_ptr<Wire> wire)
    : dependencies_(dependencies),
      identity_(std::move(identity)),
      is_placeholder_(!wire->get_placeholder_reason().empty()),
      storage_(is_placeholder_ ? Storage() : std::move(storage)),
      wire_(std::move(wire)),
      wire_error_(wire_->get_placeholder_reason()),
      router_(*this, wire_->pop_event().value().port,
              is_placeholder_ ? get_placeholder_state(dependencies.store)
                              : get_stored_state(dependencies.store, get_storage_key()),
              Clock::now()),
      tunnels_(dependencies, router_, recorder_, get_port_name().number,
               [this] { run_iteration(); }),
      wire_source_(dependencies.loop.add_io_source(wire_->get_fd(),
                                                   [this] {
                                                     receive_from_wire(Clock::now());
                                                     run_iteration();
                                                   })),
      event_source_(
          dependencies.loop.add_io_source(wire_->get_event_fd(), [this] { on_port_event(); })),
      timer_(dependencies.loop.add_timer([this] { run_iteration(); })),
      poll_source_(dependencies.loop.add_poll_source([this] { run_iteration(); })) {}

// The router's changes while the tunnels close are not stored, because the guests will reattach.
PortService::~PortService() {
  router_.stop();
  recorder_.record_port_closed();
  dependencies_.store.close_port(get_storage_key());
}

PortPolicy PortService::make_router_policy() const {
  PortPolicy policy = config_.policy;
  policy.number = static_cast<uint8_t>(get_port_name().number);
  return policy;
}

void PortService::change_vfs(std::span<const VfId> removed, std::span<const VfPolicy> policies) {
  if (is_placeholder_) {
    std::set<std::string> names;
    for (const VfId id : removed) names.insert(router_.get_vfs().find(id)->policy.name);
    for (const VfPolicy& policy : policies) {
      const Vf* const vf = router_.get_vfs().find(policy.name);
      if (vf != nullptr && vf->policy.instance != policy.instance) names.insert(policy.name);
    }
    dependencies_.store.orphan_unopened_records(names);
  }
  router_.change_vfs(make_router_policy(), removed, policies, Clock::now());
  for (const VfId id : removed) {
    logged_states_.erase(id);
    recorder_.remove_vf(id);
  }
  for (const VfPolicy& policy : policies)
    recorder_.record_vf_state(*router_.get_vfs().find(policy.name));
  poll_source_.set_enabled(true);
}

void PortService::configure(const PortConfig& config, const std::vector<VfPolicy>& policies) {
  config_ = config;
  recorder_.set_port_name(config_.name);
  recorder_.record_port_state(router_.get_port(), wire_error_);
  router_.configure(make_router_policy(), policies, Clock::now());
  recorder_.update_vfs();
  std::erase_if(logged_states_, [&](const auto& vf) { return !router_.get_vfs().find(vf.first); });
  // The first configure() discards the stored records that no longer apply, so the router's state
  // replaces the stored state.
  if (!is_placeholder_ && !std::exchange(is_store_open_, true)) {
    log_port_limitations(Port());
    PersistentState state = router_.save();
    state.port = storage_.identity;
    dependencies_.store.open_port(get_storage_key(), state, [this](uint64_t serial) {
      router_.on_stored(serial, Clock::now());
      run_iteration();
    });
  }
  log_cm_status();
  poll_source_.set_enabled(true);
}

void PortService::check_reach(const ReachQuery& query) {
  router_.check_reach(query, Clock::now());
  poll_source_.set_enabled(true);
}

void PortService::receive_from_wire(Time now) {
  const std::span batch = std::span(receive_buffer_).first(wire_->poll(receive_buffer_));
  for (const WirePacket& packet : batch) router_.prefetch_from_wire(packet.mad.bytes());
  for (WirePacket& packet : batch) {
    router_.route_from_wire(packet, now);
    // An SA table can be megabytes long, so the buffer element must not retain it.
    if (packet.mad.get_heap_size() != 0) packet.mad = {};
  }
}

void PortService::log_port_limitations(const Port& old_port) {
  const Port& port = router_.get_port();
  const std::string subject = "port " + config_.name + ": " + get_port_name().to_string();
  if (port.grh_required && !old_port.grh_required) {
    log_warning(subject + " requires a GRH on every MAD, so a VF must address other ports by " +
                "GID, and can send them no SMPs");
  }
  if (!port.has_qp0 && old_port.has_qp0) {
    log_warning(subject + " has no QP0, as with a multi-plane port, so a VF can send no SMPs to " +
                "other ports");
  }
}

// The default state is logged only once it matters: as a change, or to a VF that has rdma_cm.
void PortService::log_cm_status() {
  const CmStatus status = get_cm_status();
  const bool is_default = router_.get_cm_ownership() == CmOwnership::off && !status.is_fault;
  const auto has_rdma_cm = [](const Vf* vf) { return vf->policy.rdma_cm; };
  if (is_placeholder_ || (is_default && logged_cm_status_.empty() &&
                          std::ranges::none_of(router_.get_vfs().get_all(), has_rdma_cm))) {
    return;
  }
  const std::string line = "port " + config_.name + ": " + status.to_string();
  if (std::exchange(logged_cm_status_, line) == line) return;
  if (status.suggested_fix.empty()) return log_info(line);
  log_warning(line);
}

void PortService::on_port_event() {
  const std::optional<PortEvent> event = wire_->pop_event();
  if (!event) return;
  const std::string prefix = "port " + config_.name + ": ";
  if (event->identity) {
    if (event->identity->name != get_port_name()) {
      log_info(prefix + get_port_name().device + " is now called " + event->identity->name.device);
    }
    identity_ = *event->identity;
  }
  const bool has_error_changed =
      std::exchange(wire_error_, event->error_message) != event->error_message;
  if (has_error_changed && wire_error_.empty()) log_info(prefix + "working again");
  if (has_error_changed && !wire_error_.empty()) log_warning(prefix + wire_error_);
  if (has_error_changed || event->was_closed)
    router_.on_wire_changed(event->was_closed, Clock::now());
  const Port old_port = router_.get_port();
  recorder_.record_port_state(event->port, wire_error_);
  if (event->sm_changed) recorder_.record_sm_change();
  router_.set_port(event->port, Clock::now());
  log_port_limitations(old_port);
  log_cm_status();
  if (event->sm_changed || event->was_closed) router_.on_sm_changed(Clock::now());
  run_iteration();
}

void PortService::configure_qp(Partition partition, const IpoibQpConfig& config) {
  if (!ipoib_worker_) {
    ipoib_source_ = dependencies_.loop.add_io_source(ipoib_worker_.emplace().get_fd(),
                                                     [this] { on_ipoib_event(); });
  }
  ipoib_worker_->configure_qp(partition, config);
}

void PortService::on_ipoib_event() {
  const Time now = Clock::now();
  const auto [results, packets] = ipoib_worker_->pop_output();
  for (const auto& [partition, result] : results)
    router_.on_ipoib_qp_changed(partition, result, now);
  for (const NeighborPacket& packet : packets) router_.on_neighbor_packet(packet, now);
  run_iteration();
}

// Polling helps only if the next MAD comes from a guest. While a transaction is open, the next MAD
// is its response, whose latency is too high to justify polling.
void PortService::update_busy_poll(bool had_work, Time now) {
  if (had_work) {
    if (poll_deadline_) spinner_.record_success();
    poll_deadline_.reset();
    if (config_.busy_poll > 0us && router_.get_transaction_count() == 0 && spinner_.should_poll()) {
      poll_deadline_ = now + config_.busy_poll;
    }
  } else if (poll_deadline_ && now >= *poll_deadline_) {
    spinner_.record_failure();
    poll_deadline_.reset();
  }
}

void PortService::run_iteration() {
  Time now = Clock::now();
  for (const Time slice_end = now + kPollSlice;; now = Clock::now()) {
    bool had_work = tunnels_.poll(now);
    // arm() requests a wake-up, and returns false if a MAD has already arrived.
    if (!wire_->arm()) receive_from_wire(now);
    if (now >= router_.get_next_deadline()) router_.advance(now);
    had_work |= std::exchange(has_delivered_, false);
    update_busy_poll(had_work, now);
    const bool has_more =
        tunnels_.flush(poll_deadline_ ? now - config_.busy_poll : kNever) || !wire_->arm();
    if (poll_deadline_ && now < slice_end) continue;
    recorder_.record_sm_state();
    poll_source_.set_enabled(has_more || poll_deadline_);
    return timer_.set_deadline(router_.get_next_deadline());
  }
}

bool PortService::send_to_wire(const WireAddress& address, const Mad& mad, Milliseconds timeout,
                               VfId sender) {
  return wire_->post(address, mad, timeout, static_cast<uint32_t>(sender));
}

Reason PortService::send_to_guest(AttachmentId attachment, const GuestAddress& address,
                                  const Mad& mad) {
  has_delivered_ = true;
  return tunnels_.deliver_mad(attachment, address, mad);
}

bool PortService::register_methods(const Registration& registration) {
  return wire_->claim(registration);
}

uint32_t PortService::generate_random() { return arc4random(); }

void PortService::record_event(const Event& event) {
  recorder_.record_mad(event);
  if (event.verdict.is_failure() && event.attachment != AttachmentId::none)
    tunnels_.notify_requester(event);
}

void PortService::on_vf_changed(const Vf& vf) {
  recorder_.record_vf_state(vf);
  tunnels_.on_vf_changed(vf);
  dependencies_.waiting_clients.notify();
  const std::string line =
      "vf " + vf.policy.name + ": " + describe_vf_state(vf, router_.get_port());
  // Every guest-visible port change calls this for each VF, so only a changed state is logged.
  if (logged_states_[vf.id] == line) return;
  logged_states_[vf.id] = line;
  const bool is_routine = vf.inactive_reason == InactiveReason::none ||
                          vf.inactive_reason == InactiveReason::registering;
  if (is_routine) return log_info(line);
  log_warning(line);
}

uint64_t PortService::store_record(const StoredRecord& record) {
  return dependencies_.store.store_record(get_storage_key(), record);
}

void PortService::erase_record(const StoredRecord& record) {
  dependencies_.store.erase_record(get_storage_key(), record);
}

}  // namespace madtun
