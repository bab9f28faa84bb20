#include "cli/changes.hpp"

#include <unistd.h>

#include "cli/table.hpp"
#include "config/value.hpp"
#include "os/printable.hpp"

namespace madtun {
namespace {

FunctionResults update_functions(const Invocation& invocation, const Changes& result) {
  if (result.functions.empty()) return {};
  if (geteuid() != 0) {
    print_warning("to bring " + join_strings(result.functions, ", ") +
                  " up to date, run as root: madtun pci apply");
    return {};
  }
  try {
    return apply_functions(invocation, result.functions);
  } catch (const std::runtime_error& error) {
    return {{{.fault = error.what()}}};
  }
}

}  // namespace

ChangeResult await_changes(const Invocation& invocation, ControlClient client) {
  if (invocation.has_option("dry-run")) return {parse_message<Changes>(client.read_result())};
  ChangeResult result;
  try {
    result.reply = parse_message<Changes>(client.read_result());
  } catch (const NoReplyError& error) {
    throw NoReplyError(std::string(error.what()) + "; the change may still take effect");
  }
  result.functions = update_functions(invocation, result.reply);
  return result;
}

int ChangeResult::print_report(const Invocation& invocation, bool with_values) const {
  std::ranges::for_each(reply.warnings, print_warning);
  if (!invocation.has_option("json")) {
    for (const Change& change : reply.changes) {
      std::println("{} {}: {}{}", change.kind, change.name, change.change,
                   change.keys.empty() ? "" : " " + format_cell(change.keys));
      if (!with_values) continue;
      for (const KeyChange& value : change.values)
        std::println("  {}", escape_control_characters(value.to_text()));
    }
    if (reply.changes.empty()) {
      std::println("nothing changed");
    } else if (invocation.has_option("dry-run")) {
      std::println("this was a dry run, so nothing changed");
    }
    functions.print();
  }
  if (const auto status = functions.get_status(); !status) {
    const std::string hint =
        "\nthe configuration was changed; to update the PCI functions, run: madtun pci apply";
    invocation.fail_with_result(reply, {Failure::kFailed, status.error() + hint});
  }
  invocation.print_json_if_requested(reply);
  return 0;
}

}  // namespace madtun
