// The router of one port, in both directions.
//
// It does no I/O, reads no clock and logs nothing: every call receives the current time, and every
// effect goes through the RouterDelegate. It must be used from one thread only.
#pragma once

#include <memory>
#include <span>

#include "demux/explanation.hpp"
#include "demux/ipoib/ipoib_delegate.hpp"
#include "demux/persistent_state.hpp"
#include "demux/router_delegate.hpp"
#include "demux/sa_trust.hpp"
#include "demux/vf/vf_table.hpp"
#include "mad/rdma_cm.hpp"

namespace madtun {

class ConnectionTable;
class SaRegistrations;
struct ProbeResult;
struct ReachQuery;
enum class SteeringProbeResult : uint8_t;

class Router {
 public:
  Router(RouterDelegate& delegate, const Port& get_port, PersistentState state, Time now);
  ~Router();

  // Replaces the port's VFs with `policies`. A VF whose name and policy are unchanged is not
  // affected. The first call restores the applicable records of the constructor's `state` and
  // discards the others without calling erase_record(), so the caller must then replace the stored
  // state with save().
  void configure(const PortPolicy& port, const std::vector<VfPolicy>& policies, Time now);
  // The incremental form of configure(), for use after its first call. Removes the VFs in
  // `removed`, which must be sorted, and adds or updates those in `policies`. Other VFs cost almost
  // no time.
  void change_vfs(const PortPolicy& port, std::span<const VfId> removed,
                  std::span<const VfPolicy> policies, Time now);
  void set_port(const Port& port, Time now);
  // Updates the state of the VF's SR-IOV function. If `should_recheck` is true and the SA's last
  // result for the function was an error, the SA is queried again at once.
  void set_function(VfId vf, const FunctionState& function, bool should_recheck, Time now);
  // Call when the adapter reports an SM change or a ClientReregister event.
  void on_sm_changed(Time now);
  // Call when the wire has failed or recovered. Its registered methods and outstanding requests may
  // have been lost.
  void on_wire_changed(bool was_closed, Time now);
  // Call when every record passed to RouterDelegate::store_record(), up to `serial`, is on disk.
  void on_stored(uint64_t serial, Time now);
  // For `madtun doctor --probe`. It takes seconds; get_probe_result() and
  // get_steering_probe_result() show whether it is running.
  void start_probe(Time now);
  // For `madtun reach`.
  void check_reach(ReachQuery query, Time now);
  // Must be the last call. The VFs' records stay at the SA, for the next start.
  void stop();

  Reason add_listener(VfId vf, const Listener& listener, Time now);
  void remove_listener(VfId vf, const Listener& listener, Time now);
  // Declares that the attachment runs its own CM. Call it before any of its MADs and service
  // claims.
  void attach_cm(VfId vf, AttachmentId attachment, CmProcessId process);
  ClaimResult claim_service(VfId vf, AttachmentId attachment, const ServiceClaim& claim, Time now);
  void release_service(VfId vf, AttachmentId attachment, const ServiceClaim& claim);
  void detach(VfId vf, AttachmentId attachment, Time now);
  void set_guests(VfId vf, GuestPresence guests, Time now);

  // On InfiniBand. If the result is empty, IpoibDelegate::send_resolution() reports it later.
  std::optional<AddressResolution> resolve_address(VfId vf, AttachmentId attachment,
                                                   const Gid& address, Time now);
  void on_neighbor_packet(const NeighborPacket& packet, Time now);
  void on_ipoib_qp_changed(Partition partition, const IpoibQpResult& result, Time now);

  // Both of these modify `packet`.
  void route_from_guest(VfId vf, AttachmentId attachment, GuestPacket& packet, Time now);
  void route_from_wire(WirePacket& packet, Time now);

  // Call these for each MAD of a batch before routing any. They prefetch the table entries that it
  // needs, so that the cache misses of the batch overlap, and modify no state.
  void prefetch_from_guest(VfId vf, AttachmentId attachment, Bytes mad) const;
  void prefetch_from_wire(Bytes mad) const;

  // Runs the checks of route_from_guest(), but sends, counts and modifies nothing.
  Explanation explain(VfId vf, GuestPacket packet) const;

  // Call no later than get_next_deadline(), which any other call may make earlier. Each call runs a
  // bounded number of timers, so the next deadline may already have passed when it returns.
  void advance(Time now);
  Time get_next_deadline() const;

  // The `now` of the current or the last call.
  Time get_time() const;
  const Port& get_port() const;
  const VfTable& get_vfs() const;
  const Counters& get_unowned_counters() const;
  // The port's GUID table according to the SA; empty while unknown.
  const std::vector<Guid>& get_guid_table() const;
  const SaTrust& get_sa_trust() const;
  // Both of these are false until the first response or timeout.
  bool is_sa_responding() const;
  bool is_sm_silent() const;
  const ProbeResult& get_probe_result() const;
  SteeringProbeResult get_steering_probe_result() const;
  size_t get_transaction_count() const;
  CmOwnership get_cm_ownership() const;
  const ConnectionTable& get_connections() const;
  // Returns AttachmentId::none unless the process of `connection` is attached.
  AttachmentId find_attachment(const Connection& connection) const;
  std::vector<ServiceClaim> get_service_claims(VfId vf) const;
  const SaRegistrations& get_registrations() const;
  size_t count_subscriptions(VfId vf) const;
  // Whether the SA may have an alias that the router must maintain or release.
  bool has_aliases() const;
  // Whether the DREQ or REJ of a terminated connection is still being retransmitted.
  bool has_teardowns() const;
  // Whether the VF's GUID is a duplicate that a migration to this port would explain.
  bool is_awaiting_handover(const Vf& vf) const;
  bool is_releasing(Guid alias) const;
  const MemoryBudget& get_memory_budget() const;
  PersistentState save() const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace madtun
