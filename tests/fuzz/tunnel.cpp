// Fuzz targets that simulate a guest. The only permitted failure is a TunnelError.
#include <sys/mman.h>
#include <sys/socket.h>

#include "tests/fuzz/fuzz.hpp"
#include "tunnel/service_end.hpp"
#include "tunnel/shm/shared_memory.hpp"

namespace madtun::fuzz {
namespace {

std::array<Fd, 2> make_socket_pair() {
  std::array<int, 2> sockets{};
  require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets.data()) == 0,
          "socketpair() succeeds");
  return {Fd(sockets[0]), Fd(sockets[1])};
}

// A guest's channel, and a ServiceEnd that echoes every MAD.
class TunnelHarness : ServiceEnd::Owner {
 public:
  explicit TunnelHarness(std::array<Fd, 2> sockets = make_socket_pair())
      : guest(std::move(sockets[0]), Channel::DescriptorPolicy::accepted),
        service(std::move(sockets[1]), *this) {}

  void run_iteration() {
    service.on_readable();
    service.poll();
    service.flush();
    service.arm();
  }

  Channel guest;
  ServiceEnd service;

 private:
  const Port& get_port() const override { return port_; }
  void on_mad(GuestPacket& packet) override {
    require(packet.mad.size() <= kMaxMessageFromGuest,
            "mad.size() is at most kMaxMessageFromGuest");
    service.post(packet.address, packet.mad);
  }
  bool on_listen(const Registration& registration) override {
    require(static_cast<bool>(registration.methods), "registration.methods is not empty");
    return registration.agent_key.class_version == 1;
  }
  void on_stop_listening(const Registration& /*registration*/) override {}

  Port port_;
};

Hello make_hello(TransportKind transport) { return {kTunnelVersion, kTunnelVersion, transport}; }

template <class T>
std::string encode_command(TunnelCommand command, const T& payload) {
  return static_cast<char>(command) + to_byte_string(to_bytes(Be16(uint16_t{sizeof payload}))) +
         to_byte_string(to_bytes(payload));
}

template <class Visit>
void for_each_command(Bytes bytes, Visit visit) {
  for (Input input(bytes); !input.empty();) {
    const auto command = TunnelCommand(input.read_byte());
    visit(command, input.read_bytes(input.read_struct<Be16>() % (Channel::kMaxPayload + 1)));
  }
}

// Returns the frames that a Channel parses from `bytes`, when it receives `chunk_size` bytes per
// read.
std::string parse_frames(Bytes bytes, size_t chunk_size) {
  auto [writer, reader] = make_socket_pair();
  Channel channel(std::move(reader), Channel::DescriptorPolicy::refused);
  std::string frames;
  for (Input input(bytes); !input.empty();) {
    const Bytes chunk = input.read_bytes(chunk_size);
    require(::send(writer.get(), chunk.data(), chunk.size(), 0) > 0, "send() succeeds");
    channel.read();
    while (const auto frame = channel.parse_next_frame())
      frames += static_cast<char>(frame->command) + to_byte_string(frame->payload);
  }
  return frames;
}

std::string encode_frames(Bytes commands, bool has_padding) {
  auto [writer, reader] = make_socket_pair();
  Channel channel(std::move(writer), Channel::DescriptorPolicy::refused);
  if (has_padding) channel.queue_padding();
  for_each_command(commands, [&](auto command, Bytes payload) { channel.queue(command, payload); });
  std::vector<uint8_t> bytes(channel.get_unsent_size());
  channel.flush();
  require(recv(reader.get(), bytes.data(), bytes.size(), 0) == std::ssize(bytes),
          "flush() sends every queued byte");
  return to_byte_string(bytes);
}

Bytes to_byte_span(const std::string& text) {
  return {reinterpret_cast<const uint8_t*>(text.data()), text.size()};
}

}  // namespace

// The input is a sequence of correctly framed commands with arbitrary payloads.
void fuzz_tunnel(Bytes bytes) {
  TunnelHarness harness;
  try {
    for_each_command(bytes, [&](TunnelCommand command, Bytes payload) {
      if (command == TunnelCommand::port) decode_port(payload);
      harness.guest.send(command, payload);
      harness.run_iteration();
    });
  } catch (const TunnelError&) {
    harness.service.drain();
  }
}

Seeds make_tunnel_seeds() {
  struct SequencedFragment {
    StreamPositions positions;
    Fragment fragment;
  };
  const Registration registration{{UMAD_CLASS_CM, 1}, Methods::from_method(UMAD_METHOD_SEND)};
  std::string commands_after_hello = encode_command(TunnelCommand::listen, registration);
  for (const uint32_t index : {0U, 1U}) {
    commands_after_hello +=
        encode_command(TunnelCommand::fragments,
                       SequencedFragment{{index}, {{Fragment::Kind::mad, 0, 300, index * 256}}});
  }
  commands_after_hello += encode_command(TunnelCommand::stop_listening, registration);
  for (const TunnelCommand command : {TunnelCommand::claim, TunnelCommand::release}) {
    commands_after_hello += encode_command(command, ServiceClaim::for_address(1, kAnyIpv4));
  }
  for (const TunnelCommand command : {TunnelCommand::join_group, TunnelCommand::leave_group})
    commands_after_hello += encode_command(command, kAnyIpv4);
  Seeds seeds;
  for (const auto kind :
       {TransportKind::shared_memory, TransportKind::verbs, TransportKind::stream})
    seeds.push_back(encode_command(TunnelCommand::hello, make_hello(kind)) + commands_after_hello);
  return seeds;
}

// The input is a sequence of arbitrary writes to the shared memory, one before each service
// iteration.
void fuzz_ring(Bytes bytes) {
  TunnelHarness harness;
  harness.guest.send(TunnelCommand::hello, to_bytes(make_hello(TransportKind::shared_memory)));
  harness.run_iteration();
  harness.guest.read();
  const Fd memory = harness.guest.release_descriptor();
  void* const address =
      mmap(nullptr, sizeof(Rings), PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  require(address != MAP_FAILED, "mmap() of the memfd succeeds");
  auto& [to_service, to_guest] = *static_cast<Rings*>(address);
  try {
    for (Input input(bytes); !input.empty(); harness.run_iteration()) {
      const uint8_t operation = input.read_byte() % 8;
      if (operation < 3) {
        const uint32_t size = input.read_struct<Be16>() + input.read_byte();
        for (uint32_t offset = 0;
             offset <= size &&
             to_service.write_position - to_service.read_position < Ring::kSlotCount;
             offset += kMadSize) {
          to_service.slots[to_service.write_position++ % Ring::kSlotCount].header = {
              Fragment::Kind(operation), 0, size, offset};
        }
      } else if (operation == 3) {
        to_service.slots[(to_service.read_position + input.read_byte()) % Ring::kSlotCount].header =
            input.read_struct<Fragment::Header>();
      } else if (operation == 4) {
        to_guest.read_position = to_guest.write_position.load();
      } else if (operation < 7) {
        std::atomic<uint32_t>* const field = input.read_choice(
            {&to_service.write_position, &to_service.read_position, &to_service.writer_asleep,
             &to_guest.write_position, &to_guest.read_position, &to_guest.reader_asleep});
        *field +=
            operation == 5 ? uint32_t{input.read_byte()} : uint32_t{input.read_struct<Be32>()};
      }
    }
  } catch (const TunnelError&) {
    harness.service.drain();
  }
  munmap(address, sizeof(Rings));
}

// The input is arbitrary bytes on the stream.
void fuzz_framing(Bytes bytes) {
  constexpr size_t kReadSize = 4096;
  const std::string frames = parse_frames(bytes, kReadSize);
  require(frames == parse_frames(bytes, 7 + bytes.size() % 64),
          "the parsed frames are independent of chunk_size");
  static const std::string padded_hello = encode_frames(
      to_byte_span(encode_command(TunnelCommand::hello, make_hello(TransportKind::stream))), true);
  require(parse_frames(to_byte_span(to_byte_string(bytes) + padded_hello), kReadSize)
              .ends_with(parse_frames(to_byte_span(padded_hello), kReadSize)),
          "the reader resynchronises after padding");
}

Seeds make_framing_seeds() {
  Seeds seeds = make_tunnel_seeds();
  for (std::string& seed : seeds) seed = encode_frames(to_byte_span(seed), false);
  return seeds;
}

}  // namespace madtun::fuzz
