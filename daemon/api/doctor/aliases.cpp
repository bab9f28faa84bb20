// Checks for alias GUIDs that no VF owns. The host itself may use them, so the service never
// releases them. They also remain after the service's stored state is lost.
#include <fmt/format.h>

#include "daemon/api/doctor/checks.hpp"
#include "mad/text.hpp"

namespace madtun {

void check_unowned_aliases(const Router& router, const CheckReporter& reporter) {
  const std::vector<Guid>& table = router.get_guid_table();
  if (table.empty()) return;
  std::vector<std::string> unowned;
  for (size_t slot = 1; slot < table.size(); ++slot) {
    const Guid guid = table[slot];
    if (!guid || router.is_releasing(guid)) continue;
    if (router.get_vfs().find_by_gid(router.get_port().make_gid(guid)) != nullptr) continue;
    unowned.push_back(fmt::format("{} in slot {}", to_string(guid), slot));
  }
  if (unowned.empty())
    return reporter.add("aliases", CheckResult::kOk, "each alias belongs to a VF");
  reporter.add(
      "aliases", CheckResult::kWarning,
      fmt::format("no VF owns these aliases: {}", fmt::join(unowned, ", ")),
      "leave those that the host itself uses; reassign one to its VF with madtun vf apply or "
      "vf set --guid; to release one, add a VF with that guid and delete it");
}

}  // namespace madtun
