// One line of `madtun trace`, as it is printed and stored in a capture, and the filter for it.
#pragma once

#include <chrono>
#include <unordered_set>
#include <vector>

#include "control/peer_address.hpp"
#include "mad/cm.hpp"

namespace madtun {

// A MAD and its verdict, or else an event: a state change, or the end of a connection. A field
// that is added must be optional, since earlier captures lack it.
struct TraceRecord {
  static constexpr std::string_view kConnectionEvent = "connection";

  double time = 0;  // In seconds since the Unix epoch.
  std::string port;
  OptionalText vf;        // Null if the MAD belongs to no VF.
  std::string direction;  // "in" or "out".
  std::string class_, method, attribute;
  unsigned status = 0;
  std::string verdict;
  OptionalText reason;
  // The values on the guest side and the wire side; null for a side that the MAD did not reach.
  std::optional<Tid> guest_tid, wire_tid;
  std::optional<Pkey> guest_pkey, wire_pkey;
  Lid local_lid, peer_lid;
  std::optional<Gid> local_gid, peer_gid;
  std::optional<Vlan> vlan;
  uint8_t sl = 0;
  std::optional<int64_t> response_us;
  bool own = false;  // An internal request of the service, or its response.
  size_t size = 0, hidden_records = 0;
  Mad mad;                           // Its first 256 bytes, with the keys masked.
  std::optional<int64_t> queued_us;  // The time for which the VF's rate or window delayed it.
  OptionalText date, host;           // `date` is `time` in RFC 3339 form, in UTC.
  std::optional<uint32_t> pid, uid;  // The guest process that sent or received it.
  OptionalText command;
  std::optional<CommId> guest_id, wire_id;  // The communication IDs of its connection.
  OptionalText event;                       // "port", "sm", "vf" or "connection". Null for a MAD.
  OptionalText cause, detail;               // Of an event. `cause` is null for a normal state.
  MADTUN_FIELDS(time, port, vf, direction, class_, method, attribute, status, verdict, reason,
                guest_tid, guest_pkey, wire_tid, wire_pkey, local_lid, local_gid, vlan, peer_lid,
                peer_gid, sl, response_us, own, size, hidden_records, mad, queued_us, date, host,
                pid, uid, command, guest_id, wire_id, event, cause, detail)

  bool is_inbound() const { return direction == "in"; }
  std::string format_verdict() const { return reason ? verdict + " " + *reason : verdict; }
  std::chrono::microseconds get_time_since_epoch() const {
    return std::chrono::round<std::chrono::microseconds>(std::chrono::duration<double>(time));
  }
};

struct AttributeId {
  uint8_t class_ = 0;  // Zero matches any class.
  uint16_t id = 0;
  MADTUN_FIELDS(class_, id)
};

// A record must match every field. An empty or zero field matches all records. A state change
// matches unless a field selects MADs by their content or verdict.
struct TraceFilter {
  std::string vf;
  uint8_t class_ = 0;  // Either SMP class matches both.
  bool drops = false;  // Match only refused or dropped MADs.
  bool own = false;    // Also match the service's internal MADs.
  std::vector<std::string> reasons;
  std::vector<AttributeId> attributes;
  // Matches the MAD's remote port, the destination in its PathRecord, and a LID, GID or IP address
  // in a CM message. The later messages of that connection then match too.
  std::optional<PeerAddress> peer;
  uint32_t pid = 0;
  std::optional<Tid> tid;        // The guest's or the wire's. Only the lower 32 bits are compared.
  CommId connection;             // The guest's, the wire's or the peer's communication ID.
  int64_t since_us = 0;          // Since the Unix epoch.
  bool connection_ends = false;  // Match only the ends of connections.
  // Match every record from `since_us` on, so that the client can select whole flows.
  bool with_context = false;
  MADTUN_FIELDS(vf, class_, drops, own, reasons, attributes, peer, pid, tid, connection, since_us,
                connection_ends, with_context)

  // The fields that a filter reads, so that no TraceRecord is built for a MAD that does not match.
  struct Subject {
    enum class Kind : uint8_t { mad, state_change, connection_end };

    Kind kind;
    int64_t time_us;
    std::string_view vf, reason;
    bool is_internal;
    uint32_t pid;
    std::optional<Tid> guest_tid, wire_tid;
    CommId guest_id, wire_id;
    const Mad& mad;
    Lid peer_lid;
    Gid peer_gid;
  };
};

// Applies a filter to a sequence of records. It remembers the connections that have matched, since
// only some messages of a connection have its addresses and IDs.
class TraceMatcher {
 public:
  static constexpr size_t kMaxConnections = 1 << 17;

  explicit TraceMatcher(TraceFilter filter) : filter_(std::move(filter)) {}

  const TraceFilter& get_filter() const { return filter_; }
  bool match_record(const TraceFilter::Subject& subject);
  bool match_record(const TraceRecord& record);

 private:
  bool match_connection(const TraceFilter::Subject& subject);

  TraceFilter filter_;
  std::unordered_set<CommId, IdHash> wire_ids_;
};

}  // namespace madtun
