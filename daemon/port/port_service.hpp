// A running port: its wire, router and tunnels, driven by the event loop.
//
// The router does no I/O. This class passes it the received MADs and, as its delegate, performs its
// output. Every wake-up for the port, from a guest, the wire or a deadline, ends in
// run_iteration(), which reads a batch from each busy tunnel and from the wire, runs the router's
// expired timers, and flushes the output to guests. An iteration does a bounded amount of work. If
// more is pending, it is scheduled again for the loop's next iteration, so that other ports and the
// control socket are served in between.
//
// Waking a thread costs more than routing a MAD, and a guest often sends its next request within
// microseconds of a response. After useful work the port therefore polls its recently used tunnels
// for `busy_poll`, in slices of kPollSlice. The Spinner suspends polling if it fails repeatedly, as
// on a host with no idle core.
//
// A placeholder is a port whose adapter is absent. It gives its VFs sockets and a down link, and
// does not open the stored state, which therefore stays intact for the port that replaces it.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "config/config.hpp"
#include "daemon/port/cm_status.hpp"
#include "daemon/port/ipoib_worker.hpp"
#include "daemon/port/port_recorder.hpp"
#include "daemon/port/tunnels.hpp"
#include "daemon/state/state_store.hpp"
#include "sqp/wire.hpp"

namespace madtun {

class PortService final : RouterDelegate, IpoibDelegate {
 public:
  // The port's key in StateStore, and the identity that is stored to match it at the next startup.
  struct Storage {
    std::string key;
    PortIdentity identity;
  };

  PortService(const PortDependencies& dependencies, PortIdentity identity, Storage storage,
              std::unique_ptr<Wire> wire);

  ~PortService() override;

  // Release a VF's socket before the VF is removed, and add its socket after the VF is added.
  void configure(const PortConfig& config, const std::vector<VfPolicy>& policies);
  // See Router::change_vfs(). Valid only after configure().
  void change_vfs(std::span<const VfId> removed, std::span<const VfPolicy> policies);
  void swap_stored_vfs(std::unordered_set<std::string>& names) { stored_vfs_.swap(names); }
  void set_function(VfId vf, const FunctionState& function, bool should_query_sa) {
    router_.set_function(vf, function, should_query_sa, Clock::now());
    poll_source_.set_enabled(true);
  }
  void start_probe() {
    router_.start_probe(Clock::now());
    poll_source_.set_enabled(true);
  }
  void check_reach(const ReachQuery& query);

  const PortConfig& get_config() const { return config_; }
  // These two change when the device is renamed.
  const PortIdentity& get_identity() const { return identity_; }
  const PortName& get_port_name() const { return identity_.name; }
  const std::string& get_storage_key() const { return storage_.key; }
  // Empty if the device has no error.
  const std::string& get_wire_error() const { return wire_error_; }
  // Constant, so any thread may call it.
  bool is_placeholder() const { return is_placeholder_; }
  void set_placeholder_reason(std::string reason) { wire_error_ = std::move(reason); }
  CmStatus get_cm_status() const { return make_cm_status(router_.get_cm_ownership(), *wire_); }
  // Returns the record that `connection` would have if it ended now.
  HistoryEntry make_connection_entry(const Vf& vf, const Connection& connection) const {
    return recorder_.make_connection_entry(vf, connection);
  }
  const Router& get_router() const { return router_; }
  const Tunnels& get_tunnels() const { return tunnels_; }
  Tunnels& get_tunnels() { return tunnels_; }
  const std::string& get_runtime_dir() const { return dependencies_.runtime_dir; }
  bool is_stored(const Vf& vf) const { return stored_vfs_.contains(vf.policy.name); }

 private:
  static constexpr size_t kWireBatchSize = 32;
  static constexpr Duration kPollSlice = 25us;

  bool send_to_wire(const WireAddress& address, const Mad& mad, Milliseconds timeout,
                    VfId sender) override;
  Reason send_to_guest(AttachmentId attachment, const GuestAddress& address,
                       const Mad& mad) override;
  bool register_methods(const Registration& registration) override;
  CmSteering* get_cm_steering() override { return wire_->get_cm_steering(); }
  IpoibDelegate* get_ipoib_delegate() override { return this; }
  uint32_t generate_random() override;
  void record_event(const Event& event) override;
  void on_connection_ended(const Vf& vf, const Connection& connection, AttachmentId attachment,
                           ConnectionEnding ending) override {
    recorder_.record_connection_end(vf, connection, attachment, ending);
  }
  void on_vf_changed(const Vf& vf) override;
  uint64_t store_record(const StoredRecord& record) override;
  void erase_record(const StoredRecord& record) override;

  void configure_qp(Partition partition, const IpoibQpConfig& config) override;
  void close_qp(Partition partition) override { ipoib_worker_->configure_qp(partition, {}); }
  void send_packet(const NeighborPacket& packet) override { ipoib_worker_->send_packet(packet); }
  void send_resolution(AttachmentId attachment, const AddressResolution& resolution) override {
    tunnels_.send_resolution(attachment, resolution);
  }

  PortPolicy make_router_policy() const;
  void receive_from_wire(Time now);
  void update_busy_poll(bool had_work, Time now);
  void on_port_event();
  void on_ipoib_event();
  void log_cm_status();
  void log_port_limitations(const Port& old_port);
  void run_iteration();

  const PortDependencies& dependencies_;
  PortConfig config_;
  std::unordered_set<std::string> stored_vfs_;
  std::unordered_map<VfId, std::string> logged_states_;
  std::string logged_cm_status_;
  PortIdentity identity_;
  const bool is_placeholder_;
  Storage storage_;  // Empty for a placeholder.
  bool is_store_open_ = false;
  std::unique_ptr<Wire> wire_;
  std::string wire_error_;
  std::optional<IpoibWorker> ipoib_worker_;               // Empty until a VF has addresses.
  PortRecorder recorder_{dependencies_.tracer, router_};  // Its constructor only keeps the two.
  Router router_;
  Tunnels tunnels_;
  std::array<WirePacket, kWireBatchSize> receive_buffer_;
  // A MAD was delivered to a guest since the last check in run_iteration().
  bool has_delivered_ = false;
  Spinner spinner_;
  std::optional<Time> poll_deadline_;
  EventLoop::Source wire_source_;
  EventLoop::Source event_source_;
  EventLoop::Source ipoib_source_;
  EventLoop::Source timer_;
  EventLoop::Source poll_source_;
};

}  // namespace madtun
