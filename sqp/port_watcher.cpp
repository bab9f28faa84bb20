#include "sqp/port_watcher.hpp"

#include <poll.h>

#include "os/thread.hpp"

namespace madtun {
namespace {

constexpr int kIntervalWithEventsMs = 2000;
constexpr int kIntervalWithoutEventsMs = 250;
// After a change of the host, the port is read again at this time and not for further changes. That
// bounds the rate of reads, and covers a notification that precedes the change of sysfs.
constexpr int kChangeHoldoffMs = 100;

PortEvent make_port_event(const PortSnapshot& snapshot) {
  return {.port = snapshot.port,
          .error_message = snapshot.error_message,
          .identity = snapshot.identity};
}

}  // namespace

PortWatcher::PortWatcher(const HostPort& port) : reader_(port), published_(reader_.read()) {
  event_ = make_port_event(published_);
  thread_ = start_thread("port-watcher", [this] { monitor_port(published_); });
}

PortWatcher::~PortWatcher() {
  stop_.raise();
  thread_.join();
}

std::optional<PortEvent> PortWatcher::pop_event() {
  const std::scoped_lock lock(mutex_);
  has_event_.clear();
  return std::exchange(event_, std::nullopt);
}

void PortWatcher::publish_snapshot(PortSnapshot snapshot, bool sm_changed) {
  snapshot.port = sma_.apply_attributes(std::move(snapshot.port));
  if (snapshot == published_ && !sm_changed) return;
  published_ = std::move(snapshot);
  PortEvent event = make_port_event(published_);
  const std::scoped_lock lock(mutex_);
  event.sm_changed = sm_changed || (event_ && event_->sm_changed);
  event_ = std::move(event);
  has_event_.raise();
}

void PortWatcher::monitor_port(PortSnapshot snapshot) {
  for (bool sm_changed = false, has_host_changed = false;;) {
    sma_.start_if_changed(snapshot.identity.value_or(PortIdentity()).name, snapshot.port);
    publish_snapshot(snapshot, std::exchange(sm_changed, false));
    std::array<pollfd, 4> fds{{{stop_.get_fd(), POLLIN, 0},
                               {reader_.get_event_fd(), POLLIN, 0},
                               {sma_.get_fd(), POLLIN, 0},
                               {has_host_changed ? -1 : reader_.get_change_fd(), POLLIN, 0}}};
    const auto& [stop, events, sma, changes] = fds;
    const int interval_ms = events.fd >= 0 ? kIntervalWithEventsMs : kIntervalWithoutEventsMs;
    poll(fds.data(), fds.size(), has_host_changed ? kChangeHoldoffMs : interval_ms);
    has_host_changed = changes.revents != 0;
    if (stop.revents != 0) return;
    if (sma.revents != 0) {
      sma_.handle_response();
    } else {
      sm_changed = reader_.read_events((events.revents & (POLLERR | POLLHUP)) != 0);
      snapshot = reader_.read();
    }
  }
}

}  // namespace madtun
