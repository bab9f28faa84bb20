// The classification of the SA's traps.
#pragma once

#include "mad/sa_records.hpp"

namespace madtun {

inline constexpr uint16_t kPortInServiceTrap = UMAD_SM_GID_IN_SERVICE_TRAP;
inline constexpr uint16_t kPortOutOfServiceTrap = UMAD_SM_GID_OUT_OF_SERVICE_TRAP;
inline constexpr uint16_t kGroupCreatedTrap = UMAD_SM_MGID_CREATED_TRAP;
inline constexpr uint16_t kGroupDeletedTrap = UMAD_SM_MGID_DESTROYED_TRAP;

// Returns InformInfo::kAny for a vendor trap.
inline uint16_t get_generic_trap(const Notice& notice) {
  return notice.is_generic() ? +notice.trap : InformInfo::kAny;
}

// These traps report key violations, and can contain a key.
constexpr bool is_security_trap(bool is_generic, uint16_t trap) {
  return is_generic && trap >= UMAD_SM_BAD_MKEY_TRAP && trap <= UMAD_SM_BAD_SWITCH_PKEY_TRAP;
}

}  // namespace madtun
