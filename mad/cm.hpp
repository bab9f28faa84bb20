// Communication management messages. "Local" always means the message's sender.
#pragma once

#include <infiniband/umad_cm.h>

#include <algorithm>

#include "mad/mad.hpp"
#include "mad/time.hpp"

namespace madtun {

using CommId = Id<uint32_t, struct CommTag>;

inline constexpr uint8_t kCmVersion = 2;

// CM times are 4.096 microseconds times a power of two.
constexpr Duration decode_cm_time(unsigned exponent) {
  return std::chrono::nanoseconds(4096LL << exponent);
}

inline bool is_sidr(const MadHeader& header) {
  return header.attr_id == UMAD_CM_ATTR_SIDR_REQ || header.attr_id == UMAD_CM_ATTR_SIDR_REP;
}

inline bool is_connection_request(const MadHeader& header) {
  return header.attr_id == UMAD_CM_ATTR_REQ || header.attr_id == UMAD_CM_ATTR_SIDR_REQ;
}

// A field that shares the member kWord with others. Its lowest bit is bit kShift of that member.
template <auto kWord, unsigned kShift, unsigned kWidth>
struct BitField {
  using Value = std::conditional_t<(kWidth > 8), uint32_t, uint8_t>;
  static constexpr uint32_t kMask = (uint32_t{1} << kWidth) - 1;

  static constexpr Value get(const auto& message) {
    return static_cast<Value>(message.*kWord >> kShift & kMask);
  }
  static constexpr void set(auto& message, uint32_t value) {
    auto& word = message.*kWord;
    const uint32_t new_value = (word & ~(kMask << kShift)) | (value & kMask) << kShift;
    word = static_cast<std::remove_reference_t<decltype(word)>>(new_value);
  }
};

// The common prefix of all messages except SIDR_REQ and SIDR_REP.
struct CmIds {
  MadHeader header;
  CommId local_comm_id;
  CommId remote_comm_id;
};

struct CmPath {
  Lid local_lid;
  Lid remote_lid;
  Gid local_gid;
  Gid remote_gid;
  Be32 flow_label_and_rate;
  uint8_t traffic_class;
  uint8_t hop_limit;
  uint8_t sl_and_subnet_local;
  uint8_t ack_timeout;

  using FlowLabel = BitField<&CmPath::flow_label_and_rate, 12, 20>;
  using PacketRate = BitField<&CmPath::flow_label_and_rate, 0, 6>;
  using ServiceLevel = BitField<&CmPath::sl_and_subnet_local, 4, 4>;
  using SubnetLocal = BitField<&CmPath::sl_and_subnet_local, 3, 1>;
  using LocalAckTimeout = BitField<&CmPath::ack_timeout, 3, 5>;
};

struct CmReq {
  static constexpr uint8_t kReliableConnection = 0;  // A TransportServiceType.

  CmIds ids;  // A REQ has the ECE vendor id in the remote_comm_id field.
  Be64 service_id;
  Guid ca_guid;
  Be32 reserved;
  Be32 local_qkey;
  Be32 qp_and_resources;
  Be32 eecn_and_initiator_depth;
  Octets<3> remote_eecn;
  uint8_t remote_timeout;
  Be32 psn_and_local_timeout;
  Pkey pkey;
  uint8_t mtu;
  uint8_t retries_and_flags;
  CmPath primary;
  CmPath alternate;
  Octets<92> private_data;

  using LocalQpn = BitField<&CmReq::qp_and_resources, 8, 24>;
  using ResponderResources = BitField<&CmReq::qp_and_resources, 0, 8>;
  using InitiatorDepth = BitField<&CmReq::eecn_and_initiator_depth, 0, 8>;
  using RemoteCmResponseTimeout = BitField<&CmReq::remote_timeout, 3, 5>;
  using TransportServiceType = BitField<&CmReq::remote_timeout, 1, 2>;
  using EndToEndFlowControl = BitField<&CmReq::remote_timeout, 0, 1>;
  using StartingPsn = BitField<&CmReq::psn_and_local_timeout, 8, 24>;
  using LocalCmResponseTimeout = BitField<&CmReq::psn_and_local_timeout, 3, 5>;
  using RetryCount = BitField<&CmReq::psn_and_local_timeout, 0, 3>;
  using PathPacketPayloadMtu = BitField<&CmReq::mtu, 4, 4>;
  using RnrRetryCount = BitField<&CmReq::mtu, 0, 3>;
  using MaxCmRetries = BitField<&CmReq::retries_and_flags, 4, 4>;
  using Srq = BitField<&CmReq::retries_and_flags, 3, 1>;

  uint32_t get_qpn() const { return LocalQpn::get(*this); }
  Duration get_max_response_timeout() const {
    return decode_cm_time(
        std::max(RemoteCmResponseTimeout::get(*this), LocalCmResponseTimeout::get(*this)));
  }
  uint32_t get_vendor_id() const { return ids.remote_comm_id.value() & 0xffffff; }
  void set_vendor_id(uint32_t id) { ids.remote_comm_id = CommId(id & 0xffffff); }
};
static_assert(sizeof(CmReq) == kMadSize);

struct CmMra {
  static constexpr uint8_t kOfReq = 0, kOfRep = 1 << 6;

  CmIds ids;
  uint8_t message;
  uint8_t service_timeout;

  using ServiceTimeout = BitField<&CmMra::service_timeout, 3, 5>;
};

struct CmRej {
  static constexpr uint8_t kOfReq = 0, kOfRep = 1 << 6, kOfOther = 2 << 6;
  static constexpr uint16_t kNoResources = 3, kTimeout = 4, kUnsupported = 5, kInvalidCommId = 6,
                            kNoSuchService = 8, kInvalidTransportType = 9, kStaleConnection = 10,
                            kRemoteGidRejected = 12, kByConsumer = 28,
                            kVendorOptionNotSupported = 35;

  CmIds ids;
  uint8_t message;
  uint8_t info_length;  // In its upper seven bits.
  Be16 reason;
  Guid ca_guid;  // The additional information, if the reason is kTimeout.
  Octets<64> more_info;
  Octets<148> private_data;

  // The REJ of a timeout may have no remote_comm_id, so its receiver looks up the connection by
  // local_comm_id and the sender's CA GUID. Has no effect for any other reason.
  void set_ca_guid_if_timeout(Guid guid) {
    if (reason != kTimeout) return;
    info_length = sizeof guid << 1;
    ca_guid = guid;
  }
};
static_assert(sizeof(CmRej) == kMadSize);

struct CmRep {
  CmIds ids;
  Be32 qkey;
  Be32 qp_and_reserved;  // The last bytes of these three words make up the ECE vendor id.
  Be32 eecn_and_reserved;
  Be32 psn_and_reserved;
  uint8_t responder_resources;
  uint8_t initiator_depth;
  uint8_t ack_delay_and_flags;
  uint8_t rnr_retry_and_srq;
  Guid ca_guid;
  Octets<196> private_data;

  using LocalQpn = BitField<&CmRep::qp_and_reserved, 8, 24>;
  using VendorIdHigh = BitField<&CmRep::qp_and_reserved, 0, 8>;
  using VendorIdMiddle = BitField<&CmRep::eecn_and_reserved, 0, 8>;
  using StartingPsn = BitField<&CmRep::psn_and_reserved, 8, 24>;
  using VendorIdLow = BitField<&CmRep::psn_and_reserved, 0, 8>;
  using TargetAckDelay = BitField<&CmRep::ack_delay_and_flags, 3, 5>;
  using EndToEndFlowControl = BitField<&CmRep::ack_delay_and_flags, 0, 1>;
  using RnrRetryCount = BitField<&CmRep::rnr_retry_and_srq, 5, 3>;
  using Srq = BitField<&CmRep::rnr_retry_and_srq, 4, 1>;

  uint32_t get_qpn() const { return LocalQpn::get(*this); }
  uint32_t get_vendor_id() const {
    return VendorIdHigh::get(*this) << 16 | VendorIdMiddle::get(*this) << 8 |
           VendorIdLow::get(*this);
  }
  void set_vendor_id(uint32_t id) {
    VendorIdHigh::set(*this, id >> 16);
    VendorIdMiddle::set(*this, id >> 8);
    VendorIdLow::set(*this, id);
  }
};
static_assert(sizeof(CmRep) == kMadSize);

struct CmDreq {
  CmIds ids;
  Be32 remote_qp_and_reserved;

  using RemoteQpn = BitField<&CmDreq::remote_qp_and_reserved, 8, 24>;
};

struct CmLap {
  CmIds ids;
  Octets<12> parameters;
  CmPath alternate;  // Only its LIDs and GIDs are laid out as in a REQ.
};

struct CmSidrReq {
  MadHeader header;
  CommId request_id;
  Pkey pkey;
  Be16 reserved;
  Be64 service_id;
  Octets<216> private_data;
};
static_assert(sizeof(CmSidrReq) == kMadSize);

struct CmSidrRep {
  static constexpr uint8_t kSuccess = 0, kNoSuchService = 1, kRejected = 2;

  MadHeader header;
  CommId request_id;
  uint8_t status;
  uint8_t info_length;
  Be16 reserved;
  Be32 qp_and_reserved;
  Be64 service_id;
  Be32 qkey;
  Octets<72> additional_info;
  Octets<136> private_data;

  using Qpn = BitField<&CmSidrRep::qp_and_reserved, 8, 24>;
};
static_assert(sizeof(CmSidrRep) == kMadSize);

inline Mad make_cm_message(uint16_t attribute, CommId local_id, CommId remote_id) {
  Mad mad = Mad::make_request(UMAD_CLASS_CM, kCmVersion, UMAD_METHOD_SEND, attribute);
  mad.view<CmIds>().local_comm_id = local_id;
  mad.view<CmIds>().remote_comm_id = remote_id;
  return mad;
}

// `message` is CmRej::kOfReq, kOfRep or kOfOther.
inline Mad make_cm_rej(CommId local_id, CommId remote_id, uint8_t message, uint16_t reason,
                       Guid local_ca_guid = {}) {
  Mad mad = make_cm_message(UMAD_CM_ATTR_REJ, local_id, remote_id);
  auto& rej = mad.view<CmRej>();
  rej.message = message;
  rej.reason = reason;
  rej.set_ca_guid_if_timeout(local_ca_guid);
  return mad;
}

// Returns a REJ for `rejected`, which is a REQ or a REP. It requires no connection state.
inline Mad make_stateless_rej(const Mad& rejected, uint16_t reason) {
  const auto& [header, sender_id, receiver_id] = rejected.view<CmIds>();
  if (header.attr_id == UMAD_CM_ATTR_REQ) return make_cm_rej({}, sender_id, CmRej::kOfReq, reason);
  return make_cm_rej(receiver_id, sender_id, CmRej::kOfRep, reason);
}

inline Mad make_cm_dreq(CommId local_id, CommId remote_id, uint32_t remote_qpn) {
  Mad mad = make_cm_message(UMAD_CM_ATTR_DREQ, local_id, remote_id);
  CmDreq::RemoteQpn::set(mad.view<CmDreq>(), remote_qpn);
  return mad;
}

inline Mad make_stateless_drep(const CmIds& dreq) {
  return make_cm_message(UMAD_CM_ATTR_DREP, dreq.remote_comm_id, dreq.local_comm_id);
}

inline Mad make_cm_sidr_rep(CommId request_id, uint64_t service_id, uint8_t status) {
  Mad mad = make_cm_message(UMAD_CM_ATTR_SIDR_REP, request_id, {});
  mad.view<CmSidrRep>().status = status;
  mad.view<CmSidrRep>().service_id = service_id;
  return mad;
}

}  // namespace madtun
