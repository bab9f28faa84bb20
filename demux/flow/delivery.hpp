// Passes a MAD that the rules have allowed to the wire or to a guest, immediately and without a
// transaction. It translates P_Keys and GIDs to table indexes, and loops back the traffic between
// two VFs of the port.
#pragma once

#include "demux/component.hpp"
#include "demux/routed_mad.hpp"

namespace madtun {

class MadDelivery : public Component {
 public:
  // A MAD from one VF of the port to another, which the router has yet to route as inbound.
  struct LoopbackMad {
    Route route;
    Mad mad;
    VfId sender;
  };

  using Component::Component;

  // Bypasses the scheduler and records no verdict. A zero `timeout` means no response is expected.
  Reason transmit(const Route& route, const Mad& mad, Milliseconds timeout, VfId sender);
  // Transmits a MAD that the router generated, and records its verdict.
  void send_internal(const Route& route, const Mad& mad, VfId on_behalf_of = VfId::none,
                     CommId wire_id = {});

  Verdict deliver(Vf& vf, AttachmentId attachment, Inbound& in);
  // The source address of `response` is the destination of the guest's request. If it is delivered,
  // the verdict has `action`.
  Verdict deliver_response(const Requester& requester, Mad& response, Event* event = nullptr,
                           Action action = Action::forward);

  std::deque<LoopbackMad>& get_loopback_queue() { return loopback_queue_; }

 protected:
  void record_internal_send(const Route& route, const Mad& mad, Reason failure,
                            CommId wire_id = {});

 private:
  void enqueue_loopback(const Route& route, const Mad& mad, VfId sender);

  std::deque<LoopbackMad> loopback_queue_;
};

}  // namespace madtun
