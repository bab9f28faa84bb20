// One of the process's VFs, as the counterpart of the kernel's cma_device: it has a CM, timers, and
// a driver for each link layer, since the link layer is unknown until its service is reachable.
#pragma once

#include "guest/rdmacm/ucma/cm_bridge.hpp"
#include "guest/rdmacm/ucma/infiniband_driver.hpp"
#include "guest/rdmacm/ucma/roce_driver.hpp"

namespace madtun::rdmacm {

class Device {
 public:
  Device(VfHost& vf, Host& host, IdTable& ids, const PortTable& ports, Multicast& multicast)
      : vf_(vf),
        bridge_(*this, vf, host, ids, ports),
        roce_(*this, vf, host.get_network_stack(), ids, multicast),
        infiniband_(*this, vf, host, ids, multicast) {}

  VfHost& get_vf() { return vf_; }
  const Port& get_port() { return vf_.get_port(); }
  CmBridge& get_bridge() { return bridge_; }
  RoceDriver& get_roce_driver() { return roce_; }
  InfinibandDriver& get_infiniband_driver() { return infiniband_; }
  LinkDriver& get_driver() {
    return get_port().is_roce() ? static_cast<LinkDriver&>(roce_) : infiniband_;
  }

  void receive(const GuestPacket& packet) {
    if (is_sa(packet.mad.header())) return infiniband_.on_sa_response(packet.mad);
    bridge_.get_cm().receive(get_driver().make_return_path(packet.address), packet.mad);
  }

  // Call by get_next_deadline(), on the VF's clock. Any other call may make that deadline earlier.
  void run_expired_timers() {
    bridge_.get_cm().run_expired_timers();
    infiniband_.run_expired_timers();
  }
  Time get_next_deadline() {
    return std::min(bridge_.get_cm().get_next_deadline(), infiniband_.get_next_deadline());
  }

  size_t count_entries() {
    return bridge_.get_cm().count_entries() + roce_.count_entries() + infiniband_.count_entries();
  }

 private:
  VfHost& vf_;
  CmBridge bridge_;
  RoceDriver roce_;
  InfinibandDriver infiniband_;
};

}  // namespace madtun::rdmacm
