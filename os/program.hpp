// Code shared by every program's main(): exit statuses, error messages and --help.
#pragma once

#include <boost/program_options.hpp>

#include <functional>
#include <optional>
#include <string>

namespace madtun {

// An invalid command line, detected by the option parser or by the program.
using UsageError = boost::program_options::error;

// Runs `body` and returns its exit status. An exception is printed after the program's name, and
// gives status 1. A UsageError gives status 2, and refers to `command --help`. `command` is
// initially the program's name, and `body` may append a subcommand.
int run_main(const std::string& program, const std::function<int(std::string& command)>& body);

// Parses the command line of a program that has only options, and adds --help and --version to
// `options`. Returns nullopt if it has printed the help or the version.
std::optional<boost::program_options::variables_map> parse_options(
    const std::string& program, int argc, char** argv,
    boost::program_options::options_description& options, const std::string& usage,
    const std::string& example);

}  // namespace madtun
