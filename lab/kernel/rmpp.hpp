// The far end of the kernel's RMPP transfers.
//
// The lab carries complete messages, while the kernel sends and expects segments of 256 bytes and
// an ACK for each window. So the relay implements the remote side of RMPP, in both directions. Its
// link to the kernel is lossless, so it never retransmits.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <tuple>

#include "mad/packet.hpp"

namespace madtun {

class RmppEnd {
 public:
  using ToKernel = std::function<void(const GuestAddress& from, const Mad& datagram)>;

  explicit RmppEnd(ToKernel to_kernel) : to_kernel_(std::move(to_kernel)) {}

  // Sends the first segment to the kernel now, and the others as its ACKs allow.
  void send(GuestPacket message);
  // Handles a segment or an ACK from the kernel. Returns the message when it is complete.
  std::optional<GuestPacket> receive(const GuestPacket& datagram);
  // Erases the transfers that have timed out.
  void erase_expired_transfers(Time now);

 private:
  using Key = std::tuple<Lid, uint8_t, Tid>;
  struct Transfer {
    GuestPacket message;
    Time deadline;
    uint32_t segment_count = 0;
  };

  static Key make_key(const GuestPacket& packet);
  // True once the last segment has been sent.
  bool send_up_to(Transfer& transfer, uint32_t window_last) const;
  void acknowledge(const GuestPacket& segment) const;

  ToKernel to_kernel_;
  std::map<Key, Transfer> sending_;
  std::map<Key, Transfer> receiving_;
};

}  // namespace madtun
