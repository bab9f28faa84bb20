#include "guest/agent/vf_channel.hpp"

#include <poll.h>

#include <iostream>

#include "os/printable.hpp"

namespace madtun {
namespace {

// A single write, so that the lines of several threads do not interleave.
void log_message(const std::string& text) { std::cerr << "madtun-agent: " + text + "\n"; }

}  // namespace

VfChannel::VfChannel(size_t index, std::string path, const std::string& socket, Sysfs* sysfs,
                     const EventFd& stop_event)
    : index_(index),
      path_(std::move(path)),
      sysfs_(sysfs),
      stop_event_(stop_event),
      host_(path_, TransportKind::stream, ConnectMode::deferred),
      mux_(host_, socket) {
  host_.set_notice_handler([this](const TunnelNotice& notice) { handle_notice(notice); });
  if (sysfs_ != nullptr) {
    node_.emplace(sysfs_->add_device(index_), socket);
    sysfs_->write_device(index_, mux_.get_port());
  }
  result_ = std::async(std::launch::async, [this] {
    try {
      run();
    } catch (...) {
      stop_event_.raise();
      throw;
    }
  });
}

VfChannel::~VfChannel() { stop_event_.raise(); }

// A program that uses the device node cannot receive notices, so each distinct one is also logged.
void VfChannel::handle_notice(const TunnelNotice& notice) {
  mux_.forward_notice(notice);
  if (!logged_notices_.insert(notice.text).second) return;
  log_message((index_ == 0 ? "" : path_ + ": ") + escape_control_characters(notice.text));
}

void VfChannel::run() {
  std::optional<bool> was_connected;
  while (!wait_for_events(stop_event_.get_fd(), POLLIN, Time())) {
    if (sysfs_ != nullptr) sysfs_->write_device(index_, mux_.get_port());
    if (was_connected != host_.is_connected()) {
      was_connected = host_.is_connected();
      log_message((*was_connected ? "connected to the host on " : "waiting for the host on ") +
                  path_);
    }
    mux_.run_iteration(stop_event_.get_fd(), kNever);
  }
}

}  // namespace madtun
