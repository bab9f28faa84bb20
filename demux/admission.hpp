// The ordered checks of every MAD from a guest. They also compute Outbound::route.
#pragma once

#include "demux/class_rules.hpp"

namespace madtun {

// Modifies only `out`.
Verdict check_admission(const Context& context, const ClassRules& rules, Outbound& out);
// Runs the same checks as check_admission(), and records the result of each.
Explanation explain_admission(const Context& context, const ClassRules& rules, Outbound& out);
// Checks whether the VF may still send a MAD that was admitted and then queued. If the VF has
// become a limited member, `out.route.pkey` is changed to the limited P_Key.
Verdict recheck_admission(const ClassRules& rules, Outbound& out);

bool is_well_formed(const Mad& mad);

}  // namespace madtun
