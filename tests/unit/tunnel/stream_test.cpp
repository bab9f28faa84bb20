// The stream transport when QEMU replaces either end in the middle of a frame.
#include "tunnel/stream/stream.hpp"

#include <gtest/gtest.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

#include "os/unix_socket.hpp"
#include "tunnel/guest_end.hpp"
#include "tunnel/service_end.hpp"

namespace madtun {
namespace {

std::pair<Fd, Fd> make_socket_pair() {
  std::array<int, 2> fds{};
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds.data());
  return {Fd(fds[0]), Fd(fds[1])};
}

struct StreamTransportTest : testing::Test, ServiceEnd::Owner {
  const Port& get_port() const override { return port_data; }
  void on_mad(GuestPacket& packet) override {
    received_tids.push_back(packet.mad.header().tid.value());
  }
  bool on_listen(const Registration& /*registration*/) override { return true; }
  void on_stop_listening(const Registration& /*registration*/) override {}
  void on_new_session() override { ++new_session_count; }

  void run_service() {
    for (int iteration = 0; iteration < 32; ++iteration) {
      service.on_readable();
      service.poll();
      service.flush();
    }
  }
  std::vector<TunnelCommand> read_replies() {
    std::vector<TunnelCommand> commands;
    for (int iteration = 0; iteration < 32; ++iteration) {
      guest.read();
      while (const auto frame = guest.parse_next_frame()) commands.push_back(frame->command);
    }
    return commands;
  }
  void send_hello() {
    guest.queue_padding();
    guest.send(TunnelCommand::hello,
               to_bytes(Hello{kTunnelVersion, kTunnelVersion, TransportKind::stream}));
    stream.emplace(guest);
  }
  void send_mad(uint64_t tid) {
    Mad mad;
    mad.header().tid = Tid(tid);
    *stream->post() = {{.kind = Fragment::Kind::mad, .message_size = kMadSize},
                       mad.view<Octets<kMadSize>>()};
    stream->flush();
  }

  Port port_data;
  std::vector<uint64_t> received_tids;
  int new_session_count = 0;
  std::pair<Fd, Fd> sockets = make_socket_pair();
  ServiceEnd service{std::move(sockets.first), *this};
  Channel guest{std::move(sockets.second), Channel::DescriptorPolicy::refused};
  std::optional<StreamTransport> stream;
};

TEST_F(StreamTransportTest, NewSessionStartsAfterPartialFrameOfAnyLength) {
  auto [writer, reader] = make_socket_pair();
  Channel(std::move(writer), Channel::DescriptorPolicy::refused)
      .send(TunnelCommand::fragments, Octets<328>());
  Octets<512> frame{};
  const ssize_t size = read(reader.get(), frame.data(), frame.size());
  ASSERT_GT(size, 328);

  send_hello();
  for (ssize_t prefix_size = 1; prefix_size < size; ++prefix_size) {
    ASSERT_EQ(write(guest.get_fd(), frame.data(), prefix_size), prefix_size);
    ASSERT_EQ(write(guest.get_fd(), "junk", 4), 4);
    send_hello();
    send_mad(prefix_size);
    run_service();
    read_replies();
    EXPECT_EQ(new_session_count, prefix_size);
    EXPECT_EQ(received_tids.back(), prefix_size);
  }
}

TEST_F(StreamTransportTest, KeepaliveWithoutHelloGetsUnknownSession) {
  ASSERT_EQ(write(guest.get_fd(), "the end of a frame", 18), 18);
  stream.emplace(guest).send_keepalive();
  run_service();
  EXPECT_EQ(read_replies(), std::vector{TunnelCommand::unknown_session});
  send_hello();
  run_service();
  EXPECT_EQ(read_replies(), (std::vector{TunnelCommand::welcome, TunnelCommand::port}));
}

TEST_F(StreamTransportTest, HelloForAnotherTransportOnOpenStreamIsRefused) {
  send_hello();
  run_service();
  read_replies();
  guest.send(TunnelCommand::hello,
             to_bytes(Hello{kTunnelVersion, kTunnelVersion, TransportKind::shared_memory}));
  EXPECT_THROW(run_service(), TunnelError);
  EXPECT_EQ(read_replies(), std::vector{TunnelCommand::refusal});
  EXPECT_EQ(new_session_count, 0);
}

TEST(StreamHandshakeTest, GuestIgnoresCommandsBeforeWelcomeWithItsSession) {
  const std::string path = testing::TempDir() + "madtun-stream-" + std::to_string(getpid());
  UnixListener listener(path, 0600);
  GuestEnd guest(path, TransportKind::stream);
  Channel service(listener.accept(), Channel::DescriptorPolicy::refused);
  std::optional<Frame> hello;
  for (int iteration = 0; iteration < 32 && !hello; ++iteration) {
    service.read();
    hello = service.parse_next_frame();
  }
  const uint64_t session = decode<Hello>(hello.value().payload).session;
  const auto send_to_guest = [&](TunnelCommand command, Bytes payload) {
    service.send(command, payload);
    guest.on_readable();
  };

  send_to_guest(TunnelCommand::welcome, to_bytes(Welcome{kTunnelVersion, session + 1}));
  send_to_guest(TunnelCommand::port, encode_port({}));
  send_to_guest(TunnelCommand::unknown_session, {});
  send_to_guest(TunnelCommand::welcome, to_bytes(Welcome{kTunnelVersion, session}));
  EXPECT_FALSE(guest.is_ready());
  send_to_guest(TunnelCommand::port, encode_port({}));
  EXPECT_TRUE(guest.is_ready());
  EXPECT_THROW(send_to_guest(TunnelCommand::unknown_session, {}), TunnelClosed);
}

TEST_F(StreamTransportTest, ServiceSendsOneWindowAndIdlesWithoutCredit) {
  send_hello();
  run_service();
  for (int count = 0; count < 5000; ++count) service.post({}, Mad());
  run_service();
  EXPECT_EQ(std::ranges::count(read_replies(), TunnelCommand::fragments),
            StreamTransport::kWindowSize);
  EXPECT_TRUE(service.arm());
}

TEST_F(StreamTransportTest, SequenceGapInvalidCreditOrWindowOverrunThrows) {
  StreamTransport transport(guest);
  EXPECT_THROW(transport.on_command(to_bytes(StreamPositions{1, 0})), TunnelError);
  EXPECT_THROW(transport.on_command(to_bytes(StreamPositions{0, 1})), TunnelError);
  struct {
    StreamPositions positions;
    Fragment fragment;
  } sequenced{};
  for (uint32_t sequence = 0; sequence < StreamTransport::kWindowSize;
       sequenced.positions.sequence = ++sequence) {
    transport.on_command(to_bytes(sequenced));
  }
  EXPECT_THROW(transport.on_command(to_bytes(sequenced)), TunnelError);
}

}  // namespace
}  // namespace madtun
