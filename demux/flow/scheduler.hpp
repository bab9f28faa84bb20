// Shares the wire among the VFs.
//
// Each VF has a rate limit, and a window that limits its requests in flight, within one window for
// the port. A MAD that cannot be sent yet is queued in the VF's Flow, and the VFs with queued MADs
// are served round-robin, one MAD at a time. Internal requests bypass the scheduler. A VF's first
// request bypasses the port's window, which other VFs can fill with requests to a dead destination.
//
// The SA processes requests in order, so one VF's requests delay those of all others. A VF is
// therefore charged for the size of each response (see cost.hpp). While it has an expensive request
// in flight, its next request is delayed until the response, or for about the time that such a
// request costs at the VF's rate on a large fabric.
#pragma once

#include "demux/flow/delivery.hpp"
#include "demux/flow/transaction_table.hpp"

namespace madtun {

// Checks whether a queued MAD may still be sent. It may update Outbound::route.
using AdmissionCheck = std::move_only_function<Verdict(Outbound&)>;

class Scheduler : public Component {
 public:
  static constexpr uint32_t kPortWindow = 1024;
  static constexpr uint32_t kMaxQueuedMessages = 2048;  // Per VF.
  static constexpr uint64_t kLookupCost = 10;
  static constexpr Duration kTableDelay = 250ms;  // Independent of the rate, as a table is large.

  // `send_queued_request` must remove the first entry of the VF's Flow::queued_requests.
  Scheduler(const Context& context, MadDelivery& delivery, AdmissionCheck& recheck_admission,
            std::move_only_function<void(Vf&)> send_queued_request)
      : Component(context),
        delivery_(delivery),
        recheck_admission_(recheck_admission),
        send_queued_request_(std::move(send_queued_request)) {}

  // Sends or queues a MAD that expects no response.
  Verdict send_message(Outbound& out);

  bool can_send_request(const Vf& vf) const {
    const Flow& flow = vf.flow;
    return flow.rate_limiter.is_allowed(context_.now) && flow.sa_busy_until <= context_.now &&
           (flow.in_flight_count == 0 ||
            (flow.in_flight_count < vf.policy.window && in_flight_count_ < kPortWindow));
  }
  // Call after appending to one of the queues of `vf`.
  void schedule_vf(Vf& vf);

  void enter_window(Vf& vf, const Transaction& request);
  // `vf` is null if the VF was removed while `request` was in flight.
  void leave_window(Vf* vf, const Transaction& request);

  void on_vf_changed(const VfPolicy& previous, Vf& vf) override;
  void on_vf_removed(Vf& vf) override;

 private:
  void send_queued_message(Vf& vf);
  void record_verdict(Vf& vf, const Flow::Message& message, Reason failure);
  void on_deadline() override;

  MadDelivery& delivery_;
  AdmissionCheck& recheck_admission_;
  std::move_only_function<void(Vf&)> send_queued_request_;
  std::deque<VfId> scheduled_vfs_;  // The VFs with queued MADs, in round-robin order.
  uint32_t in_flight_count_ = 0;    // Guests' requests on the whole port.
};

}  // namespace madtun
