#include "daemon/port/port_set.hpp"

#include <algorithm>

namespace madtun {
namespace {

constexpr Duration kCloseCheckInterval = 1s;

// Does nothing if `port` is not in `source`.
void move_port(const PortService& port, PortSet::Services& source, PortSet::Services& destination) {
  const auto it = std::ranges::find(source, &port, &std::unique_ptr<PortService>::get);
  if (it == source.end()) return;
  destination.push_back(std::move(*it));
  source.erase(it);
}

}  // namespace

PortSet::PortSet(const PortDependencies& dependencies)
    : store_(dependencies.store),
      close_timer_(dependencies.loop.add_timer([this] { close_retired(); })) {}

bool PortSet::is_running(const PortService& port) const {
  return std::ranges::contains(running_, &port, &std::unique_ptr<PortService>::get);
}

std::vector<PortSet::OpenPort> PortSet::list_open_ports() const {
  std::vector<OpenPort> ports;
  for (const Services* services : {&running_, &inactive_}) {
    for (const auto& port : *services) ports.push_back({port.get(), port->get_identity()});
  }
  return ports;
}

std::optional<PortSet::VfLocation> PortSet::find_vf(const std::string& name) const {
  for (const auto& port : running_) {
    if (const Vf* vf = port->get_router().get_vfs().find(name)) return VfLocation{*port, *vf};
  }
  return std::nullopt;
}

// The state of another port may be stored under `name`, if that port has been renamed since.
std::string PortSet::make_storage_key(const PortName& name) const {
  std::string key = name.to_string();
  while (store_.get_unopened().contains(key) ||
         std::ranges::contains(running_, key, &PortService::get_storage_key) ||
         std::ranges::contains(inactive_, key, &PortService::get_storage_key)) {
    key += '+';
  }
  return key;
}

void PortSet::activate(PortService& port) { move_port(port, inactive_, running_); }

void PortSet::retire(PortService& port) {
  PortConfig config = port.get_config();
  config.policy.own_cm = false;
  if (config.name.empty()) config.name = port.get_port_name().to_string();
  port.configure(config, {});
  move_port(port, running_, inactive_);
  close_timer_.set_deadline(Clock::now() + kCloseCheckInterval);
}

void PortSet::close_retired() {
  if (const std::unique_lock lock(close_mutex_, std::try_to_lock); lock) {
    std::erase_if(inactive_, [](const auto& port) {
      const Router& router = port->get_router();
      return port->is_placeholder() || (!router.has_aliases() && !router.has_teardowns());
    });
  }
  if (!inactive_.empty()) close_timer_.set_deadline(Clock::now() + kCloseCheckInterval);
}

}  // namespace madtun
