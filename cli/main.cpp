#include <boost/program_options.hpp>

#include <algorithm>
#include <sstream>

#include "cli/help.hpp"

namespace madtun {
namespace {

namespace po = boost::program_options;
using Arguments = std::vector<std::string>;

// Removes and returns the next argument that is neither an option nor the value of --runtime-dir,
// so that the common options may precede the command's name.
std::string pop_command_word(Arguments& arguments) {
  for (size_t index = 0; index < arguments.size() && arguments[index] != "--"; ++index) {
    std::string argument = arguments[index];
    if (argument == "--runtime-dir") ++index;
    if (argument.starts_with('-')) continue;
    arguments.erase(arguments.begin() + static_cast<ptrdiff_t>(index));
    return argument;
  }
  return {};
}

Invocation parse_arguments(const Command& command, const Arguments& arguments) {
  Invocation invocation;
  const po::options_description options = make_options_description(command);
  const int style = po::command_line_style::unix_style & ~po::command_line_style::allow_guessing;
  for (const po::option& parsed :
       po::command_line_parser(arguments).options(options).style(style).run().options) {
    const std::string value = parsed.value.empty() ? "" : parsed.value.front();
    if (parsed.position_key >= 0) {
      invocation.operands.push_back(value);
    } else if (!invocation.options.emplace(parsed.string_key, value).second) {
      throw UsageError("--" + parsed.string_key + " is given twice");
    }
  }
  invocation.runtime_dir = invocation.has_option("runtime-dir") ? invocation.get_text("runtime-dir")
                                                                : get_default_runtime_dir();
  return invocation;
}

void check_operands(const std::string& expected, const Arguments& operands) {
  size_t count = 0;
  std::istringstream names(expected);
  for (std::string name; names >> name;) count += name == "--" ? 0 : 1;
  if (operands.size() < count && !expected.starts_with('['))
    throw UsageError("expected " + expected);
  if (operands.size() > count && !expected.ends_with("...")) {
    throw UsageError("unexpected \"" + operands[count] + "\"");
  }
}

int run_command(const Command& command, const Arguments& arguments) {
  Invocation invocation = parse_arguments(command, arguments);
  if (invocation.has_option("help")) {
    std::print("{}", format_command_help(command));
    return 0;
  }
  check_operands(command.operands, invocation.operands);
  for (const Option& option : command.options) {
    const std::string name = option.get_long_name();
    if (!option.parse || (!invocation.has_option(name) && option.default_value.empty())) continue;
    invocation.values[name] =
        option.parse("--" + name, invocation.has_option(name) ? invocation.get_text(name)
                                                              : option.default_value);
  }
  return command.run(invocation);
}

// The command's name is appended to `help_command`, for the text of a usage error.
int dispatch_command(Arguments arguments, std::string& help_command) {
  if (arguments.size() > 1 && (arguments[0] == "--complete" || arguments[0] == "--manual")) {
    arguments[0] == "--manual" ? print_manual_fragment(arguments[1])
                               : print_completions(std::span(arguments).subspan(1));
    return 0;
  }
  const auto has_argument = [&](const char* argument) {
    return std::ranges::count(arguments, argument) != 0;
  };
  const std::vector<Command> commands = get_commands();
  std::string name = pop_command_word(arguments);
  if (name == "help") {
    name = pop_command_word(arguments);
    arguments.emplace_back("--help");
  }
  const bool is_group = std::ranges::any_of(
      commands, [&](const Command& command) { return command.name.starts_with(name + " "); });
  if (is_group) name += " " + pop_command_word(arguments);

  if (name.empty() && has_argument("--version")) {
    std::println("madtun " MADTUN_VERSION);
    return 0;
  }
  // With no name, or only that of a group such as "vf", there is a default command.
  if (name.empty() || name.ends_with(' ')) {
    if (has_argument("--help") || has_argument("-h")) {
      print_overview(name);
      return 0;
    }
    name += is_group ? "list" : "status";
  }
  const auto command = std::ranges::find(commands, name, &Command::name);
  if (command == commands.end()) throw UsageError("no command is named \"" + name + "\"");
  help_command += " " + name;
  return run_command(*command, arguments);
}

}  // namespace
}  // namespace madtun

int main(int argc, char** argv) {
  const madtun::Arguments arguments(argv + 1, argv + argc);
  return madtun::run_main("madtun", [&](std::string& help_command) {
    try {
      return madtun::dispatch_command(arguments, help_command);
    } catch (const std::exception& error) {
      // The raw arguments are searched, since the failure may be a parse error.
      if (std::ranges::find(arguments, "--json") < std::ranges::find(arguments, "--")) {
        madtun::print_failure_as_json(error);
      }
      throw;
    }
  });
}
