#include "guest/tunnel_link.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "guest/diagnostics.hpp"
#include "mad/text.hpp"
#include "os/spinner.hpp"
#include "os/unix_socket.hpp"

namespace madtun {
namespace {

constexpr Duration kCommandTimeout = 5s;
constexpr Duration kReconnectInterval = 100ms;
constexpr Duration kMigrationCheckInterval = 2s;
constexpr Duration kListenRetryInterval = 1s;
constexpr size_t kMaxBacklog = size_t{64} << 20;
constexpr size_t kMaxDeferredSends = 4096;

// In a VM, `path` is a serial port.
Fd open_channel(const std::string& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) < 0 || !S_ISCHR(status.st_mode)) return connect_to(path);
  return {open(path.c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC | O_NOCTTY), path};
}

Duration read_polling_time(TransportKind transport) {
  if (transport != TransportKind::shared_memory) return {};  // Other transports need a system call.
  const char* const configured = std::getenv("MADTUN_BUSY_POLL_US");
  if (configured == nullptr) return Spinner::kDefaultTime;
  const auto microseconds = parse_number(configured);
  if (microseconds && *microseconds <= 1000) return std::chrono::microseconds(*microseconds);
  throw TunnelError("MADTUN_BUSY_POLL_US: \"" + std::string(configured) +
                    "\" is not valid; expected 0 to 1000");
}

}  // namespace

template <class Body>
void TunnelLink::run_or_disconnect(Body body) {
  try {
    body();
  } catch (const std::runtime_error& error) {
    if (on_notice_ && is_connected()) {
      on_notice_(
          {.text = std::string("the VF is down until its service is back: ") + error.what()});
    }
    disconnect();
  }
}

TunnelLink::TunnelLink(std::string socket_path, TransportKind transport, ConnectMode mode,
                       CmProcessId process, NoticeHandler on_notice)
    : socket_path_(std::move(socket_path)),
      transport_(transport),
      is_in_vm_(mode == ConnectMode::deferred),
      process_(process),
      on_notice_(std::move(on_notice)),
      polling_time_(read_polling_time(transport)) {
  if (mode != ConnectMode::immediate) return;
  connect();
  end_->wait_until_ready(Clock::now() + kCommandTimeout);
  restore_session();
}

void TunnelLink::connect() {
  fds_.add(end_.emplace(open_channel(socket_path_), transport_, process_, on_notice_).get_fd());
  state_ = State::connecting;
}

// A migration or a restore gives a VM a new instance, but also a new QEMU process. The same QEMU
// may continue with a new instance only if the operator has given that the VM's GUID.
bool TunnelLink::is_same_vf(const VfInstance& instance) const {
  if (instance.id == 0 || last_instance_.id == 0 || instance.id == last_instance_.id) return true;
  if (!is_in_vm_) return false;
  return instance.peer_id == 0 || instance.peer_id != last_instance_.peer_id ||
         (instance.configured_guid && instance.configured_guid == last_instance_.configured_guid);
}

void TunnelLink::complete_reconnection() {
  if (is_same_vf(end_->get_instance())) return restore_session();
  if (on_notice_) {
    on_notice_({.text = "the VF was deleted or has a new owner; restart this program to use the "
                        "VF that now has its socket"});
  }
  disconnect();
  deferred_sends_.clear();
  next_retry_time_ = is_in_vm_ ? Clock::now() + kMigrationCheckInterval : kNever;
}

void TunnelLink::restore_session() {
  state_ = State::connected;
  is_new_tunnel_ = true;
  next_retry_time_ = Clock::now() + kListenRetryInterval;
  for (const Registration& registration : registrations_) end_->listen(registration);
  for (const ServiceClaim& claim : claims_) end_->claim_service_id(claim);
  for (const Gid& group : groups_) end_->join_group(group);
  for (const DeferredSend& deferred : std::exchange(deferred_sends_, {})) {
    if (Clock::now() < deferred.expiry) send(deferred.packet);
  }
}

void TunnelLink::disconnect() {
  if (is_connected()) {
    last_port_ = end_->get_port();
    last_instance_ = end_->get_instance();
  }
  last_port_.state = LinkState::down;
  if (end_) fds_.remove(end_->get_fd());
  end_.reset();
  state_ = State::disconnected;
  next_retry_time_ = Clock::now() + kReconnectInterval;
}

// A new tunnel may refuse a repeated registration or claim. The API cannot report that to the
// program, so the link retries it every kListenRetryInterval.
void TunnelLink::retry_refused() {
  if (!end_->has_refusals() || Clock::now() < next_retry_time_) return;
  next_retry_time_ = Clock::now() + kListenRetryInterval;
  for (const Registration& registration : end_->pop_refused_registrations()) {
    if (std::ranges::count(registrations_, registration) != 0) end_->listen(registration);
  }
  for (const ServiceClaim& claim : end_->pop_refused_claims()) {
    if (std::ranges::count(claims_, claim) != 0) end_->claim_service_id(claim);
  }
}

Time TunnelLink::get_next_deadline() const {
  if (!end_) return next_retry_time_;
  return std::min(end_->get_next_deadline(), end_->has_refusals() ? next_retry_time_ : kNever);
}

Adapter TunnelLink::get_adapter() { return make_vf_adapter(get_port()); }

// ibsysstat ignores the MAD status of a response, and would report a refusal as success.
int TunnelLink::get_umad_status(const MadHeader& response) const {
  constexpr uint8_t kSysstatClass = 0x33;
  constexpr uint16_t kPing = 0x10, kCpuInfo = 0x12;
  const bool is_sysstat = response.mgmt_class == kSysstatClass && response.attr_id >= kPing &&
                          response.attr_id <= kCpuInfo;
  return is_sysstat && response.get_status_code() != Status::ok ? ECONNREFUSED : 0;
}

bool TunnelLink::listen(const Registration& registration) {
  bool is_accepted = true;  // If disconnected, restore_session() sends it later.
  run_or_disconnect([&] {
    if (!is_connected()) return;
    end_->listen(registration);
    is_accepted = end_->wait_for_reply(registration, Clock::now() + kCommandTimeout);
  });
  if (is_accepted) registrations_.push_back(registration);
  return is_accepted;
}

void TunnelLink::stop_listening(const Registration& registration) {
  std::erase(registrations_, registration);
  if (is_connected()) end_->stop_listening(registration);
}

ClaimResult TunnelLink::claim(const ServiceClaim& claim) {
  ClaimResult result = ClaimResult::accepted;  // If disconnected, restore_session() sends it later.
  run_or_disconnect([&] {
    if (!is_connected()) return;
    end_->claim_service_id(claim);
    result = end_->wait_for_reply(claim, Clock::now() + kCommandTimeout);
  });
  if (result == ClaimResult::accepted) claims_.push_back(claim);
  return result;
}

void TunnelLink::release(const ServiceClaim& claim) {
  std::erase(claims_, claim);
  run_or_disconnect([&] {
    if (is_connected()) end_->release_service_id(claim);
  });
}

void TunnelLink::join_group(const Gid& group) {
  groups_.push_back(group);
  run_or_disconnect([&] {
    if (is_connected()) end_->join_group(group);
  });
}

void TunnelLink::leave_group(const Gid& group) {
  std::erase(groups_, group);
  run_or_disconnect([&] {
    if (is_connected()) end_->leave_group(group);
  });
}

std::vector<JoinReply> TunnelLink::pop_join_replies() {
  return is_connected() ? end_->pop_join_replies() : std::vector<JoinReply>();
}

void TunnelLink::resolve_address(const Gid& address) {
  run_or_disconnect([&] {
    if (is_connected()) end_->resolve_address(address);
  });
}

std::vector<AddressResolution> TunnelLink::pop_address_resolutions() {
  return is_connected() ? end_->pop_address_resolutions() : std::vector<AddressResolution>();
}

PortUpdate TunnelLink::pop_port_update() {
  if (!is_connected() || !end_->pop_port_update()) return PortUpdate::none;
  return std::exchange(is_new_tunnel_, false) ? PortUpdate::new_tunnel : PortUpdate::same_tunnel;
}

int TunnelLink::send(const GuestPacket& packet) {
  if (packet.mad.size() > kMaxMessageFromGuest) return EMSGSIZE;
  if (!is_connected()) {
    if (deferred_sends_.size() == kMaxDeferredSends) deferred_sends_.pop_front();
    deferred_sends_.push_back(
        {Clock::now() + (packet.timeout > 0ms ? packet.timeout : 1s), packet});
    return 0;
  }
  if (end_->get_endpoint().get_backlog_bytes() > kMaxBacklog) return ENOMEM;
  run_or_disconnect([&] {
    end_->get_endpoint().post(Fragment::Kind::mad, packet.address, packet.timeout, packet.mad);
    end_->get_endpoint().flush();
  });
  return 0;
}

void TunnelLink::poll(Receiver& receiver, bool was_woken) {
  std::vector<GuestPacket> requests;
  run_or_disconnect([&] {
    if (is_connected()) {
      end_->get_endpoint().poll([&](Fragment::Kind kind, GuestPacket& packet) {
        if (kind != Fragment::Kind::mad) return;
        // The receiver may respond to a request synchronously, and a failed send destroys the
        // endpoint that is being polled. So requests are delivered after the poll.
        if (!packet.mad.header().is_response()) return requests.push_back(std::move(packet));
        // The notice for a refusal is already on the socket. Read it now, because the program may
        // exit next.
        if (on_notice_ && packet.mad.header().get_status_code() != Status::ok) was_woken = true;
        receiver.on_receive(packet);
      });
      end_->get_endpoint().flush();
    }
    if (!was_woken) return;
    if (state_ == State::disconnected && Clock::now() >= next_retry_time_) connect();
    if (state_ != State::disconnected) end_->on_readable();
    if (state_ == State::connecting && end_->is_ready()) complete_reconnection();
    if (is_connected()) retry_refused();
  });
  for (GuestPacket& request : requests) receiver.on_receive(request);
}

bool TunnelLink::arm() {
  bool is_idle = true;
  run_or_disconnect([&] { is_idle = !is_connected() || end_->get_endpoint().arm(); });
  return is_idle;
}

std::unique_ptr<TunnelLink> open_vf_link(const std::string& path, CmProcessId process,
                                         ConnectMode mode) {
  NoticeHandler on_notice;
  if (are_diagnostics_enabled())
    on_notice = [](const TunnelNotice& notice) { print_once(notice.text); };
  const TransportKind transport = get_transport_from_environment();
  try {
    return std::make_unique<TunnelLink>(path, transport, mode, process, on_notice);
  } catch (const std::system_error& error) {
    throw std::system_error(error.code(), "cannot reach the VF at " + path);
  }
}

}  // namespace madtun
