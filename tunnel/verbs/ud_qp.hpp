// A UD queue pair and its buffers.
//
// Both ends of a tunnel use one port and one GID, so a single address handle serves every send().
// send_to() creates a handle for each datagram. One memory region contains all buffers: a slot for
// each receive, which is reposted as soon as it is read, a ring of send slots, and the overflow
// buffer if there is one. One completion queue serves both directions, and is always armed.
//
// Any failed completion moves the QP to the error state; a link that is down or an oversized
// datagram causes one. poll() then moves the QP through RESET to RTS, which preserves its number,
// so peers need no notification. Datagrams in flight are lost, and ReliableStream retransmits them.
// A wr_id contains the slot and the reset generation, so that completions from before a reset are
// ignored.
#pragma once

#include <sys/types.h>

#include <functional>
#include <map>
#include <memory>

#include "tunnel/protocol.hpp"

struct ibv_ah;
struct ibv_wc;

namespace madtun {

class UdQp {
 public:
  // Buffers are pinned memory, so they are only slightly larger than a GRH and a Datagram. A longer
  // datagram moves the QP to the error state, unless it has an overflow buffer.
  static constexpr size_t kBufferSize = 448;

  struct ReceivedDatagram {
    Peer source;          // Its `gid` is valid only on InfiniBand.
    bool has_local_sgid;  // It has a GRH whose SGID is this QP's GID.
    Bytes payload;
  };
  using Receive = std::function<void(const ReceivedDatagram&)>;

  // All receives share the overflow buffer, which takes the discarded end of a long datagram.
  // Throws std::runtime_error with a message for the user.
  UdQp(const QpAttributes& attributes, uint32_t receive_depth, uint32_t send_depth,
       uint32_t overflow_size = 0);
  ~UdQp();

  const QpAttributes& get_attributes() const { return attr_; }
  uint32_t get_number() const;
  size_t get_buffer_bytes() const { return (receive_depth_ + send_depth_) * kBufferSize; }

  // The completion channel, which is readable when poll() has work.
  int get_fd() const;
  // Returns true if the QP was recovered from the error state.
  bool poll(Time now, const Receive& receive);
  Time get_next_deadline() const { return recovery_time_; }

  // Returns false if the datagram cannot be posted now.
  bool send(uint32_t destination_qp, Bytes payload, Time now);
  // On InfiniBand, from the port's own GID. Returns false if every send slot is in use, or the QP
  // is in the error state. A datagram to an address that the adapter refuses is discarded.
  bool send_to(const Peer& destination, Bytes payload, Time now);
  // Attaches the QP to exactly these multicast groups. Throws std::runtime_error.
  void set_groups(const std::map<Gid, Lid>& groups);
  // Makes send() recreate the address handle. Call it after a loss, because the port's LID or the
  // GID's index may have changed.
  void invalidate_address() { is_address_stale_ = true; }

 private:
  struct VerbsResources;

  bool reset_to_rts();
  bool post_receive(uint32_t slot);
  bool can_send(Bytes payload) const;
  bool post_send(ibv_ah* address, uint32_t destination_qp, Bytes payload, Time now);
  void renew_address(Time now);
  size_t poll_completions(const Receive& receive);
  void handle_completion(const ibv_wc& completion, const Receive& receive);
  void drain();
  uint8_t* get_buffer(uint32_t slot) const;
  uint64_t make_wr_id(uint32_t slot) const { return uint64_t{generation_} << 32 | slot; }

  QpAttributes attr_;
  uint32_t receive_depth_;  // The receive slots precede the send slots.
  uint32_t send_depth_;
  uint32_t overflow_size_;
  pid_t creator_pid_;
  std::unique_ptr<VerbsResources> resources_;
  uint32_t generation_ = 0;  // Incremented on each reset.
  uint32_t posted_receives_ = 0;
  uint32_t posted_sends_ = 0;
  uint32_t next_send_index_ = 0;
  Time recovery_time_ = kNever;  // kNever unless the QP is in the error state.
  Time next_address_renewal_time_{};
  bool is_address_stale_ = true;
};

}  // namespace madtun
