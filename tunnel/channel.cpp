#include "tunnel/channel.hpp"

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include <cerrno>
#include <cstring>

namespace madtun {
namespace {

struct FrameHeader {
  static constexpr uint32_t kMagic = 0x4d54'554e;  // "MTUN"

  Be32 magic;
  TunnelCommand command;
  uint8_t reserved;
  Be16 size;
  Be32 checksum;
};

// FNV-1a. It distinguishes frames from stray bytes, and provides no security.
uint32_t compute_checksum(TunnelCommand command, Bytes payload) {
  constexpr uint32_t kBasis = 0x811c'9dc5, kPrime = 0x0100'0193;
  uint32_t sum = (kBasis ^ static_cast<uint8_t>(command)) * kPrime;
  for (const uint8_t byte : payload) sum = (sum ^ byte) * kPrime;
  return sum;
}

struct DescriptorControlBuffer {
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> storage{};

  void attach_to(msghdr& message) {
    message.msg_control = storage.data();
    message.msg_controllen = CMSG_LEN(sizeof(int));
  }
};

bool is_socket(int fd) {
  struct stat status{};
  return fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode);
}

}  // namespace

Channel::Channel(Fd socket, DescriptorPolicy policy)
    : socket_(std::move(socket)), policy_(policy), is_socket_(is_socket(get_fd())) {
  // Without SO_OOBINLINE, a read skips an out-of-band byte and closes any descriptor attached to
  // it.
  const int enable = 1;
  if (is_socket_) setsockopt(get_fd(), SOL_SOCKET, SO_OOBINLINE, &enable, sizeof enable);
}

void Channel::send(TunnelCommand command, Bytes payload, int descriptor) {
  queue(command, payload);
  flush(descriptor);
}

void Channel::queue_padding() {
  send_buffer_.resize(send_buffer_.size() + sizeof(FrameHeader) + kMaxPayload);
}

void Channel::queue(TunnelCommand command, Bytes payload) {
  const FrameHeader header{FrameHeader::kMagic, command, 0, static_cast<uint16_t>(payload.size()),
                           compute_checksum(command, payload)};
  send_buffer_.append_range(to_bytes(header));
  send_buffer_.append_range(payload);
}

void Channel::flush(int descriptor) {
  if (send_buffer_.empty()) return;
  iovec data{send_buffer_.data(), send_buffer_.size()};
  msghdr message{.msg_iov = &data, .msg_iovlen = 1};
  DescriptorControlBuffer control;
  if (descriptor >= 0) {
    control.attach_to(message);
    auto* const rights = reinterpret_cast<cmsghdr*>(control.storage.data());
    *rights = {CMSG_LEN(sizeof descriptor), SOL_SOCKET, SCM_RIGHTS};
    std::memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
  }
  const ssize_t sent_size = is_socket_ ? sendmsg(get_fd(), &message, MSG_DONTWAIT | MSG_NOSIGNAL)
                                       : writev(get_fd(), &data, 1);
  if (sent_size >= 0) {
    send_buffer_.erase(send_buffer_.begin(), send_buffer_.begin() + sent_size);
  } else if (errno != EAGAIN && errno != EINTR) {
    send_buffer_.clear();  // The peer disconnected; read() reports that after the remaining data.
  }
  if (send_buffer_.empty() && send_buffer_.capacity() > 2 * kMaxPayload)
    send_buffer_.shrink_to_fit();
}

void Channel::read() {
  read_buffer_.erase(read_buffer_.begin(),
                     read_buffer_.begin() + static_cast<ptrdiff_t>(parse_offset_));
  parse_offset_ = 0;

  Octets<4096> buffer;
  iovec data{buffer.data(), buffer.size()};
  msghdr message{.msg_iov = &data, .msg_iovlen = 1};
  DescriptorControlBuffer control;
  if (policy_ == DescriptorPolicy::accepted && is_socket_) control.attach_to(message);
  // A plain receive would close an attached descriptor. MSG_PEEK detects one, through MSG_CTRUNC.
  const bool should_peek = policy_ == DescriptorPolicy::refused && is_socket_;
  const int flags = MSG_DONTWAIT | (should_peek ? MSG_PEEK : MSG_CMSG_CLOEXEC);
  ssize_t size = is_socket_ ? recvmsg(get_fd(), &message, flags) : readv(get_fd(), &data, 1);
  if (should_peek && size > 0) {
    if ((message.msg_flags & MSG_CTRUNC) != 0) throw TunnelError("the peer sent a file descriptor");
    size = recv(get_fd(), buffer.data(), size, MSG_DONTWAIT);
  }
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return;
  if (size <= 0) throw TunnelClosed();
  read_buffer_.insert(read_buffer_.end(), buffer.begin(), buffer.begin() + size);

  const cmsghdr* const rights = CMSG_FIRSTHDR(&message);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    int descriptor = -1;
    std::memcpy(&descriptor, CMSG_DATA(rights), sizeof descriptor);
    received_descriptor_ = Fd(descriptor);
  }
}

std::optional<Frame> Channel::parse_next_frame() {
  for (;; ++parse_offset_) {
    const Bytes remaining = Bytes(read_buffer_).subspan(parse_offset_);
    const auto* const header = view_as<FrameHeader>(remaining);
    if (header == nullptr) return std::nullopt;
    if (header->magic != FrameHeader::kMagic || header->size > kMaxPayload) continue;
    if (remaining.size() < sizeof *header + header->size) return std::nullopt;
    const Bytes payload = remaining.subspan(sizeof *header, header->size);
    // A frame with a wrong checksum is skipped entirely. Otherwise a sequence of forged headers
    // would cause the same bytes to be checksummed repeatedly.
    parse_offset_ += sizeof *header + payload.size();
    if (header->checksum == compute_checksum(header->command, payload)) {
      return Frame{header->command, payload};
    }
    --parse_offset_;  // Compensates for the loop's increment.
  }
}

}  // namespace madtun
