// The router's state of a VF.
#pragma once

#include <deque>

#include "demux/counters.hpp"
#include "demux/vf/memory_budget.hpp"
#include "demux/vf/rate_limiter.hpp"
#include "demux/vf/vf_state.hpp"
#include "pkey/gid_map.hpp"
#include "pkey/pkey_map.hpp"
#include "policy/policy.hpp"

namespace madtun {

// Neither kind of ID is ever reused, so the lookup of a stale ID fails.
enum class VfId : uint32_t { none };
enum class AttachmentId : uint64_t { none };  // One guest process, with its proxy QP.

// The destination or source of a MAD, by value. PortTables converts P_Keys and GIDs to indexes.
struct Route {
  Peer peer{};
  Pkey pkey;
  GidEntry local{};          // The local GID and VLAN, if the MAD has a GRH.
  bool is_loopback = false;  // The peer is a VF of this port, so the MAD bypasses the wire.
};

struct Listener {
  AttachmentId attachment;
  Registration registration;

  bool operator==(const Listener&) const = default;
};

// A VF's flow control state, maintained by Scheduler and TransactionManager.
struct Flow {
  static constexpr int kChangeBurstSize = 100;
  static constexpr Duration kChangeCost = 50ms;
  static constexpr Duration kGroupLookupCost = 100ms;

  struct Message {
    Route route;
    Mad mad;
    MemoryLease lease;
    Time enqueue_time;
    // For the Event of its verdict.
    AttachmentId attachment;
    std::optional<Event::Side> guest;
    CommId guest_id, wire_id;
  };

  // The burst is short, because one VF's burst delays the other VFs' requests at the SA.
  RateLimiter rate_limiter{2ms};
  RateLimiter change_limiter{(kChangeBurstSize - 1) * kChangeCost};
  RateLimiter group_lookup_limiter{4 * kGroupLookupCost};  // Detects a burst of joins.
  uint32_t request_count = 0;                              // Outbound transactions, in any state.
  uint32_t in_flight_count = 0;                            // Outbound transactions on the wire.
  uint32_t sa_search_count = 0;  // In-flight requests that are not RequestSize::single.
  Time sa_busy_until;            // While there are any, the earliest time of the next request.
  uint32_t inbound_count = 0;    // Requests that await the guest's response.
  // The queues are separate, so that a full window does not block responses.
  std::deque<uint32_t> queued_requests;
  std::deque<Message> queued_messages;
  bool is_scheduled = false;
};

// A VF's GUID and its registration state.
struct Identity {
  Guid guid;  // Zero until the SM has assigned one.
  bool is_confirmed = false;
  InactiveReason inactive_reason = InactiveReason::none;
  bool is_sm_silent = false;  // A registered VF stays active, since its traffic needs no SA.

  bool operator==(const Identity&) const = default;
};

// The SA's records for the GUID of a VF's PCI function.
struct FunctionSaStatus {
  bool is_known = false;
  std::vector<Pkey> missing_pkeys;

  bool is_healthy() const { return is_known && missing_pkeys.empty(); }
  bool operator==(const FunctionSaStatus&) const = default;
};

// The state of a VF's `addresses` in their partition.
struct AddressStatus {
  // One of the VF's addresses, and another port that has it.
  struct Duplicate {
    Gid address;
    Gid gid;
    bool is_retained;  // The VF had the address first, and still uses it.

    bool operator==(const Duplicate&) const = default;
  };

  BroadcastGroup broadcast_group{};
  bool is_pending = false;  // The service has not yet joined the groups, or checked the addresses.
  Gid refused_mgid{};       // A group whose last join failed, or zero.
  std::string qp_error{};   // Why the partition has no UD QP, or empty.
  std::vector<Duplicate> duplicates{};

  bool operator==(const AddressStatus&) const = default;
};

// The connection state of a VF's guests. The QEMU of an incoming migration connects to the socket
// immediately, but its guest opens a tunnel only when it runs on this host.
enum class GuestPresence : uint8_t { none, connected, running };

struct Vf {
  VfId id{};
  VfPolicy policy;
  Identity identity;
  AddressStatus address_status;

  // Derived from the policy, the identity and the port; see derive.hpp.
  InactiveReason inactive_reason = InactiveReason::link_down;
  bool is_usable =
      false;  // Can carry traffic, even if the SM is unreachable or a P_Key is missing.
  PkeyMap pkeys;
  GidMap gids;
  Time gid_change_time;                // When get_gid() last changed.
  Port view;                           // The virtual port that is presented to guests.
  std::vector<Gid> indexed_gids;       // The VF's keys in the GID index of VfTable.
  std::vector<Gid> indexed_addresses;  // Its keys in the index of IP addresses.

  GuestPresence guests = GuestPresence::none;
  bool has_owner_reach_check = false;  // See ReachQuery::is_for_owner.
  std::vector<Listener> listeners;
  Flow flow;
  Counters counters;
  std::shared_ptr<MemoryAccount> memory;

  FunctionState function;  // The last state read. Stale unless its address equals `policy.pci`.
  std::optional<FunctionSaStatus> function_sa_status;

  Gid get_gid() const { return gids.at(VirtualGidIndex(0)).gid; }
  // Whether the VF sends from the physical port's GID. The VF of a PCI function does: it presents
  // the function's GUID to guests, but only the function can send from it.
  bool shares_guid() const {
    return policy.guid_mode == GuidMode::shared || (policy.has_function() && policy.gids.empty());
  }

  // Returns the time that sending `mad_count` MADs takes at `policy.rate`.
  Duration get_send_duration(uint64_t mad_count) const {
    if (policy.rate == VfPolicy::kUnlimited) return 0s;
    return Duration(1s) / policy.rate * static_cast<int64_t>(mad_count);
  }
  void charge_rate(Time now, uint64_t mad_count = 1) {
    if (policy.rate == VfPolicy::kUnlimited || mad_count == 0) return;
    flow.rate_limiter.charge(get_send_duration(mad_count), now);
  }
  // Adding a listener or a subscription sends no guest MAD, but can cost an agent registration or
  // SA queries. Returns false if the VF exceeds the rate limit for such changes.
  bool try_charge_change(Time now) {
    if (!flow.change_limiter.is_allowed(now)) return false;
    flow.change_limiter.charge(Flow::kChangeCost, now);
    return true;
  }

  AttachmentId find_listener(const Mad& request) const {
    for (const Listener& listener : listeners) {
      if (listener.registration.matches(request)) return listener.attachment;
    }
    return AttachmentId::none;
  }
};

}  // namespace madtun
