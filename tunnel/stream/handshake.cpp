// The stream handshake.
//
// A serial port outlives the programs at both its ends, and does not signal that the peer was
// replaced by a restart or a migration. It may therefore contain a partial frame, or complete
// frames of a previous session. The guest starts with padding, which completes any partial frame,
// and puts a random session ID in its hello. Until the welcome that echoes this ID, it ignores
// every command except a refusal.
//
// Afterwards the guest sends its positions periodically as a keepalive. A service that has no
// session for the stream responds with unknown_session, and the guest creates a new tunnel.
#include "tunnel/handshake.hpp"

#include "tunnel/stream/stream.hpp"

namespace madtun {
namespace {

constexpr Duration kKeepaliveInterval = 2s;
// The guest polls the channel only for readability, so it retries a short write on a timer.
constexpr Duration kWriteRetryInterval = 2ms;

class StreamHandshake : public GuestHandshake {
 public:
  StreamHandshake(Channel& channel, uint64_t session)
      : GuestHandshake(channel), session_(session) {}

  bool matches_session(const Welcome& welcome) const override {
    return welcome.session == session_;
  }
  std::unique_ptr<Transport> on_frame(const Frame& /*welcome*/) override {
    return std::move(owned_stream_);
  }

  Time get_next_deadline() const override {
    return channel_.get_unsent_size() != 0 ? advance_time_ + kWriteRetryInterval : keepalive_time_;
  }
  void advance(State state) override {
    advance_time_ = Clock::now();
    if (advance_time_ < keepalive_time_) return;
    keepalive_time_ = advance_time_ + kKeepaliveInterval;
    if (state == State::awaiting_welcome)
      throw TunnelError("timed out waiting for the Welcome message");
    if (channel_.get_unsent_size() == 0) stream_.send_keepalive();
  }

 private:
  uint64_t session_;
  std::unique_ptr<StreamTransport> owned_stream_ = std::make_unique<StreamTransport>(channel_);
  StreamTransport& stream_ = *owned_stream_;  // The Endpoint owns it after the welcome.
  Time advance_time_ = Clock::now();
  Time keepalive_time_ = advance_time_ + kKeepaliveInterval;
};

}  // namespace

std::unique_ptr<GuestHandshake> request_stream(Channel& channel, uint64_t session) {
  channel.queue_padding();
  return std::make_unique<StreamHandshake>(channel, session);
}

std::unique_ptr<Transport> accept_stream(Channel& channel, const Hello& hello) {
  channel.send(TunnelCommand::welcome, to_bytes(Welcome{kTunnelVersion, hello.session}));
  return std::make_unique<StreamTransport>(channel);
}

}  // namespace madtun
