// The requests on the control socket, each preceded by the messages of its reply. protocol.hpp has
// the rules for changing them. Where a request's `vf` filters a list, empty means all VFs.
#pragma once

#include <map>
#include <vector>

#include "control/check_result.hpp"
#include "control/json.hpp"
#include "control/trace_record.hpp"
#include "control/usage.hpp"
#include "control/vf_scope.hpp"

namespace madtun {

// Appended to the name of a command, it restricts the request to a service of this version. To any
// other service the name is unknown, so it executes nothing and replies with Failure::kUnsupported.
inline constexpr std::string_view kVersionSuffix = "@" MADTUN_VERSION;

struct RequestHeader {
  std::string command;  // Without kVersionSuffix.
};

inline void from_json(const Json& json, RequestHeader& header) {
  header.command = json.value("command", "");
  if (header.command.ends_with(kVersionSuffix)) header.command.resize(header.command.rfind('@'));
}

// Ports and VFs.

struct PortStatus {
  std::string name, device;
  int number = 0;
  std::string link_layer, state;
  Guid guid;
  Lid lid, sm_lid;
  std::vector<Pkey> pkeys;
  size_t guid_slots = 0, guid_slots_used = 0;
  std::string cm;
  OptionalText cm_detail;  // Why VFs cannot connect to other hosts, and the fix.
  OptionalText detail;
  size_t connections = 0, transactions = 0;
  // Memory allocated for the port's guests, and the port's share of max_memory_mib.
  std::optional<size_t> memory_bytes, max_memory_bytes;
  std::optional<bool> sa_hardened;  // Null until detected, and on RoCE.
  OptionalText sa_key;              // "none", "untried", "accepted" or "rejected".
  OptionalText pci;                 // The adapter's PCI address. Null if it is not a PCI device.
  MADTUN_FIELDS(name, device, number, link_layer, state, guid, lid, sm_lid, pkeys, guid_slots,
                guid_slots_used, cm, cm_detail, detail, connections, transactions, memory_bytes,
                max_memory_bytes, sa_hardened, sa_key, pci)
};

struct GidStatus {
  std::optional<Gid> gid;  // Null while the port lacks the address.
  std::optional<Vlan> vlan;
  MADTUN_FIELDS(gid, vlan)
};

struct TunnelQpStatus {
  uint64_t wrong_length = 0, wrong_qp = 0, wrong_gid = 0, wrong_secret = 0;
  uint64_t recoveries = 0, resends = 0;
  MADTUN_FIELDS(wrong_length, wrong_qp, wrong_gid, wrong_secret, recoveries, resends)
};

// An invalid stored VF has no port, so most fields have their default.
struct VfStatus {
  std::string name, state;
  OptionalText reason, detail;  // Null if the VF is active.
  std::optional<Guid> guid;
  OptionalText port;
  std::vector<Pkey> pkeys;
  std::vector<GidStatus> gids;
  // The SA can confirm an alias GUID that never reaches the adapter, so these two are independent.
  // adapter_holds is null if the adapter cannot be queried.
  bool sa_confirmed = false;
  std::optional<bool> adapter_holds;
  size_t attachments = 0, connections = 0, subscriptions = 0, listeners = 0;
  std::optional<TunnelQpStatus> tunnel_qp;
  OptionalText socket;
  std::string origin;  // "file" or "stored".
  std::optional<size_t> memory_bytes;
  bool rdma_cm = false;
  OptionalText pci;  // If set, sa_confirmed and adapter_holds refer to this function's GUID.
  OptionalText managed_by;
  std::vector<Gid> addresses;  // On InfiniBand, those that it can use now.
  std::optional<Pkey> address_pkey;
  bool suspended = false;  // Unlike `reason`, this is also set for an invalid stored VF.
  MADTUN_FIELDS(name, state, reason, detail, guid, port, pkeys, gids, sa_confirmed, adapter_holds,
                attachments, connections, tunnel_qp, subscriptions, listeners, socket, origin,
                memory_bytes, rdma_cm, pci, managed_by, suspended, addresses, address_pkey)

  std::string format_state() const { return detail ? state + ": " + *detail : state; }
};

struct ServiceStatus {
  std::vector<PortStatus> ports;
  Rows<VfStatus> vfs;
  MADTUN_FIELDS(ports, vfs)
};

struct StatusRequest {
  MADTUN_REQUEST("status", ServiceStatus)
  MADTUN_OPEN_TO_MONITORS
  MADTUN_OPEN_TO_OWNERS
};

struct VfList {
  Rows<VfStatus> vfs;
  MADTUN_FIELDS(vfs)
};

struct VfListRequest {
  MADTUN_REQUEST("vf list", VfList)
  MADTUN_OPEN_TO_MONITORS
};

struct AttachedProcess {
  int32_t pid = 0;  // Zero if the process is not visible in the service's PID namespace.
  uint32_t uid = 0, gid = 0;
  int64_t age_seconds = 0;
  MADTUN_FIELDS(pid, uid, gid, age_seconds)
};

struct VfDetails : VfStatus {
  using Base = VfStatus;
  Json asked;  // The configured keys and values, as in the configuration file.
  std::string defined_in;
  std::vector<AttachedProcess> attached;
  MADTUN_FIELDS(asked, defined_in, attached)
};

struct VfShowRequest {
  std::string vf;
  bool even_set_aside = false;  // If false, an invalid stored VF gives an error with the reason.
  MADTUN_REQUEST("vf show", VfDetails, vf, even_set_aside)
  MADTUN_OPEN_TO_MONITORS
};

struct VfWaitReply {
  std::vector<VfDetails> vfs;
  MADTUN_FIELDS(vfs)
};

// The service replies once all of `vfs` are active, or after the timeout.
struct VfWaitRequest {
  std::vector<std::string> vfs;
  uint32_t timeout_ms = 0;
  bool fail_fast = false;  // Also reply once one is inactive for a reason other than `registering`.
  MADTUN_REQUEST("vf wait", VfWaitReply, vfs, timeout_ms, fail_fast)
  MADTUN_OPEN_TO_MONITORS
};

// Configuration changes.

// A value is null where the key is not set and has no default, or the table does not exist.
struct KeyChange {
  std::string key;
  Json old, new_;
  MADTUN_FIELDS(key, old, new_)

  std::string to_text() const {
    const auto format_value = [](const Json& value) {
      return value.is_null() ? "unset" : value.dump();
    };
    return key + " " + format_value(old) + " -> " + format_value(new_);
  }
};

struct Change {
  std::string kind, name, change;  // Such as "vf", "blue" and "changed".
  std::vector<std::string> keys;
  std::vector<KeyChange> values;  // For an added or removed table, the non-default values.
  MADTUN_FIELDS(kind, name, change, keys, values)
};

struct Changes {
  std::vector<Change> changes;
  std::vector<std::string> warnings;
  std::vector<std::string> functions;  // PCI addresses that need `madtun pci apply`.
  MADTUN_FIELDS(changes, warnings, functions)
};

struct VfAddRequest {
  std::string vf;
  std::map<std::string, std::string> settings;  // Key to unparsed value.
  MADTUN_REQUEST("vf add", Changes, vf, settings)
};

struct VfLease : Changes {
  using Base = Changes;
  std::vector<std::string> vfs;
  std::string fifo;  // The VFs outlast a restart of the service only while this has a writer.
  MADTUN_FIELDS(vfs, fifo)
};

// Adds a VF on each of several ports, until the client's process exits. See make_per_port_vfs().
struct VfLeaseRequest {
  std::string lease;
  std::map<std::string, std::string> settings;
  MADTUN_REQUEST("vf lease", VfLease, lease, settings)
};

struct VfSetRequest {
  std::string vf;
  std::map<std::string, std::string> settings;
  std::string unset;  // Comma-separated keys.
  MADTUN_REQUEST("vf set", Changes, vf, settings, unset)
};

struct VfDelRequest {
  std::string vf;
  std::vector<std::string> more_vfs;  // Deleted in the same change.
  bool if_exists = false;
  MADTUN_REQUEST("vf del", Changes, vf, more_vfs, if_exists)
};

struct ReloadRequest {
  bool dry_run = false;
  MADTUN_REQUEST("reload", Changes, dry_run)
};

// CM connections and multicast memberships.

struct ConnectionStatus {
  std::string vf, role, state;
  OptionalText guest_id, wire_id, peer_id;
  std::optional<Lid> peer_lid;
  std::optional<Gid> peer_gid;
  Pkey pkey;
  std::optional<Vlan> vlan;
  std::string service_id;
  int64_t age_seconds = 0;
  std::optional<Gid> local_gid;
  OptionalText port_space;  // This and the ports are null unless the service ID is RDMA-CM's.
  std::optional<uint16_t> local_port, peer_port;
  std::optional<Gid> local_address, peer_address;  // Null unless the request had IP addresses.
  std::optional<uint32_t> pid, uid;                // Null unless its process is attached.
  OptionalText command;
  MADTUN_FIELDS(vf, role, state, guest_id, wire_id, peer_id, peer_lid, peer_gid, pkey, vlan,
                service_id, age_seconds, local_gid, port_space, local_port, peer_port,
                local_address, peer_address, pid, uid, command)
};

// `state` is the last one before the end, and `age_seconds` the connection's lifetime.
struct ClosedConnection : ConnectionStatus {
  using Base = ConnectionStatus;
  double time = 0;  // Of the end, in seconds since the Unix epoch.
  std::string ended_by, cause, detail;
  MADTUN_FIELDS(time, ended_by, cause, detail)
};

struct ClosedConnectionList {
  static constexpr size_t kMaxCount = 4096;

  Rows<ClosedConnection> connections;
  bool has_vf = true;  // False if the history has no VF of the requested name.
  MADTUN_FIELDS(connections)
};

struct ClosedConnectionsRequest {
  std::string vf;
  MADTUN_REQUEST("closed connections", ClosedConnectionList, vf)
  MADTUN_OPEN_TO_MONITORS
  MADTUN_OPEN_TO_OWNERS
};

struct ConnectionPage {
  Rows<ConnectionStatus> connections;
  std::optional<uint64_t> more_after;  // The `after` of the next page; null on the last.
  MADTUN_FIELDS(connections, more_after)
};

struct ConnectionsRequest {
  std::string vf;
  uint64_t after = 0;
  MADTUN_REQUEST("connections", ConnectionPage, vf, after)
  MADTUN_OPEN_TO_MONITORS
  MADTUN_OPEN_TO_OWNERS
};

struct ClaimStatus {
  std::string vf, service_id;
  std::optional<Gid> local_gid;  // Null for any address of either family.
  OptionalText port_space;
  std::optional<uint16_t> local_port;
  MADTUN_FIELDS(vf, service_id, local_gid, port_space, local_port)
};

struct ClaimList {
  Rows<ClaimStatus> claims;
  MADTUN_FIELDS(claims)
};

struct ClaimsRequest {
  std::string vf;
  MADTUN_REQUEST("claims", ClaimList, vf)
  MADTUN_OPEN_TO_MONITORS
  MADTUN_OPEN_TO_OWNERS
};

struct GroupStatus {
  std::string vf;
  Gid mgid;
  std::string mlid;
  Pkey pkey;
  std::vector<std::string> join_state;
  std::string state;
  MADTUN_FIELDS(vf, mgid, mlid, pkey, join_state, state)
};

struct GroupList {
  Rows<GroupStatus> groups;
  MADTUN_FIELDS(groups)
};

struct GroupsRequest {
  std::string vf;
  MADTUN_REQUEST("groups", GroupList, vf)
  MADTUN_OPEN_TO_MONITORS
};

// Counters.

struct StatsLabels {
  std::string port;
  std::string owner;  // "vf", "service" or "none".
  OptionalText vf;
  MADTUN_FIELDS(port, owner, vf)
};

struct MadCount : StatsLabels {
  using Base = StatsLabels;
  std::string class_, direction, verdict;
  OptionalText reason;
  uint64_t count = 0;
  MADTUN_FIELDS(class_, direction, verdict, reason, count)
};

struct ResponseTimes : StatsLabels {
  // Buckets are cumulative, as in Prometheus: `count` includes all times up to `seconds`.
  struct Bucket {
    double seconds = 0;
    uint64_t count = 0;
    MADTUN_FIELDS(seconds, count)
  };

  using Base = StatsLabels;
  std::vector<Bucket> buckets;
  uint64_t count = 0;
  double total_seconds = 0;
  MADTUN_FIELDS(buckets, count, total_seconds)
};

struct Stats {
  Rows<MadCount> counters;
  Rows<ResponseTimes> sa_response_times;
  Rows<ResponseTimes> wait_times;  // Of MADs delayed by a VF's rate or window.
  std::optional<Usage> usage;
  MADTUN_FIELDS(counters, sa_response_times, wait_times, usage)
};

struct StatsRequest {
  std::string vf;
  MADTUN_REQUEST("stats", Stats, vf)
  MADTUN_OPEN_TO_MONITORS
  MADTUN_OPEN_TO_OWNERS
};

// Diagnostics.

struct TraceStart {
  OptionalText absence;  // Set if the filter's VF is not running: the reason.
  MADTUN_FIELDS(absence)
};

// The result is followed by binary HistoryEntry structures; see history/format.hpp.
struct TraceRequest {
  TraceFilter filter;
  bool past = false;     // List the history and end, instead of following new records.
  size_t last = 0;       // With `past`, only this many of the latest MADs, unless it is zero.
  bool payload = false;  // Without `past`, include the private data of CM messages.
  MADTUN_REQUEST("trace", TraceStart, filter, past, last, payload)
  MADTUN_OPEN_TO_OWNERS
};

struct ExplainReply {
  struct Check {
    std::string check;
    bool passed = false;
    std::string detail;
    MADTUN_FIELDS(check, passed, detail)
  };

  std::string vf, class_, method, attribute;
  std::vector<Check> steps;
  std::string verdict;
  OptionalText reason, remedy;
  std::vector<std::string> later;  // Checks that are possible only once the MAD is sent.
  MADTUN_FIELDS(vf, class_, method, attribute, steps, verdict, reason, remedy, later)
};

struct ExplainRequest {
  std::string vf;
  std::string address;  // A GuestAddress, in hex.
  Mad mad;
  MADTUN_REQUEST("explain", ExplainReply, vf, address, mad)
};

struct DoctorRequest {
  MADTUN_REQUEST("doctor", CheckResults)
  MADTUN_OPEN_TO_MONITORS
};

}  // namespace madtun
