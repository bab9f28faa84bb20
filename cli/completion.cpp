#include <filesystem>
#include <set>
#include <utility>

#include "cli/help.hpp"
#include "control/client.hpp"

namespace madtun {
namespace {

// Only root and the service's user may list the directory. Operators and monitors query the
// service.
std::set<std::string> list_vf_names(const std::string& runtime_dir) {
  std::set<std::string> names;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(runtime_dir + "/vf", error)) {
    names.insert(entry.path().filename());
  }
  if (error != std::errc::permission_denied) return names;
  try {
    const Json list = ControlClient(runtime_dir, VfListRequest()).read_result();
    for (const Json& vf : list.at("vfs")) names.insert(vf.at("name").get<std::string>());
  } catch (const Failure&) {  // This user has no role, and gets no candidates.
  }
  return names;
}

// The result of parsing the arguments before the one being completed.
struct CompletionContext {
  std::string runtime_dir = get_default_runtime_dir();
  std::string name_prefix;  // The command's words so far, each followed by a space.
  Command command;          // Its name is empty until name_prefix is complete.
  size_t operand_count = 0;
  Option pending_option;  // The option that takes the next argument; else its value_name is empty.

  void add_argument(const std::string& argument) {
    if (const Option previous = std::exchange(pending_option, {}); !previous.value_name.empty()) {
      if (previous.name == "runtime-dir") runtime_dir = argument;
    } else if (argument.starts_with('-')) {
      for (const Option& option : get_all_options(command)) {
        if (argument == "--" + option.get_long_name() ||
            option.name.ends_with("," + argument.substr(1)))
          pending_option = option;
      }
    } else if (!command.name.empty()) {
      ++operand_count;
    } else if (!name_prefix.empty() || argument != "help") {
      name_prefix += argument + " ";
      for (const Command& candidate : get_commands()) {
        if (candidate.name + " " == name_prefix) command = candidate;
      }
    }
  }
};

}  // namespace

void print_completions(std::span<const std::string> arguments) {
  const std::string& prefix = arguments.back();
  CompletionContext context;
  for (size_t index = 0; index + 1 < arguments.size(); ++index) {
    if (arguments[index] == "--")
      return std::println("{}", index + 2 == arguments.size() ? "programs" : "files");
    context.add_argument(arguments[index]);
  }
  const Command& command = context.command;
  std::set<std::string> candidates;
  std::string value_name;
  if (!context.pending_option.value_name.empty()) {
    value_name = context.pending_option.value_name;
  } else if (prefix.starts_with('-')) {
    for (const Option& option : get_all_options(command))
      candidates.insert("--" + option.get_long_name());
    if (command.name.empty()) candidates.insert("--version");
  } else if (command.name.empty()) {
    for (const Command& candidate : get_commands()) {
      if (!candidate.name.starts_with(context.name_prefix)) continue;
      const std::string suffix = candidate.name.substr(context.name_prefix.size());
      candidates.insert(suffix.substr(0, suffix.find(' ')));
    }
  } else if (context.operand_count == 0 && command.name != "vf add") {
    value_name = command.operands.starts_with("NAME") ? "VF" : command.operands;
  }
  if (value_name == "FILE" || value_name == "DIR") return std::println("files");
  if (value_name.starts_with("VF")) candidates.merge(list_vf_names(context.runtime_dir));
  std::println("list");
  for (const std::string& candidate : candidates) {
    if (candidate.starts_with(prefix)) std::println("{}", candidate);
  }
}

}  // namespace madtun
