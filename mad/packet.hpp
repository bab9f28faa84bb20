// A MAD with its addressing, as libibumad carries it.
#pragma once

#include <optional>

#include "mad/mad.hpp"
#include "mad/time.hpp"

namespace madtun {

inline constexpr uint32_t kSmiQp = 0;
inline constexpr uint32_t kGsiQp = 1;

constexpr uint32_t get_class_qp(uint8_t mgmt_class) {
  return is_smp_class(mgmt_class) ? kSmiQp : kGsiQp;
}

// The destination of an outbound MAD, or the source of an inbound one.
struct Peer {
  Lid lid;
  Be32 qp;
  uint8_t sl;
  uint8_t path_bits;
  uint8_t has_grh;  // If zero, the fields below are ignored.
  uint8_t hop_limit;
  uint8_t traffic_class;
  Be32 flow_label;
  Gid gid;
};

// The indexes are into the tables of the local port, so their types differ for a VF and the wire.
template <class PkeyIndex, class GidIndex>
struct Address {
  Peer peer;
  PkeyIndex pkey_index;
  GidIndex gid_index;
};
using GuestAddress = Address<VirtualPkeyIndex, VirtualGidIndex>;
using WireAddress = Address<PhysicalPkeyIndex, PhysicalGidIndex>;

struct GuestPacket {
  GuestAddress address{};
  Milliseconds timeout{};  // How long the sender of a request waits for this attempt.
  Mad mad;
};

struct WirePacket {
  WireAddress address{};
  bool timed_out = false;             // If set, `mad` is the header of a local request.
  std::optional<uint32_t> unsent_by;  // If set, `mad` is a failed send of this sender.
  Mad mad;
};

// Identifies a MAD agent. Requests are dispatched by class, version, OUI and method.
struct AgentKey {
  uint8_t mgmt_class;
  uint8_t class_version;
  Id<uint32_t, struct OuiTag> oui;

  static AgentKey from_mad(const Mad& mad) {
    return {mad.header().mgmt_class, mad.header().class_version, decltype(oui)(mad.get_oui())};
  }
  auto operator<=>(const AgentKey&) const = default;
};

struct Methods {
  Be64 low;
  Be64 high;

  static Methods from_method(uint8_t method) {
    const uint64_t bit = uint64_t{1} << (method % 64);
    return {method / 64 == 0 ? bit : 0, method / 64 == 1 ? bit : 0};
  }
  bool has(uint8_t method) const { return overlaps(from_method(method)); }
  bool overlaps(Methods other) const { return ((low & other.low) | (high & other.high)) != 0; }
  explicit operator bool() const { return overlaps(*this); }
  Methods operator|(Methods other) const { return {low | other.low, high | other.high}; }
  bool operator==(const Methods& other) const { return low == other.low && high == other.high; }
};

struct Registration {
  AgentKey agent_key;
  Methods methods;

  bool matches(const Mad& request) const {
    return agent_key == AgentKey::from_mad(request) && methods.has(request.header().method);
  }
  bool overlaps(const Registration& other) const {
    return agent_key == other.agent_key && methods.overlaps(other.methods);
  }
  bool operator==(const Registration&) const = default;
};

}  // namespace madtun
