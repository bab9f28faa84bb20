// The baselines that madtun is compared with:
//   baselines ring IN_FLIGHT COUNT    two processes echo records through shared memory, polling
//   baselines relay IN_FLIGHT COUNT   one poll, read and write per record, on a Unix socket
//   baselines attach SOCKET...        attaches to each VF, uses both rings once through, and idles
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <iostream>
#include <list>

#include "tests/bench/measure.hpp"
#include "tunnel/guest_end.hpp"
#include "tunnel/shm/shared_memory.hpp"

namespace madtun {
namespace {

struct Record {
  uint64_t serial;
  Octets<320> padding;
};

struct BareRing {
  // The records in flight never exceed the capacity, so the writer does not read the other
  // position.
  void push(const Record& record) {
    const uint32_t position = written.load(std::memory_order_relaxed);
    slots[position % slots.size()] = record;
    written.store(position + 1, std::memory_order_release);
  }
  Record pop() {
    while (cached_write_index == read) cached_write_index = written.load(std::memory_order_acquire);
    return slots[read++ % slots.size()];
  }

  alignas(64) std::atomic<uint32_t> written;
  alignas(64) uint32_t read, cached_write_index;
  alignas(64) std::array<Record, 256> slots;
};

template <class Echo>
void start_echo(Echo echo) {
  if (fork() != 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (;;) echo();
}

template <class Send, class Receive>
void measure_echo(size_t in_flight, uint64_t count, Send send, Receive receive) {
  uint64_t expected = 0;
  measure_round_trips(
      in_flight, count, [&](uint64_t serial) { send(Record{serial}); },
      [&] { return receive().serial == expected++ ? Outcome::verified : Outcome::wrong; });
}

void measure_ring(size_t in_flight, uint64_t count) {
  auto* const rings = static_cast<BareRing*>(mmap(
      nullptr, 2 * sizeof(BareRing), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  start_echo([&] { rings[1].push(rings[0].pop()); });
  measure_echo(
      in_flight, count, [&](const Record& record) { rings[0].push(record); },
      [&] { return rings[1].pop(); });
}

void measure_relay(size_t in_flight, uint64_t count) {
  std::array<int, 2> fds{};
  socketpair(AF_UNIX, SOCK_SEQPACKET, 0, fds.data());
  const auto write_record = [](int fd, const Record& record) {
    if (write(fd, &record, sizeof record) < 0) throw_errno("write");
  };
  const auto read_record = [](int fd) {
    Record record{};
    if (!wait_for_events(fd, POLLIN, kNever) || read(fd, &record, sizeof record) < 0)
      throw_errno("read");
    return record;
  };
  start_echo([&] { write_record(fds[1], read_record(fds[1])); });
  measure_echo(
      in_flight, count, [&](const Record& record) { write_record(fds[0], record); },
      [&] { return read_record(fds[0]); });
}

void attach_guests(std::span<const std::string> sockets) {
  raise_descriptor_limit();
  std::list<GuestEnd> guests;
  for (const std::string& socket : sockets) {
    GuestEnd& guest = guests.emplace_back(socket, TransportKind::shared_memory);
    guest.wait_until_ready(Clock::now() + 30s);
    for (uint32_t sent = 0; sent < Ring::kSlotCount; ++sent)
      guest.get_endpoint().post(Fragment::Kind::echo, {}, 0ms, Mad());
    guest.get_endpoint().flush();
    for (size_t echoed = 0; echoed < Ring::kSlotCount;)
      echoed += guest.get_endpoint().poll([](Fragment::Kind, GuestPacket&) {});
  }
  std::cout << "attached" << std::endl;
  pause();
}

}  // namespace
}  // namespace madtun

int main(int argc, char** argv) {
  try {
    const std::vector<std::string> args(argv, argv + argc);
    if (args.at(1) == "attach") {
      madtun::attach_guests(std::span(args).subspan(2));
    } else {
      (args[1] == "ring" ? madtun::measure_ring : madtun::measure_relay)(std::stoul(args.at(2)),
                                                                         std::stoul(args.at(3)));
    }
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "baselines: " << error.what() << '\n';
    return 1;
  }
}
