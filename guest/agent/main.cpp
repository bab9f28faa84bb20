// madtun-agent: a virtual machine's end of its VFs.
//
// A virtual machine has one virtio-serial port for each VF, and any number of processes. For each
// (VfChannel), the agent owns the single stream tunnel on that port (TunnelLink), and listens on a
// socket that behaves like a VF's socket on the host (TunnelMux), so the guest library works
// unchanged.
//
// For programs that run without the guest library, it also imitates the kernel: a character device
// (UmadNode), and the sysfs files by which libibumad finds it (Sysfs). The character device is
// implemented with the guest library's code, as another client of the agent's socket:
//
//   program -> /dev/infiniband/umadN -> UmadNode -> socket -> TunnelMux -> TunnelLink -> host
//   program with the guest library ---------------> socket
#include <poll.h>
#include <sys/stat.h>
#include <systemd/sd-daemon.h>

#include <csignal>
#include <fstream>
#include <map>

#include "guest/agent/vf_channel.hpp"
#include "mad/text.hpp"
#include "os/files.hpp"
#include "os/program.hpp"

namespace madtun {
namespace {

namespace po = boost::program_options;
namespace fs = std::filesystem;

constexpr const char* kProgram = "madtun-agent";
constexpr Duration kDeviceCheckInterval = 1s;

using ChannelPaths = std::map<size_t, std::string>;  // By index.

// A port has a name under /dev only where udev runs, but always has one in sysfs.
ChannelPaths find_virtio_channels() {
  ChannelPaths paths;
  std::error_code error_code;
  for (const auto& port : fs::directory_iterator("/sys/class/virtio-ports", error_code)) {
    std::string name;
    std::ifstream(port.path() / "name") >> name;
    if (!name.starts_with(kVirtioPortPrefix)) continue;
    const auto index = parse_number(name.substr(kVirtioPortPrefix.size()));
    if (index && *index < kMaxVmChannels) paths[*index] = "/dev" / port.path().filename();
  }
  return paths;
}

ChannelPaths list_channels(const std::vector<std::string>& configured_paths) {
  if (configured_paths.empty()) return find_virtio_channels();
  ChannelPaths paths;
  for (const std::string& path : configured_paths) paths.emplace(paths.size(), path);
  return paths;
}

// For "madtun.sock", channel 1 has "madtun.1.sock".
std::string get_channel_socket(fs::path first_socket, size_t index) {
  if (index == 0) return first_socket;
  return first_socket.replace_extension(std::to_string(index) + first_socket.extension().string());
}

// The list of ports is read repeatedly, because the kernel adds and names them one at a time.
void run_agent(const std::vector<std::string>& configured_paths, const std::string& socket,
               bool should_create_devices) {
  if (list_channels(configured_paths).empty()) {
    throw std::runtime_error(
        "this machine has no virtio-serial port named " + make_virtio_port_name(0) +
        "; on the host, madtun vf show NAME --qemu prints the options that add one");
  }
  umask(022);
  const Fd stop_signals = catch_signals({SIGTERM, SIGINT, SIGHUP});
  const EventFd stop_event;
  const EpollSet stop_fds;
  stop_fds.add(stop_signals.get());
  stop_fds.add(stop_event.get_fd());
  const DirectoryLock lock(fs::absolute(socket).parent_path(), 0755, kProgram);
  const auto sysfs = should_create_devices ? std::make_unique<Sysfs>() : nullptr;
  std::map<size_t, VfChannel> channels;
  do {
    const bool is_starting = channels.empty();
    for (const auto& [index, path] : list_channels(configured_paths)) {
      channels.try_emplace(index, index, path, get_channel_socket(socket, index), sysfs.get(),
                           stop_event);
    }
    if (is_starting) sd_notify(0, "READY=1");
    if (sysfs) sysfs->sync_physical_devices();
  } while (!wait_for_events(stop_fds.get_fd(), POLLIN, Clock::now() + kDeviceCheckInterval));
  stop_event.raise();
  for (auto& [index, channel] : channels) channel.join();
}

int run(int argc, char** argv) {
  std::vector<std::string> channels;
  std::string socket;
  po::options_description options("Options", 100);
  auto add = options.add_options();
  add("channel", po::value(&channels)->value_name("PATH"),
      "a stream to the host, once for each VF (default: the virtio-serial ports)");
  add("socket",
      po::value(&socket)->default_value("/run/madtun-agent/madtun.sock")->value_name("PATH"),
      "where the guest library attaches; channel N has N before the suffix");
  add("no-device", "offer only the sockets, and no /dev/infiniband/umadN");
  const auto parsed = parse_options(kProgram, argc, argv, options,
                                    "madtun-agent [OPTION...]\n\nRuns in a virtual machine, and "
                                    "gives its programs the VFs that the host has joined to it.",
                                    "madtun-agent --no-device");
  if (parsed) run_agent(channels, socket, parsed->count("no-device") == 0);
  return 0;
}

}  // namespace

// Each UmadNode selects its device by address.
std::vector<std::string> list_link_addresses() { return {}; }

std::unique_ptr<Link> open_link(const std::string& address) {
  return std::make_unique<TunnelLink>(address, TransportKind::shared_memory);
}

}  // namespace madtun

int main(int argc, char** argv) {
  return madtun::run_main(madtun::kProgram, [&](std::string&) { return madtun::run(argc, argv); });
}
