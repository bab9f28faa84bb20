#include <csignal>
#include <cstdlib>
#include <filesystem>

#include "control/cdi.hpp"
#include "integrations/kubernetes/claim_vfs.hpp"
#include "integrations/kubernetes/kubelet_plugin.hpp"
#include "integrations/kubernetes/log.hpp"
#include "integrations/kubernetes/slices.hpp"
#include "os/program.hpp"

namespace madtun {
namespace {

namespace po = boost::program_options;

struct DriverOptions {
  ClaimVfSettings vfs;
  std::string api_server, credentials, registry_dir, copy_library_to;
  size_t shared_per_port = 0;
};

std::string get_in_cluster_api_server() {
  const char* const host = std::getenv("KUBERNETES_SERVICE_HOST");
  const char* const port = std::getenv("KUBERNETES_SERVICE_PORT");
  if (host == nullptr || port == nullptr)
    throw UsageError("--api-server is required outside a pod");
  const std::string address = host;
  const bool is_ipv6 = address.find(':') != address.npos;
  return "https://" + (is_ipv6 ? "[" + address + "]" : address) + ":" + port;
}

int64_t get_number_option(const po::variables_map& parsed, const std::string& name, int64_t lowest,
                          int64_t highest) {
  const auto number = parsed[name].as<int64_t>();
  if (number >= lowest && number <= highest) return number;
  throw UsageError("--" + name + " must be from " + std::to_string(lowest) + " to " +
                   std::to_string(highest));
}

// Returns nullopt after printing --help or --version.
std::optional<DriverOptions> read_options(int argc, char** argv) {
  DriverOptions result;
  const auto directory = [](std::string& destination, const char* fallback) {
    return po::value(&destination)->default_value(fallback, "")->value_name("DIR");
  };
  po::options_description options("Options", 100);
  auto add = options.add_options();
  add("node", po::value(&result.vfs.node)->value_name("NAME"), "this node's name in the cluster");
  add("namespace",
      po::value(&result.vfs.driver_namespace)->default_value("madtun")->value_name("NAME"),
      "the driver's namespace, which has its ConfigMaps and Leases");
  add("shared", po::value<int64_t>()->default_value(32)->value_name("N"),
      "how many VFs that share the port's GUID each port offers");
  add("group", po::value<int64_t>()->default_value(65400)->value_name("GID"),
      "the group through which a pod that is not root opens its VF; nobody on the node may have "
      "it");
  add("api-server", po::value(&result.api_server)->value_name("URL"),
      "the API server; in a pod, it is known");
  add("credentials", directory(result.credentials, "/var/run/secrets/kubernetes.io/serviceaccount"),
      "has ca.crt and token; by default, the pod's own");
  add("runtime-dir", directory(result.vfs.runtime_dir, kDefaultRuntimeDir),
      "madtund's runtime_dir (/run/madtun)");
  add("state-dir", directory(result.vfs.state_dir, "/var/lib/madtun-dra/claims"),
      "locked against a second driver (/var/lib/madtun-dra/claims)");
  add("cdi-dir", directory(result.vfs.cdi_dir, "/run/cdi"),
      "where the container runtime reads CDI specs (/run/cdi)");
  add("registry-dir", directory(result.registry_dir, "/var/lib/kubelet/plugins_registry"),
      "where the kubelet looks for plugins (/var/lib/kubelet/plugins_registry)");
  add("copy-library-to", directory(result.copy_library_to, ""),
      "in a pod: where the node's directory for the guest library is mounted");
  const auto parsed = parse_options(
      "madtun-dra", argc, argv, options,
      "madtun-dra --node NAME [OPTIONS]\n\n"
      "Creates a VF for each device of a Kubernetes ResourceClaim, with the keys that its\n"
      "DeviceClass has for its namespace. It runs in the foreground on each node, beside madtund.",
      "madtun-dra --node node1 --shared 64");
  if (!parsed) return std::nullopt;
  if (result.vfs.node.empty()) throw UsageError("--node is required");
  result.shared_per_port = static_cast<size_t>(get_number_option(*parsed, "shared", 0, 1024));
  result.vfs.group = static_cast<gid_t>(get_number_option(*parsed, "group", 1, INT32_MAX));
  if (result.api_server.empty()) result.api_server = get_in_cluster_api_server();
  return result;
}

// Each file is replaced atomically, since a pod may start meanwhile. Running pods keep the old
// inode.
void copy_guest_library(const std::filesystem::path& library_dir, const std::string& destination) {
  constexpr size_t kMaxSize = size_t{64} << 20;
  const std::filesystem::path copy = destination / library_dir.filename();
  make_directories(copy);
  for (const auto& file : std::filesystem::directory_iterator(library_dir)) {
    replace_file(copy / file.path().filename(), read_file(file.path(), kMaxSize).value(), 0755);
  }
}

void run_driver(const DriverOptions& options) {
  constexpr timespec kStatusInterval{.tv_sec = 2};
  constexpr Duration kSweepInterval = 10min;
  // Errors that would fail every claim are reported at start-up.
  const std::filesystem::path library = find_guest_library(kUmadLibrary);
  find_guest_library(kIdmapHook);
  if (!options.copy_library_to.empty()) {
    copy_guest_library(library.parent_path(), options.copy_library_to);
  }
  if (!std::filesystem::is_directory(options.registry_dir)) {
    throw std::runtime_error("directory not found: " + options.registry_dir +
                             "; specify the kubelet's plugins_registry with --registry-dir");
  }
  // Every thread inherits the mask, so only sigtimedwait() receives these signals.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGTERM);
  sigaddset(&stop_signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);

  const ApiServer api(options.api_server, options.credentials);
  ClaimVfs vfs(api, options.vfs);
  Slices slices(api, options.vfs.node);
  const KubeletPlugin plugin(options.registry_dir + "/madtun.sock", vfs);
  FailureLog sweep_log("removing the VFs of claims that are gone");
  FailureLog status_log("asking madtund for its ports");
  FailureLog publish_log("publishing the devices");
  FailureLog suspension_log("publishing the suspensions");
  Time next_sweep = Clock::now();
  do {
    if (Clock::now() >= next_sweep && sweep_log.attempt([&] { vfs.sync_claims(); })) {
      next_sweep = Clock::now() + kSweepInterval;
    }
    Json devices = Json::array();  // Without the service, the node offers none.
    status_log.attempt([&] {
      const ServiceStatus status = vfs.get_service_status();
      devices =
          list_offered_devices(status, get_allocated_devices(status), options.shared_per_port);
    });
    suspension_log.attempt([&] { vfs.sync_suspensions(); });
    publish_log.attempt([&] { slices.publish(devices); });
  } while (sigtimedwait(&stop_signals, nullptr, &kStatusInterval) < 0);
}

}  // namespace
}  // namespace madtun

int main(int argc, char** argv) {
  return madtun::run_main("madtun-dra", [&](std::string&) {
    if (const auto options = madtun::read_options(argc, argv)) madtun::run_driver(*options);
    return 0;
  });
}
