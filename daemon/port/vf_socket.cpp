#include "daemon/port/vf_socket.hpp"

#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

namespace madtun {
namespace {

bool has_unread_output(const Fd& socket) {
  int unread_bytes = 0;
  return ioctl(socket.get(), SIOCOUTQ, &unread_bytes) == 0 && unread_bytes != 0;
}

}  // namespace

std::vector<gid_t> get_peer_groups(int socket) {
  socklen_t size = 0;
  getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, nullptr, &size);
  std::vector<gid_t> groups(size / sizeof(gid_t));
  if (getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, groups.data(), &size) < 0) return {};
  return groups;
}

bool is_peer_permitted(int socket, const Credentials& peer, const Owner& owner) {
  if (peer.uid == 0 || peer.uid == owner.user.value_or(geteuid())) return true;
  return owner.group &&
         (peer.gid == *owner.group || std::ranges::contains(get_peer_groups(socket), *owner.group));
}

VfSocket::VfSocket(EventLoop& loop, std::unique_ptr<UnixListener> listener,
                   const DescriptorBudget& budget, std::function<void(Fd guest)> on_guest)
    : budget_(budget),
      account_(budget.open_account()),
      closing_lease_(account_, 0),
      listener_(std::move(listener)),
      resume_timer_(loop.add_timer([this] { start_accepting(); })),
      recount_timer_(loop.add_timer([this] {
        is_recount_scheduled_ = false;
        for (Fd& guest : unread_sockets_) {
          if (!has_unread_output(guest)) closer_.close(std::move(guest));
        }
        std::erase_if(unread_sockets_, [](const Fd& guest) { return !guest; });
        update_closing_lease();
      })) {
  accept_source_ = loop.add_io_source(listener_->get_fd(), [this, attach = std::move(on_guest)] {
    // Each closing socket occupies a thread, so their number is limited. A VF with no free
    // descriptor may still use one, over which its guest receives the refusal.
    constexpr size_t kMaxClosing = 16;
    update_closing_lease();
    const bool has_capacity =
        closer_.count_pending() < (can_allocate_descriptor() ? kMaxClosing : 1);
    if (Fd guest = listener_->accept(has_capacity)) return attach(std::move(guest));
    accept_source_.set_enabled(false);
    resume_timer_.set_deadline(listener_->get_resume_time());
  });
  accept_source_.set_enabled(false);
  resume_timer_.set_deadline(Clock::now() + 1s);
}

VfSocket::~VfSocket() {
  for (Fd& guest : unread_sockets_) closer_.close(std::move(guest));
  if (const auto listener = release()) closer_.close(listener->release());
}

void VfSocket::start_accepting() {
  accept_source_.set_enabled(true);
  resume_timer_.set_deadline(kNever);
}

void VfSocket::recreate_socket() {
  Fd old_fd = listener_->recreate_socket();
  accept_source_.set_fd(listener_->get_fd());
  close(std::move(old_fd));
}

std::unique_ptr<UnixListener> VfSocket::release() {
  accept_source_ = resume_timer_ = {};
  return std::move(listener_);
}

void VfSocket::close(Fd guest) {
  closer_.close(std::move(guest));
  update_closing_lease();
}

void VfSocket::close_after_read(Fd guest) {
  if (!has_unread_output(guest)) return close(std::move(guest));
  shutdown(guest.get(), SHUT_RDWR);
  unread_sockets_.push_back(std::move(guest));
  update_closing_lease();
}

// No event signals that a socket has been read or closed, so both are polled.
void VfSocket::update_closing_lease() {
  closing_lease_.resize(closer_.count_pending() + unread_sockets_.size());
  if (closing_lease_.get_bytes() == 0 || is_recount_scheduled_) return;
  is_recount_scheduled_ = true;
  recount_timer_.set_deadline(Clock::now() + 100ms);
}

}  // namespace madtun
