#include "lab/sim/sim_records.hpp"

#include <algorithm>

namespace madtun {
namespace {

// The stock preload leaves these bits zero, and garbage in `position`.
constexpr uint8_t kExtended = 0x80, kContinued = 0x01, kHasGrh = 0x02, kSentAsRequest = 0x04;
constexpr size_t kMaxPartials = 64;

struct Grh {
  Gid source;
  Gid destination;
  Be32 flow_label;
  uint8_t traffic_class;
};

struct Continuation {
  MadHeader header;
  Octets<kMadSize - sizeof(MadHeader)> data;  // ibsim's own answers leave a GRH's bytes intact.
};

size_t get_total_size(const SimRecord& first) {
  if ((first.flags & kHasGrh) == 0) return first.position;
  return std::max<size_t>(first.position, kMadSize) + sizeof(Grh);
}

SimMessage decode_message(const SimRecord& first, Mad bytes) {
  SimMessage message{.peer = {.lid = first.source, .qp = first.source_qp, .sl = first.sl},
                     .pkey = first.pkey};
  // ibsim builds its responses in the request's record, so they retain the request's extra fields.
  const bool is_echo = (first.flags & kSentAsRequest) != 0 && bytes.header().is_response();
  if (is_echo) message.pkey = Pkey::full(first.pkey.partition());
  if ((first.flags & kHasGrh) != 0) {
    const Grh grh = *view_as<Grh>(bytes.bytes().last(sizeof(Grh)));
    message.peer.has_grh = 1;
    message.peer.hop_limit = 0xff;
    message.peer.traffic_class = grh.traffic_class;
    message.peer.flow_label = grh.flow_label;
    message.peer.gid = is_echo ? grh.destination : grh.source;
    message.local_gid = is_echo ? grh.source : grh.destination;
  }
  bytes.resize(first.position);
  message.mad = std::move(bytes);
  return message;
}

}  // namespace

std::vector<SimRecord> encode_records(const SimMessage& message) {
  const Peer& peer = message.peer;
  const MadHeader& header = message.mad.header();
  SimRecord record{.destination = peer.lid,
                   .source = peer.lid == kPermissiveLid ? kPermissiveLid : Lid(),
                   .destination_qp = peer.qp,
                   .source_qp = get_class_qp(header.mgmt_class),
                   .position = static_cast<uint32_t>(message.mad.size()),
                   .flags = static_cast<uint8_t>(kExtended | (peer.has_grh != 0 ? kHasGrh : 0) |
                                                 (header.is_response() ? 0 : kSentAsRequest)),
                   .sl = peer.sl,
                   .pkey = message.pkey,
                   .length = static_cast<uint32_t>(std::min(message.mad.size(), kMadSize)),
                   .mad = message.mad.view<Octets<kMadSize>>()};
  std::vector<SimRecord> records{record};
  if (get_total_size(record) <= kMadSize) return records;

  Mad bytes = message.mad;
  if (peer.has_grh != 0) {
    bytes.resize(std::max(bytes.size(), kMadSize));
    bytes.append(to_bytes(Grh{message.local_gid, peer.gid, peer.flow_label, peer.traffic_class}));
  }
  record.flags |= kContinued;
  for (size_t offset = kMadSize; offset < bytes.size(); offset += sizeof(Continuation::data)) {
    Continuation next{header};
    std::copy_n(&bytes.bytes()[offset], std::min(bytes.size() - offset, next.data.size()),
                next.data.begin());
    record.position = static_cast<uint32_t>(offset);
    record.mad = std::bit_cast<Octets<kMadSize>>(next);
    records.push_back(record);
  }
  return records;
}

std::optional<SimMessage> SimReassembler::add(const SimRecord& record) {
  // ibsim returns a record that it cannot deliver, where a real fabric would just lose it.
  if (record.status != 0) return std::nullopt;
  if ((record.flags & kExtended) == 0) {
    return SimMessage{
        .peer = {.lid = record.source, .qp = record.source_qp},
        .mad = Mad(Bytes(record.mad).first(std::min<size_t>(record.length, kMadSize)))};
  }
  const auto next = std::bit_cast<Continuation>(record.mad);
  const std::pair key{record.source, next.header.tid};
  if ((record.flags & kContinued) == 0) {
    if (get_total_size(record) <= kMadSize) return decode_message(record, Mad(record.mad));
    if (partials_.size() >= kMaxPartials) partials_.erase(partials_.begin());
    partials_.insert_or_assign(key, Partial{record, Mad(record.mad)});
    return std::nullopt;
  }

  const auto it = partials_.find(key);
  if (it == partials_.end() || it->second.bytes.size() != record.position) return std::nullopt;
  auto& [first, bytes] = it->second;
  bytes.append(
      Bytes(next.data).first(std::min(get_total_size(first) - bytes.size(), next.data.size())));
  if (bytes.size() < get_total_size(first)) return std::nullopt;
  SimMessage message = decode_message(first, std::move(bytes));
  partials_.erase(it);
  return message;
}

}  // namespace madtun
