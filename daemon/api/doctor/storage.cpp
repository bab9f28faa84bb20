#include "daemon/api/doctor/storage.hpp"

#include "daemon/api/doctor/checks.hpp"
#include "daemon/state/write_errors.hpp"

namespace madtun {

void check_state_writes(CheckResults& results) {
  const CheckReporter reporter{results, "host"};
  const std::vector<std::string> errors = list_write_errors();
  if (errors.empty()) reporter.add("storage", CheckResult::kOk, "no write to state_dir is failing");
  for (const std::string& error : errors) {
    reporter.add("storage", CheckResult::kProblem, error,
                 "make state_dir writable, with free space, before madtund is stopped; the "
                 "unwritten changes are only in its memory");
  }
}

}  // namespace madtun
