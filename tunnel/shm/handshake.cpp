// The shared-memory handshake: the service creates the memfd, and passes it with the welcome.
#include "tunnel/handshake.hpp"

#include "tunnel/shm/shared_memory.hpp"

namespace madtun {
namespace {

using Side = SharedMemoryTransport::Side;

struct SharedMemoryHandshake : GuestHandshake {
  using GuestHandshake::GuestHandshake;

  std::unique_ptr<Transport> on_frame(const Frame& /*welcome*/) override {
    return std::make_unique<SharedMemoryTransport>(channel_.release_descriptor(), Side::guest,
                                                   channel_);
  }
};

}  // namespace

std::unique_ptr<GuestHandshake> request_shared_memory(Channel& channel) {
  return std::make_unique<SharedMemoryHandshake>(channel);
}

std::unique_ptr<Transport> accept_shared_memory(Channel& channel) {
  const Fd memory = SharedMemoryTransport::create_memory();
  auto transport = std::make_unique<SharedMemoryTransport>(memory, Side::service, channel);
  channel.send(TunnelCommand::welcome, to_bytes(Welcome{kTunnelVersion}), memory.get());
  return transport;
}

}  // namespace madtun
