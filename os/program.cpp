#include "os/program.hpp"

#include <cstdio>
#include <iostream>
#include <sstream>

#include "os/printable.hpp"

namespace madtun {

namespace po = boost::program_options;

int run_main(const std::string& program, const std::function<int(std::string& command)>& body) {
  constexpr int kExitFailure = 1, kExitUsage = 2;
  std::string command = program;
  try {
    const int status = body(command);
    if (std::fflush(stdout) != 0) throw std::runtime_error("cannot write to standard output");
    return status;
  } catch (const UsageError& error) {
    std::cerr << program << ": " << escape_control_characters(error.what()) << "; see " << command
              << " --help\n";
    return kExitUsage;
  } catch (const std::exception& error) {
    std::istringstream lines(error.what());
    for (std::string line; std::getline(lines, line);)
      std::cerr << program << ": " << escape_control_characters(line) << '\n';
    return kExitFailure;
  }
}

std::optional<po::variables_map> parse_options(const std::string& program, int argc, char** argv,
                                               po::options_description& options,
                                               const std::string& usage,
                                               const std::string& example) {
  options.add_options()("version", "print the version")("help,h", "print this help");
  po::variables_map parsed_options;
  po::store(po::command_line_parser(argc, argv).options(options).positional({}).run(),
            parsed_options);
  po::notify(parsed_options);
  if (parsed_options.count("help") != 0) {
    std::cout << "Usage: " << usage << "\n\n" << options << "\nExample:\n  " << example << '\n';
  } else if (parsed_options.count("version") != 0) {
    std::cout << program << " " MADTUN_VERSION "\n";
  } else {
    return parsed_options;
  }
  return std::nullopt;
}

}  // namespace madtun
