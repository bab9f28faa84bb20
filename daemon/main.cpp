#include <systemd/sd-daemon.h>

#include <csignal>
#include <iostream>

#include "config/keys.hpp"
#include "daemon/api/control_server.hpp"
#include "daemon/runtime/log.hpp"
#include "os/printable.hpp"
#include "os/program.hpp"

namespace madtun {
namespace {

namespace po = boost::program_options;

void check_config(const std::string& path) {
  const Config config = read_config(path);
  for (const std::string& warning : config.warnings)
    std::cerr << "madtund: warning: " << escape_control_characters(warning) << '\n';
  std::cout << escape_control_characters(path) << ": valid, with " << config.vfs.size()
            << (config.vfs.size() == 1 ? " VF\n" : " VFs\n");
}

void run_service(const std::string& path) {
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  raise_descriptor_limit();  // Each attached process uses one descriptor.
  const Logging logging;
  EventLoop loop;
  std::optional<Daemon> daemon;
  const auto reload_config = [&] {
    try {
      daemon->get_change_queue().reload(nullptr);
    } catch (const std::runtime_error& error) {
      log_warning(std::string("not reloaded: ") + error.what());
    }
  };
  // The signals are blocked first, so that one sent during a slow startup stays pending until the
  // loop runs.
  const std::array signals{loop.add_signal_source(SIGTERM, [&] { loop.stop(); }),
                           loop.add_signal_source(SIGINT, [&] { loop.stop(); }),
                           loop.add_signal_source(SIGHUP, reload_config)};
  daemon.emplace(loop, path, PortBackend());
  const ControlServer server(loop, *daemon);
  daemon->start();
  sd_notify(0, "READY=1");
  log_info("ready in " + daemon->get_config().runtime_dir);
  loop.run();
  sd_notify(0, "STOPPING=1");
  daemon->get_change_queue().stop();
}

int run_program(int argc, char** argv) {
  std::string path;
  po::options_description options("Options");
  auto add_option = options.add_options();
  add_option("config,c",
             po::value(&path)->default_value("/etc/madtun/madtun.toml")->value_name("FILE"),
             "the configuration");
  add_option("check", "report every error in the configuration and exit; needs no device");
  add_option("help-keys", "describe every key of the configuration");
  const auto parsed = parse_options(
      "madtund", argc, argv, options,
      "madtund [--config FILE] [--check]\n\n"
      "Gives each guest a virtual port for InfiniBand and RoCE management datagrams.\n"
      "It runs in the foreground; SIGHUP reloads the configuration.",
      "madtund --check --config madtun.toml");
  if (!parsed) return 0;
  if (parsed->count("help-keys") != 0) {
    std::cout << describe_keys();
  } else if (parsed->count("check") != 0) {
    check_config(path);
  } else {
    run_service(path);
  }
  return 0;
}

}  // namespace
}  // namespace madtun

int main(int argc, char** argv) {
  return madtun::run_main("madtund", [&](std::string&) { return madtun::run_program(argc, argv); });
}
