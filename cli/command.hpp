// The definition and the invocation of a madtun command. commands.cpp has the command table.
#pragma once

#include <format>
#include <map>
#include <print>
#include <string>
#include <vector>

#include "cli/option.hpp"
#include "control/client.hpp"
#include "os/program.hpp"

namespace madtun {

void print_warning(const std::string& message);
// Throws if the buffered output cannot be written.
void flush_stdout();
// Returns the first `max_size` bytes of a file or pipe. The path "-" is standard input.
std::string read_input(const std::string& path, size_t max_size);

// For a command that uses the VF even if it is inactive.
void warn_unless_active(const VfDetails& vf);

// Prints the --json output of a failure that has no result.
void print_failure_as_json(const std::exception& error);

// Returns $MADTUN_RUNTIME_DIR if it is set, else kDefaultRuntimeDir.
std::string get_default_runtime_dir();

struct Invocation {
  std::string runtime_dir;
  std::vector<std::string> operands;
  std::map<std::string, std::string> options;  // A flag's value is empty.
  std::map<std::string, std::any> values;      // Of the options that have a parser.

  bool has_option(const std::string& option) const { return options.contains(option); }
  std::string get_text(const std::string& option) const {
    return has_option(option) ? options.at(option) : "";
  }
  // T is the result type of the option's parser. Returns `fallback` if the option is absent and has
  // no default_value.
  template <class T = uint64_t>
  T get_value(const std::string& option, std::type_identity_t<T> fallback = {}) const {
    return values.contains(option) ? std::any_cast<T>(values.at(option)) : fallback;
  }

  // Sends the request, which only a service of this program's version accepts.
  ControlClient start_request(const auto& request, const std::string& body = "") const {
    return {runtime_dir, request, body, kVersionSuffix};
  }
  template <class Request>
  auto send_request(const Request& request) const {
    return parse_message<typename Request::Reply>(start_request(request).read_result());
  }
  // Returns the VF named by the first operand, with `socket` set. An invalid stored VF is an error.
  // Without access to the control socket, the details come from the VF's socket, which does not
  // report why a VF is inactive.
  VfDetails get_running_vf() const;

  // With --json, prints the result and returns true.
  bool print_json_if_requested(const Json& result) const;
  // Throws `failure` for a command that also has a result. With --json, first prints both as one
  // object.
  [[noreturn]] void fail_with_result(Json result, const Failure& failure) const;
  // Sends the request, and prints the reply as JSON or with `print`. Returns the exit status.
  template <class Request>
  int print_reply(const Request& request, void (*print)(const typename Request::Reply&)) const {
    const auto reply = send_request(request);
    if (!print_json_if_requested(reply)) print(reply);
    return 0;
  }
};

// The source for a command's parsing, help, manual and completion.
struct Command {
  std::string name;
  // One name per operand. Brackets make them optional, and "..." allows any number more.
  std::string operands;
  std::string summary;
  std::string example;
  int (*run)(const Invocation& invocation) = nullptr;  // Returns the exit status.
  std::vector<Option> options = {};
};

// Returns the commands in the order of the help.
std::vector<Command> get_commands();
// Returns the command's options, followed by those that all commands accept.
std::vector<Option> get_all_options(const Command& command);

}  // namespace madtun
