// The InfiniBand packet headers around a MAD. They are built only for capture files.
#pragma once

#include <algorithm>

#include "mad/packet.hpp"

namespace madtun {

struct FrameEnd {
  Lid lid;
  Gid gid;
};

struct Lrh {
  static constexpr uint8_t kBthFollows = 2, kGrhFollows = 3;

  uint8_t lane;
  uint8_t sl_and_next;
  Lid destination;
  Be16 packet_length;  // In units of 4 bytes.
  Lid source;
};

struct Grh {
  Be32 version_class_and_flow;
  Be16 payload_length;
  uint8_t next_header = 0x1b;
  uint8_t hop_limit;
  Gid source;
  Gid destination;
};

// BTH, DETH, the MAD and the invariant CRC.
struct UdPayload {
  uint8_t opcode = 0x64;
  uint8_t flags;
  Pkey pkey;
  Be32 destination_qp;
  Be32 sequence;
  Be32 qkey;
  Be32 source_qp;
  Octets<kMadSize> mad;
  Be32 crc;
};

// `peer` supplies the SL and has_grh. Both CRCs are zero.
inline std::vector<uint8_t> build_frame(const Mad& mad, FrameEnd from, FrameEnd to, Pkey pkey,
                                        const Peer& peer) {
  const bool has_grh = peer.has_grh != 0;
  const uint32_t qp = get_class_qp(mad.header().mgmt_class);
  const size_t size = sizeof(Lrh) + (has_grh ? sizeof(Grh) : 0) + sizeof(UdPayload);
  std::vector<uint8_t> frame(size + sizeof(Be16));
  auto append = [output = frame.begin()](const auto& header) mutable {
    output = std::ranges::copy(to_bytes(header), output).out;
  };
  append(Lrh{.lane = static_cast<uint8_t>(qp == kSmiQp ? 0xf0 : 0),
             .sl_and_next = static_cast<uint8_t>(peer.sl << 4 |
                                                 (has_grh ? Lrh::kGrhFollows : Lrh::kBthFollows)),
             .destination = to.lid,
             .packet_length = static_cast<uint16_t>(size / 4),
             .source = from.lid});
  if (has_grh) {
    append(Grh{.version_class_and_flow = 6U << 28,
               .payload_length = uint16_t{sizeof(UdPayload)},
               .source = from.gid,
               .destination = to.gid});
  }
  append(UdPayload{.pkey = qp == kSmiQp ? Pkey::full(kDefaultPartition) : pkey,
                   .destination_qp = qp,
                   .qkey = qp == kSmiQp ? 0U : UMAD_QKEY,
                   .source_qp = qp,
                   .mad = mad.view<Octets<kMadSize>>()});
  return frame;
}

// Empty if the frame is too short.
inline Bytes extract_mad(Bytes frame) {
  const auto* const lrh = view_as<Lrh>(frame);
  if (lrh == nullptr) return {};
  const size_t start = sizeof(Lrh) + ((lrh->sl_and_next & 3) == Lrh::kGrhFollows ? sizeof(Grh) : 0);
  const auto* const datagram = view_as<UdPayload>(frame.subspan(std::min(start, frame.size())));
  return datagram != nullptr ? Bytes(datagram->mad) : Bytes();
}

}  // namespace madtun
