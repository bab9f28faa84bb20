// The libibumad implementation of Wire. One descriptor sends, and so receives the responses; on
// RoCE the send workers do that instead. Each claimed class has a separate descriptor, so that
// changing a claim does not affect outstanding requests. That descriptor also sends the class's
// RMPP responses, since it receives their ACKs.
//
// A descriptor that has failed, for example in an adapter reset, is permanently invalid. All
// descriptors are then closed and the port is reported as down, until they can be reopened with the
// same claims.
#include <sys/timerfd.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <system_error>

#include "async/backoff.hpp"
#include "mad/sa.hpp"
#include "mad/smp.hpp"
#include "os/fd.hpp"
#include "sqp/port_watcher.hpp"
#include "sqp/send_workers.hpp"
#include "sqp/steering_module.hpp"
#include "sqp/umad_file.hpp"

namespace madtun {
namespace {

constexpr Milliseconds kReopenDelay = 500ms;
constexpr Milliseconds kMaxClaimDelay = 32s;

// The kernel passes a directed-route SMP at the end of its path to the adapter's firmware, and
// blocks until the response. Only one with a non-zero hop count and a zero hop pointer is certain
// to leave the port.
bool may_end_in_firmware(const Mad& mad) {
  const auto& smp = mad.view<Smp<>>();
  return smp.header.mgmt_class == UMAD_CLASS_SUBN_DIRECTED_ROUTE &&
         (smp.get_hop_cnt() == 0 || smp.get_hop_ptr() != 0);
}

// For a port that requires a GRH. The GID of a LID is known only for the SA, which has a well-known
// GID, and for the port's own PMA. Other addresses are unchanged: a response has a GRH if its
// request had one, and the router refuses other MADs without one.
WireAddress add_grh(WireAddress address, const MadHeader& header, const Port& port) {
  Peer& peer = address.peer;
  const bool is_own_pma = header.mgmt_class == UMAD_CLASS_PERF_MGMT && port.has_lid(peer.lid);
  if (peer.has_grh != 0 || !(is_sa(header) || is_own_pma)) return address;
  peer.has_grh = 1;
  peer.gid = port.make_gid(is_own_pma ? port.guid : kSaWellKnownGuid);
  peer.hop_limit = peer.traffic_class = 0;
  peer.flow_label = 0;
  address.gid_index = {};
  return address;
}

class UmadWire : public Wire {
 public:
  explicit UmadWire(const HostPort& port)
      : name_(port.name), send_file_(std::in_place, name_), workers_(name_), watcher_(port) {
    if (!send_file_->has_qp(kGsiQp)) {
      throw std::runtime_error(name_.to_string() + " has no QP1: it is a plane of a multi-plane " +
                               "port, and only for SMPs; name the port's main device");
    }
    fds_.add(send_file_->get_fd());
    fds_.add(workers_.get_fd());
    for (const int source : {watcher_.get_fd(), has_event_.get_fd(), reopen_timer_.get()}) {
      event_fds_.add(source);
    }
    if (send_file_->is_kernel_device()) steering_.emplace(port);
    if (steering_ && steering_->get_event_fd() >= 0) event_fds_.add(steering_->get_event_fd());
  }

  int get_fd() const override { return fds_.get_fd(); }
  int get_event_fd() const override { return event_fds_.get_fd(); }

  std::optional<PortEvent> pop_event() override {
    has_event_.clear();
    const std::string old_error = wire_error_;
    const std::optional<PortEvent> watcher_event = watcher_.pop_event();
    if (watcher_event) apply_event(*watcher_event);
    if (uint64_t count = 0; read(reopen_timer_.get(), &count, sizeof count) > 0)
      reopen_descriptors();
    const bool was_closed = std::exchange(was_closed_, false);
    const bool has_steering_changed = steering_ && steering_->handle_events();
    if (!watcher_event && !was_closed && !has_steering_changed && wire_error_ == old_error)
      return std::nullopt;
    // The watcher's fault is the cause of any other.
    PortEvent event{port_, watcher_event && watcher_event->sm_changed, was_closed,
                    port_error_.empty() ? wire_error_ : port_error_, identity_};
    if (!send_file_) event.port.state = LinkState::down;
    if (get_cm_steering() == nullptr) event.port.host_addresses.clear();
    return event;
  }

  CmSteering* get_cm_steering() override {
    return steering_ && steering_->is_available() ? &*steering_ : nullptr;
  }
  std::string get_steering_error() const override {
    return steering_ ? steering_->get_error() : "";
  }

  size_t poll(std::span<WirePacket> packets) override {
    size_t count = 0;
    const auto receive_from = [&](UmadFile& file, size_t limit) {
      while (count < limit && file.receive(packets[count])) ++count;
    };
    // A quarter of the batch is reserved for requests, so that responses cannot starve them.
    const size_t response_limit = packets.size() - packets.size() / 4;
    if (has_used_workers_) {
      std::optional<WirePacket> response = workers_.pop_resolved();
      if (response && !finish_response(*response)) packets[count++] = std::move(*response);
      count += workers_.poll(packets.first(response_limit).subspan(count));
    }
    try {
      if (send_file_ && !port_.is_roce()) receive_from(*send_file_, response_limit);
      for (auto& [key, file] : claims_) receive_from(file, packets.size());
      // On RoCE nothing arrives on this descriptor, but reading it shows whether it has failed.
      if (send_file_ && port_.is_roce() && count == 0) receive_from(*send_file_, response_limit);
    } catch (const std::system_error& error) {
      close_all(error.what());
    }
    return count;
  }

  bool post(const WireAddress& address, const Mad& mad, Milliseconds timeout,
            uint32_t sender) override {
    if (!send_file_) return false;
    if (port_.is_roce() || may_end_in_firmware(mad)) {
      has_used_workers_ = true;
      return workers_.post(address, mad, timeout, sender);
    }
    UmadFile* const listener = needs_listening_agent(mad) ? find_listener(mad) : nullptr;
    UmadFile& file = listener != nullptr ? *listener : *send_file_;
    if (file.send(port_.grh_required ? add_grh(address, mad.header(), port_) : address, mad,
                  timeout)) {
      return true;
    }
    // These errors indicate a failed descriptor. Any other concerns only this MAD.
    if (const int error = errno;
        error == EIO || error == ENODEV || error == ENXIO || error == EBADF) {
      close_all(std::string("umad_send: ") + std::strerror(error));
    }
    return false;
  }

  bool claim(const Registration& registration) override {
    if (send_file_ && !register_claim(registration)) return false;
    granted_methods_[registration.agent_key] = registration.methods;
    if (!registration.methods) granted_methods_.erase(registration.agent_key);
    return true;
  }

 private:
  void apply_event(const PortEvent& watcher_event) {
    port_ = watcher_event.port;
    port_error_ = watcher_event.error_message;
    identity_ = watcher_event.identity;
    if (!identity_) return;
    name_ = identity_->name;
    workers_.set_port_name(name_);
    if (steering_) steering_->set_port(*identity_);
  }

  UmadFile* find_listener(const Mad& response) {
    const auto it = claims_.find(AgentKey::from_mad(response));
    return it == claims_.end() ? nullptr : &it->second;
  }

  // A worker has sent the first segment, which may have been the only one.
  bool finish_response(const WirePacket& response) {
    if (response.mad.size() <= kMadSize) return true;
    UmadFile* const listener = find_listener(response.mad);
    return listener != nullptr && listener->send(response.address, response.mad, 0ms);
  }

  bool register_claim(const Registration& registration) {
    const AgentKey& key = registration.agent_key;
    const auto it = claims_.find(key);
    if (it != claims_.end()) {
      if (registration.methods) return it->second.listen(registration);
      fds_.remove(it->second.get_fd());
      claims_.erase(it);
    }
    if (!registration.methods) return true;
    try {
      UmadFile& file = claims_.try_emplace(key, name_).first->second;
      fds_.add(file.get_fd());
      if (file.listen(registration)) return true;
      fds_.remove(file.get_fd());
    } catch (const std::runtime_error&) {  // There is no descriptor, or no device.
    }
    claims_.erase(key);
    return false;
  }

  // Each worker thread detects the failure of its own descriptor.
  void close_all(const std::string& cause) {
    for (const auto& [key, file] : claims_) fds_.remove(file.get_fd());
    claims_.clear();
    if (send_file_) fds_.remove(send_file_->get_fd());
    send_file_.reset();
    wire_error_ =
        name_.to_string() + " has failed (" + cause + "); it is reopened as soon as it can be";
    was_closed_ = true;
    has_event_.raise();
    claim_backoff_.reset();
    schedule_reopen(kReopenDelay);
  }

  void reopen_descriptors() {
    if (!identity_) return schedule_reopen(kReopenDelay);  // Another device may have its old name.
    try {
      if (!send_file_) fds_.add(send_file_.emplace(name_).get_fd());
    } catch (const std::runtime_error&) {
      send_file_.reset();
      return schedule_reopen(kReopenDelay);
    }
    wire_error_.clear();
    // The kernel logs each rejected registration, hence the back-off. CM is tried only once,
    // because ib_cm keeps it until it is unloaded: the router then reports it as taken, as at
    // start-up.
    for (const auto& [key, methods] : std::map(granted_methods_)) {
      if (claims_.contains(key) || register_claim({key, methods})) continue;
      if (key.mgmt_class == UMAD_CLASS_CM) {
        granted_methods_.erase(key);
        continue;
      }
      wire_error_ = "since " + name_.to_string() + " came back, the host serves management class " +
                    std::to_string(key.mgmt_class) + "; VFs get its requests again once it lets go";
    }
    if (!wire_error_.empty()) schedule_reopen(claim_backoff_.next_delay(0));
  }

  void schedule_reopen(Duration delay) const {
    const itimerspec expiry{.it_value = {delay / 1s, (delay % 1s) / 1ns}};
    timerfd_settime(reopen_timer_.get(), 0, &expiry, nullptr);
  }

  PortName name_;
  EpollSet fds_;
  std::optional<UmadFile> send_file_;  // Empty from a failure until it is reopened.
  SendWorkers workers_;
  bool has_used_workers_ = false;
  std::map<AgentKey, UmadFile> claims_;
  std::map<AgentKey, Methods> granted_methods_;  // The claims to restore after reopening.
  std::optional<SteeringModule> steering_;       // Empty unless the port is the kernel's.
  // These three are from the watcher's last event.
  Port port_;
  std::optional<PortIdentity> identity_;
  std::string port_error_;

  std::string wire_error_;
  ExponentialBackoff claim_backoff_{kReopenDelay, kMaxClaimDelay};
  bool was_closed_ = false;  // Since the last event.
  EpollSet event_fds_;
  EventFd has_event_;
  Fd reopen_timer_{timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC), "timerfd_create"};
  PortWatcher watcher_;
};

}  // namespace

std::unique_ptr<Wire> open_umad_wire(const HostPort& port) {
  return std::make_unique<UmadWire>(port);
}

}  // namespace madtun
