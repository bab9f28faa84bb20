// The open ports. Only the routing thread may use this class, except where noted.
//
// A port that leaves the configuration cannot be closed at once, because the SA would keep the
// alias GUIDs of its VFs indefinitely, and a peer would stay connected after a lost DREQ. It is
// retired: it runs with no VFs until its aliases are released and its teardowns have ended.
#pragma once

#include <mutex>

#include "daemon/port/port_service.hpp"

namespace madtun {

class PortSet {
 public:
  using Services = std::vector<std::unique_ptr<PortService>>;
  // A copy that another thread may read. That thread must not dereference `service`.
  struct OpenPort {
    PortService* service;
    PortIdentity identity;
  };
  struct VfLocation {
    PortService& port;
    const Vf& vf;
  };

  explicit PortSet(const PortDependencies& dependencies);

  const Services& get_running() const { return running_; }
  bool is_running(const PortService& port) const;
  // Includes the ports that are not running.
  std::vector<OpenPort> list_open_ports() const;
  std::optional<VfLocation> find_vf(const std::string& name) const;
  // Returns a key for StateStore that is not in use. It is based on `name`.
  std::string make_storage_key(const PortName& name) const;

  // Adds a port that is not yet running. Call activate() or retire() next.
  PortService& add(std::unique_ptr<PortService> port) {
    return *inactive_.emplace_back(std::move(port));
  }
  // Makes a new or retired port a running one.
  void activate(PortService& port);
  // Removes the port's VFs, which must have no sockets, and closes it once it is idle.
  void retire(PortService& port);

  // No port is closed while the returned lock is held. Thread-safe.
  std::unique_lock<std::mutex> defer_closing() { return std::unique_lock(close_mutex_); }

 private:
  void close_retired();

  const StateStore& store_;
  Services running_;
  Services inactive_;       // New and retired ports.
  std::mutex close_mutex_;  // The routing thread never blocks on it.
  EventLoop::Source close_timer_;
};

}  // namespace madtun
