// echo_daemon --config FILE: madtund with an EchoFabric as its wire. On SIGUSR1 it logs the number
// of heap bytes in use.
#include <malloc.h>

#include <csignal>
#include <iostream>

#include "daemon/api/control_server.hpp"
#include "daemon/runtime/log.hpp"
#include "tests/bench/echo_fabric.hpp"

// A sanitizer replaces the allocator. In a build without one, this symbol is null.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" [[gnu::weak, gnu::visibility("default")]] size_t
__sanitizer_get_current_allocated_bytes();

namespace madtun {
namespace {

size_t get_live_heap_bytes() {
  if (__sanitizer_get_current_allocated_bytes != nullptr) {
    return __sanitizer_get_current_allocated_bytes();
  }
  const struct mallinfo2 heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

class EchoWire : public Wire {
 public:
  int get_fd() const override { return wire_event_.get_fd(); }
  int get_event_fd() const override { return port_event_.get_fd(); }
  std::optional<PortEvent> pop_event() override { return PortEvent{fabric_.get_port()}; }
  bool claim(const Registration& /*registration*/) override { return true; }
  bool arm() override { return read_index_ == write_index_; }

  bool post(const WireAddress& address, const Mad& mad, Milliseconds /*timeout*/,
            uint32_t /*sender*/) override {
    if (!EchoFabric::has_response(mad.header())) return true;
    if (write_index_ - read_index_ == kRingSize) return false;
    WirePacket& response = responses_[write_index_++ % kRingSize];
    response.address = address;
    response.mad = mad;
    fabric_.respond(address, response.mad);
    return true;
  }

  size_t poll(std::span<WirePacket> packets) override {
    const size_t count = std::min(packets.size(), write_index_ - read_index_);
    for (WirePacket& packet : packets.first(count)) packet = responses_[read_index_++ % kRingSize];
    if (read_index_ == write_index_) read_index_ = write_index_ = 0;
    return count;
  }

 private:
  // The ring has a fixed size, because the soak test would report a growing buffer as a leak.
  static constexpr size_t kRingSize = 4096;

  EchoFabric fabric_;
  EventFd wire_event_, port_event_;
  std::vector<WirePacket> responses_{kRingSize};
  size_t write_index_ = 0;
  size_t read_index_ = 0;
};

// "echo0" is for a configuration with no device. The others are for tests with two ports.
std::vector<HostPort> list_echo_ports() {
  std::vector<HostPort> ports;
  for (const char* device : {"echo0", "a", "b", "left", "right"}) ports.push_back({{{device}}});
  return ports;
}

void run_service(const std::string& config_path) {
  raise_descriptor_limit();
  const Logging logging;
  EventLoop loop;
  std::optional<Daemon> daemon;
  const std::array signals{
      loop.add_signal_source(SIGTERM, [&] { loop.stop(); }),
      loop.add_signal_source(SIGHUP, [&] { daemon->get_change_queue().reload(nullptr); }),
      loop.add_signal_source(
          SIGUSR1, [] { log_info("live heap: " + std::to_string(get_live_heap_bytes())); })};
  daemon.emplace(loop, config_path, PortBackend{list_echo_ports, [](const HostPort&) {
                                                  return std::make_unique<EchoWire>();
                                                }});
  const ControlServer server(loop, *daemon);
  daemon->start();
  log_info("ready in " + daemon->get_config().runtime_dir);
  loop.run();
}

}  // namespace
}  // namespace madtun

int main(int argc, char** argv) {
  try {
    madtun::run_service(argv[argc - 1]);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
