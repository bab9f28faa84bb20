#include "guest/agent/tunnel_mux.hpp"

#include <poll.h>

#include <algorithm>

#include "tunnel/service_end.hpp"

namespace madtun {
namespace {

constexpr int kClientNumberShift = 48;

void set_client_number(MadHeader& header, uint16_t number) {
  const uint64_t low_bits = header.tid.value() & ((uint64_t{1} << kClientNumberShift) - 1);
  header.tid = Tid(uint64_t{number} << kClientNumberShift | low_bits);
}

}  // namespace

struct TunnelMux::Client final : ServiceEnd::Owner {
  Client(TunnelMux& owner, uint16_t client_number, Fd socket)
      : mux(owner), number(client_number), end(std::move(socket), *this) {}

  const Port& get_port() const override { return mux.client_port_; }
  void on_mad(GuestPacket& packet) override {
    if (!packet.mad.header().is_response()) set_client_number(packet.mad.header(), number);
    mux.registrations_.send(packet);
  }
  bool on_listen(const Registration& requested) override {
    for (const auto& [other_number, other] : mux.clients_) {
      for (const Registration& existing : other->registrations) {
        if (existing.overlaps(requested)) return false;
      }
    }
    if (!mux.host_.listen(requested)) return false;
    registrations.push_back(requested);
    return true;
  }
  void on_stop_listening(const Registration& registration) override {
    if (std::erase(registrations, registration) != 0) mux.host_.stop_listening(registration);
  }
  void on_new_session() override { stop_listening_to_all(); }

  void stop_listening_to_all() {
    for (const Registration& existing : std::exchange(registrations, {}))
      mux.host_.stop_listening(existing);
  }

  void deliver(const GuestPacket& packet) {
    try {
      if (end.get_backlog_bytes() < kMaxBacklog) end.post(packet.address, packet.mad);
    } catch (const TunnelError&) {  // process_io() gets the same error, and removes the client.
    }
  }

  // Returns false if the client has disconnected or failed, and must be removed.
  bool process_io(bool is_readable) {
    try {
      if (is_readable) end.on_readable();
      end.poll();
      end.flush();
      return true;
    } catch (const std::runtime_error&) {
      end.drain();
      stop_listening_to_all();
      return false;
    }
  }

  TunnelMux& mux;
  uint16_t number;
  ServiceEnd end;
  std::vector<Registration> registrations;
};

TunnelMux::TunnelMux(TunnelLink& host, const std::string& path)
    : host_(host),
      listener_(path, 0600),
      host_port_(host.get_port()),
      registrations_(host, host_port_, path + ".registrations") {}

TunnelMux::~TunnelMux() = default;

void TunnelMux::on_receive(GuestPacket& packet) {
  MadHeader& header = packet.mad.header();
  if (header.is_response()) {
    registrations_.on_response(packet.mad);
    const auto requester =
        clients_.find(static_cast<uint16_t>(header.tid.value() >> kClientNumberShift));
    set_client_number(header, 0);
    if (requester != clients_.end()) requester->second->deliver(packet);
    return;
  }
  for (const auto& [number, client] : clients_) {
    for (const Registration& existing : client->registrations) {
      if (existing.matches(packet.mad)) return client->deliver(packet);
    }
  }
}

void TunnelMux::forward_notice(const TunnelNotice& notice) {
  const auto requester = clients_.find(get_process_number(notice.tid));
  if (requester != clients_.end()) requester->second->end.send_notice({.text = notice.text});
}

void TunnelMux::accept_client() {
  Fd socket = listener_.accept();
  if (!socket) return;
  if (clients_.size() >= kMaxClients) {
    ServiceEnd::refuse_connection(std::move(socket), "the agent has reached its process limit of " +
                                                         std::to_string(kMaxClients));
    return;
  }
  do {
    ++last_number_;
  } while (last_number_ == 0 || clients_.contains(last_number_));
  clients_[last_number_] = std::make_unique<Client>(*this, last_number_, std::move(socket));
}

void TunnelMux::update_port() {
  if (!host_.is_connected()) registrations_.on_host_lost();
  if (host_.get_port() == host_port_) return;
  client_port_ = host_port_ = host_.get_port();
  client_port_.adapter_name.clear();  // A virtual machine does not have the host's adapter.
  registrations_.on_port_changed();
  for (const auto& [number, client] : clients_) client->end.schedule_port_update();
}

void TunnelMux::run_iteration(int extra_fd, Time deadline) {
  const bool is_paused = Clock::now() < listener_.get_resume_time();
  deadline = std::min(deadline, registrations_.get_next_deadline());
  if (is_paused) deadline = std::min(deadline, listener_.get_resume_time());
  const int listener = is_paused ? -1 : listener_.get_fd();
  std::vector<pollfd> fds{
      {extra_fd, POLLIN, 0}, {listener, POLLIN, 0}, {host_.get_fd(), POLLIN, 0}};
  bool is_idle = host_.arm();
  for (const auto& [number, client] : clients_) {
    const short events = client->end.has_unsent_commands() ? POLLIN | POLLOUT : POLLIN;
    fds.push_back({client->end.get_fd(), events, 0});
    try {
      is_idle &= client->end.arm();
    } catch (const TunnelError&) {
      is_idle = false;
    }
  }
  poll(fds.data(), fds.size(),
       is_idle ? to_poll_timeout(std::min(deadline, host_.get_next_deadline())) : 0);

  // Any call on the link can close the tunnel, and one poll() can complete the next connection.
  update_port();
  host_.poll(*this, fds[2].revents != 0 || Clock::now() >= host_.get_next_deadline());
  update_port();
  registrations_.run_expired_timers(Clock::now());
  // The clients' entries are the last of `fds`, in the order of the map.
  auto poll_entry = fds.end() - std::ssize(clients_);
  std::erase_if(clients_,
                [&](auto& entry) { return !entry.second->process_io(poll_entry++->revents != 0); });
  if (fds[1].revents != 0) accept_client();
}

}  // namespace madtun
