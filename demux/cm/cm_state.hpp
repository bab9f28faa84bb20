// The state machine of a connection, as observed from the CM messages of both sides.
//
//   requested --REP--> replied --RTU--> established --DREQ--> closing --DREP--> closed
//                         |                  ^
//                         '--> unconfirmed --'     resolving --SIDR_REP--> closed
//
// A REJ leads to `closed` from any state. A retransmission is valid in every later state, and does
// not change the state.
#pragma once

#include <optional>
#include <string_view>

#include "mad/cm.hpp"

namespace madtun {

enum class CmState : uint8_t {
  resolving,
  requested,
  replied,
  unconfirmed,  // No RTU was received, but a data packet may have established the connection.
  established,
  closing,
  closed,
};

enum class Role : uint8_t { active, passive };  // The active side sends the REQ or SIDR_REQ.

constexpr Role get_opposite_role(Role role) {
  return role == Role::active ? Role::passive : Role::active;
}

// Returns the state after message `attr_id`, or std::nullopt if `sender` cannot send it in `state`.
std::optional<CmState> get_next_state(CmState state, Role sender, uint16_t attr_id);

std::string_view get_name(CmState state);

}  // namespace madtun
