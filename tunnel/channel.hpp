// The command channel: checksummed frames on a non-blocking byte stream.
//
// The stream is a Unix socket or a serial port. A serial port can contain a previous writer's
// partial frame, so the reader skips bytes until the next valid header.
#pragma once

#include <optional>

#include "os/fd.hpp"
#include "tunnel/protocol.hpp"

namespace madtun {

struct Frame {
  TunnelCommand command;
  Bytes payload;  // Valid until the next Channel::read().
};

class Channel {
 public:
  static constexpr size_t kMaxPayload = 8192;

  // Whether the peer may pass file descriptors. Closing an untrusted descriptor can block, so with
  // `refused` it stays unread in the socket, and read() throws.
  enum class DescriptorPolicy : uint8_t { refused, accepted };

  Channel(Fd socket, DescriptorPolicy policy);

  int get_fd() const { return socket_.get(); }
  Fd release_socket() { return std::move(socket_); }

  // Bytes that the socket does not accept are buffered for flush(). `descriptor` (-1 for none) can
  // be passed only while the send buffer is empty.
  void send(TunnelCommand command, Bytes payload = {}, int descriptor = -1);
  void queue(TunnelCommand command, Bytes payload);
  // Queues enough zeros to complete a previous writer's partial frame, which would otherwise
  // consume the next frame.
  void queue_padding();
  void flush(int descriptor = -1);
  size_t get_unsent_size() const { return send_buffer_.size(); }
  size_t get_buffer_bytes() const { return send_buffer_.capacity() + read_buffer_.capacity(); }

  // Reads once, so that a busy peer cannot monopolise the thread. Throws TunnelClosed at end of
  // file.
  void read();
  std::optional<Frame> parse_next_frame();
  Fd release_descriptor() { return std::move(received_descriptor_); }

 private:
  Fd socket_;
  DescriptorPolicy policy_;
  bool is_socket_;  // False for a serial port.
  Fd received_descriptor_;
  std::vector<uint8_t> send_buffer_;
  std::vector<uint8_t> read_buffer_;
  size_t parse_offset_ = 0;
};

}  // namespace madtun
