// The tunnel QP that a VF's guests share if they use the verbs transport. It is created for the
// first of them, and driven by the event loop.
#pragma once

#include "daemon/runtime/event_loop.hpp"
#include "demux/vf/vf.hpp"
#include "tunnel/verbs/verbs.hpp"

namespace madtun {

class VfTunnelQp {
 public:
  static constexpr uint32_t kMaxAttachments = 64;

  // `on_work` is called after the QP has handled completions or retransmissions.
  VfTunnelQp(EventLoop& loop, int port_number, EventLoop::Handler on_work)
      : loop_(loop), port_number_(port_number), on_work_(std::move(on_work)) {}

  // Throws a TunnelError, which is sent to the guest, if the policy or the port does not allow a
  // QP.
  std::shared_ptr<TunnelQp> open(const Vf& vf, const Port& port);
  // Closes the QP if the VF can no longer use it, and returns the reason. Otherwise returns
  // nullopt.
  std::optional<std::string> close_if_unusable(const Vf& vf, const Port& port);
  // Call after a send, which may have advanced the retransmission deadline.
  void update_timer() { retransmit_timer_.set_deadline(qp_->get_next_deadline()); }

  size_t get_buffer_bytes() const { return qp_ ? qp_->get_buffer_bytes() : 0; }
  // The counters accumulate across QPs.
  const VerbsCounters& get_counters() const { return counters_; }

 private:
  EventLoop& loop_;
  int port_number_;
  EventLoop::Handler on_work_;
  VerbsCounters counters_;
  std::shared_ptr<TunnelQp> qp_;
  std::optional<uint32_t> device_index_;  // Of the adapter when qp_ was created.
  EventLoop::Source completion_source_, retransmit_timer_;
};

}  // namespace madtun
