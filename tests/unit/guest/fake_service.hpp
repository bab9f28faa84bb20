// The service's side of a VF's socket, in a separate thread. It responds to every Get, and stores
// other MADs in `received`. With `is_loopback`, it returns every MAD but an SA request to its
// sender instead. Every IP address resolves to the port's GID.
#pragma once

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <list>
#include <mutex>
#include <thread>

#include "mad/sa.hpp"
#include "os/unix_socket.hpp"
#include "tunnel/service_end.hpp"

namespace madtun {

class FakeService : ServiceEnd::Owner {
 public:
  struct State {
    Port port{{.state = LinkState::active, .lid = Lid(7), .guid = Guid(0xaa01)}, {Pkey(0x8010)}};
    std::list<ServiceEnd> ends;
    std::vector<GuestPacket> received;
    std::vector<Registration> registrations;
    bool should_accept_listen = true;
    size_t refusal_count = 0;
    bool is_stalled = false;
    bool is_loopback = false;
    std::vector<ServiceClaim> claims;
  };

  explicit FakeService(const std::string& path) : socket_(listen_on(path, 0600)) {}
  FakeService(const std::string& path, State state)
      : socket_(listen_on(path, 0600)), state_(std::move(state)) {}
  ~FakeService() override {
    with_state([this](State&) { is_stopping_ = true; });
    thread_.join();
  }

  // Calls body(state) with the service thread blocked.
  template <class Body>
  std::invoke_result_t<Body, State&> with_state(Body body) {
    const std::scoped_lock lock(mutex_);
    change_event_.raise();
    return body(state_);
  }

 private:
  const Port& get_port() const override { return state_.port; }
  void on_mad(GuestPacket& packet) override {
    if (state_.is_loopback && !is_sa(packet.mad.header()))
      return current_end_->post(packet.address, packet.mad);
    if (packet.mad.header().method != UMAD_METHOD_GET) return state_.received.push_back(packet);
    packet.mad.convert_to_response(Status::ok);
    current_end_->post(packet.address, packet.mad);
  }
  bool on_listen(const Registration& registration) override {
    if (state_.should_accept_listen) state_.registrations.push_back(registration);
    state_.refusal_count += state_.should_accept_listen ? 0 : 1;
    return state_.should_accept_listen;
  }
  void on_stop_listening(const Registration& registration) override {
    std::erase(state_.registrations, registration);
  }
  ClaimResult on_claim(const ServiceClaim& claim) override {
    const auto overlaps = [&](const ServiceClaim& other) { return other.overlaps(claim); };
    if (std::ranges::any_of(state_.claims, overlaps)) return ClaimResult::in_use;
    state_.claims.push_back(claim);
    return ClaimResult::accepted;
  }
  void on_release(const ServiceClaim& claim) override { std::erase(state_.claims, claim); }
  void on_resolve_address(const Gid& address) override {
    current_end_->send_resolution({address, state_.port.gids.at(0).gid, ResolveResult::resolved});
  }

  // Returns false if the guest has disconnected.
  bool process_io(ServiceEnd& end) {
    current_end_ = &end;
    try {
      end.on_readable();
      do {
        end.poll();
        end.flush();
      } while (!end.arm());
      return true;
    } catch (const TunnelError&) {
      end.drain();
      return false;
    }
  }

  // It polls without a timeout, so that a lost wake-up fails a test.
  void run() {
    for (std::vector<pollfd> fds;; ::poll(fds.data(), fds.size(), -1)) {
      const std::scoped_lock lock(mutex_);
      change_event_.clear();
      if (is_stopping_) return;
      fds = {{change_event_.get_fd(), POLLIN, 0}};
      if (state_.is_stalled) continue;
      if (Fd guest{accept(socket_.get(), nullptr, nullptr)}) {
        state_.ends.emplace_back(std::move(guest), static_cast<Owner&>(*this));
      }
      state_.ends.remove_if([this](ServiceEnd& end) { return !process_io(end); });
      fds.push_back({socket_.get(), POLLIN, 0});
      for (const ServiceEnd& end : state_.ends) fds.push_back({end.get_fd(), POLLIN, 0});
    }
  }

  Fd socket_;
  EventFd change_event_;
  std::mutex mutex_;
  State state_;
  ServiceEnd* current_end_ = nullptr;
  bool is_stopping_ = false;
  std::thread thread_{[this] { run(); }};
};

}  // namespace madtun
