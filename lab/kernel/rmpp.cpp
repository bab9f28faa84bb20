#include "lab/kernel/rmpp.hpp"

#include <algorithm>

namespace madtun {
namespace {

constexpr uint8_t kAck = 2;
constexpr uint32_t kWindow = 64;
constexpr Duration kTransferTimeout = 40s;  // The same as the kernel's.

}  // namespace

RmppEnd::Key RmppEnd::make_key(const GuestPacket& packet) {
  return {packet.address.peer.lid, packet.mad.header().mgmt_class, packet.mad.header().tid};
}

void RmppEnd::send(GuestPacket message) {
  message.mad.write_rmpp_header();
  const Key key = make_key(message);
  Transfer transfer{std::move(message), Clock::now() + kTransferTimeout};
  if (!send_up_to(transfer, 1)) sending_[key] = std::move(transfer);
}

bool RmppEnd::send_up_to(Transfer& transfer, uint32_t window_last) const {
  const Mad& message = transfer.message.mad;
  const size_t header_size = get_rmpp_header_size(message.header().mgmt_class);
  const size_t segment_capacity = kMadSize - header_size;
  while (transfer.segment_count < window_last) {
    const Bytes remaining =
        message.bytes().subspan(header_size + transfer.segment_count * segment_capacity);
    const bool is_last = remaining.size() <= segment_capacity;
    Mad segment(message.bytes().first(header_size));
    segment.append(remaining.first(std::min(segment_capacity, remaining.size())));
    if (++transfer.segment_count > 1) {  // The message itself has the first segment's header.
      auto& rmpp = segment.view<RmppMad>();
      rmpp.rmpp_rtime_flags = RmppMad::kActive | (is_last ? RmppMad::kLast : 0);
      rmpp.seg_num = transfer.segment_count;
      rmpp.paylen_newwin = is_last ? static_cast<uint32_t>(segment.size() - sizeof(RmppMad)) : 0;
    }
    to_kernel_(transfer.message.address, segment);
    if (is_last) return true;
  }
  return false;
}

std::optional<GuestPacket> RmppEnd::receive(const GuestPacket& datagram) {
  const auto& rmpp = datagram.mad.view<RmppMad>();
  const Key key = make_key(datagram);
  if (rmpp.rmpp_type != RmppMad::kData) {
    // Anything but an ACK is a STOP or an ABORT.
    const auto it = sending_.find(key);
    if (it != sending_.end() &&
        (rmpp.rmpp_type != kAck || send_up_to(it->second, rmpp.paylen_newwin))) {
      sending_.erase(it);
    }
    return std::nullopt;
  }

  const size_t header_size = get_rmpp_header_size(rmpp.header.mgmt_class);
  const Bytes bytes = datagram.mad.bytes();
  if ((rmpp.rmpp_rtime_flags & RmppMad::kFirst) != 0) {
    receiving_[key] = {{datagram.address, 0ms, Mad(bytes.first(header_size))},
                       Clock::now() + kTransferTimeout};
  }
  const auto it = receiving_.find(key);
  if (it == receiving_.end() || rmpp.seg_num != it->second.segment_count + 1) {
    return std::nullopt;
  }
  Transfer& transfer = it->second;
  const bool is_last = (rmpp.rmpp_rtime_flags & RmppMad::kLast) != 0;
  const size_t end =
      is_last ? std::clamp(sizeof(RmppMad) + rmpp.paylen_newwin, header_size, kMadSize) : kMadSize;
  transfer.message.mad.append(bytes.first(end).subspan(header_size));
  if (++transfer.segment_count % kWindow == 1 || is_last) acknowledge(datagram);
  if (!is_last) return std::nullopt;

  GuestPacket message = std::move(transfer.message);
  receiving_.erase(it);
  message.mad.write_rmpp_header();
  return message;
}

void RmppEnd::acknowledge(const GuestPacket& segment) const {
  Mad ack(segment.mad.bytes().first(get_rmpp_header_size(segment.mad.header().mgmt_class)));
  auto& rmpp = ack.view<RmppMad>();
  rmpp.header.method ^= UMAD_METHOD_RESP_MASK;
  rmpp.rmpp_type = kAck;
  rmpp.rmpp_rtime_flags = RmppMad::kActive;
  rmpp.paylen_newwin = rmpp.seg_num + kWindow;
  to_kernel_(segment.address, ack);
}

void RmppEnd::erase_expired_transfers(Time now) {
  const auto has_expired = [now](const auto& entry) { return entry.second.deadline < now; };
  std::erase_if(sending_, has_expired);
  std::erase_if(receiving_, has_expired);
}

}  // namespace madtun
