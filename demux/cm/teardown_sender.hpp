// Retransmits the DREQ or REJ of each connection that the service has terminated.
//
// A teardown outlives its entry in the connection table, and may outlive its VF. It is charged to
// the VF's memory and rate. It ends with the peer's DREP, DREQ or REJ, or after kMaxRetries. A REJ
// has no acknowledgement, and a peer discards a duplicate.
//
// A MAD within the port is not lost, so it is not retransmitted. Nor is a DREQ that has crossed the
// peer's. The entry of either remains, so that the peer's last message is not an unknown one.
#pragma once

#include <algorithm>
#include <functional>
#include <map>

#include "demux/cm/connection_table.hpp"
#include "demux/flow/delivery.hpp"

namespace madtun {

class TeardownSender {
 public:
  // The kernel's RDMA-CM uses these values.
  static constexpr Duration kRetryInterval = 4096ms;
  static constexpr int kMaxRetries = 15;

  using Callback = std::move_only_function<void(const Connection&)>;

  // `on_finished` is called when a teardown ends.
  TeardownSender(const Context& context, MadDelivery& delivery, Callback on_finished)
      : context_(context), delivery_(delivery), on_finished_(std::move(on_finished)) {}

  bool contains(CommId wire_id) const { return teardowns_.contains(wire_id); }
  bool is_retransmitting() const {
    return std::ranges::any_of(teardowns_,
                               [](const auto& entry) { return entry.second.is_retransmitted; });
  }
  // Returns the connection with the lowest wire ID above `wire_id`, or null.
  const Connection* find_next(CommId wire_id) const {
    const auto it = teardowns_.upper_bound(wire_id);
    return it != teardowns_.end() ? &it->second.connection : nullptr;
  }
  // Sends `message` once. It bypasses the queue, because the VF may be about to be removed.
  void send(const Connection& connection, const Mad& message);
  // Sends `message` after each kRetryInterval.
  void schedule_retries(const Vf& vf, const Connection& connection, const Mad& message);
  // Ends the teardown that `in` acknowledges. Returns false if there is none.
  bool acknowledge(const Inbound& in);

 private:
  struct Teardown final : Timer {
    Teardown(TeardownSender& owner, const Vf& vf, const Connection& terminated, const Mad& mad)
        : Timer(owner.context_.timers),
          sender(owner),
          connection(terminated),
          message(mad),
          lease(vf.memory, sizeof(Teardown) + kNodeBytes) {}
    void on_expired() override { sender.retransmit(*this); }

    static constexpr size_t kNodeBytes = 80;  // In the map and in the timer queue.

    TeardownSender& sender;
    Connection connection;
    Mad message;
    MemoryLease lease;
    int remaining_retry_count = kMaxRetries;
    bool is_retransmitted = !connection.route.is_loopback;
  };

  void retransmit(Teardown& teardown);
  void finish(Teardown& teardown);

  const Context& context_;
  MadDelivery& delivery_;
  Callback on_finished_;
  std::map<CommId, Teardown> teardowns_;  // By wire ID.
};

}  // namespace madtun
