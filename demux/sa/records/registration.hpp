// A multicast membership or service record of a VF, and the SA requests that operate on it.
#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "mad/rdma_cm.hpp"
#include "mad/sa_records.hpp"
#include "mad/time.hpp"

namespace madtun {

struct SaRegistration {
  //   registered --the VF loses its alias, or a snapshot of the SA lacks the record--> missing
  //   missing --a snapshot of the SA contains the record--> registered
  enum class State : uint8_t { registered, missing };

  struct Key {
    uint16_t attribute;  // McMemberRecord::kAttribute or ServiceRecord::kAttribute.
    Gid mgid;            // Zero for a service record.
    uint64_t service_id = 0;
    uint16_t service_pkey = 0;

    bool is_group() const { return attribute == McMemberRecord::kAttribute; }
    // Each join with MGID 0 creates a new group, whose MGID the SA assigns.
    bool is_new_group() const { return is_group() && !mgid; }
    auto operator<=>(const Key&) const = default;
  };

  Key key;
  Pkey pkey;
  uint8_t join_state = 0;  // Zero for a service record, or if it was adopted and the SA hid it.
  Mad restore_request;     // The Set that registers it again.
  Time expiry = kNever;    // The end of a service record's lease.
  State state = State::registered;
  // The JoinState bits that each CM process holds; `join_state` is their union. The zero ID is the
  // VF itself, which holds every service record and whatever any other program has joined.
  std::map<CmProcessId, uint8_t> references{{CmProcessId(), join_state}};

  uint16_t get_attribute() const { return key.attribute; }
  const Gid& get_mgid() const { return key.mgid; }
  Mad make_restore_request(Time now) const;
  void append_delete_requests(std::vector<Mad>& requests) const;
  void set_join_state(uint8_t new_state);
  void update_join_state();  // Call after a change of `references`.
  // Returns the JoinState bits that `references` hold, apart from that of `excluded`. A reference
  // whose JoinState is unknown holds all of them.
  uint8_t get_held_bits(std::optional<CmProcessId> excluded = std::nullopt) const;
};

SaRegistration make_registration(McMemberRecord record);
SaRegistration make_registration(const ServiceRecord& record, Time now);
// In these two, `request` is a Set or Delete of an MCMemberRecord or a ServiceRecord.
SaRegistration parse_registration(const Mad& request, Time now);
Gid get_owner_gid(const Mad& request);

}  // namespace madtun
