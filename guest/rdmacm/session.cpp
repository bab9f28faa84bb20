#include "guest/rdmacm/session.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <exception>
#include <ranges>
#include <utility>

#include "guest/diagnostics.hpp"
#include "guest/vf_sockets.hpp"

namespace madtun::rdmacm {

Session::Session(DescriptorTable& descriptors, const std::function<void()>& on_work)
    : descriptors_(descriptors), random_(generate_random_bits()), ucma_(*this) {
  std::vector<std::exception_ptr> errors;
  for (const std::string& socket : list_vf_sockets()) {
    const CmProcessId process(std::max<uint64_t>(generate_random_bits(), 1));
    const size_t index = vfs_.size();
    try {
      vfs_.emplace_back(ucma_, open_vf_link(socket, process), on_work).require_adapter();
    } catch (const std::runtime_error& error) {
      print_once(error.what());
      errors.push_back(std::current_exception());
    }
    if (vfs_.size() == index)
      vfs_.emplace_back(ucma_, open_vf_link(socket, process, ConnectMode::background), on_work);
  }
  if (errors.size() == vfs_.size()) std::rethrow_exception(errors.front());
}

int Session::open_channel(bool is_nonblocking) {
  // As in the kernel, a channel needs no device.
  const auto allows_rdma_cm = [](VfSession& vf) {
    return vf.get_port().physical || vf.get_port().is_removed;
  };
  if (std::ranges::none_of(vfs_, allows_rdma_cm)) vfs_.front().require_adapter();
  ChannelSocket socket(is_nonblocking);
  Fd fd(socket.get_descriptors().front());
  // The program may have closed a channel with this descriptor number through a call that has no
  // hook.
  remove_descriptor(fd.get());
  const ChannelId channel = ucma_.get_ids().open_channel();
  descriptors_.set(fd.get(), channel);
  sockets_.emplace(channel, std::move(socket));
  return fd.release();
}

void Session::add_descriptor(int fd, ChannelId channel) {
  const auto socket = sockets_.find(channel);
  if (socket == sockets_.end()) return;
  descriptors_.set(fd, channel);
  socket->second.get_descriptors().push_back(fd);
}

void Session::remove_descriptor(int fd) {
  const ChannelId channel = descriptors_.find(fd);
  if (channel == ChannelId::none) return;
  descriptors_.set(fd, ChannelId::none);
  std::vector<int>& remaining_fds = sockets_.at(channel).get_descriptors();
  std::erase(remaining_fds, fd);
  if (!remaining_fds.empty()) return;
  sockets_.erase(channel);
  ucma_.close_channel(channel);
}

int Session::execute_command(ChannelId channel, Bytes command) {
  return rdmacm::execute_command(ucma_, channel, command, *this);
}

// `address` is not validated, which only the kernel could do. librdmacm passes its own variables.
void* Session::get_memory(uint64_t address, size_t /*size*/) {
  return reinterpret_cast<void*>(static_cast<uintptr_t>(address));
}

std::vector<Port> Session::list_ports() {
  std::vector<Port> ports;
  for (VfSession& vf : vfs_) ports.push_back(vf.get_port());
  return ports;
}

void Session::on_events_changed(ChannelId channel, bool /*has_events*/) {
  changed_channels_.push_back(channel);
}

std::vector<pollfd> Session::list_poll_fds() const {
  std::vector<pollfd> fds;
  for (const VfSession& vf : vfs_) fds.push_back({vf.get_fd(), POLLIN, 0});
  return fds;
}

Time Session::get_next_deadline() {
  Time deadline = kNever;
  for (VfSession& vf : vfs_) deadline = std::min(deadline, vf.get_next_deadline());
  return deadline;
}

void Session::process_io(std::span<const pollfd> fds) {
  for (auto&& [vf, fd] : std::views::zip(vfs_, fds)) vf.process_io(fd.revents != 0);
}

std::vector<ChannelSocket::Wakeup> Session::update_readiness() {
  // The removal of one VF's adapter may release ports on the others.
  for (bool was_used = true; was_used;) {
    was_used = false;
    for (VfSession& vf : vfs_) was_used |= vf.arm();
  }

  std::vector<ChannelSocket::Wakeup> wakeups;
  std::ranges::sort(changed_channels_);
  changed_channels_.erase(std::ranges::unique(changed_channels_).begin(), changed_channels_.end());
  for (const ChannelId channel : changed_channels_) {
    const auto socket = sockets_.find(channel);
    if (socket != sockets_.end())
      socket->second.set_readable(ucma_.get_ids().has_events(channel), wakeups);
  }
  changed_channels_.clear();
  return wakeups;
}

void Session::flush_before_exit(Time deadline) {
  for (VfSession& vf : vfs_) vf.flush_before_exit(deadline);
}

// The kernel rejects a child's commands on its parent's channels. So each descriptor is replaced
// with an empty epoll set, which is never readable and cannot be written.
void Session::invalidate_descriptors() {
  for (VfSession& vf : vfs_) vf.leak_adapter();
  std::vector<int> inherited;
  for (auto& [channel, socket] : sockets_) {
    for (const int fd : socket.get_descriptors()) {
      descriptors_.set(fd, ChannelId::none);
      inherited.push_back(fd);
    }
  }
  sockets_.clear();  // Frees descriptors for the epoll set.
  const EpollSet empty_epoll_set;
  for (const int fd : inherited) dup3(empty_epoll_set.get_fd(), fd, O_CLOEXEC);
}

}  // namespace madtun::rdmacm
