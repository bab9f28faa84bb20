// The messages of the tunnel protocol, which docs/internals/tunnel.md specifies.
//
// A later version may append fields to a command, and add commands. Both ends ignore unknown
// commands and trailing bytes.
#pragma once

#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "mad/packet.hpp"
#include "mad/port.hpp"
#include "mad/rdma_cm.hpp"

namespace madtun {

inline constexpr uint16_t kTunnelVersion = 1;
inline constexpr size_t kMaxMessageFromGuest = size_t{64} << 10;
inline constexpr size_t kMaxMessageToGuest = size_t{64} << 20;

inline constexpr std::string_view kVirtioPortPrefix = "madtun.";
// A virtio-serial controller has 31 ports by default, of which the first is reserved for a console.
inline constexpr size_t kMaxVmChannels = 30;
inline std::string make_virtio_port_name(size_t index) {
  return std::string(kVirtioPortPrefix) + std::to_string(index);
}

// The peer disconnected or violated the protocol. The tunnel is unusable afterwards.
struct TunnelError : std::runtime_error {
  // Concatenates `text` and `parts`, which are strings and unsigned integers.
  explicit TunnelError(std::string_view text, const auto&... parts)
      : runtime_error((to_text(text) + ... + to_text(parts))) {}

 private:
  static std::string to_text(std::string_view text) { return std::string(text); }
  static std::string to_text(uint64_t number) { return std::to_string(number); }
};

struct TunnelClosed : TunnelError {
  TunnelClosed() : TunnelError("the peer closed the tunnel") {}
};

enum class TunnelCommand : uint8_t {
  hello = 1,
  welcome = 2,
  refusal = 3,  // The payload is a human-readable reason.
  port = 4,
  listen = 5,  // The payload is a Registration.
  listen_reply = 6,
  stop_listening = 7,
  wake = 8,
  tunnel_qp = 9,         // The payload is a VerbsOffer.
  proxy_qp = 10,         // The payload is the QP number.
  fragments = 11,        // The payload is StreamPositions and an optional Fragment.
  unknown_session = 12,  // The service has no session for this stream.
  claim = 13,            // The payload is a ServiceClaim, as for release.
  claim_reply = 14,
  release = 15,
  notice = 16,      // The payload is a TunnelNotice.
  instance = 17,    // The payload is a VfInstance.
  join_group = 18,  // The payload is the MGID, as for leave_group.
  join_reply = 19,
  leave_group = 20,
  resolve_address = 21,  // The payload is the IP address, as a GID.
  resolve_reply = 22,    // The payload is an AddressResolution.
};

enum class TransportKind : uint8_t { shared_memory = 1, verbs = 2, stream = 3 };

// Both throw TunnelError for an unknown name. `setting` names its source in the error message.
TransportKind parse_transport_kind(const std::string& name, const std::string& setting);
TransportKind get_transport_from_environment();

struct Hello {
  Be16 oldest_version;
  Be16 newest_version;
  TransportKind transport;
  Be64 session;  // Random. On a stream, the welcome echoes it.
  // A guest may omit the remaining fields, from any one on, if they are zero.
  CmProcessId cm_process;  // Zero unless the process runs its own CM.
  uint8_t enable_notices;  // Nonzero if the service is to send notices.
  Octets<16> command;      // The name of the guest's program, padded with NUL.
};
static_assert(WireFormat<Hello> && sizeof(Hello) == 38);

struct Welcome {
  Be16 version;
  Be64 session;
};

// Distinguishes the VFs that have used one socket path, so that a guest reattaches only to its own.
struct VfInstance {
  Be64 id;               // VfPolicy::instance. Zero if the service has sent none.
  Guid configured_guid;  // Zero unless the operator chose the GUID.
  // Identifies the host, its boot and the process that connected, which for a VM is QEMU. Zero if
  // that process is not visible to the service.
  Be64 peer_id;
};

// The device, port and address of a tunnel QP. Its proxy QPs must use the same values.
struct QpAttributes {
  Guid node_guid;
  uint8_t port;
  Be16 pkey_index;
  Be32 qkey;
  Gid gid;
};

struct VerbsOffer {
  QpAttributes attributes;
  Be32 qp;
  Be64 secret;
};

struct ListenReply {
  Registration registration;
  uint8_t accepted;
};

struct ClaimReply {
  ServiceClaim claim;
  ClaimResult result;
};

struct JoinReply {
  Gid group;
  uint8_t is_accepted;
};

// The human-readable reason for a refusal. It is sent before the refusal itself.
struct TunnelNotice {
  Tid tid;  // The guest's TID of the refused MAD, or zero if no MAD is involved.
  std::string text;
};
using NoticeHandler = std::function<void(const TunnelNotice& notice)>;

// The guest library zeroes the top 16 bits of a TID. In a VM, the agent stores a process number in
// them.
constexpr uint16_t get_process_number(Tid tid) { return static_cast<uint16_t>(tid.value() >> 48); }

Hello decode_hello(Bytes payload);
std::vector<uint8_t> encode_notice(const TunnelNotice& notice);
TunnelNotice decode_notice(Bytes payload);
std::vector<uint8_t> encode_port(const Port& port);
Port decode_port(Bytes payload);

template <WireFormat T>
const T& decode(Bytes payload) {
  if (const T* const message = view_as<T>(payload)) return *message;
  throw TunnelError("truncated command: expected ", sizeof(T), " bytes, got ", payload.size());
}

// A transport's unit of transfer: one MAD, or up to 256 bytes of a long message. The fragments of a
// message are consecutive, and each repeats the header.
struct Fragment {
  enum class Kind : uint8_t { mad = 1, echo = 2 };

  struct Header {
    Kind kind;
    uint8_t reserved;
    Be32 message_size;
    Be32 offset;
    Be32 timeout_ms;
    GuestAddress address;
    Octets<16> spare;
  };

  Header header;
  Octets<kMadSize> data;
};
static_assert(WireFormat<Fragment> && sizeof(Fragment) == 320);

// Both count fragments, and wrap at 2^32.
struct StreamPositions {
  Be32 sequence;        // Of the attached fragment, or else of the next one to be sent.
  Be32 consumed_count;  // The number of the peer's fragments that the sender has consumed.
};

// The verbs transport's datagram. A pure acknowledgement consists of `header` only.
struct Datagram {
  struct Header {
    Be64 secret;
    StreamPositions positions;
  };

  Header header;
  Fragment fragment;
};

}  // namespace madtun
