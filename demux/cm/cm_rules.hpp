// The rules of the Communication Management class.
//
// On InfiniBand, CM messages rarely have a GRH, so they are routed by their payload: a request by
// the destination address in its RDMA-CM header or else by its remote GID, and other messages by
// the connection table. Only the guest's communication ID, its CA GUID and the TID are rewritten.
//
// A process that runs its own CM owns the connections that it initiates, and those to the service
// IDs that it has claimed. All other connections belong to the VF's raw listener, which is the
// process that listens for the Send method.
#pragma once

#include "demux/class_rules.hpp"
#include "demux/cm/cm_agent.hpp"
#include "demux/cm/connection_tracker.hpp"
#include "demux/cm/steering_probe.hpp"
#include "demux/vf/listeners.hpp"

namespace madtun {

class CmRules : public ClassRules {
 public:
  // Called when a REQ is rejected, or gets no response, in a way that an outdated path would cause.
  using PeerCallback = std::move_only_function<void(Partition, Guid)>;

  CmRules(const Context& context, TransactionManager& transaction_manager,
          const Listeners& listeners, ServiceRegistry& services, PeerCallback on_peer_unreachable)
      : ClassRules(context, transaction_manager),
        listeners_(listeners),
        services_(services),
        on_peer_unreachable_(std::move(on_peer_unreachable)) {}

  CmOwnership get_ownership() const { return agent_.get_ownership(); }
  const ConnectionTable& get_connections() const { return tracker_.get_table(); }
  bool has_teardowns() const { return tracker_.get_teardowns().is_retransmitting(); }
  void start_probe() { probe_.start_probe(get_ownership() == CmOwnership::shared); }
  SteeringProbeResult get_probe_result() const { return probe_.get_result(); }

  Verdict check_permission(const Vf& vf, const Mad& mad) const override;
  Verdict check_payload(Outbound& out) const override;
  Verdict send(Outbound& out) override;
  Verdict on_request(Inbound& in) override;
  std::optional<Mad> make_refusal(const Mad& mad, Verdict verdict) const override;
  Reason check_listener(const Vf& vf, const Registration& registration) const override;
  ClaimResult claim_service(Vf& vf, AttachmentId attachment, const ServiceClaim& claim);

  // Returns null unless `mad` is a CM message and the table is too large for the CPU cache.
  const CmIds* get_ids_to_prefetch(Bytes mad) const {
    constexpr size_t kCachedEntries = 2048;
    const CmIds* const ids =
        get_connections().size() > kCachedEntries ? view_as<CmIds>(mad) : nullptr;
    return ids != nullptr && ids->header.mgmt_class == UMAD_CLASS_CM ? ids : nullptr;
  }
  void prefetch(VfId vf, AttachmentId attachment, const CmIds& outbound_ids) const {
    const CmProcessId process = services_.find_process(attachment);
    ConnectionTable::prefetch(
        get_connections().find_by_guest_id(vf, process, outbound_ids.local_comm_id));
  }
  void prefetch(const CmIds& inbound_ids) const {
    ConnectionTable::prefetch(get_connections().find_by_wire_id(inbound_ids.remote_comm_id));
  }

  void on_listener_removed(const Vf& vf) override { tracker_.terminate_orphans(vf, {}); }
  void on_process_ended(const Vf& vf, CmProcessId process) {
    tracker_.terminate_orphans(vf, process);
  }
  void on_send_failed(const Mad& mad);
  void on_vf_changed(const VfPolicy& previous, Vf& vf) override;
  void on_vf_removed(Vf& vf) override;
  void on_port_changed(PortChange change) override;
  void save(PersistentState& state) const override;
  void restore(const PersistentState& state) override;

 private:
  Reason check_rdma_cm_allowed(const Vf& vf) const;
  // For a request that is addressed to this port: whether it is for the host, and not for a VF.
  bool is_addressed_to_host(const Outbound& out) const;
  // These two handle a REQ or SIDR_REQ.
  Verdict check_connection_request(Outbound& out) const;
  Verdict on_connection_request(Inbound& in);
  Recipient find_roce_recipient(const Inbound& in) const;
  Recipient find_infiniband_recipient(Inbound& in) const;
  // For a SIDR_REQ that has neither a GRH nor an IP address.
  Recipient find_only_server(const Inbound& in) const;
  // Returns the process that has claimed the request's service ID, or else the raw listener.
  AttachmentId find_server(const Vf& vf, const Inbound& in) const;
  void report_unreachable_peer(const Connection& connection);

  const Listeners& listeners_;
  ServiceRegistry& services_;
  PeerCallback on_peer_unreachable_;
  CmAgent agent_;
  bool is_configured_ = false;
  std::set<VfId> restored_vfs_;  // Their connections have yet to be checked against their policy.
  // These two refer to each other, and neither constructor uses the reference.
  ConnectionTracker tracker_{context_, transaction_manager_, services_, steering_};
  SteeringRules steering_{context_, tracker_.get_table(), tracker_.get_teardowns()};
  SteeringProbe probe_{context_, transaction_manager_, steering_};
};

}  // namespace madtun
