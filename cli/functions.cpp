// `madtun pci apply` gets the desired settings from the service, and applies them itself, as root.
//
// It clears only functions that it has configured, so it keeps a list of them. The list is in the
// runtime directory, since a reboot clears the functions too. A function is listed before it is
// modified, and stays listed until it is verified as cleared, so a run can be interrupted safely.
#include "cli/functions.hpp"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <map>
#include <set>
#include <sstream>

#include "config/value.hpp"
#include "control/functions.hpp"
#include "os/files.hpp"
#include "sriov/functions.hpp"

namespace madtun {
namespace {

constexpr size_t kMaxListSize = size_t{1} << 20;

// An address becomes part of a path that root writes to, so every address is validated.
std::string validate_pci_address(const std::string& text, const std::string& source) {
  if (auto address = parse_pci_address(text)) return *address;
  throw std::runtime_error(source + ": " + quote_text(text) + " is not a PCI address");
}

class AppliedList {
 public:
  explicit AppliedList(const std::string& runtime_dir) : path_(runtime_dir + "/pci-functions") {
    std::istringstream stream(read_file(path_, kMaxListSize).value_or(""));
    for (std::string token; stream >> token;) addresses.insert(validate_pci_address(token, path_));
    written_ = addresses;
  }

  void write() {
    if (addresses == written_) return;
    replace_file(path_, std::format("{}\n", join_strings(addresses, "\n")), 0644);
    written_ = addresses;
  }

  std::set<std::string> addresses;

 private:
  std::string path_;
  std::set<std::string> written_;
};

// Domains start in parallel. The service is queried under this lock, so its reply is current.
Fd lock_functions(const std::string& runtime_dir) {
  const std::string path = runtime_dir + "/pci-functions.lock";
  Fd lock(open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600),
          "cannot open " + path);
  if (flock(lock.get(), LOCK_EX) < 0) throw_errno("cannot lock " + path);
  return lock;
}

// Configures one function, or clears it if `desired` is empty.
struct FunctionJob {
  FunctionResult result;
  std::optional<FunctionSettings> desired;

  FunctionSteps get_steps(const FunctionState& function) const {
    if (!desired && !function.exists) return {};
    if (const auto error = desired ? find_configuration_error(function, *desired) : std::nullopt) {
      throw std::runtime_error(error->to_string());
    }
    if (!function.fault.empty())
      throw std::runtime_error(find_compatibility_error(function, {})->to_string());
    return desired ? plan_configuration(function, *desired) : plan_reset(function);
  }

  // Two functions may be swapping GUIDs, so this runs for every job before any link is enabled.
  void disable_link_if_needed(const FunctionState& function, AppliedList& applied) {
    const FunctionSteps steps = get_steps(function);
    if (steps.empty() || steps.front().kind != FunctionStep::Kind::disable_link) return;
    applied.addresses.insert(function.address);
    applied.write();
    execute_step(function, steps.front());
    result.steps.push_back(to_string(steps.front()));
  }

  void run(const FunctionState& function, AppliedList& applied, bool is_dry_run) {
    const FunctionSteps steps = get_steps(function);
    applied.addresses.insert(function.address);
    if (!is_dry_run) applied.write();
    for (const FunctionStep& step : steps) {
      if (!is_dry_run) execute_step(function, step);
      result.steps.push_back(to_string(step));
    }
  }

  void verify_settings(const FunctionState& function, AppliedList& applied) {
    if (const FunctionSteps remaining_steps = get_steps(function); !remaining_steps.empty()) {
      throw std::runtime_error(function.address + " did not retain its settings; pending step: " +
                               to_string(remaining_steps.front()) +
                               "; see the kernel's log (dmesg)");
    }
    if (desired) return;
    // An adapter retains the settings of a removed function, and applies them if it is recreated.
    if (function.exists && !function.is_in_use) {
      applied.addresses.erase(function.address);
    } else if (function.is_in_use) {
      result.note =
          "the function is in use; after its guest stops, madtun pci apply clears the remaining "
          "settings";
    }
  }
};

// Jobs that clear a function come first, since its GUID may be reassigned to another.
std::vector<FunctionJob> make_jobs(const FunctionList& list, const AppliedList& applied) {
  std::vector<FunctionJob> jobs;
  for (const std::string& address : applied.addresses) {
    if (std::ranges::count(list.functions, address, &FunctionStatus::address) != 0) continue;
    jobs.push_back({{address}});
  }
  for (const FunctionStatus& function : list.functions) {
    jobs.push_back({{validate_pci_address(function.address, "madtund"), function.vf},
                    FunctionSettings{function.wanted_guid.value_or(Guid()),
                                     function.wanted_vlan.value_or(Vlan()), function.vf}});
  }
  return jobs;
}

// Runs `action` for each job that has not failed. An error fails only that job.
template <class Action>
void for_each_pending_job(std::vector<FunctionJob>& jobs, Action action) {
  FunctionReader reader;
  for (FunctionJob& job : jobs) {
    try {
      if (!job.result.fault) action(job, reader.read(job.result.address));
    } catch (const std::runtime_error& error) {
      job.result.fault = error.what();
    }
  }
}

}  // namespace

FunctionResults apply_functions(const Invocation& invocation,
                                const std::optional<std::vector<std::string>>& address_filter,
                                bool is_dry_run) {
  const auto is_selected = [&](const FunctionJob& job) {
    return !address_filter || std::ranges::count(*address_filter, job.result.address) != 0;
  };
  const Fd lock = is_dry_run ? Fd() : lock_functions(invocation.runtime_dir);
  const FunctionList list = invocation.send_request(PciListRequest());
  AppliedList applied(invocation.runtime_dir);
  std::vector<FunctionJob> jobs = make_jobs(list, applied);
  std::erase_if(jobs, [&](const FunctionJob& job) { return job.desired && !is_selected(job); });

  for_each_pending_job(jobs, [&](FunctionJob& job, const FunctionState& function) {
    if (!is_dry_run) job.disable_link_if_needed(function, applied);
  });
  for_each_pending_job(jobs, [&](FunctionJob& job, const FunctionState& function) {
    job.run(function, applied, is_dry_run);
  });
  if (!is_dry_run) {
    for_each_pending_job(jobs, [&](FunctionJob& job, const FunctionState& function) {
      job.verify_settings(function, applied);
    });
    applied.write();
    invocation.send_request(PciListRequest());  // Makes `status` current before this returns.
  }
  FunctionResults results;
  for (const FunctionJob& job : jobs) {
    const bool has_changed = !job.result.steps.empty() && !job.result.fault;
    if (is_selected(job) || has_changed) results.functions.push_back(job.result);
  }
  return results;
}

void FunctionResults::print() const {
  for (const FunctionResult& function : functions) {
    if (!function.steps.empty()) {
      std::println("function {}: {}", function.address, join_strings(function.steps, ", "));
    }
    if (function.note) std::println("function {}: {}", function.address, *function.note);
  }
}

std::expected<void, std::string> FunctionResults::get_status() const {
  std::vector<std::string> lines;
  for (const FunctionResult& function : functions) {
    if (function.fault)
      lines.push_back((function.vf ? "vf " + *function.vf + ": pci: " : "") + *function.fault);
  }
  if (lines.empty()) return {};
  return std::unexpected(join_strings(lines, "\n"));
}

}  // namespace madtun
