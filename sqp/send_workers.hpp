// Sends MADs where sending can block.
//
// On RoCE, umad_send resolves the destination's MAC address. For a dead neighbour that takes a
// second, and the kernel holds the descriptor's lock meanwhile. Neither the routing thread nor
// another VF may wait for that, so each sender (a VF, or the service itself) gets a worker: a
// queue, a thread and a umad descriptor. The kernel gives a response to the descriptor that sent
// the request, so a worker also receives. It puts responses, timeouts and MADs that it could not
// send in one shared queue, which the routing thread polls.
//
// On InfiniBand only an SMP for the port itself comes this way, since the kernel has the firmware
// answer it inside umad_send.
//
// A worker begins with its sender's first MAD, and ends once it has been idle and awaits no
// response. Its thread opens and closes the descriptor, and is never joined, so no call here waits
// for the kernel. A worker queues at most kMaxQueuedBytes, and each MAD posted causes at most one
// arrival.
//
// An RMPP response must be sent through the descriptor that listens for its class. The routing
// thread reads that descriptor, so no send may block on it. A worker therefore sends only the first
// segment, which resolves the neighbour's address, and returns the response to the routing thread.
// That thread then sends the complete response without blocking. The RMPP receiver discards the
// duplicate segment.
#pragma once

#include "sqp/wire.hpp"

namespace madtun {

class SendWorkers {
 public:
  static constexpr size_t kMaxQueuedBytes = 4096 * kMadSize;

  explicit SendWorkers(const PortName& name);
  SendWorkers(const SendWorkers&) = delete;
  SendWorkers& operator=(const SendWorkers&) = delete;
  // Discards the MADs that are still queued.
  ~SendWorkers();

  // Sets the port name for new workers. Open descriptors stay valid when the device is renamed.
  void set_port_name(const PortName& name);
  // False if the sender's worker is full, or cannot be started.
  bool post(const WireAddress& address, const Mad& mad, Milliseconds timeout, uint32_t sender);

  // Readable while there are arrivals: responses, timeouts, and the MADs that could not be sent.
  int get_fd() const;
  size_t poll(std::span<WirePacket> packets);
  // Returns an RMPP response whose destination is resolved. Its `unsent_by` is set, in case the
  // send fails. get_fd() is readable while one is pending.
  std::optional<WirePacket> pop_resolved();

 private:
  struct SharedState;

  std::shared_ptr<SharedState> shared_;  // The threads share it, and may outlive this object.
};

}  // namespace madtun
