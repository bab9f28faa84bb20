// The rules by which the madtun_cm kernel module separates a port's CM MADs: those that match go to
// the service, and all others to the host's ib_cm. kernel/madtun_cm.h describes each type.
#pragma once

#include <compare>
#include <cstdint>

#include "mad/cm.hpp"
#include "mad/packet.hpp"

namespace madtun {

// The agent that receives the matching MADs. The wire restores their class version.
inline constexpr AgentKey kSteeredCmAgent{UMAD_CLASS_CM, 0x42};

struct SteeringRule {
  enum class Type : uint8_t { local_id, gid, remote_id, ip_address };

  Type type;
  Partition partition{};
  CommId comm_id{};
  Gid address{};

  static SteeringRule for_local_id(CommId id) { return {.type = Type::local_id, .comm_id = id}; }
  static SteeringRule for_roce_gid(const Gid& gid) { return {.type = Type::gid, .address = gid}; }
  static SteeringRule for_alias(Guid guid) { return for_roce_gid(Gid::make(0, guid)); }
  static SteeringRule for_remote_id(Guid ca_guid, CommId id) {
    return {.type = Type::remote_id, .comm_id = id, .address = Gid::make(0, ca_guid)};
  }
  // A zero `address` matches a SIDR_REQ whose service ID is not RDMA-CM's.
  static SteeringRule for_ip_address(Partition partition, const Gid& address) {
    return {.type = Type::ip_address, .partition = partition, .address = address};
  }
  auto operator<=>(const SteeringRule&) const = default;
};

// The module's rules for one port. They outlive the service. No call blocks.
class CmSteering {
 public:
  virtual ~CmSteering() = default;

  // Never zero. It changes when the module may have lost the rules.
  virtual uint64_t get_generation() const = 0;
  virtual bool add_rule(const SteeringRule& rule) = 0;
  virtual bool remove_rule(const SteeringRule& rule) = 0;
  // Adds the local_id rule of an ID that ib_cm cannot use. Returns zero on failure.
  virtual CommId reserve_comm_id() = 0;
  // A stale rule still matches, and adding it again clears the mark.
  virtual bool mark_rules_stale() = 0;
  // Removes a bounded number of stale rules. Returns whether more remain.
  virtual bool prune_stale_rules() = 0;
};

}  // namespace madtun
