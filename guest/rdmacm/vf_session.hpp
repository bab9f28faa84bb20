// Connects one Device of the ucma layer to its VF's tunnel and to the physical adapter.
//
// It is not thread-safe. Its clock is paused while the tunnel is disconnected, so that no retry is
// consumed then.
#pragma once

#include <functional>

#include "guest/rdmacm/neighbor_resolver.hpp"
#include "guest/rdmacm/ucma/ucma.hpp"
#include "guest/tunnel_link.hpp"

namespace madtun::rdmacm {

class VfSession : VfHost, Link::Receiver {
 public:
  // Adds the VF to `ucma`. Other threads call `on_work` when process_io() is required.
  VfSession(Ucma& ucma, std::unique_ptr<TunnelLink> link, std::function<void()> on_work);

  const Port& get_port() override { return link_->get_port(); }
  // Throws if the adapter is absent or cannot be opened, or if the VF may not use RDMA-CM.
  void require_adapter();

  // Call process_io() when get_fd() is readable, and by get_next_deadline().
  int get_fd() const { return link_->get_fd(); }
  Time get_next_deadline();
  void process_io(bool is_readable);
  // Processes what the tunnel has received since its last use, and requests a wake-up on get_fd().
  // Returns false if it was unused since the previous call.
  bool arm();

  void flush_before_exit(Time deadline);
  // Call in the child of a fork, whose parent still uses the verbs context.
  void leak_adapter();

 private:
  Time get_time() override;
  AdapterAttributes get_adapter_attributes() override;
  void send(const GuestPacket& packet) override;
  ClaimResult claim(const ServiceClaim& claim) override { return use_link().claim(claim); }
  void release(const ServiceClaim& claim) override { use_link().release(claim); }
  bool resolve_neighbor(const NeighborQuery& query) override;
  void join_group(const Gid& group) override { use_link().join_group(group); }
  void leave_group(const Gid& group) override { use_link().leave_group(group); }
  void resolve_address(const Gid& address) override { use_link().resolve_address(address); }

  void on_receive(GuestPacket& packet) override;

  TunnelLink& use_link();
  void process_replies();
  void update_link_state();
  void handle_device_removal();
  // Returns false if there is no adapter, or it cannot be opened.
  bool reopen_adapter();

  Ucma& ucma_;
  std::unique_ptr<TunnelLink> link_;
  std::shared_ptr<PhysicalAdapter> adapter_;  // Null from a removal until its next use.
  std::optional<uint32_t> device_index_;      // These two are from the previous port data.
  bool was_removed_ = false;
  NeighborResolver neighbors_;
  std::vector<GuestPacket> responses_;  // Received during TunnelLink::poll().
  bool is_armed_ = false;               // The link is unused since its last arm().
  std::optional<Time> disconnect_time_;
  Duration total_downtime_{};  // The sum of the completed disconnections.
  Device& device_;
};

}  // namespace madtun::rdmacm
