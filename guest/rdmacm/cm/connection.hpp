// The CM's state for one end of a connection or of a SIDR exchange. Every timeout and delay in this
// file is an exponent for decode_cm_time().
#pragma once

#include <optional>

#include "guest/rdmacm/cm/transitions.hpp"
#include "mad/cm.hpp"
#include "mad/port.hpp"

namespace madtun::rdmacm {

// RoCE has one partition.
inline constexpr Pkey kRocePkey = Pkey::full(kDefaultPartition);

// The defaults are those of Linux 6.12 on RoCE.
struct Path {
  GidEntry local;  // Stored by value, because an index can change with the VF's addresses.
  Gid remote;      // Zero if the only message from the peer had neither a GRH nor a path.
  uint32_t flow_label = 0;
  uint8_t traffic_class = 0;
  uint8_t hop_limit = 64;
  uint8_t service_level = 0;
  uint8_t mtu = 0;
  uint8_t rate = 0;          // An ibv_rate. Zero is the port's current rate.
  uint8_t ack_timeout = 17;  // Twice the packet lifetime.
  Pkey pkey = kRocePkey;
  Lid local_lid;  // Both are zero on RoCE.
  Lid remote_lid;

  bool needs_grh() const { return !remote_lid || hop_limit > 0 || remote.is_multicast(); }
};

// The parameters that one end sends in its REQ, REP or SIDR_REP.
struct QpParameters {
  Guid ca_guid;
  uint32_t qpn = 0;
  uint32_t qkey = 0;
  uint32_t starting_psn = 0;  // The first PSN that this end expects to receive.
  uint8_t responder_resources = 0;
  uint8_t initiator_depth = 0;
  uint8_t retry_count = 0;      // Applies to both ends. Only in a REQ.
  uint8_t rnr_retry_count = 0;  // Applies to the other end.
  uint8_t ack_delay = 0;        // Only in a REP.
  bool flow_control = false;
  bool srq = false;
  uint32_t ece_vendor_id = 0;  // Enhanced connection establishment: opaque to the CM.
  uint32_t ece_options = 0;
};

struct Connection {
  CommId local_id;
  CommId remote_id;  // Zero until a REQ or a REP is received.
  State state = State::idle;
  bool is_passive = false;
  bool is_sidr = false;
  std::optional<uint32_t> owner;  // Empty after destroy(); the protocol may continue.

  uint64_t service_id = 0;
  Path path;
  QpParameters local;
  QpParameters remote;

  uint8_t response_timeout = 20;  // About 4 s, and 15 retries, as in Linux.
  uint8_t max_retries = 15;
  uint8_t remaining_retries = 0;
  std::optional<uint8_t> service_timeout;  // From an MRA. Overrides response_timeout.
  Mad last_sent;                           // Stored for retransmission.
};

}  // namespace madtun::rdmacm
