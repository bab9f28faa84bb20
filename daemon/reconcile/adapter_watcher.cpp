#include "daemon/reconcile/adapter_watcher.hpp"

#include <algorithm>

#include "control/messages.hpp"
#include "daemon/reconcile/identity_sync.hpp"
#include "daemon/reconcile/reconciler.hpp"
#include "daemon/runtime/log.hpp"

namespace madtun {

AdapterWatcher::AdapterWatcher(EventLoop& loop, Worker& worker, Reconciler& reconciler,
                               Placer::ListPorts list_ports, std::vector<Placement>& placements)
    : worker_(worker),
      reconciler_(reconciler),
      list_ports_(std::move(list_ports)),
      placements_(placements),
      timer_(loop.add_timer([this] { on_timer(); })) {}

void AdapterWatcher::on_placements_changed() {
  const bool is_waiting = std::ranges::any_of(placements_, &Placement::is_waiting);
  timer_.set_deadline(is_waiting ? Clock::now() + kPollInterval : kNever);
}

void AdapterWatcher::on_timer() {
  timer_.set_deadline(Clock::now() + kPollInterval);
  if (is_poll_queued_) return;
  try {
    worker_.post([this] {
      worker_.run_on_loop([this] { is_poll_queued_ = false; });
      retry_waiting_tables();
    });
    is_poll_queued_ = true;
  } catch (const std::runtime_error&) {
    // The queue is full. The next expiry retries.
  }
}

void AdapterWatcher::retry_waiting_tables() {
  const std::string host_ports = format_host_ports(list_ports_());
  std::vector<std::string> tables;
  for (const Placement& placement : placements_) {
    if (!placement.is_waiting() || placement.last_host_ports == host_ports) continue;
    // A table with no device is last, so that it selects among the unused ports.
    const bool has_device = !placement.config.hardware.device.empty();
    tables.insert(has_device ? tables.begin() : tables.end(), placement.table);
  }
  for (const std::string& table : tables) retry_table(table);
}

void AdapterWatcher::retry_table(const std::string& table) {
  for (Placement& placement : placements_) placement.should_retry = placement.table == table;
  Config config = *reconciler_.get_config();
  config.warnings.clear();
  std::string error_message;
  try {
    assign_identities_now(config);
    reconciler_.apply(std::move(config), Author());
  } catch (const std::runtime_error& error) {
    error_message = error.what();
  }
  for (Placement& placement : placements_) {
    placement.should_retry = false;
    if (placement.table != table) continue;
    // A failure is retried at every poll, so it is logged only if it has changed.
    if (!error_message.empty() && error_message != placement.retry_error)
      log_warning("port " + table + ": " + error_message);
    placement.retry_error = error_message;
    if (placement.is_placeholder()) {
      const std::string reason =
          error_message.empty() ? placement.port.error_message : error_message;
      worker_.run_on_loop([&] { placement.service->set_placeholder_reason(reason); });
    } else if (error_message.empty()) {
      log_info("port " + placement.config.name + ": using " + placement.port.name.to_string());
    }
  }
}

}  // namespace madtun
