// The checks of the SA and of alias GUIDs, which `doctor` runs with and without --probe.
#include <fmt/format.h>

#include "daemon/api/doctor/checks.hpp"

namespace madtun {

void check_sa_trust(const SaTrust& trust, const CheckReporter& reporter) {
  if (!trust.is_hardened || trust.key == SaTrust::Key::unverified)
    return reporter.add("sa", CheckResult::kUnknown, "whether the SA is hardened is not known yet");
  const std::string kind = *trust.is_hardened ? "the SA is hardened" : "the SA is not hardened";
  if (trust.key == SaTrust::Key::accepted) {
    reporter.add("sa", CheckResult::kOk, kind + ", and accepts the key in sa_key_file");
  } else if (trust.key == SaTrust::Key::rejected) {
    reporter.add("sa", CheckResult::kProblem,
                 kind + ", and rejects the key in sa_key_file, so queries are sent without it",
                 kWrongKeyFix);
  } else if (*trust.is_hardened) {
    reporter.add(
        "sa", CheckResult::kWarning,
        kind + " and madtund has no key for it, so tenants miss some paths and Reports",
        "set the port's sa_key_file to a file that has the SM's sa_key, and reload madtund");
  } else {
    reporter.add("sa", CheckResult::kOk, kind);
  }
}

void check_guid_capacity(size_t free_slot_count, size_t slot_count, const CheckReporter& reporter) {
  reporter.add("guid_capacity", free_slot_count != 0 ? CheckResult::kOk : CheckResult::kWarning,
               fmt::format("{} of {} GUID slots are free", free_slot_count, slot_count),
               free_slot_count != 0 ? "" : "for any further VF, " + std::string(kGuidTableFullFix));
}

void check_adapter(std::optional<bool> holds_alias, const CheckReporter& reporter) {
  if (!holds_alias) {
    reporter.add(
        "adapter", CheckResult::kUnknown,
        "cannot determine whether the adapter holds the alias: no verbs device is available");
  } else if (*holds_alias) {
    reporter.add("adapter", CheckResult::kOk, "the adapter holds the alias");
  } else {
    reporter.add(
        "adapter", CheckResult::kProblem,
        "the SA accepted the alias, but the adapter does not hold it, so MADs to its GID are lost",
        kAdapterFix);
  }
}

}  // namespace madtun
