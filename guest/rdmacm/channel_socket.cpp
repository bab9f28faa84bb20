#include "guest/rdmacm/channel_socket.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>

#include "mad/time.hpp"

namespace madtun::rdmacm {

void ChannelSocket::send_wakeup(const Wakeup& writer) {
  const char byte = 0;
  send(writer->get(), &byte, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

ChannelSocket::ChannelSocket(bool is_nonblocking) {
  std::array<int, 2> fds{};
  const int type = SOCK_STREAM | SOCK_CLOEXEC | (is_nonblocking ? SOCK_NONBLOCK : 0);
  if (socketpair(AF_UNIX, type, 0, fds.data()) < 0) throw_errno("socketpair");
  Fd reader(fds[0]);
  writer_ = std::make_shared<const Fd>(Fd(fds[1]));
  descriptors_.push_back(reader.get());
  reader.release();
}

void ChannelSocket::set_readable(bool is_readable, std::vector<Wakeup>& wakeups) {
  if (is_readable && !is_readable_) {
    wakeups.emplace_back(writer_);
  } else if (is_readable_) {
    // EPOLLET requires a wake-up for each event, so a new byte replaces the previous one.
    if (is_readable) send_wakeup(writer_);
    // Another thread may not have sent the byte yet. The wait has a timeout in case the program has
    // read it.
    const int fd = descriptors_.front();
    char byte = 0;
    while (recv(fd, &byte, 1, MSG_DONTWAIT) < 0 && errno == EAGAIN) {
      if (!wait_for_events(fd, POLLIN, Clock::now() + 10s)) break;
    }
  }
  is_readable_ = is_readable;
}

}  // namespace madtun::rdmacm
