// Code shared by the commands that change the service's VFs.
#pragma once

#include "cli/command.hpp"
#include "cli/functions.hpp"

namespace madtun {

// Returns the unparsed value of each VF key that is given as an option.
std::map<std::string, std::string> get_key_settings(const Invocation& invocation);

struct ChangeResult {
  Changes reply;
  FunctionResults functions;

  // Prints the changes, and each key's old and new value if `with_values`. Returns the exit status.
  int print_report(const Invocation& invocation, bool with_values = false) const;
};

// Waits for the reply to `client`'s request. Then runs `madtun pci apply` for the affected SR-IOV
// functions, or prints a warning if the user is not root.
ChangeResult await_changes(const Invocation& invocation, ControlClient client);

ChangeResult request_changes(const Invocation& invocation, const auto& request) {
  return await_changes(invocation, invocation.start_request(request));
}

}  // namespace madtun
