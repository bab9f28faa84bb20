// query_sa MAD [--until-moved]
//
// A program for the guest of lab/libvirt, on plain libibumad. It sends a request, given in hex, to
// the SA, and prints the response in hex. With --until-moved it repeats the request until that
// succeeds under another LID, and prints the longest time between two successes, in milliseconds.
#include <infiniband/umad.h>

#include <algorithm>
#include <cstdio>
#include <string>
#include <thread>

#include "mad/packet.hpp"

namespace madtun {
namespace {

struct Lids {
  unsigned local = 0;
  unsigned sm = 0;
};

Lids read_lids() {
  umad_port_t port;
  if (umad_get_port(nullptr, 0, &port) < 0) return {};
  const Lids lids{port.base_lid, port.sm_lid};
  umad_release_port(&port);
  return lids;
}

class SaAgent {
 public:
  std::optional<Mad> send_request(Mad request, Milliseconds timeout) {
    request.header().tid = Tid(++last_tid_);
    std::vector<uint8_t> buffer(umad_size() + kMadSize);
    auto* const mad = static_cast<uint8_t*>(umad_get_mad(buffer.data()));
    std::ranges::copy(request.bytes(), mad);
    umad_set_addr(buffer.data(), static_cast<int>(sm_lid_), kGsiQp, 0, static_cast<int>(UMAD_QKEY));
    int length = kMadSize;
    if (umad_send(port_, agent_, buffer.data(), length, static_cast<int>(timeout.count()), 0) < 0 ||
        umad_recv(port_, buffer.data(), &length, -1) < 0 || umad_status(buffer.data()) != 0) {
      return std::nullopt;
    }
    return Mad(Bytes(mad, kMadSize));
  }

 private:
  unsigned sm_lid_ = read_lids().sm;
  int port_ = umad_open_port(nullptr, 0);
  int agent_ = umad_register(port_, UMAD_CLASS_SUBN_ADM, UMAD_SA_CLASS_VERSION, 0, nullptr);
  uint32_t last_tid_ = 0;
};

Duration measure_longest_gap(SaAgent& sa, const Mad& request) {
  const unsigned first_lid = read_lids().local;
  Duration longest{};
  for (Time last_success = Clock::now();; std::this_thread::sleep_for(20ms)) {
    const std::optional<Mad> response = sa.send_request(request, 100ms);
    if (!response || response->header().get_status_code() != Status::ok) continue;
    const Time now = Clock::now();
    longest = std::max(longest, now - std::exchange(last_success, now));
    if (read_lids().local != first_lid) return longest;
  }
}

int run(const std::string& hex, bool until_moved) {
  Mad request;
  for (size_t index = 0; index < std::min(hex.size() / 2, kMadSize); ++index)
    request.writable_bytes()[index] =
        static_cast<uint8_t>(std::stoi(hex.substr(2 * index, 2), {}, 16));
  SaAgent sa;
  if (until_moved) {
    std::printf("%s\n", std::to_string(measure_longest_gap(sa, request) / 1ms).c_str());
    return 0;
  }
  const std::optional<Mad> response = sa.send_request(request, 10s);
  if (!response) return 1;
  for (const uint8_t byte : response->bytes()) std::printf("%02x", byte);
  std::printf("\n");
  return 0;
}

}  // namespace
}  // namespace madtun

int main(int argc, char** argv) { return argc < 2 ? 2 : madtun::run(argv[1], argc > 2); }
