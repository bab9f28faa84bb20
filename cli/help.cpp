#include "cli/help.hpp"

#include <boost/algorithm/string/replace.hpp>

#include <sstream>

#include "config/keys.hpp"
#include "config/toml_file.hpp"

namespace madtun {
namespace {

template <class Target>
void print_key_table(const Keys<Target>& keys) {
  std::println("| Key | Default | Meaning | Value |\n|---|---|---|---|");
  for (const auto& [name, help, format] : keys) {
    const Json value = format.print(Target());
    const std::string cell =
        value.is_null() ? ""
                        : "`" + format_toml_entry(name, value).substr((name + " = ").size()) + "` ";
    std::println("| `{}` | {}| {} | {} |", name, cell, help, format.expected_form);
  }
}

}  // namespace

namespace po = boost::program_options;

po::options_description make_options_description(const Command& command) {
  po::options_description description("Options", 100);
  for (const Option& option : get_all_options(command)) {
    const std::string help =
        option.help +
        (option.default_value.empty() ? "" : " (default: " + option.default_value + ")");
    if (option.value_name.empty()) {
      description.add_options()(option.name.c_str(), help.c_str());
    } else {
      description.add_options()(option.name.c_str(),
                                po::value<std::string>()->value_name(option.value_name),
                                help.c_str());
    }
  }
  return description;
}

std::string format_command_help(const Command& command) {
  std::ostringstream stream;
  stream << "Usage: madtun " << command.name << " [OPTION...] " << command.operands << "\n\n"
         << command.summary << ".\n\n"
         << make_options_description(command) << "\nExample:\n  " << command.example << '\n';
  return stream.str();
}

void print_overview(const std::string& prefix) {
  std::println("Usage: madtun COMMAND [--json] [--runtime-dir DIR]\n\nCommands:");
  for (const Command& command : get_commands()) {
    if (command.name.starts_with(prefix)) std::println("  {:13}{}", command.name, command.summary);
  }
  std::println(
      "\nEach has its own --help. With no command, madtun prints the status.\n"
      "\nExample:\n  madtun exec blue -- ibstat");
}

void print_manual_fragment(const std::string& name) {
  if (name == "service-keys") return print_key_table(get_service_keys());
  if (name == "port-keys") return print_key_table(get_port_keys());
  if (name == "vf-keys") return print_key_table(get_vf_keys());
  if (name == "command-table") {
    std::println("| Command | Purpose | Example |\n|---|---|---|");
    for (const Command& command : get_commands()) {
      std::println("| `{}` | {} | `{}` |", command.name, command.summary,
                   boost::replace_all_copy(command.example, "|", "\\|"));
    }
  } else if (name == "command-sections") {
    for (const Command& command : get_commands()) {
      std::println("## {}\n\n```\n{}```\n", command.name,
                   boost::replace_all_copy(format_command_help(command), "\\", "\\\\"));
    }
  } else {
    throw_invalid_value("--manual", name,
                        "command-sections, command-table, service-keys, port-keys or vf-keys");
  }
}

}  // namespace madtun
