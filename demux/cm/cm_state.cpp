#include "demux/cm/cm_state.hpp"

#include <algorithm>

namespace madtun {
namespace {

struct Transition {
  uint16_t attr_id;
  std::optional<Role> sender;
  CmState earliest_state;
  CmState target_state;
};

constexpr Transition kTransitions[] = {
    {UMAD_CM_ATTR_REQ, Role::active, CmState::requested, CmState::requested},
    {UMAD_CM_ATTR_MRA, {}, CmState::requested, CmState::requested},
    {UMAD_CM_ATTR_REJ, {}, CmState::requested, CmState::closed},
    {UMAD_CM_ATTR_REP, Role::passive, CmState::requested, CmState::replied},
    {UMAD_CM_ATTR_RTU, Role::active, CmState::replied, CmState::established},
    {UMAD_CM_ATTR_LAP, {}, CmState::replied, CmState::established},
    {UMAD_CM_ATTR_APR, {}, CmState::established, CmState::established},
    {UMAD_CM_ATTR_DREQ, {}, CmState::replied, CmState::closing},
    {UMAD_CM_ATTR_DREP, {}, CmState::closing, CmState::closed},
    {UMAD_CM_ATTR_SIDR_REQ, Role::active, CmState::resolving, CmState::resolving},
    {UMAD_CM_ATTR_SIDR_REP, Role::passive, CmState::resolving, CmState::closed},
};

}  // namespace

std::optional<CmState> get_next_state(CmState state, Role sender, uint16_t attr_id) {
  for (const Transition& transition : kTransitions) {
    if (transition.attr_id == attr_id && transition.sender.value_or(sender) == sender &&
        state >= transition.earliest_state) {
      return std::max(state, transition.target_state);
    }
  }
  return std::nullopt;
}

std::string_view get_name(CmState state) {
  constexpr std::string_view kNames[] = {"resolving",   "requested", "replied", "unconfirmed",
                                         "established", "closing",   "closed"};
  return kNames[static_cast<size_t>(state)];
}

}  // namespace madtun
