#include "guest/rdmacm/vf_session.hpp"

#include <poll.h>

#include <algorithm>
#include <utility>

#include "guest/diagnostics.hpp"

namespace madtun::rdmacm {

VfSession::VfSession(Ucma& ucma, std::unique_ptr<TunnelLink> link, std::function<void()> on_work)
    : ucma_(ucma),
      link_(std::move(link)),
      device_index_(link_->get_port().device_index),
      neighbors_(std::move(on_work)),
      device_(ucma.add_device(*this)) {}

void VfSession::require_adapter() {
  const Port& port = link_->get_port();
  if (port.is_removed) throw TunnelError("the VF's adapter is absent");
  if (!port.physical) throw TunnelError("the VF does not have rdma_cm = true");
  if (!adapter_) adapter_ = open_adapter(*port.physical);
}

TunnelLink& VfSession::use_link() {
  is_armed_ = false;
  return *link_;
}

void VfSession::send(const GuestPacket& packet) {
  use_link().send(packet);  // A failed send is handled like a lost MAD.
}

void VfSession::on_receive(GuestPacket& packet) {
  // A response may cause a send, which the link does not allow at this point.
  if (packet.mad.header().is_response()) return responses_.push_back(std::move(packet));
  update_link_state();
  handle_device_removal();  // The packet may be for the device's successor.
  device_.receive(packet);
}

// Port updates are coalesced, so a new device index may be the only sign of a removal.
void VfSession::handle_device_removal() {
  const Port& port = link_->get_port();
  const bool is_replaced = device_index_ && port.device_index && device_index_ != port.device_index;
  const bool is_removed = port.is_removed && !was_removed_;
  was_removed_ = port.is_removed;
  if (port.device_index || port.is_removed) device_index_ = port.device_index;
  if (!is_removed && !is_replaced) return;
  // With some drivers, the removal blocks until every verbs context is closed.
  adapter_.reset();
  neighbors_.on_device_removed();
  ucma_.on_device_removed(device_);
}

bool VfSession::reopen_adapter() {
  const Port& port = link_->get_port();
  try {
    if (port.physical && !port.is_removed) require_adapter();
  } catch (const std::runtime_error& error) {  // udev may not have created the node yet.
    print_once(error.what());
  }
  return adapter_ != nullptr;
}

AdapterAttributes VfSession::get_adapter_attributes() {
  if (reopen_adapter()) return adapter_->get_attributes();
  return {.device_index = device_index_.value_or(UINT32_MAX)};
}

// Without an adapter, librdmacm fails to open the device and reports ADDR_ERROR itself.
bool VfSession::resolve_neighbor(const NeighborQuery& query) {
  return !reopen_adapter() || neighbors_.resolve(adapter_, query);
}

Time VfSession::get_time() { return disconnect_time_.value_or(Clock::now()) - total_downtime_; }

void VfSession::update_link_state() {
  if (!link_->is_connected() && !disconnect_time_) disconnect_time_ = Clock::now();
  if (link_->is_connected() && disconnect_time_) {
    total_downtime_ += Clock::now() - *disconnect_time_;
    disconnect_time_.reset();
  }
}

Time VfSession::get_next_deadline() {
  const Time deadline = device_.get_next_deadline();
  if (disconnect_time_ || deadline == kNever) return link_->get_next_deadline();
  return std::min(link_->get_next_deadline(), deadline + total_downtime_);
}

// Any use of the link may have received port data or replies.
void VfSession::process_replies() {
  update_link_state();
  handle_device_removal();
  if (const PortUpdate update = link_->pop_port_update(); update != PortUpdate::none)
    ucma_.on_port_changed(device_, update == PortUpdate::new_tunnel);
  for (const GuestPacket& response : std::exchange(responses_, {})) device_.receive(response);
  for (const JoinReply& reply : link_->pop_join_replies())
    device_.get_roce_driver().on_join_reply(reply.group, reply.is_accepted != 0);
  for (const AddressResolution& resolution : link_->pop_address_resolutions())
    device_.get_infiniband_driver().on_address_resolution(resolution);
}

void VfSession::process_io(bool is_readable) {
  use_link().poll(*this, is_readable || Clock::now() >= link_->get_next_deadline());
  process_replies();
  for (const auto& [query, error] : neighbors_.pop_results())
    device_.get_roce_driver().on_neighbor_result(query, error);
  device_.run_expired_timers();
}

bool VfSession::arm() {
  if (is_armed_) return false;
  while (!is_armed_) {
    is_armed_ = link_->arm();
    if (!is_armed_) link_->poll(*this, false);
    process_replies();
  }
  return true;
}

void VfSession::flush_before_exit(Time deadline) {
  device_.get_bridge().send_pending_dreps();
  while (link_->has_unsent() && Clock::now() < deadline) {
    if (link_->arm())
      wait_for_events(get_fd(), POLLIN, std::min(deadline, link_->get_next_deadline()));
    process_io(true);
  }
}

void VfSession::leak_adapter() {
  static_cast<void>(std::make_unique<decltype(adapter_)>(adapter_).release());
}

}  // namespace madtun::rdmacm
