// The command channel, and ServiceEnd with a guest that the test simulates.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tunnel/service_end.hpp"
#include "tunnel/shm/shared_memory.hpp"

namespace madtun {
namespace {

using Buffer = std::vector<uint8_t>;
using Commands = std::vector<TunnelCommand>;

Buffer to_buffer(Bytes bytes) { return {bytes.begin(), bytes.end()}; }

Buffer make_pattern(size_t size, size_t seed = 0) {
  Buffer bytes(size);
  for (size_t offset = 0; offset < size; ++offset)
    bytes[offset] = static_cast<uint8_t>((offset + seed) % 251);
  return bytes;
}

struct SocketPair {
  SocketPair() {
    int fds[2] = {-1, -1};
    socketpair(AF_UNIX, SOCK_STREAM, 0, fds);
    first = Fd(fds[0], "socketpair");
    second = Fd(fds[1]);
  }
  Fd first, second;
};

Commands read_commands(Channel& channel) {
  Commands commands;
  channel.read();
  while (const auto frame = channel.parse_next_frame()) commands.push_back(frame->command);
  return commands;
}

class ChannelTest : public testing::Test {
 protected:
  Buffer encode_frame(TunnelCommand command, const Buffer& payload = {}) {
    writer.send(command, payload);
    Buffer bytes(Channel::kMaxPayload);
    bytes.resize(recv(reader.get_fd(), bytes.data(), bytes.size(), 0));
    return bytes;
  }
  Commands feed_bytes(const Buffer& bytes) {
    EXPECT_EQ(write(writer.get_fd(), bytes.data(), bytes.size()), std::ssize(bytes));
    return read_commands(reader);
  }

  SocketPair pair;
  Channel writer{std::move(pair.first), Channel::DescriptorPolicy::refused};
  Channel reader{std::move(pair.second), Channel::DescriptorPolicy::refused};
};

TEST_F(ChannelTest, FrameEncodesMagicCommandSizeChecksumAndPayload) {
  // 0xbf9cf968 is the published FNV-1a of "foobar".
  EXPECT_EQ(encode_frame(TunnelCommand{'f'}, {'o', 'o', 'b', 'a', 'r'}),
            (Buffer{'M', 'T', 'U', 'N', 'f', 0, 0, 5, 0xbf, 0x9c, 0xf9, 0x68,  //
                    'o', 'o', 'b', 'a', 'r'}));
}

TEST_F(ChannelTest, FrameReceivedBytewiseIsParsed) {
  const Buffer bytes = encode_frame(TunnelCommand::port, make_pattern(9));
  for (size_t offset = 0; offset + 1 < bytes.size(); ++offset)
    EXPECT_EQ(feed_bytes({bytes[offset]}), Commands{});
  EXPECT_EQ(feed_bytes({bytes.back()}), Commands{TunnelCommand::port});
}

TEST_F(ChannelTest, GarbageAndCorruptFramesAreSkipped) {
  Buffer damaged = encode_frame(TunnelCommand::port, make_pattern(20));
  damaged.back() ^= 1;
  const Buffer oversized{'M', 'T', 'U', 'N', 4, 0, 0xff, 0xff, 0, 0, 0, 0};
  for (const Buffer& garbage : {make_pattern(1000), Buffer{'M', 'T', 'U'}, damaged, oversized}) {
    EXPECT_EQ(feed_bytes(garbage), Commands{});
    EXPECT_EQ(feed_bytes(encode_frame(TunnelCommand::wake)), Commands{TunnelCommand::wake});
  }
}

TEST_F(ChannelTest, TruncatedFrameConsumesOnlyItsDeclaredSize) {
  Buffer truncated = encode_frame(TunnelCommand::port, make_pattern(20));
  truncated.resize(truncated.size() - 5);
  EXPECT_EQ(feed_bytes(truncated), Commands{});
  EXPECT_EQ(feed_bytes(encode_frame(TunnelCommand::listen)), Commands{});
  EXPECT_EQ(feed_bytes(encode_frame(TunnelCommand::wake)), Commands{TunnelCommand::wake});
}

TEST_F(ChannelTest, FramesBufferedOnFullSocketAreSentByFlush) {
  size_t sent_count = 0, received_count = 0;
  for (; writer.get_unsent_size() < 3 * Channel::kMaxPayload; ++sent_count) {
    writer.send(TunnelCommand::port, make_pattern(Channel::kMaxPayload));
  }
  for (size_t iteration = 0; iteration < 8 * sent_count; ++iteration) {
    writer.flush();
    received_count += read_commands(reader).size();
  }
  EXPECT_EQ(received_count, sent_count);
}

TEST_F(ChannelTest, ReadThrowsOnDescriptorWhenDescriptorsAreRefused) {
  writer.send(TunnelCommand::wake, {}, EventFd().get_fd());
  EXPECT_THROW(reader.read(), TunnelError);
  EXPECT_FALSE(reader.release_descriptor());
}

TEST(PortEncodingTest, PortRoundTripsAndTruncatedPayloadThrows) {
  Port port{{.state = LinkState::active, .lid = Lid(7)}, {Pkey(0x8010), Pkey(0x7fff)}, {{}}};
  const Buffer bytes = encode_port(port);
  EXPECT_TRUE(decode_port(bytes) == port);
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_THROW(decode_port(Bytes(bytes).first(size)), TunnelError);
  }
}

TEST(PortEncodingTest, PhysicalPortIsAppendedWhenPresent) {
  Port port{{}, {Pkey(0xffff)}, {{}, {}}};
  const Buffer prefix = encode_port(port);
  port.physical = {Guid(5), 2, {PhysicalGidIndex(3), PhysicalGidIndex(9)}};
  const Buffer bytes = encode_port(port);
  EXPECT_TRUE(decode_port(bytes) == port);
  EXPECT_EQ(to_buffer(Bytes(bytes).first(prefix.size())), prefix);
}

TEST(PortEncodingTest, DeviceNameIsAppendedAndValidated) {
  for (const bool has_physical : {false, true}) {
    Port port{{}, {Pkey(0xffff)}, {{}}};
    if (has_physical) port.physical = {Guid(5), 2, {PhysicalGidIndex(3)}};
    const Buffer prefix = encode_port(port);
    port.device_name = "mlx5_0";
    port.sma.node_description = {'h', 'y', 'p'};
    const Buffer bytes = encode_port(port);
    EXPECT_TRUE(decode_port(bytes) == port);
    EXPECT_EQ(to_buffer(Bytes(bytes).first(prefix.size())), prefix);
    port.device_name = "../x";
    EXPECT_THROW(decode_port(encode_port(port)), TunnelError);
  }
}

TEST(PortEncodingTest, AdapterSectionIsAppendedToEveryEarlierForm) {
  for (const char* const device_name : {"", "mlx5_0"}) {
    Port port{{}, {Pkey(0xffff)}, {{}}};
    port.physical = {Guid(5), 2, {PhysicalGidIndex(3)}};
    port.device_name = device_name;
    const Buffer prefix = encode_port(port);
    port.device_index = 0;
    port.address_attributes = {{1500, 120, 64, 106, {0, 3, 0, 5}}};
    const Buffer bytes = encode_port(port);
    EXPECT_TRUE(decode_port(bytes) == port);
    EXPECT_EQ(to_buffer(Bytes(bytes).first(prefix.size())), prefix);
  }
}

TEST(PortEncodingTest, AdapterNameAndRateAreAppended) {
  for (const bool has_physical : {false, true}) {
    Port port{{}, {Pkey(0xffff)}, {{}}};
    if (has_physical) port.physical = {Guid(5), 2, {PhysicalGidIndex(3)}, {PhysicalPkeyIndex(7)}};
    const Buffer prefix = encode_port(port);
    port.adapter_name = "mlx5_3";
    port.rate_text = "100 Gb/sec (2X HDR)";
    const Buffer bytes = encode_port(port);
    EXPECT_TRUE(decode_port(bytes) == port);
    EXPECT_EQ(to_buffer(Bytes(bytes).first(prefix.size())), prefix);
  }
}

TEST(PortEncodingTest, RemovedAdapterHasNoPhysicalPort) {
  Port port{{}, {Pkey(0xffff)}, {{}}};
  port.physical = {Guid(), 2, {PhysicalGidIndex(3)}};
  port.device_name = "mlx5_0";
  port.is_removed = true;
  const Port decoded = decode_port(encode_port(port));
  port.physical.reset();
  EXPECT_TRUE(decoded == port);
}

TEST(HelloDecodingTest, OmittedTrailingFieldsAreZero) {
  const Hello hello{1, 2, TransportKind::stream, 7, CmProcessId(0x0102'0304'0506'0708), true};
  for (size_t size = 0; size <= sizeof hello; ++size) {
    SCOPED_TRACE(size);
    const Bytes payload = to_bytes(hello).first(size);
    if (size < 13) {
      EXPECT_THROW(decode_hello(payload), TunnelError);
      continue;
    }
    Hello expected = hello;
    if (size < 21) expected.cm_process = {};
    if (size < 22) expected.enable_notices = false;
    EXPECT_EQ(to_buffer(to_bytes(decode_hello(payload))), to_buffer(to_bytes(expected)));
  }
}

class HandshakeTest : public testing::Test, public ServiceEnd::Owner {
 protected:
  const Port& get_port() const override { return port_data; }
  void on_mad(GuestPacket& packet) override {
    service_messages.push_back(to_buffer(packet.mad.bytes()));
  }
  bool on_listen(const Registration&) override { return true; }
  void on_stop_listening(const Registration&) override {}

  void send_to_service(TunnelCommand command, Bytes payload) {
    channel.send(command, payload);
    service.on_readable();
  }
  void expect_refusal(TunnelCommand command, const Hello& hello, const std::string& reason) {
    EXPECT_THROW(send_to_service(command, to_bytes(hello)), TunnelError);
    channel.read();
    const Frame frame = channel.parse_next_frame().value_or(Frame{});
    EXPECT_EQ(frame.command, TunnelCommand::refusal);
    EXPECT_NE(std::string(frame.payload.begin(), frame.payload.end()).find(reason),
              std::string::npos);
    EXPECT_FALSE(channel.release_descriptor());
  }

  static constexpr TransportKind kSharedMemory = TransportKind::shared_memory;
  Port port_data;
  std::vector<Buffer> service_messages;
  SocketPair pair;
  ServiceEnd service{std::move(pair.first), *this};
  Channel channel{std::move(pair.second), Channel::DescriptorPolicy::accepted};
};

TEST_F(HandshakeTest, UnsupportedVersionRangeIsRefused) {
  expect_refusal(TunnelCommand::hello, {kTunnelVersion + 1, kTunnelVersion + 2, kSharedMemory},
                 "version");
  expect_refusal(TunnelCommand::hello, {0, 0, kSharedMemory}, "version");
}

TEST_F(HandshakeTest, UnknownTransportIsRefused) {
  expect_refusal(TunnelCommand::hello, {kTunnelVersion, kTunnelVersion, TransportKind{99}},
                 "transport");
}

TEST_F(HandshakeTest, NoticesAreSentOnlyWhenHelloEnablesThem) {
  Hello hello{kTunnelVersion, kTunnelVersion, TransportKind::stream, 0, {}, true};
  send_to_service(TunnelCommand::hello, to_bytes(hello));
  service.send_notice({.text = "why"});
  EXPECT_EQ(read_commands(channel), (Commands{TunnelCommand::welcome, TunnelCommand::notice}));
  hello.enable_notices = false;
  send_to_service(TunnelCommand::hello, to_bytes(hello));
  service.send_notice({.text = "why"});
  EXPECT_EQ(read_commands(channel), Commands{TunnelCommand::welcome});
}

TEST_F(HandshakeTest, MissingOrTruncatedHelloThrows) {
  expect_refusal(TunnelCommand::listen, {}, "hello");
  EXPECT_THROW(send_to_service(TunnelCommand::hello, make_pattern(2)), TunnelError);
}

TEST_F(HandshakeTest, TrailingBytesAndUnknownCommandsAreIgnored) {
  Buffer hello = to_buffer(to_bytes(Hello{kTunnelVersion, kTunnelVersion + 5, kSharedMemory}));
  hello.resize(40);
  send_to_service(TunnelCommand::hello, hello);
  send_to_service(TunnelCommand{200}, make_pattern(10));
  EXPECT_EQ(read_commands(channel), Commands{TunnelCommand::welcome});
}

class SharedMemoryTunnelTest : public HandshakeTest {
 protected:
  void SetUp() override {
    send_to_service(TunnelCommand::hello,
                    to_bytes(Hello{kTunnelVersion, kTunnelVersion, kSharedMemory}));
    ASSERT_EQ(read_commands(channel), Commands{TunnelCommand::welcome});
    memory = channel.release_descriptor();
    service.flush();
    ASSERT_EQ(read_commands(channel), Commands{TunnelCommand::port});
    guest = std::make_unique<Endpoint>(std::make_unique<SharedMemoryTransport>(
                                           memory, SharedMemoryTransport::Side::guest, channel),
                                       kMaxMessageToGuest);
    rings = static_cast<Rings*>(
        mmap(nullptr, sizeof(Rings), PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0));
  }
  void TearDown() override { munmap(rings, sizeof(Rings)); }

  void send_from_guest(const Buffer& bytes, Fragment::Kind kind = Fragment::Kind::mad) {
    guest->post(kind, {}, 0ms, Mad(bytes));
    guest->flush();
  }
  void send_from_service(const Buffer& bytes) {
    service.post({}, Mad(bytes));
    service.flush();
  }
  size_t poll_guest() {
    return guest->poll([&](Fragment::Kind, GuestPacket& packet) {
      guest_messages.push_back(to_buffer(packet.mad.bytes()));
    });
  }
  void run_until_idle() {
    for (bool is_busy = true; is_busy;) {
      guest->flush();
      is_busy = service.poll();
      service.flush();
      is_busy |= poll_guest() != 0;
    }
  }
  void inject_fragment(uint32_t size, uint32_t offset, Fragment::Kind kind = Fragment::Kind::mad) {
    Ring& ring = rings->to_service;
    ring.slots[ring.write_position++].header = {
        .kind = kind, .message_size = size, .offset = offset};
  }
  bool consume_service_wakeup() {
    Octets<4096> bytes;
    return recv(service.get_fd(), bytes.data(), bytes.size(), MSG_DONTWAIT) > 0;
  }

  Fd memory;
  Rings* rings = nullptr;
  std::unique_ptr<Endpoint> guest;
  std::vector<Buffer> guest_messages;
};

TEST_F(SharedMemoryTunnelTest, GuestCannotResizeOrSealMemfd) {
  EXPECT_EQ(fcntl(memory.get(), F_GET_SEALS), F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL);
  EXPECT_EQ(ftruncate(memory.get(), 0), -1);
  EXPECT_EQ(ftruncate(memory.get(), 2 * sizeof(Rings)), -1);
}

TEST_F(SharedMemoryTunnelTest, MissingOrUndersizedMemfdThrows) {
  const auto side = SharedMemoryTransport::Side::guest;
  EXPECT_THROW(SharedMemoryTransport(Fd(), side, channel), TunnelError);
  EXPECT_THROW(SharedMemoryTransport(Fd(memfd_create("empty", 0)), side, channel), TunnelError);
}

TEST_F(SharedMemoryTunnelTest, MessagesOfEachSizeAreDeliveredIntactAndInOrder) {
  std::vector<Buffer> messages;
  for (const size_t size : {24, 255, 256, 257, 512, 513, 65'536, 56, 256}) {
    send_from_guest(messages.emplace_back(make_pattern(size, size)));
    send_from_service(messages.back());
  }
  run_until_idle();
  EXPECT_EQ(service_messages, messages);
  EXPECT_EQ(guest_messages, messages);
}

TEST_F(SharedMemoryTunnelTest, BacklogOfFullRingIsDeliveredInOrder) {
  std::vector<Buffer> messages;
  while (messages.size() < Ring::kSlotCount)
    send_from_service(messages.emplace_back(make_pattern(256, messages.size())));
  EXPECT_EQ(service.get_backlog_bytes(), 0U);
  send_from_service(messages.emplace_back(make_pattern(300'000)));
  EXPECT_GE(service.get_backlog_bytes(), 300'000U);
  poll_guest();
  send_from_service(messages.emplace_back(make_pattern(256)));
  run_until_idle();
  EXPECT_EQ(guest_messages, messages);
  EXPECT_EQ(service.get_backlog_bytes(), 0U);
}

TEST_F(SharedMemoryTunnelTest, EchoIsReturnedAndUnknownKindIsIgnored) {
  send_from_guest(make_pattern(256), Fragment::Kind{77});
  send_from_guest(make_pattern(700), Fragment::Kind::echo);
  run_until_idle();
  EXPECT_EQ(guest_messages, std::vector<Buffer>{make_pattern(700)});
  EXPECT_TRUE(service_messages.empty());
}

TEST_F(SharedMemoryTunnelTest, BacklogOfUnreadEchoesIsBounded) {
  for (int count = 0; count < 64; ++count) {
    send_from_guest(make_pattern(kMaxMessageFromGuest), Fragment::Kind::echo);
    service.drain();
  }
  EXPECT_GT(service.get_backlog_bytes(), 0U);
  EXPECT_LT(service.get_backlog_bytes(), size_t{2} << 20);
}

TEST_F(SharedMemoryTunnelTest, ReaderIsWokenOnceAndOnlyWhenArmed) {
  send_from_service(make_pattern(256));
  EXPECT_EQ(read_commands(channel), Commands{});
  poll_guest();
  ASSERT_TRUE(guest->arm());
  send_from_service(make_pattern(256));
  send_from_service(make_pattern(256));
  EXPECT_EQ(read_commands(channel), Commands{TunnelCommand::wake});
}

TEST_F(SharedMemoryTunnelTest, ArmDoesNotWakeReaderThatHasReadEverySlot) {
  send_from_service(make_pattern(256));
  poll_guest();
  ASSERT_TRUE(guest->arm());
  ASSERT_TRUE(service.arm());
  EXPECT_EQ(read_commands(channel), Commands{});
}

TEST_F(SharedMemoryTunnelTest, ArmReturnsFalseWhenFragmentIsPending) {
  send_from_guest(make_pattern(256));
  EXPECT_FALSE(consume_service_wakeup());
  EXPECT_FALSE(service.arm());
}

TEST_F(SharedMemoryTunnelTest, WriterIsWokenOnFreeSlotOnlyWithBacklog) {
  send_from_service(make_pattern(256));
  ASSERT_TRUE(service.arm());
  poll_guest();
  EXPECT_FALSE(consume_service_wakeup());
  send_from_service(make_pattern(100'000));
  ASSERT_TRUE(service.arm());
  poll_guest();
  EXPECT_TRUE(consume_service_wakeup());
  EXPECT_FALSE(service.arm());
}

TEST_F(SharedMemoryTunnelTest, WakeupIsDeliveredWhenSendBufferIsNotEmpty) {
  while (channel.get_unsent_size() == 0) channel.send(TunnelCommand::wake);
  while (consume_service_wakeup()) continue;
  ASSERT_TRUE(service.arm());
  send_from_guest(make_pattern(256));
  EXPECT_TRUE(consume_service_wakeup());
}

TEST_F(SharedMemoryTunnelTest, UnreadRepliesBeyondLimitThrow) {
  const Registration registration{{0x32, 1}, Methods::from_method(1)};
  const auto send_many_listens = [&] {
    for (int count = 0; count < 100'000; ++count)
      send_to_service(TunnelCommand::listen, to_bytes(registration));
  };
  EXPECT_THROW(send_many_listens(), TunnelError);
}

TEST_F(SharedMemoryTunnelTest, DrainDeliversFragmentsSentBeforeDisconnect) {
  for (uint32_t count = 0; count < Ring::kSlotCount; ++count) send_from_guest(make_pattern(256));
  shutdown(channel.get_fd(), SHUT_RDWR);
  EXPECT_THROW(service.on_readable(), TunnelClosed);
  service.drain();
  EXPECT_EQ(service_messages.size(), Ring::kSlotCount);
}

TEST_F(SharedMemoryTunnelTest, WritePositionOutOfRangeThrows) {
  for (const uint32_t position : {Ring::kSlotCount + 1, 1U << 31, UINT32_MAX}) {
    rings->to_service.write_position = position;
    EXPECT_THROW(service.poll(), TunnelError);
    EXPECT_THROW(service.arm(), TunnelError);
  }
}

TEST_F(SharedMemoryTunnelTest, ReadPositionOutOfRangeThrows) {
  send_from_service(make_pattern(Ring::kSlotCount * kMadSize + 1));
  for (const uint32_t position : {Ring::kSlotCount + 1, 1U << 31, UINT32_MAX}) {
    rings->to_guest.read_position = position;
    EXPECT_THROW(service.flush(), TunnelError);
    EXPECT_THROW(service.arm(), TunnelError);
  }
}

TEST_F(SharedMemoryTunnelTest, InvalidFirstFragmentThrows) {
  const uint32_t oversized = kMaxMessageFromGuest + 1;
  for (const auto& [size, offset] :
       {std::pair{oversized, 0U}, {UINT32_MAX, 0}, {512, 256}, {256, 1}, {256, UINT32_MAX}}) {
    inject_fragment(size, offset);
    EXPECT_THROW(service.poll(), TunnelError) << size << " " << offset;
  }
  EXPECT_TRUE(service_messages.empty());
}

TEST_F(SharedMemoryTunnelTest, InvalidContinuationFragmentThrows) {
  inject_fragment(1000, 0);
  ASSERT_TRUE(service.poll());
  for (const auto& [size, offset] :
       {std::pair{1000U, 0U}, {1000, 512}, {100, 256}, {256, 256}, {300, 256}, {2000, 256}}) {
    inject_fragment(size, offset);
    EXPECT_THROW(service.poll(), TunnelError) << size << " " << offset;
  }
  inject_fragment(1000, 256, Fragment::Kind::echo);
  EXPECT_THROW(service.poll(), TunnelError);
  EXPECT_TRUE(service_messages.empty());
}

}  // namespace
}  // namespace madtun
