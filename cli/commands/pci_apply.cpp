#include <unistd.h>

#include <algorithm>

#include "cli/functions.hpp"
#include "control/functions.hpp"

namespace madtun {

int run_pci_apply(const Invocation& invocation) {
  const bool is_dry_run = invocation.has_option("dry-run");
  if (!is_dry_run && geteuid() != 0) {
    throw std::runtime_error("only root can set up PCI functions; --dry-run prints the steps");
  }
  invocation.send_request(PciListRequest());  // Fails first if the service is not running.
  const FunctionResults results = apply_functions(invocation, std::nullopt, is_dry_run);
  const auto status = results.get_status();
  if (!invocation.print_json_if_requested(results)) {
    results.print();
    const auto has_steps = [](const FunctionResult& result) { return !result.steps.empty(); };
    if (status && std::ranges::none_of(results.functions, has_steps)) {
      std::println("nothing changed");
    }
  }
  if (!status) throw std::runtime_error(status.error());
  return 0;
}

}  // namespace madtun
